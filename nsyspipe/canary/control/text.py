"""A canary report as text."""

from collections import Counter
from typing import Any

from nsyspipe.canary.runtime.summary import VIOLATIONS, absent_ranks, name, spans
from nsyspipe.support.text import printable, table

SHOWN_FINDINGS, SHOWN_CHANGES, SHOWN_SLOTS = 10, 4, 12
HEADLINES = {
    "aliasing": "VIOLATION (aliasing): a write outside the allowed set",
    "gating": "VIOLATION (gating): a write that was due and missing, or not due and made",
    "wrong_data": "VIOLATION (wrong data): the right slot, but not what the eager run writes",
    "failed": "FAILED: the canary switched itself off. This is not a clean result",
    "nothing_watched": "NOTHING WATCHED. This is not a clean result",
    "incomplete": "INCOMPLETE: no violation, but part of the watch did not happen",
    "clean": "CLEAN: no violation in what was covered",
}
CAUSES = {
    "stray": "stray write",
    "sentinel": "write to a sentinel page",
    "missing": "due, not written",
    "not_due": "written, not due",
    "differs": "differs from eager",
}
PLACES = {"replay": "in the replay", "between": "before the replay", "eager": "in the eager run"}

Report = dict[str, Any]


def render(report: Report) -> str:
    watched = [rank for rank in report["ranks"] if rank["steps"]]
    sections = [[HEADLINES[report["verdict"]], *(f"  {problem}" for problem in report["problems"])]]
    if report["verdict"] == "clean":
        if absent := absent_ranks(report["ranks"]):
            sections[0].append(f"  No log of rank {spans(absent)} was given.")
        for writer in sorted({rank["settings"].get("other_writer") or "" for rank in watched} - {""}):
            sections[0].append(f"  Because of {writer}, only the slots of running requests were guarded.")
        if unchanged := sum(rank["unchanged"] for rank in watched):
            sections[0].append(
                f"  {unchanged} due writes left the bytes that were there, as when a request is repeated. "
                "To rule out missing writes, compare with an eager run."
            )
        if not all(rank["finished"] for rank in watched):
            sections[0].append("  The watch has not reached its last step.")
    if report["verdict"] in VIOLATIONS:
        sections += [
            _first(report["findings"][0]),
            _extent(report["findings"], watched),
            _list(report["findings"]),
        ]
    if watched:
        sections.append(_coverage(watched))
    if report["verdict"] in ("clean", "incomplete"):
        sections.append(["It cannot rule out", *(f"  - {limit}" for limit in report["cannot_rule_out"])])
    if earlier := report.get("earlier"):
        sections.append(["Earlier armings", *(f"  {one['logs']}: {one['verdict']}" for one in earlier)])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections)


def _indented(rows: list[list[str]], align: str) -> list[str]:
    return [f"  {line}" for line in table(rows, align)]


def _slot(finding: Report) -> str:
    return "none" if finding["slot"] is None else str(finding["slot"])


def _is_late(finding: Report) -> bool:
    """Found at its stripe's turn, and perhaps written some steps before."""
    return bool(finding.get("since_step", finding["step"]) < finding["step"])


def _what(finding: Report) -> str:
    place = f"since step {finding['since_step']}" if _is_late(finding) else PLACES[finding["where"]]
    return f"{CAUSES[finding['cause']]}, {place}"


def _first(finding: Report) -> list[str]:
    steps = f"one of {finding['since_step']} to " if _is_late(finding) else ""
    lines = [
        f"First bad step: {steps}{finding['step']}, batch size {finding['batch_size']}, {name(finding)}",
        f"  pool {finding['pool']}, layer {finding['layer']}, page {finding['page']}, slot {_slot(finding)}: "
        f"{_what(finding)}",
    ]
    if _is_late(finding):
        lines.append(
            "  A step reads one stripe of so large a layer. For the exact step, arm without watch_mb."
        )
    elif finding["where"] == "between":
        lines.append(
            f"  The writer is outside the graph, or in an unwatched replay: {count} ran in this gap."
            if (count := finding["unwatched_before"])
            else "  The writer is outside the graph. If the write is legitimate, declare it."
        )
    if finding["changes"]:
        lines.append(
            f"  bytes that differ: {finding['changed_bytes']}, "
            f"at offsets {finding['first_byte']} to {finding['last_byte']} of the buffer"
        )
        sides = ["eager", "replay"] if finding["cause"] == "differs" else ["old", "new"]
        rows = [
            [
                str(one["offset"]),
                one["dtype"],
                *(f"{one[key]} (0x{one[key + '_hex']})" for key in ("old", "new")),
            ]
            for one in finding["changes"][:SHOWN_CHANGES]
        ]
        lines += _indented([["offset", "type", *sides], *rows], "><<<")
    return lines


