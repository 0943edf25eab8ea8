"""The floor as text."""

import math

from nsyspipe.floor.result import Floor, Part
from nsyspipe.support.text import printable, table

LABELS = {
    "attention_weights": "attention weights",
    "kv_cache": "KV cache",
    "dense_weights": "dense and shared MLPs",
    "expert_weights": "routed experts",
    "router": "router",
    "head": "head",
    "draft": "MTP passes",
}


def operator_lines(result: Floor) -> list[str]:
    rows = [["On one rank", "format", "calls", "MB a call", "GFLOP", "limit", "ms"]]
    rows += [
        [
            *(each.role, each.format, f"{each.calls:g}", f"{each.bytes / each.calls / 1e6:,.2f}"),
            *(f"{each.flops / 1e9:,.1f}", each.bound, f"{each.ms:.3f}"),
        ]
        for each in result.operators
    ]
    return table(rows, "<<>>><>")


def render(result: Floor, *, by_operator: bool = False) -> str:
    def row(label: str, formats: str, *parts: Part) -> list[str]:
        size, flops, ms, arithmetic_ms, replicated_ms = (
            sum(getattr(part, key) for part in parts)
            for key in ("bytes", "flops", "ms", "arithmetic_ms", "replicated_ms")
        )
        limit = "arithmetic" if arithmetic_ms > ms / 2 else "memory"
        return [
            label,
            formats,
            f"{size / 1e9:.3f}",
            f"{flops / 1e9:,.1f}",
            limit,
            f"{ms:.3f}",
            f"{replicated_ms:.3f}",
        ]

    rows = [["In each step", "format", "GB", "GFLOP", "limit", "ideal ms", "+ replicated ms"]]
    for part in (part for part in result.parts if part.bytes):
        label = LABELS[part.name]
        if part.name == "expert_weights" and result.distinct_experts:
            label += f" ({round(result.distinct_experts, 1):g} a layer)"
        rows.append(row(label, ", ".join(part.formats), part))
    rows.append(row("total", "", *result.parts))

    sizes = {"TP": result.tp, "DP": result.dp, "PP": result.pp}
    layout = " x ".join(f"{name}{size}" for name, size in sizes.items() if size > 1)
    peak = f" and {result.flops_per_second / 1e12:g} TFLOPS" if result.flops_per_second else ""
    lines = [
        f"{result.model_type}: {result.layers} layers, {result.parameters / 1e9:.1f} B parameters",
        f"{math.prod(sizes.values())} x {printable(result.gpu or 'GPU')} at "
        f"{result.bytes_per_second / 1e9:.0f} GB/s{peak}, "
        + (f"{layout}, " if layout else "")
        + f"{result.phase}, batch {result.batch}, context {result.context}",
        "",
        *(operator_lines(result) if by_operator else table(rows, "<<>><>>")),
        "",
        f"Floor: {result.floor_ms:.2f} ms a step ({result.tokens_per_second:.0f} tok/s)"
        + (" with ideal sharding." if layout else "."),
    ]
    if result.tp > 1 or result.replicated_ms:
        lines.append(f"With what servers keep whole on each rank: {result.with_replication_ms:.2f} ms.")
    if result.collectives:
        lines.append(
            f"Not counted: {result.collectives} collectives a step "
            f"(all-reduces of {result.message_bytes / 1024:g} KiB, and an all-gather of the logits)."
        )
    return "\n".join([*lines, *(f"Note: {note}" for note in result.notes)])
