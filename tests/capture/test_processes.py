"""From any pid of a server to its ranks, with real processes that bear the servers' titles."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from nsyspipe.capture.tree import find_tree
from nsyspipe.errors import NsyspipeError

pytest.importorskip("setproctitle")
PROGRAM = """
import json, os, sys, time
from setproctitle import setproctitle

def become(title, children):
    setproctitle(title)
    os.write(1, (json.dumps([title, os.getpid()]) + "\\n").encode())
    for child in children.items():
        if not os.fork():
            become(*child)
    time.sleep(300)

become(*json.loads(sys.argv[1]))
"""


def size(children):
    return 1 + sum(map(size, children.values()))


@contextmanager
def tree(title, children):
    command = [sys.executable, "-c", PROGRAM, json.dumps([title, children])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as root:
        try:
            yield dict(json.loads(root.stdout.readline()) for _ in range(size(children)))
        finally:
            os.killpg(root.pid, signal.SIGKILL)


def leaves(*titles):
    return {title: {} for title in titles}


SGLANG = "python -m sglang.launch_server"


@pytest.mark.parametrize(
    ("root", "children", "ranks"),
    [
        (
            SGLANG,
            leaves("sglang::scheduler_TP10", "sglang::scheduler_TP9", "sglang::detokenizer"),
            {9: "sglang::scheduler_TP9", 10: "sglang::scheduler_TP10"},
        ),
        (
            SGLANG,
            {
                "sglang::data_parallel_controller": leaves(
                    "sglang::scheduler_DP1_TP0", "sglang::scheduler_DP0_TP0"
                )
            },
            {0: "sglang::scheduler_DP0_TP0", 1: "sglang::scheduler_DP1_TP0"},
        ),
        ("vllm serve", leaves("VLLM::EngineCore"), {0: "VLLM::EngineCore"}),
        (
            "vllm serve",
            {"VLLM::EngineCore": leaves("VLLM::Worker_TP1", "VLLM::Worker_TP0")},
            {0: "VLLM::Worker_TP0", 1: "VLLM::Worker_TP1"},
        ),
    ],
)
def test_every_pid_of_a_server_gives_its_ranks(root, children, ranks):
    with tree(root, children) as pids:
        for pid in pids.values():
            found = find_tree(pid)
            assert found.root.pid == pids[root]
            assert [(r.rank, r.pid) for r in found.ranks] == [(n, pids[title]) for n, title in ranks.items()]


def test_a_shell_with_two_servers_names_them():
    servers = {f"{SGLANG} --port {n}": leaves(f"sglang::scheduler_TP{n}") for n in range(2)}
    with tree("bash", servers) as pids, pytest.raises(NsyspipeError, match="several servers") as error:
        find_tree(pids["bash"])
    assert all(str(pids[server]) in str(error.value) for server in servers)


def test_a_program_without_a_gpu_is_refused():
    with tree("bash", leaves("top")) as pids, pytest.raises(NsyspipeError, match="below it uses a GPU"):
        find_tree(pids["bash"])


def test_a_worker_takes_its_replica_from_its_engine():
    engines = {
        f"VLLM::EngineCore_DP{n}": leaves(*(f"VLLM::Worker_TP{tp}{' ' * n}" for tp in (1, 0))) for n in (1, 0)
    }
    with tree("vllm serve", engines) as pids:
        found = [(rank.pid, rank.replica) for rank in find_tree(pids["vllm serve"]).ranks]
    assert found == [(pids[f"VLLM::Worker_TP{tp}{' ' * n}"], n) for n in (0, 1) for tp in (0, 1)]


RAY = """
import json, os, socket, time
from setproctitle import setproctitle

def child(title, then):
    if not os.fork():
        setproctitle(title)
        kept = then()
        os.write(1, (json.dumps([title, os.getpid()]) + "\\n").encode())
        time.sleep(300)

ports = {name: socket.create_server(("127.0.0.1", 0)) for name in ("a0", "a1", "b0")}

def actors():
    for name, port in ports.items():
        child(f"ray::RayWorkerProc.run {name}", port.accept)

def engine(server):
    def connect():
        return [socket.create_connection(p.getsockname()) for name, p in ports.items() if server in name]
    return lambda: child(f"VLLM::EngineCore {server}", connect)

child("raylet", actors)
for server in "ab":
    child(f"vllm serve {server}", engine(server))
time.sleep(300)
"""


def test_rays_workers_belong_to_the_engine_that_is_connected_to_them():
    with subprocess.Popen([sys.executable, "-c", RAY], stdout=subprocess.PIPE, process_group=0) as root:
        try:
            pids = dict(json.loads(root.stdout.readline()) for _ in range(8))
            workers = sorted(pids[f"ray::RayWorkerProc.run a{n}"] for n in range(2))
            for pid in (pids["vllm serve a"], pids["VLLM::EngineCore a"], workers[1]):
                found = find_tree(pid)
                assert (found.root.pid, [rank.pid for rank in found.ranks]) == (pids["vllm serve a"], workers)
            with pytest.raises(NsyspipeError, match="several servers"):
                find_tree(pids["raylet"])
        finally:
            os.killpg(root.pid, signal.SIGKILL)
