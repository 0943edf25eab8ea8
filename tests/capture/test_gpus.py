"""Which GPUs are the server's and who else is busy on them, whichever pids NVML gives."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from nsyspipe.capture import gpus
from nsyspipe.capture.tree import Tree
from nsyspipe.trace.manifest import GpuUser, RankProcess

A, B, FRONT_END, STRANGER = range(5_000_000, 5_000_004)  # above any real pid


@pytest.fixture
def machine(monkeypatch):
    """`busy` has each GPU's processes with their percent. `opened` has the GPUs that /proc shows for ours."""

    def make(busy, opened, links=(), listed=None):
        def processes(gpu):
            return [SimpleNamespace(pid=pid, usedGpuMemory=1) for pid in (listed or busy)[gpu]]

        def samples(gpu, since_us):
            if not any(busy[gpu].values()):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            return [SimpleNamespace(pid=pid, smUtil=percent) for pid, percent in busy[gpu].items()]

        monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", processes)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetProcessUtilization", samples)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetP2PStatus", lambda a, b, _: 0 if {a, b} in links else 5)
        monkeypatch.setattr(gpus, "opened_gpus", lambda host, pid: list(opened[pid]))
        ranks = [RankProcess(number, pid) for number, pid in enumerate(opened)]
        tree = Tree(dict.fromkeys([FRONT_END, *opened]), ranks, True, list(opened))
        return gpus.ServerGpus(tree, {gpu: gpu for gpu in busy})

    return make


@pytest.mark.parametrize(
    ("busy", "opened", "users"),
    [
        ({"x": {A: 40, STRANGER: 55}}, {A: ""}, [GpuUser("x", STRANGER, 55)]),
        ({"x": {A: 0, STRANGER: 99}}, {A: ""}, [GpuUser("x", STRANGER, 99)]),
        ({"x": {A: 90, STRANGER: 0}}, {A: ""}, []),
        ({"x": {A: 0}}, {A: ""}, []),
        ({"x": {A: 50, FRONT_END: 30}}, {A: ""}, []),
        ({"x": {A: 90}, "y": {STRANGER: 90}}, {A: ""}, []),
        # In a container, where the ranks are 71 and 72 to NVML.
        ({"x": {71: 90}, "y": {72: 90}}, {A: "x", B: "y"}, []),
        ({"x": {71: 45, 72: 45}}, {A: "", B: ""}, []),
        ({"x": {71: 40, 73: 55}, "y": {72: 90}}, {A: "x", B: "y"}, [GpuUser("x")]),
        ({"x": {71: 90}, "y": {73: 50, 74: 50}}, {A: "xy"}, []),
        ({"x": {71: 90}, "y": {72: 90, A: 0}}, {A: "x", B: "y"}, []),
    ],
)
def test_only_a_busy_stranger_on_the_servers_gpu_is_named(machine, busy, opened, users):
    assert machine(busy, opened).other_users() == users


def test_a_driver_that_translates_only_its_list_of_pids_accuses_no_rank(machine):
    assert machine({"x": {71: 90}}, {A: ""}, listed={"x": [A]}).other_users() == []


def test_the_mps_daemon_is_no_stranger(machine, monkeypatch):
    daemon = SimpleNamespace(arguments=("nvidia-cuda-mps-server",))
    monkeypatch.setattr(gpus, "read_process", {os.getpid(): daemon}.get)
    assert machine({"x": {A: 0, os.getpid(): 90}}, {A: ""}).other_users() == []


@pytest.mark.parametrize(
    ("opened", "links", "nvlink"),
    [
        ({A: "x", B: "y"}, [{"x", "y"}], True),
        ({A: "x", B: "z"}, [{"x", "y"}], False),
        ({A: "x", B: "x"}, [], None),
        ({A: ""}, [], None),
        ({A: "", B: ""}, [], False),
        ({A: "", B: ""}, [{"x", "y"}], None),
    ],
)
def test_nvlink_is_that_of_the_servers_own_gpus(machine, opened, links, nvlink):
    assert machine({gpu: {} for gpu in "xyz"}, opened, links).nvlink() is nvlink
