"""A benchmark's result as text."""

from collections import defaultdict

from nsyspipe.bench.result import BLOCKS, Bench, Row
from nsyspipe.support.text import printable, table


def _cells(row: Row, first: bool) -> list[str]:
    shape = "x".join(map(str, row.shape.values()))
    about = [row.name, shape, str(row.calls or "")] if first else ["", "", ""]
    rate = "" if row.gigabytes_per_second is None else f"{row.gigabytes_per_second:.0f}"
    in_step = "" if row.step_ms is None else f"{row.step_ms:.3f}"
    return [*about, row.variant, f"{row.eager_us:.1f}", f"{row.graph_us:.1f}", rate, in_step]


def render(result: Bench) -> str:
    rows = [["Operation", "shape", "calls", "variant", "eager us", "graph us", "GB/s", "ms a step"]]
    skipped: dict[tuple[str, str], list[str]] = defaultdict(list)
    previous = None
    for row in result.operations:
        if row.skipped:
            skipped[row.variant, row.skipped].append(row.name)
            continue
        operation = (row.name, row.shape, row.calls)
        rows.append(_cells(row, first=operation != previous or row.in_step))
        previous = operation

    step = [["Step", "eager ms", "graph ms"]]
    for block in (*BLOCKS, "total"):
        times = getattr(result.step.eager, block), getattr(result.step.graph, block)
        step.append([block, *("-" if ms is None else f"{ms:.3f}" for ms in times)])

    roles = [["Operator", "graph ms"], *([role, f"{ms:.3f}"] for role, ms in result.ms_by_role().items())]

    lines = [
        f"{result.model_type} on {printable(result.gpu)}: one rank of {result.tp}, "
        f"batch {result.batch}, context {result.context}",
        "",
        *table(rows, "<<><>>>>"),
        "",
        *table(roles, "<>"),
        "",
        *table(step, "<>>"),
        "",
    ]
    for (variant, reason), names in skipped.items():
        what = ", ".join(names) if len(names) < 4 else f"{len(names)} operations"
        lines.append(printable(f"Skipped {what} ({variant}): {reason}"))
    if not result.complete:
        lines.append(
            "The total is too low: it lacks an operation that could not be timed as a server runs it."
        )
    return "\n".join([*lines, *(f"Note: {note}" for note in result.notes)]).rstrip()
