import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from nsyspipe.cli import units
from nsyspipe.cli.analysis_options import Rules, StepKernel, StepMarker
from nsyspipe.cli.outputs import check_page
from nsyspipe.cli.progress import progress
from nsyspipe.errors import NsyspipeError

app = typer.Typer()

# Polars reads this when it is imported. With a heap for each thread, what the readers free is of no use to
# the analysis, and a tenth of a large trace's time goes to faulting in fresh pages.
_ALLOCATOR = (
    "narenas:1,dirty_decay_ms:1000,muzzy_decay_ms:0,lg_extent_max_active_fit:20,cache_oblivious:false"
)
if sys.platform == "linux":  # elsewhere the allocator has no huge pages, and prints a complaint
    _ALLOCATOR += ",thp:always"
_FOR_FLOOR = "For the floor, if the manifest does not tell."


@app.command()
def attribute(
    traces: Annotated[
        list[Path],
        typer.Argument(
            metavar="TRACE...",
            help="A capture's or sweep's folder, an nsys export or report, or a run's PyTorch traces.",
        ),
    ],
    step_ms: Annotated[
        float | None,
        typer.Option(metavar="MS", parser=units.ms, help="The step as measured without tracing."),
    ] = None,
    phase: Annotated[
        str | None,
        typer.Option(
            metavar="decode|prefill",
            help="The kind of step; by default decode, unless there is only prefill.",
        ),
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="batch", help="Give a column for each batch.")] = None,
    step: Annotated[
        str | None, typer.Option(metavar="slowest|N", help="Show that step against the typical one.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Print everything, not one screen.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a bug report.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with charts.")] = None,
    layer: Annotated[
        bool, typer.Option("--layer", help="Also list one typical layer, kernel by kernel.")
    ] = False,
    rules: Rules = None,
    step_marker: StepMarker = None,
    step_kernel: StepKernel = None,
    model: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The model's config.json or folder: adds the floor.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="For the floor, if the trace does not tell.")
    ] = None,
    bandwidth: Annotated[
        float | None,
        typer.Option(
            metavar="GB/S",
            parser=units.gigabytes_per_second,
            help="One GPU's memory bandwidth, instead of --gpu.",
        ),
    ] = None,
    tp: Annotated[
        int | None, typer.Option(min=1, help="For the floor; by default the number of ranks.")
    ] = None,
    batch: Annotated[int | None, typer.Option(metavar="N", parser=units.count, help=_FOR_FLOOR)] = None,
    context: Annotated[int | None, typer.Option(metavar="N", parser=units.count, help=_FOR_FLOOR)] = None,
    bench: Annotated[Path | None, typer.Option(metavar="FILE", help="A result of `nsyspipe bench`.")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread files and ranks over this Dask cluster.")
    ] = None,
) -> None:
    """Say where a decode step goes, and what to fix first."""
    os.environ.setdefault("_RJEM_MALLOC_CONF", _ALLOCATOR)
    from nsyspipe.api.attribute import attribute
    from nsyspipe.report.attribution import sections
    from nsyspipe.report.document import as_markdown
    from nsyspipe.report.screen import show_result
    from nsyspipe.support.files import write_text

    if as_json and markdown:
        raise NsyspipeError("--json and --markdown both write to standard output. Give one of them.")
    if html:
        check_page(html, [*traces, *(rules or ()), model, bench])
    with progress("Starting"):
        result = attribute(
            traces,
            step_ms=step_ms,
            phase=phase,
            by=by,
            step=step,
            rules=rules or (),
            step_marker=step_marker,
            step_kernel=step_kernel,
            model=model,
            gpu=gpu,
            bandwidth=bandwidth,
            tp=tp,
            batch=batch,
            context=context,
            bench=bench,
            scheduler=scheduler,
        )
        if html:
            from nsyspipe.report.html import attribution_page

            logging.getLogger(__name__).info("Writing %s", html.name)
            write_text(html, attribution_page(result.document, result.window))
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    elif markdown:
        print(as_markdown(sections(result.document, with_layer=layer)))
    else:
        show_result(result.document, full=full, with_layer=layer)
