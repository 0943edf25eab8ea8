"""The captures of several nodes, and copies of one recording."""

import shutil
from pathlib import Path

import pytest

import nsyspipe
from nsyspipe.trace.load import load
from nsyspipe.trace.manifest import Manifest, RankProcess
from nsyspipe.trace.nodes import joined
from tests.analysis.test_faults import tensor_parallel
from tests.builder import ALL_REDUCE, write_export
from tests.trace.files import (
    COPIES,
    KERNELS,
    RUNTIME,
    assert_same,
    edit,
    kineto,
    manifest,
    notices,
    one_rank_of_two,
    read,
    sample,
    save,
)

TIMED = (KERNELS, COPIES, RUNTIME, "NVTX_EVENTS")
CUT_TITLES = "update PROCESSES set name = 'sglang::schedul';"


@pytest.fixture
def capture(tmp_path):
    """`tp2_straggler` on two nodes, whose ranks have the same pid and whose sessions began 7 ms apart."""
    same_pid = "".join(
        f"update {table} set {column} = {column} - (1 << 24);"
        for table, column in zip(TIMED, ["globalPid"] * 2 + ["globalTid"] * 2, strict=True)
    )
    later = "".join(f"update {table} set start = start + 7000000, end = end + 7000000;" for table in TIMED)
    second = f"{same_pid} {later} update PROCESSES set pid = 2289, globalPid = globalPid - (1 << 24);"
    second += "update TARGET_INFO_SESSION_START_TIME set utcEpochNs = utcEpochNs - 7000000;"
    second += "drop table if exists DIAGNOSTIC_EVENT; drop table if exists TARGET_INFO_CUDA_CONTEXT_INFO;"
    for node, folder in enumerate((tmp_path / "capture", tmp_path / "capture/node-1")):
        folder.mkdir()
        one_rank_of_two(folder / "trace.sqlite", 2289 + node, CUT_TITLES + second * node)
        ranks = [{"rank": node, "pid": 2289, "title": f"sglang::scheduler_TP{node}"}]
        audit = {"checks": [{"check": "governor", "subject": "host", "found": f"{node}"}]}
        keys = {"measured_ms": 9.0 + node, "created": "2026-12-01", "gpus": ["H100"], "audit": audit}
        manifest(folder, ["trace.sqlite"], ranks=ranks, nodes=2, node=node, **keys)
    return tmp_path / "capture"


def test_nodes_give_the_ledger_of_one_machine(capture, tmp_path):
    whole = nsyspipe.attribute(sample(tmp_path / "whole.sqlite"), step_ms=9).document
    joint = nsyspipe.attribute(capture).document
    assert joint.measured_ms == 9
    assert [finding.id for finding in joint.findings] == [finding.id for finding in whole.findings]
    for ours, theirs in zip(joint.ranks, whole.ranks, strict=True):
        assert ours.ledger == pytest.approx(theirs.ledger, abs=0.01 * whole.step_ms)


def test_a_straggler_on_the_second_node_is_found_whatever_its_clock_says(tmp_path):
    server = tensor_parallel(4, lambda rank, op: 1 + (rank == 3 and op.name != ALL_REDUCE))
    whole = nsyspipe.attribute(server.write(tmp_path / "whole.sqlite")).document
    for node, folder in enumerate((tmp_path / "capture", tmp_path / "capture/node-1")):
        folder.mkdir()
        own = server.ranks[2 * node :][:2]
        own[0].pid, own[1].pid = 71, 72
        write_export(folder / "trace.sqlite", own)
        moved = f"set start = start + {node * 987654321}, end = end + {node * 987654321};"
        edit(folder / "trace.sqlite", "".join(f"update {table} {moved}" for table in TIMED[:3]))
        manifest(folder, ["trace.sqlite"], [71, 72], nodes=2, node=node)
    joint = nsyspipe.attribute(tmp_path / "capture").document
    assert (joint.findings[0].id, joint.findings[0].ms) == (
        "straggler",
        pytest.approx(whole.findings[0].ms, rel=0.02),
    )
    waits = [[rank.ledger["comm_wait"] for rank in result.ranks] for result in (joint, whole)]
    assert waits[0] == pytest.approx(waits[1], abs=0.01 * whole.step_ms)


def test_a_real_sglang_on_two_nodes():
    """`--nnodes 2 --tp 2` on one card, captured under two clients and scrubbed."""
    result = nsyspipe.attribute(Path(__file__).with_name("sglang_two_nodes"))
    ranks = result.document.ranks
    assert [(rank.rank, rank.decode_steps) for rank in ranks] == [(0, 21), (1, 22)]
    assert ranks[0].step_ms == pytest.approx(ranks[1].step_ms, rel=0.01)
    assert not {"missing_ranks", "separate_windows"} & {warning.id for warning in result.document.warnings}


