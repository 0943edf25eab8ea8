"""The command and the public function, as their users meet them."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import polars as pl
import pytest

import nsyspipe
from nsyspipe.analysis.kernels.symbols import short_name
from tests.builder import MS, US, Model, Op, Server, step
from tests.samples import TRACES

GRAPH = TRACES / "graph.sqlite.xz"
HOSTILE = "\x1b[2J[bold]<script>alert(1)</script>|`*@team\nhttp://x"


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ([], "3.14 ms traced: 3.14 explained, 0.00 unexplained"),
        (["--step-ms", 95], "95.0 ms measured: 3.1 explained, 91.9 unexplained"),
        (["--step-ms", 1.79], "1.79 ms measured, 3.14 traced (1.35 is the profiler's): 0.00 unexplained"),
    ],
)
def test_the_verdict_sets_the_trace_against_the_measured_step(cli, flags, verdict):
    screen = cli("attribute", GRAPH, *flags).stdout
    assert f"\n{verdict}.\n" in screen
    assert ("Unexplained: 91.9 ms" in screen) == (95 in flags)


def test_json_keeps_its_contract(cli):
    run = cli("attribute", GRAPH, "--step-ms", 95, "--json")
    result = json.loads(run.stdout)
    assert (run.returncode, run.stderr, result["schema"]) == (0, "", 1)
    assert result["unexplained_ms"] == pytest.approx(95 - result["step_ms"])
    assert (result["measured_ms"], result["overhead_ms"], result["layers"]) == (95, 0, 8)
    assert {"decode", "prefill", "method"} <= set(result["steps"])
    assert {"rank", "pid", "step_ms", "ledger"} <= set(result["ranks"][0])
    assert {"name", "category", "calls", "ms"} <= set(result["kernels"][0])
    assert result["min_ms"] < result["p50_ms"] < result["p99_ms"] <= result["max_ms"]
    assert sum(kernel["calls"] for kernel in result["kernels"]) == pytest.approx(392)


def test_the_api_returns_frames():
    result = nsyspipe.attribute(str(TRACES / "tp2_straggler.sqlite.xz"))
    assert result.ledger["share"].sum() == pytest.approx(1)
    assert result.ranks["comm_wait"].arg_max() == 0
    assert result.steps.filter(kind="decode")["ms"].mean() == pytest.approx(result.step_ms)
    assert result.kernels["category"][0] == "comm"
    assert result.findings.select("id", "rank").row(0) == ("straggler", 1)
    assert result.warnings.schema == {"id": pl.String, "text": pl.String}
    assert result.timeline["end_ms"].max() == pytest.approx(result.step_ms, rel=0.02)
    assert nsyspipe.classify(["nvjet_tst_64x8", "mine"])["category"].to_list() == ["gemm", "unexplained"]


def test_operators_host_functions_and_groups_are_frames_even_when_empty():
    full = nsyspipe.attribute(TRACES / "servers" / "sglang_sampled_stall", by="batch")
    assert full.operators["ms"].sum() == pytest.approx(full.document.busy_ms)
    assert 0.1 < full.operators.filter(role="gate_up_proj")["efficiency"].item() < 1
    assert full.host_functions["ms"][0] == full.document.host_functions[0].ms
    assert full.groups["batch", "steps"].rows() == [(1, full.document.step_count)]
    empty = nsyspipe.attribute(GRAPH)
    for name in ("operators", "host_functions", "groups"):
        assert (getattr(empty, name).height, getattr(empty, name).schema) == (0, getattr(full, name).schema)


def test_floor_is_a_function_that_gives_the_commands_json(cli):
    model = TRACES / "models" / "glm-5-nvfp4"
    printed = cli("floor", model, "--gpu", "H200", "--tp", 8, "--batch", 4, "--json").stdout
    assert nsyspipe.floor(model, gpu="H200", tp=8, batch=4) == json.loads(printed)
    config = json.loads((model / "config.json").read_text())
    assert nsyspipe.floor(config, bandwidth=4800)["layers"] == 78
    for wrong in ({"batch": 0}, {"tp": "8"}, {"phase": "both"}, {"state_dtype": "x"}, {"bandwidth": -1}):
        with pytest.raises(nsyspipe.NsyspipeError):
            nsyspipe.floor(model, gpu="H200", **wrong)


@pytest.fixture
def hostile(tmp_path):
    server = Server()
    for _ in range(4):
        step(server, Model())
        server.launch([Op(HOSTILE, 500 * US)])
        with server.range(HOSTILE):
            server.host(3 * MS)
    return server.write(tmp_path / "t.sqlite")


def test_names_stay_text_in_a_terminal(cli, hostile):
    output = cli("attribute", hostile, "--layer", "--full").stdout
    assert "\x1b" not in output
    assert output.count(r"\x1b[2J[bold]<script>") >= 3


def test_names_stay_text_in_markdown(cli, hostile):
    output = cli("attribute", hostile, "--markdown").stdout
    assert r"\[bold\]\<script\>alert(1)\</script\>\|\`\*\@team" in output
    assert not re.search(r"(?<!\\)[<>\[`@]|\x1b|http://", output)
    assert re.search(r"^\| host_gap \| 2\.\d+ \|", output, re.MULTILINE)


def test_a_result_in_a_notebook_has_the_ledger_and_names_stay_text(hostile):
    result = nsyspipe.attribute(hostile)
    shown = ElementTree.fromstring(result._repr_html_())
    assert {element.tag for element in shown.iter()} <= {
        "div",
        "h4",
        "p",
        "b",
        "code",
        "table",
        "tr",
        "th",
        "td",
    }
    assert f"{result.document.ledger['host_gap']:.3f}" in [cell.text for cell in shown.iter("td")]
    assert "<script>" in "".join(shown.itertext())


def test_own_rules_explain_an_unknown_kernel(cli, hostile, tmp_path):
    (tmp_path / "rules.toml").write_text("[[rule]]\ncategory = 'quant'\nname = 'alert'\n")
    before = json.loads(cli("attribute", hostile, "--json").stdout)
    after = json.loads(cli("attribute", hostile, "--json", "--rules", tmp_path / "rules.toml").stdout)
    assert before["unexplained"]["unknown_kernels"] == pytest.approx(0.5, rel=0.05)
    assert after["ledger"]["quant"] == pytest.approx(before["unexplained_ms"])
    assert after["unexplained_ms"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--json", "--markdown"], "one of them"),
        (["--step-marker", "a", "--step-kernel", "b"], "one of them"),
        (["--model", "nowhere"], "nowhere"),
        (["--bench", "nowhere"], "nowhere"),
        (["--batch", "4"], "--model"),
    ],
)
def test_bad_flags_get_one_message(cli, flags, cause):
    run = cli("attribute", GRAPH, *flags)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert cause in run.stderr


def test_output_that_cannot_be_written_is_one_message():
    command = [sys.executable, "-m", "nsyspipe", "attribute", TRACES / "graph.sqlite.xz", "--json"]
    with Path("/dev/full").open("w") as full:
        ran = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ran.returncode, ran.stderr) == (2, "nsyspipe: [Errno 28] No space left on device\n")


def test_a_bandwidth_stands_in_for_an_unknown_gpu():
    options = {"model": TRACES / "models" / "glm-5-nvfp4", "gpu": "unheard of", "tp": 8}
    floor = nsyspipe.attribute(TRACES / "graph.sqlite.xz", bandwidth=1597, **options).to_dict()["floor"]
    assert floor["floor_ms"] == pytest.approx(3.45, abs=0.01)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("void a::(anonymous namespace)::own<b::c>(int)", "own"),
        (
            "void at::native::reduce_kernel<(int)5, ReduceOp<float, ArgMaxOps<float>>>(T3)",
            "reduce_kernel<ArgMaxOps>",
        ),
        ("_ZN4vllm3moe7moeTopKILi256ElEEvPKf", "moeTopK"),
        ("_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalIN4cute", "device_kernel<GemmUniversal>"),
        ("memcpy DtoH", "memcpy DtoH"),
        ("x" * 99, "x" * 57 + "..."),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short
