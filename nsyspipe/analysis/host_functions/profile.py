"""From Python samples to ms a step for each function."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import polars as pl

from nsyspipe.analysis.host_functions.pauses import (
    Function,
    Run,
    automatic_collections,
    find_pauses,
    function_of,
)
from nsyspipe.analysis.host_functions.result import GARBAGE_COLLECTION, HostFunction, HostProfile, Pause
from nsyspipe.analysis.host_functions.stacks import (
    WORKING,
    Activity,
    Reading,
    bare_name,
    is_result_wait,
    read_stack,
)
from nsyspipe.analysis.intervals import inside, position_in
from nsyspipe.analysis.operations import MAY_BLOCK
from nsyspipe.trace.model import CallKind, Rank, Trace
from nsyspipe.trace.samples import Frame, Samples

MAX_FUNCTIONS = 20
MIN_SAMPLES = 3  # fewer may be misread stacks
# An idle scheduler's loop also calls what a busy one does, between its visits to the idle function.
IDLE_GAP_MS = 20
# A wait below this share of the step does not displace the scheduler's regular one as the cause.
MIN_WAIT_SHARE = 0.02

_COLLECTOR = Frame(GARBAGE_COLLECTION, "", 0)


def profile_host(
    trace: Trace, steps: Mapping[int, pl.DataFrame], step_ms: float, rank: int | None = None
) -> HostProfile:
    """Each function gets its time in the process where it takes longest, since the others wait for that one.

    `steps` has the start_ns and end_ns of each rank's steps, for samples that were taken during the trace.
    `step_ms` is for those taken before it, if they do not know their step. `rank` leaves the others out.
    """
    ranks = {each.number: each for each in trace.ranks}
    profiles = []
    for samples in trace.samples:
        if rank is None or samples.rank == rank:
            own = ranks.get(samples.rank if samples.rank is not None else -1)
            profiles.append(
                _profile(samples, own, trace.names, steps.get(own.number) if own else None, step_ms)
            )
    slowest: dict[tuple[str | None, str, int | None], HostFunction] = {}
    for profile in profiles:
        # Methods of several classes can share a name and a file, so they are told apart by their order.
        seen: Counter[tuple[str | None, str]] = Counter()
        for function in profile.functions:
            name = function.file, function.function
            key = (*name, seen[name])
            seen[name] += 1
            slowest[key] = max(slowest.get(key, function), function, key=_ms)
    syncs = [profile.sync for profile in profiles if profile.sync]
    return HostProfile(
        tuple(sorted(slowest.values(), key=_ms, reverse=True)[:MAX_FUNCTIONS]),
        max((profile.stall for profile in profiles if profile.stall), key=_ms, default=None),
        max((p.pause for p in profiles if p.pause), key=lambda pause: pause.function.ms, default=None),
        _culprit(syncs, step_ms),
        any(profile.traced for profile in profiles),
    )


def functions_at(trace: Trace, rank: Rank, spans: pl.DataFrame) -> pl.Series:
    """For each span, the function in which most of its samples are; null where it has none.

    The spans are in order and do not overlap.
    """
    found = pl.repeat(None, spans.height, dtype=pl.String, eager=True)
    for samples in trace.samples:
        if samples.rank == rank.number and samples.times_ns:
            readings = (read_stack(tuple(samples.frames[i] for i in each), True) for each in samples.stacks)
            names = [bare_name(_owner(reading)) if reading.owners else None for reading in readings]
            times = pl.Series(samples.times_ns, dtype=pl.Int64)
            span = position_in(spans["start_ns"], times)
            commonest = (
                pl.DataFrame({"span": span, "name": pl.Series(names, dtype=pl.String).gather(samples.order)})
                .filter(times < spans["end_ns"].gather(span))
                .drop_nulls()
                .group_by("span")
                .agg(pl.col("name").mode().min())
            )
            found.scatter(commonest["span"], commonest["name"])
    return found


def _ms(function: HostFunction) -> float:
    return function.ms


def _profile(
    samples: Samples, rank: Rank | None, names: pl.Series, steps: pl.DataFrame | None, step_ms: float
) -> HostProfile:
    reads_back = rank is None or _reads_back(rank, names)
    readings = [read_stack(tuple(samples.frames[i] for i in stack), reads_back) for stack in samples.stacks]
    order = [readings[stack] for stack in samples.order]
    if samples.times_ns is None:
        order = _without_idle(order, samples.interval_ms)
        gpu_idle = [True] * len(order)
        step_ms, unread = samples.step_ms or step_ms, samples.failed / max(1, len(samples.order))
    elif rank and steps is not None and steps.height:
        order, gpu_idle = _within_steps(order, pl.Series(samples.times_ns, dtype=pl.Int64), rank, steps)
        step_ms, unread = float((steps["end_ns"] - steps["start_ns"]).sum()) / steps.height / 1e6, 0.0
    else:
        return HostProfile()
    if not order or step_ms <= 0:
        return HostProfile()
    # Reads fail mostly in short calls. Leaving their time out would make every long function look larger.
    step_count = len(order) * (1 + unread) * samples.interval_ms / step_ms
    sample_ms = samples.interval_ms / step_count

    pauses = find_pauses(order, samples.interval_ms, step_count)
    # Only py-spy's samples come with what tells a collection from a lost core or a long call of C code.
    untraced = pauses if samples.times_ns is None else []
    called = {i for i, reading in enumerate(order) if reading.activity is Activity.GARBAGE_COLLECTION}
    uncalled = [run for run in untraced if called.isdisjoint(run.samples)]
    collections = automatic_collections(uncalled, samples.interval_ms, samples.queued_ms)
    owners = {i: _owner(reading) for i, reading in enumerate(order) if reading.owners}
    for run in collections:
        owners |= dict.fromkeys(run.samples, _COLLECTOR)
    paused = {i for run in pauses for i in run.samples}
    working = [i for i in owners if order[i].activity in WORKING]
    stalls = _tally((owners[i] for i in working if gpu_idle[i] and i not in paused), sample_ms)
    waits = _tally((owners[i] for i in owners if order[i].activity is Activity.GPU_WAIT), sample_ms)
    return HostProfile(
        tuple(_tally((owners[i] for i in working), sample_ms)),
        stalls[0] if stalls else None,
        _costliest(pauses, owners, samples, sample_ms),
        _culprit(waits, step_ms),
        traced=samples.times_ns is not None,
    )


def _owner(reading: Reading) -> Frame:
    frame = reading.owners[-1]
    collecting = reading.activity is Activity.GARBAGE_COLLECTION
    return Frame(GARBAGE_COLLECTION, frame.file, frame.line) if collecting else frame


def _tally(frames: Iterable[Frame], sample_ms: float) -> list[HostFunction]:
    lines: dict[Function, Counter[Frame]] = defaultdict(Counter)
    for frame in frames:
        lines[function_of(frame)][frame] += 1
    functions = [
        HostFunction(bare_name(frame), frame.file or None, frame.line or None, counts.total() * sample_ms)
        for counts in lines.values()
        if counts.total() >= MIN_SAMPLES
        for frame, _ in counts.most_common(1)
    ]
    return sorted(functions, key=_ms, reverse=True)


def _costliest(
    pauses: Sequence[Run], owners: Mapping[int, Frame], samples: Samples, sample_ms: float
) -> Pause | None:
    groups: dict[Function, list[tuple[Frame, Run]]] = defaultdict(list)
    for run in pauses:
        ((innermost, _),) = Counter(owners[i] for i in run.samples).most_common(1)
        frame = innermost if innermost.function == GARBAGE_COLLECTION else run.frame
        groups[function_of(frame)].append((frame, run))
    found = []
    for runs in groups.values():
        frames = [frame for frame, run in runs for _ in run.samples]
        # A process without a core stands still, and a sampler without one catches up in a burst of samples.
        # Both look like a pause in whatever function was running.
        if len(frames) * samples.interval_ms <= samples.queued_ms:
            continue
        (function,) = _tally(frames, sample_ms)
        unexplained = len(runs) == 1 and runs[0][1].still and function.function != GARBAGE_COLLECTION
        mean_ms = len(frames) * samples.interval_ms / len(runs)
        found.append(Pause(function, len(runs), mean_ms, unexplained and samples.times_ns is None))
    return max(found, key=lambda pause: pause.function.ms, default=None)


def _culprit(waits: Sequence[HostFunction], step_ms: float) -> HostFunction | None:
    """With overlap, the wait for the last step's result only takes up what time the others leave."""

    def avoidable(wait: HostFunction) -> bool:
        return wait.ms >= MIN_WAIT_SHARE * step_ms and not is_result_wait(
            Frame(wait.function, wait.file or "", 0)
        )

    return max(waits, key=lambda wait: (avoidable(wait), wait.ms), default=None)


