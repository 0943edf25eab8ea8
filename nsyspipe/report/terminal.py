"""Lay a report out for a terminal: in its width and in colour, or as plain text for a pipe.

Rich gets only `Text` objects, in which it reads no markup, made from strings without control characters.
"""

import shutil
import sys
from collections.abc import Iterable, Iterator

from rich.console import Console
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
    hanging = len(label) if len(label) < console.width // 3 else 2 * len(INDENT)
    if hanging < len(label):
        label, text = label[:hanging], label[hanging:] + text
    room = console.width - hanging
    lines = list(text.wrap(console, room, overflow="fold"))
    if most_lines and len(lines) > most_lines:
        del lines[most_lines:]
        lines[-1].rstrip()
        lines[-1] = lines[-1][: room - 1] + "…"
    for number, line in enumerate(lines):
        yield Text.assemble(" " * hanging if number else label, line)


def _table(console: Console, table: Table) -> Iterator[Text]:
    bar_cells = BAR_CELLS if console.width >= PIPE_WIDTH else console.width // 6
    header, *rows = ([_cell(cell, bar_cells) for cell in row] for row in table.rows)
    grid = Grid(box=None, padding=(0, 0, 0, len(INDENT)), header_style="dim")
    least_width = 0
    for place, (side, title) in enumerate(zip(table.align, header, strict=True)):
        cells = [title, *(row[place] for row in rows)]
        is_bar = any(isinstance(row[place], Bar) for row in table.rows)
        is_fixed = side == ">" or is_bar or (side == "<" and not place)
        for cell in cells:
            cell.no_wrap, cell.overflow = (True, "ellipsis") if side == "~" else (is_fixed, "fold")
        grid.add_column(title, justify="right" if side == ">" else "left", no_wrap=is_fixed)
        widest = max(cell.cell_len for cell in cells)
        least_width += len(INDENT) + (widest if is_fixed else min(widest, _LEAST_TEXT_WIDTH))
    for row in rows:
        grid.add_row(*row)
    options = console.options.update(width=max(console.width, least_width), height=None)
    for segments in console.render_lines(grid, options, pad=False):
        yield Text.assemble(*((segment.text, segment.style or "") for segment in segments))


def _cell(cell: Cell, bar_cells: int) -> Text:
    if not isinstance(cell, Bar):
        return Text(printable(cell), _CELL_STYLES.get(cell, ""))
    whole, eighths = divmod(round(8 * bar_cells * cell.filled), 8)
    return Text("█" * whole + _EIGHTHS[eighths].strip(), PALETTE.get(cell.colour, ""))
