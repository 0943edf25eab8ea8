"""The pages' charts, as Vega-Lite specifications. Names from a trace are only ever values to show."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import altair as alt

from nsyspipe.analysis.diff.result import Change, Diff
from nsyspipe.report.diff import direction
from nsyspipe.report.document import ms
from nsyspipe.report.palette import PALETTE
from nsyspipe.report.waterfall import Bar
from nsyspipe.result import LINES, Attribution

Spec = dict[str, Any]

MAX_POINTS = 4000
ROW_PIXELS = 26
INK, MUTED, RULE = "#1c2430", "#5d6878", "#e6e9ee"


def _colour(field: str, keys: Iterable[str], *, legend: bool = True) -> alt.Color:
    present = set(keys)
    domain = [key for key in PALETTE if key in present]
    scale = alt.Scale(domain=domain, range=[PALETTE[key] for key in domain])
    return alt.Color(f"{field}:N", scale=scale).legend(alt.Legend(title=None) if legend else None)


def _rows(field: str) -> alt.Y:
    return alt.Y(f"{field}:N", sort=None, title=None).axis(ticks=False, domain=False, labelPadding=8)


def _with_room_for_figures(low: float, high: float) -> alt.Scale:
    return alt.Scale(domain=[low, high], nice=False, rangeMax=alt.expr("width - 68"))


def _finished(chart: Any, rows: list[dict[str, Any]], height: int) -> Spec:
    spec: Spec = (
        chart.properties(data=alt.NamedData("rows"), width="container", height=height)
        .configure(font="Inter, system-ui, sans-serif", background="transparent")
        .configure_view(stroke=None)
        .configure_axis(labelColor=MUTED, titleColor=MUTED, labelFontSize=12, titleFontSize=12)
        .configure_axisX(tickCount=8)
        .configure_legend(orient="top", labelColor=MUTED, labelFontSize=12, symbolType="square", offset=8)
        .to_dict()
    )
    spec["config"]["axis"] |= {
        "titleFontWeight": 400,
        "gridColor": RULE,
        "domainColor": RULE,
        "tickColor": RULE,
    }
    # Added afterwards, because Altair would check each row against its schema.
    return spec | {"datasets": {"rows": rows}}


def waterfall(bars: Sequence[Bar]) -> Spec:
    rows: list[dict[str, Any]] = [
        {
            "label": bar.label,
            "colour": bar.colour,
            "from": bar.from_ms,
            "to": bar.to_ms,
            "right": max(bar.from_ms, bar.to_ms),
            "text": ms(bar.to_ms) if bar.is_level else f"{bar.to_ms - bar.from_ms:+.3f}",
        }
        for bar in bars
    ]
    scale = _with_room_for_figures(0, max(row["right"] for row in rows))
    base = alt.Chart().encode(y=_rows("label"))
    boxes = base.mark_bar(height=20, cornerRadius=2).encode(
        x=alt.X("from:Q", title="ms", scale=scale),
        x2="to:Q",
        color=_colour("colour", (bar.colour for bar in bars), legend=False),
    )
    figures = base.mark_text(align="left", dx=6, fontSize=12, color=INK).encode(x="right:Q", text="text:N")
    return _finished(boxes + figures, rows, max(ROW_PIXELS * len(rows), min(44 * len(rows), 370)))


def ranks(result: Attribution) -> Spec:
    rows: list[dict[str, Any]] = [
        {"rank": f"rank {rank.rank}", "line": line, "place": place, "ms": rank.ledger[line]}
        for rank in result.ranks
        for place, line in enumerate(LINES)
        if rank.ledger[line] > 0
    ]
    chart = (
        alt.Chart()
        .mark_bar(height=18)
        .encode(
            x=alt.X("ms:Q", title="ms"),
            y=_rows("rank"),
            color=_colour("line", (row["line"] for row in rows)),
            order="place:Q",
            tooltip=["rank:N", "line:N", alt.Tooltip("ms:Q", format=".3f")],
        )
    )
    return _finished(chart, rows, ROW_PIXELS * len(result.ranks))


def _slowest(rows: list[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """Of too many steps, the slowest of each stretch: thinning must not hide a stall."""
    size = max(1, math.ceil(len(rows) / limit))
    return [max(rows[i : i + size], key=lambda row: row["ms"]) for i in range(0, len(rows), size)]


def _series(x: alt.X, colour: alt.Color, tooltip: list[Any]) -> Any:
    base = alt.Chart().encode(x=x, y=alt.Y("ms:Q", title="step, ms").axis(tickCount=5))
    return base.mark_line(color="#c9cfd8", strokeWidth=1).encode(detail="series:N") + base.mark_circle(
        size=36, opacity=0.9
    ).encode(color=colour, tooltip=[*tooltip, alt.Tooltip("ms:Q", format=".3f")])


def steps(result: Attribution) -> Spec:
    rows = []
    for rank in result.ranks:
        each = zip(rank.steps.kind, rank.steps.start_ms, rank.steps.ms, strict=True)
        own = [
            {
                "series": rank.rank,
                "kind": kind if kind in PALETTE else "left out",
                "at": at_ms,
                "ms": step_ms,
            }
            for kind, at_ms, step_ms in each
        ]
        rows += _slowest(own, max(1, MAX_POINTS // len(result.ranks)))
    x = alt.X("at:Q", title="time in the trace, ms").scale(zero=False, nice=False, padding=8)
    colour = _colour("kind", (row["kind"] for row in rows))
    return _finished(_series(x, colour, [alt.Tooltip("series:N", title="rank"), "kind:N"]), rows, 180)


def steps_of_both(diff: Diff) -> Spec:
    rows = []
    for label, side in (("before", diff.before), ("after", diff.after)):
        own = [{"series": label, "step": n, "ms": t} for n, t in enumerate(side.step_times_ms, 1)]
        rows += _slowest(own, MAX_POINTS // 2)
    x = alt.X("step:Q", title="decode step").scale(nice=False, zero=False, padding=8).axis(tickMinStep=1)
    return _finished(_series(x, _colour("series", ("before", "after")), ["series:N", "step:Q"]), rows, 180)


def changes(lines: Sequence[Change]) -> Spec:
    """Each line's change, over a band as wide as its noise."""
    rows: list[dict[str, Any]] = [
        {
            "line": line.name,
            "change": line.change_ms,
            "low": -(line.noise_ms or 0),
            "high": line.noise_ms or 0,
            "right": max(line.change_ms, line.noise_ms or 0, 0),
            "text": f"{line.change_ms:+z.3f}",
            "direction": direction(line),
        }
        for line in lines
    ]
    low = min([0, *(min(row["low"], row["change"]) for row in rows)])
    high = max([0.001, *(row["right"] for row in rows)])
    scale = _with_room_for_figures(low, high)
    base = alt.Chart().encode(y=_rows("line"))
    band = base.mark_bar(height=22, color=RULE).encode(
        x=alt.X("low:Q", scale=scale, title="change in ms a step; the band is the noise"), x2="high:Q"
    )
    bars = base.mark_bar(height=14, cornerRadius=2).encode(
        x="change:Q", color=_colour("direction", ("slower", "faster", "within noise"))
    )
    figures = base.mark_text(align="left", dx=6, fontSize=12, color=INK).encode(x="right:Q", text="text:N")
    return _finished(band + bars + figures, rows, ROW_PIXELS * len(rows))


