from pathlib import Path
from typing import Annotated

import typer

from nsyspipe.support.text import printable

app = typer.Typer()


@app.command()
def scrub(
    traces: Annotated[
        list[Path],
        typer.Argument(metavar="TRACE...", help="Anything that `attribute` reads.", readable=False),
    ],
    output: Annotated[
        str,  # a Path would lose the slash at its end
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="The copy. A capture stays a folder, with its manifest, if this has no suffix. "
            "A file is compressed if it ends in .gz or .xz.",
        ),
    ],
    force: Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")] = False,
) -> None:
    """Copy a capture or a trace for sharing, without environments, arguments, paths or host names."""
    from nsyspipe.trace.scrub import scrub

    copy = scrub(traces, Path(output), force=force, as_folder=output.endswith("/"))
    text = f"Wrote {output}. It holds times, pids, GPU models, and the names of kernels, calls and ranges."
    print(printable(text))
    if copy.manifests:
        print("Its manifest.json has the model's name and config, the server's flags and the host's audit.")
    if manifest := copy.left_behind:
        step = f", or give `attribute` --step-ms {manifest.measured_ms:g}" if manifest.measured_ms else ""
        print(f"A single file has no manifest. To keep it, give -o a name without a suffix{step}.")
