"""Each kind of fault at several sizes, on simulated servers: it comes first, at about its planted size."""

import random
from dataclasses import replace

import pytest

import nsyspipe
from nsyspipe.trace.manifest import GpuUser, Manifest, write_manifest
from tests.builder import (
    ALL_REDUCE,
    ARGMAX,
    MS,
    NORM,
    TO_DEVICE,
    TO_HOST,
    US,
    Model,
    Op,
    Server,
    forward,
    sample,
    step,
)  # fmt: skip
from tests.samples import altered

CAST = "void at::native::unrolled_elementwise_kernel<direct_copy_kernel_cuda>()"
SORT = "void cub::DeviceSegmentedRadixSortKernel<float>()"
SEND = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<(unsigned long)4096>)"
MODEL = Model(layers=24)


@pytest.fixture
def attribute(tmp_path):
    def run(server, /, step_ms=None, **manifest):
        server.write(tmp_path / "t.sqlite")
        write_manifest(tmp_path, Manifest(traces=["t.sqlite"], **manifest))
        return nsyspipe.attribute(tmp_path, step_ms=step_ms).document

    return run


def first(result):
    return result.findings[0].id, result.findings[0].ms


def ids(entries):
    return [entry.id for entry in entries]


def model_ops(model=MODEL, tokens=1):
    return [op for piece in model.pieces(tokens, False, None) for op in piece]


@pytest.mark.parametrize("launch", ["eager", "piecewise"])
@pytest.mark.parametrize("missed", [2, 10, 28])
def test_steps_that_miss_the_graph_are_decode(attribute, launch, missed):
    server, model = Server(), replace(MODEL, width=16)
    server.host_ns_a_launch = 60 * US
    for number in range(31):
        outside = 1 <= number <= missed
        step(server, model, launch if outside else "graph", batch=8 + outside)
    result = attribute(server)
    times = server.durations_ms("decode")
    assert (result.steps.decode, result.steps.prefill) == (30, 0)
    found = {finding.id: finding.ms for finding in result.findings}
    assert found["graph_miss"] == pytest.approx(server.step_ms - min(times), rel=0.3)
    assert "launch_bound" not in found


@pytest.mark.parametrize("prompt", [8, 30, 300])
@pytest.mark.parametrize("in_a_row", [1, 12])
def test_short_prefills_are_no_graph_miss(attribute, prompt, in_a_row):
    server = Server()
    for prefills in [False] * 10 + [True] * in_a_row + [False] * 10:
        step(server, MODEL, "eager" if prefills else "graph", 2, prompt=prompt * prefills)
    result = attribute(server)
    assert (result.steps.prefill, first(result)[0]) == (in_a_row, "prefill_interference")


@pytest.mark.parametrize(("server_name", "mixed"), [("sglang", False), ("vllm", True)])
def test_a_mixed_step_counts_only_beyond_its_decode_work(attribute, server_name, mixed):
    server = Server()
    for number in range(41):
        step(server, MODEL, "eager" if number % 10 == 5 else "graph", 4, prompt=200 * (number % 10 == 5))
    total_ms = sum(server.durations_ms("decode") + server.durations_ms("prefill"))
    a_token_ms = total_ms / (40 if mixed else 36)
    result = attribute(server, server=server_name)
    assert first(result) == ("prefill_interference", pytest.approx(a_token_ms - server.step_ms, rel=0.01))


@pytest.mark.parametrize(("real", "padded", "wasted"), [(65, 128, 0.98), (96, 128, 0.5), (128, 128, 0)])
def test_padding_is_the_part_that_the_requests_do_not_need(attribute, real, padded, wasted):
    server = Server()
    for requests, tokens in [(64, 64)] * 10 + [(real, padded)] * 11:
        server.begin("decode")
        forward(server, MODEL, tokens, "graph")
        sample(server, requests)
    times = server.durations_ms("decode")
    found = [each for each in attribute(server, server="sglang").findings if each.id == "graph_padding"]
    assert sum(each.ms for each in found) == pytest.approx(wasted * (times[-1] - times[0]) / 2, rel=0.1)
    assert all("--cuda-graph-max-bs-decode 128" in each.advice for each in found)


