"""Which existing files an output may replace. Checked before the work, which can take a while.

A shell pattern, as in `--html *.sqlite`, makes the first match the output. So it is not enough to protect the
inputs: an output replaces only an empty file, or one of its own kind.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from nsyspipe.errors import NsyspipeError
from nsyspipe.support.files import read_json_object


def check_page(page: Path, inputs: Iterable[Path | None]) -> None:
    if os.path.realpath(page) in (os.path.realpath(path) for path in inputs if path):
        raise NsyspipeError(f"--html {page} is also an input. Name another file.")
    if not _may_write(page, lambda: page.suffix in (".html", ".htm")):
        raise NsyspipeError(f"--html would replace {page}, which is not a page. Name an .html file.")


def check_bench_output(path: Path) -> None:
    def is_bench_result() -> bool:
        try:
            return read_json_object(path).get("kind") == "bench"
        except NsyspipeError:
            return False

    if not _may_write(path, is_bench_result):
        raise NsyspipeError(
            f"--output would replace {path}, which is no benchmark result. Name another file."
        )


def check_export(path: Path) -> None:
    from nsyspipe.report.chrome_trace import OPENING
    from nsyspipe.trace.content import open_content

    def is_export() -> bool:
        with open_content(path) as file:
            return file.read(len(OPENING)) == OPENING.encode()

    if not _may_write(path, is_export):
        raise NsyspipeError(
            f"--output would replace {path}, which `export` did not write. Name another file."
        )


def _may_write(path: Path, is_same_kind: Callable[[], bool]) -> bool:
    try:
        if not path.parent.is_dir():
            raise NsyspipeError(f"cannot write {path}: there is no folder {path.parent}.")
        return not path.exists() or (path.is_file() and (not path.stat().st_size or is_same_kind()))
    except OSError as error:
        raise NsyspipeError(f"cannot write {path}: {error.strerror}.") from error
