"""The data behind the page's timeline: the steps, their events, and what each click marks."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from nsyspipe.analysis.findings.wording import where
from nsyspipe.analysis.intervals import END, START, position_in
from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.analysis.one_step import middle_half
from nsyspipe.analysis.window import RankEvents, Window
from nsyspipe.report.activities import ACTIVITY, events_of
from nsyspipe.report.lanes import packed_lanes
from nsyspipe.report.marks import Mark, marks
from nsyspipe.result import LINES, NS_PER_MS, Attribution
from nsyspipe.support.text import printable, shorten

MAX_EVENTS = 1_200_000  # some 3 MB of the page
MAX_STEPS = 400  # so that each has a bar wide enough to click
_NS, _STEP, _ACTIVITY = pl.col("ns"), pl.col("step"), pl.col("activity")


def explorer(result: Attribution, window: Window) -> dict[str, Any]:
    """templates/explorer.js reads this."""
    steps = _steps(window, window.events([rank.rank for rank in result.ranks].index(window.leader)))
    activities, events, loads = _read_ranks(result, window, steps)
    typical = window.typical if window.typical is not None else steps["step"][0]
    clicks = {
        key: _click(mark, activities, steps, loads, typical)
        | {"has_means": mark.kind in (None, result.phase)}
        for key, mark in marks(result).items()
    }
    first = result.step.number if result.step else typical
    wanted = [first, typical, window.slowest, *(click["step"] for click in clicks.values())]
    steps = _within_limits(steps, loads, [number for number in wanted if number is not None])
    kept = {rank: _of_steps(own, steps.filter("drawn")) for rank, own in events.items()}
    most = MAX_EVENTS // len(kept)  # for one step that is too large by itself
    cut_ns = [own["start_ns"].sort()[most] for own in kept.values() if own.height > 2 * most]
    return {
        "steps": steps.to_dicts(),
        "leader": window.leader,
        "first": first,
        "typical": window.typical,
        "typical_means": _typical_means(result, window),
        "slowest": window.slowest,
        "cut_ns": min(cut_ns, default=None),
        "activities": list(_described(activities.sort("activity"), result)),
        "marks": clicks,
        "lanes": packed_lanes({r: e.filter(START < min(cut_ns)) if cut_ns else e for r, e in kept.items()}),
    }


def _typical_means(result: Attribution, window: Window) -> dict[str, Any] | None:
    """What `--step` compares a step with."""
    typical = middle_half(window.steps.filter(rank=window.leader, kind=result.phase))
    means = typical.select(pl.col("ms").mean(), ledger=pl.struct(pl.col(LINES).mean().round(4)))
    return means.row(0, named=True) if typical.height else None


def _read_ranks(
    result: Attribution, window: Window, steps: pl.DataFrame
) -> tuple[pl.DataFrame, dict[int, pl.DataFrame], pl.DataFrame]:
    """One rank at a time, which bounds the memory. Returns the numbered activities with their means, the
    events of each rank that is drawn, and their `ns` and `len` by `step` and `activity`.
    """
    moving_data = window.names.filter("moves_data")["name"]
    known: list[pl.DataFrame] = []
    means: list[pl.DataFrame] = []
    events, loads = {}, []
    for index, rank in enumerate(result.ranks):
        read = window.events(index, keep=False)
        own = events_of(read, moving_data)
        known.append(own.group_by(ACTIVITY).len().sort("len", *ACTIVITY, descending=True).drop("len"))
        activities = pl.concat(known).unique(maintain_order=True).with_row_index("activity")
        own = own.join(activities, on=ACTIVITY, nulls_equal=True)
        means += _means(own, read.steps.filter(kind=result.phase)["step"], result)
        if rank.rank in window.ranks_on_one_clock:
            loads.append(_in_steps(own, steps).group_by("step", "activity").agg(_NS.sum(), pl.len()))
            events[rank.rank] = own.select("activity", "source", "stream", START, END)
    over_ranks = pl.concat(means).group_by("activity").agg(pl.col("ms", "calls").sum() / len(means))
    return activities.join(over_ranks, on="activity", how="left").fill_null(0), events, pl.concat(loads)


def _means(events: pl.DataFrame, counted: pl.Series, result: Attribution) -> Iterator[pl.DataFrame]:
    """Each activity's `ms` and `calls` as the ledger counts them, which leaves out a rank without steps."""
    if counted.len() or not result.step_count:
        chosen = events.filter(_STEP.is_in(counted.implode())) if result.step_count else events
        sums = chosen.group_by("activity").agg(ms=_NS.sum() / NS_PER_MS, calls=pl.len())
        yield sums.with_columns(pl.col("ms", "calls") / max(1, counted.len()))


