"""Loading a library into real processes, which must not notice."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from nsyspipe.capture.attach.inject import inject

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ptrace")]

LIBRARY = """
#include <unistd.h>
__attribute__((constructor)) static void loaded(void) { %s; write(1, "loaded\\n", 7); }
"""
SLEEPS = {
    "read": "os.read(0, 1)",
    "select": "select.select([0], [], [])",
    "poll": "p = select.poll(); p.register(0); p.poll(60_000)",
    "epoll": "p = select.epoll(); p.register(0); p.poll(60)",
}
# Only the second thread sleeps, on the smallest stack that Python allows.
TARGET = """
import faulthandler, os, select, signal, threading
faulthandler.enable()
signal.signal(signal.SIGUSR1, lambda *_: None)
threading.stack_size(64 << 10)
def sleep():
    signal.pthread_sigmask(signal.SIG_BLOCK, set(signal.valid_signals()) - {signal.SIGUSR1})
    print("ready", flush=True)
    %s
    print("woke", flush=True)
thread = threading.Thread(target=sleep)
thread.start()
while thread.is_alive(): pass
"""


def build(folder, body=""):
    library = folder / f"{len(list(folder.iterdir()))}.so"
    command = ["cc", "-w", "-shared", "-fPIC", "-xc", "-o", library, "-"]
    subprocess.run(command, input=LIBRARY % body, text=True, check=True)
    return library


def signal_state(pid):
    lines = (line for task in os.scandir(f"/proc/{pid}/task") for line in open(f"{task.path}/status"))  # noqa: PTH123, SIM115
    return [line for line in lines if line.startswith(("SigCgt", "SigBlk", "TracerPid"))]


@contextmanager
def target(sleep="read"):
    command = [sys.executable, "-c", TARGET % SLEEPS[sleep]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            before = signal_state(process.pid)
            yield process
            time.sleep(0.1)
            assert signal_state(process.pid) == before
            assert process.communicate("x", timeout=20)[0] == "woke\n"
            assert process.returncode == 0
        finally:
            process.kill()


@pytest.mark.parametrize("sleep", SLEEPS)
def test_the_thread_sleeps_on_afterwards(tmp_path, sleep):
    library = build(tmp_path, "volatile char deep[500000]; for (int i = 0; i < 500000; i++) deep[i] = 1")
    with target(sleep) as process:
        assert inject(library, process.pid) is None
        assert process.stdout.readline() == "loaded\n"


def test_signals_that_arrive_meanwhile_break_nothing(tmp_path):
    libraries, done = [build(tmp_path, "usleep(2000)") for _ in range(20)], threading.Event()
    with target() as process:
        sleeper = max(int(task.name) for task in os.scandir(f"/proc/{process.pid}/task"))

        def pester():
            while not done.wait(0.001):
                os.kill(sleeper, signal.SIGUSR1)

        threading.Thread(target=pester).start()
        try:
            for library in libraries:
                assert inject(library, process.pid) is None
                assert process.stdout.readline() == "loaded\n"
        finally:
            done.set()


def test_a_library_that_cannot_be_loaded_is_named(tmp_path):
    with target() as process:
        assert "absent.so: cannot open" in inject(tmp_path / "absent.so", process.pid)
