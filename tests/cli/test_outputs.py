import os
import shutil
import subprocess
import sys

import pytest

from nsyspipe.cli.outputs import check_bench_output
from tests.samples import TRACES


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        ["attribute", "capture", "--rules", "rules.html"],
        ["diff", "capture", "capture", "--rules", "rules.html"],
    ],
)
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("capture/../rules.html", "also an input"),
        ("capture/graph.sqlite.xz", "not a page"),
        ("pipe.html", "not a page"),
        ("missing/page.html", "no folder"),
    ],
)
def test_a_page_replaces_only_a_page(command, target, message, cli, tmp_path):
    (tmp_path / "capture").mkdir()
    shutil.copy(TRACES / "graph.sqlite.xz", tmp_path / "capture")
    (tmp_path / "rules.html").write_text("# no rules")
    os.mkfifo(tmp_path / "pipe.html")
    before = files_in(tmp_path)
    refused = cli(*command, "--html", target, cwd=tmp_path)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert message in refused.stderr
    assert files_in(tmp_path) == before


@pytest.mark.slow
def test_an_old_page_is_replaced(cli, tmp_path):
    page = tmp_path / "report.html"
    page.write_text("old")
    assert cli("attribute", TRACES / "graph.sqlite.xz", "--html", page).returncode == 0
    assert "window.vegaEmbed=" in page.read_text(encoding="utf-8")


@pytest.mark.slow
def test_charts_are_loaded_only_for_a_page(cli_process):
    trace = TRACES / "graph_level.sqlite.xz"
    for command in (["attribute", trace], ["diff", trace, trace]):
        imports = cli_process(*command, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert "polars" in imports
        assert "altair" not in imports


@pytest.mark.parametrize("name", ["config.json", "trace.sqlite.xz", "baseline.json"])
def test_bench_replaces_only_a_benchmark_result(cli, tmp_path, name):
    shutil.copy(TRACES / "models" / "glm-5-nvfp4" / "config.json", tmp_path)
    shutil.copy(TRACES / "graph.sqlite.xz", tmp_path / "trace.sqlite.xz")
    (tmp_path / "baseline.json").write_text('{"schema": 1, "ledger": {}}')
    refused = cli("bench", ".", "-o", name, cwd=tmp_path)
    assert (refused.returncode, "would replace" in refused.stderr) == (2, True)
    (tmp_path / name).write_text('{"schema": 1, "kind": "bench"}')
    check_bench_output(tmp_path / name)


def test_scrub_replaces_a_file_only_with_force(cli, tmp_path):
    first, second = (shutil.copy(TRACES / "graph_level.sqlite.xz", tmp_path / name) for name in "ab")
    original = first.read_bytes()
    refused = cli("scrub", "-o", first, second)
    assert (refused.returncode, "--force" in refused.stderr, first.read_bytes()) == (2, True, original)
    assert cli("scrub", "-o", first, second, "--force").returncode == 0
    assert first.read_bytes().startswith(b"SQLite")


@pytest.mark.parametrize(
    ("trace", "output"),
    [
        ("capture/trace.sqlite.xz", "capture/../capture/trace.sqlite.xz"),
        ("capture/trace.sqlite.xz", "capture/manifest.json"),
        ("capture/trace.sqlite.xz", "real.sqlite.xz"),
        ("capture", "capture/trace.nsys-rep"),
        ("capture", "real.sqlite.xz"),
        ("capture", "capture"),
        ("capture", "pipe"),
    ],
)
def test_not_even_force_replaces_an_input_of_scrub(cli, tmp_path, trace, output):
    (capture := tmp_path / "capture").mkdir()
    real = shutil.copy(TRACES / "graph_level.sqlite.xz", tmp_path / "real.sqlite.xz")
    (capture / "trace.sqlite.xz").symlink_to(real)
    (capture / "trace.nsys-rep").write_text("the raw report")
    (capture / "manifest.json").write_text('{"schema": 1}')
    os.mkfifo(tmp_path / "pipe")
    before = files_in(tmp_path)
    refused = cli("scrub", trace, "-o", output, "--force", cwd=tmp_path)
    assert (refused.returncode, "another name" in refused.stderr) == (2, True)
    assert files_in(tmp_path) == before


@pytest.mark.slow
def test_make_baseline_replaces_only_a_saved_result(tmp_path):
    trace = shutil.copy(TRACES / "graph_level.sqlite.xz", tmp_path / "a trace.sqlite.xz")

    def baseline(kept, trace=trace):
        variables = ["ARGS=", f"NSYSPIPE={sys.executable} -m nsyspipe", f"TRACE={trace}", f"BASELINE={kept}"]
        return subprocess.run(["make", "-o", "setup", "baseline", *variables], cwd=TRACES.parent).returncode

    kept = tmp_path / "new folder" / "baseline.json"
    assert [baseline(kept), baseline(kept)] == [0, 0]
    before = files_in(tmp_path)
    assert [baseline(trace), baseline(kept, trace="missing")] == [2, 2]
    assert files_in(tmp_path) == before
    assert set(before) == {trace, kept}
