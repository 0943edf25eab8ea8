"""Capturing a server that was started plainly, with the real nsys and real ptrace."""

import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from nsyspipe.capture import cupti
from nsyspipe.capture.attach import agent, join
from nsyspipe.capture.gpus import Gpus
from nsyspipe.capture.preflight import trial
from nsyspipe.capture.processes import descendants, read_process
from nsyspipe.errors import NsyspipeError
from tests.capture.rig import NSYSPIPE, manifest_of, outside_client
from tests.refserver.running import refserver, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ptrace")]
PTRACE_SEIZE = 0x4206


def sessions(rig):
    return list((rig.folder / "tmp").glob("nsyspipe-*/nvidia"))


def test_attaching_asks_first_lasts_and_ends_with_the_server(rig, tmp_path):
    with refserver("--tp", "2", env=rig.env) as server:
        rig.plant_kernels(server.ranks)
        refused = rig.capture(server.pid, tmp_path / "refused")
        assert refused.returncode == 2
        assert "NVIDIA does not document" in refused.stderr
        assert "--yes" in refused.stderr
        assert not any(map(agent.status, server.ranks))
        assert not sessions(rig)

        first = rig.capture(server.pid, tmp_path / "first", "--yes", "--steps", "40")
        assert first.returncode == 0, first.stderr
        joined = {agent.status(pid).variables["NSYS_PROFILING_SESSION_ID"] for pid in server.ranks}
        assert len(joined) == len(sessions(rig)) == 1

        another_login = {"TMPDIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
        again = rig.capture(server.ranks[0], tmp_path / "again", "--steps", "40", env=another_login)
        assert again.returncode == 0, again.stderr
        assert "attaching to" not in again.stderr
        assert manifest_of(tmp_path / "again")["via"] == "attach"
        assert "shutdown" not in rig.calls
    wait_for(lambda: not sessions(rig))


def test_a_rank_that_fails_is_named_and_the_others_are_recorded(rig, tmp_path):
    with refserver("--tp", "2", env=rig.env) as server:
        first, second = server.ranks
        rig.plant_kernels([first])
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as taken:
            taken.bind(f"\0nsyspipe.{second}")  # so its agent cannot listen, which no check foresees
            ran = rig.capture(server.pid, tmp_path, "--yes", "--steps", "40", "--json")
    assert ran.returncode == 2
    assert f"rank 1 (pid {second}) could not be attached" in ran.stderr
    assert [rank["rank"] for rank in json.loads(ran.stdout)["ranks"]] == [0]
    assert manifest_of(tmp_path)["missing_ranks"] == [1]


def test_one_rank_that_cannot_be_traced_keeps_all_untouched(rig, tmp_path):
    with refserver("--tp", "2", env=rig.env) as server:
        first, second = server.ranks
        seize = f"import ctypes, time; print(ctypes.CDLL(None).ptrace({PTRACE_SEIZE}, {second}, 0, 0))"
        with subprocess.Popen(
            [sys.executable, "-uc", f"{seize}; time.sleep(99)"], stdout=subprocess.PIPE
        ) as debugger:
            debugger.stdout.readline()
            ran = rig.capture(server.pid, tmp_path, "--yes")
            debugger.kill()
        assert ran.returncode == 2
        assert f"pid {debugger.pid} is tracing pid {second}" in ran.stderr
        assert not agent.status(first)


def test_a_server_in_another_mount_namespace_is_refused(rig):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("no mount namespace can be made here")
    with refserver(prefix=["unshare", "-m"], env=rig.env) as server:
        ran = rig.run("doctor", "--pid", server.pid)
    assert ran.returncode == 2
    assert "another mnt namespace" in ran.stdout


def test_root_captures_another_users_server_as_that_user(rig, tmp_path):
    nobody = 65534
    python = shutil.which("python3", path=os.defpath)
    nsys_is_public = all(folder.stat().st_mode & 0o001 for folder in rig.real_nsys.resolve().parents)
    if os.geteuid() or not python or not nsys_is_public:
        pytest.skip("needs root, and a Python and an nsys that any user can run")
    (rig.folder / "calls").touch()
    for path in (rig.folder, rig.folder / "tmp", rig.folder / "calls"):
        os.chown(path, nobody, nobody)
    spawn = f"(exec -a sglang::scheduler {python} -c 'import time; time.sleep(99)') & echo $!; wait"
    options = {"user": nobody, "group": nobody, "cwd": "/", "stdout": subprocess.PIPE, "process_group": 0}
    program = ["/bin/bash", "-c", spawn, "server", "--device", "none"]
    with subprocess.Popen(program, env={"TMPDIR": rig.env["TMPDIR"]}, **options) as server:
        try:
            rig.plant_kernels([int(server.stdout.readline())])
            flags = ("--yes", "--no-load", "--seconds", "0.2")
            ran = rig.capture(server.pid, tmp_path / "out", *flags, env={"SUDO_UID": "1234"})
            assert ran.returncode == 0, ran.stderr
            assert [session.stat().st_uid for session in sessions(rig)] == [nobody]
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert {path.stat().st_uid for path in (tmp_path / "out", *(tmp_path / "out").iterdir())} == {1234}


def test_a_failed_trial_touches_no_rank_and_leaves_no_session(rig, tmp_path, monkeypatch):
    """This throwaway process has no GPU, so nsys records none of its kernels."""
    (program := tmp_path / "throwaway.py").write_text(
        "print('ready', flush=True); input(); print('launched')"
    )
    monkeypatch.setattr(trial, "PROGRAM", program)
    with refserver(env=rig.env) as server:
        with pytest.raises(NsyspipeError, match="server was not touched: nsys recorded none of its kernels"):
            trial.open_tried_session(
                rig.nsys, [read_process(server.ranks[0])], Gpus(free_bytes={"any": 1 << 40})
            )
        assert not agent.status(server.ranks[0])
        wait_for(lambda: not sessions(rig))


def test_a_file_written_during_the_tidying_up_is_removed_too(rig):
    """nsys's launcher writes one at about that time. This writer goes on until the removal has begun."""
    rig.before(
        "shutdown",
        """(cd "$TMPDIR" && mkdir late && cd late && touch $(seq 3000) && n=3000
        while [ -e 1 ]; do n=$((n + 1)); : > $n; done &) >/dev/null 2>&1""",
    )
    with refserver(env=rig.env) as server:
        session, _ = join.open_session(rig.nsys, [read_process(server.ranks[0])])
        join.discard_session(session)
        wait_for(lambda: not session.temp.exists())


def test_a_session_that_has_ended_is_reported(rig):
    with refserver(env=rig.env) as server:
        session, variables = join.open_session(rig.nsys, [read_process(server.ranks[0])])
        assert not agent.load(server.ranks, False)
        assert not join.attach(server.ranks, variables)
        join.discard_session(session)
        wait_for(lambda: not sessions(rig))
        ran = rig.run("doctor", "--pid", server.pid)
        assert "session has ended" in ran.stdout
        assert server.post("/v1/completions", {"model": "m", "prompt": "a", "max_tokens": 2})[0] == 200


@pytest.mark.parametrize("answer", ["", "no", "y"])
def test_a_terminal_is_asked(rig, tmp_path, answer):
    keyboard, terminal = pty.openpty()
    with (
        refserver(env=rig.env) as server,
        os.fdopen(keyboard, "wb", 0) as typing,
        os.fdopen(terminal) as stdin,
    ):
        rig.plant_kernels(server.ranks)
        typing.write(f"{answer}\n".encode())
        command = [*NSYSPIPE, "capture", f"--pid={server.pid}", "--steps=40", "-o", tmp_path]
        ran = subprocess.run(command, stdin=stdin, capture_output=True, text=True, env=rig.env)
        assert "Go ahead? [y/N]" in ran.stderr
        assert (ran.returncode, bool(agent.status(server.ranks[0]))) == (
            (0, True) if answer == "y" else (2, False)
        )


def test_the_server_outlives_a_crash_of_nsys(rig, tmp_path):
    with refserver(env=rig.env) as server, outside_client(server) as arrivals:
        flags = ("--yes", "--no-load", "--seconds", "3")
        with rig.capture_until("recording for", server.pid, tmp_path / "out", *flags) as command:
            its_agent = f"--start-agent --session-name attached-{server.ranks[0]} "
            (daemon,) = (p for p in descendants(read_process(1)) if its_agent in p.command)
            os.kill(daemon.pid, signal.SIGKILL)
            said = command.stderr.read()
            assert command.wait() == 2
        tokens = len(arrivals)
        wait_for(lambda: len(arrivals) > tokens)
    for part in (
        "failed while stopping",
        "nsys itself has crashed",
        "Nothing was saved",
        "The server is well",
    ):
        assert part in said


def test_cupti_is_in_use_only_while_the_driver_points_into_it(tmp_path):
    libraries = {
        "libcupti.so.13": "void callback(void) {}",
        "libcuda.so.1": "char data[1 << 16]; void *hook;",
    }
    for name, source in libraries.items():
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", tmp_path / name, "-"], input=source, text=True)
    program = (
        "from ctypes import *; cupti, cuda = CDLL('./libcupti.so.13'), CDLL('./libcuda.so.1'); input('1'); "
        "c_void_p.in_dll(cuda, 'hook').value = cast(cupti.callback, c_void_p).value; input('2')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-uc", program], cwd=tmp_path, **pipes) as process:
        for expected in (None, tmp_path / "libcupti.so.13"):
            assert process.stdout.read(1)
            assert cupti.client_of(process.pid) == expected
            process.stdin.write(b"\n")


