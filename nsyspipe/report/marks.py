"""What a click on a finding, a ledger line or an operator marks on the page's timeline."""

from dataclasses import dataclass

import polars as pl

from nsyspipe.report.summary import finding_name
from nsyspipe.report.wording import operator_name
from nsyspipe.result import KERNEL_LINES, LINES, Attribution, Finding

_LINE, _ROLE = pl.col("line"), pl.col("role")
_HOST_GAP, _COMM = _LINE == "host_gap", _LINE == "comm"
_COMPUTE = _LINE.is_in(KERNEL_LINES)
OF_FINDING = {
    "launch_bound": _HOST_GAP | (_LINE == "launch call"),
    "graph_miss": _HOST_GAP | (_LINE == "launch call"),
    "graph_padding": _COMPUTE,
    "host_sync": _HOST_GAP | (_LINE == "sync call"),
    "host_stall": _HOST_GAP,
    "slow_sampling": _LINE == "sampling",
    "bulk_copy": pl.col("bulk") & ~_COMM & (_LINE != "sampling"),
    "straggler": _COMM | _HOST_GAP,
    "imbalance": _COMM,
    "pipeline_bubble": _COMM,
    "comm_bound": _COMM,
    "tiny_kernels": pl.col("tiny"),
    "below_floor": _COMPUTE & ~pl.col("bulk"),  # copies are `bulk_copy`'s
    "prefill_interference": _COMPUTE | _COMM | _HOST_GAP,
}


@dataclass(frozen=True)
class Mark:
    title: str
    fits: pl.Expr  # on the columns of an activity
    kind: str | None = None  # for a finding: the kind of step in which to look for it


def marks(result: Attribution) -> dict[str, Mark]:
    """By the key that the page's rows carry."""
    found = {f"finding {place}": _of_finding(result, each) for place, each in enumerate(result.findings)}
    for line in LINES:
        found[f"line {line}"] = Mark(line, _COMM if line == "comm_wait" else _LINE == line)
    for operator in result.operators:
        fits = (pl.col("source") == "kernel") & (_ROLE.fill_null("unassigned") == operator.role)
        mark = Mark(operator_name(operator.role), _COMM if operator.role == "comm_wait" else fits)
        found[f"operator {operator.role}"] = mark
    return found


def _of_finding(result: Attribution, finding: Finding) -> Mark:
    kind = "prefill" if finding.id == "prefill_interference" else result.phase
    fits = OF_FINDING.get(finding.id, _COMPUTE)
    if finding.roles:
        fits &= _ROLE.is_in(finding.roles)
    if finding.block:
        fits &= pl.col("block") == finding.block
    return Mark(finding_name(finding), fits, kind)
