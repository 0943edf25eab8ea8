"""Other views of a result: its batches or sweep, one step, speculation, and the time to the first token."""

from collections.abc import Callable, Iterator, Sequence

from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.report.document import Bar, Cell, Item, Part, Section, Table, brief_ms, count, ms
from nsyspipe.report.summary import EVERYTHING, LEAST_MS, Room
from nsyspipe.report.wording import CAUSES, operator_name
from nsyspipe.result import LINES, Attribution, Excess, Group, OneStep
from nsyspipe.support.text import shorten

MOST_COLUMNS = 6  # in one table
NOTABLE = 0.1  # of a difference between two steps: a smaller part of it is not named
_LAUNCHES = {"whole graph": "graph", "pieces": "pieces", "eager": "eager"}
_RUNS = {"whole graph": "in one graph", "pieces": "in graph pieces", "eager": "without a graph"}


def asked_for(result: Attribution, room: Room) -> list[Section]:
    """What `--by`, `--step` or a sweep's folder asks for."""
    found = (
        groups(result, room),
        operators_of_groups(result) if room is EVERYTHING else None,
        one_step(result.step, room) if result.step else None,
    )
    return [section for section in found if section]


def per_token(result: Attribution) -> Section | None:
    """How steps add up to the time for which a user waits, where that is not one step."""
    return speculation(result) or first_token(result)


def speculation(result: Attribution) -> Section | None:
    if not (found := result.speculation):
        return None
    text = "The drafts do not run on the GPU: the whole step verifies."
    if found.draft_ms:
        text = (
            f"While traced, draft: {brief_ms(found.draft_ms)} ms of GPU work, "
            f"{brief_ms(found.draft_gap_ms)} idle; "
            f"verify: {brief_ms(found.verify_ms)} ms of GPU work, {brief_ms(found.verify_gap_ms)} idle."
        )
    if found.tokens_per_step and found.token_ms:
        title = f"{found.tokens_per_step:.2f} tokens a step, so {brief_ms(found.token_ms)} ms a token"
    else:
        title = "the tokens a step are unknown; `nsyspipe capture` measures them"
    return Section(f"Speculation: {title}", [text])


def first_token(result: Attribution) -> Section | None:
    if not (found := result.first_token):
        return None
    steps = "one step" if found.steps < 1.05 else f"{found.steps:.1f}".removesuffix(".0") + " steps"
    text = f"{found.tokens:,} tokens take {steps}"
    if found.outside_ms:
        text += (
            f" of {brief_ms(result.measured_ms or result.step_ms)} ms. The other "
            f"{brief_ms(found.outside_ms)} ms pass outside, as in HTTP, tokenising and scheduling."
        )
    else:
        text += f", so an untraced step lasts {brief_ms(found.measured_ms / found.steps)} ms at most."
    return Section(f"Time to the first token: {brief_ms(found.measured_ms)} ms, untraced", [text])


def groups(result: Attribution, room: Room = EVERYTHING) -> Section | None:
    """A column for each group. One screen has the ends, the jumps, and the groups with the most steps."""
    if not (every := result.groups):
        return None
    inner = sorted(every[1:-1], key=lambda group: (-(group.jump.ms if group.jump else 0), -group.steps))
    shown = [each for each in every if each not in inner[room.columns - 2 :]]
    name = group_namer(result)
    parts: list[Part] = [_table(result, some, room) for some in _in_tables(shown)]
    parts += _growth(every, name)
    jumps = sorted((each for each in every if each.jump), key=lambda each: -each.jump.ms if each.jump else 0)
    parts += [_jump(each, name) for each in jumps[: room.jumps]]
    by = "tokens" if result.phase == "prefill" else "batch"
    title = (
        f"Sweep of {count(len(every), 'capture')} (the rest is about the last)"
        if every[0].capture
        else f"Steps by {by}"
    )
    return Section(title + f", {len(shown)} of {len(every)} shown" * (len(shown) < len(every)), parts)


