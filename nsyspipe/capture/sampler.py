"""Sample a server's Python stacks with py-spy, which reads the processes' memory and never pauses them."""

import json
import linecache
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from nsyspipe.audit.checks import Unknown
from nsyspipe.audit.host import Host
from nsyspipe.audit.ranks import cpu_quotas
from nsyspipe.capture.processes import cpu_seconds
from nsyspipe.errors import NsyspipeError
from nsyspipe.trace.samples import BUILT_IN, Frame, Samples, Stack, samples_of, short_path, variety

RATE_HZ = 1000
MAX_SECONDS = 30  # py-spy then stops by itself, even if the capture has been killed
START_SECONDS = STOP_SECONDS = 10
# A sampler that waits for a core runs when its target sleeps, and so sees too little of its target's work.
CORES_A_SAMPLER = 0.5
MAX_QUEUED_SHARE = 0.1
MIN_RATE_SHARE = 0.25
# A read fails if the stack changes under it: some 10% do with CUDA graphs, and 45% without. That takes
# samples from short calls only.
MAX_FAILED_SHARE = 0.75
LOAD_CHECK_SECONDS = 0.2
INSTALL_PY_SPY = "Install it with: pip install py-spy"

# py-spy cannot see functions that are written in C without pausing its target. These matter, so they are
# taken from the source line that was running. The line itself is not kept.
_C_CALLS = {
    r"\bgc\.collect\(": "gc.collect",
    r"\.synchronize\(": "synchronize",
    r"\.item\(\)": "Tensor.item",
    r"\.tolist\(\)": "Tensor.tolist",
    r"\.cpu\(\)|\.to\((device=)?.cpu.\)": "Tensor.cpu",
    r"\.(recv(_multipart)?|poll|wait|sched_yield)\(": "wait",
}


@dataclass
class Sampled:
    """The lists are filled in when the sampling ends."""

    running: bool = False
    samples: list[Samples] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why a process, or every one, has no samples


@contextmanager
def sampling(ranks: Mapping[int, int | None]) -> Iterator[Sampled]:
    """Sample while the block runs. `ranks` has a rank's number, or None, for each pid. Nothing here fails."""
    sampled = Sampled()
    failures: dict[int, str] = {}
    with ExitStack() as cleanup:
        try:
            program = find_py_spy()
            check_spare_cores(ranks)
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nsyspipe-")))
            spies = [cleanup.enter_context(_PySpy(program, pid, folder)) for pid in ranks]
        except (NsyspipeError, OSError) as error:
            sampled.problems.append(str(error))
            spies = []
        deadline = time.monotonic() + START_SECONDS
        while not all([spy.has_started() for spy in spies]) and time.monotonic() < deadline:  # noqa: C419
            time.sleep(0.005)
        sampled.running = any(spy.running for spy in spies)
        yield sampled
        for spy in spies:
            spy.stop()
        for spy in spies:
            try:
                sampled.samples.append(replace(spy.samples(), rank=ranks[spy.pid]))
            except NsyspipeError as error:
                failures[spy.pid] = str(error)
    for reason in dict.fromkeys(failures.values()):
        pids = ", ".join(str(pid) for pid in failures if failures[pid] == reason)
        sampled.problems.append(f"pid {pids}: {reason}")


def find_py_spy() -> str:
    # pip puts it in a folder that need not be on PATH.
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("py-spy") or []:
            if file.name == "py-spy" and Path(file.locate()).is_file():
                return str(file.locate())
    if program := shutil.which("py-spy"):
        return program
    raise NsyspipeError(f"py-spy is not installed. {INSTALL_PY_SPY}")


def check_spare_cores(pids: Collection[int]) -> None:
    """The samplers must take no core from the server, and no part of a quota that it shares with us."""
    began, before = time.monotonic(), (sum(map(cpu_seconds, pids)), _idle_seconds())
    time.sleep(LOAD_CHECK_SECONDS)
    after, seconds = (sum(map(cpu_seconds, pids)), _idle_seconds()), time.monotonic() - began
    used, idle = ((now - then) / seconds for then, now in zip(before, after, strict=True))
    spare = min(idle, len(os.sched_getaffinity(0)))
    with suppress(Unknown, OSError, KeyError):
        spare = min([spare, *(quota - used for quota in cpu_quotas(Host(Path("/")), os.getpid()).values())])
    if spare < (needed := CORES_A_SAMPLER * len(pids)):
        raise NsyspipeError(
            f"{max(0, spare):.1f} CPU cores are spare, and unbiased samples need {needed:g}. "
            "Free a core, or raise the container's CPU limit."
        )


def _idle_seconds() -> float:
    """Of all cores together, with the time that they waited for a disk."""
    return sum(map(int, Path("/proc/stat").read_text().split()[4:6])) / os.sysconf("SC_CLK_TCK")


