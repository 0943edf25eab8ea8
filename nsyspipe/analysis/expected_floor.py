"""The floor for the step that a trace holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl
from msgspec.structs import asdict

from nsyspipe.analysis.known import Known
from nsyspipe.analysis.operators.roles import Program
from nsyspipe.analysis.operators.slots import Habits
from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.architectures import describe
from nsyspipe.floor.config import read_config
from nsyspipe.floor.gpus import find_gpu
from nsyspipe.floor.result import TraceFloor
from nsyspipe.floor.roofline import check_workload, floor
from nsyspipe.floor.serving import Serving
from nsyspipe.result import Attribution, Notice
from nsyspipe.servers import candidates, server_named
from nsyspipe.trace.manifest import Manifest
from nsyspipe.trace.model import Trace

Sizes = dict[str, int | None]  # None: nothing tells


@dataclass(frozen=True)
class FloorOptions:
    """What the user says. It overrides the manifest and the trace."""

    model: Path | None = None
    gpu: str | None = None
    bandwidth: float | None = None  # GB/s
    tp: int | None = None
    batch: int | None = None
    context: int | None = None


def expected_program(
    trace: Trace, manifest: Manifest, options: FloorOptions, names: pl.DataFrame
) -> Program | None:
    """The model as its kernels should show it. What is wrong with it, `expected_floor` reports."""
    if not (options.model or manifest.model_config):
        return None
    server = server_named(manifest.server or trace.server)
    orders = tuple(order for each in candidates(server) for order in each.projection_orders)
    try:
        serving = _serving(trace, manifest, options, server.name)
        model = describe(model_config(manifest, options), serving)
        check_workload(model, serving.tp, 1, 1, dp=serving.dp, pp=serving.pp)
        gpu = find_gpu(*_gpu(trace, options), None)
    except NsyspipeError:
        return None
    return Program.of(model, serving, gpu.bytes_per_second, Habits(orders, fuses=bool(server.name)), names)


def model_config(manifest: Manifest, options: FloorOptions) -> Mapping[str, Any]:
    return read_config(options.model) if options.model else manifest.model_config or {}


def _gpu(trace: Trace, options: FloorOptions) -> tuple[str | None, float | None]:
    """Its name and bytes a second."""
    gpu = trace.ranks[0].gpu
    traced = None if options.gpu else gpu.bytes_per_second
    return options.gpu or gpu.name, traced if options.bandwidth is None else options.bandwidth * 1e9


def expected_floor(
    trace: Trace, manifest: Manifest, options: FloorOptions, result: Attribution
) -> tuple[TraceFloor | None, list[Notice]]:
    if not (options.model or manifest.model_config):
        if options != FloorOptions():
            raise NsyspipeError(
                "--gpu, --bandwidth, --tp, --batch and --context need a floor. Add --model PATH."
            )
        return None, []
    config, (gpu, bytes_per_second) = model_config(manifest, options), _gpu(trace, options)
    serving = _serving(trace, manifest, options, manifest.server or result.server)
    prefill = result.phase == "prefill"
    sizes = (
        _prefill_sizes(manifest, options, result, serving)
        if prefill
        else _decode_sizes(manifest, options, result, serving)
    )
    try:
        least = floor(
            config,
            serving,
            gpu=gpu,
            bytes_per_second=bytes_per_second,
            phase="prefill" if prefill else "decode",
            # What is not known is the least that it can be, so that the floor stays below the step.
            batch=sizes["batch"] or 1,
            context=sizes["context"] or 1,
            tokens=sizes.get("tokens"),
        )
    except NsyspipeError as error:
        if options.model:
            raise
        return None, [Notice("no_floor", f"The manifest's model gives no floor: {error}")]
    step_ms = result.measured_ms or result.step_ms
    efficiency = least.floor_ms / step_ms if result.step_count else None
    assumed = [name for name, size in sizes.items() if not size]
    if serving.draft_tokens is None and not prefill:
        assumed.append("draft_tokens")
    notices = []
    if not least.has_layers(result.layers):
        text = f"The model has {least.layers} layers and a rank's step {result.layers}. "
        text += "The" if manifest.flags else "Unless the model is split into pipeline stages, the"
        notices.append(Notice("floor_mismatch", f"{text} floor is another model's."))
    return TraceFloor(**asdict(least), efficiency=efficiency, assumed=assumed), notices


def _serving(trace: Trace, manifest: Manifest, options: FloorOptions, server: str | None) -> Serving:
    read = server_named(server).serving
    tp = options.tp or manifest.tp or manifest.flags.get("tp_size")
    serving = read(manifest.flags | {"tp_size": tp})
    if not tp:
        ranks = trace.expected_ranks or len(trace.ranks)
        serving = replace(serving, tp=max(1, ranks // (serving.dp * serving.pp)))
    if serving.draft_tokens == 0 and Known.from_manifest(manifest).speculates:
        return replace(serving, draft_tokens=None)
    return serving


def _of_all_replicas(mean: float | None, result: Attribution, serving: Serving) -> int | None:
    """A result's counts are means over the ranks that had such steps. The other replicas may be idle."""
    busy = sum(result.phase in rank.steps.kind for rank in result.ranks) // (serving.tp * serving.pp)
    return max(1, round(mean * min(max(1, busy), serving.dp))) if mean else None


def _decode_sizes(manifest: Manifest, options: FloorOptions, result: Attribution, serving: Serving) -> Sizes:
    loaded_each = manifest.own_load and manifest.batch_per_replica
    if result.batch and (loaded_each or result.batch_source == "counters"):
        idle = {rank.replica for rank in manifest.ranks if rank.rank in manifest.idle_ranks}
        batch: int | None = max(1, round(result.batch * max(1, serving.dp - len(idle))))
    elif result.batch and result.batch_source == "load" and not manifest.batch_per_replica:
        batch = max(1, round(result.batch))
    else:
        batch = _of_all_replicas(result.batch, result, serving)
    # The load's context says nothing of other people's requests.
    only_load = manifest.batch in (result.batch, batch if serving.dp > 1 else result.batch)
    return {
        "batch": options.batch or batch,
        "context": options.context or (manifest.context if only_load else None),
    }


def _prefill_sizes(manifest: Manifest, options: FloorOptions, result: Attribution, serving: Serving) -> Sizes:
    """A trace may tell a step's tokens, but not how they divide into prompts."""
    tokens = _of_all_replicas(result.tokens, result, serving)
    if tokens and manifest.prefill_tokens and manifest.context and not (options.context or options.batch):
        # The capture's own prompts share no prefix, and the steps cover all their chunks.
        return {"batch": max(1, tokens // manifest.context), "context": manifest.context, "tokens": tokens}
    if options.context and (options.batch or not tokens):
        tokens = options.context * (options.batch or 1)
    if not (tokens and options.context):
        return {"batch": options.batch, "context": None, "tokens": tokens}
    context = min(options.context, tokens)  # a chunk of a prompt attends at least to itself
    return {"batch": tokens // context, "context": context, "tokens": tokens}
