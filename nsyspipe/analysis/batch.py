"""The mean number of requests in a step, from the best evidence that there is."""

from collections.abc import Sequence
from statistics import fmean

from nsyspipe.analysis.account import Account
from nsyspipe.analysis.steps.prefill import MOST_PADDING
from nsyspipe.trace.manifest import Manifest


def find_batch(
    accounts: Sequence[Account], manifest: Manifest, speculates: bool
) -> tuple[float | None, str | None]:
    """The batch and its source.

    Markers count the window's own requests. Counters and the load are exact too, but for a time near the
    window or for our requests alone, so they must fit the grids, which a graph may have padded.
    """
    if marked := mean_of(accounts, "requests"):
        return marked, "markers"
    # A speculative step has several tokens for each request.
    tokens = None if speculates else mean_of(accounts, "tokens")
    sampled = None if speculates else mean_of(accounts, "batch")
    for count, source in ((manifest.running_requests, "counters"), (manifest.batch, "load")):
        if count and (tokens is None or min(sampled or tokens, tokens) / MOST_PADDING < count <= tokens):
            return float(count), source
    return (sampled or tokens, "grids") if sampled or tokens else (None, None)


def mean_of(accounts: Sequence[Account], column: str) -> float | None:
    """Over the counted steps for which it is known."""
    each = [counts for account in accounts if (counts := account.counted[column].drop_nulls()).len()]
    return fmean(map(fmean, each)) if each else None