class _PySpy:
    def __init__(self, program: str, pid: int, folder: Path) -> None:
        self.pid = pid
        self._output, self._log = folder / f"{pid}.json", folder / f"{pid}.log"
        self._began: float | None = None
        self._seconds = self._queued = self._target_queued = 0.0
        # With --idle it also samples a thread that sleeps or reads a file, which keeps the GPU waiting too.
        flags = f"--nonblocking --idle --full-filenames --format speedscope -r {RATE_HZ} -d {MAX_SECONDS}"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [program, "record", *flags.split(), "--pid", str(pid), "--output", self._output],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={},
            )

    def __enter__(self) -> "_PySpy":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.wait()

    def has_started(self) -> bool:
        """True also if it has failed."""
        if self._began is None and b"Sampling process" in self._log.read_bytes():
            self._began = time.monotonic()
            self._queued, self._target_queued = _queued_seconds(self._process.pid), _queued_seconds(self.pid)
        return self._began is not None or self._process.poll() is not None

    @property
    def running(self) -> bool:
        return self._began is not None

    def stop(self) -> None:
        if self._began is not None:
            self._queued = _queued_seconds(self._process.pid) - self._queued
            self._target_queued = max(0, _queued_seconds(self.pid) - self._target_queued)
            self._seconds = min(time.monotonic() - self._began, MAX_SECONDS)
        self._process.send_signal(signal.SIGINT)

    def samples(self) -> Samples:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        said = self._log.read_text(errors="replace")
        if not self._seconds or not (errors := re.search(r"Errors: (\d+)", said)):
            raise NsyspipeError(_explained(said))
        try:
            recorded = json.loads(self._output.read_bytes())
            stacks = _driving_thread(recorded, self.pid)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise NsyspipeError(f"py-spy's output cannot be read: {error}.") from error
        due = len(stacks) + int(errors[1])
        if self._queued > MAX_QUEUED_SHARE * self._seconds or due < MIN_RATE_SHARE * RATE_HZ * self._seconds:
            raise NsyspipeError(
                f"py-spy took {due / self._seconds:.0f} of {RATE_HZ} samples a second and waited for a core "
                f"{self._queued / self._seconds:.0%} of the time, so its samples are biased. Free a core."
            )
        if len(stacks) < (1 - MAX_FAILED_SHARE) * due:
            raise NsyspipeError(f"py-spy could read only {len(stacks)} of {due} stacks.")
        samples = samples_of(stacks, self.pid, 1000 * self._seconds / due)
        queued_ms = 1000 * (self._queued + self._target_queued)
        return replace(samples, failed=due - len(stacks), queued_ms=queued_ms)


def _queued_seconds(pid: int) -> float:
    """How long a process's busiest thread has waited for a core. 0 if Linux does not say."""
    threads = [(0, 0)]
    with suppress(OSError, ValueError):
        for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
            running_ns, queued_ns, *_ = map(int, path.read_text().split())
            threads.append((running_ns, queued_ns))
    return max(threads)[1] / 1e9


def _explained(said: str) -> str:
    if re.search(r"(?i)permission denied|not permitted", said):
        return "py-spy may not read its memory. Run as root, or with CAP_SYS_PTRACE."
    error = re.search(r"(?m)^Error: (.*)", said)
    return f"py-spy failed: {error[1]}" if error else "py-spy gave no samples in time."


def _driving_thread(recorded: dict[str, Any], pid: int) -> list[Stack]:
    """`recorded` is in speedscope's format."""
    source = [Frame(f["name"], f.get("file") or "", f.get("line") or 0) for f in recorded["shared"]["frames"]]
    frames = [frame._replace(file=short_path(frame.file)) for frame in source]

    def stack(indexes: tuple[int, ...]) -> Stack:
        return tuple(frames[index] for index in indexes)

    taken = max(
        (list(map(tuple, thread["samples"])) for thread in recorded["profiles"]),
        key=lambda s: variety(map(stack, set(s))),
        default=[],
    )
    whole = {indexes: stack(indexes) + _c_call(source[indexes[-1]], pid) for indexes in set(taken) if indexes}
    return [whole[indexes] for indexes in taken if indexes]


def _c_call(frame: Frame, pid: int) -> Stack:
    name = frame.file
    path = f"/proc/{pid}/{'root' if name.startswith('/') else 'cwd'}/{name}"
    # Unlike Path.is_file, this takes any name, and a misread stack can give any.
    text = linecache.getline(path, frame.line) if os.path.isfile(path) else ""  # noqa: PTH113
    code = text.partition("#")[0]
    return next(
        ((Frame(call, BUILT_IN, 0),) for pattern, call in _C_CALLS.items() if re.search(pattern, code)), ()
    )