def _steps(window: Window, leader: RankEvents) -> pl.DataFrame:
    """The leader's steps, each with the span of its middle layer. With none, the window stands in."""
    if not leader.steps.height:
        whole = leader.operations.select(START.min(), END.max())
        return whole.with_columns(step=pl.lit(0, pl.UInt32), kind=None, ms=(END - START) / NS_PER_MS)
    layer = pl.col("layer")
    layers = (
        leader.operations.filter(layer == layer.max().over("step") // 2)
        .group_by("step")
        .agg(layer.first(), layer_start_ns=START.min(), layer_end_ns=END.max())
    )
    figures = window.steps.filter(rank=window.leader).select(
        "step", "ms", "batch", "launch", ledger=pl.struct(pl.col(LINES).round(4))
    )
    return leader.steps.join(figures, on="step").join(layers, on="step", how="left").sort("step")


def _in_steps(events: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    """Give each event the leader's `step` in which it starts: ranks number their own steps differently."""
    place = position_in(steps["start_ns"], events["start_ns"])
    within = START < pl.lit(steps["end_ns"].gather(place))
    return events.with_columns(step=pl.when(within).then(steps["step"].gather(place)))


def _of_steps(events: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    """Those that reach into one of the steps."""
    last_begun = position_in(steps["start_ns"], events["end_ns"])
    return events.filter(START < pl.lit(steps["end_ns"].gather(last_begun)))


def _click(
    mark: Mark, activities: pl.DataFrame, steps: pl.DataFrame, loads: pl.DataFrame, typical: int
) -> dict[str, Any]:
    """A finding leads to the typical step, unless most of its time is in others: then to the worst."""
    marked = activities.filter(mark.fits)["activity"].sort()
    step = None
    if mark.kind:
        sums = loads.filter(_ACTIVITY.is_in(marked.implode())).group_by("step").agg(_NS.sum())
        each = steps.filter(kind=mark.kind).join(sums, on="step", how="left").select("step", _NS.fill_null(0))
        is_usual = each.select(((_STEP == typical) & (2 * _NS >= _NS.mean())).any()).item()
        step = typical if is_usual or each.is_empty() else each.sort("ns", "step")["step"][-1]
    return {"title": mark.title, "activities": marked.to_list(), "step": step}


def _within_limits(steps: pl.DataFrame, loads: pl.DataFrame, wanted: Sequence[int]) -> pl.DataFrame:
    """Of too many steps the slowest of each stretch, so that no stall is hidden. `drawn` says which have
    their events: the wanted ones, the slowest of each kind and batch, and then the slowest of the rest.
    """
    stretch = pl.int_range(pl.len()) * MAX_STEPS // pl.len()
    priority = _STEP.replace_strict(
        {number: place for place, number in reversed(list(enumerate(wanted)))}, default=None
    )
    place_by_time = pl.col("ms").rank("ordinal", descending=True)
    alike = [column for column in ("kind", "batch") if column in steps.columns]
    return (
        steps.with_columns(stretch=stretch, priority=priority)
        .filter((place_by_time.over("stretch") == 1) | pl.col("priority").is_not_null())
        .join(loads.group_by("step").agg(pl.col("len").sum()), on="step", how="left")
        .sort("priority", place_by_time.over(alike) > 1, -pl.col("ms"), nulls_last=True)
        .with_columns(drawn=(pl.col("len").fill_null(0).cum_sum() <= MAX_EVENTS) | (_STEP == wanted[0]))
        .sort("step")
        .drop("stretch", "priority", "len")
    )


def _described(activities: pl.DataFrame, result: Attribution) -> Iterator[dict[str, Any]]:
    # A capture samples Python just before it traces, so no sample falls into a particular gap.
    hint = {}
    if result.host_functions:
        busiest = result.host_functions[0]
        hint["busiest Python function"] = printable(f"{where(busiest)}, {busiest.ms:.2f} ms a step")
    for each in activities.select("source", "line", "name", "role", "ms", "calls", "cause").to_dicts():
        name = printable(each["name"])
        each["name"] = short_name(name, 90) if each["source"] == "kernel" else shorten(name, 120)
        if each.pop("cause") == "host_code":
            each["hint"] = hint
        yield each
