"""The options that say how to read a trace, which several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Rules = Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Your own kernel rules.")]
StepMarker = Annotated[
    str | None, typer.Option(metavar="REGEX", help="A step begins with each NVTX range that matches.")
]
StepKernel = Annotated[
    str | None, typer.Option(metavar="REGEX", help="A step begins with each kernel that matches.")
]
