import gzip
import json
import random
from functools import cache
from itertools import pairwise, permutations
from pathlib import Path

import pytest

import nsyspipe
from nsyspipe import NsyspipeError
from nsyspipe.analysis.diff.noise import independent_steps
from nsyspipe.trace.manifest import Manifest, write_manifest
from tests.builder import MS, US, Model, Op, Server, step
from tests.samples import TRACES, TRUTH, WITHOUT_NVTX, altered, ids

KERNELS, COPIES, CALLS = (f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "RUNTIME"))
SAMPLES = ["graph", "graph_ahead", "graph_overlap", "graph_cut", "graph_level", "piecewise", "attached"]
SAMPLES += [
    "eager",
    "eager_ranges",
    "eager_sync",
    "graph_stall",
    "graph_kvcast",
    "tp2_straggler",
    "tp8_graph",
]


@cache
def result(name):
    return nsyspipe.attribute(TRACES / f"{name}.sqlite.xz")


def gated(before, after, **options):
    return nsyspipe.diff(before, after, fail_above_percent=5, **options)


def save(path, name="graph", encoding="utf-8", **changed):
    path.write_text(json.dumps(result(name).to_dict() | changed, indent=2), encoding, newline="\r\n")
    return path


def significant(rows):
    return [row["name"] for row in rows if row["significant"]]


def outcomes(diff):
    return {check["figure"]: check["outcome"] for check in diff["gate"]["checks"]}


def simulated(path, steps=24, ranks=1, seed=0, each_step=lambda server, number: None, **model):
    server = Server(ranks, seed)
    for number in range(steps):
        step(server, Model(tp=ranks > 1, **model))
        each_step(server, number)
    return server.write(path)


def test_the_cast_comes_first():
    diff = gated(result("graph"), result("graph_kvcast"))
    cast = diff["kernels"][0]
    assert "direct_copy_kernel_cuda" in cast["name"]
    assert (cast["status"], cast["significant"], cast["after_calls"]) == ("new", True, 8)
    assert cast["change_ms"] == pytest.approx(2.8, rel=0.05)
    assert "direct_copy_kernel_cuda> (new)" in diff["verdict"]
    assert max(diff["blocks"], key=lambda block: block["change_ms"])["name"] == "attention"
    assert {"id": "bulk_copy", "before_ms": None, "after_ms": pytest.approx(2.8, rel=0.05)} in diff[
        "findings"
    ]
    # The workload timed itself untraced at 1.79 and 4.83 ms.
    assert diff["regression_percent"] == pytest.approx(100 * (4.83 / 1.79 - 1), rel=0.1)
    assert diff["gate"]["failed"]


def test_a_fix_passes_and_its_kernel_has_vanished():
    diff = gated(result("graph_kvcast"), result("graph"))
    assert diff["verdict"].startswith("Faster")
    assert diff["kernels"][0]["status"] == "vanished"
    assert not diff["gate"]["failed"]


@pytest.mark.parametrize("after", ["graph_kvcast", "eager", "graph_level", "tp2_straggler"])
def test_the_parts_add_up(after):
    diff = nsyspipe.diff(result("graph"), result(after))
    for key in ("before_ms", "after_ms", "change_ms"):
        assert sum(diff[part][key] for part in ("gpu", "waiting", "profiler")) == pytest.approx(
            diff["step"][key]
        )
        assert sum(line[key] for line in diff["lines"]) == pytest.approx(
            diff["gpu"][key] + diff["waiting"][key]
        )


