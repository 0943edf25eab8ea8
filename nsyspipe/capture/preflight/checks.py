"""Checks of the machine, and the form that all checks have. None of them changes anything."""

import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nsyspipe.capture import cupti, session
from nsyspipe.capture.attach import agent
from nsyspipe.capture.folders import nearest_existing
from nsyspipe.capture.gpus import Gpus
from nsyspipe.capture.processes import Process, read_status
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.nsys import run_nsys

CAP_SYS_PTRACE = 19
PTRACE_CURE = (
    "Run nsyspipe with sudo (in Docker: `docker exec --privileged`), set kernel.yama.ptrace_scope to 0 on "
    "the host, or restart the server with `nsyspipe launch`."
)


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    text: str


class Caution(NsyspipeError):
    """A capture can go ahead in spite of this."""


def run(name: str, check: Callable[[], str], needed: bool = True) -> Check:
    """A check returns what it found, or raises."""
    try:
        return Check(name, "ok", check())
    except NsyspipeError as error:
        return Check(name, "failed" if needed and not isinstance(error, Caution) else "warning", str(error))


def working_nsys(nsys: Path) -> str:
    version = session.version(nsys)
    # Without it a recording cannot become a report, which would show only after the window.
    for importer in nsys.parent.parent.glob("*/QdstrmImporter"):
        if missing := re.search(r"shared libraries: ([^:]+)", run_nsys(importer, ["--help"], 20).output):
            raise NsyspipeError(
                f"{importer} needs {missing[1]}. Install it (libdw.so.1 is in the package libdw1)."
            )
    return f"{version} at {nsys}"


def suitable_driver(nsys: Path, gpus: Gpus) -> str:
    if not gpus.cuda:
        raise Caution("NVML finds no NVIDIA driver, so there may be no kernels to record.")
    driver = "{}, for CUDA {}.{}".format(gpus.driver, *gpus.cuda)
    if (shipped := cupti.shipped_with(nsys)) and shipped[-1] < gpus.cuda:
        problem = Caution if shipped[-1][0] == gpus.cuda[0] else NsyspipeError
        knows = "{}.{}".format(*shipped[-1])
        raise problem(f"the driver is {driver}, and this nsys knows only CUDA {knows}. Install a newer nsys.")
    return driver


def compiler() -> str:
    if os.statvfs(library := agent.build()).f_flag & os.ST_NOEXEC:
        raise NsyspipeError(
            f"the agent cannot be loaded from {library.parent}, which is mounted noexec. Where the server "
            "runs, set XDG_CACHE_HOME to a folder that allows programs (in Docker: `--tmpfs /tmp:exec`)."
        )
    return "the agent builds"


def may_trace(processes: Iterable[Process] = ()) -> str:
    if os.uname().machine != "x86_64":
        raise NsyspipeError("attaching needs x86-64. Use `nsyspipe launch`.")
    traced = False
    for process in processes:
        traced, status = True, read_status(process.pid)
        if (tracer := status.get("TracerPid", "0")) != "0":
            raise NsyspipeError(f"pid {tracer} is tracing pid {process.pid}. End that debugger or sampler.")
        if status.get("State", "").startswith("T"):
            raise NsyspipeError(f"pid {process.pid} is stopped. Let it go on: kill -CONT {process.pid}")
        if any(re.search(r"/libc[.-][^/]* \(deleted\)", file) for file in process.mapped_files()):
            raise NsyspipeError(
                f"the C library was upgraded after pid {process.pid} started. Restart the server."
            )
        try:  # the kernel guards this file exactly as it guards ptrace
            Path(f"/proc/{process.pid}/mem").open("rb").close()
        except OSError as error:
            raise NsyspipeError(f"pid {process.pid} may not be traced. {PTRACE_CURE}") from error
    if not traced:
        privileged = int(read_status(os.getpid())["CapEff"], 16) >> CAP_SYS_PTRACE & 1
        with suppress(OSError):
            scope = int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
            if scope > (2 if privileged else 0):
                raise NsyspipeError(
                    f"kernel.yama.ptrace_scope is {scope}, which forbids attaching. {PTRACE_CURE}"
                )
    return "permitted"


def disk_space(folders: Iterable[Path], needed_bytes: int) -> str:
    free = {folder: shutil.disk_usage(folder).free for folder in map(nearest_existing, folders)}
    fullest = min(free, key=free.__getitem__)
    found = f"{free[fullest] / 1e9:.1f} GB free in {fullest}"
    if free[fullest] < needed_bytes:
        raise NsyspipeError(
            f"{found}, and the capture may need {needed_bytes / 1e9:.1f}. Make room, or record a shorter "
            "window."
        )
    return found
