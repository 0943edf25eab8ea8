"""Each operator against its own limit."""

from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.report.document import Cell, Section, Table, ms
from nsyspipe.report.summary import LEAST_MS
from nsyspipe.report.wording import operator_name
from nsyspipe.result import Attribution, Operator

_READ_THE_CACHE = ("attention", "indexer")


def operators(result: Attribution, most: int, *, with_floors: bool = False) -> Section | None:
    visible = [each for each in result.operators if each.ms >= LEAST_MS]
    if not (shown := sorted(visible, key=lambda each: -each.ms)[:most]):
        return None
    if most < len(visible) and shown[0].role == "unassigned" and 2 * shown[0].ms > result.busy_ms:
        return None  # too little is known to be worth the room
    columns: dict[str, list[Cell]] = {
        "operator": [operator_name(each.role) for each in shown],
        "ms": [ms(each.ms) for each in shown],
        "floor": [ms(each.floor_ms) if _has_floor(result, each) else "" for each in shown],
        "benchmark": ["" if each.bench_ms is None else ms(each.bench_ms) for each in shown],
        "calls": [f"{each.calls:,.0f}" if each.calls else "" for each in shown],
        "MB a call": [_megabytes(each) if _has_floor(result, each) else "" for each in shown],
        "of its limit": [_share(each) if _has_floor(result, each) else "" for each in shown],
        "kernel": [short_name(each.kernel) for each in shown],
    }
    if not with_floors:
        del columns["floor"]
    columns = {title: cells for title, cells in columns.items() if title == "kernel" or any(cells)}
    table = Table(
        [list(columns), *zip(*columns.values(), strict=True)],
        "<" + ">" * (len(columns) - 2) + "~",
        [f"operator {each.role}" for each in shown],
    )
    some = f": the largest {len(shown)} of {len(visible)}" * (len(shown) < len(visible))
    return Section(f"Operators{some}", [table])


def _has_floor(result: Attribution, operator: Operator) -> bool:
    """An assumed context is the least possible, which would make attention look far slower than it is."""
    is_assumed = result.floor and "context" in result.floor.assumed and operator.role in _READ_THE_CACHE
    return bool(operator.efficiency and operator.calls and not is_assumed)


def _megabytes(operator: Operator) -> str:
    size = operator.bytes / operator.calls / 1e6
    if size < 0.005:
        return "<0.01"
    return f"{size:,.{0 if size >= 9.95 else 1 if size >= 0.995 else 2}f}"


def _share(operator: Operator) -> str:
    share = operator.efficiency or 0
    return f"{share:.0%}" if share >= 0.005 else "<1%"
