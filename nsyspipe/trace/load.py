"""From the paths that a user names to one Trace."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from nsyspipe.errors import NsyspipeError
from nsyspipe.result import Notice
from nsyspipe.trace.content import ACCEPTED, NotATraceError
from nsyspipe.trace.manifest import Manifest
from nsyspipe.trace.model import Rank, Trace
from nsyspipe.trace.ranks import Assignment, assign_ranks, clocks, numbered_samples
from nsyspipe.trace.readers import reader_for
from nsyspipe.trace.recording import DAY_NS, NoKernelsError, Recording
from nsyspipe.trace.samples import FILE_NAME as SAMPLES_NAME
from nsyspipe.trace.samples import read_samples
from nsyspipe.trace.sources import Source, find_sources, reading

Outcome = Recording | NotATraceError | NoKernelsError
MapFiles = Callable[[Callable[[Source], Outcome], list[Source]], Iterable[Outcome]]


def load(paths: Sequence[Path], map_files: MapFiles = map) -> tuple[Trace, Manifest | None]:
    """`map_files` is where a cluster can read the files side by side."""
    recordings, manifest, notices = read_all(paths, map_files)
    assignment = assign_ranks(recordings, manifest)
    used = [
        recordings[slot.file].names.filter(pl.col("id").is_in(slot.worker.name_ids))["name"]
        for slot in assignment.slots.values()
        if slot.worker
    ]
    names = pl.concat(used).unique().sort()
    servers = [manifest.server if manifest else None, *(recording.server for recording in recordings)]
    notices = [*assignment.notices, *notices, *(notice for r in recordings for notice in r.notices)]
    ranks = _ranks(recordings, assignment, names)
    samples = tuple(
        replace(each, times_ns=[time + shift for time in each.times_ns]) if each.times_ns else each
        for own, shift in zip(numbered_samples(recordings, assignment), _shifts(recordings), strict=True)
        for each in own
    )
    server = next(filter(None, servers), None)
    return Trace(names, ranks, assignment.expected, server, _merged_by_id(notices), samples), manifest


def read_all(
    paths: Sequence[Path], map_files: MapFiles = map
) -> tuple[list[Recording], Manifest | None, list[Notice]]:
    sources, manifest = find_sources(paths)
    outcomes = list(map_files(_read_source, sources))
    recordings = _each_once([outcome for outcome in outcomes if isinstance(outcome, Recording)])
    errors = [
        outcome
        for source, outcome in zip(sources, outcomes, strict=True)
        if isinstance(outcome, NoKernelsError) or (isinstance(outcome, NotATraceError) and source.expected)
    ]
    errors.sort(key=lambda error: not isinstance(error, NoKernelsError))
    if not recordings:
        raise errors[0] if errors else NsyspipeError(f"{paths[0]} holds no trace. {ACCEPTED}")
    notices = [
        Notice("missing_ranks" if isinstance(error, NoKernelsError) else "skipped_file", f"Skipped: {error}")
        for error in errors
    ]
    for folder in dict.fromkeys(source.path.parent for source in sources if source.captured):
        try:
            recordings = _with_captured_samples(recordings, folder)
        except NsyspipeError as error:
            notices.append(Notice("skipped_file", f"Skipped: {error}"))
    return recordings, manifest, notices


def _with_captured_samples(recordings: list[Recording], folder: Path) -> list[Recording]:
    """They replace any that the traces hold, which a profiler has slowed."""
    own = [file for file, recording in enumerate(recordings) if recording.path.parent == folder]
    if not own or not (folder / SAMPLES_NAME).is_file():
        return recordings
    files = {worker.pid: file for file in own for worker in recordings[file].workers}
    samples = read_samples(folder / SAMPLES_NAME)
    return [
        replace(recording, samples=tuple(s for s in samples if files.get(s.pid, own[0]) == file))
        if file in own
        else recording
        for file, recording in enumerate(recordings)
    ]


def _each_once(recordings: list[Recording]) -> list[Recording]:
    """Without copies under other names. A scrubbed one may lack processes, and have gained rank numbers."""
    workers = [
        {
            (r.origin_ns, w.pid, w.device, w.ops.height, w.ops["start_ns"][0], w.ops["end_ns"][-1]): w.number
            for w in r.workers
        }
        for r in recordings
    ]

    def is_copy(one: int, of: int) -> bool:
        return all(
            key in workers[of] and len({number, workers[of][key]} - {None}) < 2
            for key, number in workers[one].items()
        )

    kept: list[int] = []
    for file in sorted(range(len(recordings)), key=lambda file: -len(workers[file])):
        if not any(is_copy(file, other) for other in kept):
            kept.append(file)
    return [recordings[file] for file in sorted(kept)]


def _read_source(source: Source) -> Outcome:
    notices = []
    try:
        outcome = read_file(source.path)
    except NsyspipeError as error:
        if not source.older_export:
            raise
        outcome = read_file(source.older_export)
        text = (
            f"{source.older_export.name} was read, but it is older than {source.path.name} and may hold an "
            f"earlier recording. The report could not be read: {error}"
        )
        notices.append(Notice("skipped_file", text))
    if isinstance(outcome, Recording):
        return replace(outcome, node=source.node, notices=(*outcome.notices, *notices))
    return outcome


def read_file(path: Path) -> Outcome:
    logging.getLogger(__name__).info("Reading %s", path.name)
    try:
        with reading(path):
            return reader_for(path).read(path)
    except (NotATraceError, NoKernelsError) as error:
        return error


def _ranks(recordings: list[Recording], assignment: Assignment, names: pl.Series) -> tuple[Rank, ...]:
    clock, shifts = clocks(recordings), _shifts(recordings)
    ranks = []
    for number, slot in assignment.slots.items():
        if not (worker := slot.worker):
            continue
        own = recordings[slot.file].names
        position = names.search_sorted(own["name"])
        changes = [pl.col("name_id").replace_strict(own["id"], position, return_dtype=pl.UInt32)]
        if shifts[slot.file]:
            changes.append(pl.col("start_ns", "end_ns") + shifts[slot.file])
        frames = [frame.with_columns(changes) for frame in (worker.ops, worker.calls, worker.ranges)]
        gpu = replace(worker.gpu, key=f"{slot.file}:{worker.gpu.key}")
        ranks.append(Rank(number, worker.pid, gpu, clock[slot.file], *frames))
    return tuple(ranks)


def _shifts(recordings: list[Recording]) -> list[int]:
    """What to add to each file's times, so that they start near 0 and compare as the wall clocks do."""
    firsts = [min(worker.ops["start_ns"][0] for worker in r.workers) for r in recordings]
    # An export's own times are kept where they can be: they are the ones that Nsight Systems shows.
    zeros = [t if r.host_clock or abs(t) > DAY_NS else 0 for r, t in zip(recordings, firsts, strict=True)]
    zero = min(
        (r.origin_ns + z for r, z in zip(recordings, zeros, strict=True) if r.origin_ns is not None),
        default=0,
    )
    return [-z if r.origin_ns is None else r.origin_ns - zero for r, z in zip(recordings, zeros, strict=True)]


def _merged_by_id(notices: list[Notice]) -> tuple[Notice, ...]:
    """Sixty-four files with the same fault make one warning."""
    groups: dict[str, list[Notice]] = {}
    for notice in notices:
        groups.setdefault(notice.id, []).append(notice)
    return tuple(
        Notice(first.id, f"{first.text} ({len(others)} more like this.)") if others else first
        for first, *others in groups.values()
    )
