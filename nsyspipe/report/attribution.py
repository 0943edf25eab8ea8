"""What a report of `attribute` says, in order. The first screen answers the question; details follow."""

from collections.abc import Iterator, Mapping

from msgspec.structs import asdict

from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.report.document import Item, Section, Table, ms
from nsyspipe.result import BLOCKS, KERNEL_LINES, LINES, Attribution, Finding

TOP_KERNELS = 3
TOP_HOST_ROWS = 5
_CAUSES = {
    "host_code": "host code",
    "launch": "kernel launches",
    "graph_launch": "graph launches",
    "cuda_call": "other CUDA calls",
}
_LEFT_OUT = {
    "idle": "with a wait for requests",
    "late": "waiting for late ranks",
    "cold": "far slower at the start",
    "alone": "that other ranks did not record",
    "lost": "with lost kernels",
    "absurd": "with an absurd duration",
}


def sections(result: Attribution, *, with_layer: bool = False) -> list[Section]:
    found = [
        headline(result),
        findings(result),
        ledger(result),
        further_advice(result),
        host_gaps(result),
        host_functions(result),
        slow_steps(result),
        blocks(result),
        ranks(result),
        top_kernels(result),
        layer(result) if with_layer else None,
    ]
    return [section for section in found if section and section.parts]


def percent(result: Attribution, amount: float) -> str:
    return f"{result.percent(amount):.1f}"


def headline(result: Attribution) -> Section:
    parts: list[str | Item | Table] = [result.verdict, *_unexplained(result), *_steps(result)]
    if (floor := result.floor) and floor.efficiency:
        sizes = ", ".join(
            f"{size} {getattr(floor, size)}" + " (assumed)" * (size in floor.assumed)
            for size in (("batch", "context") if floor.phase == "decode" else ("tokens",))
        )
        ways = {"DP": floor.dp, "PP": floor.pp}
        parallel = "".join(f" {name}{size}" for name, size in ways.items() if size > 1)
        parts.append(
            f"Floor: {floor.floor_ms:.2f} ms at {sizes}, TP{floor.tp}{parallel}, so the efficiency is "
            f"{floor.efficiency:.1%}."
        )
    return Section(None, [*parts, *(Item("Warning:", warning.text) for warning in result.warnings)])


def _unexplained(result: Attribution) -> Iterator[str]:
    unknown = result.kernels_on("unexplained")
    meanings = {
        "outside_trace": "by which the measured step exceeds the traced one: it is spent outside these "
        "ranks, or the window had a lighter load",
        "unknown_kernels": "in kernels that no rule knows (add yours with --rules)"
        + (f", chiefly {short_name(unknown[0][0].name)}" if len(unknown) == 1 else ""),
        "graphs_without_nodes": "in CUDA graphs recorded without their kernels",
        "missing_records": "idle where launch records or kernels are missing",
    }
    amounts = sorted(asdict(result.unexplained).items(), key=lambda pair: -pair[1])
    if parts := [f"{ms(amount)} ms {meanings[key]}" for key, amount in amounts if amount >= 0.0005]:
        yield f"Unexplained: {'; '.join(parts)}."


def _steps(result: Attribution) -> Iterator[str]:
    steps = result.steps
    if result.step_count:
        batch = f" at batch {result.batch:.3g} (from the {result.batch_source})" if result.batch else ""
        yield (
            f"{result.step_count} {result.phase} steps on {len(result.ranks)} rank(s){batch}, by "
            f"{steps.method}: "
            f"min {result.min_ms:.2f}, p50 {result.p50_ms:.2f}, p99 {result.p99_ms:.2f}, "
            f"max {result.max_ms:.2f} ms."
        )
    others = {
        "decode": f"{steps.decode} decode",
        "prefill": f"{steps.prefill} prefill of {steps.prefill_ms or 0:.2f} ms",
    }
    apart = [text for kind, text in others.items() if kind != result.phase and getattr(steps, kind)]
    apart += [f"{count} {_LEFT_OUT[kind]}" for kind, count in steps.left_out.items() if count]
    if apart and result.step_count:
        idle = f" Idle: {result.idle_ms:.0f} ms in all." if result.idle_ms else ""
        yield f"Steps kept apart: {', '.join(apart)}.{idle}"


def _finding(number: int, finding: Finding) -> Item:
    rank = "" if finding.rank is None else f" on rank {finding.rank}"
    return Item(f"{number}.", f"{finding.id}{rank}, {finding.ms:.2f} ms: {finding.text}")


def findings(result: Attribution) -> Section:
    if not result.findings:
        return Section(None, ["No findings."] if result.step_count else [])
    items = [_finding(number, finding) for number, finding in enumerate(result.findings, 1)]
    items.insert(1, Item("   Try:", result.findings[0].advice))
    return Section("Findings, by the time that a fix would save in each step", items)


def further_advice(result: Attribution) -> Section:
    later = list(enumerate(result.findings, 1))[1:]
    return Section("What else to try", [Item(f"{n}.", f"{each.id}: {each.advice}") for n, each in later])


