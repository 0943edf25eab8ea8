"""What tracing adds to a step. No more is put down to the profiler than tracing can cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from nsyspipe.result import Attribution

if TYPE_CHECKING:
    from nsyspipe.analysis.account import Account
    from nsyspipe.analysis.findings.evidence import Evidence, Support

# Tracing a graph's nodes was measured to add 3 us a node to its launch. These allow five times that.
MOST_MS_A_LAUNCH = 1
MOST_MS_A_NODE = 0.015
# Real servers' host code was measured up to 1.8 times slower under nsys, and 2.3 under PyTorch's profiler.
MOST_SLOWDOWN = 2.5
MOST_KERNEL_SLOWDOWN = 0.1  # a share of the time in which the GPU is busy
DOUBTFUL_EXCESS = 0.05  # of the step: less is the drift between the measurement and the window
RECURRING_STEPS = 4  # fewer slow ones may be the window's bad luck


@dataclass(frozen=True)
class Overhead:
    ms: float = 0.0
    # The shares of the host's recurring gaps, and of the device's gaps, that the untraced step has too.
    untraced_host_share: float = 1.0
    untraced_device_share: float = 1.0


def profiler_cost(result: Attribution, accounts: Sequence["Account"]) -> Overhead:
    """The traced step's excess comes off graph launches, then the host's recurring gaps, then device gaps.

    It never comes off a rare pause, which tracing does not cause.
    """
    if not accounts or not result.measured_ms or result.measured_ms >= result.step_ms:
        return Overhead()
    launch_ms = on_critical_path(accounts, lambda evidence: evidence.graph_tracing)
    host_ms = on_critical_path(accounts, lambda evidence: evidence.recurring)
    pause_ms = on_critical_path(accounts, lambda evidence: evidence.pauses)
    device_ms = result.ledger["device_gap"]
    most_ms = min(
        (1 - 1 / MOST_SLOWDOWN) * (result.step_ms - launch_ms - pause_ms),
        host_ms + device_ms + result.unexplained.missing_records + MOST_KERNEL_SLOWDOWN * result.busy_ms,
    )
    ms = min(result.step_ms - result.measured_ms, launch_ms + most_ms)
    # A measured step as short as a replay has left out the steps that miss the graph. A median does that,
    # and so can counters, where those steps follow a prefill.
    replay_ms = fmean(account.evidence.replay_ms or result.step_ms for account in accounts)
    if result.measured_ms < replay_ms:
        ms = min(ms, replay_ms - result.measured_ms)
    left_ms = max(0.0, ms - launch_ms)
    return Overhead(ms, _kept(host_ms, left_ms), _kept(device_ms, max(0.0, left_ms - host_ms)))


def missed_ms(result: Attribution) -> float:
    """The time a step of recurring slow steps that the trace has and the measured step must have left out."""
    slow = result.slow_steps
    if not slow or round(slow.share * result.step_count) < RECURRING_STEPS:
        return 0.0
    ms = min(result.excess_ms, slow.share * sum(slow.excess.values()))
    return ms if ms > DOUBTFUL_EXCESS * result.step_ms else 0.0


def on_critical_path(accounts: Sequence["Account"], part: Callable[["Evidence"], "Support"]) -> float:
    """The mean of the weighted times over all ranks of the groups, those without steps included."""
    ranks = set().union(*(account.group for account in accounts))
    return sum(part(account.evidence).critical_ms for account in accounts) / len(ranks)


def _kept(whole_ms: float, off_ms: float) -> float:
    return max(0.0, 1 - off_ms / whole_ms) if whole_ms > 0 else 1.0


def most_graph_tracing_ms(operations: float) -> float:
    """The most that tracing can add to the graph launches of a step."""
    return MOST_MS_A_LAUNCH + MOST_MS_A_NODE * operations


def graph_tracing_ms(result: Attribution) -> float:
    """Idle time in the launches of graphs that were traced by node, as far as tracing explains it."""
    if result.unexplained.graphs_without_nodes > 0:
        return 0.0
    return min(result.host_gap.get("graph_launch", 0.0), most_graph_tracing_ms(result.operations))
