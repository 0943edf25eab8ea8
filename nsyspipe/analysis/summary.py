"""Join the ranks' accounts into the result that `attribute --json` prints."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median_low

import polars as pl

from nsyspipe.analysis.account import Account
from nsyspipe.analysis.intervals import DURATION
from nsyspipe.analysis.phases import Phase
from nsyspipe.analysis.steps.kinds import KIND
from nsyspipe.result import (
    LINES,
    NS_PER_MS,
    Attribution,
    HostSite,
    Kernel,
    LayerOperation,
    RankResult,
    RankSteps,
    SlowSteps,
    StepCounts,
    Unexplained,
)
from nsyspipe.trace.model import OpKind, Rank, Trace

SLOW = 1.5  # times the median step
TOP_SITES = 10
_MS = pl.col("ms")
_LEFT_OUT = ("idle", "late", "cold", "alone", "lost", "absurd")


def summarise(
    trace: Trace, names: pl.DataFrame, accounts: Sequence[Account], phase: Phase, measured_ms: float | None
) -> Attribution:
    """The figures. The pipeline adds the batch, the floor, the profiler's cost, and the findings."""
    counted = [account for account in accounts if account.counted.height] or accounts
    has_steps = bool(counted[0].counted.height)
    step_ms = fmean(account.step_ms for account in counted)
    ledger = _mean(account.ledger for account in counted)
    # A whole window is not comparable with a measured step.
    outside_ms = measured_ms - step_ms if measured_ms and has_steps else 0.0
    kernels = _kernels(names, accounts, counted)
    is_graph = pl.col("kind") == OpKind.GRAPH
    steps = pl.concat(account.counted for account in counted)
    times = (steps if has_steps else pl.DataFrame({"ms": [step_ms]})).select(
        p50_ms=_MS.median(), p99_ms=_MS.quantile(0.99, "higher"), min_ms=_MS.min(), max_ms=_MS.max()
    )
    layered = sorted((each for each in counted if each.layers), key=lambda account: account.layers or 0)
    model = layered[len(layered) // 2] if layered else None
    blocks = [account.blocks for account in counted if account.blocks]
    return Attribution(
        server=trace.server or (counted[0].server if has_steps else None),
        phase=phase.name,
        steps=_step_counts(counted),
        step_ms=step_ms,
        **times.row(0, named=True),
        measured_ms=measured_ms,
        unexplained_ms=ledger["unexplained"] + max(0.0, outside_ms),
        idle_ms=fmean(account.steps["idle_ns"].sum() for account in counted) / NS_PER_MS,
        busy_ms=fmean(account.busy_ms for account in counted),
        fp4_ms=_total_ms(kernels, pl.col("fp4")),
        ledger=ledger,
        unexplained=Unexplained(
            unknown_kernels=_total_ms(kernels, (pl.col("category") == "unexplained") & ~is_graph),
            graphs_without_nodes=_total_ms(kernels, is_graph),
            missing_records=fmean(account.unknown_gap_ms for account in counted),
            outside_trace=max(0.0, outside_ms),
        ),
        host_gap=_mean(account.host_gap for account in counted),
        host_sites=_sites(names, counted),
        layers=model.layers if model else None,
        blocks=_mean(blocks) if blocks else None,
        layer=_layer(names, model.layer) if model and model.layer.height else [],
        slow_steps=_slow_steps(steps),
        deviation=_deviation(counted),
        ranks=[_rank(rank, account) for rank, account in zip(trace.ranks, accounts, strict=True)],
        kernels=[Kernel(**row) for row in kernels.drop("kind").to_dicts()],
    )


def _total_ms(kernels: pl.DataFrame, chosen: pl.Expr) -> float:
    return float(kernels.filter(chosen).select((_MS - pl.col("sampling_ms")).sum()).item())


def _mean(tables: Iterable[dict[str, float]]) -> dict[str, float]:
    rows = list(tables)
    return {key: fmean(row[key] for row in rows) for key in rows[0]}


def _step_counts(accounts: Sequence[Account]) -> StepCounts:
    def count(kind: str) -> int:
        return median_low(account.steps.filter(kind == KIND).height for account in accounts)

    prefills = pl.concat(account.steps.filter(KIND == "prefill") for account in accounts)
    return StepCounts(
        decode=count("decode"),
        prefill=count("prefill"),
        method=accounts[0].method if accounts[0].counted.height else "whole window",
        prefill_ms=prefills.select((DURATION - pl.col("idle_ns")).mean() / NS_PER_MS).item(),
        left_out={kind: count(kind) for kind in _LEFT_OUT},
    )


def _rank(rank: Rank, account: Account) -> RankResult:
    steps = account.numbered.select("kind", "ms", start_ms=pl.col("start_ns") / NS_PER_MS)
    return RankResult(
        rank=rank.number,
        pid=rank.pid,
        gpu=rank.gpu.name,
        decode_steps=int((steps["kind"] == "decode").sum()),
        kernels=int((rank.ops["kind"] == OpKind.KERNEL).sum()),
        step_ms=account.step_ms,
        busy_ms=account.busy_ms,
        ledger=account.ledger,
        steps=RankSteps(**steps.to_dict(as_series=False)),
    )


def _kernels(names: pl.DataFrame, everyone: Sequence[Account], counted: Sequence[Account]) -> pl.DataFrame:
    """Per step and rank, except for the `trace_` columns, which sum the whole trace as `nsys stats` does."""
    # Sorted sums come out the same to the last bit, in whatever order threads deliver their terms.
    means = pl.concat(account.kernels for account in counted).group_by("name_id")
    totals = pl.concat(account.kernels for account in everyone).group_by("name_id")
    return (
        totals.agg(pl.col("trace_calls", "trace_ms").sort().sum())
        .join(
            means.agg(pl.col("calls", "ms", "sampling_ms", "summed_ms").sort().sum() / len(counted)),
            on="name_id",
            how="left",
        )
        .with_columns(pl.col("calls", "ms", "sampling_ms", "summed_ms").fill_null(0.0))
        .join(names, on="name_id")
        .sort("ms", "trace_ms", "name", descending=[True, True, False])
        .select(
            "name",
            pl.col("line").cast(pl.String).alias("category"),
            *("calls", "ms", "sampling_ms", "summed_ms", "fp4"),
            pl.col("trace_calls").cast(pl.Int64),
            *("trace_ms", "kind"),
        )
    )


def _sites(names: pl.DataFrame, accounts: Sequence[Account]) -> list[HostSite]:
    name = pl.lit(names["name"]).gather("name_id")
    in_call = pl.col("in_call")
    sites = (
        pl.concat(account.sites for account in accounts)
        # Ranges often carry a step's or a layer's number.
        .group_by(
            name=pl.when(in_call).then(name).otherwise(name.str.replace_all(r"\b\d+\b", "N")),
            kind=pl.when(in_call).then(pl.lit("cuda_call")).otherwise(pl.lit("host_code")),
        )
        .agg(_MS.sort().sum() / len(accounts))
        .sort("ms", "name", descending=True)
        .head(TOP_SITES)
    )
    return [HostSite(**row) for row in sites.to_dicts()]


def _layer(names: pl.DataFrame, layer: pl.DataFrame) -> list[LayerOperation]:
    block = pl.when(pl.col("line") != "comm").then("block")
    rows = layer.select(
        names["name"].gather(layer["name_id"]),
        category="line",
        block=block,
        ms="ms",
        gap_ms="gap_ms",
        role="role",
    )
    return [LayerOperation(**row) for row in rows.to_dicts()]


def _slow_steps(steps: pl.DataFrame) -> SlowSteps | None:
    """How the slow steps differ from the others, line by line."""
    is_slow = SLOW * _MS.median() < _MS
    slow, typical = steps.filter(is_slow), steps.filter(~is_slow)
    if slow.is_empty():
        return None
    excess = slow.select(pl.col(LINES).mean()) - typical.select(pl.col(LINES).mean())
    return SlowSteps(
        slow.height / steps.height, fmean(slow["ms"]), fmean(typical["ms"]), excess.row(0, named=True)
    )


def _deviation(accounts: Sequence[Account]) -> dict[str, float]:
    """The standard deviation from step to step: of the step, each line, and all lines but `host_gap`."""
    columns = [_MS.alias("step"), *map(pl.col, LINES), (_MS - pl.col("host_gap")).alias("gpu")]
    return _mean(
        account.counted.select(column.std().fill_null(0.0) for column in columns).row(0, named=True)
        for account in accounts
    )
