"""Exports of `.nsys-rep` reports, kept so that each report is exported once."""

import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nsyspipe.errors import NsyspipeError
from nsyspipe.support import nsys
from nsyspipe.support.cache import cache_folder
from nsyspipe.trace.content import plain_file, read_head

MAX_CACHE_BYTES = 8 << 30
MAX_UNUSED_SECONDS = 30 * 86_400


@contextmanager
def exported(report: Path) -> Iterator[Path]:
    with report.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with _cache_folder() as folder:
        export = folder / f"{digest[:32]}.sqlite"
        if not export.exists():
            _export(report, export)
        # Only the access time: a changed modification time would look like a writer to another reader.
        os.utime(export, ns=(time.time_ns(), export.stat().st_mtime_ns))
        _evict(folder, export)
        yield export


@contextmanager
def _cache_folder() -> Iterator[Path]:
    """A read-only home gets a temporary one."""
    try:
        folder = cache_folder("exports")
    except NsyspipeError:
        with tempfile.TemporaryDirectory(prefix="nsyspipe-") as temporary:
            yield Path(temporary)
    else:
        yield folder


def _export(report: Path, target: Path) -> None:
    version = re.search(rb"Report (\d+)@(\d+)", read_head(report))
    recorder = f"nsys {int(version[1])}.{int(version[2])}" if version else "nsys"
    with plain_file(report, ".nsys-rep") as plain:
        try:
            nsys.export(plain, target)
        except NsyspipeError as error:
            raise NsyspipeError(
                f"{report} is a report of {recorder} and must be exported. {error}"
            ) from error


def _evict(folder: Path, in_use: Path) -> None:
    """Remove the exports that were used longest ago, until the rest fit."""
    with suppress(FileNotFoundError):  # another process is evicting too
        entries = sorted(((p.stat(), p) for p in folder.iterdir()), key=lambda entry: -entry[0].st_atime_ns)
        total = 0
        for status, path in entries:
            total += status.st_size
            stale = time.time() - status.st_atime > MAX_UNUSED_SECONDS
            if path != in_use and (stale or (total > MAX_CACHE_BYTES and path.suffix == ".sqlite")):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)  # a killed export leaves a folder
