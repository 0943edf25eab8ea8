"""Arithmetic on frames of `start_ns` and `end_ns`."""

import polars as pl

START, END = pl.col("start_ns"), pl.col("end_ns")
DURATION = END - START
# In a frame sorted by start: the latest end among the earlier rows.
REACHED = END.cum_max().shift(1)


def position_in(edges: pl.Series, values: pl.Series) -> pl.Series:
    """For each value, the index of the last edge at or before it; null where there is none."""
    count = edges.rechunk().search_sorted(values, side="right")
    if count.min() != 0:
        return count - 1  # without nulls, what follows is quicker too
    return pl.select(pl.when(count > 0).then(count - 1)).to_series()


def inside(times: pl.Series, intervals: pl.DataFrame) -> pl.Series:
    """For each time, whether it is in one of the intervals, which may overlap and be in any order."""
    intervals = intervals.select(START, END).sort("start_ns")
    reached = intervals["end_ns"].cum_max().gather(position_in(intervals["start_ns"], times))
    return (reached > times).fill_null(False)


def lies_within(spans: pl.DataFrame, intervals: pl.DataFrame) -> pl.Series:
    """For each span, whether its middle is in one of the intervals."""
    return inside(spans.select(START + DURATION // 2).to_series(), intervals)


def overlaps(spans: pl.DataFrame, intervals: pl.DataFrame) -> pl.DataFrame:
    """Rows of `span`, `interval` (row numbers) and the `ns` that they share, in order of span.

    Both frames are sorted, and within each nothing overlaps.

    intervals   ====    ======
    span          [--------]      two rows: 2 and 4 ns
    """
    starts, ends = intervals["start_ns"].rechunk(), intervals["end_ns"].rechunk()
    touched = pl.int_ranges(
        ends.search_sorted(spans["start_ns"], side="right"),
        starts.search_sorted(spans["end_ns"], side="left"),
        dtype=pl.UInt32,
    )
    interval = pl.col("interval")
    return (
        spans.select(START, END, span=pl.int_range(pl.len(), dtype=pl.UInt32), interval=touched)
        .explode("interval", empty_as_null=False)
        .select(
            "span",
            interval,
            ns=pl.min_horizontal(END, pl.lit(ends).gather(interval))
            - pl.max_horizontal(START, pl.lit(starts).gather(interval)),
        )
    )


def innermost(ranges: pl.DataFrame, moments: pl.DataFrame) -> pl.Series:
    """For each moment (`thread`, `at_ns`), the row of the innermost range that is open on its thread."""
    found = pl.repeat(None, moments.height, dtype=pl.UInt32, eager=True)
    still_open = pl.int_range(pl.len()) - END.sort().search_sorted(START, side="right")
    nested = (
        ranges.with_row_index("row")
        .filter(END > START, pl.col("thread").is_in(moments["thread"].unique().implode()))
        .with_columns(depth=still_open.over("thread"))
    )
    for (thread, _), level in sorted(nested.partition_by("thread", "depth", as_dict=True).items()):
        last = level.select(pl.col("row", "end_ns").gather(position_in(level["start_ns"], moments["at_ns"])))
        inside = (last["end_ns"] > moments["at_ns"]) & (moments["thread"] == thread)
        found = last["row"].zip_with(inside.fill_null(False), found)
    return found
