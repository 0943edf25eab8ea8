import json
from dataclasses import asdict
from typing import Annotated

import typer

from nsyspipe.cli import places
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.text import table

app = typer.Typer()


@app.command()
def doctor(
    pid: Annotated[
        list[int] | None,
        typer.Option("--pid", min=1, metavar="PID", help="Any pid of the server, if several run."),
    ] = None,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="As for `capture`.")] = None,
    host: places.Hosts = None,
    pod: places.Pods = None,
    container: places.Containers = None,
    sudo: places.Sudo = False,
    privileged: places.Privileged = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check that a capture would work. The server is not touched."""
    from nsyspipe.capture.preflight.doctor import check

    if there := places.recorders(pid, host, pod, container, sudo, privileged):
        with there:
            checks = there.doctor(url)
    else:
        checks = check(pid[0] if pid else None, url)
    if as_json:
        print(json.dumps({"schema": 1, "checks": [asdict(each) for each in checks]}, indent=2))
    else:
        print(*table([(c.status, c.name, c.text.replace("\n", " ")) for c in checks], "<<<"), sep="\n")
    if failed := [each.name for each in checks if each.status == "failed"]:
        raise NsyspipeError(f"a capture would fail on: {', '.join(failed)}.")
