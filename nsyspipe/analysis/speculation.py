"""What the drafts and their verification cost, and what a token does."""

from collections.abc import Sequence
from statistics import fmean

import polars as pl

from nsyspipe.analysis.examine import Examined
from nsyspipe.analysis.ledger.gaps import GAP_LINES
from nsyspipe.result import NS_PER_MS, Attribution, Speculation


def time_in_passes(found: Examined) -> dict[str, float] | None:
    """One rank's step in four parts: the GPU's work and its idle time, in the verify pass and the drafts."""
    if (verifies := found.verifies) is None:
        return None
    per_step = found.steps.filter("analysed").height * NS_PER_MS
    idle = found.gaps.table.select("op", "analysed", ns=pl.sum_horizontal(GAP_LINES))
    parts = {}
    for suffix, times in (("ms", found.shares), ("gap_ms", idle)):
        counted = times.filter("analysed")
        verify_ns = float(counted["ns"].filter(verifies.gather(counted["op"])).sum())
        parts[f"verify_{suffix}"] = verify_ns / per_step
        parts[f"draft_{suffix}"] = max(0.0, float(counted["ns"].sum()) - verify_ns) / per_step
    return parts


def speculation_of(each_rank: Sequence[dict[str, float] | None], result: Attribution) -> Speculation | None:
    ranks = [parts for parts in each_rank if parts]
    if not ranks:
        return None
    tokens = result.tokens_per_step
    return Speculation(
        **{key: fmean(parts[key] for parts in ranks) for key in ranks[0]},
        tokens_per_step=tokens,
        token_ms=(result.measured_ms or result.step_ms) / tokens if tokens else None,
    )
