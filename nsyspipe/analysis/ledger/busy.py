"""Give every nanosecond in which the GPU runs something to exactly one operation, line and step."""

import polars as pl

from nsyspipe.analysis.intervals import DURATION, END, REACHED, START, position_in
from nsyspipe.analysis.operations import IS_COMM, LINE, Line

# Where several kinds of work overlap, the time goes to the first of these that is running.
_PRECEDENCE = (~LINE.is_in(["comm", "comm_wait"]), IS_COMM, LINE == "comm_wait")


def busy_shares(ops: pl.DataFrame, step_starts: pl.Series) -> pl.DataFrame:
    """Rows of `op` (a row of `ops`), `step`, `line` and `ns`, which sum to the time the GPU was busy.

    stream 1   [ gemm ========]                 overlap on one stream goes to the earlier kernel,
    stream 1              [ norm ====]          overlap across streams is shared equally,
    stream 2        [ moe ]
    stream 3                     [ comm ====]   and communication gets only what nothing else covers.

    `own_ns` is before the sharing across streams.
    """
    pieces = _by_start(ops.select("start_ns", "end_ns", "stream", "line", "wait_ns").with_row_index("op"))
    arrival_ns = pieces["start_ns"] + pieces["wait_ns"] if (pieces["wait_ns"] > 0).any() else None
    if pieces.select((START < REACHED).any()).item():
        pieces = pieces.with_columns(start_ns=pl.max_horizontal(START, REACHED.over("stream")))
    pieces = pieces.select("op", "line", START, END)
    if arrival_ns is not None:
        pieces = _split_waits(pieces.with_columns(arrival_ns=arrival_ns))
    pieces = _split_at_steps(pieces.filter(END > START), step_starts)
    pieces = _by_start(pieces).with_columns(
        overlaps=((START < REACHED) | (START.shift(-1) < END)).fill_null(False), ns=DURATION.cast(pl.Float64)
    )
    pieces = pieces.with_columns(own_ns="ns")
    overlapping = pieces.filter("overlaps")
    if overlapping.height:
        pieces = pl.concat(
            [pieces.filter(~pl.col("overlaps")), overlapping.with_columns(ns=_shared(overlapping))]
        )
    return pieces.select("op", "step", "line", "ns", "own_ns").rechunk()


def _by_start(pieces: pl.DataFrame) -> pl.DataFrame:
    return pieces if pieces["start_ns"].is_sorted() else pieces.sort("start_ns", maintain_order=True)


def _split_waits(pieces: pl.DataFrame) -> pl.DataFrame:
    arrival = pl.col("arrival_ns")
    waiting = pieces.filter(arrival > START).with_columns(
        end_ns=pl.min_horizontal(END, arrival), line=pl.lit("comm_wait", Line)
    )
    working = pieces.with_columns(start_ns=pl.max_horizontal(START, arrival))
    return pl.concat([working, waiting]).drop("arrival_ns")


def _split_at_steps(pieces: pl.DataFrame, step_starts: pl.Series) -> pl.DataFrame:
    step_ends = pl.lit(step_starts.shift(-1, fill_value=2**62)).gather("step")
    pieces = pieces.with_columns(step=position_in(step_starts, pieces["start_ns"]))
    crosses = pieces.select(step_ends < END).to_series()
    if not crosses.any():
        return pieces
    crossing = pieces.filter(crosses)
    last = position_in(step_starts, crossing["end_ns"] - 1)
    parts = (
        crossing.with_columns(step=pl.int_ranges("step", last + 1, dtype=pl.UInt32))
        .explode("step")
        .with_columns(
            start_ns=pl.max_horizontal(START, pl.lit(step_starts).gather("step")),
            end_ns=pl.min_horizontal(END, step_ends),
        )
    )
    return pl.concat([pieces.filter(~crosses), parts.filter(END > START)])


def _shared(pieces: pl.DataFrame) -> pl.Series:
    """Sweep over all starts and ends. A piece's share is the integral of 1 / (its rivals) over its span."""
    edges = pl.concat([pieces["start_ns"], pieces["end_ns"]]).unique().sort()
    lengths = edges.diff().shift(-1, fill_value=0)
    first, last = edges.search_sorted(pieces["start_ns"]), edges.search_sorted(pieces["end_ns"])
    shares = pl.zeros(pieces.height, pl.Float64, eager=True)
    for is_member in _PRECEDENCE:
        member = pieces.select(is_member).to_series()
        starts, ends = pieces["start_ns"].filter(member), pieces["end_ns"].filter(member).sort()
        running = starts.search_sorted(edges, side="right") - ends.search_sorted(edges, side="right")
        each = (lengths * (running > 0)) / running.clip(lower_bound=1)
        integral = each.cum_sum().shift(1, fill_value=0.0)
        shares += (integral.gather(last) - integral.gather(first)) * member
        lengths = lengths * (running == 0)
    return shares
