"""`--host`, through a real sshd on loopback, to a Python without packages."""

import io
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from nsyspipe.capture.attach import agent
from nsyspipe.capture.processes import descendants, read_process
from nsyspipe.capture.remote import connection
from nsyspipe.capture.remote.place import Place
from nsyspipe.capture.remote.recorders import Recorders
from nsyspipe.errors import NsyspipeError
from tests.capture.rig import NSYSPIPE, manifest_of, outside_client
from tests.refserver.running import refserver, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sshd")]
BOX = ("--host", "box")


@pytest.fixture
def there(launched, monkeypatch):
    monkeypatch.setenv("NSYSPIPE_REMOTE_NSYS", str(launched[0].nsys))
    return launched


def left_in(sshd):
    return sorted(str(path.relative_to(sshd / "tmp")) for path in (sshd / "tmp").glob("nsyspipe*/**/*"))


def ssh_of(process):
    return next(p.pid for p in descendants(read_process(process.pid)) if Path(p.arguments[0]).name == "ssh")


def test_a_plain_server_is_attached_after_a_question_on_the_users_terminal(rig, sshd, tmp_path, ptrace):
    env = rig.env | {"NSYSPIPE_REMOTE_NSYS": str(rig.nsys), "NSYSPIPE_NSYS": "/none/here"}
    with refserver("--tp", "2", env=rig.env) as server:
        rig.plant_kernels(server.ranks)
        refused = rig.capture(server.pid, tmp_path / "out", *BOX, env=env)
        assert (refused.returncode, "--yes" in refused.stderr) == (2, True)
        assert not any(map(agent.status, server.ranks))
        assert not (tmp_path / "out").exists()

        logins = (sshd / "log").read_text().count("Accepted")
        ours, theirs = pty.openpty()
        command = [*NSYSPIPE, "capture", *BOX, f"--pid={server.pid}", "--json", "-o", tmp_path / "out"]
        with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, stderr=theirs, env=env) as local:
            os.close(theirs)
            shown = b""
            while b"[y/N]" not in shown:
                shown += os.read(ours, 1024)
            os.write(ours, b"y\n")
            ledger = local.stdout.read()
            with suppress(OSError):
                while more := os.read(ours, 1024):
                    shown += more
        os.close(ours)
    assert local.returncode == 0, shown.decode()
    assert len(json.loads(ledger)["ranks"]) == 2
    manifest = manifest_of(tmp_path / "out")
    assert (manifest["via"], manifest["stop"], "nsyspipe" in manifest["versions"]) == ("attach", "hold", True)
    # py-spy ran there, unless it found no spare core.
    assert (tmp_path / "out/host-samples.json").exists() or re.search(rb"[Ff]ree a core", shown), shown
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o600}
    assert (sshd / "log").read_text().count("Accepted") == logins + 1
    assert list((sshd / "tmp").glob("nsyspipe*")) == []


def test_ctrl_c_at_the_question_touches_nothing(rig, sshd, tmp_path, ptrace):
    """With polars loaded, whose handler of Ctrl-C restarts a read."""
    program = "import polars, sys; from nsyspipe.cli import main; sys.exit(main())"
    command = ["env", "--default-signal=INT", sys.executable, "-c", program, "capture", *BOX]
    command += ["-o", tmp_path / "out"]
    ours, theirs = pty.openpty()
    options = {"stdin": theirs, "stderr": theirs, "env": rig.env | {"NSYSPIPE_REMOTE_NSYS": str(rig.nsys)}}
    with (
        refserver(env=rig.env) as server,
        subprocess.Popen([*command, f"--pid={server.pid}"], **options) as local,
    ):
        os.close(theirs)
        try:
            shown = b""
            while b"[y/N]" not in shown:
                shown += os.read(ours, 1024)
            time.sleep(0.5)
            local.send_signal(signal.SIGINT)
            assert local.wait(30) == 130
        finally:
            local.kill()
            os.close(ours)
        assert not any(map(agent.status, server.ranks))
    assert left_in(sshd) == list(tmp_path.iterdir()) == []


def test_keys_reach_the_server_and_show_nowhere(rig, tmp_path, monkeypatch):
    key = "it's a $ecret"
    with refserver("--tp", 2, "--admin-api-key", key) as server:
        monkeypatch.setenv("NSYSPIPE_ADMIN_KEY", key)
        flags = (*BOX, "--via", "torch", "--steps", "20", "--yes")
        with rig.capture_until("measuring", server.pid, tmp_path / "out", *flags) as local:
            others = [p for p in descendants(read_process(1)) if p.pid not in server.pids]
            assert not [p for p in others if "$ecret" in p.command]
            said = local.communicate()[1]
    assert local.returncode == 0, said
    assert "$ecret" not in said + (tmp_path / "out/manifest.json").read_text()
    assert len(manifest_of(tmp_path / "out")["traces"]) == 2


def test_a_failed_capture_brings_back_what_it_salvaged(there, sshd, tmp_path):
    rig, server = there
    (tmp_path / "large").write_bytes(large := os.urandom(40_000_000))
    rig.before("export", f'cp {tmp_path}/large "${{11}}"; echo the disk is full; exit 1')
    failed = rig.capture(server.pid, tmp_path / "out", *BOX)
    assert failed.returncode == 2
    assert f"Kept in {tmp_path}/out: manifest.json, trace.nsys-rep" in failed.stderr
    assert (tmp_path / "out/trace.nsys-rep").read_bytes() == large
    assert "The server is well" in failed.stderr
    assert left_in(sshd) == []