def test_the_agent_flushes_the_cupti_that_nsys_loaded_and_no_other(tmp_path):
    """Without that flush nsys crashes on a GPU, which tests/gpu/soak.py shows."""
    flush = '#include <stdio.h>\nint cuptiActivityFlushAll(unsigned f) { dprintf(1, "%s %u\\n", "WHO", f); }'
    load = f'dlopen("{tmp_path}/libcupti.so.13.2", RTLD_NOW)'
    libraries = {
        "libcuda.so.1": "",
        "libcupti.so.13": flush.replace("WHO", "pytorch"),
        "libcupti.so.13.2": flush.replace("WHO", "nsys"),
        "injection.so": f"#include <dlfcn.h>\nint InitializeInjection(void) {{ return !!{load}; }}",
    }
    for name, source in libraries.items():
        build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc", "-o", tmp_path / name, "-"]
        subprocess.run(build, input=source, text=True, check=True)
    program = "import ctypes, sys; [*map(ctypes.CDLL, sys.argv[1:])]; input()"
    preloaded = [tmp_path / "libcuda.so.1", tmp_path / "libcupti.so.13", agent.build()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, *preloaded], **pipes) as process:
        wait_for(lambda: agent.status(process.pid))
        assert not join.attach([process.pid], {"CUDA_INJECTION64_PATH": str(tmp_path / "injection.so")})
        assert process.communicate("\n")[0] == "nsys 1\n"
