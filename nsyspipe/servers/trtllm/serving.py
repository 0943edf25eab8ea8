"""What TensorRT-LLM's flags say about the floor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nsyspipe.floor.serving import EXPERTS, Serving
from nsyspipe.servers.serving import SHAPE_KEYS, choice, count, overrides, shared_serving

KEPT_OVERRIDES = "|model_kwargs" + SHAPE_KEYS


def read_serving(flags: Mapping[str, Any]) -> Serving:
    """With data-parallel attention, each of the --tp_size ranks is a replica."""
    shared = shared_serving(flags)
    dp = shared.tp if flags.get("enable_attention_dp") else 1
    method = (choice(flags, "speculative_config.decoding_type") or "").lower()
    drafts = count(flags, "speculative_config.max_draft_len", "speculative_config.num_nextn_predict_layers")
    return replace(
        shared,
        tp=shared.tp // dp,
        dp=dp,
        spread=EXPERTS,
        draft_tokens=None if method == "ngram" else drafts or (None if method else 0),
        mtp_passes=(drafts or 0) * (method == "mtp"),
        kv_cache_dtype=shared.kv_cache_dtype or choice(flags, "kv_cache_config.dtype"),
        overrides=overrides(flags, "model_kwargs"),
    )
