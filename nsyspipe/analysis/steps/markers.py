"""Steps from the ranges that a server puts around its forward pass, or from a user's pattern."""

import re
from dataclasses import dataclass

import polars as pl

from nsyspipe.analysis.intervals import REACHED, START, position_in
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import known_servers
from nsyspipe.servers.generic import Marker
from nsyspipe.trace.model import Rank

_TEXT = pl.col("name").str


@dataclass(frozen=True)
class Marked:
    method: str
    server: str | None
    steps: pl.DataFrame  # each step's `first` operation; its `kind`, `requests` and `marked_tokens`, or null


def _pass_of(marker: Marker) -> pl.Expr:
    """What a range's name says of its pass; null where it does not tell."""
    says = (pl.when(_TEXT.contains(pattern)).then(pl.lit(kind)) for pattern, kind in marker.passes)
    return pl.coalesce(*says, pl.lit(None, pl.String))


def _sum_of_groups(pattern: str) -> pl.Expr:
    numbers = (_TEXT.extract(pattern, 1 + group) for group in range(re.compile(pattern).groups))
    return pl.sum_horizontal((each.cast(pl.Int64, strict=False) for each in numbers), ignore_nulls=False)


def matching(names: pl.DataFrame, pattern: str, flag: str) -> pl.Series:
    """For each name, whether the user's pattern is found in it."""
    try:
        return names["name"].str.contains(pattern)
    except pl.exceptions.PolarsError as error:
        cause = next(
            (line for line in str(error).splitlines() if line.startswith("error: ")), "error: too large"
        )
        raise NsyspipeError(
            f"{flag} {pattern!r} is not a usable regular expression ({cause.removeprefix('error: ')}). "
            r"Write \[ \( \* for those characters themselves."
        ) from error


def marked_steps(rank: Rank, ops: pl.DataFrame, names: pl.DataFrame, pattern: str | None) -> Marked | None:
    """From the ranges that match the user's pattern, or else from those of a known server."""
    known = [(server, marker) for server in known_servers().values() for marker in server.markers]
    searches = [
        (f"{server.title}'s markers", server.name, each.pattern, _pass_of(each)) for server, each in known
    ]
    if pattern is not None:
        says = pl.coalesce(
            *(pl.when(_TEXT.contains(marker.pattern)).then(_pass_of(marker)) for _, marker in known),
            _pass_of(Marker(pattern, (("(?i)prefill", "prefill"),))),
        )
        searches = [("--step-marker", None, pattern, says)]
    requests = pl.coalesce(
        pl.when(_TEXT.contains(each.pattern)).then(_TEXT.extract(each.batch).cast(pl.Int64, strict=False))
        for _, each in known
        if each.batch
    )
    tokens = pl.coalesce(
        pl.when(_TEXT.contains(each.pattern)).then(_sum_of_groups(each.tokens))
        for _, each in known
        if each.tokens
    )
    ranges = rank.ranges.with_columns(names["name"].gather(rank.ranges["name_id"]))
    for method, server_name, regex, says in searches:
        markers = ranges.filter(_TEXT.contains(regex))
        markers = markers.filter((START >= REACHED).fill_null(True)).with_columns(
            says=says, requests=requests, marked_tokens=pl.when(says == "prefill").then(tokens)
        )
        if markers.height and (steps := _steps(rank, ops, _cycles(markers))).height:
            return Marked(method, server_name, steps)
    return None


def _cycles(markers: pl.DataFrame) -> pl.DataFrame:
    """Make one step of the draft passes, the verify pass and its follow-up."""
    says = pl.col("says")
    within_cycle = says.is_in(["draft", "verify"]) & (says.shift(1) == "draft")
    # A server may call the follow-up a draft. It then opens the next cycle, unless a prefill comes instead.
    leads_to = pl.when(says != "draft").then(says).backward_fill()
    trailing = ((says == "draft") & (leads_to == "prefill")).fill_null(False)
    return (
        markers.filter(says.ne_missing("follow-up") & ~trailing)
        .filter(~within_cycle.fill_null(False))
        .select(
            "start_ns",
            "requests",
            "marked_tokens",
            kind=says.replace({"draft": "decode", "verify": "decode"}),
        )
    )


def _steps(rank: Rank, ops: pl.DataFrame, markers: pl.DataFrame) -> pl.DataFrame:
    """An operation belongs to the last marker before its launch, since sampling follows outside the range."""
    marker = position_in(
        markers["start_ns"], rank.calls["start_ns"].gather(ops["call"]).forward_fill().fill_null(-(2**62))
    )
    return (
        marker.to_frame("marker")
        .with_row_index("first")
        .filter(pl.col("marker").is_not_null() & pl.col("marker").is_first_distinct())
        .select(
            pl.col("first").cast(pl.Int64),
            *(
                pl.lit(markers[name]).gather("marker").alias(name)
                for name in ("kind", "requests", "marked_tokens")
            ),
        )
    )
