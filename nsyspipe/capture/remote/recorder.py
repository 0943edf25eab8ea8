"""The far side: it runs one job after another, and answers through the channel what a terminal would show."""

import os
import queue
import shutil
import signal
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from nsyspipe.audit import audit
from nsyspipe.capture.nodes import Meeting, Nodes
from nsyspipe.capture.preflight.doctor import check
from nsyspipe.capture.processes import descendants, read_process
from nsyspipe.capture.remote.channel import INTERRUPTED, SILENCE_SECONDS, Channel, Message
from nsyspipe.capture.request import Progress, Request
from nsyspipe.capture.server.client import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE
from nsyspipe.capture.stop import watchdog
from nsyspipe.capture.take import TakeFailed, take
from nsyspipe.capture.tree import find_tree
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.cache import cache_folder

CHUNK_BYTES = 1 << 20


class _Caller:
    """The near side. When it interrupts, hangs up or falls silent, the job gets one Ctrl-C."""

    def __init__(self, channel: Channel) -> None:
        self.send = channel.send
        self.gone = False
        self._inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._heard = time.monotonic()
        self._interrupted = self._interruptible = False
        for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(ending, self._on_signal)
        threading.Thread(target=self._listen, args=(channel,), daemon=True).start()
        threading.Thread(target=self._await_silence, daemon=True).start()

    def _listen(self, channel: Channel) -> None:
        for message in channel:
            self._heard = time.monotonic()
            if message["kind"] == "ping":
                self.send("pong", sent_ns=message["sent_ns"], wall_ns=time.time_ns())
            elif message["kind"] == "interrupt":
                self._interrupt()
            else:
                self._inbox.put(message)
        self._hang_up()

    def _await_silence(self) -> None:
        while time.monotonic() - self._heard < SILENCE_SECONDS:
            time.sleep(1)
        self._hang_up()

    def _hang_up(self) -> None:
        self.gone = True
        self._interrupt()
        self._inbox.put(None)

    def _interrupt(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_signal(self, *_: object) -> None:
        self._interrupted = True
        if self._interruptible:
            self._interruptible = False  # a second one would cut the safe stop short
            raise KeyboardInterrupt

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._interruptible = True
        try:
            if self._interrupted:
                self._on_signal()
            yield
        finally:
            self._interruptible = False

    def receive(self, *kinds: str) -> Message | None:
        """None once it has gone. It passes over answers to what an interrupted job had asked."""
        while (message := self._inbox.get()) and message["kind"] not in kinds:
            pass
        if not message:
            self._inbox.put(None)
        return message

    def ask(self, kind: str, **values: Any) -> Any:
        self.send(kind, **values)
        if not (answer := self.receive("answer")) or "error" in answer:
            raise NsyspipeError(answer["error"] if answer else "the connection was lost.")
        return answer["value"]


class _OtherNodes(Nodes):
    def __init__(self, caller: _Caller, count: int, index: int) -> None:
        self._caller, self.count, self.index = caller, count, index

    def meet(self, value: Any = None) -> Meeting:
        return Meeting(**self._caller.ask("meet", value=value))

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._caller.ask("turn")
        try:
            yield
        finally:
            self._caller.send("turn over")


class _Forwarded(Progress):
    def __init__(self, caller: _Caller) -> None:
        super().__init__()
        self._caller = caller

    def say(self, text: str) -> None:
        self._caller.send("say", text=text)

    def stage(self, doing: str) -> None:
        self.current = doing
        self._caller.send("stage", text=doing)

    def note(self, text: str) -> None:
        self._caller.send("note", text=text)

    def warn(self, text: str) -> None:
        self._caller.send("warn", text=text)

    def confirm(self, risk: str) -> None:
        self._caller.ask("confirm", text=risk)


def _take(order: Message, folder: Path, progress: Progress) -> Any:
    fields: Message = {name: tuple(v) if isinstance(v, list) else v for name, v in order["request"].items()}
    return asdict(take(Request(**fields, folder=folder), progress))


def _doctor(order: Message, *_: object) -> Any:
    return [asdict(found) for found in check(**order["server"])]


def _audit(order: Message, *_: object) -> Any:
    return audit([rank.pid for rank in find_tree(order["pid"]).ranks] if order["pid"] else [])


JOBS: dict[str, Callable[[Message, Path, Progress], Any]] = {
    "take": _take,
    "doctor": _doctor,
    "audit": _audit,
}


def serve(orders: IO[bytes], answers: IO[bytes], scratch: Path) -> None:
    caller, folder = _Caller(Channel(orders, answers)), scratch / "capture"
    try:
        cache_folder()
    except NsyspipeError:  # a container's user often has no home
        os.environ["XDG_CACHE_HOME"] = str(scratch / "recorder")
    caller.send("ready", folder=str(folder))
    while order := caller.receive(*JOBS):
        os.environ.update(order["environment"])
        # nsys records every process's environment. This leaves the keys in `os.environ`, and in no child's.
        os.unsetenv(API_KEY_VARIABLE)
        os.unsetenv(ADMIN_KEY_VARIABLE)
        progress = _Forwarded(caller)
        if order["nodes"] > 1:  # alone, a stop need not wait for the near side's word
            progress.nodes = _OtherNodes(caller, order["nodes"], order["index"])
        outcome: Message
        try:
            with caller.interruptible():
                value = JOBS[order["kind"]](order, folder, progress)
            outcome = {"value": value, "health": value["health"] if order["kind"] == "take" else None}
        except (NsyspipeError, OSError) as error:
            outcome = {"error": str(error), "health": error.health if isinstance(error, TakeFailed) else None}
        except KeyboardInterrupt:
            outcome = {"error": INTERRUPTED, "health": None}
        except Exception:  # a bug of ours: what was recorded must come back all the same
            outcome = {
                "error": f"the recorder has crashed:\n{traceback.format_exc().rstrip()}",
                "health": None,
            }
        _await_watchdog()
        caller.send("outcome", **outcome, node=progress.nodes.number)
        _send_files(caller, folder)
        if not caller.receive("received") and any(path.is_file() for path in folder.rglob("*")):
            scratch.chmod(0o711)  # under sudo the capture's folder is the user's, who must now fetch it
            return
        shutil.rmtree(folder, ignore_errors=True)


def _await_watchdog() -> None:
    """Interrupted while it stops, a capture leaves that to the watchdog, which needs our code and folder."""
    while (us := read_process(os.getpid())) and any(
        watchdog.__name__ in p.arguments for p in descendants(us)
    ):
        time.sleep(0.1)


def _send_files(caller: _Caller, folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    caller.send("files", bytes=sum(path.stat().st_size for path in files))
    for path in files:
        caller.send("file", name=str(path.relative_to(folder)))
        with path.open("rb") as file:
            while not caller.gone and (chunk := file.read(CHUNK_BYTES)):
                caller.send("chunk", zlib.compress(chunk, 1))
    if not caller.gone:
        caller.send("end")
