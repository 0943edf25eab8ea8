"""Start, wait for and stop servers, and run nsyspipe beside them."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field

from tests.gpu.servers.install import KIT, WORK, wait_until_installed
from tests.gpu.servers.models import MODELS, write_model

INSIDE = KIT / "inside"  # what the servers import
RESULTS = WORK / "results"
# A server also uses some ports above its own. Scripts that run side by side each need their own range.
_ports = itertools.count(int(os.environ.get("SERVERS_FIRST_PORT", 31000)), 10)
_writing_model = threading.Lock()


def _free_port():
    """Or the client would measure whatever else listens there."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            break
    return port


def environment():
    """With `nsyspipe`, `vllm` and `py-spy` as commands, and the packed nsys."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    libraries = [os.environ.get("LD_LIBRARY_PATH"), f"{WORK}/nsys/lib"]
    return (
        {"NSYSPIPE_NSYS": f"{WORK}/nsys/host/target-linux-x64/nsys"}
        | inherited
        | {
            "PATH": f"{WORK}/bin:{WORK}/nsyspipe/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": ":".join(filter(None, libraries)),
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
        }
    )


def nsyspipe(*arguments, log, seconds=70, env=None):
    """Runs the checkout's nsyspipe, and gives its exit status: 124 if it ran out of time.

    Its output goes to the file `log`, since nsys's agent would hold a pipe open.
    """
    wait_until_installed("nsyspipe", "nsys")
    command = ["timeout", "-k", "5", str(seconds), "nsyspipe", *map(str, arguments)]
    with log.open("w") as file:
        env = environment() | (env or {})
        return subprocess.call(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env)


def model_folder(name):
    folder = WORK / "models" / name
    with _writing_model:
        if not (folder / "config.json").exists():
            write_model(MODELS[name], folder)
    return folder


@dataclass(eq=False)
class Server:
    name: str
    model: str  # a key of MODELS
    flags: Sequence[str] = ()  # after the kit's own, so they win
    _: KW_ONLY
    env: Mapping[str, str] = field(default_factory=dict)
    wrapper: Sequence[str] = ()  # such as ["nsyspipe", "launch", "--"]
    plant: Mapping[str, str] = field(default_factory=dict)  # see inside/faults.py
    one_card: bool = False  # every rank on GPU 0
    port: int = field(default_factory=_free_port)
    process: subprocess.Popen | None = field(default=None, init=False)
    stopped: bool = field(default=False, init=False)

    @property
    def pid(self):
        return self.process.pid

    @property
    def folder(self):
        return RESULTS / self.name

    @property
    def log(self):
        return self.folder / "server.log"

    def start(self):
        """Returns once the process runs, which waits for its part of the kit to arrive."""
        wait_until_installed(self.archive, *(["nsyspipe", "nsys"] if self.wrapper else []))
        self.folder.mkdir(parents=True, exist_ok=True)
        faults = {f"PLANT_{place.upper()}": function for place, function in self.plant.items()}
        env = environment() | self.environment() | faults | dict(self.env)
        env["PYTHONPATH"] = ":".join(filter(None, [self.python_path(), self.env.get("PYTHONPATH")]))
        with self.log.open("w") as log:
            self.stopped = False
            self.process = subprocess.Popen(
                [str(word) for word in (*self.wrapper, *self.command(), *self.flags)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                cwd=self.folder,
                start_new_session=True,
            )

    @property
    def alive(self):
        return self.process is not None and self.process.poll() is None

    @property
    def up(self):
        return self.alive and self.answers()

    def wait(self, seconds=240):
        """Until it is up, dead or out of time. Tells whether it is up."""
        deadline = time.monotonic() + seconds
        while self.alive and not self.up and time.monotonic() < deadline:
            time.sleep(0.5)
        return self.up

    def stop(self):
        if self.process and not self.stopped:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)  # its workers can outlive it
            self.process.wait()
            self.stopped = True

    def capture(self, label, *options, **how):
        """Into `folder / label`, with what it prints in `label.txt` beside it. Gives the exit status."""
        options = ("--pid", self.pid, "--yes", "-o", self.folder / label, *options)
        return nsyspipe("capture", *options, log=self.folder / f"{label}.txt", **how)


class SGLang(Server):
    archive = "sglang"
    route = "/generate"

    def command(self):
        return [
            sys.executable, "-m", "sglang.launch_server", "--model-path", model_folder(self.model),
            "--load-format", "dummy", "--host", "127.0.0.1", "--port", self.port,
            "--attention-backend", "triton", "--sampling-backend", "pytorch", "--grammar-backend", "none",
            "--max-total-tokens", "12000", "--context-length", "8192", "--max-running-requests", "16",
            "--chunked-prefill-size", "1024", "--mem-fraction-static", "0.9",
        ]  # fmt: skip

    def python_path(self):
        one_card = f":{INSIDE}/sglang_one_card" if self.one_card else ""
        return f"{WORK}/sglang:{INSIDE}:{INSIDE}/sglang_only{one_card}"

    def environment(self):
        # Importing every model takes long, and some need packages that are not packed.
        modules = {path.stem for path in (WORK / "sglang/sglang/srt/models").glob("*.py")}
        unused = modules - {
            "glm4_moe",
            "qwen2_moe",
            "qwen3",
            "qwen3_moe",
            "deepseek_v2",
            "llama",
            "llama_eagle",
        }
        return {
            "OMP_NUM_THREADS": "2",
            "SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS": str(int(self.one_card)),
            "SGLANG_DISABLED_MODEL_ARCHS": ",".join(sorted(unused)),
            "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
            "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
            "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
            "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # the Rust one needs a newer PyTorch
            "SGLANG_CACHE_DIR": f"{WORK}/cache/sglang",
            "SGLANG_JIT_CACHE_DIR": f"{WORK}/cache/sglang/jit",
        }

    def answers(self):
        return b"fired up" in self.log.read_bytes()  # its /health would generate a token

    def request(self, prompt, tokens, sampling):
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True} | sampling
        return {"input_ids": prompt, "sampling_params": sampling, "stream": True}

    def tokens_so_far(self, chunk):
        return chunk.get("meta_info", {}).get("completion_tokens")


class Vllm(Server):
    archive = "vllm"
    route = "/v1/completions"

    def command(self):
        # With a cache of fixed size, servers can start side by side on one card.
        return [
            "vllm", "serve", model_folder(self.model), "--load-format", "dummy",
            "--host", "127.0.0.1", "--port", self.port,
            "--kv-cache-memory-bytes", "1300000000", "--gpu-memory-utilization", "0.02",
            *(["--worker-cls", "one_card.Worker"] if self.one_card else []),
        ]  # fmt: skip

    def python_path(self):
        return f"{WORK}/vllm:{INSIDE}"

    def environment(self):
        return {
            "VLLM_CACHE_ROOT": f"{WORK}/cache/{self.port}",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            # FlashInfer and DeepGEMM are not packed, and symmetric memory needs a GPU for each rank.
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
            "VLLM_USE_DEEP_GEMM": "0",
            "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        }

    def answers(self):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{self.port}/health", timeout=2):
            return True
        return False

    def request(self, prompt, tokens, sampling):
        usage = {"include_usage": True, "continuous_usage_stats": True}
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return body | {"stream": True, "stream_options": usage} | sampling

    def tokens_so_far(self, chunk):
        return chunk["usage"]["completion_tokens"] if chunk.get("choices") else None


@contextmanager
def running(*servers, seconds=240):
    """Starts the servers side by side, yields those that came up in time, and stops them all.

    The others are stopped first: a server that is still starting would spoil the figures.
    """
    began = time.monotonic()

    def bring_up(server):
        server.start()
        up = server.wait(began + seconds - time.monotonic())
        print(f"[{time.monotonic() - began:.0f} s] {server.name} is {'up' if up else 'NOT up'}", flush=True)
        if not up:
            print(f"    its exit status is {server.process.poll()}")
            server.stop()
            last = server.log.read_text(errors="replace").splitlines()[-6:]
            print(*(f"    {line[:220]}" for line in last), sep="\n", flush=True)
        return up

    try:
        with ThreadPoolExecutor(len(servers)) as pool:
            ups = list(pool.map(bring_up, servers))
        yield list(itertools.compress(servers, ups))
    finally:
        for server in servers:
            server.stop()
