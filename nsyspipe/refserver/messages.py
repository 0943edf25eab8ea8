"""What passes between the HTTP process and the ranks."""

from dataclasses import dataclass
from pathlib import Path

from nsyspipe.refserver.settings import Fault


@dataclass
class Generate:
    id: int
    prompt: list[int]
    tokens_left: int

    def __post_init__(self) -> None:
        self.cache_tokens = len(self.prompt) + self.tokens_left


@dataclass
class Abort:
    id: int


@dataclass
class Pause:
    paused: bool


@dataclass
class SetFaults:
    id: int
    faults: frozenset[Fault]


@dataclass
class StartProfile:
    id: int
    folder: Path
    name: str
    steps_left: int | None


@dataclass
class StopProfile:
    id: int


Command = Generate | Abort | Pause | SetFaults | StartProfile | StopProfile


@dataclass
class Report:
    """From rank 0. An answer is a token for a `Generate`; for other commands, 0 or the text of an error."""

    answers: list[tuple[int, int | str]]
    running: int
    waiting: int
    decode_moments: tuple[float, ...] = ()
    prefill_us: float = 0
