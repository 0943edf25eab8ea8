"""Prefill, batches, sweeps, speculation and single steps."""

import json
import lzma
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

import nsyspipe
from nsyspipe.report.screen import SCREEN_LINES
from nsyspipe.result import from_dict
from nsyspipe.trace.manifest import Manifest, write_manifest
from tests.builder import MS, US, Model, Op, Server, forward, sample, step
from tests.samples import TRACES, ids

SERVERS = TRACES / "servers"


def captured(server, folder, **manifest):
    folder.mkdir(parents=True, exist_ok=True)
    server.write(folder / "t.sqlite")
    write_manifest(folder, Manifest(traces=["t.sqlite"], **manifest))
    return folder


def decode(server, batch, graphs=(1, 8, 32)):
    """In the smallest graph that holds the batch, or without one."""
    padded = next((size for size in graphs if size >= batch), None)
    server.begin("decode")
    forward(server, Model(), padded or batch, "graph" if padded else "eager")
    sample(server, batch)
    server.host(70 * US)


# Prefill.


def test_a_window_of_only_prefill_gets_that_ledger_unasked():
    result = nsyspipe.attribute(SERVERS / "vllm_saturated").document
    assert (result.phase, result.step_count, result.tokens) == ("prefill", 9, 512)
    assert "no_steps" not in [each.id for each in result.warnings]
    asked = nsyspipe.attribute(SERVERS / "vllm_saturated", phase="decode").document
    assert (asked.phase, asked.step_count) == ("decode", 0)


@pytest.mark.parametrize("passes", [2, 3])
def test_a_bare_window_of_a_few_eager_chunks_is_prefill(tmp_path, passes):
    """vLLM's sampler has 19 blocks for each request, so 512 tokens are only twice its blocks."""
    capture, export = SERVERS / "vllm_saturated", tmp_path / "t.sqlite"
    steps = nsyspipe.attribute(capture).steps
    export.write_bytes(lzma.decompress((capture / "trace.sqlite.xz").read_bytes()))
    span = [round(steps["start_ms"][number] * MS) for number in (0, passes)]
    with closing(sqlite3.connect(export)) as database, database:
        for table in ("KERNEL", "MEMCPY", "MEMSET"):
            database.execute(f"delete from CUPTI_ACTIVITY_KIND_{table} where start < ? or start >= ?", span)
    result = nsyspipe.attribute(export).document
    assert (result.phase, result.step_count, result.tokens) == ("prefill", passes - 1, 512)
    assert result.step_ms == pytest.approx(steps["ms"][: passes - 1].mean(), rel=0.01)


@pytest.mark.parametrize(("name", "tokens"), [("sglang_prefill", 1000), ("sglang_mixed", 256)])
def test_sglangs_prefill_tokens_come_from_the_embedding(name, tokens):
    result = nsyspipe.attribute(SERVERS / name, phase="prefill").document
    assert (result.tokens, result.tokens_source, result.floor.tokens) == (tokens, "grids", tokens)


@pytest.mark.parametrize(
    "marker",
    [
        "step[EXTEND bs=2 toks=777]",
        "execute_context_1(770)_generation_7(7)",
        "execute_context_1(777_603729)_generation_0(0)",
        "execute_777_context_1(sq770sk770sqsq1sqsk1)_generation_7(sq7sk4096sqsq7sqsk4096)",
        "[Executor] _forward_step 65: 1 ctx reqs, 770 ctx tokens, 7 gen reqs",
    ],
)
def test_markers_tell_a_prefills_tokens(tmp_path, marker):
    server = Server()
    for _ in range(4):
        with server.range(marker):
            step(server, Model(), "eager", prompt=777)
    result = nsyspipe.attribute(server.write(tmp_path / "t.sqlite", hashed=True)).document
    assert (result.phase, result.tokens, result.tokens_source) == ("prefill", 777, "markers")


