"""`capture` and `doctor` on a server under `nsyspipe launch`, with the real nsys."""

import json
import sqlite3
import stat
import subprocess
from contextlib import closing
from itertools import pairwise

import pytest

from nsyspipe.capture.folders import only_capture_into
from nsyspipe.capture.preflight import checks
from nsyspipe.capture.preflight.doctor import check_machine
from nsyspipe.errors import NsyspipeError
from tests.capture.rig import STEP_NS, manifest_of, outside_client
from tests.refserver.running import refserver

pytestmark = pytest.mark.slow


def test_a_busy_server_is_captured_and_loses_no_request(launched, tmp_path):
    rig, server = launched
    folder = tmp_path / "new" / "100%p sure"
    with outside_client(server) as arrivals:
        ran = rig.capture(server.ranks[1], folder, "--steps", "60", "--batch", "2", "--json")
    assert ran.returncode == 0, ran.stderr
    result, manifest = json.loads(ran.stdout), manifest_of(folder)
    assert [rank["pid"] for rank in result["ranks"]] == server.ranks
    assert result["step_ms"] == pytest.approx(STEP_NS / 1e6)
    assert result["measured_ms"] == manifest["measured_ms"] >= 5
    assert "lost_kernels" not in [warning["id"] for warning in result["warnings"]]
    assert {
        "traces": ["trace.sqlite"],
        "via": "launch",
        "stop": "hold",
        "server": "sglang",
    }.items() <= manifest.items()
    assert (manifest["tp"], manifest["batch"], manifest["model_config"]["model_type"]) == (2, 2, "qwen2_moe")
    assert (manifest["running_requests"], manifest["own_load"], manifest["other_gpu_users"]) == (3, True, [])
    assert manifest["measured_spread_ms"] > 0
    assert manifest["audit"]["checks"]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert modes == dict.fromkeys(("manifest.json", "trace.nsys-rep", "trace.sqlite"), 0o600)
    assert not {"shutdown", "cancel"} & set(rig.calls)
    assert not list((rig.folder / "tmp").glob("nsyspipe-window-*"))
    longest_wait = max(after - before for before, after in pairwise(arrivals))
    assert longest_wait > 0.1, "the server was never held"
    with closing(sqlite3.connect(folder / "trace.sqlite")) as export:
        (recorded_ns,) = export.execute("select duration from ANALYSIS_DETAILS").fetchone()
    assert 30 <= result["steps"]["decode"] < (recorded_ns - 0.3e9) / STEP_NS, "the edges were not cut off"


def test_a_load_command_drives_the_window(launched, tmp_path):
    rig, server = launched
    script = tmp_path / "load.py"
    script.write_text(
        "import os, urllib.request\n"
        """body = b'{"model": "m", "prompt": "a", "max_tokens": 90000, "stream": true}'\n"""
        "urllib.request.urlopen(os.environ['NSYSPIPE_URL'] + '/v1/completions', body).read()\n"
    )
    ran = rig.capture(server.pid, tmp_path / "out", "--load-command", f"python3 {script}", "--seconds", "0.3")
    assert ran.returncode == 0, ran.stderr
    manifest = manifest_of(tmp_path / "out")
    assert (manifest["batch"], manifest["running_requests"], manifest["own_load"]) == (1, 1, False)
    assert manifest["measured_ms"] >= 5


def test_a_load_command_that_ends_before_the_window_starts_no_recording(launched, tmp_path):
    rig, server = launched
    script = tmp_path / "load.py"
    script.write_text(
        "import os, urllib.request\n"
        """body = b'{"model": "m", "prompt": "a", "max_tokens": 40, "stream": true}'\n"""
        "urllib.request.urlopen(os.environ['NSYSPIPE_URL'] + '/v1/completions', body).read()\n"
    )
    ran = rig.capture(server.pid, tmp_path / "out", "--load-command", f"python3 {script}")
    assert (ran.returncode, "start" in rig.calls) == (2, False)
    assert "kept no request running" in ran.stderr


def test_a_load_command_that_fails_starts_no_recording(launched, tmp_path):
    rig, server = launched
    ran = rig.capture(server.pid, tmp_path, "--load-command", "echo no such benchmark; exit 3")
    assert ran.returncode == 2
    assert "status 3" in ran.stderr
    assert (tmp_path / "load.log").read_text() == "no such benchmark\n"
    assert "start" not in rig.calls


@pytest.mark.parametrize("recorded_ranks", [0, 1])
def test_a_rank_without_kernels_is_no_success(launched, tmp_path, recorded_ranks):
    rig, server = launched
    rig.plant_kernels(server.ranks[:recorded_ranks])
    ran = rig.capture(server.pid, tmp_path, "--steps", "40")
    assert ran.returncode == 2
    cause = f"rank 1 (pid {server.ranks[1]}) has no kernels" if recorded_ranks else "no rank's kernels"
    for part in ("failed while analysing", cause, "trace.nsys-rep", "The server is well"):
        assert part in ran.stderr
    assert bool(ran.stdout) == bool(recorded_ranks)


def test_a_failed_export_keeps_the_report_and_no_half_database(launched, tmp_path):
    rig, server = launched
    rig.before("export", 'echo junk > "$9"; echo Exportation error: protobuf; exit 1')
    ran = rig.capture(server.pid, tmp_path, "--steps", "1")
    assert ran.returncode == 2
    assert "failed while exporting" in ran.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["manifest.json", "trace.nsys-rep"]
    assert manifest_of(tmp_path)["traces"] == ["trace.nsys-rep"]