@pytest.mark.parametrize(("drafts", "draft_layers"), [(2, 12), (4, 16), (6, 24), (3, 6)])
def test_a_separate_draft_model_is_part_of_the_step(attribute, drafts, draft_layers):
    server, draft = Server(), Model(layers=draft_layers, dense_layers=99, width=32)
    for _ in range(10):
        server.begin("decode")
        for _ in range(drafts):
            forward(server, draft, 1, "graph")
            sample(server, deliver=False)
        forward(server, Model(layers=24, dense_layers=99, width=256), drafts + 1, "graph")
        sample(server)
    result = attribute(server)
    assert (result.step_ms, result.steps.prefill) == (pytest.approx(server.step_ms, rel=0.02), 0)
    assert (result.layers, "launch_bound" in ids(result.findings)) == (24, False)


@pytest.mark.parametrize("cast_us", [7, 19, 21, 400])
def test_casts_count_by_their_total(attribute, cast_us):
    server = Server()
    for _ in range(6):
        server.graph(
            [each for op in model_ops() for each in [op] + [Op(CAST, cast_us * US)] * (op.name == NORM)][:-2]
            + model_ops()[-1:]
        )
        sample(server)
    assert first(attribute(server)) == ("bulk_copy", pytest.approx(48 * cast_us / 1000, rel=0.05))


@pytest.mark.parametrize("name", [SORT, "a_sampler_of_the_users_own"])
@pytest.mark.parametrize("ms", [0.4, 6])
def test_what_follows_the_head_is_sampling(attribute, name, ms):
    server = Server()
    for _ in range(6):
        forward(server, MODEL, 1, "graph")
        server.launch([Op(name, round(ms * MS / 2))] * 2)
        sample(server)
    result = attribute(server)
    assert first(result) == ("slow_sampling", pytest.approx(ms, rel=0.1))
    assert result.unexplained_ms == result.unexplained.unknown_kernels == 0
    assert sum(ms for _, ms in result.kernels_on("sampling")) == pytest.approx(result.ledger["sampling"])


def test_a_head_that_no_rule_knows_is_not_sampling(attribute):
    server = Server(jitter=0)
    for _ in range(6):
        server.graph([*model_ops()[:-1], Op("a_head_of_the_users_own", MS)])
        sample(server)
    assert attribute(server).ledger["unexplained"] == pytest.approx(1)


def overlapped(server, host_ms, sync_after=None):
    """A scheduler that reads each step's tokens only after it has launched the next."""
    for _ in range(24):
        last_tokens_ns = server.ranks[0].free_ns.get(9, 1)
        server.launch([Op(TO_DEVICE, US)])
        if sync_after == "input":
            server.sync()
        server.host(round(host_ms * MS / 2))
        forward(server, MODEL, 1, "graph")
        if sync_after == "model":
            server.sync()
        sample(server, deliver=False)
        server.ranks[0].free_ns[9] = server.ranks[0].free_ns[7]
        server.launch([Op(TO_HOST, US, stream=9)])
        if sync_after == "sampling":
            server.sync()
        server.sync(last_tokens_ns, "cudaEventSynchronize_v3020")
        server.host(round(host_ms * MS / 2))
    return server


@pytest.mark.parametrize("host_ms", [0.5, 2])
@pytest.mark.parametrize("sync_after", ["input", "model", "sampling"])
def test_a_sync_that_defeats_overlap_owns_the_idle_time(attribute, host_ms, sync_after):
    result = attribute(overlapped(Server(), host_ms, sync_after))
    idle_ms = host_ms / 2 if sync_after == "input" else host_ms
    assert first(result) == ("host_sync", pytest.approx(idle_ms, rel=0.15))


def test_overlap_hides_host_code_up_to_the_gpus_time(attribute, tmp_path):
    assert "host_stall" not in ids(attribute(overlapped(Server(), 2)).findings)
    (tmp_path / "t.sqlite").unlink()
    result = attribute(overlapped(Server(), 10), server="sglang")
    assert first(result) == ("host_stall", pytest.approx(10 - result.busy_ms, rel=0.05))
    assert "overlap-schedule" not in result.findings[0].advice


def tensor_parallel(ranks, slowdown):
    """`slowdown(rank, op)` stretches a kernel. It is asked anew for each layer."""
    server = Server(ranks)
    for _ in range(8):
        server.begin("decode")
        server.graph(model_ops(replace(MODEL, tp=True)), slowdown)
        sample(server)
    return server


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("factor", [1.5, 6])
def test_uneven_experts(attribute, ranks, factor):
    rng, busiest = random.Random(0), [0]

    def slowdown(rank, op):
        if op.name == NORM and rank == 0:
            busiest[0] = rng.randrange(ranks)
        return factor if op.name == "fused_moe_kernel" and rank == busiest[0] else 1

    result = attribute(tensor_parallel(ranks, slowdown))
    evened_ms = 24 * 0.04 * (factor - 1) * (1 - 1 / ranks)
    assert first(result) == ("imbalance", pytest.approx(evened_ms, rel=0.2))
    assert "moe" in result.findings[0].text


