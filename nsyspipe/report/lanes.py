"""Events laid out in lanes, in the compact form that templates/timeline.js draws."""

import base64
import gzip
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import polars as pl

from nsyspipe.analysis.intervals import DURATION, END, START

MAX_GPU_LANES = 12  # unless there are more ranks than that
MAX_STREAMS_OF_RANK = 4
_SOURCE = pl.col("source")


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
    """The host, then the busiest stream with the gaps, then the next streams, and the rest in one."""
    yield "host", events.filter(_SOURCE == "host")
    busy = events.filter(_SOURCE == "kernel").group_by("stream").agg(ns=DURATION.sum())
    streams = busy.sort("ns", "stream", descending=[True, False])["stream"].to_list()
    alone = streams if len(streams) <= most_streams else streams[: most_streams - 1]
    on_gpu, stream = events.filter(_SOURCE != "host"), pl.col("stream")
    yield "GPU", on_gpu.filter(stream.is_null() | (stream == alone[0])) if alone else on_gpu
    for number in alone[1:]:
        yield f"stream {number}", on_gpu.filter(stream == number)
    if alone and alone != streams:
        yield "other streams", on_gpu.filter(~stream.is_in(alone))


def _lane(label: str, events: pl.DataFrame) -> dict[str, Any]:
    columns = events.sort("start_ns", "end_ns", "activity").select(
        "activity",
        after_ns=START - END.shift(1, fill_value=0),  # mostly zero, which compresses to nothing
        ns=DURATION,
    )
    return {"label": label, **columns.to_dict(as_series=False)}
