"""The files that a server's own profiler writes: where they land, when they are whole, and their steps."""

import gzip
import json
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from nsyspipe.capture.processes import Process
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.generic import Marker
from nsyspipe.servers.routes import objects
from nsyspipe.support.files import replacing

MIN_FREE_BYTES = 256 << 20
RANK_FILE = re.compile(r".*(\.trace|-rank-\d+)\.json(\.gz)?")
KERNEL = re.compile(rb'"cat":\s*"[Kk]ernel"')
SPAN = re.compile(rb'"ts":\s*(\d+\.?\d*),\s*"dur":\s*(\d+\.?\d*)')


@dataclass(frozen=True)
class TraceFolder:
    """The folder that the server writes traces to."""

    ours: Path
    theirs: str
    temporary: bool

    def discard(self) -> None:
        """Not while a rank may still write: one that finds the folder gone in mid-export crashes."""
        if self.temporary:
            shutil.rmtree(self.ours, ignore_errors=True)

    def sizes(self) -> dict[Path, int]:
        with suppress(FileNotFoundError):
            return {
                path: path.stat().st_size for path in self.ours.iterdir() if RANK_FILE.fullmatch(path.name)
            }
        return {}


def new_folder(front_end: Process) -> TraceFolder:
    """A new folder of the server's user in the server's /tmp. A rank may die if it cannot write."""
    parent = front_end.path("/tmp")
    with suppress(OSError):
        parent = Path("/tmp") if parent.samefile("/tmp") else parent
    if shutil.disk_usage(parent).free < MIN_FREE_BYTES:
        raise NsyspipeError(f"the server's /tmp has under {MIN_FREE_BYTES >> 20} MiB free. Make room there.")
    ours = Path(tempfile.mkdtemp(prefix="nsyspipe-torch-", dir=parent))
    os.chown(ours, front_end.uid, -1)
    return TraceFolder(ours, f"/tmp/{ours.name}", temporary=True)


def _open(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix == ".gz" else path.open("rb")


def has_kernels(path: Path) -> bool | None:
    """None while the trace is still being written."""
    found, tail = False, b""
    try:
        with _open(path) as file:
            while block := file.read(1 << 20):
                found = found or bool(KERNEL.search(tail + block))
                tail = (tail + block)[-256:]
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return None
    return found if tail.rstrip().endswith(b"}") else None


def recorded_seconds(path: Path) -> float:
    """From its first event's start to its last one's end."""
    first, last = math.inf, -math.inf
    with _open(path) as file:
        while block := file.read(1 << 20) + file.readline(1 << 20):
            for start, length in SPAN.findall(block):
                first, last = min(first, float(start)), max(last, float(start) + float(length))
    return max(0, last - first) / 1e6


def traced_step_seconds(path: Path, markers: Sequence[Marker]) -> float | None:
    """From one of the server's markers to the next. Only for a short trace, since it is read whole."""
    events = []
    with _open(path) as file, suppress(ValueError, RecursionError):
        events = objects(json.load(file).get("traceEvents"))
    ranges = [each for each in events if each.get("cat") == "user_annotation" and "ts" in each]
    starts = sorted(float(each["ts"]) for each in ranges if _is_step(each["name"], markers))
    if len(starts) > 2:  # the first step under a profiler is slow
        return (starts[-1] - starts[1]) / (len(starts) - 2) / 1e6
    return recorded_seconds(path) / len(starts) if starts else None


def _is_step(name: str, markers: Sequence[Marker]) -> bool:
    """vLLM also marks the turns in which it only clears finished requests away. All their counts are 0."""
    is_empty = set(re.findall(r"\d+", name)) == {"0"}
    return not is_empty and any(re.search(marker.pattern, name) for marker in markers)


def copy_traces(traces: Sequence[Path], folder: Path) -> list[Path]:
    for trace in traces:
        with replacing(folder / trace.name, 0o600) as partial:
            shutil.copyfile(trace, partial)
    return [folder / trace.name for trace in traces]
