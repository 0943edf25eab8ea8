"""The model's kernels are launched one by one, or in many graph pieces, and the GPU waits between them."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from nsyspipe.analysis.findings.case import Case, Draft
from nsyspipe.analysis.findings.detector import Detector
from nsyspipe.analysis.findings.evidence import RankTimes, Support
from nsyspipe.analysis.findings.wording import how_many
from nsyspipe.analysis.operations import OPENS_LAUNCH
from nsyspipe.analysis.phases import PREFILL
from nsyspipe.analysis.steps.parts import PART
from nsyspipe.result import NS_PER_MS

# A gap holds other host code than a launch if it is both this long and this many times the p90 launch gap.
OTHER_CODE_NS, TIMES_A_LAUNCH = 200_000, 10
SLOW_LAUNCHES = 0.1  # the share above that percentile
WAITING_SHARE = 0.1  # a prefill with less of its time in the host's gaps is long enough to need no graph
_IN_PREFILL = (
    "Replay prefills of this size in CUDA graphs too, or give each step more tokens, so that its kernels "
    "outlast their launches."
)


class LaunchBound(Detector):
    id = "launch_bound"
    cure = "Replay each step as one CUDA graph."
    order = 40

    def measure(self, times: RankTimes) -> Support:
        if not times.steps["piecemeal"].all():
            return Support()
        launches: int = times.ops.select((OPENS_LAUNCH & pl.col("analysed")).sum()).item()
        in_model = times.of_next_op(PART == "model")
        gaps_ns, slow = times.host_ns.filter(in_model), int(SLOW_LAUNCHES * launches)
        slow_ns = gaps_ns.quantile(1 - slow / gaps_ns.len(), "lower") if slow < gaps_ns.len() else None
        ns = times.claim(in_model & (times.host_ns <= max(OTHER_CODE_NS, TIMES_A_LAUNCH * (slow_ns or 0))))
        by_step = pl.DataFrame({"step": times.gaps.table["step"], "ns": ns}).group_by("step").sum()
        waiting = times.steps.join(by_step, on="step").filter(
            pl.col("ns") > WAITING_SHARE * NS_PER_MS * pl.col("ms"), launch="eager"
        )
        details = {"eager_tokens": waiting.select(pl.col("least_tokens").max().round()).item() or 0}
        return replace(times.idle_support(ns), count=launches / times.steps.height, details=details)

    def find(self, case: Case) -> Iterator[Draft]:
        how = "in graph pieces" if case.situation.launch == "pieces" else "without a graph"
        text = (
            f"The model runs {how}, and the GPU waits for the host between the "
            f"{how_many(case.worst(self.id).count)} launches of a step.{case.upper_bound_note}"
        )
        ms = case.host_ms(self.id)
        if case.worst(self.id).count and case.situation.overlaps is not False:
            # With a graph, the scheduler's other work would run while the GPU is busy.
            ms += min(case.host_ms("host_stall"), case.result.busy_ms, ms)
        draft = Draft(ms, text, case.only_rank(self.id))
        if case.result.phase == PREFILL.name:
            tokens = int(case.worst(self.id).details.get("eager_tokens", 0)) or None
            draft = replace(draft, cure=_IN_PREFILL, uncovered_batch=tokens)
        yield draft


DETECTOR = LaunchBound()
