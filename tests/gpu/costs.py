"""What the canary and the sampler add to a step of a real server. Install the kit of servers/README.md, then:

    python -m tests.gpu.costs [--prove] [--rates HZ,HZ] [SERVER:canary:SECONDS | SERVER:sampler:SECONDS]...

A host-bound step drifts by more than either costs. So each trial times a short stretch with the tool against
the stretches without it on both sides, under steady traffic, by a clock in the scheduler. The sampler's rates
take turns in random order with a control, which starts no sampler and must come out at zero.

If $QUIET_FILE is set, the timing waits until that file exists. `--prove` first runs the checks of
canary_proof.py. Prints JSON for each figure, and leaves each stretch's steps in $RESULTS_OUT.
"""

import argparse
import array
import itertools
import json
import lzma
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from bisect import bisect
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from nsyspipe.canary.control.config import preset_path, read_config
from nsyspipe.canary.control.launch import _write_config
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
USUAL = ["sglang:sampler:48", "sglang:canary:17", "vllm:canary:10", "sglang-large:canary:8"]
REQUEST = (128, 900)
CANARY_LIMIT_MS, SAMPLER_LIMIT_PERCENT = 0.3, 2
STRETCH_S = 0.1
# A watched stretch is as long as the presets' `rotate_every`, so it holds one rotation.
WATCHED_STEPS, UNWATCHED_STEPS, MARGIN_STEPS = 256, 130, 12


def steps_so_far(server):
    return (server.folder / "steps.f64").stat().st_size // 8


def stretch_of_steps(server, first, count):
    while steps_so_far(server) <= first + count:
        if not server.alive:
            raise RuntimeError(f"the server has died. See {server.log}.")
        time.sleep(0.005)
    return first, first + count


def stretch_of_time(server):
    first = steps_so_far(server) + 1
    time.sleep(STRETCH_S)
    return first, steps_so_far(server) - 1


