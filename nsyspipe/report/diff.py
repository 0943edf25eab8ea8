"""What a report of `diff` says, in order."""

from collections.abc import Iterable, Sequence

from nsyspipe.analysis.diff.result import Change, Diff, KernelChange, OperatorChange, Side
from nsyspipe.analysis.diff.verdict import names
from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.report.document import Item, Section, Table, ms

TOP_ROWS = 10
COLUMNS = ("before", "after", "change", "%", "noise", "")
_ALIGN = "<>>>>><"


def sections(diff: Diff, *, one_paragraph: bool = False) -> list[Section]:
    found = [
        headline(diff, one_paragraph=one_paragraph),
        step(diff),
        lines(diff),
        operators(diff),
        parts_and_blocks(diff),
        replaced_kernels(diff),
        changed_kernels(diff),
        findings(diff),
        host_settings(diff),
    ]
    return [section for section in found if section]


def cells(change: Change) -> list[str]:
    """One for each of COLUMNS."""
    return [
        ms(change.before_ms),
        ms(change.after_ms),
        f"{change.change_ms:+z.3f}",
        "-" if change.change_percent is None else f"{change.change_percent:+z.1f}",
        ms(change.noise_ms),
        direction(change) if change.significant else "",
    ]


def direction(change: Change) -> str:
    return "within noise" if not change.significant else "slower" if change.change_ms > 0 else "faster"


def occurring(changes: Iterable[Change]) -> list[Change]:
    return [change for change in changes if max(change.before_ms, change.after_ms) >= 0.0005]


def _rows(titled: Iterable[tuple[str, Change | None]]) -> list[list[str]]:
    rows = [[title, *cells(change)] for title, change in titled if change and occurring([change])]
    return [["ms", *COLUMNS], *rows]


def headline(diff: Diff, *, one_paragraph: bool = False) -> Section:
    texts = [text for text in (diff.verdict, diff.summary, diff.gate.text if diff.gate else "") if text]
    opening: list[str | Item] = [" ".join(texts)] if one_paragraph else [*texts]
    if diff.gate and diff.gate.outcome != "passed" and not one_paragraph:
        title, _, reasons = diff.gate.text.partition(". ")
        opening[-1] = Item(f"{title}.", reasons)
    return Section(
        None,
        [
            *opening,
            f"Before: {_described(diff.before)}. After: {_described(diff.after)}.",
            *(Item("Warning:", warning.text) for warning in diff.warnings if warning.text != diff.verdict),
        ],
    )


def _described(side: Side) -> str:
    name = "".join(side.traces[:1]) + " and others" * (len(side.traces) > 1)
    runs = f" in {side.runs} runs" * (side.runs > 1)
    return f"{name}, {side.decode_steps} steps{runs}" + f" on {side.ranks} ranks" * (side.ranks > 1)


def step(diff: Diff) -> Section:
    title = "measured step" if diff.measured else "step" if diff.regression_ms is not None else "whole window"
    rows = _rows(
        [
            (title, diff.headline),
            ("traced p50", diff.p50),
            ("traced p99", diff.p99),
            ("traced prefill", diff.prefill),
        ]
    )
    old, new = diff.before, diff.after
    for label, before, after in (
        ("tokens/s", old.tokens_per_second, new.tokens_per_second),
        ("tokens/s a request", old.request_tokens_per_second, new.request_tokens_per_second),
    ):
        if before and after and (label == "tokens/s" or not old.batch == new.batch == 1):
            rows.append([label, f"{before:,.1f}", f"{after:,.1f}", "", "", "", ""])
    note = ["Traced figures include the profiler's cost."]
    return Section("Step", [Table(rows, _ALIGN), *note * bool(diff.p50)])


def lines(diff: Diff) -> Section:
    return Section("Lines", [Table(_rows((line.name, line) for line in diff.lines), _ALIGN)])


def operators(diff: Diff) -> Section | None:
    def kernel(change: OperatorChange) -> str:
        is_new = change.after_kernel and change.after_kernel != change.before_kernel
        return short_name(change.after_kernel or "", 56) if is_new else ""

    rows = [[each.name, *cells(each)[:4], kernel(each)] for each in diff.operators if each.significant]
    return _listing("Operators that changed", ["ms", *COLUMNS[:4], "new main kernel"], rows, "<>>>>~")


def parts_and_blocks(diff: Diff) -> Section:
    titled = [
        *(
            (f"{block.name} block" if block.name != "other" else "outside the layers", block)
            for block in diff.blocks
        ),
        ("all GPU work", diff.gpu),
        ("waiting", diff.waiting),
        ("profiler's cost", diff.profiler),
        ("traced step", diff.step),
        ("of that, pauses", diff.pauses),
    ]
    parts: list[str | Item | Table] = [Table(_rows(titled), _ALIGN)]
    if occurring([diff.profiler]):
        cost = (
            "what tracing added to the measured step" if diff.measured else "the idle time in graph launches"
        )
        parts.append(f"The profiler's cost is {cost}. The lines are without it.")
    return Section("Blocks and parts", parts)


def replaced_kernels(diff: Diff) -> Section | None:
    rows = []
    for each in diff.replacements:
        old, new = each.vanished, each.new
        rows.append([ms(each.before_ms), "", "", old[0].category, names(old, 56)])
        rows.append(
            ["", ms(each.after_ms), f"{each.change_ms:+z.3f}", new[0].category, f"-> {names(new, 56)}"]
        )
    return _listing("Replaced kernels", ["before", "after", "change", "line", "kernels"], rows, ">>><<")


def changed_kernels(diff: Diff) -> Section | None:
    replaced = {kernel.name for each in diff.replacements for kernel in (*each.vanished, *each.new)}
    rows = [
        [*cells(kernel)[:3], calls(kernel), kernel.category, short_name(kernel.name, 56)]
        for kernel in diff.kernels
        if kernel.significant and kernel.name not in replaced
    ]
    title = "Other kernels that changed" if replaced else "Kernels that changed"
    return _listing(title, ["before", "after", "change", "calls", "line", "kernel"], rows, ">>>><<")


def _listing(title: str, header: list[str], rows: Sequence[list[str]], align: str) -> Section | None:
    more = ["These changed the most; --json has them all."] * (len(rows) > TOP_ROWS)
    return Section(title, [Table([header, *rows[:TOP_ROWS]], align), *more]) if rows else None


def calls(kernel: KernelChange) -> str:
    before, after = (f"{round(count, 2):g}" for count in (kernel.before_calls, kernel.after_calls))
    return before if before == after else f"{before} to {after}"


def findings(diff: Diff) -> Section | None:
    rows = [[row.id, ms(row.before_ms), ms(row.after_ms)] for row in diff.findings]
    return Section("Findings", [Table([["ms", "before", "after"], *rows], "<>>")]) if rows else None


def host_settings(diff: Diff) -> Section | None:
    if diff.host_settings is None:
        return None
    header = ["check", "subject", "before", "after"]
    rows = [
        [row.check, row.subject or "-", row.before or "-", row.after or "-"] for row in diff.host_settings
    ]
    return Section("Host settings", [Table([header, *rows], "<<<<") if rows else "None changed."])
