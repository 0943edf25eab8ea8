"""A report as a fragment of HTML for a notebook. It has no script, and takes the notebook's own colours."""

from collections.abc import Iterable
from html import escape

from nsyspipe.report.document import Bar, Cell, Item, Part, Section, Table
from nsyspipe.report.palette import PALETTE
from nsyspipe.support.text import printable

BAR_EM = 10


def as_html(sections: Iterable[Section]) -> str:
    body = "".join(
        f"<h4>{_text(section.title)}</h4>" * bool(section.title) + "".join(map(_part, section.parts))
        for section in sections
    )
    # A notebook would take what lies between two `$` of a kernel's name for mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:60em">{body}</div>'


def _part(part: Part) -> str:
    if isinstance(part, Table):
        rows = (
            "".join(
                _cell(cell, side, "td" if place else "th") for cell, side in zip(row, part.align, strict=True)
            )
            for place, row in enumerate(part.rows)
        )
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    if isinstance(part, Item):
        return f"<p><b>{_text(part.label)}</b> {_prose(part.text)}</p>"
    return f"<p>{_prose(part)}</p>"


def _cell(cell: Cell, side: str, tag: str) -> str:
    if isinstance(cell, Bar):
        style = f"width:{BAR_EM * cell.filled:.2f}em;height:.9em;background:{PALETTE[cell.colour]}"
        return f'<{tag}><div style="{style}"></div></{tag}>'
    align = "right" if side == ">" else "left"
    return f'<{tag} style="text-align:{align};white-space:pre;padding:.1em .5em">{_text(cell)}</{tag}>'


def _prose(text: str) -> str:
    pieces = _text(text).split("`")
    return "".join(f"<code>{piece}</code>" if place % 2 else piece for place, piece in enumerate(pieces))


def _text(text: str | None) -> str:
    return escape(printable(text or ""))