def test_the_manifests_are_joined_in_whatever_order_they_are_named(capture):
    for paths in ([capture], [capture / "node-1", capture]):
        trace, both = load(paths)
        assert [(rank.number, rank.pid) for rank in trace.ranks] == [(0, 2289), (1, 2289)]
        assert (notices(trace), both.measured_ms, both.gpus) == ([], 9, ["H100"] * 2)
        assert [(rank.rank, rank.node) for rank in both.ranks] == [(0, 0), (1, 1)]
        assert [row["subject"] for row in both.audit["checks"]] == ["host of node 0", "host of node 1"]


def test_a_node_that_is_not_there_is_missed(capture):
    assert notices(read(capture / "node-1")) == ["missing_ranks"]
    shutil.rmtree(capture / "node-1")
    assert notices(read(capture)) == ["missing_ranks"]


def test_scrubbed_nodes_keep_their_ranks(capture, tmp_path, cli):
    assert cli("scrub", capture, "-o", tmp_path / "shared").returncode == 0
    shared = read(tmp_path / "shared")
    assert notices(shared) == []
    assert [(r.number, r.ops.height) for r in shared.ranks] == [
        (r.number, r.ops.height) for r in read(capture).ranks
    ]


@pytest.mark.parametrize("first", ["shared", "capture"])
def test_a_scrubbed_capture_beside_its_original_is_no_further_node(capture, tmp_path, cli, first):
    assert cli("scrub", capture, "-o", tmp_path / "shared").returncode == 0
    trace, both = load([tmp_path / first, capture, tmp_path / "shared"])
    assert (notices(trace), both) == ([], load([capture])[1])
    assert_same(trace, read(capture))


def test_whole_servers_on_several_hosts_do_not_wait_for_each_other(tmp_path):
    """Replicas behind a balancer, of which the second is a little slower and so drifts away."""
    for node, folder in enumerate(folders := (tmp_path / "a", tmp_path / "b")):
        folder.mkdir()
        slower = f"set start = start + start / 30 * {node}, end = end + end / 30 * {node};"
        sample(folder / "trace.sqlite", script="".join(f"update {table} {slower}" for table in TIMED))
        manifest(folder, ["trace.sqlite"], [2289, 2290], server="sglang", tp=2)
    apart = [rank for folder in folders for rank in nsyspipe.attribute(folder).document.ranks]
    together = nsyspipe.attribute(folders).document.ranks
    waits = [sorted(rank.ledger["comm_wait"] for rank in ranks) for ranks in (together, apart)]
    assert waits[0] == pytest.approx(waits[1])


@pytest.mark.parametrize(("flags", "replicas"), [({}, [0, 1]), ({"pp_size": 2}, [0, 0])])
def test_a_pipelines_stages_are_no_replicas_although_ray_gives_them_one_title(flags, replicas):
    node = Manifest(ranks=[RankProcess(0, 10, "ray::RayWorkerWrapper")], tp=1, flags=flags)
    assert [rank.replica for rank in joined([node, node]).ranks] == replicas


@pytest.mark.parametrize(
    ("titles", "order"),
    [
        ((["", ""], ["", ""]), [0, 0, 1, 1]),
        ((["_PP1_TP0", "_PP1_TP1"], ["_PP0_TP0", "_PP0_TP1"]), [1, 1, 0, 0]),
    ],
)
def test_nodes_that_each_count_from_zero_are_renumbered(titles, order):
    nodes = [Manifest(ranks=[RankProcess(n, 10 + n, title) for n, title in enumerate(own)]) for own in titles]
    nodes[1].missing_ranks.append(1)
    both = joined(nodes)
    assert [(rank.rank, rank.node) for rank in both.ranks] == list(enumerate(order))
    assert both.missing_ranks == [order.index(1) + 1]


@pytest.mark.parametrize("copy", ["a-shared.sqlite.xz", "z.sqlite"])
def test_a_scrubbed_copy_beside_its_original_is_no_further_rank(tmp_path, cli, copy):
    original = sample(tmp_path / "report1.sqlite", script=CUT_TITLES)
    assert cli("scrub", original, "-o", tmp_path / copy).returncode == 0
    assert_same(read(tmp_path), read(original))


def test_so_it_is_with_pytorchs_traces(tmp_path, cli):
    originals = [save(tmp_path / f"rank{rank}.json", kineto(rank, device=rank)) for rank in (0, 1)]
    assert cli("scrub", originals[1], "-o", tmp_path / "copy.json.gz").returncode == 0
    trace = read(tmp_path)
    assert ([rank.number for rank in trace.ranks], notices(trace)) == ([0, 1], [])
