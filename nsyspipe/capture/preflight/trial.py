"""Doing to a throwaway CUDA process all that attaching will do to the server."""

import os
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nsyspipe.capture.attach import agent, join
from nsyspipe.capture.folders import Owner, make_scratch, owner_of
from nsyspipe.capture.gpus import Gpus
from nsyspipe.capture.processes import Process
from nsyspipe.capture.session import Session
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.nsys import as_user, export

PROGRAM = Path(__file__).with_name("throwaway.py")
KERNEL_NAME = b"nsyspipe_trial"
# A context takes about half a GB, and the server must keep room for its own peaks.
NEEDED_GPU_BYTES = 3 << 29
ANSWER_SECONDS = 30


@dataclass(frozen=True)
class Trial:
    session: Session
    variables: dict[str, str]
    skipped: str | None  # why there was no throwaway process, which says nothing about attaching


class _Throwaway:
    def __init__(self, gpu_uuid: str, owner: Owner) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", PROGRAM.read_text(), gpu_uuid],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            **as_user(owner),
        )

    def answer(self) -> str:
        assert self.process.stdout
        if not select.select([self.process.stdout], [], [], ANSWER_SECONDS)[0]:
            return f"no answer in {ANSWER_SECONDS} s"
        return os.fsdecode(self.process.stdout.readline()).strip() or "it ended"

    def launch_kernel(self) -> str:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        return self.answer()


@contextmanager
def _throwaway(gpus: Gpus, owner: Owner) -> Iterator[_Throwaway | str]:
    """Yields the reason if there can be none."""
    most_free = max(gpus.free_bytes, key=gpus.free_bytes.__getitem__, default=None)
    if most_free is None or gpus.free_bytes[most_free] < NEEDED_GPU_BYTES:
        yield f"no GPU has {NEEDED_GPU_BYTES / 2**30:.1f} GiB free"
        return
    try:
        throwaway = _Throwaway(most_free, owner)
    except OSError as error:
        yield f"the server's user cannot run {sys.executable}: {error.strerror}"
        return
    with throwaway.process:
        try:
            yield throwaway
        finally:
            throwaway.process.kill()


def open_tried_session(nsys: Path, ranks: list[Process], gpus: Gpus) -> Trial:
    with ExitStack() as on_failure, _throwaway(gpus, owner_of(ranks[0])) as throwaway:
        session, variables = join.open_session(nsys, ranks)
        on_failure.callback(join.discard_session, session)
        skipped = throwaway if isinstance(throwaway, str) else throwaway.answer()
        if isinstance(throwaway, _Throwaway) and skipped == "ready":
            try:
                _record(throwaway, session, variables)
            except NsyspipeError as error:
                raise NsyspipeError(
                    f"attaching failed on a throwaway process, so the server was not touched: {error}\n"
                    "Try another version of nsys (NSYSPIPE_NSYS), or restart the server with `nsyspipe "
                    "launch`."
                ) from error
        on_failure.pop_all()
    return Trial(session, variables, None if skipped == "ready" else skipped)


def _record(throwaway: _Throwaway, session: Session, variables: dict[str, str]) -> None:
    pid = throwaway.process.pid
    if failure := agent.load([pid], bool(session.owner)) or join.attach([pid], variables):
        raise NsyspipeError(failure[pid])
    folder = make_scratch(session.temp, session.owner)
    try:
        session.start(folder / "trial", [pid])
        if (said := throwaway.launch_kernel()) != "launched":
            raise NsyspipeError(f"it could launch no more kernels: {said}")
        export(session.stop(), folder / "trial.sqlite", session.nsys)
        if KERNEL_NAME not in (folder / "trial.sqlite").read_bytes():
            raise NsyspipeError("nsys recorded none of its kernels")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
