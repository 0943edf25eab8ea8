"""The watchdog starts and stops a recording: `python -m nsyspipe.capture.stop.watchdog FD`.

It has no terminal and ignores the usual signals. It stops the recording, safely, when the command asks it to,
when the command is gone or suspended, or at a time limit. So Ctrl-C, Ctrl-Z, a lost login and SIGKILL all
take the path that every capture takes.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

from nsyspipe.capture.folders import deliver, hand_to_sudo_user, make_scratch
from nsyspipe.capture.processes import is_suspended, start_helper
from nsyspipe.capture.session import RECORDING, Session, StartTimedOut
from nsyspipe.capture.stop.safely import StillRecording, Stopped, StopPlan, start_safely, stop_safely
from nsyspipe.errors import NsyspipeError
from nsyspipe.trace.manifest import Manifest, write_manifest

REPORT_STEM = "trace"
LAST_REPORT_SECONDS = 30


@dataclass(frozen=True)
class Job:
    session: Session
    stop: StopPlan
    temp: Path
    folder: Path
    manifest: Manifest
    limit_seconds: float


def _window_prefix(session: Session) -> str:
    return f"nsyspipe-window-{session.id}-"


def abandoned_windows(session: Session, temp: Path) -> list[Path]:
    """A window's scratch folder lasts as long as its recording, and so shows that the recording is ours."""
    return list(temp.glob(_window_prefix(session) + "*"))


class Watchdog:
    """The command's end of the connection."""

    def __init__(self, lock: socket.socket) -> None:
        self._lock = lock
        self._connection: Connection | None = None
        self._outcome: Stopped | NsyspipeError | None = None
        self._held_seconds: float | None = None

    def start(self, job: Job) -> float | None:
        """Returns for how long the ranks were held, if they were."""
        self._job = job
        ours, theirs = socket.socketpair()
        connection = Connection(ours.detach())
        with theirs:
            files = (theirs.fileno(), self._lock.fileno())
            self._process = start_helper(__name__, str(files[0]), stderr=subprocess.DEVNULL, pass_fds=files)
        connection.send(self._job)
        self._connection = connection
        self._receive(connection)
        if isinstance(self._outcome, NsyspipeError):
            self._process.wait()
            raise self._outcome
        return self._held_seconds

    def _receive(self, connection: Connection) -> None:
        """Needs no time limit, because each thing that the watchdog does has one."""
        try:
            if isinstance(message := connection.recv(), Stopped | NsyspipeError):
                self._outcome = message
            else:
                self._held_seconds = message
        except (EOFError, ConnectionError):
            self._process.wait()
            windows = abandoned_windows(self._job.session, self._job.temp)
            self._outcome = NsyspipeError("the recording's watchdog process was killed.")
            if windows and self._job.session.state() == RECORDING:
                self._outcome = _stop_and_save(self._job, windows[0])

    @property
    def recording(self) -> bool:
        return self._connection is not None and self._outcome is None

    def finish(self) -> Stopped | NsyspipeError:
        """Stop the recording and wait for its report."""
        assert self._connection
        with suppress(OSError):
            self._connection.send("stop")
        while self._outcome is None:
            self._receive(self._connection)
        self._process.wait()
        return self._outcome


def _record(job: Job, command: Connection) -> Stopped | NsyspipeError:
    session = job.session
    if abandoned := abandoned_windows(session, job.temp):
        if session.state() == RECORDING:
            stop_safely(session, job.stop).report.unlink()
        for folder in abandoned:
            shutil.rmtree(folder, ignore_errors=True)
    scratch = make_scratch(job.temp, session.owner, _window_prefix(session))
    try:
        held_seconds = start_safely(session, job.stop, scratch / REPORT_STEM)
    except NsyspipeError as error:
        # A start that ran out of time may have worked. One that was refused found somebody else's recording.
        if isinstance(error, StartTimedOut) and session.state() == RECORDING:
            stop_safely(session, job.stop)
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    cut_short = None
    with suppress(OSError):
        command.send(held_seconds)
        cut_short = _await_command(command, job.limit_seconds)
    outcome = _stop_and_save(job, scratch)
    if cut_short and isinstance(outcome, Stopped):
        return NsyspipeError(f"the recording was stopped early, because {cut_short}.")
    return outcome


def _await_command(command: Connection, limit_seconds: float) -> str | None:
    """Until it asks for the stop or ends. Returns why not, if it does neither."""
    deadline = time.monotonic() + limit_seconds
    while not command.poll(0.1):
        if is_suspended(os.getppid()):
            return "the command was suspended"
        if time.monotonic() > deadline:
            return f"the window had not ended after {limit_seconds:.0f} s"
    return None


def _stop_and_save(job: Job, scratch: Path) -> Stopped | NsyspipeError:
    outcome: Stopped | NsyspipeError
    try:
        outcome = stop_safely(job.session, job.stop)
    except StillRecording as error:
        return error
    except NsyspipeError as error:
        outcome = error
    report = outcome.report if isinstance(outcome, Stopped) else _last_report(job, scratch)
    if report:
        target = job.folder / f"{REPORT_STEM}{report.suffix}"
        way = outcome.way if isinstance(outcome, Stopped) else None
        manifest = replace(job.manifest, traces=[target.name], stop=way)
        try:
            deliver(report, target)
            write_manifest(job.folder, manifest)
        except (NsyspipeError, OSError) as error:
            kept = keep_report(report, job.temp, manifest)
            outcome = NsyspipeError(f"{error}\nThe report is not lost: it is in {kept}.")
        report.unlink(missing_ok=True)  # nsys may have put it outside the scratch folder
        hand_to_sudo_user(job.folder)
        outcome = replace(outcome, report=target) if isinstance(outcome, Stopped) else outcome
    shutil.rmtree(scratch, ignore_errors=True)
    return outcome


def keep_report(report: Path, temp: Path, manifest: Manifest | None = None) -> Path:
    """Move a report that has no capture folder to where no later capture tidies up. Returns that folder."""
    folder = make_scratch(temp, None, "nsyspipe-kept-")
    kept = folder / f"{REPORT_STEM}{report.suffix}"
    shutil.move(report, kept)
    if manifest:
        with suppress(NsyspipeError):  # the disk may be the one that is full
            write_manifest(folder, replace(manifest, traces=[kept.name]))
    hand_to_sudo_user(folder)
    return folder


def _last_report(job: Job, scratch: Path) -> Path | None:
    """When the server ends, nsys stops by itself, writes the report and closes the session."""
    deadline = time.monotonic() + LAST_REPORT_SECONDS
    with suppress(NsyspipeError):  # the session's folder goes with it
        while not job.stop.server_is_alive and job.session.state() and time.monotonic() < deadline:
            time.sleep(0.2)
    return next(scratch.glob("*.nsys-rep"), None)


def main() -> None:
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: None)  # nsys would inherit SIG_IGN
    command = Connection(int(sys.argv[1]))
    try:
        outcome = _record(command.recv(), command)
    except NsyspipeError as error:
        outcome = error
    with suppress(OSError):
        command.send(outcome)


if __name__ == "__main__":
    main()
