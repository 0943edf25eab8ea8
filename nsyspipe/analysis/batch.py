"""The mean number of requests in a step, from the best evidence that there is."""

from collections.abc import Sequence
from math import isclose
from statistics import fmean

import polars as pl

from nsyspipe.analysis.account import Account
from nsyspipe.analysis.steps.prefill import MOST_PADDING
from nsyspipe.trace.manifest import Manifest

SAME_BATCH = 0.05  # a request or two may end before the window does


def find_batch(
    accounts: Sequence[Account], manifest: Manifest, speculates: bool
) -> tuple[float | None, str | None]:
    """The batch and its source.

    Markers count the window's own requests. Counters and the load are exact too, but for a time near the
    window or for our requests alone, so they must fit the grids: closely the sampler's, and roughly the
    others, which a graph may have padded.
    """
    if marked := mean_of(accounts, "requests"):
        return marked, "markers"
    # A speculative step has several tokens for each request.
    tokens = None if speculates else mean_of(accounts, "tokens")
    # The sampler's grid counts only outside graphs, which may be in some steps alone.
    sampling = [account for account in accounts if account.counted["batch"].count() and not speculates]
    sampled = mean_of(sampling, pl.coalesce("batch", "tokens"))
    for count, source in ((manifest.running_requests, "counters"), (manifest.batch, "load")):
        if count and _fits(count, sampled, tokens):
            return float(count), source
    return (sampled or tokens, "grids") if sampled or tokens else (None, None)


def _fits(count: float, sampled: float | None, tokens: float | None) -> bool:
    if tokens is None:  # nothing confirms that the sampler's grid counts requests
        return True
    if sampled:
        return isclose(count, sampled, rel_tol=SAME_BATCH)
    return tokens / MOST_PADDING < count <= tokens


def mean_of(accounts: Sequence[Account], column: str | pl.Expr) -> float | None:
    """Over the counted steps for which it is known."""
    known = (account.counted.select(column).to_series().drop_nulls() for account in accounts)
    each = [counts for counts in known if counts.len()]
    return fmean(map(fmean, each)) if each else None
