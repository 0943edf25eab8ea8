"""One rank, operation by operation: its steps, its layers, and every nanosecond's line.

The frames are large. `account.py` reduces them to figures, and `window.py` makes them again to show a step.
"""

from dataclasses import dataclass, replace

import polars as pl

from nsyspipe.analysis.intervals import DURATION
from nsyspipe.analysis.known import Known
from nsyspipe.analysis.layers.structure import Structure, find_structure
from nsyspipe.analysis.ledger.across_ranks import QUIET_NS, Peers
from nsyspipe.analysis.ledger.busy import busy_shares
from nsyspipe.analysis.ledger.gaps import GAP_LINES, Gaps, idle_gaps
from nsyspipe.analysis.operations import IS_MATMUL, LINE, prepare
from nsyspipe.analysis.operators.roles import Calls, Program, find_roles
from nsyspipe.analysis.phases import PHASES, Phase
from nsyspipe.analysis.steps.find import Overrides, find_steps
from nsyspipe.analysis.steps.idle import waits_between_rounds
from nsyspipe.analysis.steps.kinds import KIND
from nsyspipe.analysis.steps.parts import PART
from nsyspipe.analysis.steps.passes import verify_passes
from nsyspipe.result import LINES, NS_PER_MS
from nsyspipe.trace.model import Rank

USUAL_LAYERS = 8  # where the layers are unknown: more launches of the model than a speculative step's graphs

_NS = pl.col("ns")


@dataclass(frozen=True)
class Setting:
    """What is the same for every rank."""

    names: pl.DataFrame
    phase: Phase
    overrides: Overrides
    known: Known
    program: Program | None = None  # the model, if it is known


@dataclass(frozen=True)
class Examined:
    """`analysed` marks the rows in the steps of the phase, or all rows if there is no such step."""

    method: str
    server: str | None  # whose markers gave the steps
    steps: pl.DataFrame  # every step: what the step finder gives, `ms`, and ms by line
    ops: pl.DataFrame
    shares: pl.DataFrame
    gaps: Gaps
    structure: Structure
    calls: Calls | None  # of each operator; with it `ops` has `role` and `layer`
    verifies: pl.Series | None  # with speculation: for each operation, whether it is of the verify pass


def examine(rank: Rank, peers: Peers, setting: Setting) -> Examined:
    names, phase = setting.names, setting.phase
    found = find_steps(
        rank, prepare(rank, names, peers.waits), names, peers, setting.overrides, setting.known
    )
    of_phase = found.table.filter(phase.includes)
    counted = of_phase if of_phase.height else found.table
    analysed = pl.col("step").is_in(counted["step"].implode()).alias("analysed")
    ops, calls = found.ops.with_columns(analysed), None
    if setting.program and of_phase.height:
        role, layer, calls = find_roles(ops, found.table.with_columns(analysed), setting.program)
        ops = ops.with_columns(role, layer)
    structure = find_structure(rank, ops, names, found.table, phase)
    ops = ops.with_columns(structure.block)
    shares = busy_shares(ops, found.table["start_ns"]).with_columns(analysed)
    gaps = idle_gaps(rank, ops, found.table["start_ns"])
    table, is_wait = _with_waits(found.table, gaps.table, ops, setting.known)
    is_wait &= of_phase.height > 0
    gaps = replace(gaps, table=gaps.table.with_columns(analysed & ~pl.lit(is_wait), is_wait=is_wait))
    steps = _with_ledgers(table, shares, gaps.table).with_columns(analysed)
    speculates = setting.known.speculates
    verifies = None
    if of_phase.height and phase.decodes:
        verifies = verify_passes(ops, steps, structure.layers, speculates)
    steps = _with_launches(steps, ops, structure.layers).with_columns(
        _sizes(speculates or verifies is not None)
    )
    return Examined(found.method, found.server, steps, ops, shares, gaps, structure, calls, verifies)


def _with_waits(
    steps: pl.DataFrame, gaps: pl.DataFrame, ops: pl.DataFrame, known: Known
) -> tuple[pl.DataFrame, pl.Series]:
    """The steps, and for each gap whether it is a wait for requests, which is no part of a counted step."""
    ns = gaps.select(pl.sum_horizontal(GAP_LINES)).to_series()
    if known.prompts:
        is_wait = waits_between_rounds(gaps, ops, steps, known.prompts)
        waits = pl.DataFrame({"step": gaps["step"], "idle_ns": ns}).filter(is_wait).group_by("step").sum()
        return steps.with_columns(idle_ns=pl.lit(0, pl.Int64)).update(waits, on="step"), is_wait
    has_wait = steps.select(KIND.is_in(list(PHASES)) & (pl.col("idle_ns") > 0)).to_series()
    # Work that is launched and held back waits for the GPU, not for a request.
    return steps, (ns - gaps["device_gap"] > QUIET_NS) & has_wait.gather(gaps["step"])


def _sizes(speculates: bool) -> list[pl.Expr]:
    """`batch`, the requests where the trace counts them, and `least_tokens`."""
    sampled, tokens = pl.col("sampled"), pl.col("tokens")
    # With speculation, the sampler has a row for each draft.
    is_batch = (sampled <= tokens).fill_null(True) & (not speculates)
    return [
        pl.coalesce("requests", pl.when(is_batch).then(sampled)).alias("batch"),
        pl.coalesce(tokens, "norm_rows").alias("least_tokens"),
    ]


def _with_ledgers(table: pl.DataFrame, shares: pl.DataFrame, gaps: pl.DataFrame) -> pl.DataFrame:
    busy = shares.group_by("step", "line").agg(_NS.sum()).with_columns(LINE.cast(pl.String))
    waits = gaps.filter("is_wait").group_by("step").agg(wait_ns=pl.sum_horizontal(GAP_LINES).sum())
    idle = gaps.filter(~pl.col("is_wait")).group_by("step").agg(pl.col(GAP_LINES).sum().cast(pl.Float64))
    by_line = pl.concat([busy, idle.unpivot(index="step", variable_name="line", value_name="ns")])
    ledgers = by_line.group_by("step").agg(
        (_NS * LINE.eq(line)).sum().alias(line) / NS_PER_MS for line in LINES
    )
    return (
        table.join(waits, on="step", how="left", maintain_order="left")
        .with_columns(ms=(DURATION - pl.col("wait_ns").fill_null(0)) / NS_PER_MS)
        .join(ledgers, on="step", how="left", maintain_order="left")
        .with_columns(pl.col(LINES).fill_null(0.0))
    )


def _with_launches(steps: pl.DataFrame, ops: pl.DataFrame, layers: int | None) -> pl.DataFrame:
    """Add `piecemeal`, true where the model is launched in many parts, and `launch`, which says how.

    The few dozen small launches around a whole graph are not the model's.
    """
    of_model = (PART == "model") & (IS_MATMUL | (LINE == "unexplained"))
    launches = ops.select("step", "call", of_model=of_model).filter("of_model")
    launches = launches.group_by("step").agg(launches=pl.col("call").n_unique())
    many = pl.col("launches").fill_null(0) >= (layers or USUAL_LAYERS)
    piecemeal = many & ~pl.col("whole_graph")
    launch = (
        pl.when(pl.col("graphs") == 0)
        .then(pl.lit("eager"))
        .when(piecemeal)
        .then(pl.lit("pieces"))
        .otherwise(pl.lit("whole graph"))
    )
    return steps.join(launches, on="step", how="left", maintain_order="left").with_columns(
        piecemeal=piecemeal, launch=launch
    )
