"""Capture busy real servers again and again, and print the figures of docs/verified.md.

    python -m tests.gpu.soak [--lanes N] [--captures N] [--seconds S] [--nice N] KIND[=SERVERS][@NSYS]...

Install the kit of servers/README.md first. Each lane starts a server, keeps it busy with clients that know
nothing of the captures, captures it several times, and goes on to the next. The first capture attaches.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.gpu.servers import RESULTS, SGLang, Vllm, measure, nsyspipe, running, traffic

# The short requests bring prefills, and a batch that `sglang-misses` has no graph for.
CLIENTS = [(128, 150), (128, 170), (200, 8)]
SLOW_CLIENTS = [(32, 30), (32, 40)]
# A first window must be long enough to fill one of CUPTI's buffers, which is when nsys can crash.
FIRST_SECONDS, LATER_SECONDS = 3, 0.5
GRAPHS = ["--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", "1", "2"]
VLLM_GRAPHS = [
    "--max-num-seqs",
    "4",
    "--compilation-config",
    '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}',
]
LAUNCH = ["nsyspipe", "launch", "--"]


def sglang_on_ranks(name, ranks):
    flags = [*GRAPHS, "4", "--tp-size", ranks, "--disable-custom-all-reduce"]
    return SGLang(name, "qwen3_1.5b_4_layers", flags, one_card=True)


KINDS = {
    "sglang": lambda name: SGLang(name, "qwen3_0.6b", [*GRAPHS, "4"]),
    "sglang-misses": lambda name: SGLang(name, "qwen3_0.6b", GRAPHS),
    "sglang-launched": lambda name: SGLang(name, "qwen3_0.6b", [*GRAPHS, "4"], wrapper=LAUNCH),
    "sglang-tp2": lambda name: sglang_on_ranks(name, 2),
    "sglang-tp4": lambda name: sglang_on_ranks(name, 4),
    "sglang-tp8": lambda name: sglang_on_ranks(name, 8),
    "vllm": lambda name: Vllm(name, "qwen3_0.6b", VLLM_GRAPHS),
    "vllm-eager": lambda name: Vllm(name, "qwen3_0.6b", ["--enforce-eager", "--max-num-seqs", "4"]),
    "vllm-launched": lambda name: Vllm(name, "qwen3_0.6b", VLLM_GRAPHS, wrapper=LAUNCH),
}


def say(**figures):
    print(json.dumps(figures) + "\n", end="", flush=True)


def capture(server, number, out):
    seconds = LATER_SECONDS if number else FIRST_SECONDS
    seconds *= 4 if server.one_card else 1  # ranks that take turns on a card have long steps
    began = time.monotonic()
    status = server.capture(
        str(number), "--no-load", "--seconds", seconds, "--json", env=server.env, seconds=100
    )
    said = (server.folder / f"{number}.txt").read_text()
    if status and number:  # a first window is too large to keep
        kept = out / f"{server.name}-{number}"
        nsyspipe("scrub", server.folder / str(number), "-o", kept, log=server.folder / "scrub.txt")
    shutil.rmtree(server.folder / str(number), ignore_errors=True)
    told, brace, result = said.partition("\n{")
    result = json.JSONDecoder().raw_decode("{" + result)[0] if brace else {}
    if status or not number:
        (out / f"{server.name}-{number}.txt").write_text(told + said[-600:])
    held = [float(seconds) for seconds in re.findall(r"held for ([\d.]+) s", told)]
    steps = result.get("steps", {}).get("decode", 0)
    return {
        "server": server.name,
        "attached": "attaching to" in told,
        "status": status,
        "seconds": round(time.monotonic() - began),
        "crashed": "nsys itself has crashed" in said,
        "well": "The server is well" in told,
        "held_s": held,  # at the start and at the stop
        "steps": steps,
        "kernels": round(steps * sum(kernel["calls"] for kernel in result.get("kernels", ()))),
        "warnings": [warning["id"] for warning in result.get("warnings", ())],
    }


def soak(server, options):
    """Its captures, and what its clients saw."""
    captures = []
    if time.monotonic() > options.last_start:
        return captures, None
    with running(server) as up:
        if not up:
            return captures, None
        measure(server, batch=3, tokens=10)  # compiles the kernels
        os.setpriority(os.PRIO_PGRP, server.pid, options.nice)
        with traffic(server, SLOW_CLIENTS if server.one_card else CLIENTS) as seen:
            while len(captures) < options.captures and time.monotonic() < options.deadline:
                captures.append(capture(server, len(captures), options.out))
                say(**captures[-1], requests=len(seen.answers), dropped=seen.dropped)
        say(server=server.name, requests=len(seen.answers), dropped=seen.dropped)
    return captures, seen


def summarise(soaked):
    """Returns the number of faults."""
    captures = [capture for of_server, _ in soaked for capture in of_server]
    clients = [seen for _, seen in soaked if seen]
    holds = zip(*(capture["held_s"] for capture in captures if len(capture["held_s"]) == 2), strict=True)
    faults = {
        "servers_not_run": len(soaked) - len(clients),
        "failed": sum(bool(capture["status"]) for capture in captures),
        "crashed": sum(capture["crashed"] for capture in captures),
        "with_lost_kernels": sum("lost_kernels" in capture["warnings"] for capture in captures),
        "not_well": sum(not capture["well"] for capture in captures),
        "dropped": sum(seen.dropped for seen in clients),
    }
    say(
        captures=len(captures),
        first_attaches=sum(capture["attached"] for capture in captures),
        load=round(os.getloadavg()[1]),  # over the last five minutes
        requests=sum(len(seen.answers) for seen in clients),
        median_and_longest_holds_s=[(statistics.median(held), max(held)) for held in holds],
        **faults,
    )
    return sum(faults.values())


def servers_of(entry):
    kind, count, nsys = re.fullmatch(r"([^=@]+)(?:=(\d+))?(?:@(.+))?", entry).groups()
    servers = [KINDS[kind](f"{kind}{'-other-nsys' * bool(nsys)}-{n}") for n in range(int(count or 1))]
    for server in servers:
        server.env = {"NSYSPIPE_NSYS": nsys} if nsys else {}
    return servers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", type=servers_of, help=", ".join(KINDS))
    parser.add_argument("--lanes", type=int, default=8)
    parser.add_argument("--captures", type=int, default=5, help="of each server")
    parser.add_argument("--seconds", type=float, default=3600, help="begin no capture after so long")
    parser.add_argument("--nice", type=int, default=0, help="for the servers, if they take every core")
    options = parser.parse_args()
    options.deadline = time.monotonic() + options.seconds
    options.last_start = options.deadline - 60
    options.out = Path(os.environ.get("RESULTS_OUT", RESULTS))
    options.out.mkdir(parents=True, exist_ok=True)
    mixed = [server for turn in itertools.zip_longest(*options.servers) for server in turn if server]
    with ThreadPoolExecutor(options.lanes) as lanes:
        return bool(summarise(list(lanes.map(lambda server: soak(server, options), mixed))))


if __name__ == "__main__":
    sys.exit(main())