def test_a_start_that_says_yes_and_does_nothing_leaves_no_folder(launched, tmp_path):
    rig, server = launched
    rig.before("start", "exit 0")
    ran = rig.capture(server.pid, tmp_path / "out")
    assert ran.returncode == 2
    assert "failed while starting the recording: `nsys start` did not begin" in ran.stderr
    assert "Nothing was saved" in ran.stderr
    assert not (tmp_path / "out").exists()


def test_somebody_elses_recording_is_left_alone(launched, tmp_path):
    rig, server = launched
    session = f"--session=nsyspipe-{server.process.pid}"
    quiet = {"env": rig.env, "stdout": subprocess.DEVNULL, "check": True}
    subprocess.run([rig.real_nsys, "start", session, "-s", "none", "-o", tmp_path / "theirs"], **quiet)
    ran = rig.capture(server.pid, tmp_path / "out")
    subprocess.run([rig.real_nsys, "stop", session], **quiet)
    assert ran.returncode == 2
    assert "somebody else is using nsys session" in ran.stderr
    assert (tmp_path / "theirs.nsys-rep").exists()


def test_doctor_finds_the_session_from_another_tmpdir_and_records_nothing(launched, tmp_path):
    rig, server = launched
    ran = rig.run(
        "doctor", "--pid", server.process.pid, "--json", env={"TMPDIR": str(tmp_path), "NSYSPIPE_NSYS": ""}
    )
    assert ran.returncode == 0, ran.stdout
    found = {check["name"]: check for check in json.loads(ran.stdout)["checks"]}
    assert found["session"]["text"].startswith("launched under nsys")
    assert found["load"]["text"].endswith(server.url)
    assert "ptrace" not in found, "the agent is preloaded"


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        (["launch", "-t", "cuda,nvtx"], "warning", "without --cuda-graph-trace=node"),
        (["launch", "--trace=nvtx"], "failed", "without `-t cuda`"),
        (["profile", "-s", "none", "--delay", "900", "-d", "5", "-t", "cuda,nvtx"], "failed", "--duration"),
    ],
)
def test_doctor_reads_the_flags_that_nsys_was_given(rig, flags, status, text):
    with refserver(prefix=[rig.real_nsys, *flags], env=rig.env) as server:
        ran = rig.run("doctor", "--pid", server.pid, "--json")
    session = next(check for check in json.loads(ran.stdout)["checks"] if check["name"] == "session")
    assert (session["status"], ran.returncode) == (status, 2 if status == "failed" else 0)
    assert text in session["text"]


def test_under_nsys_profile_the_report_is_taken_from_where_it_lands(rig, tmp_path):
    profile = ["profile", "-s", "none", "--delay", "900", "-t", "cuda,nvtx", "-o", tmp_path / "theirs"]
    (tmp_path / "theirs.nsys-rep").write_text("an earlier report")
    with refserver(prefix=[rig.real_nsys, *profile], env=rig.env) as server:
        rig.plant_kernels(server.ranks)
        ran = rig.capture(server.pid, tmp_path / "out", "--steps", "40")
    assert ran.returncode == 0, ran.stderr
    assert (tmp_path / "out/trace.nsys-rep").exists()
    assert (tmp_path / "theirs.nsys-rep").read_text() == "an earlier report"


def test_via_torch_needs_no_nsys_and_stores_no_key(cli_process, tmp_path, monkeypatch):
    monkeypatch.setenv("NSYSPIPE_NSYS", "/nowhere")
    monkeypatch.setenv("NSYSPIPE_API_KEY", "secret-1")
    monkeypatch.setenv("NSYSPIPE_ADMIN_KEY", "secret-2")
    with refserver("--tp", "2", "--api-key", "secret-1", "--admin-api-key", "secret-2") as server:
        ran = cli_process(
            "capture", "--pid", server.pid, "--via", "torch", "--steps", "12", "--json", cwd=tmp_path
        )
    assert ran.returncode == 0, ran.stderr
    (folder,) = tmp_path.glob("capture-*")
    assert len(json.loads(ran.stdout)["ranks"]) == len(manifest_of(folder)["traces"]) == 2
    assert "secret" not in (folder / "manifest.json").read_text() + ran.stdout + ran.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--no-load", "--load-command", "true"], "Give one of them"),
        (["--no-load", "--batch", "2"], "it is to send none"),
        (["--no-load", "--steps", "5"], "Give --seconds"),
        (["--no-load", "--seconds", "301"], "--seconds, up to"),
        (["--seconds", "2"], "Otherwise give --steps"),
        (["-o", "."], "is not empty"),
        (["-o", "file/below"], "cannot write to"),
        ([], "there is no process 4194999"),
    ],
)
def test_bad_arguments_get_one_message(cli_process, tmp_path, flags, message):
    (tmp_path / "file").touch()
    ran = cli_process("capture", "--pid", 4194999, *flags, cwd=tmp_path)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert message in ran.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_folder_takes_one_capture_at_a_time(cli, tmp_path):
    with only_capture_into(tmp_path / "out"):
        ran = cli("capture", "--pid", 4194999, "-o", "./out/", cwd=tmp_path)
    assert (ran.returncode, "another capture is writing" in ran.stderr) == (2, True)


def test_a_full_disk_is_named(tmp_path):
    with pytest.raises(NsyspipeError, match=f"free in {tmp_path}, and the capture may need"):
        checks.disk_space([tmp_path / "not" / "yet"], 10**18)


def test_launch_and_doctor_say_what_is_missing(cli_process, monkeypatch):
    assert "no-such-server is not a program" in cli_process("launch", "--", "no-such-server", "--help").stderr
    monkeypatch.setenv("NSYSPIPE_NSYS", "/bin/true")
    ran = cli_process("launch", "--", "true")
    assert (ran.returncode, "is not a working nsys" in ran.stderr) == (2, True)
    nsys = check_machine()[0]
    assert (nsys.name, nsys.status) == ("nsys", "failed")
