"""Lay a report out for a terminal: in its width and in colour, or as plain text for a pipe.

Rich gets only `Text` objects, in which it reads no markup, made from strings without control characters.
"""

import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rich.console import Console, JustifyMethod
from rich.table import Table as Grid
from rich.text import Text

from nsyspipe.report.document import BAR_CELLS, Bar, Cell, Item, Section, Table
from nsyspipe.report.palette import PALETTE
from nsyspipe.support.text import printable

PIPE_WIDTH = 100
NARROWEST, WIDEST = 40, 120  # longer lines are hard to read
INDENT = "  "
_LEAST_TEXT_WIDTH = 12
_TONES = {
    "plain": "",
    "strong": "bold",
    "faint": "dim",
    "problem": "bold red",
    "cure": "bold green",
    "warning": "bold yellow",
}
_CELL_STYLES = {"slower": "red", "faster": "green"}
_EIGHTHS = " ▏▎▍▌▋▊▉"
_TO_ASCII = str.maketrans("█▉▊▋▌▍▎▏…µ", "#####|||~u")


@dataclass
class _Column:
    side: str
    cells: list[Text]
    is_fixed: bool

    @property
    def least_width(self) -> int:
        widest = max(cell.cell_len for cell in self.cells)
        return len(INDENT) + (widest if self.is_fixed else min(widest, _LEAST_TEXT_WIDTH))


def terminal_width() -> int:
    return min(WIDEST, max(NARROWEST, shutil.get_terminal_size((PIPE_WIDTH, 0)).columns))


def show(sections: Iterable[Section]) -> None:
    console = Console(file=sys.stdout)
    lines = lay_out(sections, terminal_width())
    with console.capture() as captured:
        console.print(Text("\n").join(lines), soft_wrap=True)
    text = captured.get().translate(_TO_ASCII if console.options.ascii_only else {})
    sys.stdout.write(text.encode(console.encoding, "backslashreplace").decode(console.encoding))


def as_text(sections: Iterable[Section], width: int = PIPE_WIDTH) -> str:
    return "\n".join(line.plain for line in lay_out(sections, width))


def lay_out(sections: Iterable[Section], width: int) -> list[Text]:
    """One `Text` a line. Only a table whose figures need more room is wider than `width`."""
    console = Console(width=width, height=1)
    lines: list[Text] = []
    for section in sections:
        if lines:
            lines.append(Text())
        if section.title:
            lines += _wrapped(console, Text(), Text(printable(section.title), "bold"))
        indent = Text(INDENT if section.title else "")
        for part in section.parts:
            if isinstance(part, Table):
                lines += _table(console, part)
            elif isinstance(part, Item):
                label = Text.assemble(
                    indent, (printable(part.label), _TONES[part.tone]), " " * bool(part.label)
                )
                lines += _wrapped(console, label, _prose(part.text), part.most_lines)
            else:
                lines += _wrapped(console, indent, _prose(part))
    for line in lines:
        line.rstrip()
    return lines


def _prose(words: str) -> Text:
    text = Text(printable(words))
    text.highlight_regex(r"`[^`]+`", "cyan")
    return text


def _wrapped(console: Console, label: Text, text: Text, most_lines: int | None = None) -> Iterator[Text]:
    if len(label) > console.width // 3:  # too long to hang the text from
        label, text = Text(), Text.assemble(label, text)
    hanging = len(label)
    room = console.width - hanging
    lines = list(text.wrap(console, room, overflow="fold"))
    if most_lines and len(lines) > most_lines:
        del lines[most_lines:]
        lines[-1].rstrip()
        lines[-1] = lines[-1][: room - 1] + "…"
    for number, line in enumerate(lines):
        yield Text.assemble(" " * hanging if number else label, line)


def _table(console: Console, table: Table) -> Iterator[Text]:
    """As room runs out, text is cut or folded, then a last column that may be cut goes, then labels fold."""
    bar_cells = BAR_CELLS if console.width >= PIPE_WIDTH else console.width // 6
    columns: list[_Column] = []
    for side, cells in zip(table.align, zip(*table.rows, strict=True), strict=True):
        is_label = side == "<" and not columns
        is_fixed = side == ">" or is_label or any(isinstance(cell, Bar) for cell in cells)
        columns.append(_Column(side, [_cell(cell, bar_cells) for cell in cells], is_fixed))

    def least_width() -> int:
        return sum(column.least_width for column in columns)

    if least_width() > console.width and columns[-1].side == "~":
        columns.pop()
    if least_width() > console.width and columns[0].side == "<":
        columns[0].is_fixed = False
    grid = Grid(box=None, padding=(0, 0, 0, len(INDENT)), header_style="dim")
    for column in columns:
        for cell in column.cells:
            cell.no_wrap, cell.overflow = (True, "ellipsis") if column.side == "~" else (False, "fold")
        justify: JustifyMethod = "right" if column.side == ">" else "left"
        grid.add_column(column.cells[0], justify=justify, no_wrap=column.is_fixed)
    for row in zip(*(column.cells[1:] for column in columns), strict=True):
        grid.add_row(*row)
    options = console.options.update(width=max(console.width, least_width()), height=None)
    for segments in console.render_lines(grid, options, pad=False):
        yield Text.assemble(*((segment.text, segment.style or "") for segment in segments))


def _cell(cell: Cell, bar_cells: int) -> Text:
    if not isinstance(cell, Bar):
        return Text(printable(cell), _CELL_STYLES.get(cell, ""))
    whole, eighths = divmod(round(8 * bar_cells * cell.filled), 8)
    return Text("█" * whole + _EIGHTHS[eighths].strip(), PALETTE.get(cell.colour, ""))
