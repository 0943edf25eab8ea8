"""A window as Chrome trace JSON, for Perfetto: a process for each rank, and a thread for each track.

Only times, figures, and the names of kernels, calls, ranges and functions are written.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import polars as pl

from nsyspipe.analysis.intervals import DURATION, END, START
from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.analysis.window import RankEvents, Window
from nsyspipe.result import LINES, Attribution

OPENING = '{"otherData":{"writer":"nsyspipe export"},"displayTimeUnit":"ns","traceEvents":[\n'
ROWS_AT_ONCE = 50_000


class Track(NamedTuple):
    title: str
    category: str
    slices: pl.DataFrame  # name, start_ns and end_ns. The other columns are their arguments.
    nested: bool = False


def chrome_trace(result: Attribution, window: Window, steps: range | None = None) -> Iterator[str]:
    """The file's text, in pieces. `steps` are numbers of the leading rank's steps."""
    ranks = {rank.rank: window.events(index) for index, rank in enumerate(result.ranks)}
    wanted = pl.lit(True)
    if steps:
        chosen = ranks[window.leader].steps.filter(pl.col("step").is_between(steps[0], steps[-1]))
        wanted = (chosen["start_ns"][0] < END) & (chosen["end_ns"][-1] > START)
    # Perfetto drops what begins before 0. Otherwise the times stay those that Nsight Systems shows.
    tables = (table for events in ranks.values() for table in vars(events).values())
    zero_ns = min(0, *(table["start_ns"][0] for table in tables if table.height))
    threads = itertools.count(len(ranks) + 1)  # one with a process's number would be its main thread
    for pid, rank in enumerate(result.ranks, 1):
        title = f"Rank {rank.rank}" + f", {rank.gpu}" * bool(rank.gpu)
        title += ", on its own clock" * (rank.rank not in window.ranks_on_one_clock)
        yield (OPENING if pid == 1 else ",\n") + _metadata("process_name", pid, pid, name=title)
        for track in _tracks(ranks[rank.rank], window.steps.filter(rank=rank.rank)):
            for lane, slices in enumerate(_lanes(track.slices.filter(wanted), track.nested)):
                thread, title = next(threads), track.title + f" ({lane + 1})" * (lane > 0)
                yield ",\n" + _metadata("thread_name", pid, thread, name=title)
                yield ",\n" + _metadata("thread_sort_index", pid, thread, sort_index=thread)
                for rows in slices.iter_slices(ROWS_AT_ONCE):
                    yield ",\n" + _encoded(rows, pid, thread, track.category, zero_ns)
    yield "\n]}\n"


def _tracks(events: RankEvents, ledgers: pl.DataFrame) -> Iterator[Track]:
    lines = (pl.when(pl.col(line) > 0).then(pl.col(line).round(6)).alias(f"{line}_ms") for line in LINES)
    steps = events.steps.join(ledgers.select("step", "batch", "tokens", "launch", *lines), on="step")
    yield Track("Steps", "step", steps.with_columns(name=pl.format("{} step {}", "kind", "step")))

    operations = events.operations.with_columns(role=pl.coalesce(pl.col("role", "category").cast(pl.String)))
    layers = _runs(operations.drop_nulls("layer"), "step", "layer")
    yield Track("Layers", "layer", layers.with_columns(name=pl.format("layer {}", "layer")))
    # Numbered across streams, or two far-apart copies on a side stream would make one long slice.
    operations = operations.with_columns(turn=pl.struct("step", "layer", "block", "role").rle_id())
    streams = operations.sort("stream", maintain_order=True).partition_by("stream")
    roles = pl.concat(_runs(own, "turn", "step", "layer", "block", "role") for own in streams)
    yield Track("Operators", "role", roles.drop("turn").rename({"role": "name"}))

    line, what = (
        pl.col("line").cast(pl.String),
        pl.coalesce(pl.col("function", "site", "cause").cast(pl.String)),
    )
    name = pl.concat_str(line, what, separator=": ", ignore_nulls=True)
    yield Track("Gaps", "gap", events.gaps.with_columns(name=name))

    short = {name: short_name(name) for name in operations["name"].unique()}
    for own in streams:
        kernel = pl.col("name").cast(pl.String)
        kernels = own.select(
            *(START, END, "step", "layer", "role", "in_graph"),
            line="category",
            full_name=kernel,
            name=kernel.replace_strict(short),
        )
        yield Track(f"Stream {own['stream'][0]}", "operation", kernels)
    for own in events.host.sort("thread", maintain_order=True).partition_by("thread"):
        yield Track(f"Host thread {own['thread'][0]}", "host", own.drop("thread"), nested=True)


def _runs(operations: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """A slice for each run of operations with equal keys. It ends where the next begins, at the latest."""
    runs = operations.group_by(run=pl.struct(keys).rle_id(), maintain_order=True).agg(
        pl.col(keys).first(), START.min(), END.max()
    )
    return runs.drop("run").with_columns(end_ns=pl.min_horizontal(END, START.shift(-1)))


def _lanes(slices: pl.DataFrame, nested: bool) -> list[pl.DataFrame]:
    """Perfetto drops a slice that partly overlaps another of its thread, so each takes a free lane."""
    slices = slices.sort(START, -END, maintain_order=True)
    if slices.select((END.shift(1) <= START).all()).item():
        return [slices] if slices.height else []
    open_ends: list[list[int]] = []  # by lane, the innermost last
    lanes = []
    for start, end in slices.select(START, END).iter_rows():
        for lane, ends in enumerate(open_ends):  # noqa: B007
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or (nested and end <= ends[-1]):
                break
        else:
            lane = len(open_ends)
            open_ends.append([])
        open_ends[lane].append(end)
        lanes.append(lane)
    return slices.with_columns(lane=pl.Series(lanes)).partition_by("lane", include_key=False)


def _metadata(kind: str, pid: int, thread: int, **arguments: Any) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": pid, "tid": thread, "args": arguments})


def _encoded(slices: pl.DataFrame, pid: int, thread: int, category: str, zero_ns: int) -> str:
    def microseconds(ns: pl.Expr) -> pl.Expr:
        return (ns / 1000).round(3)

    event = pl.struct(
        ph=pl.lit("X"),
        cat=pl.lit(category),
        name="name",
        pid=pid,
        tid=thread,
        ts=microseconds(START - zero_ns),
        dur=microseconds(DURATION),
        args=pl.struct(pl.exclude("name", "start_ns", "end_ns")),
    )
    # A quote within a name is escaped, so this matches keys only.
    text = event.struct.json_encode().str.replace_all(r',"\w+":null', "").str.replace(r'\{"\w+":null,?', "{")
    return ",\n".join(slices.select(text).to_series())
