"""Damaged recordings give the right step with a warning."""

import pytest

import nsyspipe
from tests.builder import MS, US, Model, Op, Server, step, write_export
from tests.samples import TRUTH, altered, ids

pytestmark = pytest.mark.slow

KERNELS, COPIES, CALLS = (f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "RUNTIME"))


def at(share):
    return f"(select min(start) + {share} * (max(start) - min(start)) from {CALLS})"


def attribute(path, **options):
    result = nsyspipe.attribute(path, **options).to_dict()
    assert sum(result["ledger"].values()) == pytest.approx(result["step_ms"])
    return result


@pytest.mark.parametrize("name", ["graph_stall", "eager", "piecewise"])
@pytest.mark.parametrize("tables", [[KERNELS], [KERNELS, COPIES]], ids=["copies go on", "all"])
@pytest.mark.parametrize("span", [(0.5, 2), (0.3, 0.6), (-1, 0.5)], ids=["end", "middle", "beginning"])
def test_lost_kernels_are_not_idle_time(tmp_path, name, tables, span):
    cuts = [f"delete from {table} where start between {at(span[0])} and {at(span[1])}" for table in tables]
    result = attribute(altered(name, tmp_path, *cuts))
    assert "lost_kernels" in ids(result["warnings"])
    assert result["step_ms"] == pytest.approx(TRUTH[name]["step_ms"], rel=0.1)
    assert result["busy_ms"] == pytest.approx(TRUTH[name]["busy_ms"], rel=0.01)
    assert (result["idle_ms"], result["steps"]["prefill"]) == (0, 0)


@pytest.mark.parametrize("name", ["graph_stall", "eager", "piecewise", "graph_prefill"])
def test_without_launch_records_idle_time_is_unexplained(tmp_path, name):
    result = attribute(altered(name, tmp_path, f"drop table {CALLS}"))
    assert result["step_ms"] == pytest.approx(TRUTH[name]["step_ms"], rel=0.002)
    assert result["unexplained"]["missing_records"] == pytest.approx(result["step_ms"] - result["busy_ms"])
    assert result["ledger"]["host_gap"] == result["ledger"]["device_gap"] == 0
    assert "missing_launches" in ids(result["warnings"])


@pytest.mark.parametrize(
    ("row", "extra_ms"),
    [(1, 20), (5000, 20), (5000, 3_600_000), (f"(select max(rowid) from {KERNELS})", 3_600_000)],
)
def test_an_absurd_duration_swallows_nothing(tmp_path, row, extra_ms):
    result = attribute(
        altered("graph", tmp_path, f"update {KERNELS} set end = end + {extra_ms * MS} where rowid = {row}")
    )
    assert result["step_ms"] == pytest.approx(TRUTH["graph"]["step_ms"], rel=0.002)
    assert result["busy_ms"] == pytest.approx(TRUTH["graph"]["busy_ms"], rel=0.002)
    assert ids(result["warnings"]) == ["absurd_duration"]


def test_a_kernel_that_really_held_up_its_stream(tmp_path):
    server = Server()
    for number in range(10):
        step(server, Model(), kind="absurd" if number == 4 else None)
        server.launch([Op("fused_moe_kernel", 5000 * MS if number == 4 else US)])
    result = attribute(server.write(tmp_path / "t.sqlite"))
    assert result["step_ms"] == pytest.approx(server.step_ms, rel=0.02)
    assert ids(result["warnings"]) == ["absurd_duration"]


@pytest.mark.parametrize(
    "change",
    ["end = start where rowid % 7 = 0", "start = start / 4000 * 4000, end = end / 4000 * 4000"],
    ids=["zero length", "equal times"],
)
def test_degenerate_times(tmp_path, change):
    result = attribute(altered("graph", tmp_path, f"update {KERNELS} set {change}"))
    assert result["steps"]["decode"] == 47
    assert result["step_ms"] == pytest.approx(TRUTH["graph"]["step_ms"], rel=0.002)


def test_all_kernels_at_one_instant(tmp_path):
    path = altered("graph", tmp_path, f"update {KERNELS} set start = 5, end = 5", f"drop table {COPIES}")
    with pytest.raises(nsyspipe.NsyspipeError, match="no length"):
        nsyspipe.attribute(path)


def tensor_parallel(ranks=4, steps=12, late_ms=0, stall_ms=2):
    server = Server(ranks)
    server.host(late_ms * MS, rank=1)
    for number in range(steps):
        server.host(stall_ms * MS, rank=ranks - 1)
        step(server, Model(tp=True), kind="late" if late_ms and not number else None)
    return server