def under_traffic(server, batch, seconds, unloaded, trial):
    """`trial` gives its arm and its stretch. Returns each one's step times: before, with, and after."""
    with traffic(server, [REQUEST] * batch) as seen:
        time.sleep(0.3)
        deadline, without, trials = time.monotonic() + seconds, [unloaded()], []
        while time.monotonic() < deadline:
            trials.append(trial())
            without.append(unloaded())
    clock = array.array("d", (server.folder / "steps.f64").read_bytes()[: 8 * steps_so_far(server)])
    # Where requests end and begin there are prefills and idle time, which are no decode steps.
    edges = [bisect(clock, chunks[end][0]) for chunks in seen.answers for end in (0, -1)]
    others = {step for edge in edges for step in range(edge - MARGIN_STEPS, edge + MARGIN_STEPS // 2)}

    def ms(stretch):
        return [round(1e3 * (clock[n + 1] - clock[n]), 4) for n in range(*stretch) if n not in others]

    return [
        (arm, ms(before), ms(stretch), ms(after))
        for (arm, stretch), (before, after) in zip(trials, itertools.pairwise(without), strict=True)
    ]


def figures(trials):
    means = [[statistics.fmean(ms) for ms in sides] for _, *sides in trials if min(map(len, sides)) >= 10]
    unloaded = statistics.fmean((before + after) / 2 for before, _, after in means)
    added = [loaded - (before + after) / 2 for before, loaded, after in means]
    mean, error = statistics.fmean(added), statistics.stdev(added) / len(added) ** 0.5
    return {
        "trials": len(added),
        "step_ms": round(unloaded, 3),
        "added_ms": round(mean, 4),
        "standard_error_ms": round(error, 4),
        "percent": round(100 * mean / unloaded, 2),
        "standard_error_percent": round(100 * error / unloaded, 2),
    }


def arm(server, steps):
    """Returns the pattern of the new logs. The command would take longer than a trial."""
    logs = server.folder / "canary-logs"
    armed = json.loads((logs / "armed.json").read_text())
    _write_config(read_config(preset_path(server.preset)) | {"steps": steps}, logs, armed["round"] + 1)
    return f"{armed['arming'] + 1:03}-rank*"


def canary(server, seconds, checks, _rates):
    def trial():
        pattern, deadline = arm(server, WATCHED_STEPS + 2 * MARGIN_STEPS), time.monotonic() + 10
        while not any(b"progress" in log.read_bytes() for log in server.folder.glob(f"*/{pattern}")):
            if time.monotonic() > deadline:
                raise TimeoutError("the watch did not begin")
            time.sleep(0.003)
        return "canary", stretch_of_steps(server, steps_so_far(server) + MARGIN_STEPS, WATCHED_STEPS)

    def unwatched():  # the watch ends by itself
        return stretch_of_steps(server, steps_so_far(server) + 2 * MARGIN_STEPS, UNWATCHED_STEPS)

    trials = under_traffic(server, 4, seconds, unwatched, trial)
    cost = figures(trials)
    checks.say(server.name, "the canary's cost", cost["added_ms"] <= CANARY_LIMIT_MS, **cost)
    checks.clean(server, "while timed", WATCHED_STEPS)
    return trials


def sampler(server, seconds, checks, rates):
    """Each trial starts py-spy anew. Stopped and continued, it would hurry to make up its samples."""
    from nsyspipe.capture import sampler as product
    from nsyspipe.capture.tree import find_tree

    program, pid = product.find_py_spy(), find_tree(server.pid).ranks[0].pid
    rates, seeded, start_s = [0, *(rates or [product.RATE_HZ])], random.Random(0), [0.05]
    turns = itertools.chain.from_iterable(seeded.sample(rates, len(rates)) for _ in itertools.count())

    def trial():
        began = time.monotonic()
        if not (rate := next(turns)):
            time.sleep(start_s[-1])
            return rate, stretch_of_time(server)
        with mock.patch.object(product, "RATE_HZ", rate), product._PySpy(program, pid, Path(folder)) as spy:
            while not spy.has_started():
                time.sleep(0.002)
            if not spy.running:
                spy.samples()  # raises the reason
            start_s.append(time.monotonic() - began)
            return rate, stretch_of_time(server)

    with tempfile.TemporaryDirectory() as folder:
        trials = under_traffic(server, 1, seconds, lambda: stretch_of_time(server), trial)
    for rate in rates:
        cost = figures([one for one in trials if one[0] == rate])
        passed = cost["percent"] <= SAMPLER_LIMIT_PERCENT
        if not rate:
            passed = abs(cost["percent"]) <= 3 * cost["standard_error_percent"]
        checks.say(server.name, f"sampling at {rate} Hz" if rate else "no sampling", passed, **cost)
    return trials


def make_ready(server, checks, prove):
    if prove:
        checks.attempt(server.name, checks.prove, server)
    arm(server, 2000)
    time.sleep(0.5)
    for batch in (1, 4):  # compiles the server's kernels and the canary's
        measure(server, batch, tokens=40)
    arm(server, 0)


def time_all(up, cases, checks, rates, out):
    def timed(server, tool, seconds):
        trials = {"canary": canary, "sampler": sampler}[tool](server, float(seconds), checks, rates)
        (out / f"{server.name}-{tool}.json.xz").write_bytes(
            lzma.compress(json.dumps(trials).encode(), preset=1)
        )

    for name, *case in cases:
        if server := next((one for one in up if one.name == f"costs-{name}"), None):
            checks.attempt(name, timed, server, *case)
        else:
            checks.say(name, "start", False)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--prove", action="store_true")
    parser.add_argument("--rates", type=lambda text: [int(rate) for rate in text.split(",")])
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
            time_all(up, cases, checks, options.rates, out)
    finally:
        for server in servers:
            for kept in (*server.folder.glob("server.log"), *server.folder.glob("report.txt")):
                shutil.copy(kept, out / f"{server.name}-{kept.name}")
    print(f"Failed: {checks.failed or 'nothing'}.")
    return bool(checks.failed)


if __name__ == "__main__":
    sys.exit(main())
