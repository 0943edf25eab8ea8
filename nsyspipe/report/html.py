"""The pages of `attribute` and `diff`: each is one file that makes no request."""

from importlib import resources
from typing import Any

import jinja2

from nsyspipe.analysis.diff.result import Diff
from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.analysis.window import Window
from nsyspipe.errors import NsyspipeError
from nsyspipe.report import attribution, charts, diff
from nsyspipe.report.document import Bar, Item, Table, brief_ms
from nsyspipe.report.explorer import explorer
from nsyspipe.report.palette import PALETTE
from nsyspipe.report.views import group_namer
from nsyspipe.report.waterfall import waterfall
from nsyspipe.result import Attribution
from nsyspipe.support.text import printable, shorten

MAX_KERNELS = 500


def attribution_page(document: Attribution, window: Window) -> str:
    data = explorer(document, window)
    specs = {"waterfall": charts.waterfall(waterfall(document))}
    if len(document.ranks) > 1:
        specs["ranks"] = charts.ledgers({f"rank {rank.rank}": rank.ledger for rank in document.ranks})
    if document.groups:
        name = group_namer(document)
        specs["groups"] = charts.ledgers({name(group): group.ledger for group in document.groups})
    if data["steps"][0]["kind"]:
        specs["steps"] = charts.steps(data["steps"])
    data["timeline"] = charts.timeline()
    return _render("attribution.html", result=document, say=attribution, specs=specs, explorer=data)


def diff_page(document: Diff) -> str:
    specs = {"changes": charts.changes(diff.occurring(document.lines))}
    if document.regression_ms is not None:
        specs["steps"] = charts.steps_of_both(document)
    return _render("diff.html", result=document, say=diff, specs=specs, explorer=None)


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
    environment.filters |= {"short_name": short_name, "shorten": shorten, "brief_ms": brief_ms}
    environment.tests |= {
        "table": lambda part: isinstance(part, Table),
        "bar": lambda cell: isinstance(cell, Bar),
        "item": lambda part: isinstance(part, Item),
    }
    environment.globals |= {"palette": PALETTE, "max_kernels": MAX_KERNELS}
    return environment.get_template(template).render(vega=_vega(), **values)


def _vega() -> str:
    """Vega, Vega-Lite and their loader as one script, which hatch_build.py puts beside the package."""
    try:
        return (resources.files("nsyspipe_vega") / "vega.js").read_text(encoding="utf-8")
    except ModuleNotFoundError as error:
        raise NsyspipeError(
            "a page needs its charts' script, which is made when nsyspipe is installed. Install it with pip."
        ) from error
