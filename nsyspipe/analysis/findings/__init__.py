"""What to fix first. Every module here that defines `DETECTOR` is one finding."""

import pkgutil
from dataclasses import replace
from functools import cache
from importlib import import_module

from nsyspipe.analysis.findings.case import Case, Draft
from nsyspipe.analysis.findings.detector import Detector
from nsyspipe.analysis.findings.evidence import Evidence, RankTimes
from nsyspipe.analysis.phases import DECODE
from nsyspipe.result import Finding
from nsyspipe.servers import server_named


@cache
def detectors() -> list[Detector]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    found = [module.DETECTOR for module in modules if hasattr(module, "DETECTOR")]
    return sorted(found, key=lambda detector: detector.order)


def gather_evidence(times: RankTimes) -> Evidence:
    return times.evidence({each.id: each.measure(times) for each in detectors()})


def rank_findings(case: Case) -> list[Finding]:
    """The largest saving first."""
    findings = []
    for detector in detectors() if case.accounts else ():
        for draft in detector.find(case):
            if draft.ms >= detector.least_share * case.step_ms:
                case.found[detector.id] = draft
                advice = _advice(detector, draft, case)
                findings.append(
                    Finding(
                        detector.id, draft.ms, draft.rank, draft.text, advice, [*draft.roles], draft.block
                    )
                )
    return sorted(findings, key=lambda finding: -finding.ms)


def _advice(detector: Detector, draft: Draft, case: Case) -> str:
    server, general = server_named(case.result.server), draft.cure or detector.cure
    if server.name is None:
        return general
    situation = replace(
        case.situation, cause=draft.cause, uncovered_batch=draft.uncovered_batch, padded_to=draft.padded_to
    )
    verdict = "helps" if situation.flags and situation.phase == DECODE.name else "is known to help"
    return server.cure(detector.id, situation) or f"No setting of {server.title} {verdict}. {general}"
