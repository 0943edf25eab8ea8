"""Given the step's period, find the operation with which each step begins."""

import polars as pl

from nsyspipe.analysis.intervals import REACHED, START, position_in
from nsyspipe.analysis.operations import NAME, OPENS_LAUNCH
from nsyspipe.analysis.steps.period import TOLERANCE, Level
from nsyspipe.trace.model import OpKind

NEARBY = 0.2  # an anchor further than this share of a period from the boundary locates it badly
SAME_BOUNDARY = 0.35  # two anchors whose boundaries are within this share of a period mean the same one


def step_starts(level: Level) -> pl.Series:
    """Positions in launch order, ascending."""
    examples = _boundaries_in_samples(level)
    # A name that runs twice a step, unevenly, has about the period in its longer spacing.
    in_units = pl.Series([level.count_in_units(marks) for marks in level.anchors["marks"]])
    anchors = level.anchors.filter(in_units < TOLERANCE * level.units.height)
    # A burst begins at a varying place. One that the window's edges give a unit more is no better for it.
    best = anchors.filter(pl.col("regular") >= anchors["regular"][0] - 1)
    best = best.filter(~pl.col("bursts") | pl.col("bursts").all())
    offsets = [(_offset(marks, examples, level.period), marks) for marks in best["marks"]]
    offset, marks = min(offsets, key=lambda pair: level.period if pair[0] is None else abs(pair[0]))
    starts = marks + (offset or 0)
    # A new batch size or a prefill may lack the first anchor. The others then stand in for it.
    for marks in anchors["marks"]:
        edges = pl.concat([pl.Series([0, level.ops.height], dtype=starts.dtype), starts]).sort()
        is_long = edges.diff().shift(-1) > TOLERANCE * level.period
        if not is_long.any():
            break
        offset = _offset(marks, starts, level.period)
        if offset is not None and abs(offset) <= NEARBY * level.period:
            proposed = marks + offset
            is_new = _distances(proposed, starts).abs() >= SAME_BOUNDARY * level.period
            starts = pl.concat(
                [starts, proposed.filter(is_new & is_long.gather(position_in(edges, proposed)))]
            ).sort()
    starts = starts.filter(starts.is_between(0, level.ops.height - 1))
    opening = level.ops.select(pl.when(OPENS_LAUNCH).then(pl.int_range(pl.len())).forward_fill())
    return opening.to_series().gather(starts).unique().sort()


def _boundaries_in_samples(level: Level) -> pl.Series:
    """The place, once in a step and outside a graph, that follows a copy to the host or the longest idle."""
    places = []
    for first, length in level.samples:
        pair = NAME * 2**32 + NAME.shift(1)
        places.append(
            level.ops.slice(first, length + 1)
            .select(
                position=first + pl.int_range(pl.len(), dtype=pl.Int32),
                pair=pair,
                idle_ns=START - REACHED,
                delivered=pl.col("kind").shift(1) == OpKind.COPY_TO_HOST,
                possible=OPENS_LAUNCH & pair.is_unique(),
            )
            .slice(1)
            .filter("possible")
        )
    ranked = (
        pl.concat(places)
        .group_by("pair")
        .agg(
            "position",
            pl.col("delivered").first(),
            pl.col("idle_ns").median(),
            usual=pl.len() * 2 > len(places),
        )
        .sort("usual", "delivered", "idle_ns", "pair", descending=True)
    )
    positions: pl.Series = ranked["position"][0] if ranked.height else level.marks
    return positions.sort()


def _distances(positions: pl.Series, targets: pl.Series) -> pl.Series:
    """The signed distance from each position to the nearest target."""
    found = positions.to_frame("position").join_asof(
        targets.to_frame("target"), left_on="position", right_on="target", strategy="nearest"
    )
    return found["target"] - found["position"]


def _offset(marks: pl.Series, boundaries: pl.Series, period: float) -> int | None:
    distances = _distances(marks, boundaries)
    near = distances.filter(distances.abs() <= period / 2 + 1).sort()
    return int(near[near.len() // 2]) if near.len() else None
