"""`floor`, for programs and the command alike."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec import to_builtins

from nsyspipe.errors import NsyspipeError
from nsyspipe.floor import roofline
from nsyspipe.floor.config import read_config
from nsyspipe.floor.serving import EXPERTS, Serving

StateDtype = Literal["float32", "bfloat16", "float16", "fp8", "int8"]


def floor(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    gpu: str | None = None,
    bandwidth: float | None = None,
    tflops: float | None = None,
    phase: Literal["decode", "prefill"] = "decode",
    batch: int = 1,
    context: int = 1024,
    tp: int = 1,
    dp: int = 1,
    ep: bool = False,
    pp: int = 1,
    dcp: int = 1,
    draft_tokens: int = 0,
    mtp: bool = False,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    state_dtype: StateDtype | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The least time that a step can take, as `nsyspipe floor --json` prints it. The arguments are its flags.

    `config` may also be the contents of config.json. Raises NsyspipeError for input that cannot be used.
    """
    sizes = {"batch": batch, "context": context, "tp": tp, "dp": dp, "pp": pp, "dcp": dcp}
    for name, size in (sizes | {"draft_tokens": draft_tokens}).items():
        if not isinstance(size, int) or size < (name in sizes):
            raise NsyspipeError(f"{name} is {size!r}. Give a whole number, at least {int(name in sizes)}.")
    if phase not in ("decode", "prefill"):
        raise NsyspipeError(f"phase is {phase!r}. Give decode or prefill.")
    if state_dtype not in (None, *get_args(StateDtype)):
        raise NsyspipeError(
            f"state_dtype is {state_dtype!r}. Give one of: {', '.join(get_args(StateDtype))}."
        )
    if mtp and not draft_tokens:
        raise NsyspipeError("--mtp counts a pass for each drafted token. Add --draft-tokens N.")
    if tp % dcp:
        raise NsyspipeError(f"--dcp {dcp} must divide --tp {tp}: it uses the same ranks.")
    serving = Serving(
        tp=tp,
        dp=dp,
        spread=EXPERTS if ep else frozenset(),
        pp=pp,
        dcp=dcp,
        draft_tokens=draft_tokens,
        mtp_passes=draft_tokens if mtp else 0,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        state_dtype=state_dtype,
        overrides=dict(overrides or {}),
    )
    least_step = roofline.floor(
        dict(config) if isinstance(config, Mapping) else read_config(Path(config)),
        serving,
        gpu=gpu,
        bytes_per_second=None if bandwidth is None else bandwidth * 1e9,
        teraflops=tflops,
        phase=phase,
        batch=batch,
        context=context,
    )
    if mtp and phase == "decode" and not any(part.name == "draft" for part in least_step.parts):
        raise NsyspipeError("the config has no MTP layer. Leave --mtp out.")
    document: dict[str, Any] = to_builtins(least_step)
    return document