def _reads_back(rank: Rank, names: pl.Series) -> bool:
    """Reading a GPU tensor from Python synchronizes its stream, or makes a blocking copy."""
    called = names.gather(rank.calls["name_id"].unique())
    return called.is_empty() or called.str.contains("StreamSynchronize|Memcpy(WithStream|DtoH)?$").any()


def _without_idle(order: list[Reading], interval_ms: float) -> list[Reading]:
    idle = [i for i, reading in enumerate(order) if reading.activity is Activity.IDLE]
    dropped = set(idle)
    for before, after in pairwise(idle):
        if (after - before) * interval_ms <= IDLE_GAP_MS:
            dropped.update(range(before, after))
    return [reading for i, reading in enumerate(order) if i not in dropped]


def _within_steps(
    order: list[Reading], times: pl.Series, rank: Rank, steps: pl.DataFrame
) -> tuple[list[Reading], list[bool]]:
    """The samples that lie in steps, and whether the GPU was idle. The trace shows which were waits."""
    calls = rank.calls.filter(pl.col("thread") == pl.col("thread").mode().min())
    blocked = inside(times, calls.filter(MAY_BLOCK))
    # Tracing a graph's nodes is most of its launch, so that is the profiler's time and no function's work.
    tracing = inside(times, calls.filter(pl.col("kind") == CallKind.GRAPH_LAUNCH))
    shown = dict.fromkeys(tracing.arg_true(), Activity.OTHER_WAIT) | dict.fromkeys(
        blocked.arg_true(), Activity.GPU_WAIT
    )
    kept = inside(times, steps).arg_true()
    return (
        [replace(order[i], activity=shown[i]) if i in shown else order[i] for i in kept],
        (~inside(times, rank.ops)).gather(kept).to_list(),
    )
