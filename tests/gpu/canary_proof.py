"""The canary's presets on a real SGLang and a real vLLM. Install the kit of servers/README.md, then:

    python -m tests.gpu.canary_proof [--seconds LIMIT] [SERVER...]

Each server starts under `canary run --preset`. It must stay clean under mixed traffic, answer as it does
unwatched and as a twin without the canary does, and have a stray write from inside its graph caught at its
step and slot. A `brief` server must only stay clean. Prints JSON for each check. costs.py does the timing.
"""

import argparse
import json
import random
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from nsyspipe.canary.control.config import preset_path
from nsyspipe.canary.control.logs import read_report
from tests.gpu.servers import SGLang, Vllm
from tests.gpu.servers.install import CHECKOUT, KIT, WORK, wait_until_installed
from tests.gpu.servers.models import MODELS
from tests.gpu.servers.server import RESULTS, environment

CANARY = [sys.executable, "-m", "nsyspipe", "canary"]
# A line to add to each of these modules, which does nothing in another script's servers.
SGLANG, VLLM = "sglang/sglang/srt", "vllm/vllm"
PLANTS = [
    (f"{SGLANG}/model_loader/weight_utils.py", "weights(__name__)"),
    (f"{SGLANG}/model_executor/model_runner.py", "runner(ModelRunner)"),
    (
        f"{SGLANG}/model_executor/runner/decode_cuda_graph_runner.py",
        "replay(DecodeCudaGraphRunner, 'execute')",
    ),
    (f"{SGLANG}/disaggregation/fake/conn.py", "transfers(FakeKVReceiver)"),
    (f"{SGLANG}/disaggregation/decode.py", "no_peer(__name__)"),
    (f"{VLLM}/model_executor/model_loader/weight_utils.py", "weights(__name__)"),
    (f"{VLLM}/v1/worker/gpu/model_runner.py", "runner(GPUModelRunner)"),
    (f"{VLLM}/v1/worker/gpu_model_runner.py", "runner(GPUModelRunner)"),
    (f"{VLLM}/v1/worker/gpu_model_runner.py", "replay(GPUModelRunner, '_model_forward')"),
    (f"{VLLM}/v1/worker/gpu/cudagraph_utils.py", "replay(ModelCudaGraphManager, 'run_fullgraph')"),
    (f"{VLLM}/v1/worker/gpu/cudagraph_utils.py", "replay(CudaGraphManager, 'run_pw_graph')"),
]
MODELS["dense"] = MODELS["qwen3_1.5b"] | {"num_hidden_layers": 6}
MODELS["two_layers"] = MODELS["qwen3_1.5b"] | {"num_hidden_layers": 2}
MODELS["hybrid"] = MODELS["llama_1b"] | {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 256,
}  # fmt: skip
MODELS["mla_v3"] = MODELS["deepseek_v3"] | {"num_hidden_layers": 3, "first_k_dense_replace": 3}
MODELS["mla_v2"] = MODELS["deepseek_v2_lite"] | {"num_hidden_layers": 3, "vocab_size": 32000}


class Watched:
    """Seven or eight requests run at once, and the others wait their turn."""

    has_canary = True

    def command(self):
        run = [*CANARY, "run", "--preset", self.preset, "--"] if self.has_canary else []
        return [*run, *super().command(), *self.quick]

    def python_path(self):
        return f"{super().python_path()}:{CHECKOUT}:{CHECKOUT}/tests/gpu"

    def environment(self):
        return super().environment() | {"CANARY_PLANT": "1", "VLLM_SERVER_DEV_MODE": "1"}

    def post(self, route, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{route}", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request, timeout=200) as response:
            return response.read()

    def report(self):
        return read_report([self.folder / "canary-logs"])

    def arm(self, *options):
        """Returns once each rank has opened its new log."""
        logs = self.folder / "canary-logs"
        number = json.loads((logs / "armed.json").read_text())["arming"] + 1
        ranks = len(self.report()["ranks"])
        command = [*CANARY, "arm", *options, "--logs", logs]
        subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.DEVNULL)
        until(lambda: len(list(logs.glob(f"{number:03}-rank*"))) == ranks)

    def arm_edited(self, old, new):
        (config := self.folder / "edited.toml").write_text(
            preset_path(self.preset).read_text().replace(old, new)
        )
        self.arm("--config", config)


class WatchedSGLang(Watched, SGLang):
    preset, flush = "sglang-paged", "/flush_cache"
    quick = (
        "--sleep-on-idle", "--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", "1", "4", "8",
        "--max-running-requests", "7",
    )  # fmt: skip

    def answer(self, prompt, tokens):
        return json.loads(self.post(self.route, self.request(prompt, tokens, {}) | {"stream": False}))["text"]


class WatchedVllm(Watched, Vllm):
    preset, flush = "vllm", "/reset_prefix_cache"
    quick = ("--max-num-seqs", "8", "--max-num-batched-tokens", "1024", "--max-model-len", "4096")

    def answer(self, prompt, tokens):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return json.loads(self.post(self.route, body))["choices"][0]["text"]


