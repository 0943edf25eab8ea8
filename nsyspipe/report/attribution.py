"""The whole report of `attribute`, in order: the answer, then the details."""

from collections.abc import Iterator, Mapping

from msgspec.structs import asdict

from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.report import summary, views
from nsyspipe.report.document import Part, Section, Table, count, ms
from nsyspipe.report.operators import operators
from nsyspipe.report.summary import EVERYTHING, Room
from nsyspipe.report.wording import BLOCK_NAMES, CAUSES, site_name
from nsyspipe.result import KERNEL_LINES, LINES, Attribution

TOP_KERNELS = 3
TOP_HOST_ROWS = 5
_LEFT_OUT = {
    "idle": "with a wait for requests",
    "late": "waiting for late ranks",
    "cold": "far slower at the start",
    "alone": "that other ranks did not record",
    "lost": "with lost kernels",
    "absurd": "with an absurd duration",
}


def answer(result: Attribution, room: Room = EVERYTHING) -> list[Section]:
    """On one screen, a view that was asked for takes the place of the ledger and the operators."""
    asked = views.asked_for(result, room)
    usual = [
        summary.ledger(result, room),
        operators(result, room.operators, with_floors=room is EVERYTHING),
    ]
    return _with_content(
        summary.headline(result),
        views.per_token(result),
        *summary.findings(result, room),
        *asked,
        *(usual if room is EVERYTHING or not asked else []),
        summary.trust(result, room),
    )


def sections(result: Attribution, *, with_layer: bool = False) -> list[Section]:
    return _with_content(
        *answer(result),
        steps(result),
        host_gaps(result),
        host_functions(result),
        blocks(result),
        ranks(result),
        top_kernels(result),
        layer(result) if with_layer else None,
    )


def _with_content(*found: Section | None) -> list[Section]:
    return [section for section in found if section and section.parts]


def steps(result: Attribution) -> Section:
    return Section("Steps", [*_steps(result), *_slow_steps(result), *_floor(result)])


def _steps(result: Attribution) -> Iterator[str]:
    steps = result.steps
    if result.step_count:
        batch = f" at batch {result.batch:.3g} (from the {result.batch_source})" if result.batch else ""
        yield (
            f"{count(result.step_count, f'{result.phase} step')} on {count(len(result.ranks), 'rank')}"
            f"{batch}, by "
            f"{steps.method}: "
            f"min {result.min_ms:.2f}, p50 {result.p50_ms:.2f}, p99 {result.p99_ms:.2f}, "
            f"max {result.max_ms:.2f} ms."
        )
    others = {
        "decode": f"{steps.decode} decode",
        "prefill": f"{steps.prefill} prefill of {steps.prefill_ms or 0:.2f} ms",
    }
    apart = [text for kind, text in others.items() if kind != result.phase and getattr(steps, kind)]
    apart += [f"{number} {_LEFT_OUT[kind]}" for kind, number in steps.left_out.items() if number]
    if apart and result.step_count:
        idle = f" Idle: {result.idle_ms:.0f} ms in all." if result.idle_ms else ""
        yield f"Steps kept apart: {', '.join(apart)}.{idle}"


def _slow_steps(result: Attribution) -> Iterator[str]:
    if not (slow := result.slow_steps):
        return
    largest = sorted(slow.excess.items(), key=lambda pair: -pair[1])[:3]
    extra_ms = slow.ms - slow.typical_ms
    excess = ", ".join(f"{line} +{amount:.2f} ms" for line, amount in largest if amount > 0.05 * extra_ms)
    yield f"{slow.share:.0%} of the steps take {slow.ms:.2f} ms against {slow.typical_ms:.2f}: {excess}."


def _floor(result: Attribution) -> Iterator[str]:
    if (floor := result.floor) and floor.efficiency:
        sizes = ", ".join(
            f"{size} {getattr(floor, size)}" + " (assumed)" * (size in floor.assumed)
            for size in (("batch", "context") if floor.phase == "decode" else ("tokens",))
        )
        ways = {"DP": floor.dp, "PP": floor.pp}
        parallel = " (assumed)" * ("tp" in floor.assumed)
        parallel += "".join(f" {name}{size}" for name, size in ways.items() if size > 1)
        yield (
            f"Floor: {floor.floor_ms:.2f} ms at {sizes}, TP{floor.tp}{parallel}, so the efficiency is "
            f"{floor.efficiency:.1%}."
        )


def host_gaps(result: Attribution) -> Section | None:
    if result.ledger["host_gap"] < 0.01 * result.step_ms:
        return None
    causes = ", ".join(f"{ms(result.host_gap[key])} ms in {label}" for key, label in CAUSES.items())
    rows = [["the host was in", "ms"]]
    rows += [[site_name(site), ms(site.ms)] for site in result.host_sites[:TOP_HOST_ROWS]]
    parts: list[Part] = [f"{causes}.", Table(rows, "~>")]
    if result.host_gap["graph_launch"] > 0.05 * result.step_ms > result.unexplained.graphs_without_nodes:
        parts.append("Tracing a graph's nodes slows its launch, so the time in graph launches is no finding.")
    return Section("Host gaps", parts)


def host_functions(result: Attribution) -> Section | None:
    rows = [
        [ms(each.ms), each.function, f"{each.file}:{each.line}" if each.line else each.file or ""]
        for each in result.host_functions[:TOP_HOST_ROWS]
    ]
    title = "Python functions, whether or not the GPU waits for them"
    return Section(title, [Table([["ms", "function", "file"], *rows], "><~")]) if rows else None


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
    keys = BLOCK_NAMES | {"comm": "comm + comm_wait", "idle": "all gaps"}
    totals = [sum(column.get(key) or 0 for key in keys) for column in columns.values()]
    rows = [["ms", *columns]]
    rows += [[name, *(ms(column.get(key)) for column in columns.values())] for key, name in keys.items()]
    rows.append(["step", *map(ms, [*totals[:-1], result.step_ms])])
    parts: list[Part] = [Table(rows, "<" + ">" * len(columns))]
    if bench:
        parts.append(
            f"The benchmark ran in a CUDA graph on {bench.gpu} at batch {bench.batch}, context "
            f"{bench.context}, TP{bench.tp}." + ("" if bench.complete else " It skipped parts of the step.")
        )
    return Section(f"Blocks of {result.layers} layers" if result.layers else "Blocks", parts)


def ranks(result: Attribution) -> Section:
    lines = [line for line in LINES if line not in KERNEL_LINES]
    lines = [line for line in lines if any(rank.ledger[line] for rank in result.ranks)]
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
    return Section("Top kernels of each line", [Table(rows, "<>>~")])


def layer(result: Attribution) -> Section:
    rows = [["gap us", "us", "operator" if result.operators else "block", "line", "kernel"]]
    for op in result.layer:
        times = [f"{1000 * amount:.1f}" for amount in (op.gap_ms, op.ms)]
        rows.append(
            [*times, (op.role if result.operators else op.block) or "", op.category, short_name(op.name)]
        )
    return Section("One typical layer", [Table(rows, ">><<~") if result.layer else "No layers were found."])
