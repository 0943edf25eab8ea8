"""Which files the paths that a user names stand for."""

import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from nsyspipe.errors import NsyspipeError
from nsyspipe.trace.content import ACCEPTED
from nsyspipe.trace.manifest import FILE_NAME, Manifest, read_manifest
from nsyspipe.trace.nodes import is_copy, joined, node_folder
from nsyspipe.trace.readers import READERS
from nsyspipe.trace.samples import FILE_NAME as SAMPLES_NAME

CAPTURE_FILES = (FILE_NAME, SAMPLES_NAME)  # beside the traces
_TRACE_SUFFIXES = [
    suffix + packed for reader in READERS for suffix in reader.suffixes for packed in ("", ".gz", ".xz")
]
COPYING_SECONDS = 2  # files that were copied together are that close in age, in any order
_LAST_SUFFIX = "|".join(suffix.rpartition(".")[2] for reader in READERS for suffix in reader.suffixes)


@dataclass(frozen=True)
class Source:
    path: Path
    expected: bool  # to be a trace, so that the user should hear if it is none
    captured: bool  # its folder is the capture that made it
    node: int | None = None  # as the manifest's ranks count them, if several nodes are read
    older_export: Path | None = None  # of the same name as this report, and perhaps of an earlier one


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise NsyspipeError(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise NsyspipeError(
            f"cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error


def find_sources(paths: Sequence[Path]) -> tuple[list[Source], Manifest | None]:
    if not paths:
        raise NsyspipeError(f"no trace was named. {ACCEPTED}")
    sources: list[Source] = []
    manifests: dict[Path, Manifest] = {}
    for path in _with_other_nodes(paths):
        with reading(path):
            mode = path.stat().st_mode
            if stat.S_ISDIR(mode):
                folder, manifest = path, read_manifest(path)
                sources += _in_folder(path, manifest)
            elif stat.S_ISREG(mode):
                folder, manifest = path.parent, _manifest_that_lists(path)
                sources.append(Source(path, expected=path.name not in CAPTURE_FILES, captured=bool(manifest)))
            else:
                raise NsyspipeError(f"{path} is a pipe or a device. Save the trace to a file first.")
        if manifest:
            manifests[folder.resolve()] = manifest
    copied = _copied_captures(manifests)
    folders = [folder for folder in manifests if folder not in copied]
    folders.sort(key=lambda folder: (manifests[folder].node, not manifests[folder].measured_ms))
    # A copy's traces are known by their content, and the first of two is kept.
    sources = sorted(_without_copies(sources), key=lambda source: source.path.parent.resolve() in copied)
    if len(folders) > 1:
        nodes = {folder: node for node, folder in enumerate(folders)}
        sources = [replace(source, node=nodes.get(source.path.parent.resolve())) for source in sources]
    return sources, joined([manifests[folder] for folder in folders]) if folders else None


def _copied_captures(manifests: dict[Path, Manifest]) -> set[Path]:
    folders = sorted(manifests, key=lambda folder: len(manifests[folder].ranks))
    return {later for one, later in combinations(folders, 2) if is_copy(manifests[later], of=manifests[one])}


def _with_other_nodes(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        yield path
        with reading(path):
            manifest = read_manifest(path) if path.is_dir() else None
            others = [node_folder(path, node) for node in range(1, manifest.nodes if manifest else 0)]
            yield from (folder for folder in others if (folder / FILE_NAME).is_file())


def _stem(name: str) -> str:
    return re.sub(rf"(\.({_LAST_SUFFIX}))?(\.gz|\.xz)?$", "", name, count=1)


def _manifest_that_lists(path: Path) -> Manifest | None:
    try:
        manifest = read_manifest(path.parent)
    except NsyspipeError:
        # Many programs write a manifest.json. A broken one matters only if it speaks of this trace.
        with reading(path.parent / FILE_NAME), (path.parent / FILE_NAME).open(errors="replace") as file:
            if f'"{path.name}"' in file.read(1 << 20):
                raise
        return None
    return manifest if manifest and _stem(path.name) in map(_stem, manifest.traces) else None


def _in_folder(folder: Path, manifest: Manifest | None) -> list[Source]:
    files = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")]
    files.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))
    if manifest and manifest.traces:
        # By stem: the user may have compressed an export, or kept only its report.
        listed = set(map(_stem, manifest.traces))
        files = [path for path in files if _stem(path.name) in listed]
    if not files:
        raise NsyspipeError(f"{folder} holds no trace. {ACCEPTED}")
    return [Source(path, _named_as_trace(path.name), bool(manifest)) for path in files]


def _named_as_trace(name: str) -> bool:
    return name.endswith(tuple(_TRACE_SUFFIXES)) or bool(re.search(r"-trace-.*rank-\d", name))


def _one_of(copies: list[Source]) -> Source:
    """Of `a.nsys-rep`, `a.sqlite` and `a.sqlite.xz`, the quickest to read, unless the report is newer.

    A capture's export always wins: only it is cut to the window.
    """
    order = [*_TRACE_SUFFIXES, ".json"]
    best = max(copies, key=lambda source: [source.path.name.endswith(suffix) for suffix in order])
    report = next((source for source in copies if ".nsys-rep" in source.path.suffixes), best)
    if report is best or ".sqlite" not in best.path.suffixes or best.captured:
        return best
    with reading(report.path):
        is_newer = report.path.stat().st_mtime > best.path.stat().st_mtime + COPYING_SECONDS
    return replace(report, older_export=best.path) if is_newer else best


def _without_copies(sources: list[Source]) -> list[Source]:
    copies: dict[tuple[Path, str], list[Source]] = {}
    for source in sources:
        copies.setdefault((source.path.parent.resolve(), _stem(source.path.name)), []).append(source)
    kept = list(map(_one_of, copies.values()))
    # A server may leave a merge of its ranks' files beside them.
    merged = [source for source in kept if re.match(r"merged-.*\.trace\.json", source.path.name)]
    ranks_are_here = any("-TP-" in source.path.name for source in kept)
    return [source for source in kept if not (ranks_are_here and source in merged)]
