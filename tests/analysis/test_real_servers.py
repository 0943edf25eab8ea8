"""Captures of real SGLang and vLLM. traces/README.md says what each is, and what the right values are."""

import functools
import re

import pytest

import nsyspipe
from tests.samples import TRACES

# The traced step in ms, and the layers.
STEPS = {
    "sglang_dense": (2.16, 28),
    "sglang_no_overlap": (3.316, 28),
    "sglang_moe": (3.803, 12),
    "sglang_mla": (2.863, 10),
    "sglang_eagle": (7.09, 28),
    "sglang_pp2": (10.469, 2),
    "sglang_tp2": (42.868, 4),
    "vllm_dense": (3.779, 36),
    "vllm_fp8": (4.233, 36),
    "vllm_moe": (2.989, 8),
    "vllm_piecewise": (13.238, 28),
    "vllm_mixed": (4.583, 36),
    "vllm_tp2_busy": (42.809, 4),
    "vllm_tp2_custom": (42.98, 4),
}
# The first finding, and a part of its advice.
FIRST = {
    "sglang_no_overlap": ("host_stall", "Remove `--disable-overlap-schedule`"),
    "sglang_moe": ("host_stall", "No setting"),
    "sglang_graph_miss": ("graph_miss", "--cuda-graph-max-bs-decode"),
    "sglang_mixed": ("prefill_interference", "--enable-mixed-chunk"),
    "sglang_pp2": ("pipeline_bubble", "--tp-size 2"),
    "sglang_tp2": ("comm_bound", "GPU of its own"),
    "vllm_moe": ("host_stall", "No setting"),
    "vllm_piecewise": ("launch_bound", "FULL_AND_PIECEWISE"),
    "vllm_mixed": ("prefill_interference", "--kv-transfer-config"),
    "vllm_tp2_busy": ("comm_bound", "GPU of its own"),
    "vllm_tp2_custom": ("comm_bound", "GPU of its own"),
}
GRAPHS_AND_OVERLAP_ON = [
    "sglang_dense", "sglang_moe", "sglang_mla", "sglang_eagle", "sglang_stall", "sglang_pauses",
    "sglang_mixed", "sglang_torch", "vllm_dense", "vllm_moe", "vllm_mixed",
]  # fmt: skip


@functools.cache
def result_of(name, phase="decode"):
    return nsyspipe.attribute(TRACES / "servers" / name, phase=phase).document


def ids(result):
    return {finding.id for finding in result.findings}


@pytest.mark.parametrize("name", STEPS)
def test_steps_layers_and_ledger(name):
    result, (step_ms, layers) = result_of(name), STEPS[name]
    assert (result.server, result.layers) == (name.partition("_")[0], layers)
    assert result.step_ms == pytest.approx(step_ms, rel=0.01)
    assert sum(result.ledger.values()) == pytest.approx(result.step_ms)
    assert result.ledger["unexplained"] < 0.002 * result.step_ms


@pytest.mark.parametrize(
    ("name", "decode", "prefill"),
    [
        ("sglang_graph_miss", 246, 3),
        ("vllm_mixed", 91, 16),
        ("vllm_saturated", 0, 9),
        ("vllm_tp2_busy", 21, 2),
    ],
)
def test_prefill_is_told_by_its_work(name, decode, prefill):
    assert (result_of(name).steps.decode, result_of(name).steps.prefill) == (decode, prefill)


@pytest.mark.parametrize(
    ("name", "batch"), [("sglang_dense", 1), ("sglang_mixed", 15.8), ("vllm_mixed", 15.4)]
)
def test_the_batch(name, batch):
    """16 clients, of which one or two are between requests in some steps."""
    assert (round(result_of(name).batch, 1), result_of(name).floor.batch) == (batch, round(batch))


@pytest.mark.parametrize("name", FIRST)
def test_the_first_finding_and_its_cure(name):
    first, (finding, advice) = result_of(name).findings[0], FIRST[name]
    assert first.id == finding
    assert advice in first.advice


@pytest.mark.parametrize("name", GRAPHS_AND_OVERLAP_ON)
def test_no_cure_asks_for_what_is_already_so(name):
    advice = " ".join(finding.advice for finding in result_of(name).findings)
    assert not re.search(
        "disable-(decode-)?cuda-graph|enforce-eager|overlap-schedule|async-scheduling", advice
    )
    assert not ids(result_of(name)) & {"launch_bound", "graph_miss", "host_sync"}


@pytest.mark.parametrize("name", ["sglang_dense", "sglang_torch", "vllm_dense", "vllm_fp8"])
def test_a_healthy_server_gets_no_large_finding(name):
    result = result_of(name)
    assert max((finding.ms for finding in result.findings), default=0) < 0.15 * result.measured_ms
    assert result.warnings == []


@pytest.mark.parametrize("name", ["sglang_tp2", "vllm_tp2_busy", "vllm_tp2_custom"])
def test_ranks_that_take_turns_are_only_bound_by_their_collectives(name):
    assert ids(result_of(name)) == {"comm_bound"}


@pytest.mark.parametrize(
    ("name", "finding", "saved_ms", "function"),
    [
        ("sglang_stall", "host_stall", 2.9, None),
        ("sglang_pauses", "host_stall", 3.8, None),
        ("sglang_hovering", "graph_miss", 7.96, None),
        ("sglang_sampled_stall", "host_stall", 2.9, "stall"),
        ("sglang_sampled_pause", "host_stall", 4.0, "pause"),
        ("sglang_sampled_sync", "host_sync", 1.7, "sync"),
        ("vllm_sampled_sync", "host_sync", 2.35, "sync"),
    ],
)
def test_a_planted_fault_comes_first_with_what_its_cure_saved(name, finding, saved_ms, function):
    first = result_of(name).findings[0]
    assert (first.id, first.ms) == (finding, pytest.approx(saved_ms, rel=0.3))
    assert function is None or re.search(rf"\b{function} \(\S*faults.py:\d+\)", first.text)


def test_a_planted_functions_own_time():
    stall, pause = (result_of(f"sglang_sampled_{fault}").host_functions[0] for fault in ("stall", "pause"))
    assert (stall.function, stall.ms) == ("stall", pytest.approx(3, rel=0.05))
    assert (pause.function, pause.ms) == ("pause", pytest.approx(4, rel=0.05))


def test_prefill_without_graphs_is_launch_bound():
    result = result_of("sglang_prefill", "prefill")
    assert (result.step_ms, result.layers) == (pytest.approx(42.4, rel=0.05), 28)
    assert result.findings[0].id == "launch_bound"
    assert "prefill_interference" not in ids(result_of("sglang_prefill"))  # one request at a time
