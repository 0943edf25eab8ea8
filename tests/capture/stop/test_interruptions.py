"""However a capture ends, the recording is stopped safely and the server goes on."""

import os
import re
import signal
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import pytest

from nsyspipe.api.capture import capture
from nsyspipe.capture.attach import agent
from nsyspipe.capture.folders import only_capture_of
from nsyspipe.capture.processes import descendants, read_process
from nsyspipe.capture.request import Request
from nsyspipe.capture.session import find_session, injection_library, launch_variables
from nsyspipe.capture.stop import safely
from nsyspipe.errors import NsyspipeError
from tests.capture.rig import INTERRUPTED, NSYSPIPE, manifest_of, outside_client
from tests.refserver.running import refserver, wait_for

pytestmark = pytest.mark.slow

LONG = ("--steps", "5000")


def state(server):
    rank = read_process(server.ranks[0])
    variables = agent.status(rank.pid).variables or launch_variables(rank)
    return find_session(rank, injection_library(rank), variables).state()


def is_over(server):
    try:
        with only_capture_of(server.ranks[0]):
            return True
    except NsyspipeError:
        return False


def assert_tokens_flow(arrivals):
    now = time.monotonic()
    wait_for(lambda: arrivals[-1] > now, 15)


def watchdog_of(command):
    (watchdog,) = (p for p in descendants(read_process(command.pid)) if "capture.stop.watchdog" in p.command)
    return watchdog.pid


def kill_all(command):
    """All are stopped first, so that none can tidy up after another."""
    pids = [command.pid, *(process.pid for process in descendants(read_process(command.pid)))]
    for ending in (signal.SIGSTOP, signal.SIGKILL):
        for pid in reversed(pids):
            with suppress(ProcessLookupError):
                os.kill(pid, ending)


def test_ctrl_c_at_each_stage(rig, ptrace, tmp_path):
    """One server goes through them all, so each capture also starts from what the last one left."""
    stages = ["trying the attach", "measuring", "making sure", "attaching to", "starting the", "recording 40"]
    stages += ["stopping the", "checking that", "exporting", "analysing"]
    with refserver("--tp", "2", env=rig.env) as server, outside_client(server) as arrivals:
        rig.plant_kernels(server.ranks)
        for number, stage in enumerate(stages):
            folder = tmp_path / str(number)
            (rig.folder / "calls").write_text("")
            with rig.capture_until(f"s  {stage}", server.pid, folder, "--yes", "--steps", "40") as command:
                if stage == "exporting":  # with its half-written files
                    wait_for(lambda: "export" in rig.calls)
                os.killpg(command.pid, signal.SIGINT)
                said = command.stderr.read()
                assert command.wait() in INTERRUPTED, (stage, said)
            assert "Traceback" not in said
            assert "The server is well" in said
            wait_for(lambda: is_over(server))
            assert_tokens_flow(arrivals)
            assert not folder.exists() or {"manifest.json", "trace.nsys-rep"} <= {
                p.name for p in folder.iterdir()
            }
            assert not list(folder.glob(".*"))
            if number >= stages.index("starting the"):
                assert state(server) == "Launched"


@pytest.mark.parametrize(
    ("ending", "stage", "flags"),
    [
        (signal.SIGHUP, "recording 5000", LONG),
        (signal.SIGKILL, "recording 5000", LONG),
        (signal.SIGKILL, "stopping", ()),
    ],
)
def test_the_watchdog_finishes_what_a_dead_command_began(launched, tmp_path, ending, stage, flags):
    rig, server = launched
    with outside_client(server) as arrivals:
        with rig.capture_until(stage, server.pid, tmp_path, *flags) as command:
            os.killpg(command.pid, ending)
        wait_for(lambda: is_over(server))
        assert_tokens_flow(arrivals)
    assert state(server) == "Launched"
    assert (manifest_of(tmp_path)["traces"], manifest_of(tmp_path)["stop"]) == (["trace.nsys-rep"], "hold")


