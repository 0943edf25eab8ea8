"""A call that is always undone, such as a pause, even if we are killed before we can undo it.

A process in a session of its own makes both calls. It undoes the first when its standard input closes,
which our death does too, or when its time runs out.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

import nsyspipe
from nsyspipe.capture.server.client import Client, NoAnswer
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.routes import Call, Reply

DISMISS = b"w"


class CleanupGuard:
    """Inside the block `reply` is the answer to `do`; after it, `undone` is the outcome of `undo`."""

    def __init__(self, client: Client, do: Call, undo: Call, *, limit_s: float, attempts: int = 1) -> None:
        self._client, self._undo = client, undo
        self._job = client, do, undo, limit_s, attempts
        self.undone: Reply | NoAnswer | None = None

    def __enter__(self) -> "CleanupGuard":
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=Path(nsyspipe.__file__).parent.parent,
            start_new_session=True,
        )
        self._pipe = cast(IO[bytes], self._process.stdin)
        try:
            # Through a pipe, since a command line would show the keys to everyone.
            pickle.dump(self._job, self._pipe)
            self._pipe.flush()
            outcome = self._outcome()
            if not isinstance(outcome, Reply):
                raise outcome or NsyspipeError("the process that guards the server's state failed to start.")
        except BaseException:
            self._close_pipes()
            raise
        self.reply = outcome
        return self

    def dismiss(self) -> None:
        """The server has undone it by itself."""
        with suppress(BrokenPipeError):
            os.write(self._pipe.fileno(), DISMISS)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._pipe.close()
            # After Ctrl-C the guard finishes alone: its call may take minutes.
            if kind is None or issubclass(kind, Exception):
                self.undone = self._outcome()
                if self._process.wait() and self.undone is None:
                    self.undone = _attempt(self._client, self._undo)
        finally:
            self._close_pipes()

    def _close_pipes(self) -> None:
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()

    def _outcome(self) -> Reply | NoAnswer | None:
        with suppress(EOFError):
            return cast(Reply | NoAnswer, pickle.load(cast(IO[bytes], self._process.stdout)))
        return None


def _attempt(client: Client, call: Call) -> Reply | NoAnswer:
    try:
        return client.call(call)
    except NoAnswer as error:
        return error


def _report(outcome: Reply | NoAnswer) -> None:
    with suppress(BrokenPipeError), open(1, "wb", closefd=False) as parent:
        pickle.dump(outcome, parent)


def main() -> None:
    woken, wake = os.pipe()
    for ending in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda *_: os.write(wake, b"!"))
    client, do, undo, limit_s, attempts = pickle.load(sys.stdin.buffer)
    outcome = _attempt(client, do)
    _report(outcome)
    # A call that got no answer may yet have been obeyed. One that was refused was not.
    if isinstance(outcome, Reply) and outcome.status != 200:
        return
    if 0 in select.select([0, woken], [], [], limit_s)[0] and os.read(0, 1) == DISMISS:
        return
    for attempt in range(attempts):
        time.sleep(attempt)
        outcome = _attempt(client, undo)
        if isinstance(outcome, Reply) and outcome.status == 200:
            break
    _report(outcome)
