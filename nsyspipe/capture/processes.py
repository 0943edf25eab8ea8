"""From any pid of a server to its process tree and its ranks, through /proc alone.

NVML is of no use for this: inside a container its pids may be the host's.
"""

import ipaddress
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import known_servers
from nsyspipe.servers.titles import Title, read_title
from nsyspipe.trace.manifest import RankProcess

UNTITLED_WORKER = re.compile(r"mpi4py\.futures|multiprocessing\.spawn")
CHILD_COMMAND = re.compile(
    r"^\S+::\S|from multiprocessing\.|mpi4py\.futures\.server|compile_worker|^(\S*/)?(prted?|orted)( |$)"
)
RANK_LAUNCHER = re.compile(r"(^|[/ ])(torchrun|torch\.distributed\.run|mpirun|mpiexec|prterun)( |$)")
NSYS_COMMAND = re.compile(r"(\S*/)?nsys(-launcher)?( |$)")
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")
TCP_LISTEN = "0A"


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    uid: int
    gid: int
    arguments: tuple[str, ...]

    @property
    def command(self) -> str:
        return " ".join(self.arguments).strip()

    @property
    def title(self) -> Title:
        """Of its title, command, script or module alone, so that a model's path cannot pass for a server."""
        first, *rest = self.arguments
        if not re.fullmatch(r"python[\d.]*t?", Path(first).name):
            return read_title(Path(first).name)
        for before, word in zip(["", *rest], rest, strict=False):
            if not word.startswith("-") and before not in ("-X", "-W"):
                return read_title(word if before == "-c" else Path(word).name)
        return read_title("")

    @property
    def is_worker(self) -> bool:
        return self.title.role in ("rank", "engine") or bool(UNTITLED_WORKER.search(self.title.text))

    def path(self, seen_by_it: str) -> Path:
        """A path of the process's, as we reach it: it may have another root and working folder."""
        if seen_by_it.startswith("/"):
            return Path(f"/proc/{self.pid}/root{seen_by_it}")
        return Path(f"/proc/{self.pid}/cwd", seen_by_it)

    def shares_namespace(self, kind: str) -> bool:
        """Raises PermissionError if the process may not be inspected."""
        with suppress(FileNotFoundError):
            return Path(f"/proc/{self.pid}/ns/{kind}").readlink() == Path(f"/proc/self/ns/{kind}").readlink()
        return True

    def listening(self) -> dict[int, str]:
        """The URL of each TCP port that the process listens on in our network namespace, IPv4 first."""
        urls: dict[int, str] = {}
        files = set()
        for link in Path(f"/proc/{self.pid}/fd").glob("*"):
            with suppress(OSError):
                files.add(str(link.readlink()))
        for table in ("net/tcp", "net/tcp6"):
            for row in map(str.split, _read("self", table).splitlines()[1:]):
                if row[3] == TCP_LISTEN and f"socket:[{row[9]}]" in files:
                    words, port = row[1].split(":")  # the address is in 32-bit words of the machine's order
                    packed = (int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", words))
                    address = ipaddress.ip_address(b"".join(packed))
                    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(str(address), str(address))
                    host = host if address.version == 4 else f"[{host}]"
                    urls.setdefault(int(port, 16), f"http://{host}:{int(port, 16)}")
        return urls

    def environment(self) -> dict[str, str]:
        """What the process started with. One that renames itself overwrites most of it."""
        entries = (entry.partition("=") for entry in _read(self.pid, "environ").split("\0"))
        return {name: value for name, equals, value in entries if name and equals}

    def started(self) -> float:
        """By the wall clock. 0 if it has ended."""
        if not (fields := _stat(self.pid)):
            return 0
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + int(fields[19]) / _tick_rate()

    def variable(self, name: str) -> str | None:
        return self.environment().get(name)

    def mapped_files(self) -> set[str]:
        return set(re.findall(r" (/.*)", _read(self.pid, "maps")))

    def uses_gpu(self) -> bool:
        """Whether it has a CUDA context. Opening the devices proves nothing: counting GPUs does that."""
        return "/dev/nvidia-uvm" in self.mapped_files()

    def has_gil(self) -> bool:
        """Whether it runs a Python that has one. A free-threaded one's files are named python3.13t."""
        return any(re.search(r"python3\.\d+(?![\dt])", file) for file in self.mapped_files())

    def cpu_ticks(self, thread_prefix: str) -> int:
        """The CPU time of its threads with such a name."""
        stats = (
            _read(self.pid, f"task/{task.name}/stat") for task in Path(f"/proc/{self.pid}/task").glob("*")
        )
        named = (stat.rpartition(") ")[2].split() for stat in stats if f"({thread_prefix}" in stat)
        return sum(int(fields[11]) + int(fields[12]) for fields in named)

    def ancestry(self) -> Iterator["Process"]:
        """Itself, then its parent, and so on."""
        process: Process | None = self
        while process:
            yield process
            process = read_process(process.parent)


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


def is_suspended(pid: int) -> bool:
    return "\nState:\tT" in _read(pid, "status")


def start_helper(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Run one of our modules where the terminal's signals cannot reach it."""
    return subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        cwd=Path(__file__).parents[2],  # `-m` imports from there first, so it must not be the user's folder
        start_new_session=True,
        **options,
    )


def _read(pid: int | str, name: str) -> str:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def _stat(pid: int) -> list[str]:
    """The fields after the name, which can hold any character."""
    return _read(pid, "stat").rpartition(") ")[2].split()


def _tick_rate() -> int:
    return os.sysconf("SC_CLK_TCK")


def all_pids() -> list[int]:
    return [int(path.name) for path in Path("/proc").iterdir() if path.name.isdecimal()]


def cpu_seconds(pid: int) -> float:
    return sum(map(int, _stat(pid)[11:13])) / _tick_rate()


def read_status(pid: int) -> dict[str, str]:
    return dict(re.findall(r"^(\w+):\s*(.*)$", _read(pid, "status"), re.MULTILINE))


def read_process(pid: int) -> Process | None:
    """None if it has ended. A thread's id gives its process."""
    status = read_status(pid)
    if not status or status["State"].startswith(("Z", "X")):
        return None
    uid, gid = (int(status[key].split()[1]) for key in ("Uid", "Gid"))
    arguments = tuple(_read(pid, "cmdline").rstrip("\0").split("\0"))
    return Process(int(status["Tgid"]), int(status["PPid"]), uid, gid, arguments)


def descendants(root: Process) -> list[Process]:
    """`root` and all below it, parents first."""
    children: dict[int, list[int]] = {}
    for pid in all_pids():
        if fields := _stat(pid):
            children.setdefault(int(fields[1]), []).append(pid)
    below, level = [], [root.pid]
    while level := sorted(child for pid in level for child in children.pop(pid, ())):
        below += level
    return [root, *filter(None, (read_process(pid) for pid in below if pid != os.getpid()))]


def _server_root(process: Process) -> Process:
    """Climb for as long as the process is plainly some other's worker."""
    while (parent := read_process(process.parent)) and not NSYS_COMMAND.match(parent.command):
        is_worker = (
            process.is_worker
            or CHILD_COMMAND.search(process.command)
            or RANK_LAUNCHER.search(parent.command)
            or process.arguments == parent.arguments
        )
        # Pid 1 is the server itself in many containers, but elsewhere it is just where orphans go.
        may_serve = parent.pid != 1 or any(name in parent.command for name in ("python", *known_servers()))
        if not (is_worker and may_serve):
            break
        process = parent
    return process


def _titled_ranks(processes: list[Process]) -> list[RankProcess]:
    titled = [p for p in processes if p.title.role == "rank"]
    titled = titled or [p for p in processes if p.title.role == "engine"]
    titled.sort(key=lambda p: p.title.position)
    # The second node of a large server has TP8 to TP15. With other kinds of parallelism TP numbers repeat.
    numbers = [number for p in titled if (number := p.title.rank) is not None]
    if len(set(numbers)) != len(titled):
        numbers = list(range(len(titled)))
    return [RankProcess(n, p.pid, p.title.text) for n, p in zip(numbers, titled, strict=True)]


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
    processes = descendants(_server_root(given))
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
    roots = {_server_root(by_pid[rank.pid]) for rank in ranks}
    if len(roots) > 1 and any(rank.title for rank in ranks):
        listed = ", ".join(map(str, sorted(root.pid for root in roots)))
        raise NsyspipeError(f"pid {pid} runs several servers: pids {listed}. Give one of those.")
    if len(roots) == 1:
        by_pid = {process.pid: process for process in descendants(roots.pop())}
    gpu_pids = [rank.pid for rank in ranks] + [p.pid for p in on_gpu if p.pid in by_pid]
    return Tree(by_pid, ranks, certain, list(dict.fromkeys(gpu_pids)))
