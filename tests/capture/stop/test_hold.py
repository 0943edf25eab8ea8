"""The hold, on real processes whose GPU (fake_cuda.c) runs a collective only once all have launched it."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from nsyspipe.capture.attach import agent
from nsyspipe.capture.stop import hold
from tests.capture.stop.fake_ranks import fake_ranks
from tests.refserver.running import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ptrace")]
LIMITS = {"step_seconds": 0.05, "patience_seconds": 60, "limit_seconds": 600}


@contextmanager
def with_agents(folder, ranks, **loop):
    with fake_ranks(folder, ranks, **loop) as running:
        assert not agent.load(running.pids, False)
        yield running


def wait_until_all_launch(running):
    before = running.launched()
    wait_for(lambda: min(running.launched()) > max(before))


@pytest.mark.parametrize(
    ("ranks", "loop"),
    [
        (1, {}),
        (4, {"overlap": True, "gpu_ms": 5}),
        (4, {"launches": 20, "host_ms": 10}),
        (2, {"slow_rank_ms": 30}),
        (8, {"overlap": True, "launches": 3, "gpu_ms": 30}),
    ],
    ids=["one rank", "host ahead", "eager", "straggler", "piecewise"],
)
def test_ranks_are_held_level_and_then_go_on(tmp_path, ranks, loop):
    with with_agents(tmp_path, ranks, **loop) as running:
        for _ in range(5):
            with hold.held(running.pids, **LIMITS):
                launched = running.launched()
                time.sleep(0.1)
                assert running.launched() == launched
                assert len(set(launched)) == 1, "a collective is left waiting"
            wait_until_all_launch(running)


@pytest.mark.parametrize("at_once", [False, True], ids=["in turn", "at once"])
@pytest.mark.parametrize("loop", [{"overlap": True, "gpu_ms": 5}, {"launches": 20, "host_ms": 10}])
def test_each_node_of_a_server_can_be_held_by_itself(tmp_path, loop, at_once):
    def hold_node(node):
        with hold.held(running.pids[node], **LIMITS):
            own = running.launched()[node]
            time.sleep(0.1)
            assert running.launched()[node] == own
            assert max(own) == min(running.launched()), "a collective of this node is left waiting"

    with with_agents(tmp_path, 6, **loop) as running, ThreadPoolExecutor(3 if at_once else 1) as pool:
        for _ in range(5):
            list(pool.map(hold_node, [slice(0, 2), slice(2, 4), slice(4, 6)]))
            wait_until_all_launch(running)


def test_killing_the_holder_releases_every_rank(tmp_path):
    with with_agents(tmp_path, 2) as running:
        program = f"from {hold.__name__} import held\nwith held({running.pids}, **{LIMITS}): print(); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-uc", program], **pipes) as holder:
            assert holder.stdout.readline()
            launched = running.launched()
            time.sleep(0.2)
            assert running.launched() == launched
            holder.kill()
            wait_until_all_launch(running)


def test_a_holder_that_hangs_loses_the_hold(tmp_path):
    with with_agents(tmp_path, 2) as running, hold.held(running.pids, **LIMITS | {"limit_seconds": 2}):
        wait_until_all_launch(running)


def test_a_rank_that_launches_without_the_gil_is_not_taken_for_held(tmp_path):
    """As TensorRT-LLM's C++ executor would."""
    with with_agents(tmp_path, 1, gil=False, gpu_ms=200) as running:
        with (
            pytest.raises(hold.HoldError, match="did not fall idle"),
            hold.held(running.pids, **LIMITS | {"patience_seconds": 1}),
        ):
            pass
        wait_until_all_launch(running)


def test_a_rank_that_has_ended_is_an_error(tmp_path):
    with with_agents(tmp_path, 2) as running:
        running.processes[1].kill()
        running.processes[1].wait()
        with pytest.raises(hold.HoldError, match="has ended"), hold.held(running.pids, **LIMITS):
            pass
        assert agent.status(running.pids[0]).has_gil
