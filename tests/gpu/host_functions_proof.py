"""Does a capture name the planted function on a real SGLang and a real vLLM?

Install the kit in tests/gpu/servers/, then run `python3 -m tests.gpu.host_functions_proof [SECONDS]`. It
prints a line of JSON for each case, and leaves a scrubbed copy of each capture in the kit's results.
"""

import json
import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from tests.gpu.servers import (
    WORK,
    SGLang,
    Vllm,
    environment,
    measure,
    nsyspipe,
    running,
    traffic,
    wait_until_installed,
)

SWITCH = {None: b"-", "stall": b"s", "pause": b"p", "sync": b"y"}
PLANTED = {
    "plant": {"scheduler": "switched:scheduler", "runner": "switched:runner"},
    "env": {"PYTHONPATH": str(Path(__file__).parent / "host_functions_plant")},
}
LAST_CASES_S = 30  # the servers may take all the rest of the time to start: 120 to over 150 s


def switch(server, fault):
    server.folder.mkdir(parents=True, exist_ok=True)
    (path := server.folder / "fault").touch()
    with path.open("r+b") as file:  # in place, since the server has mapped it
        file.write(SWITCH[fault])


def captured(server, label, *options):
    status = server.capture(label, "--json", *options, seconds=45)
    said = (server.folder / f"{label}.txt").read_text()
    before, _, after = said.partition("\n{\n")
    figures = {"status": status, "warnings": [line for line in before.splitlines() if "warning" in line]}
    if not after:
        return figures | {"said": said[-1500:]}
    result, _ = json.JSONDecoder().raw_decode("{" + after)
    copy = server.folder / f"{label}.sqlite.xz"
    background.submit(nsyspipe, "scrub", server.folder / label, "-o", copy, log=copy.with_suffix(".log"))
    manifest = json.loads((server.folder / label / "manifest.json").read_text())
    return figures | {
        "manifest": {key: manifest.get(key) for key in ("batch", "gpus", "nvlink", "other_gpu_users")},
        "measured_ms": result["measured_ms"],
        "step_ms": result["step_ms"],
        "findings": [(each["id"], round(each["ms"], 2), each["text"]) for each in result["findings"][:2]],
        "functions": [
            (each["function"], round(each["ms"], 2)) for each in result.get("host_functions", [])[:4]
        ],
    }


def planted(server, fault):
    switch(server, fault)
    try:
        return {"client_ms": measure(server, tokens=200)} | captured(server, fault or "healthy")
    finally:
        switch(server, None)


def others_traffic(server, label="no_load"):
    """What `--no-load` measures, against what the clients saw while it did."""
    with traffic(server, [(128, 1500), (128, 1700)]) as seen:
        time.sleep(0.5)
        with ThreadPoolExecutor(1) as pool:
            capturing = pool.submit(captured, server, label, "--no-load", "--seconds", "0.3")
            log = server.folder / f"{label}.txt"
            while not capturing.done() and not (log.exists() and "ms a step at batch" in log.read_text()):
                time.sleep(0.02)
            ended = time.time()  # of the measurement, which takes at least two seconds
    return {"client_ms": token_ms(seen, ended - 2, ended), "dropped": seen.dropped} | capturing.result()


def token_ms(seen, start, end):
    gaps = [
        (after - before, tokens - earlier)
        for chunks in seen.answers
        for (before, earlier), (after, tokens) in pairwise(chunks)
        if start <= before and after <= end
    ]
    return 1000 * sum(seconds for seconds, _ in gaps) / sum(tokens for _, tokens in gaps)


def prove(servers, cases, seconds):
    began = time.monotonic()
    for server in servers:
        switch(server, None)
    with running(*servers, seconds=seconds - LAST_CASES_S) as up:
        with ThreadPoolExecutor() as pool:
            for server in up:
                pool.submit(lambda server: [measure(server, batch, tokens=20) for batch in (1, 2)], server)
        wait_until_installed("nsyspipe", "nsys")
        sys.path.append(f"{WORK}/nsyspipe")
        os.environ["PATH"] = environment()["PATH"]
        for case, server, *arguments in cases:
            if server in up and time.monotonic() - began < seconds:
                try:
                    figures = case(server, *arguments)
                except Exception:
                    figures = {"error": traceback.format_exc()[-1500:]}
                name = [round(time.monotonic() - began), server.name, case.__name__, *arguments]
                print(json.dumps({"case": name} | figures), flush=True)
    background.shutdown()


background = ThreadPoolExecutor(1)

if __name__ == "__main__":
    small_graphs = ["--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", "1", "2", "4"]
    sglang = SGLang("sglang", "qwen3_1.5b", ["--sleep-on-idle", *small_graphs], **PLANTED)
    vllm = Vllm("vllm", "qwen3_4b", ["--max-num-seqs", "4"], **PLANTED)
    two_ranks = ["--max-num-seqs", "4", "-tp", "2", "--distributed-executor-backend", "mp"]
    vllm_tp2 = Vllm("vllm_tp2", "qwen3_4b_4_layers", two_ranks, one_card=True, **PLANTED)
    prove(
        [sglang, vllm, vllm_tp2],
        [
            *((planted, sglang, fault) for fault in ("stall", "pause", "sync")),
            (planted, vllm, "stall"),
            (others_traffic, vllm),
            (others_traffic, sglang),
            (others_traffic, vllm, "no_load_again"),
            (planted, vllm_tp2, "stall"),
            (planted, vllm, "sync"),
            (others_traffic, sglang, "no_load_again"),
            (planted, vllm, "pause"),
            (planted, sglang, None),
        ],
        seconds=float(sys.argv[1]) if sys.argv[1:] else 600,
    )
