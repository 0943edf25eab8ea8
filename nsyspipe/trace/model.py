"""The one form that every reader produces and all analysis reads."""

from dataclasses import dataclass
from enum import IntEnum

import polars as pl

from nsyspipe.result import Notice
from nsyspipe.trace.samples import Samples


class OpKind(IntEnum):
    KERNEL = 0
    COPY = 1
    COPY_TO_HOST = 2
    MEMSET = 3
    GRAPH = 4  # a whole replay, recorded without its nodes


class CallKind(IntEnum):
    LAUNCH = 0  # starts one kernel
    GRAPH_LAUNCH = 1
    COPY = 2  # a copy or a memset
    SYNC = 3  # waits for the GPU
    OTHER = 4  # allocation, module loading and whatever else can hold the host up


MAX_GRID_X = 2**16 - 1

# What ran on the GPU, sorted by (start_ns, end_ns).
OPS = pl.Schema(
    {
        "start_ns": pl.Int64,
        "end_ns": pl.Int64,
        "name_id": pl.UInt32,
        "kind": pl.UInt8,
        "stream": pl.UInt32,
        "blocks": pl.UInt32,  # thread blocks in the grid; 0 where unknown
        "grid_x": pl.UInt16,  # the grid's first dimension, up to MAX_GRID_X; 0 where unknown
        "node": pl.UInt32,  # rises in the order in which a graph's nodes were captured; 0 where unknown
        "in_graph": pl.Boolean,
        "call": pl.UInt32,  # the row of `calls` that launched it; null where that was not recorded
    }
)
# The host's CUDA calls, sorted by start_ns. Calls that return at once and launch nothing are left out.
CALLS = pl.Schema(
    {
        "start_ns": pl.Int64,
        "end_ns": pl.Int64,
        "name_id": pl.UInt32,
        "kind": pl.UInt8,
        "thread": pl.UInt32,
        "correlation": pl.UInt32,  # the profiler numbers all calls of a process in order
    }
)
# The host's closed NVTX ranges or annotations, sorted by start_ns, outer before inner.
RANGES = pl.Schema({"start_ns": pl.Int64, "end_ns": pl.Int64, "name_id": pl.UInt32, "thread": pl.UInt32})


@dataclass(frozen=True)
class Gpu:
    key: str  # equal for ranks that share one card
    name: str | None = None
    bytes_per_second: float | None = None


@dataclass(frozen=True)
class Rank:
    """One process on one GPU."""

    number: int
    pid: int
    gpu: Gpu
    clock: int  # times compare only between ranks with the same value
    ops: pl.DataFrame
    calls: pl.DataFrame
    ranges: pl.DataFrame


@dataclass(frozen=True)
class Trace:
    names: pl.Series  # every distinct name once; a `name_id` is a position in it
    ranks: tuple[Rank, ...]  # in order of number; each has at least one operation
    expected_ranks: int | None = None  # how many the server has, where the trace or manifest tells
    server: str | None = None  # "sglang", "vllm" or "trtllm", where process names or the manifest tell
    notices: tuple[Notice, ...] = ()
    samples: tuple[Samples, ...] = ()  # of Python stacks, for each process that has them
