"""Find the steps whose time says more about the recording than about the server."""

import polars as pl

from nsyspipe.analysis.intervals import DURATION, END, REACHED, START
from nsyspipe.analysis.operations import IS_COMM
from nsyspipe.trace.model import CallKind, Rank

COLD_TIMES_USUAL = 2  # the profiler starts up in the first step, and caches are cold
PAUSE_OF_EXCESS = 0.6  # a pause holds this share of the time by which a step exceeds the usual one
# No kernel of a decode step lasts this long, and this many steps.
ABSURD_NS, ABSURD_STEPS = 50_000_000, 10
LATE_NS = 50_000_000  # ranks can begin recording this far apart; a shorter wait is only a cold step
MAY_BE_UNMATCHED = (
    0.15  # some kinds of collective are never matched across ranks; they are at most this share
)
USUAL_LOSS_QUANTILE = 0.25  # even the good steps lose as many launches as this quantile of all steps
FULL_REPLAY_QUANTILE = 0.9  # a replay with as many operations as this quantile has lost none
MIN_REPLAY_SHARE = 0.85  # a replay with less of the full operations and time has lost nodes
CALL_RATE_SLACK = 2  # a server that kept working made calls at its usual rate, within this factor
UNUSUAL_JUMP = 2  # every step skips some call numbers, but not this many times the usual

_KIND = pl.col("kind")
_IS_DECODE = _KIND == "decode"
_USUAL_NS = DURATION.filter(_IS_DECODE).quantile(0.5, "lower")


def with_exclusions(table: pl.DataFrame, rank: Rank, ops: pl.DataFrame, began_ns: int) -> pl.DataFrame:
    """Set `kind` to one of these, where it applies:

    lost     kernels are missing, or a whole stretch of records
    late     the first step waits for ranks that began recording later
    cold     the first step is far slower than the others, and not by one pause
    absurd   one kernel's duration cannot be true
    alone    other ranks did not record it

    `began_ns` is when the last of the ranks began to record.
    """
    lost = pl.col("lost_before")
    numbers = rank.calls["correlation"].gather(ops["call"]).backward_fill().cast(pl.Int64)
    by_step = (
        ops.select(
            "step",
            "matched",
            # Lost launches between two steps can belong to either.
            lost=lost + lost.shift(-1, fill_value=0),
            kernel_ns=DURATION * ~IS_COMM,
            comm_ns=DURATION * IS_COMM,
            unmatched=IS_COMM & ~pl.col("matched"),
            calls=numbers.diff().shift(-1),
        )
        .group_by("step")
        .agg(
            pl.col("lost", "matched", "unmatched", "calls").sum(),
            pl.col("kernel_ns", "comm_ns").max(),
            skipped_calls=pl.col("calls").max(),
        )
        .sort("step")
    )
    is_first = _IS_DECODE & ((_KIND != "cut").cum_sum() == 1)
    usually_lost = pl.col("lost").filter(_KIND != "cut").quantile(USUAL_LOSS_QUANTILE, "lower").fill_null(0)
    matched, unmatched = pl.col("matched"), pl.col("unmatched")
    most, fewest = matched.filter(_IS_DECODE).max(), unmatched.filter(_IS_DECODE).min()
    usual_for_its_launch = DURATION.filter(_IS_DECODE).quantile(0.5, "lower").over("whole_graph")
    is_slow = COLD_TIMES_USUAL * usual_for_its_launch < DURATION
    first = table.with_columns(excess_ns=DURATION - usual_for_its_launch).filter(is_first & is_slow)
    is_cold = is_first & is_slow & (not _has_pause(first, rank, ops, began_ns))
    # If that happens again, it is the server's doing.
    has_long_kernel = _IS_DECODE & (
        pl.col("kernel_ns") > pl.max_horizontal(ABSURD_STEPS * _USUAL_NS, ABSURD_NS)
    )
    kind = (
        pl.when((pl.col("lost") > usually_lost) | _lacks_nodes(table, ops) | _lacks_a_stretch())
        .then(pl.lit("lost"))
        .when(is_cold & (pl.col("comm_ns") > pl.max_horizontal(DURATION / 2, LATE_NS)))
        .then(pl.lit("late"))
        .when(has_long_kernel & (has_long_kernel.sum() == 1))
        .then(pl.lit("absurd"))
        .when(is_cold)
        .then(pl.lit("cold"))
        .when(_IS_DECODE & (matched < most) & (unmatched > fewest + MAY_BE_UNMATCHED * most))
        .then(pl.lit("alone"))
        .otherwise(_KIND)
    )
    return table.with_columns(table.hstack(by_step.drop("step")).select(kind=kind))


