"""Capture real servers in the layouts that users run, and check each capture against an independent client.

    RESULTS_OUT=DIR python -m tests.gpu.deployments [SERVER...] </dev/null >log 2>&1

Needs the kit of tests/gpu/servers. The servers share the card and are captured side by side, so no check is
about speed. DIR gets each server's outcomes, logs and scrubbed captures. Exits with 1 if a check fails.
"""

import json
import os
import re
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from tests.gpu.servers import MODELS, WORK, SGLang, Vllm, measure, nsyspipe, traffic

START_SECONDS, CAPTURE_SECONDS = 200, 90
_SMALL = {"num_hidden_layers": 4, "max_position_embeddings": 16384}
MODELS["deployed_dense"] = MODELS["qwen3_1.5b"] | _SMALL
MODELS["deployed_moe"] = MODELS["qwen3_moe"] | _SMALL
MODELS["deployed_mamba"] = {
    "architectures": ["JambaForCausalLM"], "model_type": "jamba", "torch_dtype": "bfloat16",
    "num_hidden_layers": 8, "attn_layer_period": 4, "attn_layer_offset": 2, "hidden_size": 2048,
    "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8, "num_experts": 1,
    "num_experts_per_tok": 1, "mamba_dt_rank": 128, "vocab_size": 32000, "max_position_embeddings": 8192,
}  # fmt: skip

SGLANG = ["--sleep-on-idle", "--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", "1", "2", "4", "16"]
# Without torch.compile it starts in half the time.
VLLM = ["--max-num-seqs", "4", "--max-num-batched-tokens", "2048"]
VLLM += ["-cc", '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}']
SMALL_CACHE = ["--max-total-tokens", "4200", "--max-running-requests", "18"]
SPLIT = ["--distributed-executor-backend", "mp"]
PROFILER = {
    "profiler": "torch", "torch_profiler_dir": "profiles", "ignore_frontend": True,
    "torch_profiler_with_stack": False,
}  # fmt: skip
# Without a compiler there is no agent and so no hold, which leaves the pause.
NO_AGENT = {"CC": "false", "XDG_CACHE_HOME": f"{WORK}/cache/no_agent", "NSYSPIPE_ADMIN_KEY": "admin"}
LAUNCH = ["env", *(f"{name}={value}" for name, value in NO_AGENT.items()), "nsyspipe", "launch", "--"]
LAUNCH += ["env", "-u", "CC", "-u", "XDG_CACHE_HOME"]


@dataclass
class Case:
    label: str
    options: str
    clients: int = 0
    manifest: dict = field(default_factory=dict)  # what it must hold
    result: dict = field(default_factory=dict)
    ranks: int | None = None  # with steps
    env: dict = field(default_factory=dict)


def replicas():
    own = {"replicas": 2, "batch": 2, "idle_ranks": []}
    return [
        Case("own", "--batch 2 --steps 16", manifest=own, result={"batch": 2}, ranks=2),
        Case("one_client", "--no-load --seconds 0.3", clients=1, manifest={"replicas": 2}),
    ]


