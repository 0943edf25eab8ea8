"""What a reader makes of one file, before files are combined and ranks are numbered."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl

from nsyspipe.errors import NsyspipeError
from nsyspipe.result import Notice
from nsyspipe.servers.titles import read_title
from nsyspipe.trace.calls import in_order, link
from nsyspipe.trace.model import RANGES, Gpu, OpKind
from nsyspipe.trace.samples import Samples

# The rows that readers hand to `tidy`. A correlation id of 0 is none.
_TIMED = {"start_ns": pl.Int64, "end_ns": pl.Int64, "name_id": pl.UInt32}
RAW_OPS = pl.Schema(
    _TIMED
    | {
        "kind": pl.UInt8,
        "stream": pl.UInt32,
        "blocks": pl.UInt32,
        "grid_x": pl.UInt16,
        "node": pl.UInt32,
        "correlation": pl.UInt32,
        "device": pl.UInt16,
    }
)
RAW_CALLS = pl.Schema(_TIMED | {"thread": pl.UInt32, "correlation": pl.UInt32})

Frames = tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]  # OPS, CALLS and RANGES

NO_NAME = "(no name recorded)"
DAY_NS = 86_400 * 10**9
RANGE_SLACK_NS = 10**9  # how far a range may reach beyond the recording
UNIX_TIME_NS = 10**18  # a time above this counts from 1970


class NoKernelsError(NsyspipeError):
    """The file is a trace that should hold GPU work, and has none. Beside others its ranks are missing."""


@dataclass(frozen=True)
class Worker:
    """One process on one GPU. Its `name_id`s are the `id`s of its recording's names."""

    pid: int
    device: int
    gpu: Gpu  # its key tells the cards of one file apart
    number: int | None  # the rank, where the file tells
    ops: pl.DataFrame
    calls: pl.DataFrame
    ranges: pl.DataFrame

    @cached_property
    def name_ids(self) -> set[int]:
        return {
            i for frame in (self.ops, self.calls, self.ranges) for i in frame["name_id"].unique().to_list()
        }


@dataclass(frozen=True)
class Recording:
    path: Path
    names: pl.DataFrame  # id, name
    workers: tuple[Worker, ...]
    silent: dict[int, int | None]  # pid and rank of the workers of which no kernel was recorded
    notices: tuple[Notice, ...]
    server: str | None
    origin_ns: int | None  # the Unix time of time 0
    host_clock: bool = False  # the times are the host's own, so they compare with those of its other files
    host: str | None = None
    visible_gpus: int = 0
    expected_ranks: int | None = None
    samples: tuple[Samples, ...] = ()
    node: int | None = None  # if the captures of several nodes are read together


def name_table(names: dict[int, str]) -> pl.DataFrame:
    return pl.DataFrame(
        [list(names), list(names.values())], {"id": pl.UInt32, "name": pl.String}, orient="col"
    )


def server_in_titles(titles: Iterable[str]) -> str | None:
    return next(filter(None, (read_title(title).server.name for title in titles)), None)


@dataclass
class Damage:
    """Counts what had to be left out of one file."""

    rows: int = 0
    ranges: int = 0
    launches: int = 0

    def __add__(self, other: "Damage") -> "Damage":
        return Damage(self.rows + other.rows, self.ranges + other.ranges, self.launches + other.launches)

    def notices(self, path: Path) -> list[Notice]:
        texts = {
            "damaged_rows": (
                self.rows,
                "GPU operations or CUDA calls have impossible times and were left out, so their time counts "
                "as idle or unexplained. Capture again if they are many.",
            ),
            "open_ranges": (
                self.ranges,
                "ranges were open at the stop or lie outside the window, and were left out.",
            ),
            "missing_launches": (
                self.launches,
                "GPU operations have no launch record, so the idle time before them cannot be put "
                "down to the host or the GPU. Record and export the CUDA API calls too.",
            ),
        }
        return [Notice(key, f"{path.name}: {n:,} {text}") for key, (n, text) in texts.items() if n]


def tidy(
    ops: pl.DataFrame,
    calls: pl.DataFrame,
    ranges: pl.DataFrame,
    api: dict[int, str],
    window_end_ns: int,
    damage: Damage,
) -> dict[int, Frames]:
    """From one process's raw rows to the frames of each GPU on which it ran kernels."""
    damage.rows += ops.height + calls.height
    ops, calls = _with_possible_times(ops), _with_possible_times(calls)
    damage.rows -= ops.height + calls.height
    if not _computes(ops):
        return {}
    ops = ops.with_columns(pl.col("device").fill_null(strategy="min").fill_null(0))
    ranges = _in_window(ranges, pl.concat([ops["start_ns"], calls["end_ns"]]), window_end_ns, damage)
    devices = {device: frames for device, frames in link(ops, calls, api).items() if _computes(frames[0])}
    for own, _ in devices.values():
        # What was launched before the recording began has no launch record, and that is no damage.
        first_launched = own["call"].is_not_null().arg_max() or 0
        damage.launches += own["call"][first_launched:].null_count()
    return {device: (*frames, ranges) for device, frames in devices.items()}


def _computes(ops: pl.DataFrame) -> bool:
    return ((ops["kind"] == OpKind.KERNEL) | (ops["kind"] == OpKind.GRAPH)).any()


def _with_possible_times(rows: pl.DataFrame) -> pl.DataFrame:
    """CUPTI gives an unfinished record a time of 0, which is days or years from the others."""
    start = pl.col("start_ns")
    possible = rows["end_ns"] >= rows["start_ns"]
    if not possible.all(ignore_nulls=False):
        rows = rows.filter(possible)
    if rows.select(start.max().cast(pl.Float64) - start.min() > DAY_NS).item():
        rows = rows.filter((start.cast(pl.Float64) - start.quantile(0.5, "higher")).abs() < DAY_NS / 2)
    return rows


def _in_window(ranges: pl.DataFrame, activity: pl.Series, window_end_ns: int, damage: Damage) -> pl.DataFrame:
    last = pl.max_horizontal(pl.lit(activity.max(), pl.Int64), window_end_ns) + RANGE_SLACK_NS
    closed = ranges.filter(pl.col("end_ns").is_between("start_ns", last))
    damage.ranges += ranges.height - closed.height
    # A range that began before the recording did is incomplete, but that is no damage.
    first = pl.min_horizontal(pl.lit(activity.min(), pl.Int64), 0) - RANGE_SLACK_NS
    return in_order(closed.filter(pl.col("start_ns") >= first), longest_first=True).select(RANGES.names())
