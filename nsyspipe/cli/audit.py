import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from nsyspipe.cli import places
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.text import printable

app = typer.Typer()


@app.command("audit")
def audit_host(
    pid: Annotated[
        list[int] | None, typer.Option(min=1, help="Any pid of the server, to check its ranks.")
    ] = None,
    root: Annotated[Path, typer.Option(metavar="DIR", help="Read DIR/sys and DIR/proc instead.")] = Path("/"),
    host: places.Hosts = None,
    pod: places.Pods = None,
    container: places.Containers = None,
    sudo: places.Sudo = False,
    privileged: places.Privileged = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check the host's CPU, kernel, PCIe and GPU settings. Changes nothing."""
    from nsyspipe.audit import audit, count_checks
    from nsyspipe.report.audit import render

    if there := places.recorders(pid, host, pod, container, sudo, privileged):
        if root != Path("/"):
            raise NsyspipeError(
                "--root reads a copy on this machine. Leave out --host, --pod and --container."
            )
        with there:
            result = there.audit()
    else:
        _require_copy(root)
        result = audit(_ranks(root, pid[0]) if pid else (), root)
    print(json.dumps(result, indent=2) if as_json else render(result, count_checks(result)))


def _require_copy(root: Path) -> None:
    from nsyspipe.audit.host import Host

    host = Host(root)
    if not (host.exists("/sys") or host.exists("/proc")):
        raise NsyspipeError(f"{root} has no readable sys or proc. Give --root the folder that holds them.")


def _ranks(root: Path, pid: int) -> list[int]:
    from nsyspipe.audit.host import Host
    from nsyspipe.audit.ranks import in_copy
    from nsyspipe.capture.tree import find_tree

    host = Host(root)
    if not host.exists(f"/proc/{pid}"):
        raise NsyspipeError(f"there is no process {pid} in {root / 'proc'}. Take the server's pid from `ps`.")
    if not host.live:
        return in_copy(host, pid) or [pid]
    try:
        return [rank.pid for rank in find_tree(pid).ranks]
    except NsyspipeError as error:
        print(f"Checking pid {pid} alone: {printable(str(error))}", file=sys.stderr)
        return [pid]