def prompts_in_rounds(folder, chunks, wait_ms, ttft_ms, stall_ms=0):
    server = Server()
    for _ in range(6):
        for _ in range(chunks):
            step(server, Model(), "eager", prompt=2048)
            server.host(stall_ms * MS)
        server.host(wait_ms * MS)
    sizes = {"batch": 1, "context": 2048 * chunks, "prefill_tokens": 2048 * chunks, "prefill_chunk": 2048}
    folder = captured(server, folder, phase="prefill", own_load=True, measured_ttft_ms=ttft_ms, **sizes)
    return nsyspipe.attribute(folder).document, min(server.durations_ms("prefill"))


@pytest.mark.parametrize(("chunks", "wait_ms"), [(1, 4), (4, 4), (4, 60)])
def test_the_wait_for_a_captures_next_prompt_is_no_stall(tmp_path, chunks, wait_ms):
    result, shortest_ms = prompts_in_rounds(tmp_path, chunks, wait_ms, ttft_ms=500)
    assert result.phase == "prefill"
    assert result.step_ms == pytest.approx(shortest_ms - wait_ms * (chunks == 1), rel=0.03)
    assert "host_stall" not in [each.id for each in result.findings]
    first = result.first_token
    assert (first.steps, first.outside_ms) == (chunks, pytest.approx(500 - chunks * result.step_ms))


@pytest.mark.parametrize(("name", "chunks", "waits"), [("vllm", 4, 2), ("sglang", 8, 1)])
def test_real_captures_of_prefill(name, chunks, waits):
    result = nsyspipe.attribute(TRACES / "layouts" / f"{name}_prefill_chunks").document
    assert (result.phase, result.tokens, result.first_token.steps) == ("prefill", 8192 / chunks, chunks)
    assert 50 * waits < result.idle_ms < 80 * waits
    assert result.ledger["host_gap"] < 1
    assert (result.floor.context, result.floor.assumed) == (result.first_token.tokens, [])
    assert "below_floor" not in [each.id for each in result.findings]  # other processes used the card


def test_a_stall_between_chunks_stays_a_finding(tmp_path):
    result, _ = prompts_in_rounds(tmp_path, 4, wait_ms=4, ttft_ms=500, stall_ms=8)
    assert (result.findings[0].id, result.findings[0].ms) == ("host_stall", pytest.approx(6, rel=0.1))


def test_the_first_token_bounds_the_untraced_step(tmp_path):
    result, _ = prompts_in_rounds(tmp_path, 4, wait_ms=4, ttft_ms=100, stall_ms=8)
    assert (result.measured_ms, result.first_token.outside_ms) == (25, 0)


# Batches and sweeps.


@pytest.fixture(scope="module")
def hovering(tmp_path_factory):
    server = Server()
    server.host_ns_a_launch = 30 * US
    for batch in (1, 8, 9, 32, 33):
        for _ in range(8):
            decode(server, batch)
    return server.write(tmp_path_factory.mktemp("batches") / "t.sqlite")


def jumps(groups):
    return {group.batch: group.jump.cause for group in groups if group.jump}


def test_each_batch_has_a_ledger_and_jumps_are_named(hovering):
    result = nsyspipe.attribute(hovering, by="batch").document
    groups = {group.batch: group for group in result.groups}
    assert [(group.batch, group.tokens) for group in result.groups] == [
        (1, 1),
        (8, 8),
        (9, 32),
        (32, 32),
        (33, 33),
    ]
    assert sum(group.steps for group in result.groups) == result.step_count
    assert sum(group.steps * group.step_ms for group in result.groups) / result.step_count == pytest.approx(
        result.step_ms
    )
    assert all(sum(group.ledger.values()) == pytest.approx(group.step_ms) for group in result.groups)
    assert jumps(result.groups) == {9: "padding", 33: "graph"}
    assert 0.5 < groups[9].jump.ms / (groups[9].step_ms - groups[8].step_ms) < 1


def test_batches_of_real_servers_are_counted_without_the_padding():
    groups = nsyspipe.attribute(SERVERS / "vllm_mixed", by="batch").document.groups
    assert [(group.batch, group.tokens) for group in groups] == [(14, 16), (15, 16), (16, 16)]
    assert all(group.operators["gate_up_proj"] > group.operators["o_proj"] > 0 for group in groups)
    groups = nsyspipe.attribute(SERVERS / "sglang_graph_miss", by="batch").document.groups
    assert (groups[-1].steps, jumps(groups)) == (12, {3: "graph"})


