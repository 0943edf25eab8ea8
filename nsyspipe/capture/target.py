"""The server to be captured: its processes, and how it stands with nsys."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nsyspipe.capture.attach import agent
from nsyspipe.capture.folders import temp_folder
from nsyspipe.capture.gpus import Gpus, read_gpus
from nsyspipe.capture.load.health import check_tokens_flow
from nsyspipe.capture.preflight import window_limit
from nsyspipe.capture.processes import Process, read_process
from nsyspipe.capture.server.discovery import find_server
from nsyspipe.capture.server.live import Server
from nsyspipe.capture.session import (
    Session,
    find_session,
    injection_library,
    launch_variables,
)
from nsyspipe.capture.tree import Tree
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.nsys import find_nsys


@dataclass(frozen=True)
class Target:
    tree: Tree
    server: Server
    gpus: Gpus
    agents: dict[int, agent.Status]  # by pid, for those that have one
    under_nsys: tuple[Process, Path] | None  # the first rank that has nsys's library, and that library

    @property
    def summary(self) -> str:
        server, ranks = self.server, len(self.tree.ranks)
        kind = (
            " ".join(filter(None, (server.type.title, server.version))) if server.type.name else "a program"
        )
        parts = [f"{kind} at pid {self.tree.root.pid}", server.model, f"{ranks} rank{'s' * (ranks > 1)}"]
        parts.append(f"{server.replicas} replicas" if server.replicas > 1 else None)
        return ", ".join(filter(None, parts))

    @property
    def variables(self) -> dict[str, str]:
        """Those that an earlier capture attached it with."""
        status = self.agents.get(self.under_nsys[0].pid) if self.under_nsys else None
        return status.variables if status else {}

    @property
    def launched(self) -> bool:
        return bool(self.under_nsys) and not self.variables

    @cached_property
    def session(self) -> Session | None:
        if self.under_nsys and (variables := self.variables or launch_variables(self.under_nsys[0])):
            return find_session(*self.under_nsys, variables)
        return None

    @property
    def first_rank(self) -> Process:
        return self.tree.rank_processes[0]

    @property
    def nsys(self) -> Path:
        return self.session.nsys if self.session else find_nsys()

    @property
    def temp(self) -> Path:
        return temp_folder(self.first_rank)

    def profiler_of(self, pid: int) -> str:
        return self.agents[pid].profiler if pid in self.agents else "absent"

    @property
    def to_attach(self) -> list[int]:
        return (
            [] if self.launched else [r.pid for r in self.tree.ranks if self.profiler_of(r.pid) == "absent"]
        )

    @property
    def to_hold(self) -> list[int]:
        """nsys traces the whole tree of a server that it launched."""
        return self.tree.gpu_pids if self.launched else [rank.pid for rank in self.tree.ranks]

    @property
    def has_window_limit(self) -> bool:
        library = next(filter(None, map(injection_library, self.tree.rank_processes)), None)
        return window_limit.is_exposed(self.server, len(self.tree.ranks)) and window_limit.can_hang(
            library.with_name("nsys") if library else self.nsys, self.gpus
        )


def find_target(tree: Tree, url: str | None) -> Target:
    agents = {pid: status for pid in tree.gpu_pids if (status := agent.status(pid))}
    loaded = (
        (process, library) for process in tree.rank_processes if (library := injection_library(process))
    )
    return Target(tree, find_server(list(tree.processes), url), read_gpus(), agents, next(loaded, None))


def health(target: Target) -> tuple[bool, str]:
    """Whether the server is well, as far as can be told, and a sentence that says so."""
    if dead := [target.tree.describe(rank.pid) for rank in target.tree.ranks if not read_process(rank.pid)]:
        return (
            False,
            f"The server is NOT well: {', '.join(dead)} {'has' if len(dead) == 1 else 'have'} ended.",
        )
    try:
        seconds = check_tokens_flow(target.server)
    except NsyspipeError as error:
        return False, f"The server is NOT well: {error}"
    if seconds is None:
        return True, "The server is running, but could not be asked for a token."
    return True, f"The server is well: it gave tokens in {seconds:.2f} s."