def timeline(lanes: dict[str, Any]) -> Spec:
    """With no rows: templates/timeline.js supplies those that the zoom shows."""
    labels = [lane["label"] for lane in lanes["lanes"]]
    base = alt.Chart().encode(y=_rows("lane").scale(domain=labels, paddingInner=0.15))
    boxes = base.mark_bar(clip=True, aria=False, minBandSize=1).encode(
        x=alt.X("start:Q", title="ms").scale(domain=[0, lanes["end_ms"]], nice=False),
        x2="end:Q",
        color=_colour("line", (kernel["line"] for kernel in lanes["kernels"])),
        opacity=alt.Opacity("busy:Q", scale=None),
        tooltip=["kernel:N", "line:N", "time:N"],
    )
    names = (
        base.mark_text(
            align="left", dx=4, color="white", fontSize=11, limit=alt.expr("datum.room"), aria=False
        )
        .encode(x="start:Q", text="kernel:N", tooltip=["kernel:N", "line:N", "time:N"])
        .transform_filter("datum.room > 40")
    )
    zoom = alt.selection_interval(name="zoom", bind="scales", encodings=["x"])
    return _finished(
        boxes.add_params(zoom) + names, [], (44 if len(labels) < 5 else ROW_PIXELS) * len(labels)
    )
