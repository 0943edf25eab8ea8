"""The untraced step of other people's traffic, from the server's own counters. No request is added.

The counters are read ten times a second. What a replica did between two readings is an interval:

    readings   |      |      |      |      |      |
    steps       d d d  d d d  d PPPP d d d  d d d
                 cut   decode  mixed decode decode

The first is left out, since it may reach back to the attach. The step is the mean over the others, less
their prefills. The server only bounds a prefill's time from above, so the steps around one count as no
quicker than those of the intervals without. If there are too few such intervals, the mean keeps the prefills,
and is marked as such.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from statistics import fmean

from nsyspipe.capture.load.measurement import PARTS, Measurement, spread
from nsyspipe.capture.server.live import Server
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.routes import Counters

POLL_S = 0.1
COUNT_POLL_S = 0.025  # a fast server takes ten steps meanwhile
MIN_S = 2  # long enough to meet a stall that comes once a second
PREFER_DECODE_S = 4  # then a mean with prefills in it will do
MAX_S = 10
MIN_STEPS, MIN_INTERVALS = 20, 3


@dataclass(frozen=True)
class Interval:
    steps: float
    step_ms: float
    tokens_per_step: float
    running: float
    has_prefill: bool
    prefill_ms: float = 0


def measure_traffic(server: Server, goes_on: Callable[[], bool] = lambda: True) -> Measurement:
    """Raises NsyspipeError, with the reason, if the step cannot be measured."""
    began, readings = time.monotonic(), [server.counters()]
    if not any(replica.totals for replica in readings[0]):
        raise NsyspipeError(server.type.no_step_counters if server.control else "no HTTP port was found")
    while True:
        time.sleep(POLL_S)
        readings.append(server.counters())
        elapsed, measured = time.monotonic() - began, step_from(readings, server.decode_node)
        is_last = elapsed >= MAX_S or not goes_on()
        if measured and (is_last or elapsed >= (PREFER_DECODE_S if measured.includes_prefill else MIN_S)):
            return measured
        if is_last:
            raise NsyspipeError(f"the server's counters showed too few decode steps in {elapsed:.0f} s")


def step_from(readings: Sequence[Sequence[Counters]], decode_node: bool = False) -> Measurement | None:
    """`readings` are in order of time, and each has all replicas. None if they hold too few steps."""
    whole = [reading for reading in readings if len(reading) == len(readings[0])]
    replicas = [_intervals(replica)[1:] for replica in zip(*whole, strict=True)]
    used = [interval for replica in replicas for interval in replica]
    if not _are_enough(used):
        return None
    decoding = [interval for interval in used if decode_node or not interval.has_prefill]
    includes_prefill = not _are_enough(decoding)
    if not includes_prefill and not decode_node:
        usual_ms = _joined(decoding).step_ms
        used = [interval for replica in replicas for interval in _without_prefills(replica, usual_ms)]
    mean = _joined(used)
    edges = sorted({len(used) * part // PARTS for part in range(PARTS + 1)})
    return Measurement(
        step_ms=mean.step_ms,
        token_ms=mean.step_ms / mean.tokens_per_step,
        tokens_per_step=mean.tokens_per_step,
        batch=max(1, round(mean.running)),
        context=None,
        spread_ms=spread([_joined(used[start:end]).step_ms for start, end in pairwise(edges)]),
        includes_prefill=includes_prefill,
    )


def _are_enough(intervals: Sequence[Interval]) -> bool:
    return len(intervals) >= MIN_INTERVALS and sum(each.steps for each in intervals) >= MIN_STEPS


def _without_prefills(intervals: Sequence[Interval], usual_ms: float) -> list[Interval]:
    """Dropping the intervals with a prefill would also drop any slow steps that follow each new request."""
    runs = [list(run) for _, run in groupby(intervals, lambda interval: interval.has_prefill)]
    kept: list[Interval] = []
    for run in runs:
        if not run[0].has_prefill:
            kept += run
        # A prefill is counted when it ends, and never if it is aborted or redoes a preempted request.
        elif run is not runs[-1] and (both := _joined(run)).prefill_ms > 0:
            kept.append(replace(both, step_ms=max(usual_ms, both.step_ms - both.prefill_ms / both.steps)))
    return kept


def _joined(intervals: Sequence[Interval]) -> Interval:
    steps = sum(each.steps for each in intervals)
    return Interval(
        steps,
        sum(each.steps * each.step_ms for each in intervals) / steps,
        sum(each.steps * each.tokens_per_step for each in intervals) / steps,
        sum(each.steps * each.running for each in intervals) / steps,
        any(each.has_prefill for each in intervals),
        sum(each.prefill_ms for each in intervals),
    )


def _intervals(replica: Sequence[Counters]) -> list[Interval]:
    found = []
    counted = [(reading.running, reading.totals) for reading in replica if reading.totals]
    # A reading in which no step was added is no boundary: servers publish only now and then.
    moved = counted[:1] + [after for before, after in pairwise(counted) if after[1].steps != before[1].steps]
    for (ran, before), (runs, after) in pairwise(moved):
        growth = [new - old for old, new in zip(before[:4], after[:4], strict=True)]
        if all(0 < value < float("inf") for value in growth):
            steps, request_steps, request_seconds, tokens = growth
            # A long prompt is counted when its last chunk ends. Until then it runs and gives no token.
            prefill_ms = 1000 * ((after.prefill_seconds or 0) - (before.prefill_seconds or 0))
            has_prefill = after.prefill_seconds is not None and (
                prefill_ms > 0 or request_steps < runs * steps
            )
            step_ms, running = 1000 * request_seconds / request_steps, (ran + runs) / 2
            found.append(Interval(steps, step_ms, tokens / request_steps, running, has_prefill, prefill_ms))
    return found


def await_steps(server: Server, steps: int, limit_s: float) -> None:
    """Until a replica has decoded for so many steps, or the time is up. Slow answers do not prolong it."""
    deadline, readings = time.monotonic() + limit_s, []
    while (left := deadline - time.monotonic()) > 0:
        if reading := server.counters(timeout_s=left):
            readings.append(reading)
        if any(_least_steps(replica) >= steps for replica in zip(*readings, strict=False)):
            return
        time.sleep(max(0, min(deadline - time.monotonic(), COUNT_POLL_S)))


def _least_steps(replica: Sequence[Counters]) -> float:
    """Its own count can be too high: where vLLM has several API servers, each counts the same step."""
    totals = [each.totals for each in replica if each.totals]
    if not totals:
        return 0
    first, last, most_running = totals[0], totals[-1], max(1, *(each.running for each in replica))
    return min(last.steps - first.steps, (last.request_steps - first.request_steps) / most_running)


def running_on_a_replica(replicas: Sequence[Counters], own_requests: int = 0) -> float:
    """The mean over the replicas that have any. A counter may lag behind the `own_requests` of each."""
    return max(fmean([replica.running for replica in replicas if replica.running] or [0]), own_requests)


def idle_replicas(readings: Sequence[Sequence[Counters]]) -> set[int]:
    """Those that had no request at any reading, and took no step between them, while another did."""
    if len(readings) < 2:
        return set()
    replicas = list(zip(*readings, strict=False))
    idle = {
        number
        for number, each in enumerate(replicas)
        if all(not now.running and _requests_served(now) == _requests_served(each[0]) for now in each)
    }
    return idle if len(idle) < len(replicas) else set()


def _requests_served(replica: Counters) -> float | None:
    """Not its steps: an idle replica that shares experts with a busy one runs empty ones."""
    return replica.totals.request_steps if replica.totals else None
