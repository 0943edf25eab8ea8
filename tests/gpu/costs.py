"""What the canary and the sampler add to a step of a real server. Install the kit of servers/README.md, then:

    python -m tests.gpu.costs [--prove] [SERVER:canary:SECONDS | SERVER:sampler:SECONDS[:HZ]]...

A shared host changes its speed by a third within tens of steps, which is more than either tool costs. So the
scheduler itself (step_clock.py) turns the tool on and off every few steps, under steady traffic, and each
block is held against its neighbour. The sampler at 0 Hz is a control, and must come out at zero.

If $QUIET_FILE is set, the timing waits until that file exists. `--prove` first runs the checks of
canary_proof.py. Prints JSON for each figure, and leaves the steps' times in $RESULTS_OUT.
"""

import argparse
import json
import lzma
import os
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from nsyspipe.canary.control.config import preset_path, read_config
from nsyspipe.canary.control.launch import _write_config
from nsyspipe.errors import NsyspipeError
from tests.gpu.canary_proof import Checks, WatchedSGLang, WatchedVllm, add_plants, until
from tests.gpu.servers import RESULTS, WORK, environment, measure, running, traffic, wait_until_installed

CLOCK = {"plant": {"scheduler": "step_clock:tick"}}
SERVERS = {
    "sglang": lambda name: WatchedSGLang(name, "dense", **CLOCK),
    "sglang-large": lambda name: WatchedSGLang(name, "dense", ["--max-total-tokens", "250000"], **CLOCK),
    "sglang-gpu-bound": lambda name: WatchedSGLang(name, "qwen3_4b", **CLOCK),
    "vllm": lambda name: WatchedVllm(name, "dense", ["--kv-cache-memory-bytes", "200000000"], **CLOCK),
    "vllm-gpu-bound": lambda name: WatchedVllm(name, "qwen3_4b", **CLOCK),
}
USUAL = [
    "sglang:sampler:14",
    "sglang:sampler:6:0",
    "sglang:canary:4",
    "sglang-large:canary:4",
    "vllm:canary:4",
]
REQUEST = (128, 600)
CANARY_LIMIT_MS, SAMPLER_LIMIT_PERCENT = 0.3, 2
# The GPU runs behind the host, so a block's first steps may wait for the canary's kernels of the last.
CANARY_BLOCK, SETTLING_STEPS = 6, 2
SAMPLER_BLOCK = 2
REQUEST_EDGE_S = 0.03


def alternated(server, batch, seconds, **trial):
    """Pairs of blocks, without those around a request's start and end, which hold prefills and idle time."""
    (result := server.folder / "steps.json").unlink(missing_ok=True)
    with traffic(server, [REQUEST] * batch) as seen:
        (draft := server.folder / "draft.json").write_text(json.dumps(trial | {"seconds": seconds}))
        draft.rename(server.folder / "trial.json")
        until(result.exists, seconds + 10)
    edges = [chunks[end][0] for chunks in seen.answers for end in (0, -1)]
    return [
        pair
        for pair in json.loads(result.read_text())
        if not any(pair["began"] - REQUEST_EDGE_S < edge < pair["ended"] + REQUEST_EDGE_S for edge in edges)
    ]


def figures(pairs, settling=0):
    off, on = ([statistics.fmean(pair[side][settling:]) for pair in pairs] for side in ("off", "on"))
    added, step_ms = [b - a for a, b in zip(off, on, strict=True)], statistics.fmean(off)
    mean, error = statistics.fmean(added), statistics.stdev(added) / len(added) ** 0.5
    return {
        "pairs": len(added),
        "step_ms": round(step_ms, 3),
        "added_ms": round(mean, 4),
        "standard_error_ms": round(error, 4),
        "percent": round(100 * mean / step_ms, 2),
        "standard_error_percent": round(100 * error / step_ms, 2),
    }


def arm(server, **settings):
    """The command would wait for a step."""
    logs = server.folder / "canary-logs"
    armed = json.loads((logs / "armed.json").read_text())
    _write_config(read_config(preset_path(server.preset)) | settings, logs, armed["round"] + 1)
    until(lambda: any(logs.glob(f"{armed['arming'] + 1:03}-rank*")))


