"""Collectives take a large share of the step."""

from collections.abc import Iterator
from statistics import fmean

from nsyspipe.analysis.findings.case import Case, Draft
from nsyspipe.analysis.findings.detector import Detector


class CommBound(Detector):
    id = "comm_bound"
    cure = (
        "Check that the GPUs reach each other directly (`nsyspipe audit`); over PCIe, a smaller TP size "
        "can be faster."
    )
    least_share = 0.15  # tensor parallelism always costs some

    def find(self, case: Case) -> Iterator[Draft]:
        bubble_ms = fmean(support.details["in_comm"] for support in case.supports("pipeline_bubble"))
        ms = min(case.result.ledger["comm"] - bubble_ms, case.step_ms)
        share = ms / case.step_ms
        # A cure saves no more than that share of the measured step.
        ms = min(ms, share * (case.result.measured_ms or case.step_ms))
        text, cure = f"Collectives take {share:.0%} of the step while nothing else runs.", None
        if case.shares_gpu:
            text += " Ranks share a GPU and take turns on it, which makes collectives slow."
            cure = "Give each rank a GPU of its own."
        elif not case.waits_known:
            text += " That may include waiting for other ranks."
        yield Draft(ms, text, cure=cure)


DETECTOR = CommBound()
