"""Any step, operation by operation."""

import polars as pl
import pytest

import nsyspipe
from nsyspipe.result import LINES
from nsyspipe.trace.manifest import Manifest, write_manifest
from nsyspipe.trace.samples import Frame, samples_of, write_samples
from tests.builder import MS, Model, Server, step

LENGTH = pl.col("end_ms") - pl.col("start_ms")


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    server = Server(ranks=2)
    for number in range(10):
        step(server, Model(tp=True))
        if number == 6:
            with server.range("detokenize"):
                server.host(8 * MS)
    return nsyspipe.attribute(server.write(tmp_path_factory.mktemp("window") / "t.sqlite"))


def test_each_step_has_a_ledger_that_sums_to_it(stalled):
    steps = stalled.steps
    assert steps.select(pl.sum_horizontal(LINES)).to_series().to_list() == pytest.approx(list(steps["ms"]))
    assert steps.filter(pl.col("host_gap") > 8)["rank", "step"].rows() == [(0, 6), (1, 6)]


def test_a_gap_says_what_the_host_was_doing(stalled):
    assert stalled.window.slowest == 6
    longest = stalled.gaps("slowest").filter(LENGTH > 8)
    assert longest["rank", "line", "cause", "site"].rows() == [
        (rank, "host_gap", "host_code", "detokenize") for rank in (0, 1)
    ]
    assert stalled.gaps(5).filter(LENGTH > 1).is_empty()
    assert "range" in stalled.window.timeline(6).host.filter(name="detokenize")["kind"]


def test_operations_and_gaps_fill_a_step(stalled):
    row = stalled.steps.filter(rank=0, step=3)
    operations, gaps = stalled.operations(3).filter(rank=0), stalled.gaps(3).filter(rank=0)
    assert operations.select(LENGTH.sum()).item() + gaps.select(LENGTH.sum()).item() == pytest.approx(
        row["ms"].item()
    )
    assert operations["layer"].drop_nulls().unique().sort().to_list() == list(range(12))


@pytest.mark.parametrize("wrong", [9, -1, "fastest", 1.5, "9" * 5000])
def test_a_step_that_is_not_there_is_refused(stalled, wrong):
    with pytest.raises(nsyspipe.NsyspipeError, match="0 to 8"):
        stalled.operations(wrong)


def test_a_gap_names_the_python_function_that_was_sampled_in_it(tmp_path):
    server, stacks, times_ns = Server(), [], []
    for number in range(6):
        step(server, Model())
        for _ in range(3):
            stacks.append((Frame("collect" if number == 2 else "schedule", "sglang/loop.py", 7),))
            times_ns.append(server.ranks[0].host_ns)
            server.host(MS)
    server.write(tmp_path / "t.sqlite")
    write_manifest(tmp_path, Manifest(traces=["t.sqlite"]))
    write_samples(tmp_path, [samples_of(stacks, server.ranks[0].pid, 1, times_ns)])
    result = nsyspipe.attribute(tmp_path)
    named = [result.gaps(number).filter(LENGTH > 3)["function"].item() for number in (1, 2, 3)]
    assert named == ["schedule", "collect", "schedule"]