@pytest.mark.parametrize(
    ("capture", "phase"),
    [
        ("layouts/vllm_pp2_busy", "decode"),
        ("layouts/vllm_pp2_busy", "prefill"),
        ("servers/sglang_pp2", "decode"),
    ],
)
def test_a_column_is_the_mean_of_all_ranks_whichever_tells_its_size(capture, phase):
    result = nsyspipe.attribute(TRACES / capture, phase=phase, by="batch").document
    [group] = result.groups
    assert group.ledger == pytest.approx(result.ledger, abs=0.01 * result.step_ms)


@pytest.mark.parametrize("name", ["sglang_hovering", "vllm_preempted"])
def test_the_batch_is_the_windows_own_where_the_counters_differ(name):
    result = nsyspipe.attribute(SERVERS / name, by="batch").document
    requests = sum(group.batch * group.steps for group in result.groups)
    assert result.batch == pytest.approx(requests / result.step_count) != 2


def test_prefills_without_a_count_of_tokens_go_by_their_norms():
    groups = nsyspipe.attribute(SERVERS / "sglang_graph_miss", phase="prefill", by="batch").document.groups
    assert [(round(group.tokens), group.steps) for group in groups] == [(16, 2), (128, 1)]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for batch in (1, 8, 9, 100):
        server = Server()
        for _ in range(6):
            decode(server, batch, graphs=(1, 8, 64))
        captured(server, folder / f"batch-{batch}", batch=batch, context=128, measured_ms=server.step_ms)
    return folder


def test_a_sweep_has_a_group_for_each_capture(sweep):
    result = nsyspipe.attribute(sweep).document
    assert [group.capture for group in result.groups] == [f"batch-{batch}" for batch in (1, 8, 9, 100)]
    assert (result.batch, result.step_ms) == (100, result.groups[-1].step_ms)
    assert jumps(result.groups)[9] == "padding"
    assert result.groups[1].ledger == nsyspipe.attribute(sweep / "batch-8").document.ledger
    named = nsyspipe.attribute([sweep / "batch-9", sweep / "batch-1"]).document
    assert [group.batch for group in named.groups] == [1, 9]


def test_a_real_sweep():
    groups = nsyspipe.attribute(TRACES / "layouts" / "sglang_sweep").document.groups
    found = [(group.batch, group.tokens, group.launch) for group in groups]
    assert found == [(1, 1, "whole graph"), (3, 4, "whole graph"), (18, 18, "eager")]
    assert all(group.floor_ms < group.measured_ms and group.operators["qkv_proj"] for group in groups)


def test_captures_of_different_models_make_no_sweep(tmp_path):
    for batch, model in ((1, "small"), (8, "large")):
        server = Server()
        for _ in range(4):
            decode(server, batch)
        captured(server, tmp_path / model, batch=batch, model=model)
    with pytest.raises(nsyspipe.NsyspipeError, match="different servers or models"):
        nsyspipe.attribute(tmp_path)


def test_one_measured_step_is_refused_for_a_sweep(cli, sweep):
    run = cli("attribute", sweep, "--step-ms", 3)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)


def test_views_fit_one_screen_and_their_json_opens_again(cli, hovering, sweep):
    for arguments in ([sweep], [hovering, "--by", "batch"], [hovering, "--step", "slowest"]):
        screen = cli("attribute", *arguments).stdout
        result = from_dict(json.loads(cli("attribute", *arguments, "--json").stdout), "saved")
        assert len(screen.splitlines()) <= SCREEN_LINES
        figure = result.groups[0].step_ms if result.groups else result.step.ledger["host_gap"]
        assert f"{figure:.3f}" in screen


# Speculation.


def speculating(launch, drafts=3):
    server = Server(jitter=0)
    for _ in range(8):
        server.begin("decode")
        for _ in range(drafts):
            forward(server, Model(layers=2), 1, launch)
            sample(server, deliver=False)
        forward(server, Model(layers=24), 4, launch)
        sample(server, 4)
    return server


