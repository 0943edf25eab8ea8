"""Explain every interval in which the GPU runs nothing."""

from dataclasses import dataclass

import polars as pl

from nsyspipe.analysis.intervals import DURATION, END, REACHED, START, innermost, overlaps, position_in
from nsyspipe.analysis.operations import OPENS_LAUNCH
from nsyspipe.trace.model import CallKind, Rank

GAP_LINES = ("host_gap", "device_gap", "unexplained")
_KIND, _NS = pl.col("kind"), pl.col("ns")
CAUSES = {
    "host_code": _KIND.is_null(),
    "launch": _KIND == CallKind.LAUNCH,
    "graph_launch": _KIND == CallKind.GRAPH_LAUNCH,
    "cuda_call": _KIND > CallKind.GRAPH_LAUNCH,
}


@dataclass(frozen=True)
class Gaps:
    """A gap is the host's until the launch of the next operation returns, and the device's from then on.

    GPU    ====]                          [ next ====
    host            [ launch call ]
               |---- host_gap -----|device|
    """

    # A row for each gap: the `op` that ends it, its `step`, and its ns on each of GAP_LINES. `start_ns` and
    # `end_ns` bound the host's part, and `thread` launched the next operation and spent `calls_ns` in CUDA.
    table: pl.DataFrame
    # That thread's calls within the host's part: `gap` (a row of `table`, ascending), name_id, kind, ns.
    calls: pl.DataFrame

    def time_in(self, calls: pl.Expr) -> pl.Series:
        """For each gap, its time within the calls that fit."""
        gap = pl.col("gap")
        fitting = self.calls.select(gap, "ns", fits=calls).filter("fits")
        totals = fitting.select(gap, _NS.cum_sum()).filter(gap.ne_missing(gap.shift(-1)))
        sums = totals["ns"] - totals["ns"].shift(1, fill_value=0)
        return pl.zeros(self.table.height, pl.Int64, eager=True).scatter(totals["gap"], sums)

    def sites(self, rank: Rank, chosen: pl.Series) -> pl.DataFrame:
        """Where the host was during the chosen gaps: `ns` by `name_id`, of a CUDA call or an NVTX range.

        Host code has no `kind`. It counts for the innermost range at the middle of its gap, if there is one.
        """
        in_calls = (
            self.calls.filter(chosen.gather(self.calls["gap"])).group_by("name_id", "kind").agg(_NS.sum())
        )
        code = self.table.select(
            "thread", at_ns=START + DURATION // 2, ns=pl.col("host_gap") - pl.col("calls_ns")
        )
        code = code.filter(chosen, _NS > 0)
        rows = code.group_by(innermost(rank.ranges, code).alias("row")).agg(_NS.sum())
        in_code = rows.select(name_id=rank.ranges["name_id"].gather(rows["row"]), ns="ns")
        return pl.concat([in_calls, in_code], how="diagonal").group_by("name_id", "kind").agg(_NS.sum())


def by_cause(sites: pl.DataFrame) -> dict[str, int]:
    return sites.select(**{cause: _NS.filter(fits).sum() for cause, fits in CAUSES.items()}).row(
        0, named=True
    )


def idle_gaps(rank: Rank, ops: pl.DataFrame, step_starts: pl.Series) -> Gaps:
    ordered = ops.select(
        START,
        END,
        "call",
        known=pl.col("call").is_not_null() & (pl.col("lost_before") == 0),
        opens=OPENS_LAUNCH,
    ).with_row_index("op")
    if not ordered["start_ns"].is_sorted():
        ordered = ordered.sort("start_ns", maintain_order=True)
    gaps = ordered.with_columns(start_ns=REACHED, end_ns=START).filter(END > START).rechunk()
    known, host_end = pl.col("known"), pl.col("host_end")
    returned = pl.lit(rank.calls["end_ns"].gather(gaps["call"]))
    # Once a graph has begun, its further nodes do not wait for the host.
    gaps = gaps.with_columns(
        host_end=pl.when(known & pl.col("opens")).then(returned.clip(START, END)).otherwise(START)
    )
    table = gaps.select(
        "op",
        START,
        end_ns=host_end,
        step=position_in(step_starts, gaps["start_ns"]).set_sorted(),
        thread=rank.calls["thread"].gather(gaps["call"]),
        host_gap=host_end - START,
        device_gap=(END - host_end) * known,
        unexplained=DURATION * ~known,
    )
    found = Gaps(table, _calls_within(rank, table))
    return Gaps(table.with_columns(calls_ns=found.time_in(pl.lit(True))), found.calls)


def _calls_within(rank: Rank, gaps: pl.DataFrame) -> pl.DataFrame:
    hosted = gaps.select(START, END, "thread").with_row_index("gap").filter(END > START)
    parts = [pl.DataFrame(schema={"gap": pl.UInt32, "name_id": pl.UInt32, "kind": pl.UInt8, "ns": pl.Int64})]
    for thread in hosted["thread"].unique():
        on_thread = pl.col("thread") == thread
        spans, calls = hosted.filter(on_thread).rechunk(), rank.calls.filter(on_thread).rechunk()
        if (calls["start_ns"][1:] < calls["end_ns"][:-1]).any():
            calls = calls.with_columns(start_ns=pl.max_horizontal(START, REACHED), end_ns=END.cum_max())
        shared = overlaps(spans, calls)
        named = calls.select(pl.col("name_id", "kind").gather(shared["interval"]))
        parts.append(named.select(spans["gap"].gather(shared["span"]), "name_id", "kind", shared["ns"]))
    calls = pl.concat(parts).rechunk()
    return calls if calls["gap"].is_sorted() else calls.sort("gap")
