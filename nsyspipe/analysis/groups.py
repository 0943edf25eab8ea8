"""Steps side by side: the batches of one window, or the captures of a sweep."""

from collections.abc import Mapping, Sequence
from math import ceil

import polars as pl

from nsyspipe.analysis.intervals import DURATION, START
from nsyspipe.analysis.steps.prefill import GRID_NOISE
from nsyspipe.analysis.window import Window
from nsyspipe.result import KERNEL_LINES, LINES, NS_PER_MS, Attribution, Group, Jump
from nsyspipe.trace.manifest import Manifest

LEAST_JUMP = 0.02  # of the step
# A graph's padding rows go through these. Attention and sampling work only for the real requests.
_PADDED_LINES = (*(line for line in KERNEL_LINES if line not in ("attention", "sampling")), "comm")
_LAUNCHES = ("whole graph", "pieces", "eager")  # from the fewest launches to the most


def groups_in(window: Window, result: Attribution) -> list[Group]:
    """Decode steps by their batch, and prefills by the power of two that is nearest to their tokens."""
    steps = pl.concat(_sized(window, index, result) for index in range(len(window.accounts))).sort("at_ns")
    steps = steps.with_columns(_told_by_any_rank(steps, "batch"), _told_by_any_rank(steps, "tokens"))
    if result.phase == "decode":
        steps = steps.with_columns(batch=_likely_batch(result)).with_columns(tokens=_likely_tokens(result))
        key = pl.coalesce("batch", pl.col("token_growth").round(1))
    else:
        sent = result.tokens if result.tokens_source == "load" else None
        steps = steps.with_columns(tokens=pl.coalesce("tokens", pl.lit(sent, pl.Float64), "norm_rows"))
        key = pl.coalesce("tokens", "token_growth").round().log(2).round()
    keyed = steps.with_columns(key=key).sort("key", maintain_order=True)
    groups = [_group(each, _roles(window, each)) for each in keyed.partition_by("key", maintain_order=True)]
    return with_jumps(groups, result.phase)


def group_for(window: Window, result: Attribution, manifest: Manifest, name: str) -> Group:
    """A whole capture, as one point of a sweep."""
    launches = pl.concat(account.counted["launch"] for account in window.accounts)
    first = result.findings[0] if result.findings else None
    return Group(
        batch=manifest.batch or (ceil(result.batch - 0.5) if result.batch else None),
        steps=result.step_count,
        step_ms=result.step_ms,
        ledger=result.ledger,
        tokens=None if result.speculation else result.tokens,
        launch=launches.mode().sort()[0] if launches.len() else None,
        operators={each.role: each.ms for each in result.operators},
        capture=name,
        context=manifest.context,
        measured_ms=result.first_token.measured_ms if result.first_token else result.measured_ms,
        floor_ms=result.floor.floor_ms if result.floor else None,
        finding=first.id if first else None,
        finding_ms=first.ms if first else None,
    )


def with_jumps(groups: list[Group], phase: str) -> list[Group]:
    """Each is compared with the one before it, at the same context if there is one."""
    for place, group in enumerate(groups):
        earlier = [each for each in groups[:place] if each.context == group.context] or groups[:place]
        if earlier:
            jumps = [
                _leaves_graph(earlier[-1], group),
                _pads(earlier[-1], group) if phase == "decode" else None,
            ]
            group.jump = next((each for each in jumps if each and each.ms > LEAST_JUMP * group.step_ms), None)
    return groups


def _leaves_graph(before: Group, group: Group) -> Jump | None:
    if not (before.launch and group.launch) or _LAUNCHES.index(group.launch) <= _LAUNCHES.index(
        before.launch
    ):
        return None
    # Tracing lengthens the gaps, so the measured steps bound the jump.
    ms = _growth(before, group, ["host_gap"])
    if before.measured_ms and group.measured_ms:
        ms = min(ms, group.measured_ms - before.measured_ms)
    return Jump("graph", max(0.0, ms))


