"""The pages' charts, as Vega-Lite specifications. Names from a trace are only ever values to show."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import altair as alt

from nsyspipe.analysis.diff.result import Change, Diff
from nsyspipe.report.diff import direction
from nsyspipe.report.document import ms
from nsyspipe.report.palette import PALETTE
from nsyspipe.report.waterfall import Bar
from nsyspipe.result import LINES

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
    return alt.Y(f"{field}:N", sort=None, title=None).axis(
        ticks=False, domain=False, labelPadding=8, labelLimit=280
    )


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


def ledgers(labelled: Mapping[str, Mapping[str, float]]) -> Spec:
    """A stacked bar for each rank, or each group of steps."""
    rows: list[dict[str, Any]] = [
        {"of": label, "line": line, "place": place, "ms": ledger[line]}
        for label, ledger in labelled.items()
        for place, line in enumerate(LINES)
        if ledger[line] > 0
    ]
    chart = (
        alt.Chart()
        .mark_bar(height=18)
        .encode(
            x=alt.X("ms:Q", title="ms"),
            y=_rows("of"),
            color=_colour("line", LINES, legend=False),
            order="place:Q",
            tooltip=["line:N", alt.Tooltip("ms:Q", format=".3f")],
        )
    )
    return _finished(chart, rows, ROW_PIXELS * len(labelled))


def _slowest(rows: list[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """Of too many steps, the slowest of each stretch: thinning must not hide a stall."""
    size = max(1, math.ceil(len(rows) / limit))
    return [max(rows[i : i + size], key=lambda row: row["ms"]) for i in range(0, len(rows), size)]


def _series(x: alt.X, colour: alt.Color, tooltip: list[Any]) -> Any:
    base = alt.Chart().encode(x=x, y=alt.Y("ms:Q", title="step, ms").axis(tickCount=5))
    return base.mark_line(color="#c9cfd8", strokeWidth=1).encode(detail="series:N") + base.mark_circle(
        size=36, opacity=0.9
    ).encode(color=colour, tooltip=[*tooltip, alt.Tooltip("ms:Q", format=".3f")])


def steps(each: Sequence[Mapping[str, Any]]) -> Spec:
    """Each step's ledger as a bar, behind a column to click. The parameter `shown` is the chosen step."""
    rows = [
        {"step": step["step"], "line": line, "place": place, "ms": step["ledger"][line]}
        for step in each
        for place, line in enumerate(LINES)
        if step["ledger"][line] > 0
    ]
    lines = [row["line"] for row in rows]
    rows += [{"step": step["step"], "kind": step["kind"], "ms": step["ms"]} for step in each]
    ticks = [step["step"] for step in each[:: math.ceil(len(each) / 10)]]
    x = alt.X("step:O", title=None).axis(values=ticks, labelAngle=0)
    base = alt.Chart().encode(x=x.scale(paddingInner=0.15 if len(each) < 120 else 0))
    bars = (
        base.mark_bar(aria=False)
        .encode(
            y=alt.Y("ms:Q", title="ms").axis(tickCount=3),
            color=_colour("line", lines, legend=False),
            order="place:Q",
        )
        .transform_filter("datum.line")
    )
    whole = base.transform_filter("datum.kind")
    columns = whole.mark_rect(cursor="pointer", color=INK, aria=False).encode(
        opacity=alt.when("datum.step == shown").then(alt.value(0.18)).otherwise(alt.value(0)),
        tooltip=["step:O", "kind:N", alt.Tooltip("ms:Q", format=".3f")],
    )
    pointer = base.mark_point(shape="triangle-down", filled=True, color=INK, opacity=1, size=70, y=-6)
    unusual = base.mark_tick(
        color=PALETTE["prefill"], thickness=3, orient="horizontal", y=alt.expr("height + 3")
    )
    chart = alt.layer(
        bars,
        unusual.transform_filter("datum.kind == 'prefill'"),
        pointer.transform_filter("datum.kind && datum.step == shown"),
        columns,
    )
    chart = chart.add_params(alt.param(name="shown", value=-1))
    return _finished(chart.properties(padding={"top": 10, "left": 5, "right": 5, "bottom": 5}), rows, 76)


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


def timeline() -> Spec:
    """templates/timeline.js supplies the lanes, the span, and the rows that the zoom shows."""
    base = alt.Chart().encode(y=_rows("lane").scale(paddingInner=0.12))
    tooltip = alt.Tooltip("tip:N")
    boxes = base.mark_bar(clip=True, aria=False, minBandSize=1, cursor="pointer").encode(
        x=alt.X("start:Q", title=None).scale(nice=False).axis(labelExpr="datum.label + ' ms'", tickCount=6),
        x2="end:Q",
        color=_colour("line", PALETTE, legend=False),
        opacity=alt.Opacity("opacity:Q", scale=None),
        tooltip=tooltip,
    )
    names = (
        base.mark_text(align="left", dx=4, fontSize=11, limit=alt.expr("datum.room"), aria=False)
        .encode(x="start:Q", text="name:N", fill=alt.Fill("ink:N", scale=None), tooltip=tooltip)
        .transform_filter("datum.room > 30")
    )
    zoom = alt.selection_interval(name="zoom", bind="scales", encodings=["x"])
    return _finished(boxes.add_params(zoom) + names, [], 0)
