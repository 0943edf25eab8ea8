"""CUPTI, the library through which every profiler sees the GPU. It takes one client in a process."""

import os
import re
from array import array
from pathlib import Path

Version = tuple[int, int]

DIRECTIVES_VARIABLE = "NSYS_CONFIG_DIRECTIVES"
# See window_limit.py. The directives are undocumented, and PyTorch notes that older CUPTIs crash if they are
# unloaded under CUDA graphs. So they are given only where they have been tried.
RESET_EACH_WINDOW = "CuptiFinalizeOnStop=true;CuptiSubscribeOnStart=true"
RESET_TRIED_WITH = (13, 0)
# CUPTI takes 2 s to turn its counters for managed memory off, in each stop and while the ranks are held.
NO_MANAGED_MEMORY = "CUPTIDisableUVMCollection=true"
MAX_DRIVER_DATA_BYTES = 16 << 20


def shipped_with(nsys: Path) -> list[Version]:
    """Empty if `nsys` is a wrapper script, which tells nothing."""
    found = (
        re.fullmatch(r"libcupti[\w-]*\.so\.(\d+)\.(\d+)", file.name) for file in nsys.parent.glob("lib*")
    )
    return sorted((int(match[1]), int(match[2])) for match in found if match)


def picked_by(nsys: Path, driver: Version | None) -> Version | None:
    return max(
        (version for version in shipped_with(nsys) if not driver or version[0] <= driver[0]), default=None
    )


def launch_directives(nsys: Path, driver: Version | None) -> dict[str, str]:
    """The variable for `nsyspipe launch`. An attach needs CUPTI from the start: see agent.c."""
    reset = RESET_EACH_WINDOW if picked_by(nsys, driver) == RESET_TRIED_WITH else None
    directives = (os.getenv(DIRECTIVES_VARIABLE), NO_MANAGED_MEMORY, reset)
    return {DIRECTIVES_VARIABLE: ";".join(filter(None, directives))}


def client_of(pid: int) -> Path | None:
    """The copy of CUPTI that is in use, if any. Raises OSError without the right to trace the process.

    PyTorch always maps a copy, so that proves nothing. But the driver's data points into one only while it
    has a client.
    """
    copies: list[tuple[range, str]] = []
    driver_data: list[range] = []
    previous = ""
    for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines():
        addresses, permissions, *rest = line.split(maxsplit=5)
        span, file = range(*(int(address, 16) for address in addresses.split("-"))), "".join(rest[3:])
        if "/libcupti" in file:
            copies.append((span, file))
        # Zeroed data lies in the nameless mapping that follows the library.
        if permissions.startswith("rw") and "/libcuda.so" in (file or previous):
            driver_data.append(span[:MAX_DRIVER_DATA_BYTES])
        previous = file
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        words = {word for s in driver_data for word in array("Q", os.pread(memory.fileno(), len(s), s.start))}
    return next((Path(file) for span, file in copies if any(word in span for word in words)), None)