def test_a_second_capture_is_refused_and_one_recovers_from_both_processes_being_killed(launched, tmp_path):
    rig, server = launched
    with rig.capture_until("recording 5000", server.pid, tmp_path / "first", *LONG) as command:
        second = rig.capture(server.ranks[1], tmp_path / "second")
        os.kill(watchdog_of(command), signal.SIGKILL)
    assert second.returncode == 2
    assert "another capture of this server is running" in second.stderr
    wait_for(lambda: is_over(server))
    assert state(server) == "Collection"
    third = rig.capture(server.pid, tmp_path / "third", "--steps", "40")
    assert third.returncode == 0, third.stderr
    assert "has left nsys recording" in third.stderr
    assert manifest_of(tmp_path / "third")["measured_ms"] is None, "that step was traced"
    assert state(server) == "Launched"


def test_the_command_stops_the_recording_if_its_watchdog_is_killed(launched, tmp_path):
    rig, server = launched
    with rig.capture_until("recording 100", server.pid, tmp_path, "--steps", "100") as command:
        os.kill(watchdog_of(command), signal.SIGKILL)
        assert command.wait() == 0, command.stderr.read()
    assert state(server) == "Launched"


def test_a_stop_that_never_returns_does_not_keep_the_server_held(launched, tmp_path, monkeypatch):
    rig, server = launched
    rig.before("stop", "exec sleep 999")
    monkeypatch.setenv("NSYSPIPE_NSYS", str(rig.nsys))
    monkeypatch.setattr(safely, "HOLD_LIMIT_SECONDS", 1)
    monkeypatch.setattr(safely, "FLUSH_SECONDS", 3)
    with outside_client(server) as arrivals, pytest.raises(NsyspipeError) as failure:
        capture(Request(server.pid, tmp_path / "stuck", steps=5))
    for part in ("failed while stopping", "no answer in time", "STILL RECORDING", "The server is well"):
        assert part in str(failure.value)
    assert max(after - before for before, after in pairwise(arrivals)) > 0.9, "the server was never held"
    rig.reset()
    rig.plant_kernels(server.ranks)
    assert capture(Request(server.pid, tmp_path / "next", steps=40)).steps.decode


def test_a_server_that_dies_in_the_window(rig, tmp_path):
    with (
        refserver("--tp", "2", prefix=[*NSYSPIPE, "launch", "--"], env=rig.env) as server,
        rig.capture_until("recording 5000", server.pid, tmp_path, *LONG) as command,
    ):
        os.kill(server.ranks[1], signal.SIGKILL)
        said = command.stderr.read()
        assert command.wait() == 2
    for part in ("failed while recording", "The server is NOT well", "trace.nsys-rep"):
        assert part in said
    assert manifest_of(tmp_path)["traces"] == ["trace.nsys-rep"]


def test_ctrl_z_stops_the_recording_at_once(launched, tmp_path):
    rig, server = launched
    with (
        outside_client(server),
        rig.capture_until("recording for", server.pid, tmp_path, "--no-load", "--seconds", "8") as command,
    ):
        os.killpg(command.pid, signal.SIGSTOP)
        wait_for(lambda: (tmp_path / "manifest.json").exists(), 30)
        assert state(server) == "Launched"
        os.killpg(command.pid, signal.SIGCONT)
        said = command.stderr.read()
        assert command.wait() == 2
    assert "the command was suspended" in said
    assert "trace.nsys-rep" in said


def test_a_report_whose_folder_fails_is_kept_and_outlives_the_next_capture(launched, tmp_path):
    rig, server = launched
    rig.before("stop", f"touch {tmp_path}/blocked")
    ran = rig.capture(server.pid, tmp_path / "blocked/out", "--steps", "40")
    assert ran.returncode == 2
    kept = Path(re.search(r"it is in (\S+)\.", ran.stderr)[1])
    assert rig.capture(server.pid, tmp_path / "next", "--steps", "40").returncode == 0
    assert manifest_of(kept)["traces"] == ["trace.nsys-rep"]
    assert rig.run("attribute", kept).returncode == 0


def test_the_report_of_a_capture_that_was_killed_after_its_stop_is_kept(launched, tmp_path):
    rig, server = launched
    rig.before("stop", f'"{rig.real_nsys}" "$@" >/dev/null; touch {tmp_path}/stopped; exec sleep 5')
    with rig.capture_until("stopping the", server.pid, tmp_path / "first", "--steps", "40") as command:
        wait_for((tmp_path / "stopped").exists)
        kill_all(command)
    wait_for(lambda: is_over(server))
    (rig.folder / "before-stop").unlink()
    ran = rig.capture(server.pid, tmp_path / "next", "--steps", "40")
    assert ran.returncode == 0, ran.stderr
    assert Path(re.search(r"left its report. It is in (\S+)\.", ran.stderr)[1], "trace.nsys-rep").exists()


