"""The way from the measured step down to the floor, as bars."""

from dataclasses import dataclass, field

from nsyspipe.floor.result import Floor
from nsyspipe.report.wording import BLOCK_NAMES, operator_name
from nsyspipe.result import LINES, Attribution

TOP_OPERATORS = 6
_OUTSIDE_BLOCKS = ("host_gap", "device_gap", "comm_wait", "comm")


@dataclass(frozen=True)
class Bar:
    label: str
    colour: str  # a key of the palette
    from_ms: float
    to_ms: float
    is_level: bool = False


@dataclass
class _Descent:
    level_ms: float
    bars: list[Bar] = field(default_factory=list)

    def mark(self, label: str, colour: str = "level") -> None:
        self.bars.append(Bar(label, colour, 0.0, self.level_ms, is_level=True))

    def take(self, label: str, ms: float, colour: str | None = None) -> None:
        if abs(ms) >= 0.0005:
            self.bars.append(Bar(label, colour or label, self.level_ms, self.level_ms - ms))
        self.level_ms -= ms

    def take_largest_first(self, amounts: dict[str, float]) -> None:
        for line in sorted(amounts, key=lambda line: -amounts[line]):
            self.take(line, amounts[line])


def waterfall(result: Attribution) -> list[Bar]:
    """Without a floor, the ledger's lines lead down to zero."""
    has_steps, ledger = result.step_count, result.ledger
    measured_ms = result.measured_ms if has_steps else None
    descent = _Descent(measured_ms or result.step_ms)
    if measured_ms:
        descent.mark("measured step")
        descent.take("outside the trace", result.unexplained.outside_trace, "unexplained")
        descent.take("profiler's cost", -result.overhead_ms, "unexplained")
        descent.take("more than tracing costs", -result.excess_ms, "unexplained")
    descent.mark("traced step" if has_steps else "whole window")
    if not (floor := result.floor) or not has_steps:
        descent.take_largest_first({line: ledger[line] for line in LINES})
        return descent.bars
    idle = {line: ledger[line] for line in _OUTSIDE_BLOCKS}
    descent.take_largest_first(idle | {"unexplained": result.unexplained.missing_records})
    descent.mark("kernels")
    over_floor = _over_their_floors(result, floor)
    for label, ms in over_floor.items():
        descent.take(f"{label} over its floor", ms, "excess")
    rest_ms = descent.level_ms - floor.floor_ms - floor.replicated_ms
    descent.take("other kernels" if over_floor else "kernels over the floor", rest_ms, "excess")
    descent.take("replicated weights", floor.replicated_ms, "excess")
    descent.mark("floor", "floor")
    return descent.bars


def _over_their_floors(result: Attribution, floor: Floor) -> dict[str, float]:
    """The operators that exceed theirs most, or else the blocks. Collectives have their own bars."""
    own = [each for each in result.operators if each.floor_ms and each.bound != "link"]
    if largest := sorted(own, key=lambda each: each.floor_ms - each.ms)[:TOP_OPERATORS]:
        return {operator_name(each.role): each.ms - each.floor_ms for each in largest}
    blocks = {name: ms for name, ms in (result.blocks or {}).items() if name != "other"}
    return {BLOCK_NAMES[name]: ms - floor.blocks_with_replication[name] for name, ms in blocks.items()}
