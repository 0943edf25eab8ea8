"""The options that say where a server runs, which `capture`, `doctor` and `audit` share."""

from typing import TYPE_CHECKING, Annotated

import typer

from nsyspipe.errors import NsyspipeError

if TYPE_CHECKING:
    from nsyspipe.capture.remote.recorders import Recorders

Hosts = Annotated[
    list[str] | None,
    typer.Option("--host", metavar="USER@HOST", help="Work there, over ssh. Repeat it for each node."),
]
Pods = Annotated[
    list[str] | None,
    typer.Option("--pod", metavar="[NAMESPACE/]NAME", help="Work in this pod. Repeat it for each node."),
]
Containers = Annotated[
    list[str] | None,
    typer.Option(
        "--container", metavar="NAME", help="Work in this container: Docker's, Podman's, LXC's or the pod's."
    ),
]
Sudo = Annotated[bool, typer.Option("--sudo", help="Use `sudo -n` on the --host.")]
Privileged = Annotated[
    bool, typer.Option("--privileged", help="Enter the --container as root, with the right to ptrace.")
]


def recorders(
    pids: list[int] | None,
    hosts: Hosts,
    pods: Pods,
    containers: Containers,
    sudo: bool,
    privileged: bool,
) -> "Recorders | None":
    """None if the server runs here."""
    if not (hosts or pods or containers or sudo or privileged):
        if len(pids or ()) > 1:
            raise NsyspipeError("--pid is given more than once. Give one pid for each machine.")
        return None
    from nsyspipe.capture.remote.place import for_each_node, places
    from nsyspipe.capture.remote.recorders import Recorders

    nodes = places(hosts or (), pods or (), containers or (), sudo, privileged)
    return Recorders(nodes, for_each_node("--pid", pids or (), len(nodes)))
