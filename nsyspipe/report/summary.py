"""The answer: the step against its floor, what to fix first, the ledger, and how far to trust them."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import asdict

from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.analysis.overhead import missed_ms
from nsyspipe.report.document import Bar, Cell, Item, Part, Section, Table, brief_ms, count, ms
from nsyspipe.report.wording import CAUSES, percent, site_name
from nsyspipe.result import LINES, Attribution, Finding
from nsyspipe.servers import server_named

LEAST_MS = 0.0005  # less prints as zero
ALL = 10**9
# Without this warning beside it, the headline's step could be smaller than what a finding saves.
DOUBTS_THE_HEADLINE = "more_than_tracing"


@dataclass(frozen=True)
class Room:
    """How much of each part to say. By default everything."""

    findings: int = ALL  # that are described; the others are only named
    cures: int = ALL
    first_lines: int | None = None  # for the first finding's evidence, and again for its cure
    evidence_lines: int | None = None  # for each later finding
    ledger_rows: int = ALL
    operators: int = ALL
    columns: int = ALL  # of batches or of a sweep
    jumps: int = ALL
    view_rows: int = ALL  # the ledger's lines in those columns, or in one step
    warnings: int = ALL  # that are spelled out
    warning_lines: int | None = None


EVERYTHING = Room()


def headline(result: Attribution) -> Section:
    doubts = [
        Item("Warning:", each.text, "warning") for each in result.warnings if each.id == DOUBTS_THE_HEADLINE
    ]
    return Section(None, [Item(answer(result), "", "strong"), *doubts, *_circumstances(result)])


def answer(result: Attribution) -> str:
    if not result.step_count:
        return f"No {result.phase} step found in this window of {brief_ms(result.step_ms)} ms."
    step_ms = result.measured_ms + missed_ms(result) if result.measured_ms else result.step_ms
    text = f"A {result.phase} step takes {brief_ms(step_ms)} ms" + " while traced" * (not result.measured_ms)
    if not (floor := result.floor) or not floor.floor_ms:
        return f"{text}."
    times = step_ms / floor.floor_ms
    if times < 1:
        return (
            f"{text}, less than its floor of {brief_ms(floor.floor_ms)} ms: check the model, GPU and sizes."
        )
    return f"{text}, {times:.{1 if times < 9.95 else 0}f} times its floor of {brief_ms(floor.floor_ms)} ms."


def _circumstances(result: Attribution) -> Iterator[str]:
    server = server_named(result.server)
    gpus = {rank.gpu for rank in result.ranks}
    gpu = (gpus.pop() or "").removeprefix("NVIDIA ")[:40] if len(gpus) == 1 else ""
    facts = [
        server.title if server.name else "",
        count(len(result.ranks), "rank") + f" on {gpu}" * bool(gpu),
        *_sizes(result),
    ]
    text = f"{', '.join(filter(None, facts))}."
    if missed := missed_ms(result):
        text += f" That includes {brief_ms(missed)} ms of slow steps that the measured step missed."
    other = "prefill" if result.phase == "decode" else "decode"
    if others := getattr(result.steps, other):
        steps = count(others, f"{other} step")
        added = [each.ms for each in result.findings if each.id == "prefill_interference"]
        text += (
            f" Prefills add {brief_ms(added[0])} ms to that: see `--phase prefill`."
            if added
            else f" `--phase {other}` explains its {steps}."
        )
    if result.step_count and not result.floor and "no_floor" not in {each.id for each in result.warnings}:
        text += " `--model` adds the floor."
    yield text


def _sizes(result: Attribution) -> Iterator[str]:
    """With what the floor took instead, so that an assumption or a flag shows."""
    floor = result.floor
    known = (
        {"batch": result.batch, "context": None} if result.phase == "decode" else {"tokens": result.tokens}
    )
    for name, size in known.items() if result.step_count else ():
        note = ""
        if floor and (name in floor.assumed or not size):
            size, note = getattr(floor, name), " (assumed)" * (name in floor.assumed)
        # The floor's size is that of all replicas, and some may be idle.
        elif floor and size and not size - 1 < getattr(floor, name) < (size + 1) * floor.dp:
            note = f" ({getattr(floor, name):,} in the floor)"
        if not size:
            continue
        figure = f"{round(size, 1 if size < 100 else None):,}".removesuffix(".0")
        if name != "tokens":
            yield f"{name} {figure}{note}"
        elif size > 1 or note:
            yield "at least " * (result.tokens_source == "norms") + f"{figure} token{'s' * (size > 1)}{note}"


def finding_name(finding: Finding) -> str:
    return finding.id if finding.rank is None else f"{finding.id} on rank {finding.rank}"


def _role(finding: Finding) -> str:
    return f" in {finding.roles[0]}" if finding.roles else ""


def findings(result: Attribution, room: Room = EVERYTHING) -> list[Section]:
    if not result.findings:
        text = "No findings: none of the faults that nsyspipe knows takes a notable share."
        return [Section(None, [text] if result.step_count else [])]
    first, *later = result.findings
    parts: list[Part] = []
    labels = [f"{brief_ms(finding.ms)} ms" for finding in later[: room.findings - 1]]
    width = max(map(len, labels), default=0)
    for place, (finding, label) in enumerate(zip(later, labels, strict=False), 1):
        text = f"{finding_name(finding)}: {finding.text}"
        parts.append(Item(label.rjust(width), text, "problem", room.evidence_lines))
        if place < room.cures:
            parts.append(Item("Try:".rjust(width), finding.advice, "cure"))
    opening: list[Part] = [
        Item("Why:", first.text, "problem", room.first_lines),
        Item("Try:", first.advice, "cure", room.first_lines),
    ]
    if rest := later[len(labels) :]:
        named = ", ".join(f"{finding_name(each)}{_role(each)} {brief_ms(each.ms)} ms" for each in rest)
        (parts or opening).append(Item("Also:".rjust(width), f"{named}.", most_lines=room.first_lines))
    title = f"Fix first: {finding_name(first)}{_role(first)}, to save {brief_ms(first.ms)} ms a step"
    return [Section(title, opening), Section("Then, to save", parts)]


def ledger(result: Attribution, room: Room = EVERYTHING) -> Section:
    lines = [line for line in LINES if result.ledger[line] >= LEAST_MS]
    lines.sort(key=lambda line: -result.ledger[line])
    shown = lines if len(lines) <= room.ledger_rows else lines[: room.ledger_rows - 1]
    largest_ms = max(result.ledger.values())

    def row(label: str, amount: float, colour: str, chiefly: str) -> list[Cell]:
        return [label, ms(amount), percent(result, amount), Bar(amount / largest_ms, colour), chiefly]

    rows = [row(line, result.ledger[line], line, _largest_on(result, line)) for line in shown]
    if rest := lines[len(shown) :]:
        rest_ms = sum(result.ledger[line] for line in rest)
        rows.append(row(f"{len(rest)} more", rest_ms, "unexplained", ", ".join(rest)))
    if result.fp4_ms >= LEAST_MS:
        rows.append(
            ["(FP4)", ms(result.fp4_ms), percent(result, result.fp4_ms), "", "within the lines above"]
        )
    marks = [f"line {line}" for line in shown]
    title = f"Ledger of the whole window: {brief_ms(result.step_ms)} ms"
    if result.step_count == 1:
        title = f"Ledger of one traced step: {brief_ms(result.step_ms)} ms"
    elif result.step_count:
        title = (
            f"Ledger of {count(result.step_count, 'traced step')}: mean {brief_ms(result.step_ms)} ms, "
            f"p50 {brief_ms(result.p50_ms)}, p99 {brief_ms(result.p99_ms)}"
        )
    return Section(title, [Table([["line", "ms", "%", "", "largest"], *rows], "<>><~", marks)])


def _largest_on(result: Attribution, line: str) -> str:
    if line == "host_gap":
        site = next(iter(result.host_sites), None)
        if site and site.name and 2 * site.ms > result.ledger[line]:
            return site_name(site)
        return CAUSES[max(CAUSES, key=result.host_gap.__getitem__)]
    if kernels := result.kernels_on(line):
        return short_name(kernels[0][0].name)
    return {"comm_wait": "waiting for other ranks", "device_gap": "between launched kernels"}.get(line, "")


def trust(result: Attribution, room: Room = EVERYTHING) -> Section:
    """What is unexplained, and the warnings."""
    parts: list[Part] = [f"{result.verdict}."]
    if unexplained := _unexplained(result):
        parts.append(Item("Unexplained:", unexplained, "warning", room.first_lines))
    warnings = [each for each in result.warnings if each.id != DOUBTS_THE_HEADLINE]
    spelled_out = warnings[: room.warnings]
    parts += [Item("Warning:", each.text, "warning", room.warning_lines) for each in spelled_out]
    if rest := warnings[room.warnings :]:
        named = ", ".join(dict.fromkeys(each.id for each in rest))
        parts.append(
            Item("More warnings:" if spelled_out else "Warnings:", f"{named}.", "warning", room.warning_lines)
        )
    return Section(None, parts)


def _unexplained(result: Attribution) -> str:
    unknown = result.kernels_on("unexplained")
    meanings = {
        "outside_trace": "that the trace lacks: it is spent outside these ranks, or the window had a "
        "lighter load",
        "unknown_kernels": "in kernels that no rule knows"
        + (f", chiefly {short_name(unknown[0][0].name)}" if unknown else "")
        + " (see `--rules`)",
        "graphs_without_nodes": "in CUDA graphs that were recorded without their kernels",
        "missing_records": "idle, where launch records or kernels are missing",
    }
    amounts = sorted(asdict(result.unexplained).items(), key=lambda pair: -pair[1])
    least_ms = max(0.005, result.step_ms / 2000)
    parts = [f"{brief_ms(amount)} ms {meanings[key]}" for key, amount in amounts if amount >= least_ms]
    return f"{'; '.join(parts)}." if parts else ""
