"""Number the ranks of all files, and tell which files share a clock."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, count

from nsyspipe.errors import NsyspipeError
from nsyspipe.result import Notice
from nsyspipe.trace.manifest import Manifest
from nsyspipe.trace.recording import Recording, Worker
from nsyspipe.trace.samples import Samples

_MAX_LISTED = 16


@dataclass(frozen=True)
class Slot:
    """Where a rank is in the files. `worker` is None if none of its kernels was recorded."""

    file: int
    pid: int
    number: int | None
    worker: Worker | None


@dataclass(frozen=True)
class Assignment:
    slots: dict[int, Slot]  # by rank number, in order
    expected: int | None
    notices: list[Notice]


def clocks(recordings: Sequence[Recording]) -> list[int]:
    """A clock for each file. Files share one only if they show that one host recorded them by its own time.

    nsys counts from each session's start, whose wall time is too coarse to compare collectives by. Where
    PyTorch's files name no host, they show one if each worker has another of the host's GPUs, and the host
    has enough for the whole server.
    """
    devices = [worker.device for recording in recordings for worker in recording.workers]
    one_host = len(set(devices)) == len(devices) and all(
        max(len(devices), r.expected_ranks or 0) <= r.visible_gpus for r in recordings
    )
    keys = [
        (r.host or (one_host and "one host") or file) if r.host_clock else file
        for file, r in enumerate(recordings)
    ]
    return [list(dict.fromkeys(keys)).index(key) for key in keys]


def assign_ranks(recordings: Sequence[Recording], manifest: Manifest | None) -> Assignment:
    """Numbers come from the manifest, else from titles and metadata, else from GPU and pid order."""
    slots = [Slot(file, w.pid, w.number, w) for file, r in enumerate(recordings) for w in r.workers]
    slots += [Slot(file, pid, n, None) for file, r in enumerate(recordings) for pid, n in r.silent.items()]
    notices = _check_windows(recordings)

    # One folder holds one node, or the scrubbed files of all, whose titles settle it if pids repeat.
    by_node = any(r.node is not None for r in recordings)
    ranks = manifest.ranks if manifest else []
    listed = {(process.node if by_node else None, process.pid): process.rank for process in ranks}
    keys = [(recordings[s.file].node, s.pid) for s in slots]
    known = [replace(s, number=listed[key]) for s, key in zip(slots, keys, strict=True) if key in listed]
    if any(s.worker for s in known) and _distinct(known):
        if others := sorted(
            {s.pid for s, key in zip(slots, keys, strict=True) if s.worker and key not in listed}
        ):
            text = f"Processes that are no ranks of the server were left out: pid {_listed(others)}."
            notices.append(Notice("other_processes", text))
        slots = known
    elif not _distinct(slots):
        slots = _numbered_in_order(slots, clocks(recordings))
    by_number = dict(sorted((s.number or 0, s) for s in slots))

    declared = max(len(ranks), *(r.expected_ranks or 0 for r in recordings))
    expected = max(declared, len(by_number)) if declared else max(by_number) + 1
    recorded = {number for number, s in by_number.items() if s.worker}
    accounted = recorded | set(manifest.idle_ranks if manifest else ())
    if len(accounted) < expected:
        numbers = sorted(
            {*by_number, *([r.rank for r in ranks] or range(min(expected, len(recorded) + _MAX_LISTED + 1)))}
        )
        text = (
            f"Only {len(recorded)} of {expected} ranks have kernels in the trace (missing: "
            f"{_listed([n for n in numbers if n not in accounted])}), so a straggler among the others cannot "
            "be seen. Give every rank's file, or capture again."
        )
        notices.append(Notice("missing_ranks", text))
    if manifest and ranks and (read := len({rank.node for rank in ranks})) < manifest.nodes:
        text = (
            f"Of the server's {manifest.nodes} nodes only {read} could be read, so a straggler on another "
            "cannot be seen. Name the capture's folder, with its `node-N` folders in it."
        )
        notices.append(Notice("missing_ranks", text))
    return Assignment(by_number, expected if declared or len(recorded) < expected else None, notices)


def numbered_samples(recordings: Sequence[Recording], assignment: Assignment) -> list[list[Samples]]:
    """Each file's Python samples under their final rank numbers, without those of other programs."""
    numbered = []
    for file, recording in enumerate(recordings):
        own = []
        for samples in recording.samples:
            numbers = [
                n for n, slot in assignment.slots.items() if (slot.file, slot.pid) == (file, samples.pid)
            ]
            if numbers:
                own.append(replace(samples, rank=samples.rank if samples.rank in numbers else numbers[0]))
            elif samples.times_ns is None:  # a capture took them, of a process of its server
                own.append(samples)
        numbered.append(own)
    return numbered


def _numbered_in_order(slots: list[Slot], clock: list[int]) -> list[Slot]:
    """Keep the numbers that the files tell if they agree, and give the others the lowest that are free."""
    # A process without kernels has no known GPU, but servers start their ranks in order.
    by_gpu = all(s.worker for s in slots)
    slots = sorted(slots, key=lambda s: (clock[s.file], s.worker.device if by_gpu and s.worker else 0, s.pid))
    titled = [s for s in slots if s.number is not None]
    if not _distinct(titled):
        return [replace(s, number=number) for number, s in enumerate(slots)]
    taken = {s.number for s in titled}
    free = (number for number in count() if number not in taken)
    return titled + [replace(s, number=next(free)) for s in slots if s.number is None]


def _distinct(slots: list[Slot]) -> bool:
    return len({s.number for s in slots} - {None}) == len(slots)


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:_MAX_LISTED])) + (", ..." if numbers[_MAX_LISTED:] else "")


def _check_windows(recordings: Sequence[Recording]) -> list[Notice]:
    """Files that share no moment come from different captures, or from hosts whose clocks differ."""
    windows = [
        (
            r.origin_ns + min(worker.ops["start_ns"][0] for worker in r.workers),
            r.origin_ns + max(worker.ops["end_ns"][-1] for worker in r.workers),
            r,
        )
        for r in recordings
        if r.origin_ns is not None
    ]
    apart = [(a[2], b[2]) for a, b in combinations(windows, 2) if a[1] < b[0] or b[1] < a[0]]
    for one, other in apart:
        if twice := {w.number for w in one.workers} & {w.number for w in other.workers} - {None}:
            raise NsyspipeError(
                f"{one.path} and {other.path} both hold rank {min(n or 0 for n in twice)}, at "
                "different times, so they are different captures. Name the files of one, or compare them "
                "with `nsyspipe diff`."
            )
    if not apart:
        return []
    text = (
        f"By their clocks, {apart[0][0].path.name} and {apart[0][1].path.name} were recorded at "
        "different times. They are read as ranks of one server; if they are different captures, name the "
        "files of one."
    )
    return [Notice("separate_windows", text)]