def _has_pause(step: pl.DataFrame, rank: Rank, ops: pl.DataFrame, began_ns: int) -> bool:
    """Whether one stretch of host code, on this rank or one that it waits for, makes the step so slow.

    A profiler that starts up slows every launch, or holds the host up inside one.
    """
    if step.is_empty():
        return False
    start_ns, end_ns, excess_ns = step.select(START, END, "excess_ns").row(0)
    own = ops.filter(START.is_between(start_ns, end_ns)).sort("start_ns")
    least_ns = PAUSE_OF_EXCESS * excess_ns
    if own.filter(began_ns < START, pl.col("wait_ns") > least_ns).height:
        return True
    gaps = own.select(start_ns=REACHED, end_ns=START).filter(least_ns < DURATION)
    for gap_start_ns, gap_end_ns in gaps.rows():
        within = END.clip(gap_start_ns, gap_end_ns) - START.clip(gap_start_ns, gap_end_ns)
        launching_ns = rank.calls.filter(pl.col("kind") <= CallKind.COPY).select(within.sum()).item()
        if gap_end_ns - gap_start_ns - launching_ns > least_ns:
            return True
    return False


def _lacks_a_stretch() -> pl.Expr:
    """The profiler numbers every call. Over a stall the numbers stand still; over lost records they go on."""
    skipped, missing_steps = pl.col("skipped_calls"), DURATION / _USUAL_NS - 1
    expected = missing_steps * pl.col("calls").filter(_IS_DECODE).median()
    return (
        (missing_steps >= 1)
        & (skipped > UNUSUAL_JUMP * skipped.filter(_IS_DECODE).median())
        & skipped.is_between(expected / CALL_RATE_SLACK, expected * CALL_RATE_SLACK)
        & (_KIND == "decode")
    )


def _lacks_nodes(table: pl.DataFrame, ops: pl.DataFrame) -> pl.Series:
    """A replay that lost nodes has fewer operations than others and no new ones, yet takes as long."""
    count, busy_ns = pl.col("ops"), pl.col("busy_ns")
    is_replay = _IS_DECODE & (2 * pl.col("graph_ops") > count)
    full = table.filter(is_replay).filter(count >= count.quantile(FULL_REPLAY_QUANTILE, "lower"))
    if full.is_empty():
        return pl.repeat(False, table.height, eager=True)
    usual = full.select(pl.col("ops", "graphs", "busy_ns").median(), ns=DURATION.median()).row(0, named=True)
    short = table.select(
        is_replay
        & (pl.col("graphs") == usual["graphs"])
        & (count < MIN_REPLAY_SHARE * usual["ops"])
        & (busy_ns < MIN_REPLAY_SHARE * usual["busy_ns"])
        # Had the work not run, the step would be shorter by about as much.
        & (DURATION > usual["ns"] - (usual["busy_ns"] - busy_ns) / 2)
    ).to_series()
    if not short.any():
        return short.fill_null(False)
    seen = ops.filter(pl.col("step").is_in(full["step"].implode()))["name_id"].unique()
    changed = ops.filter(~pl.col("name_id").is_in(seen.implode()))["step"].unique()
    return short & ~table["step"].is_in(changed.implode())
