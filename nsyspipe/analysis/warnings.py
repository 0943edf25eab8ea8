"""Warnings: whatever limits how far the result can be trusted, each with its cure."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import polars as pl

from nsyspipe.analysis.account import Account
from nsyspipe.analysis.ledger.across_ranks import Peers
from nsyspipe.analysis.overhead import DOUBTFUL_EXCESS, most_graph_tracing_ms
from nsyspipe.analysis.steps.kinds import KIND
from nsyspipe.result import NS_PER_MS, Attribution, Notice
from nsyspipe.trace.manifest import Manifest
from nsyspipe.trace.model import OpKind, Trace

FEW_STEPS = 3
LISTED_RANKS = 8
IN_STEP = 1.25  # ranks that work together have steps within this factor
HELD_BACK = 0.3  # of the step: latency between kernels never makes device_gap this large
MISSED_BOUNDARY = 2.5  # times the usual operations: a step with so many is probably several
BATCH_CHANGE = 1.3  # times the fewest tokens
TOO_SHORT = 0.8  # of the kernels' own time: tracing does not slow kernels by more
_TRAINING = r"(?i)backward|_bwd|bwd_|wgrad|dgrad|adam|optimizer"


def about_the_trace(
    trace: Trace, names: pl.DataFrame, peers: Sequence[Peers], accounts: Sequence[Account], manifest: Manifest
) -> Iterator[Notice]:
    yield from trace.notices
    yield from _about_records(trace, accounts)
    busy = [account for account in accounts if account.rank not in manifest.idle_ranks]
    yield from _about_steps(names, busy or accounts)
    if manifest.idle_ranks:
        yield Notice(
            "idle_replicas",
            f"No request reached {_ranks(manifest.idle_ranks)} during the window, so the figures are the "
            "other replicas'.",
        )
    collectives = names.select(((pl.col("line") == "comm") & ~pl.col("pairwise")).any()).item()
    if collectives and len(trace.ranks) == 1:
        yield Notice(
            "comm_wait_unknown",
            "With one rank's trace, waiting for other ranks cannot be told from communicating: comm holds "
            "both. Give the traces of all ranks.",
        )
    elif unmatched := [rank.number for rank, peer in zip(trace.ranks, peers, strict=True) if peer.unmatched]:
        yield Notice(
            "comm_wait_unknown",
            f"The collectives of {_ranks(unmatched)} match no other rank's in time, so comm holds the "
            "waiting too. Give traces that were recorded together.",
        )
    elif any(peer.rough for peer in peers):
        yield Notice(
            "comm_wait_unknown",
            "The files' collectives are too slow to align their clocks on, so the split into comm and "
            "comm_wait is only as good as their wall clocks. Record a machine's ranks in one session.",
        )


def _ranks(numbers: Sequence[int]) -> str:
    listed = ", ".join(map(str, numbers[:LISTED_RANKS])) + (
        f" and {len(numbers) - LISTED_RANKS} more" if len(numbers) > LISTED_RANKS else ""
    )
    return f"rank{'s' * (len(numbers) > 1)} {listed}"


def _having(accounts: Sequence[Account], kind: str, at_least: int = 1) -> list[int]:
    return [account.rank for account in accounts if (account.steps["kind"] == kind).sum() >= at_least]


def _on_any_rank(accounts: Sequence[Account], of_steps: pl.Expr) -> bool:
    return any(account.counted.select(of_steps).item() for account in accounts)


def _about_records(trace: Trace, accounts: Sequence[Account]) -> Iterator[Notice]:
    if any((rank.ops["kind"] == OpKind.GRAPH).any() for rank in trace.ranks):
        yield Notice(
            "graph_level",
            "CUDA graphs were recorded without their kernels, so their time is unexplained. Record with "
            "--cuda-graph-trace=node, as `nsyspipe launch` and `nsyspipe capture` do.",
        )
    if lost := [account.rank for account in accounts if account.damage.lost_launches]:
        count = sum(account.damage.lost_launches for account in accounts)
        yield Notice(
            "lost_kernels",
            f"{count} launches on {_ranks(lost)} have no kernels in the trace. That is lost data, not idle "
            "time: steps that lack more than the others are left out, and any other such gap is unexplained. "
            "Record a shorter window, and stop it while the server launches nothing. If it recurs, the "
            "profiler in those ranks has failed: restart the server.",
        )
    elif partial := _having(accounts, "lost"):
        yield Notice(
            "lost_kernels",
            f"Some steps on {_ranks(partial)} lack kernels or a whole stretch of records. That is lost data, "
            "not a stall, and they are left out. Record a shorter window.",
        )
    repaired = [account.rank for account in accounts if account.damage.repaired]
    if absurd := sorted({*repaired, *_having(accounts, "absurd")}):
        yield Notice(
            "absurd_duration",
            f"A kernel on {_ranks(absurd)} has an absurd duration. If later work on its stream ran "
            "meanwhile, it was given its usual one; otherwise its step is left out.",
        )
    if late := _having(accounts, "late"):
        yield Notice(
            "late_ranks",
            f"The first step of {_ranks(late)} waits in a collective for ranks that began recording later. "
            "It is left out.",
        )
    if alone := _having(accounts, "alone", at_least=FEW_STEPS):
        yield Notice(
            "uneven_windows",
            f"Some steps of {_ranks(alone)} were not recorded on all other ranks, so their waiting is "
            "unknown. They are left out.",
        )


def _about_steps(names: pl.DataFrame, accounts: Sequence[Account]) -> Iterator[Notice]:
    stepless = [account.rank for account in accounts if account.counted.is_empty()]
    fewest = min((account.counted.height for account in accounts if account.counted.height), default=0)
    phase = accounts[0].phase
    if not fewest:
        other = "prefill" if phase.decodes else "decode"
        held, cure = f"only {other} steps", f"See them with --phase {other}."
        if not _having(accounts, other):
            held = f"no whole {phase.name} step"
            cure = "Record several, or name them with --step-marker or --step-kernel."
        yield Notice(
            "no_steps",
            f"The window holds {held}, so the figures are totals for the whole window, not for a step. "
            f"{cure}",
        )
    elif stepless:
        yield Notice(
            "ranks_without_steps",
            f"No {phase.name} step was found on {_ranks(stepless)}: left out of the means.",
        )
    if 0 < fewest < FEW_STEPS:
        steps = f"{fewest} whole {phase.name} step{'s' * (fewest > 1)}"
        yield Notice("few_steps", f"The window holds only {steps}. Record a longer one.")
    if names.filter(pl.col("name").str.contains(_TRAINING)).height >= 2:
        yield Notice(
            "training",
            "Backward or optimizer kernels or ranges show that this is training. Any decode step here is "
            "only the unit that repeats.",
        )
    elif (
        fewest
        and phase.decodes
        and any(a.damage.has_many_rows and a.method == "kernel sequence" for a in accounts)
    ):
        yield Notice(
            "maybe_prefill",
            "The steps taken for decode work on hundreds of tokens, outside CUDA graphs. Unless the batch is "
            "that large, the window holds only prefill, training or other work: record while a server "
            "decodes.",
        )
    means = [account.step_ms for account in accounts if account.counted.height]
    if means and max(means) > IN_STEP * min(means):
        yield Notice(
            "ranks_disagree",
            f"The ranks' steps last from {min(means):.2f} to {max(means):.2f} ms, so they do not work in "
            "step and their mean says little. Read each rank's row.",
        )
    if crowded := [
        account.rank for account in accounts if account.ledger["device_gap"] > HELD_BACK * account.step_ms
    ]:
        yield Notice(
            "gpu_held_back",
            f"Launched work often waits for the GPU on {_ranks(crowded)} (device_gap). Look for other "
            "processes on that GPU, and for streams that wait for other ranks.",
        )
    if _on_any_rank(accounts, pl.col("ops").max() > MISSED_BOUNDARY * pl.col("ops").median()):
        yield Notice(
            "uneven_steps",
            "Some steps have several times the operations of the others, so markers or boundaries may "
            "be missing and the mean too high. Trust p50, or name the steps with --step-kernel.",
        )
    if phase.decodes and _on_any_rank(
        accounts, pl.col("token_growth").max() > BATCH_CHANGE * pl.col("token_growth").min()
    ):
        yield Notice(
            "batch_changed",
            "The decode steps differ in their kernels' sizes, as when the batch size changes. The figures "
            "are means over all of them: `--by batch` gives each its own.",
        )


def about_times(result: Attribution, accounts: Sequence[Account], manifest: Manifest) -> Iterator[Notice]:
    """Time that the ledger leaves out or puts down to the profiler, although it may be the server's."""
    if users := manifest.other_gpu_users:
        who = ", ".join(f"pid {user.pid}" if user.pid else "another process" for user in users)
        yield Notice(
            "gpu_shared",
            f"The server's GPU was also busy with {who}. Taking turns lengthens the kernels themselves, so "
            "every figure here may be too large. Stop that work, or move it to another GPU, and capture "
            "again.",
        )
    if not result.step_count:
        return
    if _lacks_attention(result):
        yield Notice(
            "no_attention",
            "What repeats here has no attention kernels, so it is probably no language model and no decode "
            "step.",
        )
    is_pause = (KIND == "idle") & (pl.col("idle_ns") > 0) & KIND.shift(-1).ne_missing("prefill")
    pauses = max((account.steps.filter(is_pause)["idle_ns"] for account in accounts), key=len)
    if pauses.len():
        yield Notice(
            "idle_or_stall",
            f"Pauses of {fmean(pauses) / NS_PER_MS:.0f} ms, {pauses.len()} in all, were taken for "
            "waits for requests and left out, since no prefill could show whether a new request followed. If "
            "requests were running, they are stalls: capture under nsyspipe's own load to find out.",
        )
    launch_ms = result.host_gap["graph_launch"]
    if launch_ms > most_graph_tracing_ms(result.operations):
        yield Notice(
            "slow_graph_launch",
            f"The GPU waits {launch_ms:.2f} ms a step inside graph launches, more than tracing explains. If "
            "the untraced step is as slow, look for a starved CPU (`nsyspipe audit`), another thread in the "
            "driver, or graphs that are rebuilt.",
        )
    measured_ms, computing_ms = result.measured_ms, result.busy_ms - result.collectives_ms
    if measured_ms and measured_ms < TOO_SHORT * computing_ms:
        yield Notice(
            "measured_too_short",
            f"The kernels alone take {computing_ms:.2f} ms, so the measured {measured_ms:.2f} ms is not this "
            "step's and the difference is not the profiler's. Measure at the same batch and context. With "
            "speculative decoding, multiply the time a token by the tokens a step.",
        )
    elif result.excess_ms > DOUBTFUL_EXCESS * result.step_ms:
        yield Notice(
            "more_than_tracing",
            f"The traced step exceeds the measured one by {result.excess_ms:.2f} ms more than tracing can "
            "cost, and the findings keep that time. Either the window had more pauses or another load, or "
            "the measured step is a median or a time a token. Give the mean step at the same load.",
        )


def _lacks_attention(result: Attribution) -> bool:
    """Attention may also be plain matrix products around a softmax, or kernels that no rule knows."""
    calls = sum(
        kernel.calls
        for kernel in result.kernels
        if kernel.category in ("attention", "unexplained") or "softmax" in kernel.name.lower()
    )
    return calls < min(2, result.layers or 0)