def all_servers():
    small = ["--kv-cache-memory-bytes", "200000000"]
    # Inductor times its kernels to choose among them, so two compiled servers can round differently.
    uncompiled = [*small, "-cc", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}']
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1}
    tp2 = ["--disable-custom-all-reduce", "--tensor-parallel-size", "2"]
    processes = ["--distributed-executor-backend", "mp"]
    decode_node = ["--disaggregation-mode", "decode", "--disaggregation-transfer-backend", "fake"]
    servers = [
        WatchedVllm("vllm", "dense", small),
        WatchedVllm("vllm-uncompiled", "dense", uncompiled),
        WatchedVllm("vllm-uncompiled-twin", "dense", uncompiled),
        WatchedVllm("vllm-mla", "mla_v2", small),
        WatchedVllm("vllm-runner1", "dense", small, env={"VLLM_USE_V2_MODEL_RUNNER": "0"}),
        WatchedVllm("vllm-offload", "dense", [*small, "--kv-offloading-size", "1"]),
        WatchedVllm("vllm-tp2", "two_layers", [*small, *tp2, *processes], one_card=True),
        WatchedVllm("vllm-hybrid-brief", "hybrid", small),
        WatchedVllm("vllm-ngram-brief", "dense", [*small, "--speculative-config", json.dumps(ngram)]),
        WatchedSGLang("sglang", "dense"),
        WatchedSGLang("sglang-twin", "dense"),
        # With room for every prompt, so that a second run finds the same prefixes.
        WatchedSGLang("sglang-mla", "mla_v3", ["--page-size", "16", "--max-total-tokens", "80000"]),
        WatchedSGLang("sglang-decode", "dense", decode_node),
        WatchedSGLang("sglang-hicache", "dense", ["--enable-hierarchical-cache", "--hicache-ratio", "4"]),
        WatchedSGLang("sglang-tp2", "two_layers", tp2, one_card=True),
        WatchedSGLang("sglang-dp2-brief", "two_layers", ["--dp-size", "2"], one_card=True),
        WatchedSGLang("sglang-large", "dense", ["--max-total-tokens", "250000"]),
    ]
    for server in servers:
        server.has_canary = not server.name.endswith("-twin")
    return servers


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)


def mixed_requests(count):
    """Prompts of 20 to 1,400 tokens, many with a prefix in common, and answers of 100 to 400."""
    seeded = random.Random(0)

    def tokens(low, high):
        return [seeded.randrange(300, 30_000) for _ in range(seeded.randrange(low, high))]

    prefixes = [[], [], [], *(tokens(400, 900) for _ in range(20))]
    return [(seeded.choice(prefixes) + tokens(20, 500), seeded.randrange(100, 400)) for _ in range(count)]


def answers(server, requests, meanwhile=lambda: None):
    """The first request is held until the others are queued, so every run forms the same batches."""
    time.sleep(0.3)  # a server flushes its cache only when idle
    server.post(server.flush, {})
    hold, held = server.folder / "hold", server.folder / "held"
    held.unlink(missing_ok=True)
    hold.touch()
    with ThreadPoolExecutor(len(requests)) as pool:
        try:
            futures = [pool.submit(server.answer, *requests[0])]
            until(lambda: held.exists() or futures[0].done())
            for request in requests[1:]:
                time.sleep(0.04)
                futures.append(pool.submit(server.answer, *request))
            time.sleep(0.5)
            meanwhile()
        finally:
            hold.unlink()
    return [future.result() for future in futures]


