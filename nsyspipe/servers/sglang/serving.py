"""What SGLang's flags say about the floor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nsyspipe.floor.serving import EXPERTS, Serving
from nsyspipe.servers.serving import SHAPE_KEYS, choice, count, overrides, shared_serving

KEPT_OVERRIDES = "|json_model_override_args" + SHAPE_KEYS


def read_serving(flags: Mapping[str, Any]) -> Serving:
    """Data-parallel attention divides the --tp-size ranks into replicas. Plain --dp-size shares nothing."""
    shared = shared_serving(flags)
    older_dp = count(flags, "dp_size") if flags.get("enable_dp_attention") else None
    dp = max(count(flags, "attn_dp_size") or 1, older_dp or 1)
    spread = set(EXPERTS)
    if count(flags, "moe_dense_tp_size") != 1:
        spread.add("dense_weights")
    if not flags.get("enable_dp_lm_head"):
        spread.add("head")
    verified = count(flags, "speculative_num_draft_tokens")  # the request's own token is among them
    algorithm = (choice(flags, "speculative_algorithm") or "").upper()
    return replace(
        shared,
        tp=max(1, shared.tp // dp),
        dp=dp,
        spread=frozenset(spread),
        draft_tokens=(verified and verified - 1) if algorithm else 0,
        mtp_passes=(count(flags, "speculative_num_steps") or 0) * (algorithm in ("EAGLE", "NEXTN")),
        state_dtype=choice(flags, "mamba_ssm_dtype"),
        default_state_dtype="float32",
        overrides=overrides(flags, "json_model_override_args"),
    )
