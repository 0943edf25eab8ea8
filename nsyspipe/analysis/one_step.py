"""One step against the typical ones."""

import polars as pl

from nsyspipe.analysis.intervals import DURATION, END, START
from nsyspipe.analysis.window import Window
from nsyspipe.errors import NsyspipeError
from nsyspipe.result import LINES, NS_PER_MS, Excess, OneStep

MOST_ROWS = 10
FEWEST_FOR_HALF = 4  # the middle half of fewer steps has the slowest too
SAME_STEP = 0.05  # ranks begin a step apart, so its length differs between them by up to this share
_MS, _STEP = pl.col("ms"), pl.col("step")


def one_step(window: Window, step: int | str) -> OneStep:
    number = window.number_of(step)
    index, own = _on_pacing_rank(window, number)
    account, events = window.accounts[index], window.events(index)
    counted = account.numbered.filter(account.phase.includes)
    others = counted.filter(pl.col("number") != own)
    if others.is_empty():
        raise NsyspipeError(f"there is no other {account.phase.name} step to compare step {number} with.")
    typical = middle_half(counted if counted.height >= FEWEST_FOR_HALF else others)
    row = account.numbered.row(own, named=True)
    usual = typical.select(pl.col("ms", "batch", "tokens", *LINES).mean()).row(0, named=True)

    def excess(table: pl.DataFrame, name: pl.Expr, ns: pl.Expr) -> list[Excess]:
        is_typical = _STEP.is_in(typical["number"].implode())
        sums = (
            table.filter((_STEP.eq(own)) | is_typical)
            .group_by(name=name.cast(pl.String))
            .agg(
                ms=ns.filter(_STEP.eq(own)).sum() / NS_PER_MS,
                typical_ms=ns.filter(is_typical).sum() / (NS_PER_MS * typical.height),
            )
            .drop_nulls()
            .sort((_MS - pl.col("typical_ms")).abs(), "name", descending=[True, False])
        )
        return [Excess(**each) for each in sums.head(MOST_ROWS).to_dicts()]

    place = pl.coalesce(pl.col("function", "site", "cause").cast(pl.String))
    return OneStep(
        number=number,
        kind=row["kind"],
        rank=account.rank,
        start_ms=row["start_ns"] / NS_PER_MS,
        ms=row["ms"],
        typical_ms=usual["ms"],
        batch=row["batch"],
        typical_batch=usual["batch"],
        tokens=row["tokens"],
        typical_tokens=usual["tokens"],
        launch=row["launch"],
        typical_launch=typical["launch"].mode().sort()[0],
        ledger={line: row[line] for line in LINES},
        typical_ledger={line: usual[line] for line in LINES},
        operators=excess(events.operations, pl.col("role"), pl.col("ledger_ns")),
        kernels=excess(events.operations, pl.col("name"), pl.col("ledger_ns")),
        host=excess(events.gaps.filter(line="host_gap"), place, DURATION),
    )


def middle_half(steps: pl.DataFrame) -> pl.DataFrame:
    """The typical steps. They have no outliers, and unlike one median step every kind of usual work."""
    return steps.sort("ms", maintain_order=True).slice(
        steps.height // 4, steps.height - steps.height // 4 * 2
    )


def _on_pacing_rank(window: Window, number: int) -> tuple[int, int]:
    """The rank that the others wait for in that step, and its own number for the step.

    On the others, whatever it does shows only as `comm_wait`. It must have most of what sets the step
    apart: ranks that share a card take turns to have the long one.
    """
    leader = next(index for index, each in enumerate(window.accounts) if each.rank == window.leader)
    chosen = window.accounts[leader].numbered.filter(number=number)
    middle_ns = chosen.select(START + DURATION // 2).item() + window.shift_ns(leader)
    ms, usual_ms = chosen["ms"].item(), window.accounts[leader].counted["ms"].median()
    slack_ms = max(SAME_STEP * ms, abs(ms - (usual_ms or ms)) / 2)
    waits = [(chosen["comm_wait"].item(), leader, number)]
    for index in window.accounts[leader].group - {leader}:
        at_ns, account = middle_ns - window.shift_ns(index), window.accounts[index]
        if account.counted.height > 1:
            meanwhile = account.numbered.filter(at_ns >= START, at_ns < END, (_MS - ms).abs() < slack_ms)
            waits += [(wait_ms, index, own) for wait_ms, own in meanwhile["comm_wait", "number"].rows()]
    return min(waits)[1:]
