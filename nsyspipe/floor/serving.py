"""How a server runs a model, as far as that changes the floor. `nsyspipe.servers` reads it from flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

EXPERTS = frozenset({"expert_weights"})


@dataclass(frozen=True)
class Serving:
    tp: int = 1  # the ranks of one replica's stage
    dp: int = 1  # replicas, each with its own requests
    spread: frozenset[str] = frozenset()  # the parts that are divided over the ranks of all replicas
    pp: int = 1
    dcp: int = 1  # the ranks over which a request's cache is divided by tokens
    draft_tokens: int | None = 0  # verified beside each request's own; None if there are some, but not told
    mtp_passes: int = 0  # of the checkpoint's own draft layer in a step, if it has one
    quantization: str | None = None  # done at loading
    kv_cache_dtype: str | None = None
    state_dtype: str | None = None  # of linear attention
    default_state_dtype: str = "float32"  # if neither that nor the config says; this is SGLang's
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of the config