@pytest.mark.parametrize(("launch", "hashed"), [("graph", False), ("eager", False), ("graph", True)])
def test_draft_and_verify_are_apart(tmp_path, launch, hashed):
    server = speculating(launch)
    captured(server, tmp_path, tokens_per_step=2.5, measured_ms=10, batch=1)
    (tmp_path / "t.sqlite").unlink()
    server.write(tmp_path / "t.sqlite", hashed=hashed)
    result = nsyspipe.attribute(tmp_path).document
    found = result.speculation

    def work_ms(layers, tokens):
        return sum(op.ns for piece in Model(layers=layers).pieces(tokens, False, None) for op in piece) / MS

    assert found.draft_ms == pytest.approx(3 * work_ms(2, 1), rel=0.06)
    assert found.verify_ms == pytest.approx(work_ms(24, 4), rel=0.02)
    parts = found.draft_ms + found.verify_ms + found.draft_gap_ms + found.verify_gap_ms
    assert (parts, found.tokens_per_step, found.token_ms) == (pytest.approx(result.step_ms), 2.5, 4)


def test_a_bare_trace_shows_its_speculation_but_no_batch_of_drafts(tmp_path):
    result = nsyspipe.attribute(speculating("graph").write(tmp_path / "t.sqlite")).document
    assert (result.speculation.tokens_per_step, result.speculation.token_ms, result.batch) == (
        None,
        None,
        None,
    )


def test_drafts_from_ngrams_take_no_gpu_time(tmp_path):
    found = nsyspipe.attribute(captured(speculating("graph", 0), tmp_path, tokens_per_step=2)).document
    assert found.speculation.draft_ms == 0
    assert found.speculation.verify_ms == pytest.approx(found.busy_ms)


def test_eagle_on_a_real_sglang():
    """The verify graph's kernels sum to 1.79 ms in the export, and the three drafts' to 0.34."""
    found = nsyspipe.attribute(SERVERS / "sglang_eagle").document.speculation
    assert (found.verify_ms, found.draft_ms) == (pytest.approx(1.8, abs=0.06), pytest.approx(0.37, abs=0.06))
    assert nsyspipe.attribute(SERVERS / "sglang_dense").document.speculation is None


# One step.


@pytest.mark.parametrize("late_rank", [0, 1])
def test_the_slowest_step_is_shown_on_the_rank_that_caused_it(tmp_path, late_rank):
    server = Server(ranks=2)
    for number in range(12):
        step(server, Model(tp=True))
        if number == 7:
            with server.range("detokenize"):
                server.host(9 * MS, rank=late_rank)
    found = nsyspipe.attribute(server.write(tmp_path / "t.sqlite"), step="slowest").document.step
    assert (found.rank, found.ms - found.typical_ms) == (late_rank, pytest.approx(9, rel=0.03))
    assert (found.host[0].name, found.host[0].ms) == ("detokenize", pytest.approx(9, rel=0.03))
    assert sum(found.typical_ledger.values()) == pytest.approx(found.typical_ms)


def test_the_slowest_step_is_slow_where_ranks_take_turns_on_a_card():
    result = nsyspipe.attribute(SERVERS / "vllm_tp2_busy", step="slowest").document
    assert result.step.typical_ms < result.step.ms == pytest.approx(result.max_ms, rel=0.01)


def test_a_step_by_number_names_the_kernel_that_it_adds(tmp_path):
    server = Server()
    for number in range(9):
        server.begin("decode")
        forward(server, Model(), 1, "graph")
        server.launch([Op("DeviceRadixSortOnesweepKernel", 2 * MS)] * (number == 4))
        sample(server)
    found = nsyspipe.attribute(server.write(tmp_path / "t.sqlite"), step=4).document.step
    assert (found.number, found.kernels[0].name) == (4, "DeviceRadixSortOnesweepKernel")
    assert (found.kernels[0].ms, found.kernels[0].typical_ms) == (pytest.approx(2, rel=0.06), 0)


