"""Fold a step into its repeating layers."""

from dataclasses import dataclass

import polars as pl

from nsyspipe.analysis.intervals import DURATION, REACHED, START
from nsyspipe.analysis.operations import CONTEXT, IS_MATMUL, LINE
from nsyspipe.result import NS_PER_MS

# A step has layers if this share of its operations, or this many different ones, recur equally often.
MIN_SHARE, MANY_NAMES = 0.15, 10
MIN_SPAN = 0.35  # of the step's operations lie within the layers; the rest may be drafts and preparation
UNEVEN = 2.6  # a spacing this many times the median shows a loop within a layer
CLOSE = 0.4  # a spacing under this share of the median shows a kernel that runs twice in a layer
AGREEING = 3  # operations that must share a count before it replaces a better supported one
FEW_DENSE = 1.5  # dense first layers add less than this factor to the count of the MoE layers
RICH = 1 / 3  # of the best count's operations: a higher count with so many is another type of layer
LAYER_PRODUCTS, LAYER_NORMS = 3, 2  # the fewest matrix products and norms that a whole layer has
MAIN_TIMES_NEXT = 1.5  # the graph that holds the model takes this much longer than a draft's or a piece
MAIN_OF_OPS, MAIN_OPS = 0.35, 100  # and has this share of the step's operations, or more than any piece has


@dataclass(frozen=True)
class Fold:
    layers: int
    context: int  # of an operation that runs once in each layer


def in_main_pass(ops: pl.DataFrame) -> pl.Series:
    """Where one graph holds the model, as a speculative cycle's verify pass does, its nodes; else all."""
    launches = (
        ops.filter("in_graph")
        .drop_nulls("call")
        .group_by("step", "call")
        .agg(ops=pl.len(), ns=DURATION.sum())
    )
    sizes = ops.group_by("step").agg(step_ops=pl.len())
    main = (
        launches.sort("ns", descending=True)
        .group_by("step")
        .agg(pl.col("call", "ops", "ns").first(), next_ns=pl.col("ns").slice(1, 1).sum())
        .join(sizes, on="step")
        .filter(
            pl.col("ns") > MAIN_TIMES_NEXT * pl.col("next_ns"),
            pl.col("ops") > (MAIN_OF_OPS * pl.col("step_ops")).clip(upper_bound=MAIN_OPS),
        )
    )
    chosen = pl.col("call").is_in(main["call"].implode()).fill_null(False)
    return ops.select(chosen | ~pl.col("step").is_in(main["step"].implode())).to_series()


def fold(step: pl.DataFrame) -> Fold | None:
    """Count the layers of one step.

    Most operations run once a layer, so take the count that evenly spaced operations share most. That can
    be the count of the commonest type of layer. A higher count replaces it if it is a little higher (a few
    dense layers before the MoE ones), if many operations share it too, or if each of its parts has
    attention and matrix products of its own (types that alternate).
    """
    spacing, attention, matmul, norm = (
        pl.col(name).diff().drop_nulls() for name in ("position", "attention", "matmul", "norm")
    )
    count = pl.len()
    contexts = (
        step.select(
            context=CONTEXT,
            position=pl.int_range(count),
            attention=(LINE == "attention").cum_sum(),
            matmul=IS_MATMUL.cum_sum(),
            norm=pl.col("normalises").cum_sum(),
        )
        .group_by("context")
        .agg(
            layers=count,
            spans=spacing.mean() * count >= MIN_SPAN * step.height,
            even=spacing.max() <= UNEVEN * spacing.median(),
            balanced=spacing.min() >= CLOSE * spacing.median(),
            whole=(attention.min() > 0) & (matmul.min() >= LAYER_PRODUCTS),
            normalised=norm.min() >= LAYER_NORMS,
        )
        # Dense and MoE layers in turn are spaced unevenly, but each has all the parts of a layer.
        .with_columns(pl.col("even", "balanced") | (pl.col("whole") & pl.col("normalised")))
        .filter("spans", "even")
    )
    counts = (
        contexts.sort("whole", "balanced", "context", descending=True)
        .group_by("layers")
        .agg(
            pl.col("context").first(),
            share=count * pl.col("layers").first() / step.height,
            names=count,
            whole=(pl.col("whole") & pl.col("balanced")).sum(),
        )
        # Counted twice, since the few kernels of an unfused norm recur very often.
        .sort(pl.col("share") * pl.col("names"), "layers", descending=[True, False])
    )
    if counts.is_empty() or (counts["share"][0] < MIN_SHARE and counts["names"][0] < MANY_NAMES):
        return None
    layers = pl.col("layers")
    slightly_more = (layers < FEW_DENSE * counts["layers"][0]) & (pl.col("names") >= AGREEING)
    as_rich = pl.col("names") >= max(MANY_NAMES, RICH * counts["names"][0])
    best = counts.filter((pl.int_range(count) == 0) | slightly_more | as_rich | (pl.col("whole") >= AGREEING))
    return Fold(*best.sort("layers").select("layers", "context").row(-1))


def typical_layer(ops: pl.DataFrame, begins: pl.Series) -> pl.DataFrame:
    """The commonest sequence from one layer's beginning to the next, with median `ms` and `gap_ms`."""
    place = pl.int_range(pl.len())
    layers = ops.select(
        "name_id",
        "line",
        "block",
        role=pl.col("role").cast(pl.String) if "role" in ops.columns else pl.lit(None, pl.String),
        layer=pl.lit(begins).cum_sum(),
        ns=DURATION,
        gap_ns=(START - REACHED).clip(0),
    ).filter(pl.col("layer").is_between(1, begins.sum() - 1))
    sequences = layers.group_by("layer", maintain_order=True).agg("name_id")
    if sequences.is_empty():
        return pl.DataFrame()
    alike = sequences.group_by("name_id", maintain_order=True).agg("layer")["layer"]
    commonest = alike[alike.list.len().arg_max() or 0]
    return (
        layers.filter(pl.col("layer").is_in(commonest.implode()))
        .with_columns(place=place.over("layer"))
        .group_by("place")
        .agg(
            pl.col("name_id", "line", "block", "role").first(),
            ms=pl.col("ns").median() / NS_PER_MS,
            gap_ms=pl.col("gap_ns").median().fill_null(0) / NS_PER_MS,
        )
        .sort("place")
        .drop("place")
    )