def test_the_ranks_launch_nothing_while_nsys_starts(launched, tmp_path):
    rig, server = launched
    starting, go_on = tmp_path / "starting", tmp_path / "go on"
    rig.before("start", f"touch {starting}; until [ -e '{go_on}' ]; do sleep 0.05; done")
    with (
        outside_client(server) as arrivals,
        rig.capture_until("starting the", server.pid, tmp_path / "out", "--steps", "40") as command,
    ):
        wait_for(starting.exists)
        time.sleep(0.5)  # for tokens that were on their way
        tokens = len(arrivals)
        time.sleep(0.5)
        assert len(arrivals) == tokens
        go_on.touch()
        said = command.stderr.read()
        assert command.wait() == 0, said
    assert said.count("the server was held") == 2


def test_the_ranks_are_released_before_nsys_processes_the_recording(launched, tmp_path):
    """The wrapper hides all that nsys prints until the client has had a token."""
    rig, server = launched
    stopped, flowing = tmp_path / "stopped", tmp_path / "flowing"
    silent = f'"{rig.real_nsys}" "$@" >{tmp_path}/said; touch {stopped}'
    rig.before("stop", f"{silent}; until [ -e {flowing} ]; do sleep 0.1; done; exec cat {tmp_path}/said")
    with (
        outside_client(server) as arrivals,
        rig.capture_until("stopping the", server.pid, tmp_path / "out", "--steps", "40") as command,
    ):
        wait_for(stopped.exists)
        assert_tokens_flow(arrivals)
        flowing.touch()
        said = command.stderr.read()
    assert float(re.findall(r"held for ([\d.]+) s", said)[-1]) < safely.HOLD_LIMIT_SECONDS, said


@contextmanager
def without_the_agent(rig, tmp_path, *flags):
    launch = [rig.real_nsys, "launch", "-t", "cuda,nvtx", "--cuda-graph-trace=node"]
    with refserver(*flags, prefix=launch, env=rig.env) as server:
        rig.plant_kernels(server.ranks)
        yield server, {"CC": "false", "XDG_CACHE_HOME": str(tmp_path / "cache"), "NSYSPIPE_ADMIN_KEY": "key"}


def test_without_the_hold_it_pauses_and_resumes_what_a_killed_capture_left_paused(rig, tmp_path, monkeypatch):
    with (
        without_the_agent(rig, tmp_path, "--admin-api-key", "key") as (server, env),
        outside_client(server) as arrivals,
    ):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        rig.before("stop", f"touch {tmp_path}/paused; exec sleep 5")
        with rig.capture_until("stopping the", server.pid, tmp_path / "first", "--steps", "40") as command:
            wait_for((tmp_path / "paused").exists)
            kill_all(command)
        wait_for(lambda: is_over(server))
        (rig.folder / "before-stop").unlink()
        tokens = len(arrivals)
        assert "left the server paused" in rig.run("doctor", "--pid", server.pid).stdout
        assert len(arrivals) == tokens
        ran = rig.capture(server.pid, tmp_path / "out", "--steps", "40")
        assert ran.returncode == 0, ran.stderr
        assert_tokens_flow(arrivals)
        assert "left the server paused" not in rig.run("doctor", "--pid", server.pid).stdout
    assert manifest_of(tmp_path / "out")["stop"] == "pause"


def test_without_a_hold_or_a_pause_even_an_idle_server_is_refused_untouched(rig, tmp_path):
    with without_the_agent(rig, tmp_path) as (server, env):
        ran = rig.capture(server.pid, tmp_path / "out", "--steps", "40", env=env)
        assert rig.run("doctor", "--pid", server.pid, env=env).returncode == 2
        assert not agent.status(server.ranks[0])
    assert ran.returncode == 2
    for part in ("no safe way to stop", "hold:  false could not build", "pause: /pause_generation is locked"):
        assert part in ran.stderr
    assert "measuring" not in ran.stderr
    assert "start" not in rig.calls