def operators_of_groups(result: Attribution) -> Section | None:
    roles = dict.fromkeys(
        role
        for group in reversed(result.groups)
        for role, each in group.operators.items()
        if each >= LEAST_MS
    )

    def table(shown: Sequence[Group]) -> Table:
        rows = [
            [operator_name(role), *(ms(group.operators.get(role, 0.0)) for group in shown)] for role in roles
        ]
        return Table([*_size_rows(result, shown), *rows], "<" + ">" * len(shown))

    return Section("The same by operator", [*map(table, _in_tables(result.groups))]) if roles else None


def _in_tables(shown: Sequence[Group]) -> list[Sequence[Group]]:
    return [shown[first : first + MOST_COLUMNS] for first in range(0, len(shown), MOST_COLUMNS)]


def _whole(value: float | None) -> str:
    return f"{round(value):,}" if value else "?"


def _sizes(result: Attribution) -> dict[str, Callable[[Group], float | None]]:
    """What tells the groups apart."""
    if not result.groups[0].capture and result.phase == "prefill":
        return {"tokens": lambda group: group.tokens}
    sizes: dict[str, Callable[[Group], float | None]] = {
        "batch": lambda group: group.batch,
        "context": lambda group: group.context,
    }
    varying = {name: size for name, size in sizes.items() if len(set(map(size, result.groups))) > 1}
    return varying or {"batch": sizes["batch"]}


def group_namer(result: Attribution) -> Callable[[Group], str]:
    sizes = _sizes(result).items()
    return lambda group: ", ".join(
        f"{_whole(size(group))} tokens" if name == "tokens" else f"{name} {_whole(size(group))}"
        for name, size in sizes
    )


def _size_rows(result: Attribution, shown: Sequence[Group]) -> list[list[Cell]]:
    labels = {"tokens": "tokens, at least"} if result.tokens_source == "norms" else {}
    sizes = _sizes(result).items()
    return [[labels.get(name, name), *(_whole(size(group)) for group in shown)] for name, size in sizes]


def _table(result: Attribution, shown: Sequence[Group], room: Room) -> Table:
    def row(label: str, cell: Callable[[Group], str]) -> list[Cell]:
        return [label, *map(cell, shown)]

    def times(label: str, values: Sequence[float | None]) -> Iterator[list[Cell]]:
        if any(values):
            yield [label, *map(ms, values)]

    rows = _size_rows(result, shown)
    if room is EVERYTHING or not shown[0].capture:
        rows.append(row("steps", lambda group: f"{group.steps:,}"))
    rows.append(row("launched as", lambda group: _launched(group, result.phase)))
    measured = "first token ms" if result.phase == "prefill" else "measured ms"
    rows += times(measured, [group.measured_ms for group in shown])
    rows += times("floor ms", [group.floor_ms for group in shown])
    rows += times("traced step ms", [group.step_ms for group in shown])
    largest = {line: max(group.ledger[line] for group in result.groups) for line in LINES}
    lines = sorted((line for line in LINES if largest[line] >= LEAST_MS), key=lambda line: -largest[line])
    listed = lines if len(lines) <= room.view_rows else lines[: room.view_rows - 1]
    for line in listed:
        rows += times(f"  {line}", [group.ledger[line] for group in shown])
    rest = lines[len(listed) :]
    rows += times(f"  {len(rest)} more", [sum(group.ledger[line] for line in rest) for group in shown])
    return Table(rows, "<" + ">" * len(shown))


def _launched(group: Group, phase: str) -> str:
    how = _LAUNCHES.get(group.launch or "", "?")
    padded = phase == "decode" and group.tokens and group.batch and round(group.tokens) > group.batch
    return f"{how} {_whole(group.tokens)}" if padded and how != "eager" else how


def _growth(every: Sequence[Group], name: Callable[[Group], str]) -> Iterator[Item]:
    first, last = every[0], every[-1]
    if first is not last:
        change_ms = last.step_ms - first.step_ms
        text = f"From {name(first)} to {name(last)} the traced step changes by {change_ms:+.2f} ms"
        text += _chiefly(
            ": ", [Excess(line, last.ledger[line], first.ledger[line]) for line in LINES], change_ms
        )
        if first.operators and last.operators:
            roles = [
                Excess(operator_name(role), each, first.operators.get(role, 0))
                for role, each in last.operators.items()
            ]
            text += _chiefly(". By operator: ", roles, change_ms)
        yield Item("Growth:", f"{text}.")
    # The rest of the report is about the last capture, and has its findings.
    if others := [each for each in every if each.finding and each.finding != last.finding]:
        named = (f"{each.finding} {brief_ms(each.finding_ms or 0)} ms at {name(each)}" for each in others)
        yield Item("Also fix:", f"{'; '.join(named)}.", "problem", 2)


