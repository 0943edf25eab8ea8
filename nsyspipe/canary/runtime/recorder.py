"""Keeps the steps that were launched, and logs each once the device has checked it."""

import itertools
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from .findings import from_evidence
from .log import Log
from .scanner import CAPACITY, RECORDED, TICK, UNCHANGED, WRITES_SEEN, Place
from .summary import VIOLATIONS
from .watch import Watch

MAX_FINDINGS = 1000
PROGRESS_EVERY_S = 1.0
# Clean steps are logged this many at a time, which costs the server less than one by one.
CLEAN_STEPS = 16
# A watched step has three ticks, for the scans before its replay, after it, and after its eager run.
PHASES = ("between", "replay", "eager")


@dataclass(slots=True)
class Step:
    number: int
    batch_size: int
    unwatched_before: int
    tick: int  # its first
    since_step: int  # the first that the scan before its replay covers: an earlier one, with stripes
    gap_checked: bool
    places_before: list[list[Place]]  # by watch
    places: list[list[Place]]
    all_declared: list[bool]  # all of the pool was declared for this replay
    compared: list[dict[str, Any]] | None = None
    slots_compared: bool = False


class Recorder:
    def __init__(self, log: Log, watches: list[Watch]) -> None:
        self._log, self._watches = log, watches
        self.pending: deque[Step] = deque()
        self.full = False
        self.findings = self.steps = self.skipped = 0
        self.host_ms: deque[float] = deque(maxlen=1001)
        self.gpu_ms: deque[float] = deque(maxlen=1001)
        self._gaps = self._compared = self._writes = self._unchanged = 0
        self._batch_sizes: Counter[int] = Counter()
        self._pools = [name for watch in watches for name in watch.names]
        self._places: Counter[Place] = Counter()
        self._logged, self._logged_at = (0, 0, True), 0.0
        # Whether the log holds every step that has begun. If not, a crash would take findings with it.
        self._settled = True

    def begin_step(self) -> None:
        if self._settled:
            self._settled = False
            self.log_progress()

    def settle(self, always: bool = False) -> None:
        """To be called only between steps."""
        self._settled = not self.pending
        self.log_progress(always)

    def is_due(self) -> bool:
        """A finding must be logged at once, since the server may be about to crash."""
        for watch in self._watches:
            if watch.scanner.published[RECORDED]:
                return True
        return len(self.pending) >= CLEAN_STEPS or not self.steps or self.pending[-1].compared is not None

    def collect(self) -> None:
        """Log what the device has finished. It reads host memory only, so any thread may call it."""
        if not self.pending:
            return
        published = [watch.scanner.published for watch in self._watches]
        # The tick comes first, so that the other counters are no older.
        done = min(counters[TICK] for counters in published)
        counters = list(zip(*published, strict=True))
        has_evidence = any(counters[RECORDED])
        self._writes, self._unchanged = sum(counters[WRITES_SEEN]), sum(counters[UNCHANGED])
        while self.pending:
            step = self.pending[0]
            if self.full:
                self.pending.clear()
            elif step.tick + (1 if step.compared is None else 2) <= done:
                self._judge(self.pending.popleft(), has_evidence)
            else:
                break
        if time.monotonic() - self._logged_at > PROGRESS_EVERY_S:
            self.log_progress()

    def _judge(self, step: Step, has_evidence: bool) -> None:
        earlier = self.findings
        self.steps += 1
        self._gaps += step.gap_checked
        self._compared += step.slots_compared
        self._batch_sizes[step.batch_size] += 1
        named: dict[tuple[str, int, int | None], str] = {}
        for position, watch in enumerate(self._watches):
            if not step.all_declared[position]:
                self._places.update(step.places[position])
            if not has_evidence:
                continue
            evidence = watch.scanner.take_evidence(step.tick + 2)
            for tick, rows in itertools.groupby(evidence, key=lambda row: row.tick):
                places = (step.places_before if tick == step.tick else step.places)[position]
                found = from_evidence(watch.layout, places, list(rows))
                for finding in itertools.islice(found, MAX_FINDINGS):
                    named[_place(finding)] = finding["verdict"]
                    self._report(step, PHASES[tick - step.tick], finding)
            self.full |= watch.scanner.read == CAPACITY
        for finding in (step.compared or [])[:MAX_FINDINGS]:
            # A write that is missing also differs from the eager one.
            if _place(finding) not in named:
                named[_place(finding)] = finding["verdict"]
                self._report(step, "replay", finding)
        if named and not earlier:
            (name, layer, slot), verdict = min(named.items(), key=lambda item: VIOLATIONS.index(item[1]))
            self._log.say(
                f"VIOLATION ({verdict}) at step {step.number}: pool {name}, layer {layer}, slot {slot}"
            )
        self.full |= self.findings >= MAX_FINDINGS

    def _report(self, step: Step, where: str, finding: dict[str, Any]) -> None:
        self._log.write(
            "finding",
            step=step.number,
            batch_size=step.batch_size,
            where=where,
            since_step=step.since_step if where == "between" else step.number,
            unwatched_before=step.unwatched_before,
            **finding,
        )
        self.findings += 1

    def log_progress(self, always: bool = False) -> None:
        state = (self.steps, self.skipped, self._settled)
        if self._logged == state and not always:
            return
        self._logged, self._logged_at = state, time.monotonic()
        self._log.write(
            "progress",
            steps=self.steps,
            skipped=self.skipped,
            settled=self._settled,
            gaps=self._gaps,
            compared=self._compared,
            writes=self._writes,
            unchanged=self._unchanged,
            batch_sizes=_by_text(self._batch_sizes),
            layers={
                name: _by_text(
                    {layer: steps for (pool, layer), steps in self._places.items() if pool == name}
                )
                for name in self._pools
            },
            host_ms=_median(self.host_ms),
            gpu_ms=_median(self.gpu_ms),
        )


def _place(finding: dict[str, Any]) -> tuple[str, int, int | None]:
    return finding["pool"], finding["layer"], finding["slot"]


def _by_text(counts: dict[int, int]) -> dict[str, int]:
    return {str(key): counts[key] for key in sorted(counts)}


def _median(values: deque[float]) -> float | None:
    return round(sorted(values)[len(values) // 2], 4) if values else None
