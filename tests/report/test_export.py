import gzip
import json
from collections import Counter

import pytest

import nsyspipe
from tests.report.perfetto import trace_processor
from tests.samples import TRACES
from tests.trace.files import event, export, kineto, manifest, save

DENSE = TRACES / "servers/sglang_dense"
SECRET = "hunter2"


def exported(cli, tmp_path, *arguments, name="out.json"):
    done = cli("export", *arguments, "-o", tmp_path / name)
    assert done.returncode == 0, done.stderr
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name) as file:
        return [each for each in json.load(file)["traceEvents"] if each["ph"] == "X"]


def test_a_step_has_its_ledger_layers_operators_and_gaps(cli, tmp_path):
    slices = exported(cli, tmp_path, DENSE, "--steps", "7")
    (step,) = (each for each in slices if each["cat"] == "step")
    own = [each for each in slices if each["args"].get("step") == 7]
    lines = {name: ms for name, ms in step["args"].items() if name.endswith("_ms")}
    assert (step["name"], sum(lines.values())) == (
        "decode step 7",
        pytest.approx(step["dur"] / 1000, abs=1e-4),
    )
    assert [each["name"] for each in own if each["cat"] == "layer"] == [f"layer {n}" for n in range(28)]
    roles = Counter(each["name"] for each in own if each["cat"] == "role")
    assert [roles[role] for role in ("qkv_proj", "o_proj", "down_proj", "lm_head")] == [28, 28, 28, 1]
    for line in ("host_gap", "device_gap"):
        gaps_us = sum(each["dur"] for each in own if each["name"].startswith(line))
        assert gaps_us == pytest.approx(1000 * lines[f"{line}_ms"], abs=0.01)


def test_the_slowest_step_or_a_range_can_be_chosen(cli, tmp_path):
    def steps(*options):
        slices = exported(cli, tmp_path, TRACES / "graph_level.sqlite.xz", *options, name="out.json.gz")
        return {each["args"]["step"]: each["dur"] for each in slices if each["cat"] == "step"}

    every = steps()
    assert list(steps("--steps", "2-4")) == [2, 3, 4]
    assert list(steps("--steps", "slowest")) == [max(every, key=every.get)]
    assert (
        cli("export", TRACES / "graph_level.sqlite.xz", "--steps", "2-999", "-o", tmp_path / "x").returncode
        == 2
    )


def test_nothing_but_names_and_figures_is_written(cli, tmp_path):
    (capture := tmp_path / SECRET).mkdir()
    document = kineto(0, world=1, host_name=SECRET, traceName=SECRET)
    name = 'a "range",\n"b":null'
    document["traceEvents"] += [
        event("python_function", f"/home/{SECRET}/a.py(1): f", 1e9, 400),
        event("user_annotation", name, 1e9 + 90, 300, tid=f"{SECRET} 100", prompt=SECRET),
    ]
    save(capture / f"{SECRET}.json", document)
    manifest(capture, [f"{SECRET}.json"], model=f"/home/{SECRET}/model", flags={"api_key": SECRET})
    assert {name, "gemm", "cudaLaunchKernel"} <= {each["name"] for each in exported(cli, tmp_path, capture)}
    assert SECRET not in (tmp_path / "out.json").read_text()


def test_only_an_earlier_export_is_replaced(cli, tmp_path):
    trace = save(tmp_path / "trace.json", kineto(0, world=1))
    before = trace.read_bytes()
    assert exported(cli, tmp_path, trace) == exported(cli, tmp_path, trace)
    assert [cli("export", trace, "-o", path).returncode for path in (trace, tmp_path, tmp_path / "no/x")] == [
        2
    ] * 3
    assert trace.read_bytes() == before


def overlapping(folder):
    """Kernels of one stream that overlap in part and in whole, one of no length, and times before 0."""
    times = [(-50, 10), (5, 30), (7, 9), (20, 45), (45, 45), (45, 60)]
    return export(folder / "a.sqlite", [(start, end, f"k{end}", 1, 100, 0) for start, end in times])


@pytest.mark.slow
@pytest.mark.parametrize(
    "trace",
    [
        "servers/vllm_dense",
        "servers/sglang_eagle",
        "servers/sglang_tp2",
        "torch_graph.trace.json.gz",
        overlapping,
    ],
)
def test_perfetto_reads_every_slice_to_the_nanosecond(cli, browser, tmp_path, trace):
    trace = trace(tmp_path) if callable(trace) else TRACES / trace
    written = Counter()
    for each in exported(cli, tmp_path, trace, name="out.json.gz"):
        written.update({(each["cat"], "count"): 1, (each["cat"], "ns"): round(1000 * each["dur"])})
    result = nsyspipe.attribute(trace)
    with trace_processor(browser, tmp_path / "out.json.gz") as rows:
        assert rows("name, value", "from stats where severity != 'info' and value > 0") == []
        for category, count, ns in rows("category, count(*), sum(dur)", "from slice group by category"):
            assert (count, ns) == (written.pop((category, "count")), written.pop((category, "ns")))
        assert not written
        assert rows("max(depth)", "from slice where category != 'host'") == [(0,)]
        steps = rows(
            "p.name, t.name, s.name, round(s.dur / 1e6, 6)",
            "from slice s join thread_track k on k.id = s.track_id join thread t using (utid) "
            "join process p using (upid) where s.category = 'step' order by p.pid, s.ts",
        )
    gpus = {rank.rank: rank.gpu for rank in result.document.ranks}
    assert steps == [
        (f"Rank {rank}, {gpus[rank]}", "Steps", f"{kind} step {step}", pytest.approx(ms))
        for rank, kind, step, ms in result.window.steps.select("rank", "kind", "step", "ms").rows()
    ]
