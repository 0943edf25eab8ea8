"""The recorder on real servers: an SGLang, and one with `--nnodes 2` whose nodes share the card.

    RESULTS_OUT=out python3 -m tests.gpu.remote_proof [SECONDS [one|nodes]]

A script stands in for ssh. It runs the command here, with an empty environment and the system's bare Python.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.gpu.servers import MODELS, WORK, SGLang, environment, measure, nsyspipe, traffic

BEGAN = time.monotonic()
SECONDS = float(sys.argv[1]) if sys.argv[1:] else 190
OUT, FAR = Path(os.environ["RESULTS_OUT"]) / "remote", WORK / "far"
SSH = """#!/bin/sh
while [ "$1" != -- ]; do shift; done
exec env -i PATH=/usr/bin:/bin HOME={far} TMPDIR={far} LD_LIBRARY_PATH="$LD_LIBRARY_PATH" setsid -w sh -c "$3"
"""
USUAL = ["--sleep-on-idle", "--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", "1", "2"]
CLIENTS = [(128, 60), (128, 70)]
MODELS["remote"] = MODELS["qwen3_4b"] | {"num_hidden_layers": 4, "vocab_size": 32000}


def left():
    return BEGAN + SECONDS - time.monotonic()


def say(text):
    print(line := f"[{time.monotonic() - BEGAN:.0f} s] {text}", flush=True)
    with (OUT / "summary.txt").open("a") as file:
        print(line, file=file)


def near_side():
    kit = environment()
    return {"PATH": f"{FAR}/bin:{kit['PATH']}", "NSYSPIPE_REMOTE_NSYS": kit["NSYSPIPE_NSYS"]}


def command(nodes, label, *flags):
    places = [word for node in nodes for word in ("--host", node.name, "--pid", node.pid)]
    return ["capture", *places, "--yes", "-o", nodes[0].folder / label, *flags]


def capture(nodes, label, *flags, keep=False):
    began, log = time.monotonic(), OUT / f"{label}.txt"
    status = nsyspipe(*command(nodes, label, *flags), log=log, seconds=max(5, int(left())), env=near_side())
    held = [line.split()[-2] for line in log.read_text().splitlines() if " held for " in line]
    say(f"{label}: status {status} in {time.monotonic() - began:.1f} s, held for {held}")
    if keep:
        nsyspipe("scrub", nodes[0].folder / label, "-o", OUT / label, log=OUT / f"{label}-scrub.txt")


def cut_off(nodes, label):
    """Every node's recorder finds itself alone, and they all stop at once."""
    log, before = OUT / f"{label}.txt", set(FAR.glob("nsyspipe-remote-*/capture/trace.nsys-rep"))
    words = ["nsyspipe", *map(str, command(nodes, label, "--no-load", "--no-sampling", "--seconds", 60))]
    with log.open("w") as file:
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "start_new_session": True}
        near = subprocess.Popen(words, env=environment() | near_side(), **options)
    while near.poll() is None and log.read_text().count("recording for") < len(nodes) and left() > 0:
        time.sleep(0.05)
    if near.poll() is None:
        os.killpg(near.pid, signal.SIGKILL)
    near.wait()
    began, reports = time.monotonic(), set()
    while len(reports) < len(nodes) and time.monotonic() - began < min(30, left()):
        time.sleep(0.2)
        reports = set(FAR.glob("nsyspipe-remote-*/capture/trace.nsys-rep")) - before
    say(f"{label}: {len(reports)} of {len(nodes)} reports after {time.monotonic() - began:.1f} s")


def one():
    return [SGLang("remote_one", "remote", USUAL)]


def nodes():
    env = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    both = [SGLang(f"remote_node{n}", "remote", one_card=True, env=env) for n in (0, 1)]
    for n, node in enumerate(both):
        node.flags = [*USUAL, "--tp", 2, "--disable-custom-all-reduce", "--nnodes", 2, "--node-rank", n]
        node.flags += ["--dist-init-addr", f"127.0.0.1:{both[0].port + 5}"]
    return both


def prove(name):
    servers = {"one": one, "nodes": nodes}[name]()
    first = servers[0]
    try:
        for server in servers:
            server.start()
        say(f"{name}: {'up' if (up := first.wait(left() - 15)) else 'NOT up'}")
        if not up:
            return
        say(f"{name}: {measure(first, tokens=20):.1f} ms a token")
        capture(servers, f"{name}-own", "--steps", 20, keep=True)
        with traffic(first, CLIENTS) as seen:
            if len(servers) > 1 and left() > 20:
                cut_off(servers, f"{name}-cut")
            for number in range(6 if len(servers) > 1 else 1):
                if left() > 20:
                    capture(servers, f"{name}-busy-{number}", "--no-load", keep=number == 0)
        pauses = [round(seconds, 2) for _, seconds in seen.pauses]
        say(f"{name}: {len(seen.answers)} answers, {seen.dropped} dropped, pauses {pauses}")
    except Exception:
        say(traceback.format_exc())
    finally:
        for server in servers:
            server.stop()
            if server.log.exists():
                (OUT / f"{server.name}.log").write_bytes(server.log.read_bytes()[-30_000:])


if __name__ == "__main__":
    for folder in (OUT, FAR / "bin"):
        folder.mkdir(parents=True, exist_ok=True)
    (FAR / "bin/ssh").write_text(SSH.format(far=FAR))
    (FAR / "bin/ssh").chmod(0o755)
    with ThreadPoolExecutor() as pool:
        list(pool.map(prove, sys.argv[2:] or ["nodes", "one"]))
    say(f"left on the far side: {sorted(str(p.relative_to(FAR)) for p in FAR.glob('nsyspipe*/*'))}")
    shutil.rmtree(FAR, ignore_errors=True)
