"""Each operator's change. Unlike a kernel, an operator stays the same when a setting replaces its kernels."""

from msgspec.structs import asdict

from nsyspipe.analysis.diff import noise
from nsyspipe.analysis.diff.fairness import Runs
from nsyspipe.analysis.diff.figures import Figures
from nsyspipe.analysis.diff.result import OperatorChange
from nsyspipe.analysis.operators.roles import UNASSIGNED
from nsyspipe.analysis.operators.signs import COLLECTIVE_ROLES
from nsyspipe.analysis.operators.table import WAITING
from nsyspipe.result import KERNEL_LINES, Attribution, Operator

MOST_UNASSIGNED = 0.1  # of a run's compute; with more, an operator may change only by losing its role


def operator_changes(figures: Figures, before: Runs, after: Runs) -> list[OperatorChange]:
    """The largest change first. Empty unless every run has its roles."""

    def found(run: Attribution, role: str) -> Operator | None:
        return next((each for each in run.operators if each.role == role), None)

    def amount(run: Attribution, role: str, key: str = "ms") -> float:
        return float(getattr(found(run, role), key, 0.0))

    def has_roles(run: Attribution) -> bool:
        compute_ms = run.busy_ms - run.collectives_ms
        return bool(run.operators) and amount(run, UNASSIGNED) <= MOST_UNASSIGNED * compute_ms

    def compared(role: str) -> OperatorChange:
        waits = role in (WAITING, *COLLECTIVE_ROLES)
        lines = ("comm", WAITING) if waits else KERNEL_LINES
        drift = noise.TRACED_HOST_DRIFT if role == WAITING else noise.KERNEL_DRIFT
        change = figures.of_part(role, lambda run: amount(run, role), lines, drift)
        old, new = (found(runs[-1], role) for runs in (before, after))
        floors = figures.means(lambda run: amount(run, role, "floor_ms"))
        return OperatorChange(
            **asdict(change),
            before_kernel=old.kernel if old else None,
            after_kernel=new.kernel if new else None,
            before_floor_ms=floors[0],
            after_floor_ms=floors[1],
        )

    if not all(map(has_roles, figures.runs)):
        return []
    roles = dict.fromkeys(each.role for run in figures.runs for each in run.operators)
    return sorted(map(compared, roles), key=lambda row: (-abs(row.change_ms), row.name))
