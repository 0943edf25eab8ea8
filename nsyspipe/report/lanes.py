"""Events laid out in lanes, in the compact form that templates/timeline.js draws."""

import base64
import gzip
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import polars as pl

from nsyspipe.analysis.intervals import DURATION, END, REACHED, START

MAX_GPU_LANES = 12  # unless there are more ranks than that
MAX_STREAMS_OF_RANK = 4
_SOURCE, _STREAM = pl.col("source"), pl.col("stream")


def packed_lanes(events: Mapping[int, pl.DataFrame]) -> str:
    """From each rank's events with their `activity`: JSON, compressed, in base 64."""
    most_streams = min(MAX_STREAMS_OF_RANK, max(1, MAX_GPU_LANES // len(events)))
    lanes = [
        _lane(label if len(events) == 1 else f"rank {rank} {label}", rows)
        for rank, own in events.items()
        for label, rows in _lanes_of_rank(own, most_streams)
    ]
    return base64.b64encode(gzip.compress(msgspec.json.encode(lanes), 5, mtime=0)).decode()


def _lanes_of_rank(events: pl.DataFrame, most_streams: int) -> Iterator[tuple[str, pl.DataFrame]]:
    """A graph spreads its nodes over streams even where they run in turn. So only a kernel that runs beside
    another leaves the GPU's lane, unless it is on the busiest stream.
    """
    yield "host", events.filter(_SOURCE == "host")
    kernels = events.filter(_SOURCE == "kernel").sort("start_ns")
    overlaps = ((START < REACHED) | (END > START.shift(-1))).fill_null(False)
    is_beside = overlaps & ~_STREAM.is_in(_busiest_first(kernels)[:1]) & (most_streams > 1)
    yield "GPU", pl.concat([kernels.filter(~is_beside), events.filter(_SOURCE == "gap")])
    beside = kernels.filter(is_beside)
    streams = _busiest_first(beside)
    alone = streams if len(streams) < most_streams else streams[: most_streams - 2]
    for number in alone:
        yield f"stream {number}", beside.filter(stream=number)
    if alone != streams:
        yield "other streams", beside.filter(~_STREAM.is_in(alone))


def _busiest_first(kernels: pl.DataFrame) -> list[int]:
    busy = kernels.group_by("stream").agg(ns=DURATION.sum())
    return busy.sort("ns", "stream", descending=[True, False])["stream"].to_list()


def _lane(label: str, events: pl.DataFrame) -> dict[str, Any]:
    columns = events.sort("start_ns", "end_ns", "activity").select(
        "activity",
        after_ns=START - END.shift(1, fill_value=0),  # mostly zero, which compresses to nothing
        ns=DURATION,
    )
    return {"label": label, **columns.to_dict(as_series=False)}
