"""Private folders for nsys, which runs as the server's user, the capture's own folder, and its locks."""

import hashlib
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from nsyspipe.capture.processes import Process
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.files import replacing

Owner = tuple[int, int] | None  # a user and a group, where they are not ours


def owner_of(process: Process) -> Owner:
    return None if process.uid == os.geteuid() else (process.uid, process.gid)


def temp_folder(process: Process) -> Path:
    """The server's, because ours may be the login's and vanish with it."""
    named = (ancestor.variable("TMPDIR") or "" for ancestor in process.ancestry())
    return Path(next((path for path in named if path.startswith("/") and Path(path).is_dir()), "/tmp"))


def make_scratch(parent: Path, owner: Owner, prefix: str = "nsyspipe-") -> Path:
    try:
        folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
        if owner:
            os.chown(folder, *owner)
    except OSError as error:
        raise NsyspipeError(f"cannot write to {parent}: {error.strerror}.") from error
    return Path(folder)


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))


def require_unused(folder: Path) -> None:
    """A capture's folder is made only when there is something to put in it, so see now that it can be."""
    existing = nearest_existing(folder)
    try:
        if existing == folder.absolute() and any(folder.iterdir()):
            raise NsyspipeError(f"{folder} is not empty. Give --output a new folder.")
        Path(tempfile.mkdtemp(dir=existing)).rmdir()
    except OSError as error:
        raise NsyspipeError(
            f"cannot write to {existing}: {error.strerror}. Give another --output."
        ) from error


@contextmanager
def _lock(name: str, if_taken: str) -> Iterator[socket.socket]:
    """It holds between users, and the kernel takes it back when its last holder dies."""
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(f"\0nsyspipe.{name}")
        except OSError as error:
            raise NsyspipeError(if_taken) from error
        yield lock


def only_capture_of(pid: int) -> AbstractContextManager[socket.socket]:
    return _lock(
        f"capture.{pid}", "another capture of this server is running, or still stopping. Wait for it."
    )


def only_capture_into(folder: Path) -> AbstractContextManager[object]:
    """A folder stays empty until the window ends, so a second capture would find nothing wrong with it."""
    if sys.platform != "linux":  # a Mac that captures with --host has no such locks
        return nullcontext()
    digest = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()
    return _lock(f"folder.{digest}", f"another capture is writing to {folder}. Give --output a new folder.")


def make_private(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise NsyspipeError(f"cannot make {folder}: {error.strerror}.") from error
    with suppress(PermissionError):  # somebody else's empty folder: the files are private all the same
        folder.chmod(0o700)


def deliver(source: Path, target: Path) -> None:
    """Copy a file into a capture's folder, as a new file of ours."""
    make_private(target.parent)
    with replacing(target, 0o600) as partial:
        shutil.copyfile(source, partial)


def hand_to_sudo_user(folder: Path) -> None:
    """`sudo` is the usual cure for ptrace's restrictions, and its user must be able to read the result."""
    if os.geteuid() == 0 and (uid := os.getenv("SUDO_UID", "")).isdecimal() and folder.is_dir():
        for path in (*folder.rglob("*"), folder):
            with suppress(OSError):
                os.chown(path, int(uid), -1, follow_symlinks=False)
