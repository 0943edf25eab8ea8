"""The operations that one rank runs in a decode step, with their shapes and how often each runs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from nsyspipe.floor.shapes import (
    BF16,
    BLOCK_OF_PART,
    FP8,
    NVFP4,
    Attention,
    Format,
    GroupedAttention,
    LatentAttention,
    Layer,
    Matrix,
    Model,
)

GEMM_FORMATS = {format.name: format for format in (BF16, FP8, NVFP4)}


class Gemm(NamedTuple):
    rows: int
    outputs: int
    inputs: int


class HeadGemm(NamedTuple):
    """A matrix for each head."""

    heads: int
    rows: int
    outputs: int
    inputs: int


class ExpertGemm(NamedTuple):
    experts: int
    picked: int
    rows: int  # of all picked experts together
    outputs: int
    inputs: int


class Route(NamedTuple):
    batch: int
    experts: int
    per_token: int


class Attend(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    tokens: int
    head_dim: int


class AttendLatent(NamedTuple):
    batch: int
    heads: int
    context: int
    tokens: int  # fewer than the context in sparse attention
    latent_dim: int
    rope_dim: int


class Index(NamedTuple):
    batch: int
    heads: int
    context: int
    tokens: int
    head_dim: int


class UpdateState(NamedTuple):
    batch: int
    heads: int
    key_dim: int
    value_dim: int


class Copy(NamedTuple):
    values: int


class Launch(NamedTuple):
    values: int = 1


Shape = Gemm | HeadGemm | ExpertGemm | Route | Attend | AttendLatent | Index | UpdateState | Copy | Launch


@dataclass(frozen=True)
class Operation:
    name: str
    block: str | None  # None: it measures the machine, and is no part of a step
    shape: Shape
    # The ways to run it. All are timed, and the first that runs goes into the step.
    variants: tuple[str, ...] = ("bf16",)
    format: Format = BF16  # in which the model holds what it reads
    role: str | None = None  # the operator of a trace that it is, or is a part of

    def bytes(self, variant: str) -> int:
        """The bytes of weights or cache that one call moves; 0 where time does not go by bytes."""
        match self.shape:
            case Gemm(_, outputs, inputs):
                values = outputs * inputs
            case HeadGemm(matrices, _, outputs, inputs) | ExpertGemm(_, matrices, _, outputs, inputs):
                values = matrices * outputs * inputs
            case Attend(batch, _, kv_heads, tokens, head_dim):
                values = 2 * batch * kv_heads * tokens * head_dim
            case AttendLatent(batch, _, _, tokens, latent_dim, rope_dim):
                values = batch * tokens * (latent_dim + rope_dim)
            case Index(batch, _, context, _, head_dim):
                values = batch * context * head_dim
            case UpdateState(batch, heads, key_dim, value_dim):
                values = batch * heads * key_dim * value_dim
            case Copy(length):
                values = 2 * length
            case _:
                values = 0
        return round(values * format_of(variant).bits / 8)

    def held_bytes(self, variant: str, calls: int) -> int:
        """The memory for that many calls: more than they read, where they pick from something larger."""
        match self.shape:
            case ExpertGemm(experts, picked) if variant == "grouped":
                return self.bytes(variant) // picked * experts * -(-calls // (experts // picked))
            case AttendLatent(context=context, tokens=tokens):
                return self.bytes(variant) // tokens * context * calls
        return self.bytes(variant) * calls


def format_of(variant: str) -> Format:
    return GEMM_FORMATS.get(variant, BF16)


MACHINE = [
    Operation("launch", None, Launch(), ("kernel",)),
    Operation("memory copy", None, Copy(1 << 28), ("kernel",)),
]


def _formats(matrix: Matrix, *others: str) -> tuple[str, ...]:
    """The formats in which to time a matrix, the nearest to its own first."""
    if not matrix.quantizable and matrix.format.bits == BF16.bits:
        return ("bf16",)
    return tuple(
        sorted((*others, *GEMM_FORMATS), key=lambda name: abs(format_of(name).bits - matrix.format.bits))
    )


def _gemms(layer: Layer, tp: int, batch: int) -> Iterator[Operation]:
    for (name, format), group in groupby(layer.matrices, lambda m: (m.fused or m.name, m.format)):
        members = list(group)
        first, block = members[0], BLOCK_OF_PART[members[0].part]
        outputs, inputs = sum(m.on_one_rank(tp)[0] for m in members), first.on_one_rank(tp)[1]
        if len(members) == 1 and first.copies == 1:
            name = first.name
        if layer.routing and first.copies > 1:
            picked, rows = round(layer.routing.distinct(batch)), batch * layer.routing.per_token
            shape = ExpertGemm(first.copies, picked, rows, outputs, inputs)
            yield Operation(name, block, shape, _formats(first, "grouped"), format, first.role)
        elif isinstance(mla := layer.attention, LatentAttention) and name.endswith("kv_b_proj"):
            # In decode its halves are applied to the query and to the result, never to the cache.
            keys = HeadGemm(mla.heads // tp, batch, mla.latent_dim, mla.nope_dim)
            values = HeadGemm(mla.heads // tp, batch, mla.value_dim, mla.latent_dim)
            yield Operation(f"{name} (keys)", block, keys, format=format, role=first.role)
            yield Operation(f"{name} (values)", block, values, format=format, role=first.role)
        else:
            yield Operation(name, block, Gemm(batch, outputs, inputs), _formats(first), format, first.role)


def _attention(kind: Attention, cache: Format, tp: int, batch: int, context: int) -> Iterator[Operation]:
    heads = kind.heads // tp
    if isinstance(kind, GroupedAttention):
        shape = Attend(batch, heads, max(1, kind.kv_heads // tp), kind.tokens(context), kind.head_dim)
        name = "attention" if shape.tokens == context else "attention (window)"
        yield Operation(name, "attention", shape, ("flash", "matmul", "masked"), cache, "attention")
    elif isinstance(kind, LatentAttention):
        tokens, held, entries = kind.tokens(context), kind.held(context), kind.entries(context)
        if kind.indexer and tokens < held:  # otherwise every token is picked, and nothing need be scored
            index = Index(batch, kind.indexer.heads, entries, kind.top_k or entries, kind.indexer.head_dim)
            yield Operation("indexer", "attention", index, ("matmul",), FP8, "indexer")
        latent = AttendLatent(batch, heads, held, tokens, kind.latent_dim, kind.rope_dim)
        yield Operation("attention", "attention", latent, ("matmul",), cache, "attention")
    else:
        state = UpdateState(batch, heads, kind.key_dim, kind.value_dim)
        yield Operation("linear attention", "attention", state, ("matmul",), kind.state, "linear_attention")


def plan(model: Model, tp: int, batch: int, context: int) -> dict[Operation, int]:
    """Each distinct operation but the all-reduce, block by block, with its calls in a step."""
    calls: Counter[Operation] = Counter()
    for layer in model.layers:
        calls.update(_gemms(layer, tp, batch))
        calls.update(_attention(layer.attention, model.kv_format, tp, batch, context))
        if layer.routing:
            route = Route(batch, layer.routing.experts, layer.routing.per_token)
            calls[Operation("routing", "mlp", route, ("top-k",), role="router")] += 1
    head = model.head
    logits = Gemm(batch, *head.on_one_rank(tp))
    calls[Operation(head.name, "other", logits, _formats(head), head.format, head.role)] = 1
    return dict(sorted(calls.items(), key=lambda item: item[0].block != "attention"))