@pytest.mark.parametrize(("slow", "finding"), [(1, "straggler"), (2, "imbalance"), (7, "imbalance")])
def test_more_slow_gpus_are_no_smaller_a_finding(attribute, slow, finding):
    result = attribute(tensor_parallel(8, lambda rank, op: 1 + (rank < slow and op.name != ALL_REDUCE)))
    assert first(result) == (finding, pytest.approx(result.ranks[-1].ledger["comm_wait"], rel=0.05))
    assert (
        sum(each.ms for each in result.findings if each.id in ("straggler", "imbalance"))
        < 1.1 * first(result)[1]
    )


@pytest.mark.parametrize("stall_ms", [0.5, 5, 80])
def test_a_stall_that_moves_from_rank_to_rank_counts_whole(attribute, stall_ms):
    server = Server(4)
    for number in range(17):
        step(server, replace(MODEL, tp=True))
        server.host(round(stall_ms * MS), rank=number % 4)
    assert first(attribute(server)) == ("host_stall", pytest.approx(stall_ms + 0.09, rel=0.1))


def test_ranks_that_share_a_card_are_no_stragglers(tmp_path):
    tensor_parallel(2, lambda rank, op: 1 + (rank == 0 and op.name != ALL_REDUCE)).write(
        tmp_path / "t.sqlite", one_gpu=True
    )
    result = nsyspipe.attribute(tmp_path / "t.sqlite").document
    assert not {"straggler", "imbalance"} & set(ids(result.findings))


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("recorded", ["all", "one"])
def test_a_pipeline_bubble_is_not_communication(attribute, stages, recorded):
    servers, layers = [Server(jitter=0) for _ in range(stages)], model_ops()[1:-2]
    arrives_ns = MS
    for _ in range(10):
        for number, stage in enumerate(servers):
            rank = stage.ranks[0]
            stage.launch([Op(SEND, max(0, arrives_ns - rank.host_ns - 10 * US) + 10 * US)])
            stage.graph(model_ops() if number == stages - 1 else layers)
            if number == stages - 1:
                stage.launch([Op(ARGMAX, 8 * US)])
            stage.launch([Op(SEND, 10 * US)])
            stage.sync()
            rank.pid, arrives_ns = 4000 + number, rank.ops[-1][0]
    servers[0].ranks = [stage.ranks[0] for stage in servers[: stages if recorded == "all" else 1]]
    result = attribute(servers[0])
    assert first(result) == ("pipeline_bubble", pytest.approx(result.step_ms * (1 - 1 / stages), rel=0.1))
    assert not {"comm_bound", "imbalance", "straggler"} & set(ids(result.findings))
    assert (result.ledger["comm"] < 0.05) == (recorded == "all")


def test_a_prefill_on_one_rank_holds_up_its_group(attribute):
    server, model = Server(4), replace(MODEL, tp=True)
    for number in range(21):
        prefills = number % 5 == 2
        server.begin("prefill" if prefills else "decode")
        if prefills:
            server.launch(
                model_ops(model),
                slowdown=lambda rank, op, own=number % 4: 1 + 9 * (rank == own and op.name != ALL_REDUCE),
            )
        else:
            server.graph(model_ops(model))
        sample(server)
    result = attribute(server)
    assert (result.steps.prefill, result.step_ms) == (4, pytest.approx(server.step_ms, rel=0.02))
    assert first(result)[0] == "prefill_interference"


@pytest.mark.parametrize(
    ("manifest", "kind"),
    [({}, "idle"), ({"own_load": True}, "decode"), ({"batch": 1, "own_load": False}, "idle")],
)
def test_no_pause_is_a_wait_for_requests_under_our_own_load(attribute, manifest, kind):
    server = Server()
    for number in range(20):
        server.host(200 * MS * (number == 10))
        step(server, MODEL, "eager" if number == 10 else "graph", prompt=300 * (number == 10))
    assert attribute(server, **manifest).ranks[0].steps.kind[9] == kind


