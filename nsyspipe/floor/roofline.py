"""The least time that a step can take: for each operator, the longer of reading and multiplying at peak."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.architectures import describe
from nsyspipe.floor.config import Fields
from nsyspipe.floor.gpus import Gpu, find_gpu
from nsyspipe.floor.operators import Step, Work, operators
from nsyspipe.floor.result import Floor, OperatorFloor, Part
from nsyspipe.floor.serving import Serving
from nsyspipe.floor.shapes import BF16, BLOCK_OF_PART, FP8, MXFP4, Model

DEFAULT_CONTEXT = 1024
MAX_DRAFTS = 256
Phase = Literal["decode", "prefill"]


def check_workload(model: Model, tp: int, batch: int, context: int, **more: int) -> None:
    sizes = {"tp": tp, "batch": batch, "context": context, **more}
    options = Fields({"--" + name.replace("_", "-"): size for name, size in sizes.items()}, "the options")
    for name in options.values:
        options.size(name, least=0 if name == "--draft-tokens" else 1)
    model.check_tp(tp)
    if more.get("pp", 1) > len(model.layers):
        raise NsyspipeError(
            f"{len(model.layers)} layers cannot be split into {more['pp']} stages. Check --pp."
        )


def floor(
    config: Mapping[str, Any],
    serving: Serving | None = None,
    *,
    gpu: str | None = None,
    bytes_per_second: float | None = None,
    teraflops: float | None = None,
    phase: Phase = "decode",
    batch: int = 1,
    context: int = DEFAULT_CONTEXT,
    tokens: int | None = None,
    busy_replicas: int | None = None,
) -> Floor:
    """`batch` counts all replicas' requests. A prefill has `tokens`, or else `batch` whole prompts.

    The requests are spread evenly over `busy_replicas`, by default over as many as they can be.
    """
    given = serving = serving or Serving()
    model, prefill = describe(config, serving), phase == "prefill"
    drafts = 0 if prefill else serving.draft_tokens or 0
    check_workload(
        model, serving.tp, batch, context, dp=serving.dp, pp=serving.pp, dcp=serving.dcp, draft_tokens=drafts
    )
    Fields({"the MTP passes": serving.mtp_passes}, "the options").size(
        "the MTP passes", least=0, most=MAX_DRAFTS
    )
    device = find_gpu(gpu, bytes_per_second, teraflops)
    tokens = tokens or batch * (context if prefill else 1 + drafts)

    # Replicas that share no weights do not wait for each other, so the floor is that of one.
    alone = serving.spread.isdisjoint(matrix.part for layer in model.layers for matrix in layer.matrices)
    busy = busy_replicas or min(serving.dp, batch)
    if alone:
        serving, step = replace(serving, dp=1), Step(prefill, batch / busy, tokens / busy, context, 1)
    else:
        step = Step(prefill, batch, tokens, context, busy)
    calls = list(operators(model, step, serving))
    parts = [
        _part(name, [call for call in calls if call[0].part == name], device, serving)
        for name in BLOCK_OF_PART
        if name != "draft" or model.draft
    ]

    def by_block(*keys: str) -> dict[str, float]:
        return {
            block: sum(getattr(part, key) for part in parts if part.block == block for key in keys)
            for block in BLOCK_OF_PART.values()
        }

    floor_ms, replicated_ms = sum(part.ms for part in parts), sum(part.replicated_ms for part in parts)
    # The embedding is as large as the head, in 16 bits.
    embedding = 0 if model.tied else calls[-1][0].held * 2 / calls[-1][0].byte_shards
    held = (sum(work.held_on_one_rank for call in calls for work in call) + embedding) / serving.pp
    routing = next((layer.routing for layer in model.layers if layer.routing), None)
    message_bytes = model.message_bytes(-(-tokens // busy))
    notes = [*model.notes, *device.notes]
    if device.memory_bytes and held > device.memory_bytes:
        notes.append(
            f"It does not fit: weights and cache need {held / 2**30:,.0f} GiB on each GPU, "
            f"which has {device.memory_bytes >> 30}."
        )
    if routing and step.tokens > 1:
        notes.append("Tokens are taken to pick experts evenly. Skewed routing touches fewer, and reads less.")
    if model.draft and not prefill:
        notes.append("The rate is for one token a request, and each draft that is accepted adds to it.")
    elif serving.draft_tokens != 0 and not prefill:
        notes.append("Only the pass that verifies is counted, and one token a request. Drafting adds to it.")
    if serving.pp > 1:
        notes.append(f"A step is one stage's. A token passes all of them: {floor_ms * serving.pp:.2f} ms.")
    return Floor(
        model_type=model.model_type,
        generic=model.generic,
        layers=len(model.layers),
        parameters=model.parameters,
        gpu=device.name,
        bytes_per_second=device.bytes_per_second,
        flops_per_second=device.teraflops[0] * 1e12 if device.teraflops else None,
        phase=phase,
        tp=serving.tp,
        dp=given.dp,
        pp=serving.pp,
        batch=batch,
        context=context,
        tokens=tokens,
        floor_ms=floor_ms,
        replicated_ms=replicated_ms,
        with_replication_ms=floor_ms + replicated_ms,
        tokens_per_second=(tokens if prefill else batch) * 1e3 / floor_ms,
        blocks=by_block("ms"),
        blocks_with_replication=by_block("ms", "replicated_ms"),
        parts=parts,
        operators=[*_by_role(calls, device, serving), *_all_reduce(model, message_bytes, device, serving)],
        memory_bytes=round(held),
        fits=held <= device.memory_bytes if device.memory_bytes else None,
        distinct_experts=routing.distinct(step.tokens) if routing else None,
        collectives=model.all_reduces(serving.tp) + (serving.tp > 1),  # and the all-gather of the logits
        message_bytes=message_bytes,
        notes=notes,
    )


def limits_ms(call: Sequence[Work], gpu: Gpu, ideal_shards: int | None = None) -> tuple[float, float]:
    """One rank's time for reading and for multiplying: with ideal sharding, or else as servers shard."""
    return (
        sum(gpu.reading_ms(work.bytes / (ideal_shards or work.byte_shards)) for work in call),
        sum(
            gpu.multiplying_ms(work.flops / (ideal_shards or work.flop_shards), work.format) for work in call
        ),
    )


