import json
import math
import time
from contextlib import nullcontext
from dataclasses import replace
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nsyspipe.capture.request import Request
from nsyspipe.cli import places, units
from nsyspipe.errors import NsyspipeError

if TYPE_CHECKING:
    from nsyspipe.result import Attribution

app = typer.Typer()

MAX_STEPS = 10_000
MAX_SECONDS = 300
MAX_POINTS = 32
PREFILL_DEFAULTS = {"steps": 10, "context": 1024}


class Phase(StrEnum):
    DECODE = "decode"
    PREFILL = "prefill"


class Via(StrEnum):
    NSYS = "nsys"
    TORCH = "torch"


@app.command("capture")
def capture_server(
    pid: Annotated[
        list[int] | None,
        typer.Option(
            "--pid",
            min=1,
            metavar="PID",
            help="Any pid of the server's process tree, if several servers run.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="A new folder for the capture.")
    ] = None,
    phase: Annotated[
        Phase, typer.Option(help="With prefill, explain the time to first token.")
    ] = Phase.DECODE,
    steps: Annotated[
        int | None, typer.Option(metavar="N", parser=units.count, help="Steps to record (50; prefill: 10).")
    ] = None,
    batch: Annotated[
        str | None,
        typer.Option(metavar="N,...", help="Requests at once on each replica (1). Several: a sweep."),
    ] = None,
    context: Annotated[
        str | None,
        typer.Option(
            metavar="N,...", help="Prompt tokens of each request (128; prefill: 1k). Several: a sweep."
        ),
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Send requests here, not to the server's port.")
    ] = None,
    no_load: Annotated[bool, typer.Option("--no-load", help="Record the server's own traffic.")] = False,
    load_command: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Record while this shell command sends requests.")
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            parser=units.seconds,
            help="Length of the window with --no-load or --load-command (1).",
        ),
    ] = None,
    no_sampling: Annotated[
        bool, typer.Option("--no-sampling", help="Do not sample the Python stacks.")
    ] = False,
    via: Annotated[Via, typer.Option(help="With torch, use the server's own /start_profile.")] = Via.NSYS,
    host: places.Hosts = None,
    pod: places.Pods = None,
    container: places.Containers = None,
    sudo: places.Sudo = False,
    privileged: places.Privileged = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Attach, or freeze the server, without asking.")
    ] = False,
    full: Annotated[bool, typer.Option("--full", help="Print every table, not one screen.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the ledger as JSON.")] = False,
) -> None:
    """Record a short window of a live server, without harm, and say where its step goes."""
    options = {"steps": steps, "url": url, "seconds": seconds}
    given: dict[str, Any] = dict(PREFILL_DEFAULTS) if phase is Phase.PREFILL else {}
    given |= {name: value for name, value in options.items() if value is not None}
    name = f"capture-{time.strftime('%Y%m%d-%H%M%S')}" + (f"-{pid[0]}" if pid else "")
    folder = (output or Path(name)).expanduser()
    request = Request(
        pid[0] if pid else None,
        folder,
        phase=phase.value,
        no_load=no_load,
        load_command=load_command,
        via_torch=via is Via.TORCH,
        yes=yes,
        sampling=not no_sampling,
        **given,
    )
    if no_load and load_command is not None:
        raise NsyspipeError(
            "--no-load and --load-command both say where requests come from. Give one of them."
        )
    if not request.own_load and (batch, context) != (None, None):
        raise NsyspipeError("--batch and --context shape nsyspipe's own requests, and it is to send none.")
    counts_steps = request.own_load or request.via_torch
    if seconds is not None and (counts_steps or not 0 < seconds <= MAX_SECONDS):
        raise NsyspipeError(
            f"--seconds, up to {MAX_SECONDS}, is the window of nsys with --no-load or --load-command. "
            "Otherwise give --steps."
        )
    if steps and not counts_steps:
        raise NsyspipeError("the steps of others' requests cannot be counted from outside. Give --seconds.")
    if request.steps > MAX_STEPS:
        raise NsyspipeError(f"--steps goes up to {MAX_STEPS}.")
    points = _points(request, {"batch": batch, "context": context})
    from nsyspipe.api.capture import CaptureFailed, capture, sweep
    from nsyspipe.capture.take import take

    try:
        with places.recorders(pid, host, pod, container, sudo, privileged) or nullcontext() as there:
            at_server = there.take if there else take
            result = sweep(points, at_server) if len(points) > 1 else capture(points[0], at_server)
    except CaptureFailed as failure:
        if failure.result:
            _show(failure.result, as_json, full)
        raise
    _show(result, as_json, full)


def _points(request: Request, typed: dict[str, str | None]) -> list[Request]:
    """One request, or those of a sweep, each with a folder that is named after what varies."""
    sizes: dict[str, list[Any]] = {}
    for name, text in typed.items():
        try:
            sizes[name] = [getattr(request, name)] if text is None else sorted(set(units.counts(text)))
        except typer.BadParameter as error:
            raise NsyspipeError(f"--{name}: {error.message}") from error
    if (count := math.prod(map(len, sizes.values()))) > MAX_POINTS:
        raise NsyspipeError(f"that sweep has {count} points, and one can have {MAX_POINTS}.")
    points = []
    for values in product(*sizes.values()):
        point = dict(zip(sizes, values, strict=True))
        label = "-".join(f"{name}-{value}" for name, value in point.items() if len(sizes[name]) > 1)
        points.append(replace(request, folder=request.folder / label, **point))
    return points


def _show(result: "Attribution", as_json: bool, full: bool) -> None:
    from nsyspipe.report.screen import show_result
    from nsyspipe.result import to_dict

    if as_json:
        print(json.dumps(to_dict(result), indent=2))
    else:
        show_result(result, full=full)