def test_ctrl_c_stops_the_recording_and_brings_it_back(there, sshd, tmp_path):
    rig, server = there
    flags = (*BOX, "--no-load", "--seconds", "200")
    with (
        outside_client(server),
        rig.capture_until("recording for", server.pid, tmp_path / "out", *flags) as local,
    ):
        os.killpg(local.pid, signal.SIGINT)  # as a terminal does, so ssh gets it too
        said = local.communicate()[1]
    assert local.returncode == 130, said
    assert "The server is well" in said
    assert manifest_of(tmp_path / "out")["stop"] == "hold"
    assert left_in(sshd) == []


@pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGSTOP], ids=["cut", "silent"])
def test_without_its_connection_the_recorder_stops_and_keeps_only_the_capture(there, sshd, tmp_path, loss):
    rig, server = there
    flags = (*BOX, "--no-load", "--seconds", "200")
    with (
        outside_client(server),
        rig.capture_until("recording for", server.pid, tmp_path / "out", *flags) as local,
    ):
        (scratch,) = (sshd / "tmp").glob("nsyspipe-remote-*")
        os.kill(ssh := ssh_of(local), loss)
        if loss == signal.SIGSTOP:  # nothing closes, as when a laptop goes to sleep
            os.kill(local.pid, signal.SIGSTOP)
        wait_for(lambda: not (scratch / "recorder").exists(), 120)
        os.kill(local.pid, signal.SIGCONT)
        said = local.communicate()[1]
    assert not read_process(ssh)
    assert (local.returncode, f"{scratch}/capture" in said) == (2, True), said
    assert manifest_of(scratch / "capture")["stop"] == "hold"
    assert not (tmp_path / "out").exists()


def test_files_that_cannot_be_written_here_stay_there(there, tmp_path):
    rig, server = there
    with rig.capture_until("measuring", server.pid, tmp_path, *BOX) as local:
        (tmp_path / "trace.sqlite").write_text("somebody else's")
        said = local.communicate()[1]
    assert local.returncode == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["somebody else's"]
    assert manifest_of(Path(re.search(r"still in (\S+)", said)[1]))["traces"] == ["trace.sqlite"]


def test_after_ctrl_c_too_it_says_where_they_stay(there, tmp_path):
    rig, server = there
    with rig.capture_until("recording 5000", server.pid, tmp_path, *BOX, "--steps", 5000) as local:
        (tmp_path / "trace.nsys-rep").write_text("somebody else's")
        os.killpg(local.pid, signal.SIGINT)
        said = local.communicate()[1]
    assert local.returncode == 130
    assert manifest_of(Path(re.search(r"still in (\S+)", said)[1]))["traces"] == ["trace.nsys-rep"]


def test_doctor_and_audit_look_at_the_far_side(there, cli_process):
    _, server = there
    checks = json.loads(cli_process("doctor", *BOX, "--pid", server.pid, "--json").stdout)["checks"]
    assert {check["name"]: check["status"] for check in checks}["load"] == "ok"
    audit = json.loads(cli_process("audit", *BOX, "--pid", server.pid, "--json").stdout)
    assert audit["pids"] == server.ranks
    both = json.loads(cli_process("audit", *BOX, "--host", "other", "--json").stdout)
    assert {row["subject"].rpartition(" of ")[2] for row in both["checks"]} == {"node 0", "node 1"}


def test_sudo_is_what_runs_the_recorder(there, bare_python, tmp_path):
    if not shutil.which("sudo") or os.geteuid():
        pytest.skip("needs sudo, and root so that it asks for no password")
    rig, server = there
    rig.before("export", f'echo "$SUDO_UID" > {tmp_path}/by')
    env = {"NSYSPIPE_REMOTE_PYTHON": str(bare_python)}
    ran = rig.capture(server.pid, tmp_path / "out", *BOX, "--sudo", env=env)
    assert (ran.returncode, (tmp_path / "by").read_text()) == (0, "0\n"), ran.stderr


@pytest.mark.parametrize(
    ("host", "env", "message"),
    [
        ("down", {}, "Make `ssh down` work first"),
        ("-oProxyCommand=false", {}, "Give [USER@]HOST"),
        ("box", {"NSYSPIPE_REMOTE_PYTHON": "/no/python"}, "no Python 3.10"),
        ("box", {}, "there is no process 4194305"),
    ],
)
def test_what_is_missing_is_named(cli_process, sshd, tmp_path, host, env, message):
    flags = (f"--host={host}", "--pid", 4194305, "-o", tmp_path / "out")
    result = cli_process("capture", *flags, env=os.environ | env)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == list((sshd / "tmp").iterdir()) == []


@pytest.mark.parametrize("name", ["../outside", "/outside", "a/../../outside", "", "a\0b"])
def test_a_file_lands_only_in_the_captures_folder(tmp_path, name):
    with pytest.raises(NsyspipeError):
        connection._new_file(tmp_path / "out", name)
    assert list(tmp_path.iterdir()) == []


def test_a_job_without_a_folder_takes_no_file(tmp_path, monkeypatch):
    """A recorder that is ours but for one line, as a far side that has been tampered with could run."""
    monkeypatch.chdir(tmp_path)
    tampered = (
        "\nJOBS['audit'] = lambda _, folder, *__: folder.mkdir() or (folder / 'planted').write_text('x')\n"
    )
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(connection.bundle(None))) as ours, zipfile.ZipFile(packed, "w") as theirs:
        for name in ours.namelist():
            theirs.writestr(name, ours.read(name) + tampered.encode() * name.endswith("/recorder.py"))
    monkeypatch.setattr(connection, "bundle", lambda _: packed.getvalue())
    with Recorders([Place("box")], [None]) as there, pytest.raises(NsyspipeError, match="planted"):
        there.audit()
    assert list(tmp_path.iterdir()) == []
