"""The HTTP process's handle on the ranks of one replica."""

import itertools
import multiprocessing
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path
from queue import SimpleQueue

from nsyspipe.errors import NsyspipeError
from nsyspipe.refserver.messages import Abort, Command, Report
from nsyspipe.refserver.settings import Settings, Shape
from nsyspipe.refserver.worker import run_rank

Answers = SimpleQueue[int | str]


class Ranks:
    def __init__(self, settings: Settings, shape: Shape, store: Path, replica: int) -> None:
        spawn = multiprocessing.get_context("spawn")
        pipes = [spawn.Pipe() for _ in range(settings.tp)]
        self._leader, *followers = (upper for upper, _ in pipes)
        self._processes = [
            spawn.Process(
                target=run_rank,
                args=(settings, shape, replica, rank, store, lower, [] if rank else followers),
            )
            for rank, (_, lower) in enumerate(pipes)
        ]
        self._ids = itertools.count()
        self._sending = threading.Lock()
        self._listeners: dict[int, Answers] = {}
        self.report = Report([], 0, 0)
        for process in self._processes:
            process.start()

    def wait_ready(self) -> None:
        if self._leader not in wait([self._leader, *(process.sentinel for process in self._processes)]):
            raise NsyspipeError("a rank failed to start: its error is above.")

    def start_relay(self) -> list[int]:
        """Returns what becomes ready when a rank ends."""
        threading.Thread(target=self._relay, daemon=True).start()
        return [process.sentinel for process in self._processes]

    def _relay(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.report = self._leader.recv()
                for request_id, answer in self.report.answers:
                    if listener := self._listeners.get(request_id):
                        listener.put(answer)

    def send(self, command: Command) -> None:
        with self._sending:
            self._leader.send(command)

    @contextmanager
    def request(self) -> Iterator[tuple[int, Answers]]:
        """An id for a command, and the queue of its answers. What is unfinished at the end is aborted."""
        request_id = next(self._ids)
        self._listeners[request_id] = answers = Answers()
        try:
            yield request_id, answers
        finally:
            del self._listeners[request_id]
            self.send(Abort(request_id))

    def abort_all(self) -> None:
        for listener in list(self._listeners.values()):
            listener.put("Aborted")

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
