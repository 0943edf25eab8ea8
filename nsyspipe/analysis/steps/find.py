"""Divide a rank's operations into steps."""

from dataclasses import dataclass

import polars as pl

from nsyspipe.analysis.intervals import END, START
from nsyspipe.analysis.known import Known
from nsyspipe.analysis.ledger.across_ranks import Peers
from nsyspipe.analysis.steps.boundaries import step_starts
from nsyspipe.analysis.steps.kinds import CUT_OR_PREFILL, with_kinds
from nsyspipe.analysis.steps.markers import Marked, marked_steps, matching
from nsyspipe.analysis.steps.parts import with_parts
from nsyspipe.analysis.steps.period import TOLERANCE, find_step_level
from nsyspipe.analysis.steps.work import measure_work
from nsyspipe.errors import NsyspipeError
from nsyspipe.trace.model import OpKind, Rank, Trace

NO_STEPS = "none"
LEAST_STEP = 0.35  # a first stretch under this share of a period is no step of any kind
# The stretch before the first boundary is a whole step if it is as long as one of the next steps, or begins
# with the same operations.
NEXT_STEPS, OPENING_OPS = 3, 3


@dataclass(frozen=True)
class Overrides:
    """The user's patterns for where a step begins."""

    marker: str | None = None
    kernel: str | None = None

    def check(self, trace: Trace, names: pl.DataFrame) -> None:
        searches = (
            ("--step-marker", self.marker, "NVTX range or annotation", [rank.ranges for rank in trace.ranks]),
            ("--step-kernel", self.kernel, "kernel", [rank.ops for rank in trace.ranks]),
        )
        for flag, pattern, what, tables in searches:
            if pattern is not None:
                fits = matching(names, pattern, flag)
                if not any(fits.gather(table["name_id"]).any() for table in tables):
                    raise NsyspipeError(
                        f"{flag} {pattern!r} matches no {what} of the trace. Correct it, or leave it out to "
                        "have the steps found from the kernels."
                    )


@dataclass(frozen=True)
class Steps:
    method: str
    server: str | None  # whose markers gave the steps
    # It tiles the window: step, first (operation), start_ns, end_ns, requests (if a marker tells), and what
    # `measure_work` and `with_kinds` give.
    table: pl.DataFrame
    ops: pl.DataFrame  # with the `step` that launched each, and its `part`


def find_steps(
    rank: Rank, ops: pl.DataFrame, names: pl.DataFrame, peers: Peers, overrides: Overrides, known: Known
) -> Steps:
    marked = _starts(rank, ops, names, overrides)
    starts = marked.steps
    if starts.is_empty() or starts["first"][0] > 0:
        starts = pl.concat([pl.DataFrame({"first": [0], "kind": ["cut"]}), starts], how="diagonal")
    starts = starts.with_columns(pl.col("first").cast(pl.UInt32))
    opens = pl.zeros(ops.height, pl.UInt32, eager=True).scatter(starts["first"].slice(1), 1)
    ops = ops.with_columns(step=opens.cum_sum().set_sorted())
    table = pl.concat([measure_work(ops, names), _extents(ops), starts], how="horizontal")
    table = table.with_columns(tokens=pl.coalesce("marked_tokens", "tokens"))
    return Steps(marked.method, marked.server, with_kinds(table, rank, ops, peers, known), with_parts(ops))


def _starts(rank: Rank, ops: pl.DataFrame, names: pl.DataFrame, overrides: Overrides) -> Marked:
    def unnamed(first: pl.Series) -> pl.DataFrame:
        unknown = pl.lit(None, pl.Int64)
        return (
            first.cast(pl.Int64)
            .to_frame("first")
            .with_columns(kind=pl.lit(None, pl.String), requests=unknown, marked_tokens=unknown)
        )

    nothing = Marked(NO_STEPS, None, unnamed(pl.Series([], dtype=pl.Int64)))
    if overrides.kernel is not None:
        begins = matching(names, overrides.kernel, "--step-kernel").gather(ops["name_id"])
        return Marked("--step-kernel", None, unnamed(begins.arg_true()))
    if marked := marked_steps(rank, ops, names, overrides.marker):
        return marked
    if overrides.marker is not None or not (level := find_step_level(ops)):
        return nothing
    first = step_starts(level)
    if first.len() and first[0] >= LEAST_STEP * level.period:
        lengths = first.diff().drop_nulls().head(NEXT_STEPS).to_list() or [level.period]
        opens_alike = ops["name_id"].head(OPENING_OPS).equals(ops["name_id"].slice(first[0], OPENING_OPS))
        whole = opens_alike or min(lengths) <= first[0] <= TOLERANCE * level.period
        leading = unnamed(pl.Series([0])).with_columns(
            kind=pl.lit(None if whole else CUT_OR_PREFILL, pl.String)
        )
        return Marked("kernel sequence", None, pl.concat([leading, unnamed(first)]))
    return Marked("kernel sequence", None, unnamed(first))


def _extents(ops: pl.DataFrame) -> pl.DataFrame:
    """Each step's start and end.

    An overlap scheduler prepares the next step on a side stream while this one runs. Such early work does
    not begin the next step: that waits until this step's last kernel has started.
    """
    is_work = pl.col("kind").is_in([OpKind.KERNEL, OpKind.GRAPH])
    by_step = (
        ops.select("step", START, END, last_ns=pl.when(is_work).then(START))
        .group_by("step")
        .agg(START.min(), END.max(), pl.col("last_ns").max())
        .sort("step")
    )
    earliest = by_step["last_ns"].shift(1).gather(ops["step"])
    in_turn = ops.select("step", in_turn_ns=pl.when(earliest <= START).then(START)).group_by("step").min()
    return (
        by_step.join(in_turn, on="step", how="left", maintain_order="left")
        .select(
            start_ns=pl.when(pl.col("step") == 0)
            .then(START.min())
            .otherwise(pl.coalesce("in_turn_ns", START))
            .cum_max(),
            end_ns=END.max(),
        )
        .with_columns(end_ns=START.shift(-1).fill_null(END))
    )
