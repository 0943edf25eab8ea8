"""Where a server runs, and the command that starts Python there."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from nsyspipe.errors import NsyspipeError

T = TypeVar("T")

PYTHON_VARIABLE = "NSYSPIPE_REMOTE_PYTHON"
NO_PYTHON, NO_CONTAINER, SSH_FAILED = 86, 87, 255
SSH_OPTIONS = ("-T", "-oConnectTimeout=30", "-oRemoteCommand=none", "-oClearAllForwardings=yes")
# A login that runs no profile has no virtual environment on its PATH.
PYTHONS = ("python3", "python", *(f"python3.{n}" for n in range(14, 9, -1)), "/opt/conda/bin/python3")
# The scripts are one line without `!` or a backslash, so that any login shell passes them on unchanged.
START_PYTHON = (
    'code=$1; shift; for python; do "$python" -c "import sys; sys.exit(sys.version_info < (3, 10))" '
    f'</dev/null >/dev/null 2>&1 && exec "$python" -I -c "$code"; done; exit {NO_PYTHON}'
)
# For each engine: how to tell that it is installed, and its command. The container's name is in $name.
ENGINES = {
    "docker": ("command -v docker", 'docker exec -i $root "$name"'),
    "podman": ("command -v podman", 'podman exec -i $root "$name"'),
    "incus": ("command -v incus", 'incus exec -T "$name" --'),
    # On Ubuntu, running `lxc` installs LXD where it is missing.
    "lxd": ("test -d /var/snap/lxd -o -d /var/lib/lxd", 'lxc exec -T "$name" --'),
    "lxc": ("command -v lxc-attach", 'lxc-attach --clear-env -n "$name" --'),
}
NAME = r"\w[\w.-]*"


@dataclass(frozen=True)
class Place:
    host: str | None = None
    pod: str | None = None  # [NAMESPACE/]NAME
    container: str | None = None  # [ENGINE:]NAME, or one of the pod's
    sudo: bool = False  # on the host
    privileged: bool = False  # in the container

    def __str__(self) -> str:
        parts = (self.container and f"container {self.container}", self.pod and f"pod {self.pod}", self.host)
        return " on ".join(filter(None, parts))

    def among(self, places: Sequence["Place"]) -> str:
        """Just enough to tell it from the other nodes."""
        for part in ("host", "pod", "container"):
            if len({getattr(place, part) for place in places}) == len(places):
                return str(getattr(self, part))
        return str(self)

    def command(self, code: str) -> list[str]:
        pythons = [named] if (named := os.environ.get(PYTHON_VARIABLE)) else PYTHONS
        command = ["sh", "-c", START_PYTHON, "nsyspipe", code, *pythons]
        if self.pod:
            namespace, _, pod = self.pod.rpartition("/")
            flags = [f"--namespace={namespace}"] * bool(namespace)
            flags += [f"--container={self.container}"] * bool(self.container)
            command = ["kubectl", "exec", "-i", *flags, pod, "--", *command]
        elif self.container:
            engine, _, name = self.container.rpartition(":")
            root = "--privileged --user=0" * self.privileged
            command = [
                "sh",
                "-c",
                _enter([engine] if engine else [*ENGINES]),
                "nsyspipe",
                name,
                root,
                *command,
            ]
        if self.host:
            command = ["ssh", *SSH_OPTIONS, "--", self.host, shlex.join(["sudo", "-n"] * self.sudo + command)]
        return command

    def why_not_started(self, status: int | None) -> str:
        """What the programs themselves said has been printed."""
        if status == NO_PYTHON:
            return f"{self} has no Python 3.10 or later on its PATH. Put its path in {PYTHON_VARIABLE}, here."
        if status == SSH_FAILED and self.host:
            return f"ssh cannot reach {self.host}. Make `ssh {self.host}` work first."
        if status == NO_CONTAINER:
            sudo = "Add --sudo" if self.host else "Run nsyspipe with sudo"
            return (
                f"cannot enter {self}: the reason is above. Check its name, and that it runs. "
                f"{sudo} if the engine needs that."
            )
        cure = "Check that `kubectl exec` works on it." if self.pod else "The reason is above."
        return f"cannot run a command on {self}. {cure}"

    @property
    def root_cure(self) -> str:
        """How the recorder gets the right to inspect and trace the server."""
        if self.pod:
            return (
                'Give the container `securityContext: {capabilities: {add: ["SYS_PTRACE"]}, runAsUser: 0}`, '
                "which restarts it."
            )
        if self.container:
            return (
                "With Docker or Podman add --privileged, which needs no restart, or start the container with "
                "`--cap-add SYS_PTRACE`. With LXC take sys_ptrace out of `lxc.cap.drop`."
            )
        return "Add --sudo."


def _enter(engines: Sequence[str]) -> str:
    """A script that uses the first engine that has the container. If none has, it prints what each said."""
    tries = "".join(
        f'if {installed} >/dev/null; then said=$({enter} true </dev/null 2>&1) && exec {enter} "$@"; '
        f'all="${{all}}{engine}: $said  "; fi; '
        for engine in engines
        for installed, enter in [ENGINES[engine]]
    )
    nothing = f"no container engine is on PATH ({', '.join(engines)})"
    return f'name=$1 root=$2 all=; shift 2; {tries}echo "${{all:-{nothing}}}" >&2; exit {NO_CONTAINER}'


def places(
    hosts: Sequence[str] = (),
    pods: Sequence[str] = (),
    containers: Sequence[str] = (),
    sudo: bool = False,
    privileged: bool = False,
) -> list[Place]:
    """One for each node. What is given once holds for all."""
    if sudo and not hosts:
        raise NsyspipeError("--sudo is for --host. On this machine, run nsyspipe itself with sudo.")
    if privileged and (pods or not containers):
        raise NsyspipeError("--privileged is for a --container of Docker or Podman.")
    engine = "" if pods else f"(({'|'.join(ENGINES)}):)?"
    forms = [
        ("--host", hosts, r"[^\s-]\S*", "[USER@]HOST"),
        ("--pod", pods, f"({NAME}/)?{NAME}", "[NAMESPACE/]NAME"),
        ("--container", containers, engine + NAME, "NAME" if pods else f"[{'|'.join(ENGINES)}:]NAME"),
    ]
    nodes = max(map(len, (hosts, pods, containers)))
    for flag, values, pattern, form in forms:
        for value in values:
            if not re.fullmatch(pattern, value):
                raise NsyspipeError(f"{flag} is {value!r}. Give {form}.")
    columns = [for_each_node(flag, values, nodes) for flag, values, *_ in forms]
    found = [Place(host, pod, name, sudo, privileged) for host, pod, name in zip(*columns, strict=True)]
    if twice := next((place for place in found if found.count(place) > 1), None):
        raise NsyspipeError(f"{twice} is named twice. Name each node of the server once.")
    return found


def for_each_node(flag: str, values: Sequence[T], nodes: int) -> list[T | None]:
    if len(values) not in (0, 1, nodes):
        raise NsyspipeError(f"{flag} is given {len(values)} times. Give it once, or once for each node.")
    return [*values] if len(values) == nodes else [values[0] if values else None] * nodes
