"""Running a job on the recorders of all nodes: their progress, questions, meetings and files."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from nsyspipe.capture.folders import hand_to_sudo_user, make_private, only_capture_into, require_unused
from nsyspipe.capture.preflight.checks import Check
from nsyspipe.capture.remote.channel import INTERRUPTED, Message
from nsyspipe.capture.remote.connection import NSYS_VARIABLE, Connection
from nsyspipe.capture.remote.place import Place
from nsyspipe.capture.request import Progress, Request
from nsyspipe.capture.server.client import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE
from nsyspipe.capture.take import TakeFailed, Taken
from nsyspipe.errors import NsyspipeError
from nsyspipe.trace.nodes import joined_audit, node_folder

# The variables that the recorder gets, by their names here and there.
PASSED_ON = {
    API_KEY_VARIABLE: API_KEY_VARIABLE,
    ADMIN_KEY_VARIABLE: ADMIN_KEY_VARIABLE,
    NSYS_VARIABLE: "NSYSPIPE_NSYS",
}
ANOTHER_FAILED = "another node has failed."
NO_ANSWER = "the recorder gave no answer."
TIDY_SECONDS = 2  # for a thread whose connection has ended to remove the files that had half arrived


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: str | None = None
    health: str | None = None  # if the server has been touched


class Recorders:
    """They are started by the first job, and serve until the block ends. So a sweep logs in once."""

    def __init__(self, places: Sequence[Place], pids: Sequence[int | None]) -> None:
        self._places, self._pids = places, pids
        self._connections: list[Connection] = []

    def __enter__(self) -> "Recorders":
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as closing:
            for connection in self._connections:
                closing.callback(connection.close)

    def take(self, request: Request, progress: Progress) -> Taken:
        if request.via_torch and len(self._places) > 1:
            raise NsyspipeError("--via torch records one node. Leave it out, or name only the first node.")
        orders = []
        for index, pid in enumerate(self._pids):
            fields = asdict(replace(request, url=None) if index else request) | {"pid": pid}
            del fields["folder"]
            orders.append({"request": fields})
        with only_capture_into(request.folder):
            require_unused(request.folder)
            try:
                outcomes = self._run("take", orders, progress, request.folder, request.sampling)
            finally:
                for node in range(1, len(orders)):
                    with suppress(OSError):  # it is empty if the node's files did not come
                        node_folder(request.folder, node).rmdir()
                hand_to_sudo_user(request.folder)
        taken = [Taken(**outcome.value) for outcome in outcomes]
        unwell = [each for each in taken if not each.well]
        return replace((unwell or taken)[0], ranks_are_certain=all(each.ranks_are_certain for each in taken))

    def doctor(self, url: str | None) -> list[Check]:
        orders = [{"server": {"pid": pid, "url": None if n else url}} for n, pid in enumerate(self._pids)]
        outcomes = self._run("doctor", orders, Progress())
        return [
            Check(
                f"{check['name']} on {connection.place.among(self._places)}"
                if len(outcomes) > 1
                else check["name"],
                check["status"],
                connection.in_our_terms(check["text"], None),
            )
            for connection, outcome in zip(self._connections, outcomes, strict=True)
            for check in outcome.value
        ]

    def audit(self) -> dict[str, Any]:
        outcomes = self._run("audit", [{"pid": pid} for pid in self._pids], Progress())
        return joined_audit([outcome.value for outcome in outcomes])

    def _run(
        self,
        kind: str,
        orders: list[Message],
        progress: Progress,
        folder: Path | None = None,
        sampling: bool = False,
    ) -> list[Outcome]:
        for place in self._places[len(self._connections) :]:  # one at a time: each may ask for a password
            if folder:
                progress.stage(f"sending the recorder to {place}")
            connection = Connection(place, progress.say)
            try:
                connection.start(sampling)
            except BaseException:
                connection.close(seconds=0)
                raise
            self._connections.append(connection)
        environment = {there: os.environ[here] for here, there in PASSED_ON.items() if here in os.environ}
        job = _Job(self._connections, progress, folder)
        return job.run(kind, [order | {"environment": environment} for order in orders])


class _Job:
    """A thread serves each node. The main thread asks the user, and takes Ctrl-C."""

    def __init__(self, connections: Sequence[Connection], progress: Progress, folder: Path | None) -> None:
        self._connections, self._progress, self._folder = connections, progress, folder
        self._for_main: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._outcomes: dict[int, Outcome] = {}
        self._met: dict[int, Any] = {}
        self._turns: list[int] = []  # the first has its turn, and the others wait for theirs
        self._ended: set[int] = set()
        self._refusals: dict[str, str | None] = {}  # by question, so that each is asked once
        self._interrupted = False
        self._numbers: dict[int, int] = {}  # the leader is node 0

    def run(self, kind: str, orders: list[Message]) -> list[Outcome]:
        """Returns the outcomes, the leading node's first. Raises if any is a failure."""
        for index, (connection, order) in enumerate(zip(self._connections, orders, strict=True)):
            connection.send(kind, **order, nodes=len(orders), index=index)
            self._threads.append(threading.Thread(target=self._serve, args=(index,), daemon=True))
            self._threads[-1].start()
        try:
            self._attend()
        except KeyboardInterrupt:
            self._interrupt()
            raise
        return self._all_or_failure()

    def _interrupt(self) -> None:
        """The recorders stop safely and send what they have, unless a second Ctrl-C comes."""
        self._interrupted = True
        for connection in self._connections:
            connection.send("interrupt")
        try:
            self._attend()
        except KeyboardInterrupt:
            for index, connection in enumerate(self._connections):
                if index not in self._outcomes:
                    self._progress.say(
                        f"The recorder on {connection.place} stops by itself. If it had recorded anything, "
                        f"that stays in {connection.far_folder} there."
                    )
                connection.close(seconds=0)
            for thread in self._threads:
                thread.join(TIDY_SECONDS)
        for index, outcome in self._outcomes.items():  # such as where files are that did not come
            if outcome.error and outcome.error != INTERRUPTED and ANOTHER_FAILED not in outcome.error:
                self._progress.say(self._about([index], outcome.error))

    def _all_or_failure(self) -> list[Outcome]:
        outcomes = dict(sorted(self._outcomes.items(), key=lambda item: self._numbers.get(item[0], item[0])))
        said_by: dict[str, list[int]] = {}
        for index, each in outcomes.items():
            if each.error:
                said_by.setdefault(each.error, []).append(index)
        errors = [text if len(by) == len(outcomes) else self._about(by, text) for text, by in said_by.items()]
        if not errors:
            return list(outcomes.values())
        said = "\n".join([error for error in errors if ANOTHER_FAILED not in error] or errors)
        health = next((each.health for each in outcomes.values() if each.health), None)
        raise TakeFailed(said, health) if health else NsyspipeError(said)

    def _attend(self) -> None:
        while len(self._outcomes) < len(self._connections):
            with suppress(queue.Empty):
                self._for_main.get(timeout=0.05)()

    def _serve(self, index: int) -> None:
        connection, outcome = self._connections[index], Outcome(error=NO_ANSWER)
        try:
            for message in connection:
                if message["kind"] == "outcome":
                    break
                self._for_main.put(partial(self._answer, index, message))
            self._for_main.put(partial(self._end, index))
            self._numbers[index] = int(message["node"])
            folder = self._folder and node_folder(self._folder, self._numbers[index])
            error = message.get("error") and connection.in_our_terms(message["error"], folder)
            outcome = Outcome(message.get("value"), error, message.get("health"))
            if size := next(iter(connection))["bytes"]:
                text = f"bringing back {size / 1e6:.1f} MB"
                self._for_main.put(partial(self._answer, index, {"kind": "stage", "text": text}))
                if self._folder:
                    make_private(self._folder)
            connection.receive_files(folder)
        except NsyspipeError as failure:
            before = outcome.error if outcome.error not in (NO_ANSWER, INTERRUPTED) else None
            outcome = replace(outcome, error="\n".join(filter(None, (before, str(failure)))))
        finally:
            self._for_main.put(partial(self._end, index))
            self._for_main.put(partial(self._outcomes.__setitem__, index, outcome))

    def _about(self, indexes: list[int], text: str) -> str:
        places = [connection.place for connection in self._connections]
        names = ", ".join(places[index].among(places) for index in indexes)
        return text if len(self._connections) == 1 else f"{names}: {text}"

    def _answer(self, index: int, message: Message) -> None:
        connection, kind, progress = self._connections[index], message["kind"], self._progress
        text = connection.in_our_terms(message.get("text", ""), self._folder)
        if kind in ("say", "stage", "note", "warn"):
            getattr(progress, kind)(self._about([index], text))
        elif kind == "confirm" and not self._interrupted:
            if text not in self._refusals:
                try:
                    self._refusals[text] = None
                    progress.confirm(text)
                except NsyspipeError as refusal:
                    self._refusals[text] = str(refusal)
                error = self._refusals[text]
            else:
                error = self._refusals[text] and ANOTHER_FAILED
            connection.send("answer", **({"error": error} if error else {"value": None}))
        elif kind == "meet":
            self._met[index] = message["value"]
            self._close_meeting()
        elif kind == "turn":
            self._turns.append(index)
            if self._turns == [index]:
                connection.send("answer", value=None)
        elif kind == "turn over":
            self._pass_turn(index)

    def _close_meeting(self) -> None:
        if self._ended:
            answer: Message = {"error": ANOTHER_FAILED}
        elif len(self._met) == len(self._connections):
            values = [self._met[index] for index in sorted(self._met)]
            answer = {"value": {"values": values, "clocks_ns": [c.clock_ns for c in self._connections]}}
        else:
            return
        while self._met:
            self._connections[self._met.popitem()[0]].send("answer", **answer)

    def _pass_turn(self, index: int) -> None:
        had_it = self._turns[:1] == [index]
        self._turns = [other for other in self._turns if other != index]
        if had_it and self._turns:
            self._connections[self._turns[0]].send("answer", value=None)

    def _end(self, index: int) -> None:
        self._ended.add(index)
        self._pass_turn(index)
        self._close_meeting()
