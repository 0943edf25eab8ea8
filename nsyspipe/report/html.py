"""The pages of `attribute` and `diff`: each is one file that makes no request."""

from contextlib import suppress
from importlib import metadata
from typing import Any

import altair as alt
import jinja2
import vl_convert

from nsyspipe.analysis.diff.result import Diff
from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.analysis.timeline import Timeline
from nsyspipe.errors import NsyspipeError
from nsyspipe.report import attribution, charts, diff, lanes
from nsyspipe.report.document import Bar, Item, Table
from nsyspipe.report.palette import PALETTE
from nsyspipe.report.waterfall import waterfall
from nsyspipe.result import Attribution
from nsyspipe.support.cache import cache_folder
from nsyspipe.support.files import write_text
from nsyspipe.support.text import printable, shorten

MAX_KERNELS = 500


def attribution_page(document: Attribution, timeline: Timeline) -> str:
    specs = {"waterfall": charts.waterfall(waterfall(document)), "ranks": charts.ranks(document)}
    if document.step_count:
        specs["steps"] = charts.steps(document)
    timelines = {}
    if timeline.operations.height:
        timelines["timeline"] = lanes.step_lanes(timeline)
    if document.layer:
        timelines["layer"] = lanes.layer_lanes(document.layer)
    specs |= {name: charts.timeline(each) for name, each in timelines.items()}
    return _render("attribution.html", result=document, say=attribution, specs=specs, timelines=timelines)


def diff_page(document: Diff) -> str:
    specs = {"changes": charts.changes(diff.occurring(document.lines))}
    if document.regression_ms is not None:
        specs["steps"] = charts.steps_of_both(document)
    return _render("diff.html", result=document, say=diff, specs=specs, timelines={})


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nsyspipe.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"short_name": short_name, "shorten": shorten}
    environment.tests |= {
        "table": lambda part: isinstance(part, Table),
        "bar": lambda cell: isinstance(cell, Bar),
        "item": lambda part: isinstance(part, Item),
    }
    environment.globals |= {"palette": PALETTE, "max_kernels": MAX_KERNELS}
    return environment.get_template(template).render(vega=_vega(), **values)


def _vega() -> str:
    """Vega, Vega-Lite and their loader as one script. Bundling takes seconds, so the script is kept."""
    version = "_".join(alt.SCHEMA_VERSION.split(".")[:2])
    name = f"vega-lite-{version}-{metadata.version('vl-convert-python')}.js"
    with suppress(OSError, NsyspipeError):
        return (cache_folder() / name).read_text(encoding="utf-8")
    known = version[1:].replace("_", ".") in vl_convert.get_vegalite_versions()
    script = vl_convert.javascript_bundle(vl_version=version if known else None)  # type: ignore[call-arg]
    with suppress(OSError, NsyspipeError):
        write_text(cache_folder() / name, script)
    return script
