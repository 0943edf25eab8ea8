"""Processes, through /proc alone.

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

from nsyspipe.servers.titles import Title, read_title

UNTITLED_WORKER = re.compile(r"mpi4py\.futures|multiprocessing\.spawn")
TCP_ESTABLISHED, TCP_LISTEN = "01", "0A"

Endpoint = tuple[str, int]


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

    def _sockets(self) -> Iterator[tuple[str, Endpoint, Endpoint]]:
        """The state and the two ends of each of its TCP sockets in our network namespace, IPv4 first."""
        files = set()
        with suppress(OSError):
            for link in Path(f"/proc/{self.pid}/fd").iterdir():
                with suppress(OSError):
                    files.add(str(link.readlink()))
        for table in ("net/tcp", "net/tcp6"):
            for row in map(str.split, _read("self", table).splitlines()[1:]):
                if f"socket:[{row[9]}]" in files:
                    yield row[3], _endpoint(row[1]), _endpoint(row[2])

    def listening(self) -> dict[int, str]:
        """The URL of each TCP port that it listens on."""
        urls: dict[int, str] = {}
        for state, (address, port), _ in self._sockets():
            if state == TCP_LISTEN:
                host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
                urls.setdefault(port, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        return urls

    def connections(self) -> set[tuple[Endpoint, Endpoint]]:
        """Its own end and the far one."""
        return {(near, far) for state, near, far in self._sockets() if state == TCP_ESTABLISHED}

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

    def _thread_stats(self, name_prefix: str) -> list[list[str]]:
        stats = (
            _read(self.pid, f"task/{task.name}/stat") for task in Path(f"/proc/{self.pid}/task").glob("*")
        )
        return [stat.rpartition(") ")[2].split() for stat in stats if f"({name_prefix}" in stat]

    def cpu_ticks(self, thread_prefix: str) -> int:
        """The CPU time of its threads with such a name."""
        return sum(int(fields[11]) + int(fields[12]) for fields in self._thread_stats(thread_prefix))

    def thread_states(self, thread_prefix: str) -> set[str]:
        return {fields[0] for fields in self._thread_stats(thread_prefix)}

    def ancestry(self) -> Iterator["Process"]:
        """Itself, then its parent, and so on."""
        process: Process | None = self
        while process:
            yield process
            process = read_process(process.parent)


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


def _endpoint(written: str) -> Endpoint:
    words, port = written.split(":")  # the address is in 32-bit words of the machine's order
    packed = (int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", words))
    address = ipaddress.ip_address(b"".join(packed))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)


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


def all_processes() -> list[Process]:
    return list(filter(None, map(read_process, sorted(all_pids()))))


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
