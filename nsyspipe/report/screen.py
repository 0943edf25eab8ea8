"""A result in a terminal: by default as much of the answer as fits one screen."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

from msgspec import structs

from nsyspipe.report import attribution, terminal, views
from nsyspipe.report.document import Item, Section, Table
from nsyspipe.report.summary import Room
from nsyspipe.result import Attribution

SCREEN_LINES = 40
_MOST = Room(findings=4, cures=3, operators=5, columns=views.MOST_COLUMNS, jumps=2, view_rows=6)
# What gives way, in turn, until the rest fits. A cure is dropped rather than cut: half of one misleads.
_CUTS: tuple[dict[str, Any], ...] = (
    {"evidence_lines": 2},
    {"ledger_rows": 10},
    {"cures": 2},
    {"evidence_lines": 1},
    {"operators": 3},
    {"ledger_rows": 8},
    {"cures": 1},
    {"ledger_rows": 6},
    {"warnings": 3, "findings": 3},
    {"operators": 0, "view_rows": 4, "jumps": 1},
    {"warning_lines": 2, "findings": 1},
    {"warnings": 1, "ledger_rows": 4},
    {"first_lines": 4},
    {"first_lines": 2, "warnings": 0},
)
_MORE = Item("`attribute --full` prints the rest, and `--html FILE` a page to explore.", "", "faint")


def show_result(result: Attribution, *, full: bool = False, with_layer: bool = False) -> None:
    if full:
        terminal.show(attribution.sections(result, with_layer=with_layer))
    else:
        layer = [attribution.layer(result)] if with_layer else []
        terminal.show([*one_screen(result, terminal.terminal_width()), *layer])


def one_screen(result: Attribution, width: int) -> list[Section]:
    """Whoever asks for both the groups and one step gets that step on top of the screen's lines."""
    most = replace(_MOST, columns=_columns_within(result, width))
    to_fit = structs.replace(result, step=None) if result.groups else result
    for room in accumulate(_CUTS, lambda room, cut: replace(room, **cut), initial=most):
        if len(terminal.lay_out(_screen(to_fit, room), width)) <= SCREEN_LINES:
            break
    return _screen(result, room)


def _columns_within(result: Attribution, width: int) -> int:
    """The most groups whose table is neither folded nor wider than the terminal, and at least the ends."""
    for columns in range(_MOST.columns, 2, -1):
        section = views.groups(result, replace(_MOST, columns=columns))
        tables = [part for part in section.parts if isinstance(part, Table)] if section else []
        if all(len(line) <= width for line in terminal.lay_out([Section(None, tables)], terminal.WIDEST)):
            return columns
    return 2


def _screen(result: Attribution, room: Room) -> list[Section]:
    *sections, trust = attribution.answer(result, room)
    return [*sections, replace(trust, parts=[*trust.parts, _MORE])]