def _pads(before: Group, group: Group) -> Jump | None:
    """The padded rows' share of what the rows since the last group added."""
    rows = before.tokens or before.batch
    if not (rows and group.tokens and group.batch) or group.tokens <= rows:
        return None
    share = min(1.0, (group.tokens - group.batch) / (group.tokens - rows))
    return Jump("padding", max(0.0, share) * max(0.0, _growth(before, group, _PADDED_LINES)))


def _growth(before: Group, group: Group, lines: Sequence[str]) -> float:
    return sum(group.ledger[line] - before.ledger[line] for line in lines)


def _sized(window: Window, index: int, result: Attribution) -> pl.DataFrame:
    account = window.accounts[index]
    # The drafts of a speculative step have other sizes than its verify pass.
    tokens = pl.lit(None, pl.Int64) if result.speculation else pl.col("tokens")
    return account.numbered.filter(account.phase.includes).select(
        *("number", "ms", "batch", "launch", "token_growth", "norm_rows", *LINES),
        tokens=tokens,
        index=index,
        replica=min(account.group),
        work=pl.col("token_growth").round(1),
        at_ns=START + DURATION // 2 + window.shift_ns(index),
    )


def _told_by_any_rank(steps: pl.DataFrame, size: str) -> pl.Series:
    """One rank may sample for all, and only a pipeline's first stage embeds the tokens.

    A rank that never tells the size takes it from the nearest step of one that does. The stages of a pipeline
    run different micro-batches at a time, so a step with equal work comes first.
    """
    tells = pl.col(size).is_not_null().any().over("index")
    nearest = [
        steps.select("at_ns", *alike).join_asof(
            steps.filter(tells).select("at_ns", *alike, size),
            on="at_ns",
            by=alike or None,
            strategy="nearest",
            check_sortedness=False,
        )[size]
        for alike in (["replica", "work"], ["work"], [])
    ]
    return steps.select(pl.when(tells).then(size).otherwise(pl.coalesce(*map(pl.lit, nearest)))).to_series()


def _likely_batch(result: Attribution) -> pl.Expr:
    """Where the trace does not count the requests: the capture's own, or else the padded tokens."""
    sent = round(result.batch) if result.batch and result.batch_source == "load" else None
    return pl.coalesce("batch", pl.lit(sent, pl.Int64), "tokens")


def _likely_tokens(result: Attribution) -> pl.Expr:
    """Where no grid is known to be the tokens, grids that grew far more than the batch still show padding.

    The graph of the smallest batch is then taken to be full.
    """
    batch, growth = pl.col("batch"), pl.col("token_growth")
    rows = batch.min() * growth / growth.filter(batch == batch.min()).median()
    is_padded = (pl.col("launch") != "eager") & (rows > GRID_NOISE * batch) & (not result.speculation)
    return pl.coalesce("tokens", pl.when(is_padded).then(rows.round()))


def _group(steps: pl.DataFrame, operators: Mapping[str, float]) -> Group:
    means = steps.select(pl.col("ms", "batch", "tokens", *LINES).mean()).row(0, named=True)
    return Group(
        batch=None if means["batch"] is None else round(means["batch"]),
        steps=steps["index"].unique_counts().sort()[-1],
        step_ms=means["ms"],
        ledger={line: means[line] for line in LINES},
        tokens=means["tokens"],
        launch=steps["launch"].mode().sort()[0],
        operators=dict(operators),
    )


def _roles(window: Window, steps: pl.DataFrame) -> dict[str, float]:
    spent = pl.concat(
        window.events(index).operations.filter(pl.col("step").is_in(own["number"].implode()))
        for (index,), own in steps.partition_by("index", as_dict=True).items()
    )
    roles = spent.drop_nulls("role").group_by("role").agg(ms=pl.col("ledger_ns").sum() / NS_PER_MS)
    return {role: ms / steps.height for role, ms in roles.sort("ms", "role", descending=True).rows()}
