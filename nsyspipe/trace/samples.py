"""Samples of a rank's Python stack, whichever profiler took them, and the file that a capture keeps."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import known_servers
from nsyspipe.support.files import read_text, write_text

FILE_NAME = "host-samples.json"
BUILT_IN = "<built-in>"  # the file of a function that is not written in Python


class Frame(NamedTuple):
    function: str
    file: str  # as `short_path` gives it
    line: int


Stack = tuple[Frame, ...]  # the outermost call first


@dataclass(frozen=True, kw_only=True)
class Samples:
    """The one thread of a process that drives its steps."""

    pid: int
    rank: int | None = None  # None for a scheduler that runs beside the ranks
    interval_ms: float  # the time that one sample stands for
    failed: int = 0  # samples that were due, but could not be read
    queued_ms: float = 0  # how long the process and its sampler waited for a core, where Linux says
    step_ms: float | None = None  # the untraced step meanwhile
    frames: list[Frame]
    stacks: list[list[int]]  # positions in `frames`
    order: list[int]  # positions in `stacks`, one for each sample
    # On the trace's clock. None if they were taken before the trace began.
    times_ns: list[int] | None = None

    def __post_init__(self) -> None:
        if not all(1e-6 <= ms <= 1e9 for ms in (self.interval_ms, self.step_ms) if ms is not None):
            raise ValueError("an interval or a step is out of range")
        if not 0 <= self.failed <= 10**9 or max(map(abs, self.times_ns or ()), default=0) > 2**62:
            raise ValueError("a count or a time is out of range")
        if not all(0 <= i < len(self.frames) for stack in self.stacks for i in stack):
            raise ValueError("a stack names a frame that is not there")
        if not all(0 <= i < len(self.stacks) for i in self.order):
            raise ValueError("a sample names a stack that is not there")
        if self.times_ns is not None and len(self.times_ns) != len(self.order):
            raise ValueError("the samples and their times differ in number")


def samples_of(
    stacks: Iterable[Stack], pid: int, interval_ms: float, times_ns: list[int] | None = None
) -> Samples:
    frames: dict[Frame, int] = {}
    distinct: dict[Stack, int] = {}
    order = [distinct.setdefault(stack, len(distinct)) for stack in stacks]
    numbered = [[frames.setdefault(frame, len(frames)) for frame in stack] for stack in distinct]
    return Samples(
        pid=pid, interval_ms=interval_ms, frames=list(frames), stacks=numbered, order=order, times_ns=times_ns
    )


def variety(stacks: Iterable[Stack]) -> int:
    """The thread that drives the steps is the one that is seen in the most places. Helpers mostly wait."""
    return len({frame for stack in set(stacks) for frame in stack})


@cache
def short_path(path: str) -> str:
    """A source file as it is imported, such as `vllm/v1/engine/core.py`, without the folders of its machine.

    The package of a file outside site-packages cannot be told from its path, unless it is a known one. Such a
    file becomes `.../name.py`, since any of its folders could be a user's name.
    """
    if path.startswith("<") or not (path.startswith(("/", "..", "~")) or "-packages/" in path):
        return path
    if installed := re.match(r".*/(?:site|dist)-packages/(.+)|.*/lib(?:64)?/python3[.\dt]*/(.+)", path):
        return installed[1] or installed[2]
    path = re.sub(r".*/(home|Users)/[^/]+(?=/)", "", path)
    for packages in ([server.python.package for server in known_servers().values()], ["torch", "triton"]):
        if checkout := re.match(rf".*/((?:{'|'.join(filter(None, packages))})/.+)", path):
            return checkout[1]
    return f".../{path.rpartition('/')[2]}"


@dataclass
class _Stored:
    schema: Literal[1]
    processes: list[Samples]


def encode(processes: Sequence[Samples]) -> str:
    stored = [
        {f.name: getattr(each, f.name) for f in fields(each) if getattr(each, f.name) != f.default}
        for each in processes
    ]
    return json.dumps({"schema": 1, "processes": stored}, separators=(",", ":"))


def decode(text: str | bytes, source: Path) -> tuple[Samples, ...]:
    import msgspec  # which the recorder lacks: it only writes

    try:
        return tuple(msgspec.json.decode(text, type=_Stored).processes)
    except (ValueError, TypeError, RecursionError) as error:
        raise NsyspipeError(f"the Python samples in {source} are damaged: {error}.") from error


def write_samples(folder: Path, processes: Sequence[Samples]) -> None:
    write_text(folder / FILE_NAME, encode(processes) + "\n", mode=0o600)


def read_samples(path: Path) -> tuple[Samples, ...]:
    return decode(read_text(path), path)