PAUSE = Case("pause", "--no-load --seconds 0.3", clients=2, manifest={"stop": "pause"}, env=NO_AGENT)
PREFILL = Case(
    "prefill", "--phase prefill --context 8k", manifest={"prefill_tokens": 8192}, result={"phase": "prefill"}
)
SERVERS = {
    "vllm_pp": (
        lambda name: Vllm(name, "deployed_dense", [*VLLM, "-pp", "2", *SPLIT], one_card=True),
        [Case("own", "--steps 16", ranks=2), Case("busy", "--no-load --seconds 0.3", clients=2, ranks=2)],
    ),
    "vllm_dp_ep": (
        lambda name: Vllm(name, "deployed_moe", [*VLLM, "-dp", "2", "-ep"], one_card=True),
        replicas(),
    ),
    "vllm_dp": (lambda name: Vllm(name, "deployed_dense", [*VLLM, "-dp", "2"], one_card=True), replicas()),
    "vllm_mamba": (
        lambda name: Vllm(name, "deployed_mamba", VLLM),
        [Case("own", "--batch 2 --steps 30", result={"batch": 2, "layers": 8})],
    ),
    "vllm_torch": (
        lambda name: Vllm(name, "llama_1b", [*VLLM, "--profiler-config", json.dumps(PROFILER)]),
        [
            Case("busy", "--via torch --no-load", clients=3, manifest={"via": "torch"}),
            Case("prefill", "--via torch --phase prefill", result={"phase": "prefill"}),
        ],
    ),
    "vllm_torch_speeds_up": (
        lambda name: Vllm(
            name, "llama_1b", [*VLLM, "--profiler-config", json.dumps(PROFILER)],
            plant={"scheduler": "faults:slow_until_profiled"},
        ),
        [Case("busy", "--via torch --no-load", clients=3, manifest={"via": "torch"})],
    ),
    "vllm_pause": (
        lambda name: Vllm(
            name, "deployed_dense", [*VLLM, "--max-model-len", "16384"], wrapper=LAUNCH,
            env={"VLLM_SERVER_DEV_MODE": "1"},
        ),
        [PAUSE, PREFILL, Case("contexts", "--context 1k,8k --steps 20")],
    ),
    "sglang_dp": (
        lambda name: SGLang(name, "deployed_dense", [*SGLANG, "--dp-size", "2"], one_card=True),
        replicas(),
    ),
    "sglang_dp_attention": (
        lambda name: SGLang(
            name, "deployed_moe",
            [*SGLANG, "--tp", "2", "--attn-dp-size", "2", "--disable-custom-all-reduce"], one_card=True,
        ),
        replicas(),
    ),
    "sglang_small_cache": (
        lambda name: SGLang(name, "deployed_dense", [*SGLANG, *SMALL_CACHE]),
        [
            Case("batch_16", "--batch 16", result={"batch": 16}),
            Case("batches", "--batch 1,3,18 --steps 20"),
        ],
    ),
    "sglang_pause": (
        lambda name: SGLang(
            name, "deployed_dense", [*SGLANG, "--context-length", "16384", "--admin-api-key", "admin"],
            wrapper=LAUNCH,
        ),
        [PAUSE, PREFILL],
    ),
}  # fmt: skip


def faults_of(case, folder, result):
    """Where a capture differs from what it should be."""
    points = sorted(folder.glob("*/manifest.json"))
    if points:
        asked = re.search(r"--(?:batch|context) (\S+,\S+)", case.options)[1].split(",")
        if not len(points) == len(result["groups"]) == len(asked):
            yield f"{len(points)} captures and {len(result['groups'])} groups for {asked}"
    else:
        manifest = json.loads((folder / "manifest.json").read_text())
        yield from (
            f"{key} is {manifest[key]}" for key, value in case.manifest.items() if manifest[key] != value
        )
        if not (manifest["measured_ms"] or manifest["measured_ttft_ms"]):
            yield "nothing was measured untraced"
    yield from (f"{key} is {result[key]}" for key, value in case.result.items() if result[key] != value)
    if abs(sum(result["ledger"].values()) - result["step_ms"]) > 1e-3 * result["step_ms"]:
        yield "the ledger does not sum to the step"
    if result["ledger"]["unexplained"] > 0.1 * result["step_ms"]:
        yield f"{result['ledger']['unexplained']:.2f} of {result['step_ms']:.2f} ms are unexplained"
    stepping = sum(rank["steps"]["kind"].count(result["phase"]) > 2 for rank in result["ranks"])
    if stepping < (case.ranks or 1):
        yield f"{stepping} ranks have steps"
    if case.label == "one_client" and any(each["id"] == "straggler" for each in result["findings"]):
        yield "an idle replica makes a straggler"
    given = re.search(r"--steps (\d+)", case.options)
    if given or "--via torch" in case.options:
        asked = int(given[1]) if given else {"decode": 50, "prefill": 10}[result["phase"]]
        counts = [group["steps"] for group in result["groups"]] or [result["steps"][result["phase"]]]
        yield from (f"{count} steps for {asked}" for count in counts if not 0.7 <= count / asked <= 1.6)


