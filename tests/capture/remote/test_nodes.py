"""A server on two nodes, each with its own login, nsys session and clock.

The first is the reference server. The second has two ranks and, like SGLang's, takes no requests.
"""

import json
import os
import signal
import sqlite3
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import product

import pytest

from nsyspipe.capture.attach import agent
from nsyspipe.trace.load import load
from tests.capture.conftest import _rig, await_end_of_sessions
from tests.capture.rig import STEP_NS, Rig, manifest_of, outside_client
from tests.capture.scripted import program
from tests.refserver.running import Running, process_tree, refserver, title, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ptrace")]

AHEAD_NS = 3600 * 10**9  # the second node's clock
RANK = """
import setproctitle, sys, threading, time
setproctitle.setproctitle(sys.argv[1])
threading.Thread(target=lambda: [time.sleep(0.001) for _ in iter(int, 1)], daemon=True).start()
sys.stdin.read()
"""
SECOND_NODE = f"""
import subprocess, sys
ranks = [
    subprocess.Popen([sys.executable, "-c", {RANK!r}, f"sglang::scheduler_TP{{n}}"], stdin=subprocess.PIPE)
    for n in (2, 3)
]
"""
# Runs before the recorder. Tests share their cores, so the sampler is also made to take any load.
PYTHON = """#!/bin/sh
[ "$1" = -I ] || exec {python} "$@"
exec {python} -I -c "
import os, sys, time
now, affinity = time.time_ns, os.sched_getaffinity
def any_load(pid):
    sampler = sys.modules['nsyspipe.capture.sampler']
    vars(sampler).update(CORES_A_SAMPLER=-1000, MAX_QUEUED_SHARE=1000, MIN_RATE_SHARE=0)
    return affinity(pid)
time.time_ns, os.sched_getaffinity = lambda: now() + {ahead_ns}, any_load
$3"
"""
SKEWED_NSYS = f"""#!/bin/sh
[ "$1" = export ] || exec {{nsys}} "$@"
{{nsys}} "$@" && {{python}} -c 'import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(
"update TARGET_INFO_SESSION_START_TIME set utcEpochNs = utcEpochNs + {AHEAD_NS}")' "$9"
"""


@dataclass
class Cluster:
    rigs: tuple[Rig, Rig]
    server: Running
    second_pid: int
    second_ranks: list[int]

    @property
    def flags(self):
        """The node that takes requests is named last."""
        return ("--host", "second", "--host", "first", "--pid", self.server.pid, "--yes")

    def capture(self, folder, *flags):
        return self.rigs[0].capture(self.second_pid, folder, *self.flags, *flags)

    def capture_until(self, stage, folder, *flags):
        return self.rigs[0].capture_until(stage, self.second_pid, folder, *self.flags, *flags)


@pytest.fixture
def cluster(nsys, sshd, bare_python, tmp_path):
    with ExitStack() as stack:
        one, two = stack.enter_context(_rig(nsys)), stack.enter_context(_rig(nsys))
        # The far side's nsys keeps its sessions in the rigs' folders, which must outlast them.
        stack.callback(await_end_of_sessions, sshd)
        server = stack.enter_context(refserver("--tp", "2", env=one.env))
        flags = ("serve", "--model-path", "m", "--device", "none", "--tp", 4, "--nnodes", 2, "--node-rank", 1)
        node = stack.enter_context(program(tmp_path, "sglang", *flags, code=SECOND_NODE, env=two.env))
        ranks = process_tree(node.pid)[1:]
        wait_for(lambda: all(title(pid).startswith("sglang::") for pid in ranks))
        one.plant_kernels(server.ranks)
        two.plant_kernels(ranks)
        scripts = {
            "first/nsys": f'#!/bin/sh\nexec {one.nsys} "$@"\n',
            "first/python3": PYTHON.format(python=bare_python, ahead_ns=0),
            "second/python3": PYTHON.format(python=bare_python, ahead_ns=AHEAD_NS),
            "second/nsys": SKEWED_NSYS.format(nsys=two.nsys, python=sys.executable),
        }
        for name, text in scripts.items():
            (sshd / name).parent.mkdir(exist_ok=True)
            (sshd / name).write_text(text)
            (sshd / name).chmod(0o755)
        yield Cluster((one, two), server, node.pid, ranks)


def kernels_span_ns(folder):
    with closing(sqlite3.connect(folder / "trace.sqlite")) as database:
        query = "select utcEpochNs + min(start), utcEpochNs + max(end) from TARGET_INFO_SESSION_START_TIME, "
        return database.execute(query + "CUPTI_ACTIVITY_KIND_KERNEL").fetchone()


