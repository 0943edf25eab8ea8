"""From any pid of a server to its processes and its ranks."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from nsyspipe.capture.processes import Process, all_processes, descendants, read_process
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import known_servers
from nsyspipe.trace.manifest import RankProcess

CHILD_COMMAND = re.compile(
    r"^\S+::\S|from multiprocessing\.|mpi4py\.futures\.server|compile_worker|^(\S*/)?(prted?|orted)( |$)"
)
RANK_LAUNCHER = re.compile(r"(^|[/ ])(torchrun|torch\.distributed\.run|mpirun|mpiexec|prterun)( |$)")
# These start a server's processes, and are no part of it.
HOST_COMMAND = re.compile(r"(\S*/)?(nsys(-launcher)?|raylet)( |$)")
# A server that is pid 1 of its container adopts nsys's agent, which has a TCP port, and our session.
ORPHAN_OF_OURS = re.compile(r"nsys (--start-agent|launch --session-new=attached-\d)")
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")


@dataclass(frozen=True)
class Tree:
    processes: dict[int, Process]  # parents first
    ranks: list[RankProcess]
    ranks_are_certain: bool  # if not, they are just the processes with a CUDA context, and some may be idle
    gpu_pids: list[int]  # the ranks, and whatever else could launch a kernel

    @property
    def root(self) -> Process:
        return next(iter(self.processes.values()))

    @property
    def rank_processes(self) -> list[Process]:
        return [self.processes[rank.pid] for rank in self.ranks]

    def describe(self, pid: int) -> str:
        return next((f"rank {r.rank} (pid {pid})" for r in self.ranks if r.pid == pid), f"pid {pid}")


class Families:
    """Which processes belong together: parents and children, and Ray's actors with whoever drives them."""

    def root_of(self, process: Process) -> Process:
        """Climb for as long as the process is plainly some other's worker."""
        if _is_actor(process):
            process = self._drivers.get(process, process)
        while (parent := read_process(process.parent)) and not HOST_COMMAND.match(parent.command):
            is_worker = (
                process.is_worker
                or CHILD_COMMAND.search(process.command)
                or RANK_LAUNCHER.search(parent.command)
                or process.arguments == parent.arguments
            )
            # Pid 1 is the server itself in many containers, but elsewhere it is just where orphans go.
            may_serve = parent.pid != 1 or any(
                name in parent.command for name in ("python", *known_servers())
            )
            if not (is_worker and may_serve):
                break
            process = parent
        return process

    def members(self, root: Process) -> list[Process]:
        below = descendants(root)
        adopted = {each for p in below if ORPHAN_OF_OURS.search(p.command) for each in descendants(p)}
        below = [process for process in below if process not in adopted or process == root]
        actors = [actor for actor, driver in self._drivers.items() if driver in below]
        return list(dict.fromkeys([*below, *(each for actor in actors for each in descendants(actor))]))

    @cached_property
    def _drivers(self) -> dict[Process, Process]:
        """Ray's actors are children of the node's raylet, which may host several servers.

        So an actor belongs to the server process that is the fewest TCP connections away. On a node that has
        none, it belongs with the actors that it is connected to.
        """
        titled = [process for process in all_processes() if process.title.role]
        if not (unowned := [process for process in titled if _is_actor(process)]):
            return {}
        ends = {process: process.connections() for process in titled}
        drivers = {process: process for process in titled if not _is_actor(process)}
        while unowned:
            reached = {
                actor: driver
                for actor in unowned
                for peer, driver in drivers.items()
                if any((far, near) in ends[peer] for near, far in ends[actor])
            }
            drivers |= reached or {unowned[0]: unowned[0]}
            unowned = [actor for actor in unowned if actor not in drivers]
        return {actor: driver for actor, driver in drivers.items() if _is_actor(actor)}


def _is_actor(process: Process) -> bool:
    return bool(process.title.role) and process.title.text.startswith("ray::")


def _replica(process: Process) -> int:
    """Where replicas share nothing, vLLM numbers the engine and not its workers."""
    return next((n for each in process.ancestry() if (n := each.title.replica) is not None), 0)


def _titled_ranks(processes: list[Process]) -> list[RankProcess]:
    titled = [p for p in processes if p.title.role == "rank"]
    titled = titled or [p for p in processes if p.title.role == "engine"]
    titled.sort(key=lambda p: (_replica(p), p.title.position, p.pid))
    # The second node of a large server has TP8 to TP15. With other kinds of parallelism TP numbers repeat.
    numbers = [number for p in titled if (number := p.title.rank) is not None]
    if len(set(numbers)) != len(titled):
        numbers = list(range(len(titled)))
    return [RankProcess(n, p.pid, p.title.text, _replica(p)) for n, p in zip(numbers, titled, strict=True)]


def _numbered_ranks(processes: list[Process]) -> list[RankProcess]:
    for name in RANK_VARIABLES:
        pids: dict[int, int] = {}
        for process in processes:
            with suppress(ValueError):
                pids[int(process.variable(name) or "")] = process.pid  # a child does the work, if both match
        if len(pids) > 1:
            return [RankProcess(number, pid) for number, pid in sorted(pids.items())]
    return []


def find_tree(pid: int) -> Tree:
    given = read_process(pid)
    if given is None:
        raise NsyspipeError(
            f"there is no process {pid}. Take the pid from `ps` where the server runs: "
            "inside a container, nvidia-smi may show the host's pids."
        )
    if os.geteuid() not in (0, given.uid):
        raise NsyspipeError(
            f"pid {pid} belongs to user {given.uid}. Run nsyspipe as that user, or with sudo."
        )
    families = Families()
    processes = families.members(families.root_of(given))
    on_gpu = [process for process in processes if process.uses_gpu()]
    ranks = _titled_ranks(processes) or _numbered_ranks(on_gpu)
    certain = bool(ranks)
    ranks = ranks or [RankProcess(number, process.pid) for number, process in enumerate(on_gpu)]
    if not ranks:
        raise NsyspipeError(
            f"neither pid {pid} nor any process below it uses a GPU. "
            "Give the pid of the server or of one of its workers, once it has loaded its model."
        )
    by_pid = {process.pid: process for process in processes}
    roots = {families.root_of(by_pid[rank.pid]) for rank in ranks}
    if len(roots) > 1 and any(rank.title for rank in ranks):
        listed = ", ".join(map(str, sorted(root.pid for root in roots)))
        raise NsyspipeError(f"pid {pid} runs several servers: pids {listed}. Give one of those.")
    if len(roots) == 1:
        by_pid = {process.pid: process for process in families.members(roots.pop())}
    gpu_pids = [rank.pid for rank in ranks] + [p.pid for p in on_gpu if p.pid in by_pid]
    return Tree(by_pid, ranks, certain, list(dict.fromkeys(gpu_pids)))
