"""The recipes, run by the real `nsys recipe`."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import nsyspipe
from nsyspipe.trace.manifest import Manifest, write_manifest
from tests.samples import altered

GPU_REPORTS = (
    sorted(Path(os.environ["NSYSPIPE_GPU_REPORTS"]).glob("*.nsys-rep"))
    if "NSYSPIPE_GPU_REPORTS" in os.environ
    else []
)


@pytest.fixture
def run_nsys(nsys, cli, tmp_path):
    if missing := [name for name in ("numpy", "pandas", "psutil", "pyarrow") if not find_spec(name)]:
        pytest.skip(f"nsys_recipe needs {', '.join(missing)}: install nsyspipe[recipes]")
    environment = os.environ | {
        "NSYS_RECIPE_PATH": cli("recipes").stdout.strip(),
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    }
    environment.pop("NSYSPIPE_NSYS", None)  # a recipe must find the nsys that runs it

    def run(*arguments):
        # A file, because an agent that nsys leaves behind would hold a pipe open.
        with (tmp_path / "log").open("w+") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            status = subprocess.run([nsys, *map(str, arguments)], cwd=tmp_path, env=environment, **streams)
        return status.returncode, (tmp_path / "log").read_text()

    return run


def as_report(name, folder):
    """nsys checks a report's suffix and nsyspipe its content, so an export can stand in without a GPU."""
    return altered(name, folder).rename(folder / f"{name}.nsys-rep")


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def test_the_folder_holds_both_recipes(cli):
    folder = Path(cli("recipes").stdout.strip())
    assert sorted(path.parent.name for path in folder.glob("*/metadata.json")) == [
        "nsyspipe_attribute",
        "nsyspipe_diff",
    ]


def test_the_ledger(run_nsys, tmp_path):
    report = as_report("graph_kvcast", tmp_path)
    status, log = run_nsys(
        "recipe", "nsyspipe_attribute", "--input", report, "--step-ms", "4.83ms", "--output", "out"
    )
    assert status == 0, log
    expected = nsyspipe.attribute(report, step_ms=4.83).to_dict()
    assert expected["verdict"] in log
    assert result_in(tmp_path / "out")["ledger"] == pytest.approx(expected["ledger"])
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "result.json",
        "report.md",
        "report.html",
        "out.nsys-analysis",
    }


def test_a_capture_is_read_from_its_export(run_nsys, tmp_path):
    altered("graph", tmp_path)
    (tmp_path / "graph.nsys-rep").write_text("not read")
    write_manifest(tmp_path, Manifest(traces=["graph.sqlite"], measured_ms=1.79))
    status, log = run_nsys("recipe", "nsyspipe_attribute", "--input", tmp_path)
    assert status == 0, log
    assert result_in(tmp_path / "nsyspipe_attribute-1")["measured_ms"] == 1.79


def test_a_failed_gate_keeps_its_output(run_nsys, tmp_path):
    pair = [as_report(name, tmp_path) for name in ("graph_kvcast", "graph")]
    for order, expected in ((pair, 0), (pair[::-1], 1)):
        status, log = run_nsys(
            "recipe", "nsyspipe_diff", "--input", *order, "--fail-above", "5%", "--output", expected
        )
        assert status == expected, log
        assert "direct_copy_kernel_cuda" in result_in(tmp_path / str(expected))["verdict"]


def test_a_real_report_without_kernels_is_exported_and_refused(run_nsys, tmp_path):
    status, log = run_nsys(
        "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none", "-o", "cpu", shutil.which("true")
    )
    assert status == 0, log
    status, log = run_nsys("recipe", "nsyspipe_attribute", "--input", "cpu.nsys-rep", "--output", "out")
    assert status == 1
    assert "kernel" in log
    assert "Traceback" not in log
    assert not (tmp_path / "out").exists()


def test_bad_arguments_are_refused(run_nsys, tmp_path):
    report = as_report("graph", tmp_path)
    for arguments, message in (
        (["nsyspipe_diff"], "Give two"),
        (["nsyspipe_attribute", "--output", tmp_path, "--force-overwrite"], "would delete the inputs"),
    ):
        status, log = run_nsys("recipe", *arguments, "--input", report)
        assert status == 1
        assert message in log
        assert report.exists()


@pytest.mark.skipif(
    not GPU_REPORTS, reason="NSYSPIPE_GPU_REPORTS names no folder of reports recorded on a GPU"
)
def test_reports_from_a_gpu(run_nsys, tmp_path):
    for report in GPU_REPORTS:
        status, log = run_nsys("recipe", "nsyspipe_attribute", "--input", report, "--output", report.stem)
        if "an nsys at least as new" in log:
            pytest.skip(f"{report.name} was recorded by a newer nsys")
        assert status == 0, log
        assert result_in(tmp_path / report.stem)["busy_ms"] > 0
    status, log = run_nsys(
        "recipe", "nsyspipe_diff", "--input", GPU_REPORTS[0], GPU_REPORTS[-1], "--output", "diff"
    )
    assert status == 0, log
    assert result_in(tmp_path / "diff")["after"]["traces"] == [GPU_REPORTS[-1].name]