def _extent(findings: list[Report], watched: list[Report]) -> list[str]:
    steps = {(one["arming"], one["pid"], one["step"]): one["batch_size"] for one in findings}
    seen: Counter[int] = Counter()
    for rank in watched:
        seen.update({int(size): count for size, count in rank["batch_sizes"].items()})
    bad = Counter(steps.values())
    lines = [
        "Bad steps, summed over ranks",
        *(f"  batch size {size}: {bad[size]} of {max(seen[size], bad[size])}" for size in sorted(seen | bad)),
    ]
    for pool in dict.fromkeys(one["pool"] for one in findings):
        own = [one for one in findings if one["pool"] == pool]
        slots = sorted({one["slot"] for one in own} - {None})
        more = f" and {len(slots) - SHOWN_SLOTS} more" if len(slots) > SHOWN_SLOTS else ""
        layers = spans(one["layer"] for one in own)
        lines.append(f"  pool {pool}: layers {layers}; slots {spans(slots[:SHOWN_SLOTS]) or 'none'}{more}")
    if 2 * bad.total() > seen.total():
        lines.append("  Most steps are bad. A wrong rule or page layout in the config looks like this too.")
    if any(rank["evidence_full"] for rank in watched):
        lines.append("  The watch ended early with its evidence full, so more slots may have changed.")
    return lines


def _list(findings: list[Report]) -> list[str]:
    rows = [
        [
            *(str(one[key]) for key in ("step", "batch_size")),
            *(name(one), one["pool"], str(one["layer"]), _slot(one), one["verdict"]),
            _what(one),
        ]
        for one in findings[:SHOWN_FINDINGS]
    ]
    header = ["step", "batch", "process", "pool", "layer", "slot", "verdict", "what"]
    title = f"Findings: {len(findings)}" + (" (--json lists all)" if len(findings) > SHOWN_FINDINGS else "")
    return [title, *_indented([header, *rows], ">><<>><<")]


def _coverage(watched: list[Report]) -> list[str]:
    header = [
        "",
        "steps",
        "skipped",
        "batch sizes",
        "gaps checked",
        "writes seen",
        "eager",
        "host ms",
        "GPU ms",
    ]
    rows = [
        [
            *(name(rank), str(rank["steps"]), str(rank["skipped"]), spans(map(int, rank["batch_sizes"]))),
            *(str(rank[key]) for key in ("gaps", "writes", "compared")),
            *("-" if rank[key] is None else f"{rank[key]:.3f}" for key in ("host_ms", "gpu_ms")),
        ]
        for rank in watched
    ]
    fewest_steps: dict[str, int] = {}
    for rank in watched:
        stripes = rank["settings"].get("stripes", 1)
        for pool in rank["pools"]:
            if layers := rank["layers"].get(pool["name"]):
                text = (
                    f"  pool {pool['name']}: layers {spans(map(int, layers))} of {pool['layer_count']}, "
                    f"{pool['pages'] * pool['page_bytes'] / 1e6:,.2f} MB a layer"
                    + (f" in {stripes} stripes, one a step" if stripes > 1 else "")
                    + (f", sentinel pages {spans(pool['sentinel_pages'])}" if pool["sentinel_pages"] else "")
                )
                steps = min(layers.values())
                fewest_steps[text] = min(fewest_steps[text], steps) if text in fewest_steps else steps
    return [
        "Covered, and the median overhead of a step",
        *_indented([header, *rows], "<>><>>>>>"),
        *(f"{text}; each layer for at least {steps} steps" for text, steps in fewest_steps.items()),
    ]