@pytest.mark.parametrize("batch", [1, 8])
def test_on_a_decode_node_a_pause_after_a_lone_request_is_in_doubt(attribute, batch):
    server = Server()
    for number in range(20):
        server.host(200 * MS * (number == 10))
        step(server, MODEL, batch=batch)
    result = attribute(server, server="sglang", flags={"disaggregation_mode": "decode"})
    expected = (1, ["idle_or_stall"]) if batch == 1 else (0, [])
    assert (result.steps.left_out["idle"], ids(result.warnings)) == expected


@pytest.mark.parametrize("name", ["graph_stall", "eager", "piecewise"])
def test_a_stretch_without_any_records_is_no_stall(tmp_path, name):
    steps = nsyspipe.attribute(altered(name, tmp_path)).document.ranks[0].steps
    span = f"start / 1e6 between {steps.start_ms[10] - 0.05} and {steps.start_ms[25] - 0.05}"
    tables = ("KERNEL", "MEMCPY", "RUNTIME")
    damaged = altered(
        name, tmp_path, *(f"delete from CUPTI_ACTIVITY_KIND_{each} where {span}" for each in tables)
    )
    result = nsyspipe.attribute(damaged).document
    assert "lost_kernels" in ids(result.warnings)
    assert result.step_ms == pytest.approx(sum(steps.ms) / len(steps.ms), rel=0.05)


def test_a_median_given_for_the_mean_does_not_erase_pauses(attribute):
    server = Server()
    for number in range(41):
        step(server, MODEL)
        server.host(40 * MS * (number % 10 == 5))
    result = attribute(server, step_ms=min(server.durations_ms("decode")))
    assert first(result) == ("host_stall", pytest.approx(4, rel=0.05))
    assert ids(result.warnings) == ["more_than_tracing"]


def test_no_more_is_the_profilers_than_tracing_can_cost(attribute):
    server = Server()
    for _ in range(6):
        server.launch(model_ops(), host_ns=200 * US)
        sample(server)
    result = attribute(server, step_ms=4)
    assert result.overhead_ms == pytest.approx(0.6 * result.step_ms, rel=0.01)
    assert (first(result)[0], ids(result.warnings)) == ("launch_bound", ["more_than_tracing"])


@pytest.mark.parametrize(
    ("manifest", "batch"),
    [
        ({}, (16, "grids")),
        ({"batch": 1}, (16, "grids")),
        ({"batch": 13}, (16, "grids")),  # no graph pads the sampler, so three requests are someone else's
        ({"batch": 16}, (16, "load")),
        ({"batch": 1, "running_requests": 15.5}, (15.5, "counters")),
        ({"batch": 4, "tokens_per_step": 2.5}, (4, "load")),
    ],
)
def test_the_batch_comes_from_the_best_evidence(attribute, manifest, batch):
    server = Server()
    for _ in range(5):
        step(server, MODEL, batch=16)
    result = attribute(server, **manifest)
    assert (result.batch, result.batch_source) == batch


def test_another_busy_process_on_the_card_is_warned_of(attribute):
    server = Server()
    for _ in range(5):
        step(server, MODEL)
    assert ids(attribute(server, other_gpu_users=[GpuUser("GPU 0", 77, 60.0)]).warnings) == ["gpu_shared"]


@pytest.mark.parametrize("repeats", [1, 2])
def test_layers_without_a_step_around_them_are_no_steps(attribute, repeats):
    server = Server()
    for layer in Model(layers=36, attention_types="a" * repeats + "l").pieces(900, True, None)[1:-1]:
        server.launch(layer)
    assert attribute(server).steps.decode == 0


def test_dense_and_moe_layers_in_turn(attribute):
    server, dense, moe = Server(), Model(dense_layers=1), Model(experts=(9, 9))
    for _ in range(5):
        layers = [op for model in [dense, moe] * 7 for op in model.layer(0, 1, False, server.random)]
        server.graph([model_ops()[0], *layers, *model_ops()[-2:]])
        sample(server)
    assert attribute(server).layers == 14


def test_a_loop_that_only_runs_the_model_has_steps(attribute):
    server = Server()
    for _ in range(6):
        server.begin("decode")
        forward(server, MODEL, 1, "eager")
    assert attribute(server).step_ms == pytest.approx(server.step_ms, rel=0.02)


