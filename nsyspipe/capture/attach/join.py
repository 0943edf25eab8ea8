"""Putting a running server under nsys, which has no command for it.

A placeholder is launched under nsys to make a session. The variables that nsys gives it are set in each rank,
and the rank then calls the entry point that the CUDA driver would have called at start-up. NVIDIA documents
none of this.
"""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from nsyspipe.capture.attach import agent
from nsyspipe.capture.folders import make_scratch, owner_of, temp_folder
from nsyspipe.capture.processes import Process, descendants, read_process
from nsyspipe.capture.session import Session, launch_flags
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.nsys import Outcome, as_user

PROFILER_VARIABLE = re.compile(r"(QUADD|NSYS_|CUPTI|TRACE_START|\w*INJECTION)\w*$")
# It lasts as long as the ranks do, and the session ends with it.
PLACEHOLDER = 'for pid; do tail --pid="$pid" -f /dev/null; done'
# `nsys launch` can return before its helpers have written their last files, and such a file makes `rm` fail.
THEN_TIDY_UP = 'trap : TERM; "$@"; for _ in 1 2 3 4 5; do rm -rf "$TMPDIR" && break; sleep 1; done'
SESSION_SECONDS = 30
ATTACH_SECONDS = 60


def open_session(nsys: Path, ranks: Sequence[Process]) -> tuple[Session, dict[str, str]]:
    """A session that outlives this command and this login, and the variables that join a process to it."""
    owner = owner_of(ranks[0])
    launch = [str(nsys), "launch", f"--session-new=attached-{ranks[0].pid}", *launch_flags(nsys)]
    placeholder = ["/bin/sh", "-c", PLACEHOLDER, "placeholder", *(str(rank.pid) for rank in ranks)]
    # A folder of its own: when a session ends, nsys deletes the files of other versions' sessions beside it.
    temp = make_scratch(temp_folder(ranks[0]), owner)
    environment = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        launcher = subprocess.Popen(
            ["/bin/sh", "-c", THEN_TIDY_UP, "session", *launch, *placeholder],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**environment, "TMPDIR": str(temp)},
            start_new_session=True,
            **{"cwd": "/", **as_user(owner)},
        )
        deadline, variables = time.monotonic() + SESSION_SECONDS, {}
        try:
            while not (variables := _placeholder_variables(launcher.pid)):
                if time.monotonic() > deadline or launcher.poll() is not None:
                    log.seek(0)
                    said = Outcome(launcher.returncode, log.read()).last_words
                    raise NsyspipeError(f"`nsys launch` made no session: {said}")
                time.sleep(0.05)
        finally:
            if not variables:
                with suppress(ProcessLookupError):
                    os.killpg(launcher.pid, signal.SIGTERM)
    return Session(nsys, variables["NSYS_PROFILING_SESSION_ID"], temp, owner), variables


def _placeholder_variables(launcher_pid: int) -> dict[str, str]:
    launcher = read_process(launcher_pid)
    for process in descendants(launcher) if launcher else ():
        variables = process.environment() if process.arguments[:3] == ("/bin/sh", "-c", PLACEHOLDER) else {}
        if "CUDA_INJECTION64_PATH" in variables:
            return {name: value for name, value in variables.items() if PROFILER_VARIABLE.match(name)}
    return {}


def discard_session(session: Session) -> None:
    """Only for a session from `open_session` that no rank has joined: this ends the session's program."""
    session.run("shutdown", f"--session={session.id}", "--kill=sigkill")


def attach(pids: Sequence[int], variables: Mapping[str, str]) -> dict[int, str]:
    """Start the profiler in processes that have the agent. Returns why not, for each where that failed."""
    with ThreadPoolExecutor(max(len(pids), 1)) as pool:
        answers = list(pool.map(lambda pid: agent.attach(pid, variables, ATTACH_SECONDS), pids))
    return {
        pid: "nsys's library refused to start"
        if answer
        else "it ended or fell silent while nsys's library started"
        for pid, answer in zip(pids, answers, strict=True)
        if not answer or answer.profiler != "attached"
    }
