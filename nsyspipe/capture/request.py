"""What the user asks of a capture, and how the capture answers while it runs."""

import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nsyspipe.capture.nodes import Nodes
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.text import printable


@dataclass(frozen=True)
class Request:
    pid: int | None  # None: the only server there
    folder: Path
    url: str | None = None
    phase: str = "decode"  # or "prefill"
    steps: int = 50
    batch: int = 1  # on each replica
    context: int = 128
    seconds: float = 1  # the window, when the load is not ours and its steps cannot be counted
    no_load: bool = False
    load_command: str | None = None
    via_torch: bool = False
    yes: bool = False
    sampling: bool = True

    @property
    def own_load(self) -> bool:
        return not self.no_load and self.load_command is None


class Progress:
    """Writes to standard error, and remembers the stage so that a failure can name it."""

    def __init__(self, assume_yes: bool = False) -> None:
        self._assume_yes = assume_yes
        self._began = time.monotonic()
        self.current = ""
        self.nodes = Nodes()  # the recorder puts the line to the other nodes here

    def say(self, text: str) -> None:
        with suppress(OSError):  # the terminal may be gone, and the server must be released all the same
            print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr, flush=True)

    def stage(self, doing: str) -> None:
        self.current = doing
        self.say(f"{time.monotonic() - self._began:5.1f} s  {doing}")

    def note(self, text: str) -> None:
        self.say(textwrap.indent(text, " " * 9))

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def confirm(self, risk: str) -> None:
        if self._assume_yes:
            self.note(risk)
            return
        if not (sys.stdin and sys.stdin.isatty()):
            raise NsyspipeError(f"{risk}\nNothing was recorded. Give --yes to go ahead.")
        print(f"{risk}\nGo ahead? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise NsyspipeError("nothing was recorded.")