@pytest.mark.parametrize("flags", [["--step", "99999"], ["--step", "quickest"], ["--by", "rank"]])
def test_a_view_that_does_not_exist_is_refused(cli, hovering, flags):
    run = cli("attribute", hovering, *flags)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(
    "option", [{"step_ms": "95ms"}, {"context": "128k"}, {"batch": 0}, {"bandwidth": -1}]
)
def test_python_callers_are_told_of_a_size_that_is_none(option):
    with pytest.raises(nsyspipe.NsyspipeError, match=next(iter(option))):
        nsyspipe.attribute(SERVERS / "sglang_dense", **option)


# Steps that must not be left out.


def test_mixed_steps_that_recur_on_a_shared_card_are_no_speculative_cycle():
    """The export has 40 graph launches, of which the window cuts one, and four eager passes."""
    result = nsyspipe.attribute(SERVERS / "vllm_preempted").document
    assert (result.phase, result.steps.decode, result.steps.prefill, result.layers) == ("decode", 39, 4, 28)
    assert result.tokens_per_step > 1
    assert result.speculation is None


class SharedCard(Server):
    def _run(self, op, node, slowdown):
        turn_ns = self.random.randint(3, 9) * MS * (self.random.random() < 0.003)
        super()._run(replace(op, ns=op.ns + turn_ns), node, slowdown)


@pytest.mark.parametrize(
    ("launch", "prefill", "every"),
    [
        ("graph", "eager", 10),
        ("graph", "piecewise", 3),
        ("piecewise", "piecewise", 5),
        ("eager", "piecewise", 2),
    ],
)
def test_another_process_on_the_card_changes_no_steps_kind(tmp_path, launch, prefill, every):
    server = SharedCard()
    for number in range(1, 51):
        if number % every:
            step(server, Model(layers=8), launch, batch=2)
        else:
            server.launch([Op("_prepare_prefill_inputs_kernel", 2 * US)])
            step(server, Model(layers=8), prefill, batch=2, prompt=40)
    result = nsyspipe.attribute(server.write(tmp_path / "t.sqlite")).document
    assert result.steps.decode == pytest.approx(len(server.durations_ms("decode")), abs=1)


def test_decode_steps_that_all_end_in_a_wait_still_count(tmp_path):
    server = Server()
    for _ in range(8):
        step(server, Model(), "eager", prompt=300)
        step(server, Model())
        server.host(200 * MS)
    result = nsyspipe.attribute(server.write(tmp_path / "t.sqlite")).to_dict()
    assert (result["phase"], result["steps"]["decode"]) == ("decode", 7)
    assert result["step_ms"] == pytest.approx(server.step_ms - 200, rel=0.1)
    assert not {"host_stall", "prefill_interference"} & set(ids(result["findings"]))


@pytest.mark.parametrize(("ranks", "pause_ms"), [(1, 30), (2, 30), (2, 200)])
def test_a_pause_in_the_first_step_is_a_stall(tmp_path, ranks, pause_ms):
    server = Server(ranks=ranks)
    for number in range(21):
        server.begin("decode")
        server.launch([Op("create_flashinfer_kv_indices_triton", 2 * US)])
        server.host(pause_ms * MS * (number == 0), rank=ranks - 1)
        forward(server, Model(tp=ranks > 1), 1, "graph")
        sample(server)
    result = nsyspipe.attribute(server.write(tmp_path / "t.sqlite")).document
    assert result.step_ms == pytest.approx(server.step_ms, rel=0.01)
    assert (result.findings[0].id, result.findings[0].ms) == (
        "host_stall",
        pytest.approx(pause_ms / 20, rel=0.1),
    )


def test_a_profiler_that_starts_inside_the_first_launch_is_no_stall(tmp_path):
    server = Server()
    for number in range(21):
        server.graph_launch_ns = 30 * MS if number == 0 else 20 * US
        step(server, Model())
    result = nsyspipe.attribute(server.write(tmp_path / "t.sqlite")).document
    assert (result.steps.left_out["cold"], result.max_ms < 3) == (1, True)