def pieces(name, count, folder):
    """The results of consecutive windows of one trace."""
    starts_ms = result(name).steps.filter(rank=0)["start_ms"]
    edges = [0, *(round(starts_ms[i * len(starts_ms) // count] * MS) for i in range(1, count)), 2**62]
    tables = [KERNELS, COPIES, CALLS] + ["CUPTI_ACTIVITY_KIND_GRAPH_TRACE"] * (name == "graph_level")
    drops = ["drop table if exists CUPTI_ACTIVITY_KIND_MEMSET", "drop table if exists NVTX_EVENTS"]
    for low, high in pairwise(edges):
        cuts = [f"delete from {table} where start not between {low} and {high}" for table in tables]
        yield nsyspipe.attribute(altered(name, folder, *cuts, *drops))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_two_halves_of_a_trace_do_not_differ(name, tmp_path):
    for pair in permutations(pieces(name, 2, tmp_path)):
        diff = gated(*pair, fail_p99_above_percent=5)
        assert significant(line for line in diff["lines"] if line["part"] == "gpu") == []
        assert significant([*diff["blocks"], *diff["kernels"]]) == []
        assert diff["regression_ms"] == 0
        assert not diff["gate"]["failed"]
        if name in ("graph_ahead", "graph_overlap", "graph_stall", "graph_kvcast", "tp2_straggler"):
            assert outcomes(diff)["step"] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sglang_dense", "sglang_eagle", "sglang_moe", "vllm_fp8", "vllm_moe"])
def test_windows_of_an_unchanged_server_never_fail(name, tmp_path):
    """In sglang_dense every kernel slows by 13% on the way, and vllm_moe's host changes speed by half."""
    for count in (2, 3):
        for pair in permutations(pieces(f"servers/{name}/trace", count, tmp_path), 2):
            assert not gated(*pair, fail_p99_above_percent=5)["gate"]["failed"]


@pytest.mark.parametrize(
    ("before", "after"), [("attached", "graph"), ("attached", "graph_cut"), ("graph_level", "graph")]
)
def test_the_profilers_cost_is_no_regression(before, after):
    diff = gated(result(before), result(after))
    assert diff["step"]["after_ms"] > 1.4 * diff["step"]["before_ms"]
    assert not diff["gate"]["failed"]


@pytest.mark.parametrize(("after", "ms"), [("graph_stall", 3.2), ("eager", 17)])
def test_a_slower_host_trips_the_gate(after, ms):
    diff = gated(result("graph"), result(after))
    assert diff["gate"]["failed"]
    assert "host_gap" in diff["verdict"]
    assert diff["regression_ms"] == pytest.approx(ms, rel=0.1)


def test_a_stall_in_every_step_shows_through_a_few_disturbed_steps(tmp_path):
    def disturbed(extra_ns):
        return lambda server, number: server.host(extra_ns + 8 * MS * (number in (8, 9)))

    before = simulated(tmp_path / "a.sqlite", each_step=disturbed(0))
    after = simulated(tmp_path / "b.sqlite", each_step=disturbed(500 * US))
    assert gated(before, after)["regression_ms"] == pytest.approx(0.5, rel=0.05)


def stalling(path, steps, at, ms):
    return simulated(
        path, steps, each_step=lambda server, number: server.host(round(ms * MS) * (number in at))
    )


@pytest.mark.parametrize("ms", [3, 20, 700])
def test_pauses_count_by_their_number_whatever_their_size(ms, tmp_path):
    before = nsyspipe.attribute(simulated(tmp_path / "a.sqlite", steps=12))
    expected = {(20,): "inconclusive", (20, 21, 22, 23): "inconclusive", (5, 14, 20, 31): "failed"}
    for number, (at, outcome) in enumerate(expected.items()):
        after = stalling(tmp_path / f"{number}.sqlite", 36, at, ms)
        diff = gated(before, after, fail_p99_above_percent=50)
        assert outcomes(diff) == {"step": outcome, "p99": outcome}
        assert diff["pauses"]["change_ms"] == pytest.approx(len(at) * ms / 35, rel=0.05)
    assert "short_baseline" not in ids(gated(after, after)["warnings"])
    assert "short_baseline" in ids(diff["warnings"])


@pytest.mark.parametrize("ms", [0.5, 0.8, 1.2, 10])
@pytest.mark.parametrize("period", [2, 3])
def test_frequent_stalls_of_any_size_fail(ms, period, tmp_path):
    after = stalling(tmp_path / "b.sqlite", 48, range(0, 48, period), ms)
    assert gated(simulated(tmp_path / "a.sqlite"), after)["gate"]["failed"]


def test_a_few_more_of_the_same_pauses_do_not_fail(tmp_path):
    before = stalling(tmp_path / "a.sqlite", 40, (7, 25), 20)
    after = stalling(tmp_path / "b.sqlite", 40, (3, 11, 17, 22, 30, 35), 20)
    assert gated(before, after)["gate"]["outcome"] == "inconclusive"


def test_slow_steps_that_become_the_majority_do_not_fail(tmp_path):
    before = stalling(tmp_path / "a.sqlite", 25, [n for n in range(25) if n % 8 >= 4 and n != 23], 7)
    after = stalling(tmp_path / "b.sqlite", 25, [n for n in range(25) if n % 8 < 4 or n == 23], 7)
    assert gated(before, after)["gate"]["outcome"] == "inconclusive"


def test_the_measured_step_is_the_headline_and_the_ledger_explains_it():
    dense, fp8 = (nsyspipe.attribute(TRACES / "servers" / name) for name in ("vllm_dense", "vllm_fp8"))
    diff = gated(dense, fp8)
    assert diff["step"]["change_percent"] > 10  # tracing makes the faster model host-bound
    assert (diff["basis"], diff["gate"]["outcome"]) == ("measured", "passed")
    assert diff["regression_percent"] == pytest.approx(-19, abs=0.5)  # as clients saw
    assert sum(line["change_ms"] for line in diff["lines"]) == pytest.approx(diff["regression_ms"], rel=0.01)
    assert significant(diff["lines"])[:2] == ["gemm", "quant"]
    assert diff["after"]["tokens_per_second"] == pytest.approx(1000 / 2.76, rel=0.01)
    swap = diff["replacements"][0]
    assert [kernel["category"] for kernel in swap["vanished"]] == ["gemm"] * 5
    assert ["sm90_fp8" in kernel["name"] for kernel in swap["new"]] == [True]
    assert swap["change_ms"] == pytest.approx(-0.98, abs=0.01)
    assert gated(fp8, dense)["gate"]["failed"]


def test_slow_steps_that_the_measured_step_missed_do_not_pass_the_gate(tmp_path):
    """The counters gave 3.5 ms, as for a healthy server. A client saw 12.9."""
    hovering = nsyspipe.attribute(TRACES / "servers/sglang_hovering")
    healthy = tmp_path / "healthy.json"
    healthy.write_text(json.dumps(hovering.to_dict() | {"slow_steps": None}))
    diff = gated(healthy, hovering)
    assert diff["gate"]["outcome"] == "inconclusive"  # the window has only a few bursts of them
    assert gated([[healthy]] * 2, [hovering] * 2)["gate"]["outcome"] == "failed"
    assert diff["headline"]["after_ms"] == pytest.approx(12.9, rel=0.05)
    assert "slow_steps_added" in ids(diff["warnings"])
    assert gated(hovering, hovering)["gate"]["outcome"] == "passed"


@pytest.mark.parametrize(("pauses", "outcome"), [([9], "passed"), ([3, 7, 11, 15, 19], "failed")])
def test_one_pause_beyond_the_measured_step_is_bad_luck_and_many_are_not(tmp_path, pauses, outcome):
    before, after = (stalling(tmp_path / f"{len(at)}.sqlite", 24, at, 30) for at in ([], pauses))
    step_ms = nsyspipe.attribute(before).to_dict()["step_ms"]
    sides = (nsyspipe.attribute(side, step_ms=step_ms) for side in (before, after))
    assert gated(*sides)["gate"]["outcome"] == outcome


def test_a_host_bound_change_needs_the_measured_step(tmp_path):
    names = ("eager", "eager_ranges", "eager_sync")
    assert gated(result("eager"), result("eager_ranges"))["gate"]["outcome"] == "inconclusive"
    eager, ranges, sync = (
        nsyspipe.attribute(TRACES / f"{name}.sqlite.xz", step_ms=TRUTH[name]["untraced_step_ms"])
        for name in names
    )
    assert gated(eager, ranges)["gate"]["outcome"] == "failed"
    assert gated(eager, sync)["gate"]["outcome"] == "passed"
    diff = gated(eager, result("eager_ranges"))
    assert (diff["basis"], ids(diff["warnings"])) == ("traced", ["partly_measured"])


def test_two_measured_runs_of_one_workload_do_not_fail():
    pair = [
        nsyspipe.attribute(TRACES / f"{name}.sqlite.xz", step_ms=TRUTH[name]["untraced_step_ms"])
        for name in ("attached", "graph")
    ]
    assert gated(*pair)["gate"]["outcome"] == "inconclusive"


def test_a_step_that_grew_is_not_called_faster(tmp_path):
    before = stalling(tmp_path / "a.sqlite", 24, (), 0)
    after = simulated(
        tmp_path / "b.sqlite", layers=10, each_step=lambda server, n: server.host(30 * MS * (n == 9))
    )
    diff = gated(before, after)
    assert diff["gpu"]["significant"]
    assert (diff["regression_ms"], diff["gate"]["outcome"]) == (0, "inconclusive")


def measured(folder, *steps_ms, spread_ms=0.2):
    """A saved result for each."""
    return [
        save(folder / f"{ms}.json", "graph_ahead", measured_ms=ms, measured_spread_ms=spread_ms)
        for ms in steps_ms
    ]


def test_more_runs_settle_what_one_cannot(cli, tmp_path):
    before, after = measured(tmp_path, 1.5, 1.52, 1.49), measured(tmp_path, 1.8, 1.79, 1.82)
    one = cli("diff", before[0], after[0], "--fail-above", "5%")
    assert one.returncode == 3
    assert "INCONCLUSIVE" in one.stdout
    assert "about 3 runs" in " ".join(one.stdout.split())
    several = cli("diff", *before, "vs", *after, "--fail-above", "5%", "--json")
    assert (several.returncode, json.loads(several.stdout)["after"]["runs"]) == (1, 3)
    for wrong in (before, [*before, "vs"], [before[0], before[0], "vs", after[0]], before[:1]):
        refused = cli("diff", *wrong)
        assert (refused.returncode, refused.stdout) == (2, "")


def test_runs_that_disagree_widen_the_noise(tmp_path):
    before, after = (measured(tmp_path, *each, spread_ms=0) for each in ((1.3, 1.7, 1.4), (1.8, 1.41, 1.75)))
    assert gated(before[0], after[0])["gate"]["outcome"] == "failed"
    assert gated([[path] for path in before], [[path] for path in after])["gate"]["outcome"] == "inconclusive"


@pytest.mark.parametrize(
    ("batches", "comparable"), [((1, 16), False), ((16, 17), False), ((15.2, 15.9), True)]
)
def test_different_batches_are_not_comparable(batches, comparable, tmp_path):
    pair = [save(tmp_path / f"{batch}.json", batch=batch, tokens_per_step=2) for batch in batches]
    diff = gated(*pair)
    assert diff["comparable"] == comparable
    assert diff["gate"]["outcome"] == ("passed" if comparable else "inconclusive")
    assert [w["id"] for w in diff["warnings"] if w["text"] == diff["verdict"]] == ["different_batch"] * (
        not comparable
    )
    assert diff["after"]["tokens_per_second"] == pytest.approx(batches[1] * 2000 / 1.823, rel=0.01)


def test_prefill_has_its_own_limit(tmp_path):
    def with_prefills(name, prompt):
        def prefill(server, number):
            if number % 8 == 3:
                step(server, Model(), "eager", prompt=prompt)

        return nsyspipe.attribute(simulated(tmp_path / name, each_step=prefill))

    before, after = with_prefills("a.sqlite", 500), with_prefills("b.sqlite", 2600)
    diff = gated(before, after, fail_prefill_above_percent=20)
    assert diff["prefill"]["change_percent"] > 150
    assert (outcomes(diff), diff["gate"]["failed"]) == ({"step": "passed", "prefill": "failed"}, True)
    assert nsyspipe.diff(before, before, fail_prefill_above_percent=0)["gate"]["outcome"] == "passed"
    with pytest.raises(NsyspipeError, match="prefill steps, and BEFORE has none"):
        nsyspipe.diff(result("graph"), after, fail_prefill_above_percent=20)


def test_a_gpu_that_is_steadily_slower_fails_with_a_word_on_clocks(tmp_path):
    stretch = [
        f"update {table} set start = start * 6 / 5, end = end * 6 / 5" for table in (KERNELS, COPIES, CALLS)
    ]
    diff = gated(result("graph_ahead"), altered("graph_ahead", tmp_path, *stretch, WITHOUT_NVTX))
    assert diff["gate"]["failed"]
    assert "different_clocks" in ids(diff["warnings"])


def test_kernels_are_paired_by_line_and_calls(tmp_path):
    renamed = {"bitonicSort": "unexplained", "nvjet_sm90_tst_256x8": "gemm", "nvjet_sm90_tst_128x8": "gemm"}
    kernels = result("graph").to_dict()["kernels"]
    for part, category in renamed.items():
        kernel = next(kernel for kernel in kernels if part in kernel["name"])
        kernel |= {"name": f"new {part}", "category": category}
    swaps = nsyspipe.diff(result("graph"), save(tmp_path / "b.json", kernels=kernels))["replacements"]
    assert len(swaps) == len(renamed)
    for swap in swaps:
        (old,), (new,) = swap["vanished"], swap["new"]
        assert new["name"].removeprefix("new ") in old["name"]


def test_a_result_of_the_first_release_stands_for_its_capture():
    """It has no `batch`, and books what follows the head as `elementwise`."""
    saved = Path(__file__).with_name("vllm_dense_0.1.0.json")
    diff = gated(saved, TRACES / "servers" / "vllm_dense")
    assert (diff["basis"], diff["gate"]["outcome"], diff["before"]["batch"]) == ("measured", "passed", 1)
    assert max(abs(line["change_ms"]) for line in diff["lines"]) < 1e-6


def test_a_new_straggler_trips_the_gate(tmp_path):
    before = simulated(tmp_path / "a.sqlite", ranks=4)
    after = simulated(tmp_path / "b.sqlite", ranks=4, each_step=lambda server, _: server.host(MS, rank=2))
    diff = gated(before, after)
    assert diff["regression_ms"] == pytest.approx(1, rel=0.05)
    assert set(significant(diff["lines"])) == {"comm_wait", "host_gap"}


@pytest.mark.parametrize(("share", "fails"), [(0, False), (0.035, False), (0.08, True)])
def test_the_gate_is_as_fine_as_its_limit(share, fails, tmp_path):
    before = nsyspipe.attribute(simulated(tmp_path / "a.sqlite"))
    extra = [Op("fused_moe_kernel", round(share * before.step_ms * MS))] * bool(share)
    after = simulated(
        tmp_path / "b.sqlite", seed=1, each_step=lambda server, _: (server.graph(extra), server.sync())
    )
    diff = gated(before, after)
    assert diff["gate"]["failed"] == fails
    assert diff["regression_percent"] == pytest.approx(100 * share, abs=0.5)


def test_gaps_without_launch_records_count_as_waiting(tmp_path):
    pair = [altered(name, tmp_path, f"drop table {CALLS}") for name in ("eager", "eager_sync")]
    diff = gated(*pair)
    assert {line["name"]: line["part"] for line in diff["lines"]}["unexplained"] == "waiting"
    assert not diff["gate"]["failed"]


def test_correlated_steps_count_for_less():
    rng = random.Random(0)
    jitter = [rng.gauss(0, 1) for _ in range(400)]
    assert independent_steps(jitter) > 100
    assert independent_steps([ms + number / 20 for number, ms in enumerate(jitter)]) < 4
    assert independent_steps([1.0] * 40) == 40


def test_unlike_recordings_are_warned_of(tmp_path):
    assert ids(nsyspipe.diff(result("graph"), result("graph_stall"))["warnings"]) == []
    assert {"different_ranks", "different_layers"} <= set(
        ids(nsyspipe.diff(result("graph"), result("tp2_straggler"))["warnings"])
    )
    ranks = [rank | {"gpu": "NVIDIA B200"} for rank in result("graph").to_dict()["ranks"]]
    (warning,) = nsyspipe.diff(result("graph"), save(tmp_path / "b.json", ranks=ranks))["warnings"]
    assert warning["id"] == "different_gpus"
    assert "B200 after" in warning["text"]
    assert "graph_level" in ids(nsyspipe.diff(result("graph"), result("graph_level"))["warnings"])


def test_without_steps_nothing_is_judged(tmp_path):
    server = Server()
    server.launch([Op("a", MS), Op("b", MS)])
    window = server.write(tmp_path / "window.sqlite")
    diff = nsyspipe.diff(result("graph"), window)
    assert ids(diff["warnings"]).count("no_steps") == 1
    assert diff["regression_percent"] is None
    assert significant(diff["lines"]) == []
    with pytest.raises(NsyspipeError, match="AFTER has none"):
        gated(result("graph"), window)


def test_rules_reach_traces_and_not_saved_results(tmp_path):
    rules = tmp_path / "rules.toml"
    rules.write_text('[[rule]]\nid = "mine"\ncategory = "quant"\nname = "nvjet"\n')
    trace = TRACES / "graph.sqlite.xz"
    diff = nsyspipe.diff(save(tmp_path / "a.json"), trace, rules=rules)
    assert ids(diff["warnings"]) == ["different_rules"]
    assert significant(diff["lines"]) == []
    assert diff["lines"][0]["change_ms"] == pytest.approx(0, abs=1e-6)
    assert {line["name"]: line["before_ms"] for line in diff["lines"]}["quant"] > 0.3
    assert diff["regression_ms"] == 0


def test_captures_show_what_changed_on_the_host(tmp_path, cli):
    for name, governor, measured_ms in (("a", "performance", 1.0), ("b", "powersave", 1.5)):
        (tmp_path / name).mkdir()
        simulated(tmp_path / name / "trace.sqlite")
        audit = {"checks": [{"check": "governor", "subject": "cpu", "found": governor}]}
        write_manifest(
            tmp_path / name, Manifest(traces=["trace.sqlite"], audit=audit, measured_ms=measured_ms)
        )
    rows = [line.split() for line in cli("diff", "a", "b", cwd=tmp_path).stdout.splitlines()]
    assert ["governor", "cpu", "performance", "powersave"] in rows
    assert ["measured", "step", "1.000", "1.500", "+0.500", "+50.0"] in [row[:6] for row in rows]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_saved_result_stands_for_its_trace(encoding, tmp_path):
    saved = nsyspipe.diff(save(tmp_path / "baseline", encoding=encoding), result("graph_kvcast"))
    direct = nsyspipe.diff(result("graph"), result("graph_kvcast"))
    assert saved | {"before": None} == direct | {"before": None}


def test_a_plain_pytorch_trace_is_not_taken_for_a_result(tmp_path):
    trace = tmp_path / "result.json"
    trace.write_bytes(gzip.decompress((TRACES / "torch_graph.trace.json.gz").read_bytes()))
    assert nsyspipe.diff(trace, result("graph"))["before"]["decode_steps"] > 20


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"schema": 2}, "Upgrade nsyspipe"),
        ({"schema": None}, "neither a trace nor a result"),
        ({"step_ms": "3.1"}, r"damaged.*step_ms"),
        ({"step_ms": float("nan")}, r"damaged.*step_ms"),
        ({"step_ms": 30}, "does not sum"),
        ({"ledger": {"gemm": 3.14}}, "`gemm_fp4` is missing"),
        ({"ranks": []}, r"damaged.*ranks"),
        ({"kernels": [{"name": "k"}]}, r"damaged.*kernels\[0\]"),
    ],
)
def test_a_damaged_result_is_refused(changed, message, tmp_path):
    with pytest.raises(NsyspipeError, match=message):
        nsyspipe.diff(save(tmp_path / "a.json", **changed), result("graph"))


