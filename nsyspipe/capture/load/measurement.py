"""The untraced step, from the times at which tokens arrived."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import stdev

from nsyspipe.capture.load.streams import Completion
from nsyspipe.capture.server.live import Server

# A request's first steps may compile kernels, or wait behind another's prefill.
SETTLING_CHUNKS = 2
# A front end that falls behind merges a few chunks. More than this share is a habit.
MERGED_SHARE = 0.1
PARTS = 5  # of the measured time, over whose means the spread is taken


@dataclass(frozen=True)
class Prefill:
    ttft_ms: float  # the mean time to first token
    spread_ms: float | None
    pace_ms: float  # from one step to the next on average, the load's rests included


@dataclass(frozen=True)
class Measurement:
    step_ms: float | None  # None if the stream does not show how many tokens a step gives
    token_ms: float | None
    tokens_per_step: float | None
    batch: int
    context: int | None
    spread_ms: float | None = None
    includes_prefill: bool = False
    notes: list[str] = field(default_factory=list)
    prefill: Prefill | None = None  # in place of the decode step

    @property
    def pace_ms(self) -> float | None:
        """About how long a step takes, for planning a window."""
        return self.prefill.pace_ms if self.prefill else self.step_ms or self.token_ms


@dataclass(frozen=True)
class Decoding:
    """Summed over the streams, while every one of them decoded."""

    seconds: float
    chunks: int
    tokens: int


def spread(means: Sequence[float]) -> float | None:
    return stdev(means) if len(means) > 1 else None


def unknown_step(why: str) -> str:
    return f"The untraced step is unknown: {why}. If you know it, give it to `attribute` with --step-ms."


def pure_decode(streams: Sequence[Sequence[Completion]], since: float, until: float = math.inf) -> Decoding:
    """Leave out each stretch from a request's last chunk until the one that follows it has settled."""
    breaks = []
    for completions in streams:
        start = float("-inf")
        for completion in completions:
            arrivals = completion.arrivals
            if len(arrivals) > SETTLING_CHUNKS:
                breaks.append((start, arrivals[SETTLING_CHUNKS][0]))
                start = arrivals[-1][0]
        if completions[-1].ended or len(completions[-1].arrivals) <= SETTLING_CHUNKS:
            breaks.append((start, float("inf")))
    breaks.sort()
    starts = [start for start, _ in breaks]
    latest_ends = list(accumulate((end for _, end in breaks), max))
    seconds, chunks, tokens = 0.0, 0, 0
    for completion in (completion for completions in streams for completion in completions):
        recent = completion.arrivals[bisect_left(completion.arrivals, (since, 0)) :]
        for (start, before), (end, after) in pairwise(recent):
            if until > start >= latest_ends[bisect_left(starts, end) - 1]:
                seconds, chunks, tokens = seconds + end - start, chunks + 1, tokens + after - before
    return Decoding(seconds, chunks, tokens)


def interpret(
    parts: Sequence[Decoding], server: Server, probe: Completion, batch: int, context: int
) -> Measurement:
    """Turn chunks into steps. Without speculation a step is a token; with it, a chunk."""
    tokens = sum(part.tokens for part in parts)
    token_ms = 1000 * sum(part.seconds for part in parts) / tokens
    per_chunk = tokens / sum(part.chunks for part in parts)

    def unknown(token_ms: float | None, why: str) -> Measurement:
        return Measurement(None, token_ms, None, batch, context, notes=[unknown_step(why)])

    if not probe.counted:
        # The last token may come in the closing chunk, which is no arrival.
        if (probe.total_tokens or 0) - 1 > len(probe.arrivals) * (1 + MERGED_SHARE):
            return unknown(None, "the server puts several tokens in a chunk and does not count them")
    elif server.speculative:
        if server.flags.get("stream_interval", 1) != 1:
            why = f"a token takes {token_ms:.2f} ms, but --stream-interval hides the speculative steps"
            return unknown(token_ms, why)
        spread_ms = spread([1000 * part.seconds / part.chunks for part in parts if part.chunks])
        return Measurement(token_ms * per_chunk, token_ms, per_chunk, batch, context, spread_ms)
    elif per_chunk > 1 + MERGED_SHARE and server.speculative is None:
        why = f"a token takes {token_ms:.2f} ms, but {per_chunk:.1f} come at once, perhaps by speculation"
        return unknown(token_ms, why)
    spread_ms = spread([1000 * part.seconds / part.tokens for part in parts if part.tokens])
    return Measurement(token_ms, token_ms, 1.0, batch, context, spread_ms)
