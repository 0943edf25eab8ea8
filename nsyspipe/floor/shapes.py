"""What a step reads and multiplies. Norms and biases, under 0.1% of a model, are left out."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nsyspipe.errors import NsyspipeError

# Each part of the floor, and the ledger's block that it belongs to.
BLOCK_OF_PART = {
    "attention_weights": "attention",
    "kv_cache": "attention",
    "dense_weights": "mlp",
    "expert_weights": "mlp",
    "router": "mlp",
    "head": "other",
    "draft": "other",
}


class Format(NamedTuple):
    name: str
    bits: float  # for each value, with its share of the scales
    multiplied_in: str = "16 bits"  # or fp8, fp4 or int8: the narrowest that its activations may have


BF16, FP16, FP32 = Format("bf16", 16), Format("fp16", 16), Format("fp32", 32)
FP8, MXFP8, INT8 = Format("fp8", 8, "fp8"), Format("mxfp8", 8 + 8 / 32, "fp8"), Format("int8", 8, "int8")
NVFP4, MXFP4 = Format("nvfp4", 4 + 8 / 16, "fp4"), Format("mxfp4", 4 + 8 / 32, "fp4")


@dataclass(frozen=True)
class Matrix:
    name: str  # the module, as checkpoints call it within a layer
    part: str
    outputs: int
    inputs: int
    split: Literal["outputs", "inputs"] | None  # how tensor parallelism divides it; None: on every rank whole
    most_shards: int | None = None  # KV heads are not divided, so ranks beyond their number hold copies
    fused: str | None = None  # the module in which servers join it to its neighbours
    copies: int = 1  # one for each routed expert
    quantizable: bool = True  # False: only a quantisation config that names it quantises it
    format: Format = BF16

    @property
    def role(self) -> str:
        """The operator that it belongs to, as servers fuse them: `qkv_proj`, `indexer.wq_b`, `experts`."""
        name = (self.fused or self.name).split(".", 1)[-1]
        return {"expert_weights": "experts", "router": "router"}.get(self.part, name)

    def shards(self, tp: int) -> int:
        return min(tp, self.most_shards or tp) if self.split else 1

    def on_one_rank(self, tp: int) -> tuple[int, int]:
        """(outputs, inputs) of the largest shard."""
        if self.split == "inputs":
            return self.outputs, -(-self.inputs // self.shards(tp))
        return -(-self.outputs // self.shards(tp)), self.inputs


@dataclass(frozen=True)
class GroupedAttention:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    chunked: bool = False  # the window starts anew at each multiple of its length

    def tokens(self, context: int) -> int:
        if self.window is None:
            return context
        return (context - 1) % self.window + 1 if self.chunked else min(context, self.window)


@dataclass(frozen=True)
class Indexer:
    heads: int
    head_dim: int


@dataclass(frozen=True)
class LatentAttention:
    """MLA: one latent vector a token, which all heads share."""

    heads: int
    latent_dim: int
    rope_dim: int
    nope_dim: int
    value_dim: int
    top_k: int | None = None  # sparse attention reads only the tokens that an indexer picks
    indexer: Indexer | None = None  # None in a sparse layer that reuses an earlier layer's picks
    # DeepSeek V4 keeps a window of the latest tokens, and one entry for every so many of all; 0: for none.
    window: int = 0
    compression: int = 1

    def entries(self, context: int) -> int:
        return context // self.compression if self.compression else 0

    def held(self, context: int) -> int:
        return min(context, self.window) + self.entries(context)

    def tokens(self, context: int) -> int:
        return min(context, self.window) + min(self.entries(context), self.top_k or context)


@dataclass(frozen=True)
class LinearAttention:
    """Gated DeltaNet, or Mamba with a head for each channel: a state of fixed size in place of a cache."""

    heads: int
    key_dim: int
    value_dim: int
    state: Format


Attention = GroupedAttention | LatentAttention | LinearAttention


@dataclass(frozen=True)
class Routing:
    experts: int
    per_token: int

    def distinct(self, tokens: float) -> float:
        """The experts that so many tokens are expected to touch, if they pick evenly and independently."""
        return self.experts * (1 - math.pow(1 - self.per_token / self.experts, tokens))


@dataclass(frozen=True)
class Layer:
    attention: Attention
    routing: Routing | None
    matrices: tuple[Matrix, ...]


@dataclass(frozen=True)
class Model:
    model_type: str
    hidden: int
    layers: tuple[Layer, ...]
    head: Matrix
    tied: bool  # the head is the embedding
    kv_format: Format
    generic: bool  # its `model_type` is unknown, and its fields were given their usual meaning
    notes: tuple[str, ...]
    draft: Layer | None = None  # the MTP layer, if it is used

    @property
    def parameters(self) -> int:
        in_layers = sum(m.outputs * m.inputs * m.copies for layer in self.layers for m in layer.matrices)
        return in_layers + self.head.outputs * self.head.inputs * (1 if self.tied else 2)

    def all_reduces(self, tp: int) -> int:
        """One after the embedding, and one after each attention and each MLP."""
        return 2 * len(self.layers) + 1 if tp > 1 else 0

    def message_bytes(self, tokens: int) -> int:
        return tokens * self.hidden * 2

    def check_tp(self, tp: int) -> None:
        """Refuse what the servers refuse."""
        for attention in dict.fromkeys(layer.attention for layer in self.layers):
            kv_heads = attention.kv_heads if isinstance(attention, GroupedAttention) else 1
            if attention.heads % tp:
                raise NsyspipeError(
                    f"{attention.heads} attention heads cannot be split over {tp} ranks. Check --tp."
                )
            if kv_heads % tp and tp % kv_heads:
                raise NsyspipeError(f"{kv_heads} KV heads cannot be split over {tp} ranks. Check --tp.")
