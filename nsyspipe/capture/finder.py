"""Finding the server when no pid is given. Only /proc is read: no request goes to any candidate."""

from collections.abc import Iterable
from pathlib import Path

from nsyspipe.capture.processes import Process, all_processes
from nsyspipe.capture.server.settings import read_settings, without_credentials
from nsyspipe.capture.tree import Families
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.generic import ServerType
from nsyspipe.support.text import printable, shorten

MAX_LISTED = 20


class NoServer(NsyspipeError):
    pass


def find_only_server(processes: Iterable[Process] | None = None) -> int:
    """Its pid. A program of an unknown kind is listed and never chosen: it may be somebody's training."""
    families = Families()
    servers: dict[Process, ServerType] = {}
    others: dict[Process, None] = {}
    for process in all_processes() if processes is None else processes:
        if process.title.role in ("rank", "engine"):
            servers[families.root_of(process)] = process.title.server
        elif process.uses_gpu():
            root = families.root_of(process)
            # Untitled workers, as under MPI, are known by the front end that started them.
            if front := next((p for p in root.ancestry() if p.title.role == "front end"), None):
                servers.setdefault(families.root_of(front), front.title.server)
            else:
                others[root] = None
    if len(servers) == 1:
        return next(iter(servers)).pid
    if servers:
        listed = _listed([_describe(root, server) for root, server in servers.items()])
        raise NsyspipeError(f"{len(servers)} servers run here. Name one:\n{listed}")
    if others:
        listed = _listed([f"--pid {root.pid}  {_program(root)}" for root in others])
        raise NoServer(f"no SGLang, vLLM or TensorRT-LLM runs here. These use a GPU; name one:\n{listed}")
    raise NoServer(
        "no SGLang, vLLM or TensorRT-LLM with a loaded model runs here. If it is elsewhere, give --host, "
        "--container or --pod; for any other server, give --pid."
    )


def _describe(root: Process, server: ServerType) -> str:
    """Not by its command line, which may hold keys."""
    settings = read_settings(root, server)[0]
    parts = [f"--pid {root.pid}", server.title]
    if model := settings.get("model_path"):
        parts.append(shorten(without_credentials(str(model)), 80))
    if port := settings.get("port", server.default_port) or next(iter(root.listening()), None):
        parts.append(f"port {shorten(str(port), 10)}")
    return "  ".join(parts)


def _program(root: Process) -> str:
    return shorten(root.title.text or Path(root.arguments[0]).name, 60)


def _listed(lines: list[str]) -> str:
    more = [f"and {len(lines) - MAX_LISTED} more"] * (len(lines) > MAX_LISTED)
    return "\n".join(f"  {printable(line)}" for line in lines[:MAX_LISTED] + more)
