import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from nsyspipe.capture.processes import descendants, read_process
from tests.capture.rig import NSYSPIPE, Rig
from tests.refserver.running import refserver, wait_for


def await_end_of_sessions(folder):
    """Those of any nsys under `folder`. One ends just after its server, but never if its files have gone."""
    launch = re.compile(rf"{re.escape(str(folder))}\S*/nsys launch")
    wait_for(lambda: not any(launch.search(p.command) for p in descendants(read_process(1))))


@contextmanager
def _rig(nsys):
    # Not pytest's folder: nsys puts sockets in TMPDIR, and their paths must be short.
    folder = Path(tempfile.mkdtemp(prefix="rig", dir="/tmp"))
    try:
        yield Rig(folder, nsys)
        await_end_of_sessions(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def rig(nsys):
    with _rig(nsys) as fresh:
        yield fresh


@pytest.fixture(scope="module")
def _launched(nsys):
    with _rig(nsys) as rig, refserver("--tp", "2", prefix=[*NSYSPIPE, "launch", "--"], env=rig.env) as server:
        yield rig, server


@pytest.fixture
def launched(_launched):
    """A rig, and a two-rank server under `nsyspipe launch` that the tests of a module share."""
    rig, server = _launched
    rig.reset()
    rig.plant_kernels(server.ranks)
    return rig, server


@pytest.fixture(scope="session")
def ptrace():
    from nsyspipe.capture.preflight import checks

    for check in (checks.run("", checks.compiler), checks.run("", checks.may_trace)):
        if check.status != "ok":
            pytest.skip(check.text)


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    monkeypatch.delenv("NSYSPIPE_API_KEY", raising=False)
    monkeypatch.delenv("NSYSPIPE_ADMIN_KEY", raising=False)