def keep(folder, out):
    nsyspipe("scrub", folder, "-o", out / folder.name, log=folder.with_name(f"{folder.name}_scrub.txt"))


def run_case(server, case):
    # A long answer stays on its replica throughout a window.
    take_turns = {"-pp", "-ep", "--tp"} & set(server.flags)  # on the card, in slow steps
    tokens = 150 if take_turns else 1500
    shapes = [(128, tokens + 10 * client) for client in range(case.clients)]
    began = time.monotonic()
    with traffic(server, shapes) if shapes else nullcontext() as seen:
        options = (*case.options.split(), "--no-sampling", "--json")
        status = server.capture(case.label, *options, seconds=CAPTURE_SECONDS, env=case.env)
    said = (server.folder / f"{case.label}.txt").read_text()
    outcome = {"server": server.name, "case": case.label, "seconds": round(time.monotonic() - began)}
    faults = [f"exit status {status}"] * bool(status)
    if document := re.search(r"(?ms)^\{$.*^\}$", said):
        result = json.loads(document[0])
        faults += faults_of(case, server.folder / case.label, result)
        outcome |= {key: result[key] for key in ("step_ms", "measured_ms", "batch", "layers")}
        outcome["steps"] = result["steps"][result["phase"]]
        outcome["findings"] = {each["id"]: round(each["ms"], 2) for each in result["findings"]}
        outcome["warnings"] = [each["id"] for each in result["warnings"]]
    outcome["told_s"] = re.findall(r"(?:held|paused|stood still|stalled the server) for\D* ([\d.]+) s", said)
    if seen:
        outcome["clients_waited_s"] = [round(seconds, 2) for _, seconds in seen.pauses if seconds > 0.25]
        faults += [f"{seen.dropped} requests were dropped"] * bool(seen.dropped)
    return outcome | {"faults": faults}


def run(name):
    build, cases = SERVERS[name]
    server, out, outcomes = build(name), Path(os.environ["RESULTS_OUT"]) / name, []
    out.mkdir(parents=True, exist_ok=True)

    def copy_logs():
        for log in (*server.folder.glob("*.txt"), server.log):
            text = log.read_bytes()
            (out / log.name).write_bytes(text[:20_000] + text[20_000:][-100_000:])

    def copy_logs_until_stopped():
        """In case the machine's time ends first."""
        while not server.stopped:
            time.sleep(3)
            copy_logs()

    def note(outcome):
        outcomes.append(outcome)
        print(json.dumps(outcome), flush=True)
        (out / "outcomes.json").write_text(json.dumps(outcomes, indent=1))
        copy_logs()

    try:
        began = time.monotonic()
        server.start()
        threading.Thread(target=copy_logs_until_stopped, daemon=True).start()
        if not server.wait(START_SECONDS):
            raise RuntimeError("it did not start")
        note({"server": name, "up_s": round(time.monotonic() - began), "faults": []})
        measure(server, batch=2, tokens=20)  # compiles the kernels
        with ThreadPoolExecutor(1) as scrubbing:
            for case in cases:
                try:
                    note(run_case(server, case))
                except Exception:
                    note({"server": name, "case": case.label, "faults": [traceback.format_exc()]})
                scrubbing.submit(keep, server.folder / case.label, out)
        measure(server, batch=2, tokens=20)  # it still serves
    except Exception:
        note({"server": name, "faults": [traceback.format_exc()]})
    finally:
        server.stop()
    return not any(outcome["faults"] for outcome in outcomes)


if __name__ == "__main__":
    names = sys.argv[1:] or list(SERVERS)
    with ThreadPoolExecutor(len(names)) as pool:
        sys.exit(not all(list(pool.map(run, names))))