class Checks:
    def __init__(self):
        self.began, self.failed, self.answers = time.monotonic(), [], {}

    def say(self, server, check, passed, **facts):
        self.failed += [] if passed else [f"{server}: {check}"]
        line = dict(
            s=round(time.monotonic() - self.began), server=server, check=check, passed=passed, **facts
        )
        print(json.dumps(line), flush=True)

    def clean(self, server, check, steps, **facts):
        time.sleep(0.5)  # an idle server's log catches up
        report = server.report()
        keys = (
            "steps",
            "skipped",
            "gaps",
            "writes",
            "unchanged",
            "replica",
            "compared",
            "batch_sizes",
            "host_ms",
            "gpu_ms",
        )
        self.say(
            server.name,
            check,
            report["verdict"] == "clean"
            and all(
                min(rank["steps"], rank["writes"] + rank["unchanged"]) >= steps for rank in report["ranks"]
            ),
            verdict=report["verdict"],
            ranks=[{key: rank[key] for key in keys} for rank in report["ranks"]],
            other_writer=[rank["settings"].get("other_writer") for rank in report["ranks"]],
            problems=report["problems"],
            findings=[one | {"changes": one["changes"][:2]} for one in report["findings"][:2]],
            **facts,
        )

    def same(self, server, check, first, second):
        equal = sum(one == other for one, other in zip(first, second, strict=True))
        words = {word for answer in first for word in answer.split()}
        self.say(
            server.name, check, equal == len(first), equal=equal, of=len(first), distinct_tokens=len(words)
        )

    def prove(self, server):
        is_brief = server.name.endswith("-brief")
        requests = mixed_requests(16 if is_brief else 72)
        watched = self.answers[server.name] = answers(server, requests)
        if not server.has_canary:
            return
        self.clean(server, "mixed traffic", 200 if is_brief else 2000)
        if is_brief:
            return
        # Transfers finish in their own time, so with them the batches differ from run to run.
        repeats = not any(rank["settings"]["other_writer"] for rank in server.report()["ranks"])
        short = [(prompt[::-1], 40 + 5 * number) for number, (prompt, _) in enumerate(requests[:5])]
        is_large = server.name.endswith("-large")  # it is read in stripes, one layer at a time
        repeats &= not is_large
        if repeats:
            server.arm_edited("# [eager]\n# every = 10\n# tolerance", "[eager]\nevery = 3\ntolerance")
            compared = answers(server, short)
            self.clean(server, "eager comparison", 50)
        server.arm_edited("steps = 2000", "steps = 0")
        unwatched = answers(server, short)
        if repeats:
            self.same(server, "answers with the eager comparison", unwatched, compared)
        # Ranks that share a card take 4 ms for each collective. SGLang evicts other prefixes the second time.
        if repeats and not server.one_card and not server.name.endswith("sglang"):
            self.same(server, "answers as unwatched", watched, answers(server, requests))

        server.arm_edited("# layers = [0, -1]", "layers = [1]" if is_large else "")
        struck = answers(server, short, (server.folder / "strike").touch)
        time.sleep(0.5)
        planted, report = json.loads((server.folder / "struck.json").read_text()), server.report()
        found = [{key: one[key] for key in (*planted, "verdict", "where")} for one in report["findings"]]
        caught = found == [planted | {"verdict": "aliasing", "where": "replay"}]
        if is_large and len(found) == 1:
            one = report["findings"][0]
            caught = one["since_step"] <= planted["step"] <= one["step"] and one["slot"] == planted["slot"]
        self.say(
            server.name,
            "stray write",
            caught,
            planted=planted,
            found=found[:3],
            changed_answers=struck != unwatched,
        )
        with (server.folder / "report.txt").open("w") as text:
            subprocess.run([*CANARY, "report", server.folder / "canary-logs"], cwd=CHECKOUT, stdout=text)

        if server.name in ("sglang-decode", "sglang-hicache"):
            server.arm("--config", KIT / "sglang_canary.toml")
            answers(server, [(prompt, 20) for prompt, _ in requests])
            verdict = server.report()["verdict"]
            self.say(
                server.name, "a config blind to transfers is alarmed", verdict == "aliasing", verdict=verdict
            )

    def index_pool(self):
        wait_until_installed("sglang")
        server = WatchedSGLang("index-pool", "dense")
        env = environment() | SGLang.environment(server) | {"PYTHONPATH": server.python_path()}
        command = [sys.executable, CHECKOUT / "tests/gpu/canary_index_pool.py"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=150)
        self.say(
            server.name, "real pool class", not done.returncode, output=(done.stdout + done.stderr)[-900:]
        )

    def attempt(self, name, action, *arguments):
        try:
            action(*arguments)
        except Exception as error:
            self.say(name, action.__name__, False, error=repr(error))

    def run(self, server):
        server.start()
        if not server.wait(200):
            lines = server.log.read_text(errors="replace").splitlines()
            self.say(server.name, "start", False, log=[line[:200] for line in lines if "Error" in line][-3:])
        else:
            self.say(server.name, "start", True)
            self.attempt(server.name, self.prove, server)
        server.stop()


def add_plants(archive):
    wait_until_installed(archive)
    for module, call in (plant for plant in PLANTS if plant[0].startswith(archive)):
        line = f"\nif __import__('os').getenv('CANARY_PLANT'): import canary_plant as plant; plant.{call}\n"
        if line not in (WORK / module).read_text():
            with (WORK / module).open("a") as source:  # another script's server may be importing it
                source.write(line)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=480)
    parser.add_argument("names", nargs="*", metavar="SERVER")
    options = parser.parse_args()
    servers = [one for one in all_servers() if one.name in options.names or not options.names]
    checks = Checks()
    for archive in {server.archive for server in servers}:
        add_plants(archive)
    try:
        with ThreadPoolExecutor(len(servers) + 1) as pool:
            futures = [pool.submit(checks.attempt, one.name, checks.run, one) for one in servers]
            if "index-pool" in options.names or not options.names:
                futures.append(pool.submit(checks.attempt, "index-pool", checks.index_pool))
            with suppress(TimeoutError):
                until(lambda: all(future.done() for future in futures), options.seconds)
            for server in servers:
                server.stop()
        for server in servers:
            if {server.name, twin := f"{server.name}-twin"} <= checks.answers.keys():
                checks.same(
                    server, "answers as without the canary", checks.answers[server.name], checks.answers[twin]
                )
    finally:
        for server in servers:
            server.stop()
    print(f"Failed: {checks.failed or 'nothing'}. Logs are in {RESULTS}.")
    return bool(checks.failed)


if __name__ == "__main__":
    sys.exit(main())
