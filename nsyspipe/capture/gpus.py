"""The machine's GPUs, which of them are the server's, and who else uses those."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from statistics import fmean

from nsyspipe.audit import nvml
from nsyspipe.audit.checks import Unknown
from nsyspipe.audit.host import Host
from nsyspipe.audit.ranks import opened_gpus
from nsyspipe.capture.processes import read_process
from nsyspipe.capture.tree import Tree
from nsyspipe.trace.manifest import GpuUser

MPS_DAEMON = "nvidia-cuda-mps-server"  # its clients' work, and so the server's, is booked to it


@dataclass(frozen=True)
class Gpus:
    driver: str | None = None
    cuda: tuple[int, int] | None = None  # the newest CUDA that the driver supports
    names: list[str] = field(default_factory=list)
    free_bytes: dict[str, int] = field(default_factory=dict)  # by UUID


def read_gpus() -> Gpus:
    with suppress(Unknown), nvml.initialised():
        cuda = nvml.ask("SystemGetCudaDriverVersion")
        gpus = Gpus(nvml.ask("SystemGetDriverVersion"), (cuda // 1000, cuda % 1000 // 10))
        for card in nvml.list_gpus()[0].values():
            with suppress(Unknown):
                gpus.names.append(nvml.ask("DeviceGetName", card))
                gpus.free_bytes[nvml.ask("DeviceGetUUID", card)] = nvml.ask("DeviceGetMemoryInfo", card).free
        return gpus
    return Gpus()


class ServerGpus:
    """In a container NVML's pids may be the host's. They are trusted only if every rank is among them."""

    def __init__(self, tree: Tree, handles: nvml.Handles) -> None:
        self._tree, self._handles, self._since_us = tree, handles, time.time_ns() // 1000
        listed = nvml.gpu_by_pid(handles)
        self._same_pids = all(rank.pid in listed for rank in tree.ranks)
        self._may_use: dict[int, list[str]] = {}  # by pid; a single GPU where it is known
        for pid in tree.gpu_pids:
            known = [listed[pid]] if self._same_pids and pid in listed else opened_gpus(Host(Path("/")), pid)
            self._may_use[pid] = [gpu for gpu in known if gpu in handles] or list(handles)
        self._of_ranks = [self._may_use[rank.pid] for rank in tree.ranks]

    def nvlink(self) -> bool | None:
        """None with one GPU, or if the answer depends on which ones the server has and that is unknown."""
        handles = [self._handles[gpu] for gpu in {gpu for gpus in self._of_ranks for gpu in gpus}]
        with suppress(Unknown):
            links = {nvml.has_nvlink(*pair) for pair in combinations(handles, 2)}
            is_known = len(links) == 1 or all(len(gpus) == 1 for gpus in self._of_ranks)
            if links and is_known and len(self._of_ranks) > 1:
                return all(links)
        return None

    def other_users(self) -> list[GpuUser]:
        """Those that have been busy since this object was made."""
        listed = nvml.gpu_by_pid(self._handles).keys() if self._same_pids else set()
        users = []
        for gpu in sorted({gpus[0] for gpus in self._of_ranks if len(gpus) == 1}):
            busy = self._busy_percent(gpu)
            named = busy.keys() & listed
            users += [GpuUser(gpu, pid, busy[pid]) for pid in sorted(named) if not self._is_the_servers(pid)]
            # Where pids tell nothing, more busy processes than the server has there still show a stranger.
            unseen = sum(gpu in gpus for pid, gpus in self._may_use.items() if pid not in named)
            users += [GpuUser(gpu)] * (len(busy) - len(named) - unseen)
        return users

    def _is_the_servers(self, pid: int) -> bool:
        process = read_process(pid)
        return pid in self._tree.processes or bool(process and MPS_DAEMON in process.arguments[0])

    def _busy_percent(self, gpu: str) -> dict[int, float]:
        samples = defaultdict(list)
        with suppress(Unknown):  # also NVML's answer when nothing has run
            for sample in nvml.ask("DeviceGetProcessUtilization", self._handles[gpu], self._since_us):
                samples[sample.pid].append(sample.smUtil)
        return {pid: fmean(each) for pid, each in samples.items() if fmean(each) >= nvml.BUSY_PERCENT}


@contextmanager
def server_gpus(tree: Tree) -> Iterator[ServerGpus]:
    """NVML stays initialised meanwhile, so that asking it at the window's end does not delay the stop."""
    handles: nvml.Handles = {}
    with ExitStack() as stack:
        with suppress(Unknown):
            stack.enter_context(nvml.initialised())
            handles = nvml.list_gpus()[0]
        yield ServerGpus(tree, handles)
