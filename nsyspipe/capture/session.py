"""An nsys session: finding it, and starting and stopping it without trusting nsys's exit codes."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nsyspipe.capture.folders import Owner, owner_of
from nsyspipe.capture.processes import Process, read_process
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.nsys import Command, Outcome, find_nsys, run_nsys

INJECTION_LIBRARY = "libToolsInjection64.so"
EVENT_FILE = re.compile(r"/injection_\d+_\d+_storage\.dat")
SESSION_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "NSYS_AGENT_TMP_DIR")
READY_STATES = ("Launched", "DelayedCollection", "StartRange")
RECORDING = "Collection"
SETTLING_THREADS, STARTING_THREAD = "[NSys", "[NSys Comms]"
HANDLER_SECONDS, CALM_CHECKS = 2, 3
SETTLE_SECONDS, MAX_SETTLE_SECONDS = 0.3, 8
QUICK_SECONDS = 20
FLUSH_SECONDS = 45  # nsys itself gives up on a process after 30
REPORT_SECONDS = 600


class StartTimedOut(NsyspipeError):
    pass


@dataclass(frozen=True)
class Session:
    nsys: Path
    id: str
    temp: Path  # sessions are registered here: nsys sees none under another TMPDIR
    owner: Owner

    @property
    def folder(self) -> Path:
        return self.temp / f"nvidia/nsight_systems/quadd_session_{self.id}"

    def command(self, *arguments: str) -> Command:
        return Command(self.nsys, arguments, {"TMPDIR": str(self.temp)}, self.owner)

    def run(self, *arguments: str) -> Outcome:
        with self.command(*arguments) as command:
            return command.finish(QUICK_SECONDS)

    def state(self) -> str | None:
        """None if this nsys knows no such session, or one without a program."""
        listing = self.run("sessions", "list")
        if not self.temp.is_dir():  # an attached session takes its folder along, perhaps just now
            return None
        if listing.status != 0:
            raise NsyspipeError(f"`nsys sessions list` failed: {listing.last_words}")
        rows = (line.split() for line in listing.output.splitlines())
        return next((row[2] for row in rows if len(row) > 3 and row[0] == self.id and row[3] != "0"), None)

    def start(
        self, report: Path, pids: Sequence[int], quiet: AbstractContextManager[object] | None = None
    ) -> None:
        """`quiet` is entered for as long as nsys takes to turn CUPTI on in the processes."""
        # Given an unknown id, `start` makes a new, empty session and reports success.
        if (state := self.state()) not in READY_STATES:
            raise NsyspipeError(f"nsys session {self.id} cannot start: it is {state or 'gone'}.")
        processes = [process for pid in pids if (process := read_process(pid))]
        output = str(report).replace("%", "%%")
        gpu_only = ("--sample=none", "--cpuctxsw=none")
        with quiet or nullcontext():
            started = self.run("start", f"--session={self.id}", *gpu_only, "-o", output)
            if started.status == 0:
                _await_start_handlers(processes)
        if started.status is None:
            raise StartTimedOut(f"`nsys start` gave no answer in {QUICK_SECONDS} s.")
        if started.status != 0 or self.state() != RECORDING:
            raise NsyspipeError(f"`nsys start` did not begin to record: {started.last_words}")
        _await_cupti(processes)

    def stop(
        self,
        pids: Sequence[int] = (),
        release: Callable[[], object] = lambda: None,
        flush_seconds: float = FLUSH_SECONDS,
    ) -> Path:
        """Returns the report. Calls `release` as soon as nsys has done its work inside the processes.

        The last thing that it does there is to close the process's event file. The seconds that it then
        takes to read those files need nothing of the server.
        """
        files = [_event_file(pid) for pid in pids]
        with self.command("stop", f"--session={self.id}") as command:

            def generating() -> bool:
                return "Generating" in command.output()

            def closed() -> bool:
                return bool(files) and all(file and not _is_event_file(file) for file in files)

            done_inside = command.wait_until(lambda: closed() or generating(), flush_seconds)
            release()
            in_time = done_inside and command.wait_until(generating, flush_seconds)
            stopped = command.finish(REPORT_SECONDS if in_time else 0)
        # The report need not be where `start` asked for it, and `stop` exits with 0 when there is none.
        for line in stopped.output.partition("Generated:")[2].splitlines():
            if line.startswith("\t") and Path(line[1:]).is_file():
                return Path(line[1:])
        raise NsyspipeError(f"`nsys stop` made no report: {stopped.last_words}")


def _event_file(pid: int) -> Path | None:
    """The link in /proc to the file that the process records into."""
    with suppress(OSError):
        return next(filter(_is_event_file, Path(f"/proc/{pid}/fd").iterdir()), None)
    return None


def _is_event_file(link: Path) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return bool(EVENT_FILE.search(str(link.readlink())))
    return False


def _await_start_handlers(processes: Sequence[Process]) -> None:
    """In each process one thread opens the event file, turns CUPTI on, and sleeps again."""
    deadline, calm = time.monotonic() + HANDLER_SECONDS, 0
    unopened = [process for process in processes if process.thread_states(SETTLING_THREADS)]
    while calm < CALM_CHECKS and time.monotonic() < deadline:
        time.sleep(0.01)
        unopened = [process for process in unopened if not _event_file(process.pid)]
        awake = any(process.thread_states(STARTING_THREAD) - {"S"} for process in processes)
        calm = 0 if unopened or awake else calm + 1


def _await_cupti(processes: Sequence[Process]) -> None:
    """nsys's other threads can still be setting CUPTI up, for longer in a large process."""
    deadline, ticks = time.monotonic() + MAX_SETTLE_SECONDS, [-2] * len(processes)
    while time.monotonic() < deadline:
        before, ticks = ticks, [process.cpu_ticks(SETTLING_THREADS) for process in processes]
        if all(now - then <= 1 for then, now in zip(before, ticks, strict=True)):
            return
        time.sleep(SETTLE_SECONDS)