def test_prefill_steps_get_a_ledger_of_their_own(tmp_path):
    server = Server()
    server.host_ns_a_launch = 80 * US
    for number in range(21):
        prefills = number % 4 == 2
        step(server, MODEL, "eager" if prefills else "graph", prompt=100 * prefills)
    server.write(tmp_path / "t.sqlite")
    write_manifest(tmp_path, Manifest(traces=["t.sqlite"], batch=1, measured_ms=3.0))
    result = nsyspipe.attribute(tmp_path, phase="prefill").document
    assert result.step_ms == pytest.approx(sum(server.durations_ms("prefill")) / 5)
    assert (result.phase, result.tokens, result.batch, result.measured_ms) == ("prefill", 100, None, None)
    assert (result.layers, first(result)[0]) == (24, "launch_bound")
    assert "prefill_interference" not in ids(result.findings)
    with pytest.raises(nsyspipe.NsyspipeError, match="decode, prefill"):
        nsyspipe.attribute(tmp_path, phase="mixed")


def test_a_measured_step_of_the_replays_alone_does_not_erase_graph_misses(attribute):
    server = Server()
    server.host_ns_a_launch = 60 * US
    for number in range(21):
        step(server, MODEL, "eager" if number % 4 == 2 else "graph")
    replay_ms = min(server.durations_ms("decode"))
    result = attribute(server, step_ms=0.95 * replay_ms)
    assert first(result) == ("graph_miss", pytest.approx(server.step_ms - replay_ms, rel=0.1))


@pytest.mark.parametrize("launch", ["graph", "piecewise"])
def test_regular_prefills_in_pieces_are_no_verify_passes(attribute, launch):
    server = Server()
    for number in range(37):
        prefills = number % 4 == 2
        step(server, Model(layers=16), "piecewise" if prefills else launch, 4, prompt=400 * prefills)
    result = attribute(server)
    assert (result.steps.prefill, result.layers) == (9, 16)
    assert result.step_ms == pytest.approx(server.step_ms, rel=0.02)


def test_a_compile_during_a_prefill_is_a_stall(attribute):
    server = Server()
    for number in range(32):
        if number == 15:
            server.begin("prefill")
            for index, piece in enumerate(MODEL.pieces(300, True, None)):
                server.launch(piece)
                if index == 3:
                    server.host(900 * MS)
                    server.call("cuModuleLoadData", MS)
            sample(server)
        else:
            step(server, MODEL, batch=4)
    result = attribute(server)
    assert first(result) == ("host_stall", pytest.approx(30, rel=0.02))
    assert "compile" in result.findings[0].advice
    assert sum(each.ms for each in result.findings if each.id == "prefill_interference") < 0.5


def test_waits_between_prefills_are_no_part_of_them(tmp_path):
    server = Server()
    for _ in range(8):
        step(server, MODEL, "eager", prompt=1000)
        server.host(200 * MS)
    result = nsyspipe.attribute(server.write(tmp_path / "t.sqlite"), phase="prefill").document
    assert result.step_ms == pytest.approx(server.durations_ms("prefill")[0] - 200, rel=0.02)
    assert "host_stall" not in ids(result.findings)


def test_a_single_client_is_not_interrupted_by_its_own_prefills(attribute):
    server = Server()
    for number in range(40):
        step(server, MODEL, "eager" if number % 10 == 5 else "graph", prompt=500 * (number % 10 == 5))
    assert "prefill_interference" not in ids(attribute(server).findings)


@pytest.mark.parametrize("slow", [1, 2])
def test_a_slow_gpu_is_not_blamed_on_its_experts(attribute, slow):
    def slowdown(rank, op):
        return (4 if op.name == "fused_moe_kernel" else 1) * (
            1.6 if rank < slow and op.name != ALL_REDUCE else 1
        )

    advice = attribute(tensor_parallel(4, slowdown)).findings[0].advice
    assert ("clocks" in advice, "experts" in advice) == (True, False)


def test_copies_on_some_ranks_are_counted_once(attribute):
    server = Server(4)
    for _ in range(6):
        ops = [Op(CAST, US), *model_ops(replace(MODEL, tp=True))]
        server.graph(ops, lambda rank, op: 3000 if op.name == CAST and rank < 2 else 1)
        sample(server)
    result = attribute(server)
    assert first(result) == ("bulk_copy", pytest.approx(3, rel=0.05))
    assert "imbalance" not in ids(result.findings)


@pytest.mark.parametrize("copy_ms", [30, 60, 500])
def test_a_long_copy_that_recurs_is_not_absurd(attribute, copy_ms):
    server = Server()
    for number in range(31):
        step(server, MODEL)
        server.launch([Op(CAST, copy_ms * MS if number % 10 == 4 else US)])
    assert first(attribute(server)) == ("bulk_copy", pytest.approx(copy_ms / 10, rel=0.05))
