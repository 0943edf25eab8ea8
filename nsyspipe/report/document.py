"""A report as paragraphs and tables, which `terminal`, `as_markdown` and the pages all can show.

Every string in it is plain text, whoever wrote it. Each form escapes it in its own way.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nsyspipe.support.text import printable

BAR_CELLS = 20


@dataclass(frozen=True)
class Bar:
    share: float  # of the column's width
    colour: str = "level"  # a key of `palette.PALETTE`, such as a ledger line

    @property
    def filled(self) -> float:
        return min(1.0, max(0.0, self.share))


Cell = str | Bar


@dataclass(frozen=True)
class Table:
    rows: Sequence[Sequence[Cell]]  # the first is the header
    # For each column: `>` for figures, `<` for text, `~` for text that a narrow terminal may cut short.
    align: str
    marks: Sequence[str | None] = ()  # for each row under the header, what a click on it marks on the page


@dataclass(frozen=True)
class Item:
    """An entry of a list, with a short label before it. Either may be empty."""

    label: str
    text: str
    tone: str = "plain"  # of the label; or "strong", "faint", "problem", "cure", "warning"
    most_lines: int | None = None  # in a terminal


Part = str | Item | Table


@dataclass(frozen=True)
class Section:
    title: str | None
    parts: Sequence[Part]


def ms(value: float | None) -> str:
    """For a column of times."""
    return "-" if value is None else f"{value:.3f}"


def brief_ms(value: float) -> str:
    """For a time in a sentence: three digits, without the unit."""
    return f"{value:.{2 if abs(value) < 9.995 else 1 if abs(value) < 999.95 else 0}f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def as_markdown(sections: Iterable[Section]) -> str:
    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = []
    for section in sections:
        if section.title:
            blocks.append(f"### {_escaped(section.title)}")
        for part in section.parts:
            if isinstance(part, Table):
                header, *body = (row(map(_cell, cells)) for cells in part.rows)
                rule = row("---:" if side == ">" else "---" for side in part.align)
                blocks.append("\n".join([header, rule, *body]))
            elif isinstance(part, Item):
                label = part.label.strip()
                blocks.append((f"**{_escaped(label)}** " * bool(label) + _escaped(part.text)).strip())
            else:
                blocks.append(_escaped(part))
    return "\n\n".join(blocks)


def _cell(cell: Cell) -> str:
    return "█" * round(BAR_CELLS * cell.filled) if isinstance(cell, Bar) else _escaped(cell)


def _escaped(text: str) -> str:
    """Keep a name from becoming markup, a link or a mention. An underscore within a word is harmless."""
    special = r"[\\`*\[\]<>|&~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", printable(text))