def injection_library(process: Process) -> Path | None:
    return next((Path(file) for file in process.mapped_files() if file.endswith(INJECTION_LIBRARY)), None)


def launch_variables(process: Process) -> dict[str, str]:
    """What nsys told a server that it launched. Renamed workers have lost it, but a parent has not."""
    for ancestor in process.ancestry():
        found = {name: value for name in SESSION_VARIABLES if (value := ancestor.variable(name))}
        if len(found) == len(SESSION_VARIABLES):
            return found
    return {}


def find_session(process: Process, library: Path, variables: Mapping[str, str]) -> Session:
    """Only the version of nsys that made a session can see it, and that lies beside the library."""
    session_id, temp = (variables[name] for name in SESSION_VARIABLES)
    if os.environ.get("NSYSPIPE_NSYS"):
        session = Session(find_nsys(), session_id, Path(temp), owner_of(process))
        if session.nsys.parent == library.parent or session.state():
            return session
    return Session(library.with_name("nsys"), session_id, Path(temp), owner_of(process))


@cache
def version(nsys: Path) -> str:
    outcome = run_nsys(nsys, ["--version"], QUICK_SECONDS)
    if outcome.status != 0 or not (match := re.search(r"Nsight Systems version (\S+)", outcome.output)):
        raise NsyspipeError(f"{nsys} is not a working nsys: {outcome.last_words}. Set NSYSPIPE_NSYS.")
    return match[1]


def launch_flags(nsys: Path) -> list[str]:
    """Where nsys offers `cuda-sw`, plain `cuda` means hardware tracing, which is reported to crash."""
    offered = run_nsys(nsys, ["launch", "--help"], QUICK_SECONDS).output
    cuda = "cuda-sw" if "'cuda-sw'" in offered else "cuda"
    return [f"--trace={cuda},nvtx", "--cuda-graph-trace=node"]
