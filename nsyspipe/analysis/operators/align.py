"""The cheapest ways through a graph of states that a sequence of kernels allows, and what they agree on.

This is the forward-backward algorithm with sums of costs. A step repeats its layers, so the same few sets of
states recur: each is worked out once, and a kernel then costs two look-ups.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from nsyspipe.analysis.operators.signs import Kind

# Costs. An alignment is good unless it costs a HINT more than the best.
HINT = 2  # something that servers seldom do
MISFIT = 4  # a kernel of the wrong precision, or too short to have read the matrix
FAULT = 8  # a kernel too many, or one too few
BEAM = 26  # a beginning that costs this much more than the best is given up


class Label(NamedTuple):
    block: str | None  # attention, mlp or head; None outside a pass
    role: str | None
    calls: tuple[tuple[str, float], ...] = ()  # the operators whose work this kernel stands for


class Arc(NamedTuple):
    target: int
    cost: int
    label: Label
    least_ns: float = 0.0


@dataclass
class Graph:
    """State 0 is outside the model, and begins and ends a step."""

    arcs: list[dict[Kind, list[Arc]]] = field(default_factory=list)
    skips: list[list[tuple[int, int]]] = field(default_factory=list)  # (target, cost), without a kernel

    def add_state(self) -> int:
        self.arcs.append({kind: [] for kind in Kind})
        self.skips.append([])
        return len(self.arcs) - 1


Kernel = tuple[Kind, int]  # and how many of the graph's least durations it reaches
Costs = tuple[tuple[int, int], ...]  # (state, cost), the least cost being 0


class _Verdict(NamedTuple):
    remaining: Costs  # from each state of a good alignment to the step's end
    role: str | None  # if all of them agree
    best: dict[int, tuple[int, Label]]  # from each of those states, the cheapest way on


@dataclass(eq=False)
class _Frontier:
    costs: Costs
    after: dict[Kernel, "_Frontier"] = field(default_factory=dict)
    verdicts: dict[tuple[Kernel, Costs], _Verdict] = field(default_factory=dict)


class Aligner:
    def __init__(self, build: Callable[[], Graph]) -> None:
        self._build = build
        self._frontiers: dict[Costs, _Frontier] = {}
        self._moves: dict[tuple[int, Kernel], list[tuple[int, int, Label]]] = {}

    def __reduce__(self) -> tuple[type["Aligner"], tuple[Callable[[], Graph]]]:
        return Aligner, (self._build,)  # what it has learnt is too deeply linked to pickle

    @cached_property
    def _graph(self) -> Graph:
        return self._build()

    @cached_property
    def _least_ns(self) -> list[float]:
        return sorted({arc.least_ns for arcs in self._graph.arcs for each in arcs.values() for arc in each})

    def align(self, kinds: Sequence[Kind], durations_ns: Iterable[int]) -> list[tuple[str | None, Label]]:
        """For each kernel, the role that all good alignments give it, and its label in the best."""
        timed = (Kind.PRODUCT, Kind.FP4_PRODUCT, Kind.UNKNOWN)
        kernels = [
            (kind, bisect_right(self._least_ns, ns) if kind in timed else len(self._least_ns))
            for kind, ns in zip(kinds, durations_ns, strict=True)
        ]
        frontiers = [self._frontier(((0, 0),))]
        for kernel in kernels:
            frontiers.append(frontiers[-1].after.get(kernel) or self._advance(frontiers[-1], kernel))
        remaining = tuple((state, self._reach(state).get(0, BEAM)) for state, _ in frontiers.pop().costs)
        verdicts = []
        for frontier, kernel in zip(reversed(frontiers), reversed(kernels), strict=True):
            verdict = frontier.verdicts.get((kernel, remaining)) or self._judge(frontier, kernel, remaining)
            verdicts.append(verdict)
            remaining = verdict.remaining
        state, found = 0, []
        for verdict in reversed(verdicts):
            state, label = verdict.best[state]
            found.append((verdict.role, label))
        return found

    def _frontier(self, costs: Costs) -> _Frontier:
        return self._frontiers.setdefault(costs, _Frontier(costs))

    def _advance(self, frontier: _Frontier, kernel: Kernel) -> _Frontier:
        reached: dict[int, int] = {}
        for state, so_far in frontier.costs:
            for target, cost, _ in self._moves_from(state, kernel):
                if so_far + cost < reached.get(target, math.inf):
                    reached[target] = so_far + cost
        least = min(reached.values())
        costs = tuple(sorted((state, cost - least) for state, cost in reached.items() if cost < least + BEAM))
        frontier.after[kernel] = self._frontier(costs)
        return frontier.after[kernel]

    def _judge(self, frontier: _Frontier, kernel: Kernel, remaining: Costs) -> _Verdict:
        ahead = dict(remaining)
        ways = [
            (so_far + cost + ahead[target], state, cost + ahead[target], target, label)
            for state, so_far in frontier.costs
            for target, cost, label in self._moves_from(state, kernel)
            if target in ahead
        ]
        ways.sort(key=lambda way: way[0], reverse=True)  # so that a state's cheapest way comes last
        good = [way[1:] for way in ways if way[0] < ways[-1][0] + HINT]
        costs = {state: cost for state, cost, _, _ in good}
        least, roles = min(costs.values()), {label.role for *_, label in good}
        verdict = frontier.verdicts[kernel, remaining] = _Verdict(
            tuple(sorted((state, cost - least) for state, cost in costs.items())),
            roles.pop() if len(roles) == 1 else None,
            {state: (target, label) for state, _, target, label in good},
        )
        return verdict

    def _moves_from(self, state: int, kernel: Kernel) -> list[tuple[int, int, Label]]:
        """Any skips, and then one arc."""
        if (state, kernel) not in self._moves:
            kind, reached = kernel
            too_long = set(self._least_ns[reached:])
            self._moves[state, kernel] = [
                (arc.target, skipped + arc.cost + MISFIT * (arc.least_ns in too_long), arc.label)
                for via, skipped in self._reach(state).items()
                for arc in self._graph.arcs[via][kind]
                if via == state or skipped + arc.cost < BEAM
            ]
        return self._moves[state, kernel]

    def _reach(self, start: int) -> dict[int, int]:
        """The cost of each state that skips alone lead to."""
        reached: dict[int, int] = {}
        queue = [(0, start)]
        while queue:
            cost, state = heapq.heappop(queue)
            if state not in reached and cost < BEAM:
                reached[state] = cost
                for target, more in self._graph.skips[state]:
                    heapq.heappush(queue, (cost + more, target))
        return reached
