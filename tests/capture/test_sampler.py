"""The real py-spy, on real Python processes."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext

import psutil
import pytest

from nsyspipe.analysis.host_functions.profile import profile_host
from nsyspipe.capture import sampler
from nsyspipe.trace.load import load
from nsyspipe.trace.model import Trace
from nsyspipe.trace.samples import FILE_NAME, encode
from tests.capture.rig import outside_client
from tests.refserver.running import refserver

pytestmark = pytest.mark.slow

# Its waits are sleeps, so that the shares hold on a busy machine too.
PROGRAM = """
import functools, gc, itertools, sys, threading, time

def timed(function):
    @functools.wraps(function)
    def wrapper():
        time.sleep(0.001)
        return function()
    return wrapper

class Event:
    synchronize = staticmethod(time.sleep)

@timed
def update_penalties():
    time.sleep(0.006)  # the secret is hunter2

def read_tokens():
    Event.synchronize(0.008)

def compact_cache():
    time.sleep(0.15)

def tidy():
    for _ in range(4):  # far longer than a busy machine's own hiccups
        gc.collect()

def watchdog():
    time.sleep(1000)

def serve(rare):
    print(flush=True)
    for step in itertools.count():
        update_penalties()
        read_tokens()
        if step % 30 == 10:
            rare()

