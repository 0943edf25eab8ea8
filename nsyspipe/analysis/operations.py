"""A rank's operations, made ready for analysis: categorised, repaired and in the order of their launches."""

import polars as pl

from nsyspipe.analysis.intervals import DURATION, END, START
from nsyspipe.analysis.kernels.classify import TRAITS, Rules, classify
from nsyspipe.result import LINES
from nsyspipe.trace.model import CallKind, OpKind, Rank, Trace

Line = pl.Enum(LINES)
LINE = pl.col("line")
IS_COMM = LINE == "comm"
IS_MATMUL = LINE.is_in(["gemm", "gemm_fp4", "moe"])
# Without collectives, whose time is mostly waiting for other ranks.
COMPUTE_NS = pl.when(IS_COMM).then(0).otherwise(DURATION)
# In launch order: the operation is the first, or only, one of its launch.
OPENS_LAUNCH = pl.col("call").is_null() | pl.col("call").ne_missing(pl.col("call").shift(1))
NAME = pl.col("name_id").cast(pl.UInt64)
# A name with the two before it. One GEMM or copy kernel serves many purposes; its context tells which.
CONTEXT = NAME * 2**42 + NAME.shift(1, fill_value=0) * 2**21 + NAME.shift(2, fill_value=0)

BLOCKING_COPY_NS = 50_000  # a copy that is only queued returns within some 10 µs
# For a rank's CUDA calls: the thread may be waiting for the GPU in this one.
MAY_BLOCK = (pl.col("kind") == CallKind.SYNC) | (
    (pl.col("kind") == CallKind.COPY) & (DURATION > BLOCKING_COPY_NS)
)

ABSURD_NS = 1_000_000  # kernels of one stream overlap by microseconds, never by this much
ABSURD_TIMES_USUAL = 50  # more than preemption or a larger batch makes of one kernel
LONGEST_LAST_NS = 1_000_000_000  # nothing follows a stream's last kernels to show that they have ended

# Traits that are read from the table of names, and need no column on every operation.
_BY_NAME_ONLY = (
    "fp4", "attends_prefill", "attends_decode", "grid_is_tokens", "gathers_rows", "grid_is_requests",
    "grid_y_is_requests",
)  # fmt: skip


def describe_names(trace: Trace, rules: Rules) -> pl.DataFrame:
    """A row for each name of the trace, with its line and traits where an operation bears it."""
    used = pl.concat(rank.ops.group_by("name_id").agg(pl.col("kind").min()) for rank in trace.ranks)
    used = used.unique("name_id")
    kind = pl.col("kind")
    is_kernel = kind == OpKind.KERNEL
    described = (
        classify(trace.names.gather(used["name_id"]), rules)
        .with_columns(used)
        .select(
            "name_id",
            pl.col(TRAITS) & is_kernel,
            "kind",
            from_host=(kind == OpKind.COPY) & pl.col("name").str.contains("Hto[AD]"),
            line=pl.when(is_kernel)
            .then("category")
            .when(kind == OpKind.GRAPH)
            .then(pl.lit("unexplained"))
            .otherwise(pl.lit("memory"))
            .cast(Line),
        )
        .with_columns(moves_data=pl.col("moves_data") | (LINE == "memory"))
    )
    everything = trace.names.rename("name").to_frame().with_row_index("name_id")
    return everything.join(described, on="name_id", how="left", maintain_order="left")


def prepare(rank: Rank, names: pl.DataFrame, waits: pl.DataFrame) -> pl.DataFrame:
    """The rank's operations in launch order, which streams that run side by side do not disturb.

    Added columns: the name's line and traits; `matched` and `wait_ns` from `waits`, by its `op`; `weight`;
    `recorded_ns`, the duration before any repair; `lost_before`, the launches just before this one that have
    no operation.

    Only the rank that comes last to a collective sets the pace. So an operation's `weight` is the number of
    ranks that its rank holds up in the next collective, or 0 if another comes later. The mean over ranks of
    any weighted time is then that time on the critical path.
    """
    no_wait = pl.zeros(rank.ops.height, pl.Int64, eager=True)
    ops = rank.ops.rechunk().with_columns(
        *names.drop("name_id", "name", "kind", *_BY_NAME_ONLY)[rank.ops["name_id"].rechunk()],
        wait_ns=no_wait.scatter(waits["op"], waits["wait_ns"]),
        matched=pl.repeat(False, rank.ops.height, eager=True).scatter(waits["op"], waits["matched"]),
        weight=pl.repeat(None, rank.ops.height, dtype=pl.Float32, eager=True).scatter(
            waits["op"], waits["holds_up"]
        ),
        recorded_ns=DURATION,
    )
    ops = _without_absurd_ends(ops)
    order = ops["call"].forward_fill().fill_null(0)
    if not order.is_sorted():
        ops = ops.sort(order, maintain_order=True)
    lost_so_far = lost_launches(rank).cum_sum().gather(ops["call"]).forward_fill().cast(pl.Int32)
    return ops.with_columns(
        pl.col("weight").backward_fill().fill_null(1), lost_before=lost_so_far.diff().fill_null(0)
    )


def lost_launches(rank: Rank) -> pl.Series:
    """For each call, whether it launched work of which the trace has no record."""
    launches = rank.calls["kind"] <= CallKind.GRAPH_LAUNCH
    return launches.scatter(rank.ops["call"].drop_nulls(), False)


def _without_absurd_ends(ops: pl.DataFrame) -> pl.DataFrame:
    """Give its usual duration to a kernel that claims to outlast later work on its own stream."""
    if ops.select(DURATION.max()).item() < ABSURD_NS:
        return ops
    overtaken = END.shift(-2).over("stream").fill_null(START.max() + LONGEST_LAST_NS)
    suspect = ops.select((overtaken + ABSURD_NS < END) & (DURATION > ABSURD_NS)).to_series()
    if not suspect.any():
        return ops
    alike = ops.with_columns(suspect=suspect)
    usual = DURATION.quantile(0.5, "lower").over("name_id").cast(pl.Int64)
    is_rare = pl.len().over("name_id") == 1
    absurd = pl.col("suspect") & (is_rare | (ABSURD_TIMES_USUAL * usual < DURATION))
    repaired = START + pl.when(is_rare).then(0).otherwise(usual)
    return alike.with_columns(end_ns=pl.when(absurd).then(repaired).otherwise(END)).drop("suspect")
