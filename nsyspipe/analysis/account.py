"""Analyse one rank on its own. The account is small, so ranks can run on threads or on a cluster."""

from dataclasses import dataclass

import polars as pl

from nsyspipe.analysis.damage import Damage, assess_damage
from nsyspipe.analysis.examine import Setting, examine
from nsyspipe.analysis.findings import gather_evidence
from nsyspipe.analysis.findings.evidence import Evidence, RankTimes
from nsyspipe.analysis.intervals import DURATION
from nsyspipe.analysis.ledger.across_ranks import Peers
from nsyspipe.analysis.ledger.gaps import by_cause
from nsyspipe.analysis.operations import IS_COMM
from nsyspipe.analysis.operators.table import RoleTimes, time_roles
from nsyspipe.analysis.phases import Phase
from nsyspipe.analysis.speculation import time_in_passes
from nsyspipe.analysis.steps.kinds import KIND
from nsyspipe.result import BLOCKS, LINES, NS_PER_MS
from nsyspipe.trace.model import Rank

_NS = pl.col("ns")


@dataclass(frozen=True)
class Account:
    """Figures in ms are means over the steps of the phase; without any, totals for the whole window."""

    rank: int
    group: frozenset[int]  # equal for the ranks that share their collectives
    phase: Phase
    method: str
    server: str | None  # whose markers gave the steps
    steps: pl.DataFrame  # every step: what the step finder gives, `ms`, and ms by line
    step_ms: float
    ledger: dict[str, float]
    unknown_gap_ms: float  # the part of `unexplained` in which the GPU was idle
    host_gap: dict[str, float]  # by cause
    sites: pl.DataFrame  # name_id, in_call, ms
    kernels: pl.DataFrame  # name_id, calls, ms, sampling_ms, summed_ms, trace_calls, trace_ms
    layers: int | None
    blocks: dict[str, float] | None
    layer: pl.DataFrame
    roles: RoleTimes | None
    evidence: Evidence
    damage: Damage
    passes: dict[str, float] | None  # of a speculative step

    @property
    def counted(self) -> pl.DataFrame:
        """The steps of the phase."""
        return self.steps.filter(self.phase.includes)

    @property
    def numbered(self) -> pl.DataFrame:
        """The steps that a result lists, each with the `number` by which a user names it."""
        return self.steps.filter(KIND != "cut").with_row_index("number")

    @property
    def largest_batch(self) -> int | None:
        batch: int | None = self.counted.select(pl.coalesce("requests", "tokens").max()).item()
        return batch

    @property
    def busy_ms(self) -> float:
        return self.step_ms - (self.ledger["host_gap"] + self.ledger["device_gap"] + self.unknown_gap_ms)


def account_for(rank: Rank, peers: Peers, setting: Setting) -> Account:
    found, names, phase = examine(rank, peers, setting), setting.names, setting.phase
    steps, ops, shares, gaps, structure = found.steps, found.ops, found.shares, found.gaps, found.structure
    of_phase = steps.filter(phase.includes)
    step_count = max(of_phase.height, 1)
    per_step = step_count * NS_PER_MS
    means = steps.filter("analysed").select(pl.col("ms", *LINES).sum() / step_count).row(0, named=True)
    chosen = gaps.table["analysed"]
    sites = gaps.sites(rank, chosen)
    spent = _spent(ops, shares)
    evidence = Evidence()
    if of_phase.height:
        evidence = gather_evidence(RankTimes(rank, names["name"], ops, shares, gaps, steps))
    return Account(
        rank=rank.number,
        group=peers.group,
        phase=phase,
        method=found.method,
        server=found.server,
        steps=steps,
        step_ms=means.pop("ms"),
        ledger=means,
        unknown_gap_ms=float(gaps.table["unexplained"].filter(chosen).sum()) / per_step,
        host_gap={cause: ns / per_step for cause, ns in by_cause(sites).items()},
        sites=sites.select("name_id", in_call=pl.col("kind").is_not_null(), ms=_NS / per_step),
        kernels=_kernels(ops, spent, step_count),
        layers=structure.layers,
        blocks=_blocks(spent, step_count) if structure.block.count() else None,
        layer=structure.layer,
        roles=None if found.calls is None else time_roles(ops, shares, found.calls, step_count),
        evidence=evidence,
        passes=time_in_passes(found),
        damage=assess_damage(rank, ops, of_phase),
    )


def _spent(ops: pl.DataFrame, shares: pl.DataFrame) -> pl.DataFrame:
    """The counted steps' `ns` by name, block and line. One key is far quicker to group by than three."""
    key = ops["name_id"] * (len(BLOCKS) + 1) + ops["block"].to_physical().fill_null(len(BLOCKS))
    key = 2 * key + ops["moved_to_sampling"]
    keyed = shares.select("op", _NS * pl.col("analysed"), key=key.gather(shares["op"]))
    sums = keyed.group_by("key").agg(pl.col("op").first(), _NS.sum()).sort("key")
    return ops.select(
        pl.col("name_id", "line", "block", "moved_to_sampling").gather(sums["op"]), ns=sums["ns"]
    )


def _blocks(spent: pl.DataFrame, step_count: int) -> dict[str, float]:
    found = dict(spent.filter(~IS_COMM).group_by("block").agg(_NS.sum()).rows())
    return {name: found.get(name, 0.0) / step_count / NS_PER_MS for name in BLOCKS}


def _kernels(ops: pl.DataFrame, spent: pl.DataFrame, step_count: int) -> pl.DataFrame:
    per_step, analysed = step_count * NS_PER_MS, pl.col("analysed")
    return (
        ops.select("name_id", "recorded_ns", analysed, ns=DURATION * analysed)
        .group_by("name_id")
        .agg(
            calls=analysed.sum() / step_count,
            summed_ms=_NS.sum() / per_step,
            trace_calls=pl.len().cast(pl.Int64),
            trace_ms=pl.col("recorded_ns").sum() / NS_PER_MS,
        )
        .join(
            spent.group_by("name_id").agg(
                ms=_NS.sum() / per_step, sampling_ms=_NS.filter("moved_to_sampling").sum() / per_step
            ),
            on="name_id",
            how="left",
        )
        .with_columns(pl.col("ms", "sampling_ms").fill_null(0.0))
    )
