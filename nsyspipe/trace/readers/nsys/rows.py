"""The large tables of an nsys export, read side by side and split by process."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import polars as pl

from nsyspipe.errors import NsyspipeError
from nsyspipe.trace.calls import FAILED, LONG_CALL_NS, call_kind, plain_name
from nsyspipe.trace.model import MAX_GRID_X, OpKind
from nsyspipe.trace.readers.nsys.export import Export
from nsyspipe.trace.recording import NO_NAME

KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
COPIES = "CUPTI_ACTIVITY_KIND_MEMCPY"
MEMSETS = "CUPTI_ACTIVITY_KIND_MEMSET"
GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
RUNTIME = "CUPTI_ACTIVITY_KIND_RUNTIME"
NVTX = "NVTX_EVENTS"
# Without these columns, an optional table is as good as absent.
REQUIRED = {
    RUNTIME: ("start", "end", "nameId", "correlationId"),
    NVTX: ("start", "end"),
}
KERNEL_NAMES = ("demangledName", "shortName", "mangledName")
RANGE_EVENT_TYPES = (59, 60)  # push/pop and start/end

# Names that an export does not hold get ids above those of its strings.
UNNAMED, MEMSET, GRAPH, FIRST_COPY = range(1 << 30, (1 << 30) + 4)
_DIRECTIONS = " HtoD DtoH HtoA AtoH AtoA AtoD DtoA DtoD HtoH PtoP HtoD DtoH DtoD".split(" ")  # noqa: SIM905
OWN_NAMES = {UNNAMED: NO_NAME, MEMSET: "memset", GRAPH: "CUDA graph"} | {
    FIRST_COPY + copy_kind: f"memcpy {direction}".strip() for copy_kind, direction in enumerate(_DIRECTIONS)
}

MAX_THREADS = 8
SAMPLED_CALLS, COMMON_CALLS = 5000, 3
LOW_BITS = 1 << 24  # of a global id: the thread; above them the process, and above that the machine
NO_PROCESS = 0
_U32 = (1 << 32) - 1
_NO_DEVICE = (1 << 16) - 1

ByProcess = dict[int, list[pl.DataFrame]]  # by `globalPid >> 24`


@dataclass(frozen=True)
class Rows:
    ops: ByProcess
    calls: ByProcess
    ranges: ByProcess  # with `text`, which names the range unless it is empty


@dataclass(frozen=True)
class _Table:
    """Most of the time goes to handing values out of sqlite, so queries pack small ones in pairs."""

    queries: list[str]
    unpacked: dict[str, pl.Expr]


def read_rows(export: Export, api: dict[int, str]) -> Rows:
    groups = [
        [_ops(export, table) for table in (KERNELS, COPIES, MEMSETS, GRAPHS) if export.has(table)],
        [_calls(export, api)] if export.has(RUNTIME, *REQUIRED[RUNTIME]) else [],
        [_ranges(export)] if export.has(NVTX, *REQUIRED[NVTX]) else [],
    ]
    results: list[ByProcess] = [{} for _ in groups]
    # One more than the cores, to fill the others' waits for the GIL.
    pool = ThreadPoolExecutor(min(MAX_THREADS, (os.cpu_count() or 1) + 1))
    try:
        jobs = [
            (by_process, pool.submit(_read, export, query, table.unpacked))
            for by_process, tables in zip(results, groups, strict=True)
            for table in tables
            for query in table.queries
        ]
        for by_process, job in jobs:
            for process, rows in job.result().items():
                by_process.setdefault(process, []).append(rows)
    finally:
        pool.shutdown(cancel_futures=True)
    return Rows(*results)


def _read(export: Export, query: str, unpacked: dict[str, pl.Expr]) -> dict[int, pl.DataFrame]:
    batch = export.read(query)
    if batch.is_empty():
        return {}
    if pl.Binary in (batch["start"].dtype, batch["end"].dtype):
        raise NsyspipeError(f"{export.path} is damaged: it has times that are no numbers. Export it again.")
    times = {"start_ns": pl.col("start"), "end_ns": pl.col("end")}
    processes = batch["owner"] // LOW_BITS
    # Adding 0 copies the times, so that ADBC's wide batch is freed.
    batch = batch.select(
        **{name: time.cast(pl.Int64, strict=False) + 0 for name, time in times.items()}, **unpacked
    )
    if (first := processes[0]) == processes.min() == processes.max():
        return {first: batch}
    return {process: batch.filter(processes == process) for process in processes.unique(maintain_order=True)}


def _pair(high: str, low: str) -> str:
    return f"{high} << 32 | ({low} & {_U32})"


def _high(pair: str) -> pl.Expr:
    return (pl.col(pair) // (1 << 32)).cast(pl.UInt32, wrap_numerical=True)


def _low(pair: str) -> pl.Expr:
    return pl.col(pair).cast(pl.UInt32, wrap_numerical=True)


_BELOW_PROCESS = _low("owner") & (LOW_BITS - 1)


def _ops(export: Export, table: str) -> _Table:
    if not export.has(table, "start", "end"):
        raise NsyspipeError(f"{export.path} is damaged: {table} has no times. Export the report again.")
    column = partial(export.column, table)
    copy_kind = f"iif({column('copyKind')} between 0 and {len(_DIRECTIONS) - 1}, {column('copyKind')}, 0)"
    to_host = _high("call").is_in(
        [name_id for name_id, name in OWN_NAMES.items() if re.search("[AD]toH", name)]
    )
    name, kind = {
        KERNELS: (column(*KERNEL_NAMES, default=UNNAMED), pl.lit(OpKind.KERNEL)),
        COPIES: (
            f"({FIRST_COPY} + {copy_kind})",
            pl.when(to_host).then(OpKind.COPY_TO_HOST).otherwise(OpKind.COPY),
        ),
        MEMSETS: (str(MEMSET), pl.lit(OpKind.MEMSET)),
        GRAPHS: (str(GRAPH), pl.lit(OpKind.GRAPH)),
    }[table]
    grid = "ifnull(gridX << 32 | gridY * gridZ, 0)" if export.has(table, "gridX", "gridY", "gridZ") else "0"
    packed = {
        "call": _pair(name, column("correlationId")),
        "place": _pair(column("streamId"), column("graphNodeId")),
        "grid": grid,
        "owner": f"{column('globalPid')} | ({column('deviceId', default=_NO_DEVICE)} & {_NO_DEVICE})",
    }
    device = _low("owner").cast(pl.UInt16, wrap_numerical=True)
    unpacked = {
        "name_id": _high("call"),
        "kind": kind.cast(pl.UInt8),
        "stream": _high("place"),
        "blocks": _high("grid") * _low("grid"),
        "grid_x": _high("grid").clip(upper_bound=MAX_GRID_X).cast(pl.UInt16),
        "node": _low("place"),
        "correlation": _low("call"),
        "device": pl.when(device != _NO_DEVICE).then(device),
    }
    return _Table(export.batch_queries(table, packed), unpacked)


def _calls(export: Export, api: dict[int, str]) -> _Table:
    column = partial(export.column, RUNTIME)
    failed = "returnValue" if export.has(RUNTIME, "returnValue") else "0"
    # A call that failed launched nothing, so its id is free to say that.
    correlation = f"iif({failed}, {FAILED}, {column('correlationId')})"
    packed = {
        "call": _pair(column("nameId", default=UNNAMED), correlation),
        "owner": f"{column('globalTid')} | 0",
    }
    unpacked = {"name_id": _high("call"), "thread": _BELOW_PROCESS, "correlation": _low("call")}
    return _Table(
        export.batch_queries(RUNTIME, packed, calls_that_matter(api, _commonest_calls(export))), unpacked
    )


def api_names(export: Export) -> dict[int, str]:
    where = f"value glob 'cu*' and length(value) < 100 and id between 0 and {UNNAMED - 1}"
    strings = export.rows("StringIds", "id", "value", where=where)
    return {name_id: plain_name(name) for name_id, name in strings if re.fullmatch(r"\w+", name)}


def _commonest_calls(export: Export) -> list[int]:
    sample = f"(select nameId as id from {RUNTIME} where typeof(nameId) = 'integer' limit {SAMPLED_CALLS})"
    query = f"select id from {sample} group by id order by count(*) desc, id limit {COMMON_CALLS}"
    return [name_id for (name_id,) in export.database.execute(query)]


def calls_that_matter(api: dict[int, str], commonest: Sequence[int] = ()) -> str:
    """`case` is quicker than `in`, which searches a tree for every row. It tries the `commonest` first."""
    is_long = f"end - start >= {LONG_CALL_NS}"
    wanted = [name_id for name_id, name in api.items() if call_kind(name) is not None]
    cases = dict.fromkeys(commonest, is_long) | dict.fromkeys(wanted, "1")
    whens = " ".join(f"when {name_id} then {matters}" for name_id, matters in cases.items())
    return f"case nameId {whens} else {is_long} end" if cases else is_long


def ranges_only(export: Export) -> str:
    return f"eventType in {RANGE_EVENT_TYPES}" if export.has(NVTX, "eventType") else "end is not null"


def _ranges(export: Export) -> _Table:
    column = partial(export.column, NVTX)
    packed = {
        "name": f"{column('textId', default=UNNAMED)} | 0",
        "owner": f"{column('globalTid')} | 0",
        # As bytes, since nothing has checked that it is UTF-8.
        "text": "cast(ifnull(text, '') as blob)" if export.has(NVTX, "text") else "x''",
    }
    unpacked = {"name_id": _low("name"), "thread": _BELOW_PROCESS, "text": pl.col("text")}
    return _Table(export.batch_queries(NVTX, packed, ranges_only(export)), unpacked)
