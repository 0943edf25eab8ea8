from pathlib import Path
from typing import Annotated

import typer

from nsyspipe.cli.analysis_options import Rules, StepKernel, StepMarker
from nsyspipe.cli.outputs import check_export
from nsyspipe.cli.progress import progress
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.text import printable

app = typer.Typer()


@app.command()
def export(
    traces: Annotated[
        list[Path], typer.Argument(metavar="TRACE...", help="Anything that `attribute` reads.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The JSON, compressed if it ends in .gz.")
    ],
    steps: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="Only these steps, one step, or `slowest`.")
    ] = None,
    rules: Rules = None,
    step_marker: StepMarker = None,
    step_kernel: StepKernel = None,
    model: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="The model's config.json or folder, to name operators."),
    ] = None,
) -> None:
    """Write a timeline for Perfetto, with steps, layers, operators and gaps as named slices."""
    import gzip

    from nsyspipe.api.attribute import attribute
    from nsyspipe.report.chrome_trace import chrome_trace
    from nsyspipe.support.files import replacing
    from nsyspipe.trace.sweep import sweep_points

    check_export(output)
    if points := sweep_points(traces):
        raise NsyspipeError(
            f"a timeline is of one capture, and this is a sweep. Name one, such as {points[0][0]}."
        )
    with progress("Starting"):
        result = attribute(
            traces, rules=rules or (), step_marker=step_marker, step_kernel=step_kernel, model=model
        )
        chosen = None
        if steps is not None:
            ends = sorted(result.window.number_of(end.strip()) for end in steps.split("-", 1))
            chosen = range(ends[0], ends[-1] + 1)
        pieces = chrome_trace(result.document, result.window, chosen)
        with (
            replacing(output) as partial,
            partial.open("wb") as plain,
            gzip.GzipFile("", "wb", 3, plain, 0) if output.suffix == ".gz" else plain as file,
        ):
            file.writelines(map(str.encode, pieces))
    size_mb = output.stat().st_size / 1e6
    print(printable(f"Wrote {output}, {size_mb:.1f} MB. Open it at https://ui.perfetto.dev."))