def _unfused_ms(call: Sequence[Work], gpu: Gpu) -> float:
    """Good kernels also read their inputs and write their outputs, and may widen what they multiply.

    No config tells whether attention widens a quantised cache, or whether MXFP4's activations have 4 bits.
    """

    def widened(work: Work) -> Work:
        if work.role == "attention":
            return replace(work, format=work.format._replace(multiplied_in=BF16.multiplied_in))
        if work.format == MXFP4:
            return replace(work, format=work.format._replace(multiplied_in=FP8.multiplied_in))
        return work

    reading_ms, multiplying_ms = limits_ms([widened(work) for work in call], gpu)
    reading_ms += gpu.reading_ms(sum(work.activations for work in call) * BF16.bits / 8)
    return max(reading_ms, multiplying_ms, *limits_ms(call, gpu))


def _by_role(calls: list[list[Work]], gpu: Gpu, serving: Serving) -> Iterator[OperatorFloor]:
    """On a rank of the mean pipeline stage."""
    for role in dict.fromkeys(call[0].role for call in calls):
        own = [call for call in calls if call[0].role == role]
        works, limits = [work for call in own for work in call], [limits_ms(call, gpu) for call in own]
        reading_ms, multiplying_ms = map(sum, zip(*limits, strict=True))
        yield OperatorFloor(
            role=role,
            block=BLOCK_OF_PART[works[0].part],
            format=", ".join(sorted({work.format.name for work in works})),
            calls=len(own) / serving.pp,
            bytes=sum(work.bytes / work.byte_shards for work in works) / serving.pp,
            flops=sum(work.flops / work.flop_shards for work in works) / serving.pp,
            ms=sum(map(max, limits)) / serving.pp,
            bound="arithmetic" if multiplying_ms > reading_ms else "memory",
            unfused_ms=sum(_unfused_ms(call, gpu) for call in own) / serving.pp,
        )


def _all_reduce(model: Model, message_bytes: int, gpu: Gpu, serving: Serving) -> Iterator[OperatorFloor]:
    """Each rank sends its message at least once, even where a switch does the adding."""
    if calls := model.all_reduces(serving.tp) / serving.pp:
        size = calls * message_bytes
        ms = 1e3 * size / gpu.link_bytes_per_second if gpu.link_bytes_per_second else 0.0
        yield OperatorFloor(
            role="all_reduce",
            block="comm",
            format="bf16",
            calls=calls,
            bytes=size,
            flops=0.0,
            ms=ms,
            bound="link",
        )


def _part(name: str, calls: list[list[Work]], gpu: Gpu, serving: Serving) -> Part:
    """Its times are those of the mean pipeline stage."""
    works = [work for call in calls for work in call]
    ideal = [limits_ms(call, gpu, serving.tp * serving.dp) for call in calls]
    return Part(
        name=name,
        block=BLOCK_OF_PART[name],
        formats=sorted({work.format.name for work in works}),
        bytes=round(sum(work.bytes for work in works)),
        flops=float(sum(work.flops for work in works)),
        ms=sum(map(max, ideal)) / serving.pp,
        arithmetic_ms=sum(math for memory, math in ideal if math > memory) / serving.pp,
        replicated_ms=(sum(max(limits_ms(call, gpu)) for call in calls) - sum(map(max, ideal))) / serving.pp,
    )