def ledger(result: Attribution) -> Section:
    total = result.step_ms
    rows = [["line", "ms", "%", "largest"]]
    for line in LINES:
        kernels, amount = result.kernels_on(line), result.ledger[line]
        largest = short_name(kernels[0][0].name) if kernels else ""
        if line == "host_gap" and amount:
            largest = _CAUSES[max(_CAUSES, key=result.host_gap.__getitem__)]
        rows.append([line, ms(amount), percent(result, amount), largest])
    rows.append(["step" if result.step_count else "window", ms(total), percent(result, total), ""])
    rows.append(["FP4, in any line", ms(result.fp4_ms), percent(result, result.fp4_ms), ""])
    return Section("Ledger", [Table(rows, "<>><")])


def host_gaps(result: Attribution) -> Section | None:
    if result.ledger["host_gap"] < 0.01 * result.step_ms:
        return None
    causes = ", ".join(f"{ms(result.host_gap[key])} ms in {label}" for key, label in _CAUSES.items())
    rows = [["the host was in", "ms"]]
    for site in result.host_sites[:TOP_HOST_ROWS]:
        name = short_name(site.name or "outside any NVTX range")
        rows.append([name if site.kind == "cuda_call" else f"host code: {name}", ms(site.ms)])
    parts: list[str | Item | Table] = [f"{causes}.", Table(rows, "<>")]
    if result.host_gap["graph_launch"] > 0.05 * result.step_ms > result.unexplained.graphs_without_nodes:
        parts.append("Tracing a graph's nodes slows its launch, so the time in graph launches is no finding.")
    return Section("Host gaps", parts)


def host_functions(result: Attribution) -> Section | None:
    rows = [
        [ms(each.ms), each.function, f"{each.file}:{each.line}" if each.line else each.file or ""]
        for each in result.host_functions[:TOP_HOST_ROWS]
    ]
    title = "Python functions, whether or not the GPU waits for them"
    return Section(title, [Table([["ms", "function", "file"], *rows], "><<")]) if rows else None


def slow_steps(result: Attribution) -> Section | None:
    if not (slow := result.slow_steps):
        return None
    largest = sorted(slow.excess.items(), key=lambda pair: -pair[1])[:3]
    extra_ms = slow.ms - slow.typical_ms
    excess = ", ".join(f"{line} +{amount:.2f} ms" for line, amount in largest if amount > 0.05 * extra_ms)
    times = f"{slow.ms:.2f} ms against {slow.typical_ms:.2f}"
    return Section("Slow steps", [f"{slow.share:.0%} of the steps take {times}: {excess}."])


def blocks(result: Attribution) -> Section | None:
    """The floor, the benchmark and the trace side by side, as far as they are known."""
    floor, bench = result.floor, result.bench
    columns: dict[str, Mapping[str, float | None]] = {}
    if floor:
        columns["floor"] = floor.blocks
        if floor.replicated_ms:
            columns["with replication"] = floor.blocks_with_replication
    if bench:
        columns["benchmark"] = asdict(bench.step.graph)
    if not columns and not result.blocks:
        return Section(None, [f"{result.layers} layers."] if result.layers else [])
    columns["trace"] = {
        **(result.blocks or {}),
        "comm": result.collectives_ms,
        "idle": result.gpu_idle_ms,
    }
    keys = (*BLOCKS, "comm", "idle")
    totals = [sum(column.get(key) or 0 for key in keys) for column in columns.values()]
    rows = [["ms", *columns], *([key, *(ms(column.get(key)) for column in columns.values())] for key in keys)]
    rows.append(["step", *map(ms, [*totals[:-1], result.step_ms])])
    parts: list[str | Item | Table] = [Table(rows, "<" + ">" * len(columns))]
    if bench:
        parts.append(
            f"The benchmark ran in a CUDA graph on {bench.gpu} at batch {bench.batch}, context "
            f"{bench.context}, TP{bench.tp}." + ("" if bench.complete else " It skipped parts of the step.")
        )
    return Section(f"Blocks of {result.layers} layers" if result.layers else "Blocks", parts)


def ranks(result: Attribution) -> Section:
    lines = [line for line in LINES if line not in KERNEL_LINES]
    rows = [["rank", "pid", "steps", "step ms", "compute", *lines]]
    for rank in result.ranks:
        amounts = [rank.step_ms, rank.compute_ms, *(rank.ledger[line] for line in lines)]
        rows.append([*map(str, (rank.rank, rank.pid, len(rank.times_of(result.phase)))), *map(ms, amounts)])
    return Section("Ranks", [Table(rows, ">" * len(rows[0]))])


def top_kernels(result: Attribution) -> Section:
    rows = [["line", "ms", "calls", "kernel"]]
    for line in LINES:
        for place, (kernel, amount) in enumerate(result.kernels_on(line)[:TOP_KERNELS]):
            rows.append(
                [
                    "" if place else line,
                    ms(amount),
                    f"{kernel.calls:.1f}",
                    short_name(kernel.name, 76),
                ]
            )
    return Section("Top kernels of each line", [Table(rows, "<>><")])


def layer(result: Attribution) -> Section:
    rows = [["gap us", "us", "block", "line", "kernel"]]
    for op in result.layer:
        times = [f"{1000 * amount:.1f}" for amount in (op.gap_ms, op.ms)]
        rows.append([*times, op.block or "", op.category, short_name(op.name)])
    return Section("One typical layer", [Table(rows, ">><<<") if result.layer else "No layers were found."])
