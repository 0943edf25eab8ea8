"""The operators of a step: what each must read and multiply, and how servers divide that among ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nsyspipe.floor.serving import Serving
from nsyspipe.floor.shapes import (
    FP8,
    Attention,
    Format,
    GroupedAttention,
    LatentAttention,
    Layer,
    Matrix,
    Model,
)

# The mean over a prompt's positions is taken from this many, evenly spaced. A prime, so that they do not
# fall in step with a window that starts anew.
POSITIONS = 1009


class Step(NamedTuple):
    """The work of all the replicas that share weights."""

    prefill: bool
    requests: float
    tokens: float
    context: int  # in prefill, a prompt's length
    replicas: int  # those that have any of the requests


@dataclass(frozen=True)
class Work:
    """One matrix or cache. A fused operator has several."""

    role: str
    part: str
    format: Format
    values: float  # read in the step
    held: float  # values in memory
    flops: float
    byte_shards: int  # the pieces into which servers really divide the values
    flop_shards: int
    activations: float  # values in and out on one rank. The floor leaves them out, as fusing can spare them.

    @property
    def bytes(self) -> float:
        return self.values * self.format.bits / 8

    @property
    def held_on_one_rank(self) -> float:
        """Bytes."""
        return self.held * self.format.bits / 8 / self.byte_shards


def operators(model: Model, step: Step, serving: Serving) -> Iterator[list[Work]]:
    """Each call of an operator in a step, layer by layer."""
    caches = {
        kind: list(_cache_work(kind, model.kv_format, step, serving))
        for kind in {layer.attention for layer in model.layers}
    }
    for layer in model.layers:
        by_role: dict[str, list[Work]] = {}
        for matrix in layer.matrices:
            if layer.routing and matrix.copies > 1:
                rows, picked = step.tokens * layer.routing.per_token, layer.routing.distinct(step.tokens)
            else:
                rows, picked = step.tokens, 1
            by_role.setdefault(matrix.role, []).append(_matrix_work(matrix, rows, picked, step, serving))
        yield from by_role.values()
        yield from ([work] for work in caches[layer.attention])
    if model.draft and not step.prefill:
        yield from _drafting(model, model.draft, step, serving)
    # A prefill needs the logits of each prompt's last token only.
    yield [_matrix_work(model.head, step.requests if step.prefill else step.tokens, 1, step, serving)]


def _drafting(model: Model, layer: Layer, step: Step, serving: Serving) -> Iterator[list[Work]]:
    """Each pass runs the layer and the head on at least one token of each request."""
    alone = replace(model, layers=(layer,), draft=None)
    works = [work for call in operators(alone, step._replace(tokens=step.requests), serving) for work in call]
    for number in range(serving.mtp_passes):
        yield [
            replace(work, role="draft", part="draft", held=0 if number or work.part == "head" else work.held)
            for work in works
        ]


def _matrix_work(matrix: Matrix, rows: float, picked: float, step: Step, serving: Serving) -> Work:
    size, shards = matrix.outputs * matrix.inputs, matrix.shards(serving.tp)
    is_spread = matrix.part in serving.spread
    replicas = serving.dp if is_spread else step.replicas
    return Work(
        matrix.role,
        matrix.part,
        matrix.format,
        values=picked * size,
        held=matrix.copies * size,
        flops=2 * rows * size,
        byte_shards=shards * (serving.dp if is_spread else 1),
        flop_shards=shards * replicas,
        activations=rows / replicas * sum(matrix.on_one_rank(serving.tp)),
    )


def _cache_work(kind: Attention, format: Format, step: Step, serving: Serving) -> Iterator[Work]:
    """Decode reads the cache, once for all of a request's tokens. Prefill writes it, and is causal."""
    tp, dp, context = serving.tp, step.replicas, step.context
    count = min(context, POSITIONS)
    positions = (
        [(2 * i + 1) * context // (2 * count) + 1 for i in range(count)] if step.prefill else [context]
    )
    sequences = step.tokens / context if step.prefill else step.requests

    def work(width: int, read: int, held: int, flops: float, shards: int, head: int) -> Work:
        """`read` and `held` are a request's entries of `width` values, and `flops` are for one token.

        `head` is the width of a head's query and result together.
        """
        moved = sequences * width * (held if step.prefill else read)
        # No attention kernel multiplies in fewer than 8 bits.
        own = format._replace(multiplied_in="fp8") if format.bits < 16 else format
        shards = min(tp, shards * serving.dcp) * dp
        return Work(
            "attention",
            "kv_cache",
            own,
            moved,
            sequences * width * held,
            step.tokens * flops,
            shards,
            tp * dp,
            step.tokens * kind.heads * head / (tp * dp),
        )

    if isinstance(kind, GroupedAttention):
        attended = sum(map(kind.tokens, positions)) / len(positions)
        tokens, flops = kind.tokens(context), attended * kind.heads * 4 * kind.head_dim
        yield work(2 * kind.kv_heads * kind.head_dim, tokens, tokens, flops, kind.kv_heads, 2 * kind.head_dim)
    elif isinstance(kind, LatentAttention):
        attended = sum(map(kind.tokens, positions)) / len(positions)
        picks = kind.tokens(context) < kind.held(context)
        # A prefill that sees every token expands the latents to keys and values, which are narrower.
        depth = kind.nope_dim + kind.value_dim if step.prefill and not picks else 2 * kind.latent_dim
        flops = attended * kind.heads * 2 * (depth + kind.rope_dim)
        yield work(
            kind.latent_dim + kind.rope_dim,
            kind.tokens(context),
            kind.held(context),
            flops,
            1,
            depth + kind.rope_dim,
        )
        if indexer := kind.indexer:  # it scores every entry, on every rank, in FP8 whatever the cache is
            scored = sum(map(kind.entries, positions)) / len(positions) if picks else 0
            keys, flops = kind.entries(context), scored * indexer.heads * 2 * indexer.head_dim
            index = work(indexer.head_dim, keys, keys, flops, 1, 0)
            # Its scores are written in 32 bits, and read again for the top-k.
            scores = 4 * scored * step.tokens / dp
            yield replace(index, role="indexer", format=FP8, flop_shards=dp, activations=scores)
    else:  # the state is multiplied by the key and by the query, and has an outer product added
        state = kind.heads * kind.key_dim * kind.value_dim
        values, ranks = step.requests * state, tp * dp
        flops = 6 * step.tokens * state
        passed = step.tokens * kind.heads * 4 * kind.value_dim / ranks
        yield Work("linear_attention", "kv_cache", kind.state, values, values, flops, ranks, ranks, passed)