def _chiefly(opening: str, parts: Sequence[Excess], whole_ms: float) -> str:
    """The parts that make up most of a difference; nothing if none does."""
    changes = sorted(
        ((each.ms - each.typical_ms, each.name) for each in parts), key=lambda pair: -abs(pair[0])
    )
    least_ms = max(0.005, NOTABLE * abs(whole_ms))
    named = [f"{name} {change_ms:+.2f}" for change_ms, name in changes[:3] if abs(change_ms) >= least_ms]
    return opening + ", ".join(named) if named else ""


def _jump(group: Group, name: Callable[[Group], str]) -> Item:
    cost = f"{brief_ms(group.jump.ms if group.jump else 0)} ms a step"
    if group.jump and group.jump.cause == "padding":
        text = f"is padded to a graph for {_whole(group.tokens)}, which costs about {cost}."
    else:
        bound = "" if group.measured_ms else "up to "
        text = f"runs {_RUNS.get(group.launch or '')}, which costs {bound}{cost}."
    return Item("Jump:", f"{name(group).capitalize()} {text}", "problem")


def one_step(step: OneStep, room: Room = EVERYTHING) -> Section:
    change_ms = step.ms - step.typical_ms
    changes = {line: step.ledger[line] - step.typical_ledger[line] for line in LINES}
    lines = [line for line in LINES if max(step.ledger[line], step.typical_ledger[line]) >= LEAST_MS]
    lines.sort(key=lambda line: -abs(changes[line]))
    largest_ms = max(LEAST_MS, *map(abs, changes.values()))
    rows: list[list[Cell]] = [["line", "this step", "typical", "change", ""]]
    rows += [
        [
            line,
            ms(step.ledger[line]),
            ms(step.typical_ledger[line]),
            f"{changes[line]:+z.3f}",
            Bar(abs(changes[line]) / largest_ms, line),
        ]
        for line in lines[: room.view_rows]
    ]
    parts: list[Part] = [*_differences(step), Table(rows, "<>>><", [f"line {row[0]}" for row in rows[1:]])]
    lists = {
        "Host:": [Excess(_place(each.name), each.ms, each.typical_ms) for each in step.host],
        "Operators:": [Excess(operator_name(each.name), each.ms, each.typical_ms) for each in step.operators],
        "Kernels:": [Excess(short_name(each.name), each.ms, each.typical_ms) for each in step.kernels],
    }
    parts += [
        Item(label, f"{text}.") for label, each in lists.items() if (text := _chiefly("", each, change_ms))
    ]
    title = f"Step {step.number} takes {brief_ms(step.ms)} ms, and a typical one {brief_ms(step.typical_ms)}"
    return Section(title, parts)


def _place(name: str) -> str:
    return CAUSES.get(name) or shorten(name, 60)


def _differences(step: OneStep) -> Iterator[str]:
    kind = f"A {step.kind} step" if step.kind in ("decode", "prefill") else f"Left out as `{step.kind}`"
    facts = [f"{kind}, {brief_ms(step.start_ms)} ms into the trace, on rank {step.rank}."]
    if step.tokens and step.typical_tokens and abs(step.tokens - step.typical_tokens) >= 0.5:
        facts.append(f"It has {_whole(step.tokens)} tokens, not {_whole(step.typical_tokens)}.")
    elif step.batch and step.typical_batch and abs(step.batch - step.typical_batch) >= 0.5:
        facts.append(f"Its batch is {_whole(step.batch)}, not {_whole(step.typical_batch)}.")
    if step.launch != step.typical_launch:
        facts.append(f"It runs {_RUNS.get(step.launch)}, not {_RUNS.get(step.typical_launch)}.")
    yield " ".join(facts)
