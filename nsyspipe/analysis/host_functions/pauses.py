"""Rare long pauses, found in the order of the samples.

A run is a stretch of samples that all do work below one function. It is a pause if it
1. lasts at least MIN_MS and MIN_SAMPLES;
2. is at least RARITY times that function's time in a mean step, so that most steps cannot have one;
3. is too long to be chance, as samples that all happen to hit a function that fills most of each step.
   Several such runs are less likely to be chance than one.
The outermost functions are tried first. A pause then goes to the deepest function that holds most of it,
unless that one only runs the model's layers, as in a prefill.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from nsyspipe.analysis.host_functions.stacks import WORKING, Reading
from nsyspipe.trace.samples import Frame

MIN_MS = 8.0  # the kernel may take a thread's core away for a few ms
MIN_COLLECTION_MS = 20  # a full collection of a server's heap takes longer, and a noisy host's hiccup less
MIN_SAMPLES = 6
RARITY = 4
MAX_CHANCE = 1e-4  # of one function showing such a run; hundreds of functions are tried
MOST_WITNESSES = 4  # more runs add no certainty, since samples are not quite independent
CALLEE_SHARE = 0.7  # the rest may be the usual work on either side of the pause
STILL_SHARE = 0.9  # not 1, since a sampler that does not pause its target misreads a few stacks

Function = tuple[str, str]  # file and name


def function_of(frame: Frame) -> Function:
    return frame.file, frame.function


@dataclass(frozen=True)
class Run:
    frame: Frame
    samples: list[int]  # positions in the order
    still: bool  # the stack did not move


def find_pauses(order: Sequence[Reading], interval_ms: float, steps: float) -> list[Run]:
    hits: dict[tuple[int, Function], list[int]] = defaultdict(list)
    for position, reading in enumerate(order):
        for depth, frame in enumerate(reading.owners):
            hits[depth, function_of(frame)].append(position)
    taken: set[int] = set()
    pauses = []
    for (depth, _), positions in sorted(hits.items()):
        working = [p for p in positions if order[p].activity in WORKING and p not in taken]
        shortest = max(MIN_SAMPLES, MIN_MS / interval_ms, RARITY * len(working) / steps)
        share = len(positions) / len(order)
        runs = [run for run in _runs(working) if len(run) >= max(MIN_SAMPLES, shortest / 2)]
        longest = sorted((len(run) for run in runs if len(run) >= shortest), reverse=True)
        sure = [n for count, n in enumerate(longest, 1) if len(order) * share**n <= _rare(count)]
        # Pauses of one length get unlike numbers of samples, so some fall short of the tests above.
        for run in runs if sure else []:
            if len(run) >= min(sure) / 2:
                taken.update(run)
                if pause := _narrowed(order, run, depth):
                    pauses.append(pause)
    return pauses


def _rare(count: int) -> float:
    """The most runs that chance may be expected to give, if `count` of them are to rule it out."""
    return float(MAX_CHANCE ** (1 / min(count, MOST_WITNESSES)))


def _narrowed(order: Sequence[Reading], run: list[int], depth: int) -> Run | None:
    while callees := Counter(function_of(f) for p in run for f in order[p].owners[depth + 1 : depth + 2]):
        ((callee, count),) = callees.most_common(1)
        if count < CALLEE_SHARE * len(run):
            break
        depth += 1
        run = [p for p in run if callee in map(function_of, order[p].owners[depth : depth + 1])]
    if 2 * sum(order[position].outside_model > depth for position in run) > len(run):
        return None
    ((frame, _),) = Counter(order[position].owners[depth] for position in run).most_common(1)
    ((_, alike),) = Counter(order[position] for position in run).most_common(1)
    return Run(frame, run, alike >= STILL_SHARE * len(run))


def _runs(positions: list[int]) -> Iterator[list[int]]:
    for _, run in groupby(enumerate(positions), key=lambda pair: pair[1] - pair[0]):
        yield [position for _, position in run]


def automatic_collections(pauses: Sequence[Run], interval_ms: float, queued_ms: float) -> list[Run]:
    """The pauses that are Python's own garbage collection, which has no frame.

    It starts wherever an allocation happens to cross its threshold, holds that line still, and takes about as
    long each time. So it shows as still pauses of like length that keep changing their function.
    So do waits for a core, which `queued_ms` tells apart.
    """
    still = sorted((run for run in pauses if run.still), key=lambda run: len(run.samples))
    scattered = _scattered(still)
    typical = len(scattered[len(scattered) // 2].samples) if scattered else 0
    # Among themselves, since many short pauses elsewhere make one function's few long ones look scattered.
    alike = _scattered([run for run in still if typical / 2 <= len(run.samples) <= typical * 2])
    total_ms = sum(len(run.samples) for run in alike) * interval_ms
    is_collector = len(alike) > 1 and typical * interval_ms >= MIN_COLLECTION_MS and queued_ms < total_ms / 2
    return alike if is_collector else []


def _scattered(runs: list[Run]) -> list[Run]:
    """Without those of any function that has many of them."""
    counts = Counter(function_of(run.frame) for run in runs)
    return [run for run in runs if counts[function_of(run.frame)] <= max(1, len(runs) / 4)]
