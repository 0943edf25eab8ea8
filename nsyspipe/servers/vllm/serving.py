"""What vLLM's flags say about the floor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nsyspipe.floor.serving import EXPERTS, Serving
from nsyspipe.servers.serving import SHAPE_KEYS, choice, count, overrides, shared_serving

KEPT_OVERRIDES = "|hf_overrides" + SHAPE_KEYS


def read_serving(flags: Mapping[str, Any]) -> Serving:
    """Its replicas always divide the experts: whole ones with -ep, and slices of each without."""
    shared = shared_serving(flags)
    method = choice(flags, "speculative_config.method", "spec_method") or ""
    # These draft only where the text repeats itself.
    irregular = method.startswith(("ngram", "suffix"))
    drafts = count(flags, "speculative_config.num_speculative_tokens", "spec_tokens")
    return replace(
        shared,
        tp=shared.tp * (count(flags, "pcp_size") or 1),
        dp=count(flags, "dp_size") or 1,
        spread=EXPERTS,
        draft_tokens=None if irregular else drafts or (None if method else 0),
        mtp_passes=(drafts or 0) * method.endswith("mtp"),
        state_dtype=choice(flags, "mamba_ssm_cache_dtype"),
        overrides=overrides(flags, "hf_overrides"),
    )
