"""What the server is started with, and the shape of its model."""

from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Any

from nsyspipe.errors import NsyspipeError
from nsyspipe.support.files import read_json_object


class Device(StrEnum):
    CUDA = "cuda"
    CPU = "cpu"
    NONE = "none"


class Fault(StrEnum):
    EAGER = "eager"
    STALL = "stall"
    PAUSE = "pause"
    STRAGGLER = "straggler"
    KVCAST = "kvcast"
    SYNC = "sync"
    FREEZE = "freeze"
    PROFILE_HANG = "profile_hang"


@dataclass(frozen=True)
class Settings:
    tp: int
    dp: int
    port: int
    device: Device
    model_path: Path | None
    overlap: bool
    faults: frozenset[Fault]
    max_running_requests: int
    max_total_tokens: int | None
    step_ms: float
    api_key: str | None
    admin_api_key: str | None
    decode_node: bool


@dataclass(frozen=True)
class Shape:
    """A Qwen2-MoE model, under the keys of its config.json."""

    hidden_size: int = 2048
    num_hidden_layers: int = 8
    num_attention_heads: int = 16
    num_key_value_heads: int = 8
    num_experts: int = 32
    num_experts_per_tok: int = 4
    moe_intermediate_size: int = 1024
    shared_expert_intermediate_size: int = 2048
    vocab_size: int = 32000
    sliding_window: int = 1024
    max_position_embeddings: int = 1 << 20

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["Qwen2MoeForCausalLM"],
            "model_type": "qwen2_moe",
            "dtype": "bfloat16",
            **vars(self),
            "intermediate_size": self.shared_expert_intermediate_size,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "norm_topk_prob": False,
            "tie_word_embeddings": False,
            "use_sliding_window": True,
            "layer_types": ["sliding_attention"] * self.num_hidden_layers,
        }

    def check_sharding(self, tp: int) -> None:
        sharded = (
            "num_key_value_heads",
            "moe_intermediate_size",
            "shared_expert_intermediate_size",
            "vocab_size",
        )
        for key in sharded:
            if getattr(self, key) % tp:
                raise NsyspipeError(f"--tp {tp} does not divide the model's {key} of {getattr(self, key)}.")


TINY = Shape(
    hidden_size=128,
    num_hidden_layers=3,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    shared_expert_intermediate_size=64,
    vocab_size=512,
    sliding_window=64,
)


def read_shape(folder: Path) -> Shape:
    path = folder / "config.json"
    config = read_json_object(path)
    if config.get("model_type") != "qwen2_moe":
        raise NsyspipeError(f"{path} is not a qwen2_moe model, the only kind that this server runs.")
    sizes: dict[str, Any] = {field.name: config.get(field.name) for field in fields(Shape)}
    for key, size in sizes.items():
        if type(size) is not int or size < 1:
            raise NsyspipeError(f"{path} needs a positive whole number under {key}.")
    shape = Shape(**sizes)
    if shape.hidden_size % (8 * shape.num_attention_heads):
        raise NsyspipeError(f"{path}: hidden_size must be a multiple of 8 times num_attention_heads.")
    if shape.num_attention_heads % shape.num_key_value_heads:
        raise NsyspipeError(f"{path}: num_key_value_heads must divide num_attention_heads.")
    if shape.num_experts_per_tok > shape.num_experts:
        raise NsyspipeError(f"{path}: num_experts_per_tok is above num_experts.")
    return shape
