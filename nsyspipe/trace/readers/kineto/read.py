"""Read a PyTorch profiler (Kineto) trace, from CUDA or ROCm."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.titles import read_title
from nsyspipe.trace.calls import LONG_CALL_NS, call_kind, plain_name
from nsyspipe.trace.content import NotATraceError
from nsyspipe.trace.model import MAX_GRID_X, RANGES, Gpu, OpKind
from nsyspipe.trace.readers.kineto.events import Distributed, Event, Piece, pieces
from nsyspipe.trace.readers.kineto.stacks import sample_calls
from nsyspipe.trace.recording import (
    NO_NAME,
    RAW_CALLS,
    RAW_OPS,
    UNIX_TIME_NS,
    Damage,
    NoKernelsError,
    Recording,
    Worker,
    name_table,
    server_in_titles,
    tidy,
)
from nsyspipe.trace.samples import decode

# The capitalised categories are those of 2021 and 2022.
OP_CATEGORIES = {
    "kernel": OpKind.KERNEL,
    "Kernel": OpKind.KERNEL,
    "gpu_memcpy": OpKind.COPY,
    "Memcpy": OpKind.COPY,
    "gpu_memset": OpKind.MEMSET,
    "Memset": OpKind.MEMSET,
}
CALL_CATEGORIES = frozenset({"cuda_runtime", "cuda_driver", "Runtime", "runtime"})
RANGE_CATEGORIES = frozenset({"user_annotation"})
CATEGORIES = frozenset({*OP_CATEGORIES, *CALL_CATEGORIES, *RANGE_CATEGORIES})
PYTHON_CATEGORY = "python_function"

_MAX_U32 = (1 << 32) - 1


class Arguments(msgspec.Struct, gc=False, omit_defaults=True):
    correlation: int | None = None
    device: int | None = None
    stream: int | str | None = None  # ROCm's calls give an address
    grid: list[int] | str | None = None
    node: int | None = msgspec.field(default=None, name="graph node id")


_NONE = Arguments()
_ARGUMENTS = msgspec.json.Decoder(list[Arguments | None], strict=False)


def arguments(events: list[Event]) -> list[Arguments]:
    # An annotation's arguments are the program's own, and may hold anything.
    raw = [b"null" if event.cat in RANGE_CATEGORIES else event.args for event in events]
    return [found or _NONE for found in _ARGUMENTS.decode(b"[" + b",".join(raw) + b"]")]


def process_title(event: Event) -> str | None:
    if event.ph != "M" or bytes(event.name) != b'"process_name"':
        return None
    args = msgspec.json.decode(bytes(event.args).decode(errors="replace"))
    return str(args.get("name")) if isinstance(args, dict) else None


@cache
def place_of(text: Any) -> tuple[str, int]:
    """A pid or tid as label and number. A merged trace has `[TP01] 42`; old ones `stream 7`."""
    match = re.fullmatch(r"(\[.*\])?.*?(-?\d+)?", str(text), re.DOTALL)
    assert match
    return match[1] or "", int(match[2] or 0) & _MAX_U32


@dataclass
class _Process:
    ops: list[pl.DataFrame] = field(default_factory=lambda: [RAW_OPS.to_frame()])
    calls: list[pl.DataFrame] = field(default_factory=lambda: [RAW_CALLS.to_frame()])
    ranges: list[pl.DataFrame] = field(default_factory=lambda: [RANGES.to_frame()])
    python: list[pl.DataFrame] = field(default_factory=list)
    pids: set[int] = field(default_factory=set)  # of those that make CUDA calls
    titles: dict[int, str] = field(default_factory=dict)


class _Reader:
    def __init__(self) -> None:
        self.header = Piece([])
        self.processes: dict[str, _Process] = defaultdict(_Process)  # one, unless ranks were merged
        self.ids: dict[tuple[object, bytes], int] = {}
        self.names: dict[int, str] = {}
        self.api: dict[int, str] = {}

    def add(self, piece: Piece) -> None:
        self.header.take_keys_of(piece)
        groups = defaultdict(list)
        for event in piece.traceEvents:
            if (event.cat == PYTHON_CATEGORY or event.cat in CATEGORIES) and event.ph == "X":
                groups[event.cat, event.pid].append(event)
            elif event.ph == "M" and (title := process_title(event)):
                label, pid = place_of(event.pid)
                self.processes[label].titles[pid] = title
        for (category, place), events in groups.items():
            label, pid = place_of(place)
            process = self.processes[label]
            if category in OP_CATEGORIES:
                process.ops.append(self._ops(events, OP_CATEGORIES[category], pid))
            elif category in CALL_CATEGORIES:
                process.pids.add(pid)
                process.calls.append(self._calls(events))
            elif category == PYTHON_CATEGORY:
                process.python.append(self._rows(events, "python", thread=_threads(events)))
            else:
                process.ranges.append(self._rows(events, "range", thread=_threads(events)))

    def _rows(self, events: list[Event], role: object, **columns: pl.Series) -> pl.DataFrame:
        raw_names = [bytes(event.name) for event in events]
        ids = {raw: self._name_id(role, raw) for raw in dict.fromkeys(raw_names)}
        start = _nanoseconds([bytes(event.ts) for event in events])
        end = start + _nanoseconds([bytes(event.dur) for event in events])
        name_id = pl.Series([ids[raw] for raw in raw_names], dtype=pl.UInt32)
        return pl.DataFrame({"start_ns": start, "end_ns": end, "name_id": name_id, **columns})

    def _name_id(self, role: object, raw: bytes) -> int:
        if (role, raw) not in self.ids:
            name_id = self.ids[role, raw] = len(self.ids)
            name = str(msgspec.json.decode(raw.decode(errors="replace")) or NO_NAME)
            if role == "call":
                name = self.api[name_id] = plain_name(name)
            elif role is OpKind.COPY:
                name = " ".join(["memcpy", *re.findall(r"\b[A-Z]to[A-Z]\b", name)[:1]])
            self.names[name_id] = "memset" if role is OpKind.MEMSET else name
        return self.ids[role, raw]

    def _ops(self, events: list[Event], kind: OpKind, pid: int) -> pl.DataFrame:
        found = arguments(events)
        streams = [
            a.stream if type(a.stream) is int else place_of(e.tid)[1]
            for e, a in zip(events, found, strict=True)
        ]
        rows = self._rows(
            events,
            kind,
            stream=_u32(streams),
            blocks=_u32([math.prod(a.grid) if type(a.grid) is list else 0 for a in found]),
            grid_x=_u32([a.grid[0] if type(a.grid) is list and a.grid else 0 for a in found])
            .clip(0, MAX_GRID_X)
            .cast(pl.UInt16),
            node=_u32([(a.node or 0) & _MAX_U32 for a in found]),
            correlation=_u32([a.correlation or 0 for a in found]),
            device=_u32([pid if a.device is None else a.device for a in found]).cast(pl.UInt16, strict=False),
        )
        kinds = pl.lit(kind)
        if kind is OpKind.COPY:
            to_host = [i for i in rows["name_id"].unique() if self.names[i].endswith(("DtoH", "AtoH"))]
            kinds = pl.when(pl.col("name_id").is_in(to_host)).then(OpKind.COPY_TO_HOST).otherwise(kinds)
        return rows.with_columns(kind=kinds.cast(pl.UInt8)).select(*RAW_OPS)

    def _calls(self, events: list[Event]) -> pl.DataFrame:
        correlation = _u32([found.correlation or 0 for found in arguments(events)])
        rows = self._rows(events, "call", thread=_threads(events), correlation=correlation)
        wanted = [i for i in rows["name_id"].unique() if call_kind(self.api[i]) is not None]
        slow = pl.col("end_ns") - pl.col("start_ns") >= LONG_CALL_NS
        return rows.filter(pl.col("name_id").is_in(wanted) | slow)


def _u32(values: list[int]) -> pl.Series:
    return pl.Series([value & _MAX_U32 for value in values], dtype=pl.UInt32)


def _threads(events: list[Event]) -> pl.Series:
    return _u32([place_of(event.tid)[1] for event in events])


def _nanoseconds(microseconds: list[bytes]) -> pl.Series:
    """Through decimals, since a double resolves a Unix time in microseconds only to a quarter."""
    digits = pl.Series(microseconds, dtype=pl.Binary).cast(pl.String).str.strip_chars('"')
    return digits.cast(pl.Decimal(19, 3), strict=False).to_physical().cast(pl.Int64, strict=False)


def read_kineto(path: Path) -> Recording:
    reader = _Reader()
    try:
        for piece in pieces(path):
            reader.add(piece)
    except (ValueError, TypeError) as error:
        raise NsyspipeError(
            f"{path} is damaged: an event has a field of the wrong type ({error}). Record it again."
        ) from error
    header = reader.header
    group = header.distributedInfo or Distributed()
    devices = {device.id: device.name or None for device in header.deviceProperties or []}
    models = set(devices.values())

    samples = list(decode(header.nsyspipeSamples, path)) if header.nsyspipeSamples else []
    damage, workers, silent = Damage(), [], {}
    for label, process in reader.processes.items():
        ops, calls, ranges = (pl.concat(rows) for rows in (process.ops, process.calls, process.ranges))
        if len(process.pids) > 1 and ops.height and calls["correlation"].is_duplicated().any():
            raise NsyspipeError(
                f"{path} merges processes whose kernels cannot be told apart. Give each rank's own file."
            )
        pid = min(process.pids or {max(process.titles, default=0)})
        numbers = [read_title(label).rank] if label else [group.rank, read_title(path.name).rank]
        numbers.append(read_title(process.titles.get(pid, "")).rank)
        number = next((number for number in numbers if number is not None and number >= 0), None)
        by_device = tidy(ops, calls, ranges, reader.api, 0, damage)
        for device, frames in by_device.items():
            # On ROCm the kernels' device may match none that is listed.
            name = devices.get(device, next(iter(models)) if len(models) == 1 else None)
            workers.append(Worker(pid, device, Gpu(f"{label}{device}", name), number, *frames))
        if by_device and process.python:
            valid_calls = pl.concat([frames[1] for frames in by_device.values()])
            if own := sample_calls(pl.concat(process.python), valid_calls, reader.names, pid):
                samples.append(replace(own, rank=number))
        if not by_device and calls.height:
            silent[pid] = number
    if not workers:
        error_type = NoKernelsError if silent or group.rank is not None else NotATraceError
        raise error_type(
            f"{path} holds no kernels: it is a trace of the CPU alone. "
            "Give a GPU worker's file, or record again "
            "under load with GPU activities on and no other profiler attached."
        )

    origin_ns = header.baseTimeNanoseconds or 0
    on_wall_clock = UNIX_TIME_NS < origin_ns + workers[0].ops["start_ns"][0] < 4 * UNIX_TIME_NS
    return Recording(
        path,
        name_table(reader.names),
        tuple(workers),
        silent,
        tuple(damage.notices(path)),
        server=server_in_titles([title for p in reader.processes.values() for title in p.titles.values()]),
        origin_ns=origin_ns if on_wall_clock else None,
        host_clock=on_wall_clock,
        host=header.host_name,
        samples=tuple(samples),
        visible_gpus=len(devices),
        expected_ranks=group.world_size if (group.world_size or 0) > 0 else None,
    )
