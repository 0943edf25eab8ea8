"""A pipeline divides its requests into micro-batches that take turns, so a token takes several steps.

stage 0   A B A B
stage 1     A B A B      a client of A gets a token every second step
"""

from collections.abc import Sequence
from dataclasses import replace

from nsyspipe.analysis.account import Account
from nsyspipe.analysis.batch import find_batch
from nsyspipe.result import Notice
from nsyspipe.servers.serving import count
from nsyspipe.trace.manifest import Manifest
from nsyspipe.trace.model import Trace


def per_micro_batch(
    trace: Trace, manifest: Manifest, counted: Sequence[Account], speculates: bool
) -> tuple[Trace, Manifest, list[Notice]]:
    """A capture measures from token to token. Turn that into one step, in its manifest and its samples."""
    stages, running = count(manifest.flags, "pp_size") or 1, manifest.running_requests or manifest.batch
    if not (stages > 1 and running and (token_ms := manifest.measured_ms)):
        return trace, manifest, []
    batch, _ = find_batch(counted, manifest, speculates)
    if (turns := min(stages, round(running / (batch or running)))) < 2:
        return trace, manifest, []
    spread_ms = manifest.measured_spread_ms and manifest.measured_spread_ms / turns
    samples = tuple(replace(each, step_ms=each.step_ms and each.step_ms / turns) for each in trace.samples)
    text = (
        f"The pipeline's {turns} micro-batches take turns, and a step is one of them. A request gets a token "
        f"every {turns} steps: {token_ms:.2f} ms, untraced."
    )
    return (
        replace(trace, samples=samples),
        replace(manifest, measured_ms=token_ms / turns, measured_spread_ms=spread_ms),
        [Notice("micro_batches", text)],
    )
