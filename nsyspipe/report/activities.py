"""A rank's kernels, gaps and host calls as one table of events, which the page draws and marks.

Events that no mark tells apart are one *activity*, so an event is only an activity, a start and an end.
"""

import polars as pl
from polars import selectors

from nsyspipe.analysis.findings.bulk_copy import LATENCY_NS
from nsyspipe.analysis.findings.tiny_kernels import TINY_NS
from nsyspipe.analysis.intervals import DURATION, END, START, innermost
from nsyspipe.analysis.window import RankEvents
from nsyspipe.report.wording import CAUSES

# `source` is kernel, gap or host. `line` is the ledger's, `idle`, or one of HOST_LINES.
ACTIVITY = ("source", "line", "name", "role", "block", "cause", "tiny", "bulk")
HOST_LINES = {
    "launch": "launch call",
    "graph_launch": "launch call",
    "sync": "sync call",
    "copy": "other call",
    "other": "other call",
    "range": "NVTX range",
}
_GAP_NAMES = {
    "device_gap": "between launched kernels",
    "unexplained": "idle, with records missing",
    "idle": "waiting for requests",
}


def events_of(rank: RankEvents, moving_data: pl.Series) -> pl.DataFrame:
    """The columns of ACTIVITY, `start_ns` and `end_ns`; on the GPU also `step` and the ledger's `ns`."""
    kernels = rank.operations.select(
        "step",
        "stream",
        "name",
        "role",
        "block",
        START,
        END,
        source=pl.lit("kernel"),
        line="category",
        ns="ledger_ns",
        tiny=(DURATION < TINY_NS) & (pl.col("category") != "memory"),
        bulk=(DURATION > LATENCY_NS) & pl.col("name").is_in(moving_data.implode()),
    )
    texts = (selectors.string() | selectors.enum()).cast(pl.Categorical)
    parts = (kernels, _gaps(rank.gaps), _host(rank.host))
    return pl.concat((part.with_columns(texts) for part in parts), how="diagonal")


def _gaps(gaps: pl.DataFrame) -> pl.DataFrame:
    line, cause, site, function = (
        pl.col(key).cast(pl.String) for key in ("line", "cause", "site", "function")
    )
    within = pl.concat_str(function, site, separator=" in ", ignore_nulls=True)
    doing = (
        pl.when(cause != "host_code")
        .then(pl.coalesce(site, cause.replace(CAUSES)))
        .when(within != "")
        .then(pl.lit("host code: ") + within)
        .otherwise(pl.lit("host code"))
    )
    return gaps.select(
        "step",
        "line",
        "cause",
        START,
        END,
        source=pl.lit("gap"),
        name=pl.when(line == "host_gap").then(doing).otherwise(line.replace(_GAP_NAMES)),
        ns=DURATION.cast(pl.Float64),
    )


def _host(host: pl.DataFrame) -> pl.DataFrame:
    """The thread that launches most, cut so that only its innermost call or range shows at any time."""
    launchers = host.filter(pl.col("kind").is_in(["launch", "graph_launch"]))["thread"]
    own = host.filter(pl.col("thread").is_in(launchers.mode().sort().head(1).implode()))
    own = own.sort("start_ns", "end_ns", descending=[False, True])
    edges = pl.concat([own["start_ns"], own["end_ns"]]).unique().sort()
    pieces = pl.DataFrame({"start_ns": edges[:-1], "end_ns": edges[1:]})
    rows = innermost(own, pieces.select(at_ns=START).with_columns(thread=pl.lit(own["thread"]).first()))
    return (
        pieces.with_columns(row=rows)
        .drop_nulls()
        .select(
            START,
            END,
            source=pl.lit("host"),
            name=pl.lit(own["name"]).gather("row"),
            line=pl.lit(own["kind"].cast(pl.String).replace(HOST_LINES)).gather("row"),
        )
    )