heap = [[] for _ in range(1_000_000 * (sys.argv[1] == "tidy"))]
threading.Thread(target=serve, args=[globals()[sys.argv[1]]], daemon=True).start()
watchdog()
"""


@contextmanager
def started(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process.pid
        finally:
            process.kill()


@pytest.fixture
def program(tmp_path):
    (path := tmp_path / "home" / "alice" / "plugin.py").parent.mkdir(parents=True)
    path.write_text(PROGRAM)
    return path


@pytest.fixture
def any_load(monkeypatch):
    """Tests share their cores."""
    for name, value in dict(CORES_A_SAMPLER=-1000, MIN_RATE_SHARE=0, _queued_seconds=lambda pid: 0).items():
        monkeypatch.setattr(sampler, name, value)


def sample(ranks, seconds):
    with sampler.sampling(ranks) as sampled:
        time.sleep(seconds)
    return sampled


def line_of(text):
    return next(n for n, line in enumerate(PROGRAM.splitlines(), 1) if text in line)


def test_the_usual_work_the_pause_and_the_wait_are_named(program, any_load):
    with started(sys.executable, program, "compact_cache") as pid:
        sampled = sample({pid: 3}, 2)
    (samples,) = sampled.samples
    assert (samples.pid, samples.rank, sampled.problems) == (pid, 3, [])
    host = profile_host(Trace(None, (), samples=(samples,)), {}, step_ms=20)
    assert (host.stall.function, host.stall.file, host.stall.line) == (
        "update_penalties",
        ".../plugin.py",
        line_of("0.006"),
    )
    assert host.stall.ms == pytest.approx(6, rel=0.3)
    assert (host.pause.function.function, host.pause.mean_ms) == (
        "compact_cache",
        pytest.approx(150, rel=0.4),
    )
    assert (host.sync.function, host.sync.line) == ("read_tokens", line_of("0.008"))
    assert not {"wrapper", "watchdog", "read_tokens"} & {function.function for function in host.functions}
    assert not any(private in encode([samples]) for private in ("alice", "hunter2", sys.prefix, "/lib/"))


def test_a_real_collection_is_called_garbage_collection(program, any_load):
    with started(sys.executable, program, "tidy") as pid:
        sampled = sample({pid: 0}, 3)
    pause = profile_host(Trace(None, (), samples=tuple(sampled.samples)), {}, step_ms=16).pause
    assert (pause.function.function, pause.function.line) == ("garbage collection", line_of("gc.collect"))


def test_a_process_that_is_not_python_costs_only_its_own_samples(program, any_load):
    with (
        started(sys.executable, program, "compact_cache") as pid,
        started("sh", "-c", "echo; exec sleep 60") as other,
    ):
        sampled = sample({pid: 0, other: 1}, 0.3)
    assert [samples.pid for samples in sampled.samples] == [pid]
    assert [problem.partition(":")[0] for problem in sampled.problems] == [f"pid {other}"]


def test_without_spare_cores_nothing_is_started(monkeypatch):
    monkeypatch.setattr(sampler, "CORES_A_SAMPLER", os.cpu_count() + 1)
    monkeypatch.setattr(sampler, "_PySpy", None)
    sampled = sample({os.getpid(): 0}, 0)
    assert (sampled.samples, "cores are spare" in sampled.problems[0]) == ([], True)


def test_samples_from_a_sampler_that_waited_for_its_core_are_dropped(monkeypatch):
    monkeypatch.setattr(sampler, "CORES_A_SAMPLER", -1000)
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    spin = sys.executable, "-c", "print(flush=True)\nwhile True: pass"
    try:
        with started(*spin) as pid, started(*spin), started(*spin), started(*spin):
            sampled = sample({pid: 0}, 1)
    finally:
        os.sched_setaffinity(0, before)
    assert (sampled.samples, "biased" in sampled.problems[0]) == ([], True)


def test_the_samplers_own_waits_for_a_core_are_counted(program, any_load, monkeypatch):
    with started(sys.executable, program, "compact_cache") as pid, sampler.sampling({pid: 0}) as sampled:
        monkeypatch.setattr(sampler, "_queued_seconds", lambda waiter: 0.01 if waiter == pid else 0.02)
        time.sleep(0.5)
    assert sampled.samples[0].queued_ms == pytest.approx(30)


def test_an_interruption_leaves_no_sampler(program, any_load):
    with started(sys.executable, program, "compact_cache") as pid:
        with pytest.raises(KeyboardInterrupt), sampler.sampling({pid: 0}):
            (spy,) = [child for child in psutil.Process().children() if child.name() == "py-spy"]
            raise KeyboardInterrupt
        assert not spy.is_running()


def capture(cli, folder, *flags, fault, monkeypatch):
    monkeypatch.setenv("NSYSPIPE_ADMIN_KEY", "admin")
    with (
        refserver("--tp", 2, "--admin-api-key", "admin", "--fault", fault) as server,
        outside_client(server) if "--no-load" in flags else nullcontext(),
    ):
        ran = cli("capture", "--pid", server.pid, "--via", "torch", "-o", folder, "--json", *flags)
    assert ran.returncode == 0, ran.stderr
    return ran


@pytest.mark.parametrize(
    ("fault", "flags", "ms"),
    [("stall", [], 3), ("stall", ["--no-load"], 3), ("pause", [], 2.5), ("straggler", [], 30)],
)
def test_a_capture_names_the_reference_servers_fault(cli, tmp_path, monkeypatch, any_load, fault, flags, ms):
    ran = capture(cli, tmp_path / "c", *flags, fault=fault, monkeypatch=monkeypatch)
    trace, _ = load([tmp_path / "c"])
    assert [samples.rank for samples in trace.samples] == [0, 1]
    host = profile_host(trace, {}, step_ms=999)
    assert host.functions[0].function == f"planted_{fault}"
    assert 0.6 * ms < host.functions[0].ms < 1.9 * ms  # on a busy machine a sleep ends late
    assert (tmp_path / "c" / FILE_NAME).stat().st_mode & 0o777 == 0o600
    assert json.loads(ran.stdout)["measured_ms"] == trace.samples[0].step_ms


@pytest.mark.parametrize("flags", [[], ["--no-sampling"]])
def test_a_capture_goes_on_without_samples(cli, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(sampler, "CORES_A_SAMPLER", 1000)
    ran = capture(cli, tmp_path / "c", *flags, fault="stall", monkeypatch=monkeypatch)
    assert not (tmp_path / "c" / FILE_NAME).exists()
    assert ("cores are spare" in ran.stderr) == (not flags)


def test_a_capture_with_nsys_keeps_the_samples_through_scrub(cli, launched, tmp_path, monkeypatch, any_load):
    rig, server = launched
    for name, value in rig.env.items():
        monkeypatch.setenv(name, value)
    ran = cli("capture", "--pid", server.pid, "-o", tmp_path / "c")
    assert ran.returncode == 0, ran.stderr
    assert cli("scrub", tmp_path / "c", "-o", tmp_path / "copy.sqlite").returncode == 0
    trace, _ = load([tmp_path / "copy.sqlite"])
    assert [(samples.rank, samples.pid) for samples in trace.samples] == list(enumerate(server.ranks))
    assert profile_host(trace, {}, step_ms=999).sync.ms == pytest.approx(5, rel=0.4)