def canary(server, checks, seconds):
    pairs = alternated(server, 4, seconds, block=CANARY_BLOCK)
    cost = figures(pairs, SETTLING_STEPS)
    checks.say(server.name, "the canary's cost", cost["added_ms"] <= CANARY_LIMIT_MS, **cost)
    checks.clean(server, "while timed", len(pairs) * CANARY_BLOCK)
    return pairs


def sampler(server, checks, seconds, rate=None):
    """py-spy makes up for the samples that it missed while stopped, so its blocks get twice the rate."""
    from nsyspipe.capture import sampler as product
    from nsyspipe.capture.tree import find_tree

    rate, facts = product.RATE_HZ if rate is None else int(rate), {}
    program, pid = product.find_py_spy(), find_tree(server.pid).ranks[0].pid
    arm(server, steps=0)
    with ExitStack() as stack:
        if rate:
            stack.enter_context(mock.patch.object(product, "RATE_HZ", rate))
            spy = stack.enter_context(product._PySpy(program, pid, server.folder))
            until(spy.has_started)
            process = spy._process
        else:
            stack.callback((process := stack.enter_context(subprocess.Popen(["sleep", "100"]))).kill)
        pairs = alternated(server, 1, seconds, block=SAMPLER_BLOCK, pid=process.pid)
        if rate:
            spy.stop()
            try:
                facts = {"reads_a_second": round(1000 / spy.samples().interval_ms)}
            except NsyspipeError as error:
                facts = {"problem": str(error)}
    cost = figures(pairs)
    passed = cost["percent"] <= SAMPLER_LIMIT_PERCENT
    if not rate:
        passed = abs(cost["percent"]) <= 3 * cost["standard_error_percent"]
    checks.say(server.name, f"sampling at {rate} Hz", passed, **cost, **facts)
    return pairs


def make_ready(server, checks, prove):
    if prove:
        checks.attempt(server.name, checks.prove, server)
    measure(server, tokens=20)  # a worker that has not met a hook would not open the new log
    # The blocks that it does not see write the cache too, so it must not judge the time between replays.
    arm(server, steps=100_000, between=False)
    for batch in (1, 4):  # compiles the server's kernels and the canary's
        measure(server, batch, tokens=40)


def time_all(up, cases, checks, out):
    def timed(server, tool, *numbers):
        pairs = {"canary": canary, "sampler": sampler}[tool](server, checks, *map(float, numbers))
        name = "-".join([server.name, tool, *numbers])
        (out / f"{name}.json.xz").write_bytes(lzma.compress(json.dumps(pairs).encode(), preset=1))

    for name, *case in sorted(cases, key=lambda case: case[1]):  # the sampler's cases end the watch
        if server := next((one for one in up if one.name == f"costs-{name}"), None):
            checks.attempt(name, timed, server, *case)
        else:
            checks.say(name, "start", False)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--prove", action="store_true")
    parser.add_argument("cases", nargs="*", default=USUAL)
    options = parser.parse_args()
    cases = [case.split(":") for case in options.cases]
    servers = [SERVERS[name](f"costs-{name}") for name in dict.fromkeys(name for name, *_ in cases)]
    (out := Path(os.environ.get("RESULTS_OUT", RESULTS))).mkdir(parents=True, exist_ok=True)
    checks = Checks()
    for archive in {server.archive for server in servers}:
        add_plants(archive)
    wait_until_installed("nsyspipe")
    sys.path.append(f"{WORK}/nsyspipe")
    os.environ["PATH"] = environment()["PATH"]
    try:
        with running(*servers) as up:
            with ThreadPoolExecutor() as pool:
                for server in up:
                    pool.submit(checks.attempt, server.name, make_ready, server, checks, options.prove)
            print("ready for a quiet machine", flush=True)
            if quiet := os.environ.get("QUIET_FILE"):
                until(Path(quiet).exists, 900)
            time_all(up, cases, checks, out)
    finally:
        for server in servers:
            for kept in (*server.folder.glob("server.log"), *server.folder.glob("report.txt")):
                shutil.copy(kept, out / f"{server.name}-{kept.name}")
    print(f"Failed: {checks.failed or 'nothing'}.")
    return bool(checks.failed)


if __name__ == "__main__":
    sys.exit(main())
