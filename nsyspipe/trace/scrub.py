"""Copy a trace or a capture with only what analysis needs, so that it can be shared."""

import gzip
import lzma
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from nsyspipe.errors import NsyspipeError
from nsyspipe.support.files import replacing
from nsyspipe.trace.load import read_all
from nsyspipe.trace.manifest import Manifest, write_manifest
from nsyspipe.trace.ranks import assign_ranks, clocks, numbered_samples
from nsyspipe.trace.readers import reader_for
from nsyspipe.trace.readers.reader import RankLabels
from nsyspipe.trace.samples import write_samples
from nsyspipe.trace.scrub_manifest import scrubbed_manifest
from nsyspipe.trace.sources import CAPTURE_FILES
from nsyspipe.trace.sweep import sweep_points


class Scrubbed(NamedTuple):
    manifests: int  # that were copied
    left_behind: Manifest | None


def scrub(paths: Sequence[Path], target: Path, *, force: bool = False, as_folder: bool = False) -> Scrubbed:
    """`target` becomes a folder if it is one, for several files, and for a capture if it has no suffix."""
    if os.path.lexists(target):
        _check_replaceable(target, paths, force)
    if points := sweep_points(paths):
        contexts = {sizes.context for _, sizes in points}
        with _new_folder(target) as folder:  # the points' own names may be the user's
            for point, sizes in points:
                name = f"batch-{sizes.batch}" + f"-context-{sizes.context}" * (len(contexts) > 1)
                _write_capture(*_labels([point]), folder / name)
        return Scrubbed(len(points), None)
    labels, manifest = _labels(paths)
    if len(labels) == 1 and not (as_folder or target.is_dir() or (manifest and not target.suffix)):
        _write(*labels.popitem(), target)
        return Scrubbed(0, manifest)
    with _new_folder(target) as folder:
        _write_capture(labels, manifest, folder)
    return Scrubbed(int(bool(manifest)), None)


@contextmanager
def _new_folder(target: Path) -> Iterator[Path]:
    """It takes the place of `target` once it is whole."""
    try:
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as partial:
            (folder := Path(partial, "whole")).mkdir(0o700)
            yield folder
            folder.rename(target)
    except OSError as error:
        raise NsyspipeError(
            f"cannot make the folder {target}: {error.strerror}. Give -o a new name."
        ) from error


def _write_capture(labels: dict[Path, RankLabels], manifest: Manifest | None, folder: Path) -> None:
    """The files of all nodes go into one folder, under names that tell nothing."""
    folder.mkdir(0o700, exist_ok=True)
    names = []
    for index, path in enumerate(labels):
        suffix = reader_for(path).suffixes[0]
        name = f"{index}{suffix}" if len(labels) > 1 else f"trace{suffix.removeprefix('.trace')}"
        names.append(name + ".gz" * name.endswith(".json"))
        _write(path, labels[path], folder / names[-1])
    if not manifest:
        return
    write_manifest(folder, scrubbed_manifest(manifest, names))
    # The copies hold them too. Their own file tells processes by pid, which may repeat between nodes.
    samples = [each for own in labels.values() for each in own.samples if each.times_ns is None]
    if samples and len({rank.node for rank in manifest.ranks}) < 2 and len({p.parent for p in labels}) == 1:
        write_samples(folder, samples)


def _check_replaceable(target: Path, paths: Sequence[Path], force: bool) -> None:
    inputs = [*paths]
    for path in paths:
        inputs += path.iterdir() if path.is_dir() else [path.parent / name for name in CAPTURE_FILES]
    if target.exists() and any(path.exists() and path.samefile(target) for path in inputs):
        raise NsyspipeError(f"{target} is part of the input, which is never changed. Give -o another name.")
    if target.is_dir():
        if any(target.iterdir()):
            raise NsyspipeError(f"the folder {target} is not empty. Give -o a new or empty one.")
        return
    if not target.is_file():
        raise NsyspipeError(f"{target} exists and is not a regular file. Give -o another name.")
    if not force:
        raise NsyspipeError(f"{target} exists. Give -o another name, or --force to replace it.")


def _labels(paths: Sequence[Path]) -> tuple[dict[Path, RankLabels], Manifest | None]:
    recordings, manifest, _ = read_all(paths)
    assignment = assign_ranks(recordings, manifest)
    numbers: list[dict[int, int | None]] = [{} for _ in recordings]
    for number, slot in assignment.slots.items():
        numbers[slot.file][slot.pid] = None if slot.pid in numbers[slot.file] else number
    for process in manifest.ranks if manifest else []:
        if process.rank not in assignment.slots:
            numbers[0].setdefault(process.pid, process.rank)
    labels = {
        recording.path: RankLabels(
            own,
            (manifest.server if manifest else None) or recording.server,
            assignment.expected,
            f"host-{clock}" if len(recordings) > 1 else None,
            samples,
        )
        for recording, own, clock, samples in zip(
            recordings, numbers, clocks(recordings), numbered_samples(recordings, assignment), strict=True
        )
        if own
    }
    return labels, manifest


def _write(path: Path, labels: RankLabels, target: Path) -> None:
    reader = reader_for(path)
    with replacing(target, 0o600) as partial:
        if target.suffix not in (".gz", ".xz"):
            reader.scrub(path, labels, partial)
            return
        with tempfile.NamedTemporaryFile(prefix="nsyspipe-") as plain, partial.open("wb") as file:
            reader.scrub(path, labels, Path(plain.name))
            with (
                gzip.GzipFile("", "wb", 6, file, 0)
                if target.suffix == ".gz"
                else lzma.open(file, "wb", preset=3) as packed
            ):
                shutil.copyfileobj(plain, packed)
