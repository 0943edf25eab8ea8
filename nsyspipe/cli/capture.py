import json
import time
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nsyspipe.capture.request import Request
from nsyspipe.cli import places
from nsyspipe.errors import NsyspipeError

if TYPE_CHECKING:
    from nsyspipe.result import Attribution

app = typer.Typer()

MAX_STEPS = 10_000
MAX_SECONDS = 300


class Via(StrEnum):
    NSYS = "nsys"
    TORCH = "torch"


@app.command("capture")
def capture_server(
    pid: Annotated[list[int], typer.Option(min=1, help="Any pid of the server's process tree.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="A new folder for the capture.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=MAX_STEPS, help="Decode steps to record (50).")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Requests that decode at once (1).")] = None,
    context: Annotated[int | None, typer.Option(min=1, help="Prompt tokens of each request (128).")] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Send requests here, not to the server's port.")
    ] = None,
    no_load: Annotated[bool, typer.Option("--no-load", help="Record the server's own traffic.")] = False,
    load_command: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Record while this shell command sends requests.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Length of the window with --no-load or --load-command (1).")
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
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Attach without asking.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the ledger as JSON.")] = False,
) -> None:
    """Record a short window of a live server, without harm, and say where its step goes."""
    options = {"steps": steps, "batch": batch, "context": context, "url": url, "seconds": seconds}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    folder = (output or Path(f"capture-{time.strftime('%Y%m%d-%H%M%S')}-{pid[0]}")).expanduser()
    request = Request(
        pid[0],
        folder,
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
    if not request.own_load and (batch or context):
        raise NsyspipeError("--batch and --context shape nsyspipe's own requests, and it is to send none.")
    counts_steps = request.own_load or request.via_torch
    if seconds is not None and (counts_steps or not 0 < seconds <= MAX_SECONDS):
        raise NsyspipeError(
            f"--seconds, up to {MAX_SECONDS}, is the window of nsys with --no-load or --load-command. "
            "Otherwise give --steps."
        )
    if steps and not counts_steps:
        raise NsyspipeError("the steps of others' requests cannot be counted from outside. Give --seconds.")
    from nsyspipe.api.capture import CaptureFailed, capture
    from nsyspipe.capture.take import take

    try:
        with places.recorders(pid, host, pod, container, sudo, privileged) or nullcontext() as there:
            result = capture(request, there.take if there else take)
    except CaptureFailed as failure:
        if failure.result:
            _show(failure.result, as_json)
        raise
    _show(result, as_json)


def _show(result: "Attribution", as_json: bool) -> None:
    from nsyspipe.report.screen import show_result
    from nsyspipe.result import to_dict

    if as_json:
        print(json.dumps(to_dict(result), indent=2))
    else:
        show_result(result)