def boot_time_ns(folder):
    """Both nodes are this machine, so on one clock they agree on it."""
    with closing(sqlite3.connect(folder / "trace.sqlite")) as database:
        return database.execute(
            "select utcEpochNs - systemClockNs from TARGET_INFO_SESSION_START_TIME"
        ).fetchone()[0]


def assert_one_recording(result, folder):
    assert result.returncode == 0, result.stderr
    ledger = json.loads(result.stdout)
    assert [rank["rank"] for rank in ledger["ranks"]] == [0, 1, 2, 3]
    assert ledger["measured_ms"] == manifest_of(folder)["measured_ms"] > 0
    assert not {"missing_ranks", "separate_windows"} & {warning["id"] for warning in ledger["warnings"]}
    assert abs(boot_time_ns(folder / "node-1") - boot_time_ns(folder)) < STEP_NS
    assert kernels_span_ns(folder / "node-1") == pytest.approx(kernels_span_ns(folder), abs=STEP_NS, rel=0)
    assert [manifest_of(node)["stop"] for node in (folder, folder / "node-1")] == ["hold", "hold"]
    assert [result.stderr.count(f"{node}: the server was held") for node in ("first", "second")] == [2, 2]


def test_the_windows_cover_the_same_time_with_our_load_and_with_others(cluster, tmp_path):
    alone = f"mkdir {tmp_path}/holding || touch {tmp_path}/met; sleep 0.5; rmdir {tmp_path}/holding"
    for rig, command in product(cluster.rigs, ("start", "stop")):  # two holds at once would find that folder
        rig.before(command, alone)
    assert_one_recording(cluster.capture(tmp_path / "own", "--json"), tmp_path / "own")
    with outside_client(cluster.server):
        assert_one_recording(cluster.capture(tmp_path / "busy", "--json", "--no-load"), tmp_path / "busy")
    assert not (tmp_path / "met").exists()


def test_the_py_spy_that_is_sent_samples_the_ranks_of_both_nodes(cluster, tmp_path):
    result = cluster.rigs[0].run(
        "capture", "--pid", cluster.second_pid, *cluster.flags, "-o", tmp_path / "out"
    )
    assert result.returncode == 0, result.stderr
    trace, manifest = load([tmp_path / "out"])
    sampled = {each.rank: each.step_ms for each in trace.samples}
    assert sampled == dict.fromkeys(range(4), manifest.measured_ms), result.stderr


def test_a_node_that_fails_its_checks_keeps_all_untouched(cluster, tmp_path):
    os.kill(cluster.second_ranks[0], signal.SIGSTOP)
    refused = cluster.capture(tmp_path / "out")
    os.kill(cluster.second_ranks[0], signal.SIGCONT)
    assert refused.returncode == 2
    assert f"nsyspipe: second: pid {cluster.second_ranks[0]} is stopped" in refused.stderr
    assert not any(map(agent.status, [*cluster.server.ranks, *cluster.second_ranks]))
    assert not (tmp_path / "out").exists()


def test_a_node_that_cannot_start_has_the_other_stopped(cluster, tmp_path):
    cluster.rigs[1].before("start", "echo no; exit 1")
    failed = cluster.capture(tmp_path / "out")
    assert (failed.returncode, "second: failed while starting" in failed.stderr) == (2, True), failed.stderr
    assert "The server is well" in failed.stderr
    assert [rig.calls.count("start") - rig.calls.count("stop") for rig in cluster.rigs] == [0, 1]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_every_node_stops_when_this_side_ends(cluster, sshd, tmp_path, ending):
    with (
        outside_client(cluster.server),
        cluster.capture_until(
            "first: recording for", tmp_path / "out", "--no-load", "--seconds", 200
        ) as local,
    ):
        os.killpg(local.pid, ending)
        said = local.communicate()[1]
        wait_for(lambda: not list((sshd / "tmp").glob("nsyspipe-remote-*/recorder")))
    kept = [*(tmp_path if ending == signal.SIGINT else sshd / "tmp").rglob("manifest.json")]
    assert [manifest_of(path.parent)["stop"] for path in kept] == ["hold", "hold"], said


def test_two_servers_are_not_taken_for_nodes(rig, sshd, tmp_path):
    with refserver() as one, refserver() as other:
        refused = rig.capture(one.pid, tmp_path / "out", "--host", "a", "--host", "b", "--pid", other.pid)
    assert (refused.returncode, refused.stderr.count("take requests of their own")) == (2, 1)
