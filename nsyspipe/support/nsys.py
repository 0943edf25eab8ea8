"""Finding the nsys program, running it, and exporting its reports."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nsyspipe.errors import NsyspipeError
from nsyspipe.support.files import replacing

# Where NVIDIA's installers, and the copy inside Nsight Compute, put it without adding it to PATH.
USUAL_PLACES = (
    "opt/nvidia/nsight-systems*/*/target-linux-*/nsys",
    "usr/local/cuda*/nsight-systems*/target-linux-*/nsys",
    "opt/nvidia/nsight-compute/*/host/target-linux-*/nsys",
    "usr/local/cuda*/nsight-compute*/host/target-linux-*/nsys",
)
MAX_OUTPUT_BYTES = 4 << 20
WITH_PYTHON_STACKS = "--include-blobs=true"  # those of `nsys --python-sampling`
EXPORT_BASE_SECONDS = 120
EXPORT_SECONDS_PER_MB = 10


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if it ran out of time
    output: str

    @property
    def last_words(self) -> str:
        lines = [line.strip() for line in self.output.splitlines() if line.strip() and "%" not in line]
        return "no answer in time" if self.status is None else " ".join(lines[-3:]) or "no message"


def find_nsys() -> Path:
    if named := os.environ.get("NSYSPIPE_NSYS"):
        if found := shutil.which(Path(named).expanduser()):
            return Path(found).resolve()
        raise NsyspipeError(f"NSYSPIPE_NSYS is {named}, which is not a program. Set it to the path of nsys.")
    if found := shutil.which("nsys"):
        return Path(found).resolve()
    for pattern in USUAL_PLACES:
        if installed := list(Path("/").glob(pattern)):
            return max(installed, key=lambda path: [int(n) for n in re.findall(r"\d+", str(path))])
    raise NsyspipeError(
        "nsys was not found. Install Nsight Systems and put nsys on PATH, or its path in NSYSPIPE_NSYS."
    )


class Command:
    """One running nsys command, out of reach of the terminal's signals, and killed if it outlives its block.

    Its output goes to a file, because nsys can leave an agent behind that would hold a pipe open for ever.
    """

    def __init__(
        self,
        nsys: Path,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        owner: tuple[int, int] | None = None,
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # nsys writes its own environment into the report, and ours holds the server's keys.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("NSYSPIPE_")}
        try:
            self.process = subprocess.Popen(
                [nsys, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env={**inherited, **(environment or {})},
                start_new_session=True,
                umask=0o077,
                **as_user(owner),
            )
        except OSError as error:
            self._log.close()
            raise NsyspipeError(f"cannot run {nsys}: {error.strerror}. Set NSYSPIPE_NSYS.") from error

    def __enter__(self) -> "Command":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self._log.close()

    def output(self) -> str:
        return os.fsdecode(os.pread(self._log.fileno(), MAX_OUTPUT_BYTES, 0))

    def wait_until(self, happened: Callable[[], bool], seconds: float) -> bool:
        """Whether that happened, or the command ended, in time."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and not happened():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def finish(self, seconds: float) -> Outcome:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return Outcome(self.process.returncode, self.output())


def as_user(owner: tuple[int, int] | None) -> dict[str, Any]:
    """Popen's arguments for running as another user and group, with the groups that give access to GPUs."""
    if owner is None:
        return {}
    import pwd  # which Windows lacks, and reading a trace works there

    groups = []
    with suppress(KeyError):
        groups = os.getgrouplist(pwd.getpwuid(owner[0]).pw_name, owner[1])
    return {"user": owner[0], "group": owner[1], "extra_groups": groups, "cwd": "/"}


def run_nsys(nsys: Path, arguments: Sequence[str], seconds: float) -> Outcome:
    with Command(nsys, arguments) as command:
        return command.finish(seconds)


def export(report: Path, target: Path, nsys: Path | None = None) -> None:
    """Write `report` as sqlite. A failed export can leave a valid, empty file: hence the temporary name."""
    try:
        seconds = EXPORT_BASE_SECONDS + EXPORT_SECONDS_PER_MB * report.stat().st_size / 1e6
    except OSError as error:
        raise NsyspipeError(f"cannot read {report}: {error.strerror}. Check the path.") from error
    nsys = nsys or find_nsys()
    # An nsys that is killed leaves a journal, and one that Ctrl-C orphans writes on. Both go with the folder.
    with replacing(target, 0o600) as partial, ExitStack() as tidy:
        folder = partial.with_suffix(".export").absolute()
        tidy.callback(shutil.rmtree, folder, ignore_errors=True)  # first, as Ctrl-C may follow the mkdir
        folder.mkdir(0o700)
        written = folder / "export.sqlite"
        command = ["export", "-t", "sqlite", "-f", "true", "-q", "true", "-o", str(written)]
        outcome = run_nsys(nsys, [*command, WITH_PYTHON_STACKS, str(report.absolute())], seconds)
        if outcome.status != 0 and WITH_PYTHON_STACKS in outcome.output:  # an nsys without that flag
            outcome = run_nsys(nsys, [*command, str(report.absolute())], seconds)
        if outcome.status != 0 or not (written.exists() and written.stat().st_size):
            raise NsyspipeError(
                f"{nsys} could not export {report}: {outcome.last_words}\n"
                "The report is cut short, the disk is full, or a newer nsys recorded it: "
                "copy it again, make room, or set NSYSPIPE_NSYS to an nsys at least as new."
            )
        written.chmod(0o600)
        written.replace(partial)
