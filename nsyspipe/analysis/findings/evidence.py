"""One rank's time, from which each finding claims what supports it. No nanosecond is claimed twice."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat

import polars as pl

from nsyspipe.analysis.findings.syncs import find_syncs
from nsyspipe.analysis.ledger.gaps import Gaps
from nsyspipe.result import NS_PER_MS
from nsyspipe.servers.situation import Launch
from nsyspipe.trace.model import CallKind, Rank

TOP_CULPRITS = 3
# A pause is this long, and this many times the longest gap of a usual step. Tracing cannot make one.
PAUSE_NS, PAUSE_TIMES_USUAL = 1_000_000, 3
PREFILL_PAUSE_NS = 10_000_000  # a window has too few prefills to show their usual gaps, which are far shorter

_NS = pl.col("ns")


@dataclass(frozen=True)
class Support:
    """A finding's evidence on one rank, for each step."""

    ms: float = 0.0
    count: float = 0.0
    # For idle time: weighted, so that its mean over the ranks is the time on the critical path.
    critical_ms: float = 0.0
    # Kernels, or places in the host, as (name_id, ms), the largest first.
    culprits: tuple[tuple[int | None, float], ...] = ()
    details: Mapping[str, float] = field(default_factory=dict)  # whatever else its `find` needs


@dataclass(frozen=True)
class Evidence:
    support: dict[str, Support] = field(default_factory=dict)  # by the finding's id
    # The host's gaps in three parts.
    graph_tracing: Support = Support()  # in launches of graphs that were traced by node
    pauses: Support = Support()  # rare and long
    recurring: Support = Support()  # the rest, from which findings claim
    prefill_pauses: Support = Support()  # in the prefills that interrupt, and so outside the ledger
    launch: Launch | None = None
    overlaps: bool | None = None
    replay_ms: float | None = None  # the mean of the steps in a whole graph, if others are not


class RankTimes:
    """What a detector measures. It is large, and lives only while its rank is analysed.

    names    the name of each `name_id`
    ops      the operations in launch order: start_ns, end_ns, name_id, kind, line, part, block, step, traits
    shares   the ledger's `ns` for each `op`
    gaps     the idle intervals, each ended by an `op`
    steps    the steps that are analysed; `piecemeal` is true where the model is launched in many parts
    syncs    see syncs.py

    `ops`, `shares` and `gaps.table` cover the whole window. Their column `analysed` is true within `steps`.
    """

    def __init__(
        self,
        rank: Rank,
        names: pl.Series,
        ops: pl.DataFrame,
        shares: pl.DataFrame,
        gaps: Gaps,
        all_steps: pl.DataFrame,
    ) -> None:
        self.rank, self.names, self.ops, self.shares, self.gaps = rank, names, ops, shares, gaps
        self.all_steps = all_steps
        self.steps = self.all_steps.filter("analysed")
        self.syncs = find_syncs(rank, ops, names)
        self.weights = self.of_next_op(pl.col("weight")).cast(pl.Float64)

        in_graph_launch = (pl.col("kind") == CallKind.GRAPH_LAUNCH) & bool(ops["in_graph"].any())
        tracing_ns = gaps.time_in(in_graph_launch) * gaps.table["analysed"]
        # For each gap, the host's time that no finding has claimed yet.
        self.host_ns = (gaps.table["host_gap"] * gaps.table["analysed"] - tracing_ns).cast(pl.Float64)
        self.graph_tracing = self.idle_support(tracing_ns)
        self.pauses = self.idle_support(self.claim(self._is_pause()), with_sites=True)
        self.recurring = self.idle_support(self.host_ns)
        # Kernels are compiled for a new length of prompt, so a pause often falls in a prefill.
        in_prefill = self.of_step("interrupts") & ~self.of_step("analysed") & ~gaps.table["is_wait"]
        prefill_ns = gaps.table["host_gap"] * in_prefill
        self.prefill_pauses = self.idle_support(prefill_ns * (prefill_ns > PREFILL_PAUSE_NS), with_sites=True)

    def evidence(self, support: dict[str, Support]) -> Evidence:
        piecemeal = self.steps["piecemeal"]
        replay_ms = (
            self.steps.select(pl.col("ms").filter(~piecemeal).mean()).item() if piecemeal.any() else None
        )
        gaps = self.graph_tracing, self.pauses, self.recurring, self.prefill_pauses
        return Evidence(support, *gaps, self._launch(), self._overlaps(), replay_ms)

    def of_next_op(self, value: pl.Expr) -> pl.Series:
        """For each gap, a value of the operation that ends it."""
        return self.ops.select(value).to_series().gather(self.gaps.table["op"])

    def of_step(self, column: str) -> pl.Series:
        """For each gap, a value of its step."""
        return self.all_steps[column].gather(self.gaps.table["step"])

    def claim(self, share: pl.Series) -> pl.Series:
        """Take a share of each gap's host time (true is all of it), and return the ns."""
        claimed = self.host_ns * share.fill_null(0).cast(pl.Float64)
        self.host_ns -= claimed
        return claimed

    def per_step_ms(self, total_ns: SupportsFloat) -> float:
        return float(total_ns) / (self.steps.height * NS_PER_MS)

    def idle_support(self, ns: pl.Series, *, with_sites: bool = False) -> Support:
        """From a time for each gap. Its sites are the CUDA calls and NVTX ranges that the host was in."""
        chosen = ns > 0
        if not chosen.any():
            return Support()
        culprits = self.culprits(self._sites(chosen)) if with_sites else ()
        critical_ms = self.per_step_ms((ns * self.weights).sum())
        return Support(
            self.per_step_ms(ns.sum()), int(chosen.sum()) / self.steps.height, critical_ms, culprits
        )

    def culprits(self, times: pl.DataFrame) -> tuple[tuple[int | None, float], ...]:
        """From rows of `name_id` and `ns`."""
        top = times.group_by("name_id").agg(_NS.sum()).sort("ns", "name_id", descending=True)
        return tuple((name, self.per_step_ms(ns)) for name, ns in top.head(TOP_CULPRITS).rows())

    def _launch(self) -> Launch:
        if not self.steps["piecemeal"].all():
            return "whole graph"
        return "pieces" if self.steps["graphs"].sum() > self.steps.height else "eager"

    def _overlaps(self) -> bool | None:
        token_waits = self.syncs.filter(pl.col("place") == "tokens")
        if token_waits["waits_for_own_step"].sum() > self.steps.height / 2:
            return False
        # A wait that returns while the GPU works was for an earlier step.
        return None if token_waits["drains"].all() else True

    def _sites(self, chosen: pl.Series) -> pl.DataFrame:
        is_launch = pl.col("kind") <= CallKind.GRAPH_LAUNCH
        return self.gaps.sites(self.rank, chosen).filter(~is_launch.fill_null(False))

    def _is_pause(self) -> pl.Series:
        longest = self.gaps.table.select("step", ns=self.host_ns).group_by("step").agg(_NS.max())
        usual_ns = (
            self.all_steps.join(longest, on="step", how="left", maintain_order="left")
            .select(_NS.fill_null(0).filter("analysed").median().over("piecemeal"))
            .to_series()
        )
        return self.host_ns > (PAUSE_TIMES_USUAL * usual_ns).clip(PAUSE_NS).gather(self.gaps.table["step"])
