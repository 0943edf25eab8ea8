"""The near side's line to one recorder."""

import json
import os
import queue
import re
import subprocess
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import IO, cast

from nsyspipe.capture.folders import make_private
from nsyspipe.capture.preflight.checks import PTRACE_CURE
from nsyspipe.capture.remote import boot
from nsyspipe.capture.remote.bundle import bundle, how_to_get_py_spy, py_spy_for
from nsyspipe.capture.remote.channel import MAX_BYTES, PING_SECONDS, SILENCE_SECONDS, Channel, Message
from nsyspipe.capture.remote.place import Place
from nsyspipe.capture.sampler import INSTALL_PY_SPY
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.files import replacing

NSYS_VARIABLE = "NSYSPIPE_REMOTE_NSYS"
START_SECONDS = 300  # long enough to type a password, and to send the recorder over a slow line
CLOSE_SECONDS = 5
CLOCK_READINGS = 50
AS_ROOT = re.compile(r"Run (nsyspipe (as that user, or )?with sudo|as root, or with CAP_SYS_PTRACE)\.")
WITHOUT_ROOT = "Or set kernel.yama.ptrace_scope to 0 on the host, or capture with --via torch."
# Ctrl-C must reach the recorder as a message, over a connection that it has not killed. ssh needs the
# terminal to ask for a password, and leaves an ignored signal ignored.
IGNORING_CTRL_C = ["sh", "-c", 'trap "" INT; exec "$@"', "nsyspipe"]


class Lost(NsyspipeError):
    pass


class Connection:
    def __init__(self, place: Place, say: Callable[[str], None]) -> None:
        self.place, self._say = place, say
        self.far_folder = ""
        self._machine = ""
        self._deadline = time.monotonic() + START_SECONDS
        self._readings: deque[tuple[int, int]] = deque(maxlen=CLOCK_READINGS)
        self._process = subprocess.Popen(
            IGNORING_CTRL_C + place.command(boot.LOADER),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=not place.host,
        )
        self._orders, self._answers = (
            cast(IO[bytes], self._process.stdin),
            cast(IO[bytes], self._process.stdout),
        )
        self._channel = Channel(self._answers, self._orders)
        self.send = self._channel.send
        self._relaying = _in_background(self._relay_errors)
        _in_background(self._end_when_silent)

    def start(self, sampling: bool) -> None:
        """Send the recorder, and wait until it runs."""
        self._write(json.dumps(Path(boot.__file__).read_text(encoding="utf-8")).encode() + b"\n")
        lines = (line.decode(errors="replace") for line in self._answers)
        if greeting := next((line for line in lines if line.startswith(boot.GREETING)), None):
            system, self._machine = greeting.split()[-2:]
            if system != "linux":
                raise NsyspipeError(f"{self.place} runs {system}, and a capture needs Linux.")
            packed = bundle(py_spy_for(self._machine) if sampling else None)
            self._write(b"%d\n" % len(packed) + packed)
            for ready in self._channel:
                self.far_folder = ready["folder"]
                self._deadline = time.monotonic() + SILENCE_SECONDS
                self._messages = self._listen()
                _in_background(self._ping)
                return
        self.close()
        raise NsyspipeError(self.place.why_not_started(self._process.returncode))

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # the command has ended, and its status says why
            self._orders.write(data)
            self._orders.flush()

    def _relay_errors(self) -> None:
        for line in cast(IO[bytes], self._process.stderr):
            self._say(line.decode(errors="replace").rstrip())

    def _end_when_silent(self) -> None:
        while self._process.poll() is None:
            if time.monotonic() > self._deadline:
                self._process.kill()
            time.sleep(PING_SECONDS)

    def _ping(self) -> None:
        while self._process.poll() is None:
            self.send("ping", sent_ns=time.monotonic_ns())
            time.sleep(PING_SECONDS)

    def _listen(self) -> "queue.Queue[Message | None]":
        messages: queue.Queue[Message | None] = queue.Queue(maxsize=16)

        def read() -> None:
            for message in self._channel:
                if message["kind"] == "pong":
                    trip = time.monotonic_ns() - message["sent_ns"]
                    self._readings.append((trip, message["wall_ns"] - message["sent_ns"] - trip // 2))
                else:
                    messages.put(message)
                self._deadline = time.monotonic() + SILENCE_SECONDS
            messages.put(None)

        _in_background(read)
        return messages

    def __iter__(self) -> Iterator[Message]:
        while message := self._messages.get():
            yield message
        self._messages.put(None)
        raise Lost(
            f"the connection to {self.place} was lost. The recorder there stops and releases the server by "
            f"itself. If it had recorded anything, that is in {self.far_folder} there."
        )

    @property
    def clock_ns(self) -> int:
        """Its wall clock less our monotonic one, by the quickest recent ping. The error is half that trip."""
        while not self._readings and self._process.poll() is None:
            time.sleep(0.01)
        return min(self._readings.copy(), default=(0, 0))[1]

    def in_our_terms(self, text: str, folder: Path | None) -> str:
        """The recorder words its cures for someone who sits at its machine."""
        if INSTALL_PY_SPY in text:
            text = text.replace(INSTALL_PY_SPY, how_to_get_py_spy(self._machine))
        text = text.replace(PTRACE_CURE, f"{self.place.root_cure} {WITHOUT_ROOT}")
        text = AS_ROOT.sub(self.place.root_cure, text).replace("NSYSPIPE_NSYS", NSYS_VARIABLE)
        return text.replace(self.far_folder, str(folder)) if folder else text

    def receive_files(self, folder: Path | None) -> None:
        """All arrive, or none. The recorder deletes its own only when they have."""
        try:
            with ExitStack() as arriving:
                for message in self:
                    if message["kind"] == "end":
                        break
                    if message["kind"] == "file":
                        target = _new_file(folder, message["name"])
                        file = arriving.enter_context(
                            arriving.enter_context(replacing(target, 0o600)).open("wb")
                        )
                    elif message["kind"] == "chunk":
                        file.write(zlib.decompressobj().decompress(message["payload"], MAX_BYTES))
        except Lost:
            raise
        except (NsyspipeError, OSError, zlib.error) as error:
            raise NsyspipeError(
                f"cannot bring the capture back: {str(error).rstrip('.')}. "
                f"It is still in {self.far_folder} on {self.place}."
            ) from error
        self.send("received")

    def close(self, seconds: float = CLOSE_SECONDS) -> None:
        """The recorder tidies up when its input ends, whether or not we wait for that."""
        _in_background(self._close_input)  # it waits for a write that a dead line holds up
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._process.terminate()  # at a password prompt, ssh then turns the terminal's echo on again
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        self._process.wait()
        self._relaying.join(0.5)  # a shared ssh connection can keep standard error open

    def _close_input(self) -> None:
        with suppress(OSError):
            self._orders.close()


def _new_file(folder: Path | None, name: str) -> Path:
    """Only a capture has a folder: `doctor` and `audit` take no file."""
    path = PurePosixPath(name)
    if not folder or path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise NsyspipeError(f"{name} is not a file of its folder")
    if os.path.lexists(folder / path):
        raise NsyspipeError(f"{folder / path} has appeared meanwhile")
    for parent in reversed(path.parents):
        make_private(folder / parent)
    return folder / path


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
