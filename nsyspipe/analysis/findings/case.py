"""Everything that a finding can draw on, across all ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from statistics import fmean
from typing import TYPE_CHECKING

from nsyspipe.analysis.findings.evidence import Evidence, Support
from nsyspipe.analysis.host_functions.profile import profile_host
from nsyspipe.analysis.host_functions.result import HostProfile
from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.analysis.overhead import Overhead, on_critical_path
from nsyspipe.result import Attribution
from nsyspipe.servers.situation import Situation
from nsyspipe.trace.manifest import Manifest
from nsyspipe.trace.model import Trace

if TYPE_CHECKING:
    from nsyspipe.analysis.account import Account

ONE_RANK_SHARE = 0.8  # a finding names the rank that has this share of its time on all ranks
MIN_SHARE_TO_NAME = 0.25  # a stall names the calls and ranges that hold this share of it


@dataclass(frozen=True)
class Draft:
    """A finding before it has its advice."""

    ms: float  # that a cure would save in each step
    text: str
    rank: int | None = None
    cure: str | None = None  # replaces the detector's general one
    roles: Sequence[str] = ()
    block: str | None = None
    # For the server's choice of cure; see Situation.
    cause: str | None = None
    uncovered_batch: int | None = None
    padded_to: int | None = None


@dataclass
class Case:
    trace: Trace
    manifest: Manifest
    result: Attribution  # all figures, but no findings or warnings yet
    accounts: Sequence["Account"]  # of the ranks that have steps
    overhead: Overhead
    waits_known: bool
    found: dict[str, Draft] = field(default_factory=dict)  # by the detectors that ran earlier

    @property
    def step_ms(self) -> float:
        """Without the profiler's cost."""
        return self.result.step_ms - self.result.overhead_ms

    @property
    def shares_gpu(self) -> bool:
        return len({rank.gpu.key for rank in self.trace.ranks}) < len(self.trace.ranks)

    @property
    def straggler(self) -> int | None:
        return self.found["straggler"].rank if "straggler" in self.found else None

    @property
    def without_straggler(self) -> list["Account"]:
        """Whatever a straggler does beyond the others is in that finding already."""
        return [account for account in self.accounts if account.rank != self.straggler]

    @property
    def groups(self) -> list[list["Account"]]:
        """The ranks that wait for one another in collectives."""
        groups: dict[frozenset[int], list[Account]] = {}
        for account in self.accounts:
            groups.setdefault(account.group, []).append(account)
        return [group for group in groups.values() if len(group) > 1]

    def supports(self, finding_id: str) -> list[Support]:
        """What that finding's `measure` gave on each rank but the straggler."""
        return [account.evidence.support[finding_id] for account in self.without_straggler]

    def worst(self, finding_id: str) -> Support:
        return max(self.supports(finding_id), key=lambda support: support.ms)

    def mean_ms(self, finding_id: str) -> float:
        return fmean(support.ms for support in self.supports(finding_id))

    def only_rank(self, finding_id: str) -> int | None:
        return (
            None if self.straggler is not None else self.rank_with_most(lambda each: each.support[finding_id])
        )

    def rank_with_most(self, part: Callable[[Evidence], Support]) -> int | None:
        """The rank that has nearly all of some time, if there is one among several."""
        each = {account.rank: part(account.evidence).ms for account in self.accounts}
        rank = max(each, key=each.__getitem__)
        return rank if len(each) > 1 and each[rank] > ONE_RANK_SHARE * sum(each.values()) else None

    def critical_ms(self, part: Callable[[Evidence], Support]) -> float:
        """Idle time as it lengthens the step: on whichever rank is late for each collective."""
        return on_critical_path(self.accounts, part)

    def host_ms(self, finding_id: str) -> float:
        """The host's gaps that a finding claimed, without the profiler's cost and the straggler's lead."""
        ms = self.critical_ms(lambda evidence: evidence.support[finding_id])
        for account in self.accounts:
            if account.rank == self.straggler:
                ms -= max(0.0, account.evidence.support[finding_id].ms - self.worst(finding_id).ms)
        return self.overhead.untraced_host_share * max(0.0, ms)

    @property
    def upper_bound_note(self) -> str:
        """For the end of a host finding's text."""
        if self.result.measured_ms:
            return ""
        return " That is an upper bound, since tracing slows the host: give the untraced step with --step-ms."

    def places(self, support: Support) -> str:
        """The CUDA calls and NVTX ranges that hold a good part of a stall."""
        named = [
            name for name, ms in support.culprits if name is not None and ms > MIN_SHARE_TO_NAME * support.ms
        ]
        return f" (in {' and '.join(short_name(self.trace.names[name]) for name in named)})" if named else ""

    @cached_property
    def host(self) -> HostProfile:
        return self.host_of(None)

    def host_of(self, rank: int | None) -> HostProfile:
        if self.result.phase != self.manifest.phase and all(
            each.times_ns is None for each in self.trace.samples
        ):
            return HostProfile()  # a capture takes its samples under its own load, before the trace
        steps = {account.rank: account.counted for account in self.accounts}
        return profile_host(self.trace, steps, self.result.measured_ms or self.result.step_ms, rank)

    @cached_property
    def situation(self) -> Situation:
        manifest, evidence = self.manifest, self.accounts[0].evidence
        largest = max(account.largest_batch or 0 for account in self.accounts)
        named = self.result.floor.gpu if self.result.floor else None
        return Situation(
            flags=manifest.flags or None,
            version=manifest.versions.get("server"),
            model_config=manifest.model_config or {},
            nvlink=manifest.nvlink,
            phase=self.result.phase,
            gpus=tuple(rank.gpu.name or named or "" for rank in self.trace.ranks),
            shares_gpu=self.shares_gpu,
            launch=evidence.launch,
            overlaps=evidence.overlaps,
            batch=max(largest, ceil(self.result.batch or 0)) or None,
            tokens=None if self.result.phase == "decode" else ceil(self.result.tokens or 0) or None,
            kernels=tuple(kernel.name for kernel in self.result.kernels if kernel.calls),
        )
