"""The floor for the step that a trace holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from msgspec.structs import asdict

from nsyspipe.analysis.kernels.symbols import words
from nsyspipe.analysis.known import Known
from nsyspipe.analysis.operators.roles import Program
from nsyspipe.analysis.operators.signs import collective_role
from nsyspipe.analysis.operators.slots import Habits
from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.architectures import describe
from nsyspipe.floor.config import read_config
from nsyspipe.floor.gpus import find_gpu
from nsyspipe.floor.result import Floor, TraceFloor
from nsyspipe.floor.roofline import check_workload, floor
from nsyspipe.floor.serving import Serving
from nsyspipe.result import Attribution, Notice
from nsyspipe.servers import candidates, server_named
from nsyspipe.trace.manifest import Manifest
from nsyspipe.trace.model import Trace

ALL_REDUCES_A_LAYER = 1.5  # tensor parallelism has two; replicas that share experts have one at most


class Sizes(NamedTuple):
    """Of all replicas together. What is not known is the least that it can be, to stay below the step."""

    batch: int
    context: int
    tokens: int | None
    busy_replicas: int
    assumed: list[str]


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
            batch=sizes.batch,
            context=sizes.context,
            tokens=sizes.tokens,
            busy_replicas=sizes.busy_replicas,
        )
    except NsyspipeError as error:
        if options.model:
            raise
        return None, [Notice("no_floor", f"The manifest's model gives no floor: {error}")]
    step_ms = result.measured_ms or result.step_ms
    efficiency = least.floor_ms / step_ms if result.step_count else None
    assumed = list(sizes.assumed)
    shows_drafts = result.speculation and not serving.draft_tokens
    if not prefill and (serving.draft_tokens is None or shows_drafts):
        assumed.append("draft_tokens")
    # The experts also serve the requests of replicas that were not recorded.
    unseen = serving.dp - len(result.ranks) / (serving.tp * serving.pp)
    is_told = options.batch or (not prefill and result.batch_source in ("counters", "load"))
    size = "tokens" if prefill else "batch"
    if serving.dp > 1 and unseen >= 1 and least.distinct_experts and not is_told and size not in assumed:
        assumed.append(size)
    if result.step_count and not _given_tp(manifest, options) and not _shows_tp(result, least):
        assumed.append("tp")
    notices = []
    if not least.has_layers(result.layers):
        text = f"The model has {least.layers} layers and a rank's step {result.layers}. "
        text += "The" if manifest.flags else "Unless the model is split into pipeline stages, the"
        notices.append(Notice("floor_mismatch", f"{text} floor is another model's."))
    elif "tp" in assumed:
        text = (
            f"The floor takes TP{least.tp} from the number of ranks, but their collectives do not fit that."
        )
        notices.append(Notice("floor_assumed", f"{text} Give --tp."))
    if least.generic:
        text = f"The floor is generic: {least.model_type} is not known, so its fields have the usual meaning."
        notices.append(Notice("floor_assumed", text))
    return TraceFloor(**asdict(least), efficiency=efficiency, assumed=assumed), notices


def _given_tp(manifest: Manifest, options: FloorOptions) -> Any:
    return options.tp or manifest.tp or manifest.flags.get("tp_size")


def _shows_tp(result: Attribution, least: Floor) -> bool:
    """The ranks of a trace may also be replicas or stages, and a lone rank may be one of several."""
    collectives = [each for each in result.kernels if each.category == "comm" and each.calls]
    if least.tp * least.dp * least.pp == 1:
        return not collectives
    all_reduces = sum(each.calls for each in collectives if collective_role(words(each.name)) == "all_reduce")
    return (all_reduces >= ALL_REDUCES_A_LAYER * least.layers / least.pp) == (least.tp > 1)


def _serving(trace: Trace, manifest: Manifest, options: FloorOptions, server: str | None) -> Serving:
    read = server_named(server).serving
    tp = _given_tp(manifest, options)
    serving = read(manifest.flags | {"tp_size": tp})
    if not tp:
        ranks = trace.expected_ranks or len(trace.ranks)
        serving = replace(serving, tp=max(1, ranks // (serving.dp * serving.pp)))
    if serving.draft_tokens == 0 and Known.from_manifest(manifest).speculates:
        return replace(serving, draft_tokens=None)
    return serving


def _replicas_with_steps(result: Attribution, serving: Serving) -> int:
    """A result's counts are means over their ranks. The other replicas may be idle."""
    busy = sum(result.phase in rank.steps.kind for rank in result.ranks) // (serving.tp * serving.pp)
    return min(max(1, busy), serving.dp)


def _whole(size: float) -> int:
    return max(1, round(size))


def _decode_sizes(manifest: Manifest, options: FloorOptions, result: Attribution, serving: Serving) -> Sizes:
    busy, each = _replicas_with_steps(result, serving), result.batch or 0
    if each and ((manifest.own_load and manifest.batch_per_replica) or result.batch_source == "counters"):
        idle = {rank.replica for rank in manifest.ranks if rank.rank in manifest.idle_ranks}
        busy = max(1, serving.dp - len(idle))
    elif result.batch_source == "load" and not manifest.batch_per_replica:
        busy = min(serving.dp, _whole(each))
        each /= busy
    batch = _whole(each * busy) if each else None
    # The load's context says nothing of other people's requests.
    only_load = manifest.batch in (result.batch, batch if serving.dp > 1 else result.batch)
    context = options.context or (manifest.context if only_load else None)
    if options.batch:
        batch, busy = options.batch, serving.dp
    assumed = [name for name, size in (("batch", batch), ("context", context)) if not size]
    return Sizes(batch or 1, context or 1, None, min(busy, batch or 1), assumed)


def _prefill_sizes(manifest: Manifest, options: FloorOptions, result: Attribution, serving: Serving) -> Sizes:
    """A trace may tell a step's tokens, but not how they divide into prompts, nor what those had cached."""
    busy = _replicas_with_steps(result, serving)
    tokens = _whole(result.tokens * busy) if result.tokens else None
    doubts = ["tokens"] * (not tokens or result.tokens_source == "norms")  # which give only a lower bound
    if tokens and manifest.prefill_tokens and manifest.context and not (options.context or options.batch):
        # The capture's own prompts share no prefix, and the steps cover all their chunks.
        return Sizes(max(1, tokens // manifest.context), manifest.context, tokens, busy, doubts)
    if not options.context:
        doubts = [*["batch"] * (not options.batch), "context", *doubts]
        return Sizes(options.batch or 1, 1, tokens, busy if tokens else 1, doubts)
    if options.batch or not tokens:
        batch = options.batch or 1
        doubts = ["batch", "tokens"] * (not options.batch)
        return Sizes(batch, options.context, None, min(serving.dp, batch), [*doubts, "cached_tokens"])
    context = min(options.context, max(1, tokens // busy))  # a chunk of a prompt attends at least to itself
    doubts = ["context"] * (context < options.context) + doubts
    return Sizes(tokens // context, context, tokens, busy, [*doubts, "cached_tokens"])
