"""Findings on simulated servers with planted faults."""

import json
import sqlite3
from contextlib import closing

import pytest

import nsyspipe
from nsyspipe.floor.config import read_config
from nsyspipe.refserver.settings import Shape
from nsyspipe.trace.manifest import Manifest, write_manifest
from tests import simulated_glm5
from tests.builder import MS, US, Model, Server, step
from tests.samples import TRACES, ids

GLM5 = TRACES / "models" / "glm-5-nvfp4"


def attribute(server, tmp_path, **options):
    return nsyspipe.attribute(server.write(tmp_path / "t.sqlite"), **options).to_dict()


def test_the_users_case_as_a_simulation(tmp_path):
    server, kernels = simulated_glm5.simulate()
    result = attribute(server, tmp_path, step_ms=95, model=GLM5, gpu="RTX PRO 6000 Server")
    planted = simulated_glm5.PLANTED_MS | {
        "host_gap": simulated_glm5.planted_host_ms(kernels),
        "device_gap": kernels * simulated_glm5.NODE_GAP_NS / MS,
    }
    assert {line: result["ledger"][line] for line in planted} == pytest.approx(planted, rel=0.01)
    assert result["step_ms"] == pytest.approx(95, rel=0.01)
    assert result["fp4_ms"] == pytest.approx(planted["gemm_fp4"] + planted["moe"], rel=0.05)
    assert (len(result["ranks"]), result["layers"], result["warnings"]) == (8, 78, [])
    assert result["floor"]["efficiency"] == pytest.approx(3.2 / 95, rel=0.1)
    assert ids(result["findings"])[:4] == ["bulk_copy", "comm_bound", "below_floor", "host_stall"]
    assert result["findings"][0]["ms"] == pytest.approx(39, rel=0.01)
    assert "scheduler.process_batch_result" in result["findings"][3]["text"]
    assert sum(finding["ms"] for finding in result["findings"]) < 95 - result["floor"]["floor_ms"]


def test_a_small_model_is_not_blamed_for_the_latency_of_its_kernels(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(Shape().config()))
    result = nsyspipe.attribute(TRACES / "graph.sqlite.xz", step_ms=1.79, model=tmp_path).to_dict()
    assert result["blocks"]["mlp"] > 3 * result["floor"]["blocks"]["mlp"]
    assert "below_floor" not in ids(result["findings"])


@pytest.mark.parametrize("batch", [None, 1])
def test_an_unknown_batch_gives_no_finding_against_the_floor(tmp_path, batch):
    simulated_glm5.simulate(steps=4)[0].write(tmp_path / "t.sqlite")
    with closing(sqlite3.connect(tmp_path / "t.sqlite")) as database, database:
        database.execute("update CUPTI_ACTIVITY_KIND_KERNEL set gridX = 0")
    write_manifest(tmp_path, Manifest(traces=["t.sqlite"], model_config=read_config(GLM5), batch=batch))
    result = nsyspipe.attribute(tmp_path, gpu="RTX PRO 6000").to_dict()
    assert ("below_floor" in ids(result["findings"])) == bool(batch)
    assert result["floor"]["assumed"] == (["context"] if batch else ["batch", "context"])


def test_graph_launches_slower_than_tracing_explains_are_flagged_and_fail_the_gate(tmp_path):
    results = []
    for launch_ns in (500 * US, 90 * MS):
        server = Server(graph_launch_ns=launch_ns)
        for _ in range(12):
            step(server, Model())
        results.append(nsyspipe.attribute(server.write(tmp_path / f"{launch_ns}.sqlite")))
    assert [list(result.warnings["id"]) for result in results] == [[], ["slow_graph_launch"]]
    assert nsyspipe.diff(*results, fail_above_percent=5)["gate"]["failed"]


def test_a_stall_in_the_slow_steps_is_tied_to_its_cuda_call(tmp_path):
    server = Server()
    for number in range(21):
        step(server, Model())
        if number % 5 == 2:
            server.call("cudaMalloc_v3020", 10 * MS)
    result = attribute(server, tmp_path)
    (finding,) = (each for each in result["findings"] if each["id"] == "host_stall")
    assert finding["ms"] == pytest.approx(2 + 0.09, rel=0.02)  # and the usual step's host code
    assert "(in cudaMalloc), in 20% of the steps" in finding["text"]
    assert result["host_gap"]["cuda_call"] == pytest.approx(2, rel=0.01)
    assert result["slow_steps"]["share"] == 0.2
    assert result["slow_steps"]["excess"]["host_gap"] == pytest.approx(10, rel=0.01)


def test_host_code_counts_for_the_innermost_range(tmp_path):
    server = Server()
    for number in range(6):
        with server.range("event loop"):
            step(server, Model())
            with server.range("poll"):
                server.host(US)
            with server.range(f"detokenize {number}"):
                server.host(4 * MS)
    site = attribute(server, tmp_path)["host_sites"][0]
    assert site == {"name": "detokenize N", "kind": "host_code", "ms": pytest.approx(4.08, abs=0.03)}


@pytest.mark.parametrize("overhead_ms", [0, 0.01, 1])
def test_overhead_comes_off_graph_launches_before_a_finding(tmp_path, overhead_ms):
    server = Server()
    for _ in range(6):
        step(server, Model())
        server.host(3 * MS)
    plain = attribute(server, tmp_path)
    result = nsyspipe.attribute(tmp_path / "t.sqlite", step_ms=plain["step_ms"] - overhead_ms).to_dict()
    left_ms = max(0, overhead_ms - plain["host_gap"]["graph_launch"])
    assert result["overhead_ms"] == pytest.approx(overhead_ms)
    assert result["findings"][0]["ms"] == pytest.approx(plain["findings"][0]["ms"] - left_ms, rel=0.01)
    assert result["ledger"] == pytest.approx(plain["ledger"])


def test_a_stall_on_all_ranks_is_no_straggler_and_one_ranks_excess_is(tmp_path):
    server = Server(ranks=4)
    for _ in range(6):
        server.host(2 * MS)
        server.host(5 * MS, rank=2)
        step(server, Model(tp=True))
    straggler, stall = attribute(server, tmp_path)["findings"][:2]
    assert (straggler["id"], straggler["rank"], straggler["ms"]) == (
        "straggler",
        2,
        pytest.approx(5, rel=0.01),
    )
    assert (stall["id"], stall["rank"], stall["ms"]) == ("host_stall", None, pytest.approx(2.08, abs=0.03))


def test_advice_is_in_the_servers_terms(tmp_path):
    server = Server()
    for _ in range(4):
        with server.range("execute_context_0(0)_generation_1(1)"):
            step(server, Model(width=16), "eager")
    finding = attribute(server, tmp_path)["findings"][0]
    assert finding["id"] == "launch_bound"
    assert "--enforce-eager" in finding["advice"]
    assert "SGLang" not in finding["advice"]


def test_the_floor_takes_its_bandwidth_from_the_trace_and_notices_another_model():
    result = nsyspipe.attribute(TRACES / "graph.sqlite.xz", model=GLM5).to_dict()
    assert result["floor"]["bytes_per_second"] == 3_352_320_000_000
    assert ids(result["warnings"]) == ["floor_mismatch"]
