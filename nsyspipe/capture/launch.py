"""Starting a server under nsys, idle until a capture."""

import os
import shutil
from collections.abc import Sequence
from typing import NoReturn

from nsyspipe.capture import cupti
from nsyspipe.capture.attach import agent
from nsyspipe.capture.gpus import read_gpus
from nsyspipe.capture.preflight import checks, window_limit
from nsyspipe.capture.request import Progress
from nsyspipe.capture.session import launch_flags
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import known_servers
from nsyspipe.support.nsys import find_nsys


def launch(command: Sequence[str]) -> NoReturn:
    progress = Progress()
    if not shutil.which(command[0]):
        raise NsyspipeError(f"{command[0]} is not a program. Give the server's command line after `--`.")
    nsys, gpus = find_nsys(), read_gpus()
    # Better now than after the model has taken a quarter of an hour to load.
    checks.working_nsys(nsys)
    try:
        checks.suitable_driver(nsys, gpus)
    except checks.Caution as caution:
        progress.warn(str(caution))
    if len(gpus.names) > 1 and window_limit.can_hang(nsys, gpus):
        progress.warn(f"{window_limit.HAZARD}, so nsyspipe refuses a fourth. Better use {window_limit.CURE}.")
    needed = dict(
        variable for server in known_servers().values() for variable in server.launch_variables.items()
    )
    environment = {**needed, **os.environ, **cupti.launch_directives(nsys, gpus.cuda)}
    try:
        environment |= _preload_agent()
    except NsyspipeError as error:
        progress.warn(f"{error}\nWithout the agent, a capture needs ptrace or a pause route.")
    progress.say(f"When the server is ready: nsyspipe capture --pid {os.getpid()}")
    arguments = ["launch", f"--session-new=nsyspipe-{os.getpid()}", *launch_flags(nsys), *command]
    os.execve(nsys, [str(nsys), *arguments], environment)


def _preload_agent() -> dict[str, str]:
    library = str(agent.build())
    if " " in library or ":" in library:
        raise NsyspipeError(f"LD_PRELOAD cannot name {library}. Set XDG_CACHE_HOME to a plainer path.")
    return {
        "LD_PRELOAD": ":".join(filter(None, (os.getenv("LD_PRELOAD"), library))),
        "NSYSPIPE_PRELOADED": "1",
    }
