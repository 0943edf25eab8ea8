"""A prefill step's tokens, and the time to the first token that such steps add up to."""

from collections.abc import Sequence

from nsyspipe.analysis.account import Account
from nsyspipe.analysis.batch import mean_of
from nsyspipe.analysis.known import Prompts
from nsyspipe.result import FirstToken
from nsyspipe.trace.manifest import Manifest


def prefill_tokens(accounts: Sequence[Account], prompts: Prompts | None) -> tuple[float | None, str | None]:
    """The mean and its source. A norm has a block for one token or for a few, so `norms` is a lower bound."""
    if accounts and all(not account.counted["tokens"].has_nulls() for account in accounts):
        marked = any(account.counted["marked_tokens"].count() for account in accounts)
        return mean_of(accounts, "tokens"), "markers" if marked else "grids"
    if accounts and prompts and prompts.chunk:
        return prompts.tokens / prompts.steps, "load"
    least = mean_of(accounts, "least_tokens")
    return (round(least, 1), "norms") if least else (None, None)


def first_token(
    manifest: Manifest, prompts: Prompts | None, tokens: float | None, source: str | None, step_ms: float
) -> FirstToken | None:
    if not (prompts and manifest.measured_ttft_ms):
        return None
    # Prompts that are sent together may arrive apart, and then take more steps than they need.
    steps = max(1.0, prompts.tokens / tokens) if tokens and source != "norms" else prompts.steps
    measured_ms = manifest.measured_ttft_ms
    return FirstToken(measured_ms, prompts.tokens, steps, max(0.0, measured_ms - steps * step_ms))