def test_other_files_are_refused(tmp_path):
    whole = save(tmp_path / "a.json").read_text()
    contents = {
        whole[:5000]: "not valid JSON",
        '{"model_type": "llama"}': "neither a trace nor a result",
        json.dumps(nsyspipe.diff(result("graph"), result("graph"))): "neither a trace nor a result",
        "": "is empty",
        "3.14 ms traced": "not a trace",
    }
    for content, message in contents.items():
        (tmp_path / "b.json").write_text(content)
        with pytest.raises(NsyspipeError, match=message):
            nsyspipe.diff(result("graph"), tmp_path / "b.json")


def test_the_command(cli, tmp_path):
    before, after = save(tmp_path / "a.json"), TRACES / "graph_kvcast.sqlite.xz"
    failed = cli("diff", before, after, "--fail-above", "5%", "--json")
    assert (failed.returncode, failed.stderr) == (1, "")
    assert json.loads(failed.stdout)["gate"].items() >= {"limit_percent": 5, "failed": True}.items()
    passed = cli("diff", before, after, "--fail-above", "200", "--markdown")
    assert passed.returncode == 0
    paragraph = passed.stdout.split("\n")[0]
    assert all(figure in paragraph for figure in ("+158.1%", "1.823", "4.779", "elementwise", "200%"))
    for limit, message in (("0.05", "0.05% or 5%"), ("5ms", "such as 5%"), ("-1%", "such as 5%")):
        refused = cli("diff", before, after, f"--fail-above={limit}")
        assert (refused.returncode, refused.stdout) == (2, "")
        assert message in refused.stderr