def waits(result):
    return [rank["ledger"]["comm_wait"] for rank in result["ranks"]]


def test_ranks_began_recording_at_different_times(tmp_path):
    server = tensor_parallel(late_ms=3000)
    result = attribute(server.write(tmp_path / "t.sqlite"))
    assert result["step_ms"] == pytest.approx(server.step_ms, rel=0.02)
    assert waits(result)[0] == pytest.approx(2, abs=0.1)
    assert ids(result["warnings"]) == ["late_ranks"]


def test_one_rank_lacks_some_collectives(tmp_path):
    server = tensor_parallel()
    del server.ranks[1].ops[server.steps[5][1] : server.steps[7][1]]
    del server.ranks[2].ops[: server.steps[3][1] + 40]
    result = attribute(server.write(tmp_path / "t.sqlite"))
    assert waits(result) == pytest.approx([2, 2, 2, 0], abs=0.1)


def write_apart(server, tmp_path, shifts_ns):
    for number, (rank, shift) in enumerate(zip(server.ranks, shifts_ns, strict=True)):
        rank.ops = [(start + shift, end + shift, *rest) for start, end, *rest in rank.ops]
        rank.calls = [(start + shift, end + shift, *rest) for start, end, *rest in rank.calls]
        write_export(tmp_path / f"node{number}.sqlite", [rank])
    return sorted(tmp_path.glob("node*"))


def test_files_on_different_clocks_are_aligned_on_collectives(tmp_path):
    server = tensor_parallel(ranks=3)
    del server.ranks[1].ops[: server.steps[2][1]]
    result = attribute(write_apart(server, tmp_path, [0, 7_000 * MS, 1_234_567]))
    assert waits(result) == pytest.approx([2, 2, 0], abs=0.1)
    assert (result["findings"][0]["id"], result["findings"][0]["rank"]) == ("straggler", 2)


def test_unrelated_files_leave_the_wait_unknown(tmp_path):
    server, other = tensor_parallel(ranks=2), Server(ranks=2, seed=5)
    for _ in range(12):
        step(other, Model(layers=7, tp=True, width=300), "eager")
    server.ranks[1] = other.ranks[1]
    result = attribute(write_apart(server, tmp_path, [0, 0]))
    assert waits(result) == [0, 0]
    assert {"comm_wait_unknown", "ranks_disagree"} <= set(ids(result["warnings"]))


def test_one_rank_of_many_cannot_know_the_wait(tmp_path):
    write_export(tmp_path / "t.sqlite", tensor_parallel().ranks[:1])
    result = attribute(tmp_path / "t.sqlite")
    assert waits(result) == [0]
    assert "comm_wait_unknown" in ids(result["warnings"])


def test_two_groups_of_ranks_wait_only_for_their_own(tmp_path):
    first, second = tensor_parallel(ranks=2, stall_ms=1), tensor_parallel(ranks=2, stall_ms=3)
    for rank in second.ranks:
        rank.pid += 10
    write_export(tmp_path / "t.sqlite", first.ranks + second.ranks)
    assert waits(attribute(tmp_path / "t.sqlite")) == pytest.approx([1, 0, 3, 0], abs=0.1)


def test_a_helper_process_is_left_out_of_the_means(tmp_path):
    server, helper = tensor_parallel(ranks=2), Server()
    helper.launch([Op("warm_up", US), Op("other", US)])
    helper.ranks[0].pid = 9000
    write_export(tmp_path / "t.sqlite", server.ranks + helper.ranks)
    result = attribute(tmp_path / "t.sqlite")
    assert result["step_ms"] == pytest.approx(server.step_ms, rel=0.02)
    assert "ranks_without_steps" in ids(result["warnings"])


@pytest.mark.parametrize("marked", [True, False])
def test_only_prefill(tmp_path, marked):
    server = Server()
    for _ in range(6):
        with server.range("step[EXTEND bs=1 toks=2048]" if marked else "other"):
            step(server, Model(), "eager", prompt=2048)
    result = attribute(server.write(tmp_path / "t.sqlite"))
    assert (result["phase"], result["warnings"]) == ("prefill", [])
    assert result["steps"]["prefill"] == 5


def test_training(tmp_path):
    server = Server()
    for _ in range(6):
        step(server, Model(), "eager", batch=64)
        server.launch(
            [Op("flash_bwd_dq_dk_dv_loop_kernel", 40 * US), Op("layer_norm_backward_kernel", 9 * US)] * 12
        )
        server.launch([Op("multi_tensor_apply_kernel<FusedAdamMathFunctor>", 90 * US)])
    assert "training" in ids(attribute(server.write(tmp_path / "t.sqlite"))["warnings"])
