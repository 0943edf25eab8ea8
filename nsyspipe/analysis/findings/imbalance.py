"""Ranks wait for one another's kernels, and the late rank changes or there are several."""

from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

import polars as pl

from nsyspipe.analysis.findings.case import Case, Draft
from nsyspipe.analysis.findings.detector import Detector
from nsyspipe.analysis.findings.evidence import RankTimes, Support
from nsyspipe.analysis.findings.excess import GPU_LINES, has_busier_experts, main_cause
from nsyspipe.analysis.findings.wording import BALANCE_EXPERTS
from nsyspipe.analysis.operations import IS_COMM, LINE
from nsyspipe.analysis.steps.parts import PART

if TYPE_CHECKING:
    from nsyspipe.analysis.account import Account


class Imbalance(Detector):
    id = "imbalance"
    cure = (
        "Compare the GPUs' clocks and power limits (`nsyspipe audit`), and give the ranks equal shares of "
        "the requests."
    )
    least_share = 0.03  # the kernels' jitter alone makes ranks wait for a percent or two

    def measure(self, times: RankTimes) -> Support:
        """Each line's time on the critical path, and the wait in sends and receives amid the layers."""
        if not times.ops.select(IS_COMM.any()).item():
            return Support(details=dict.fromkeys((*GPU_LINES, "all_to_all"), 0.0))
        shares, gaps = times.shares.filter("analysed"), times.gaps.table
        weighted = shares.select("line", ns=pl.col("ns") * times.ops["weight"].gather(shares["op"]))
        totals_ns = dict(weighted.group_by("line").agg(pl.col("ns").sum()).rows())
        totals_ns["device_gap"] = (gaps["device_gap"] * times.weights).filter(gaps["analysed"]).sum()
        waits = shares.filter(LINE == "comm_wait")
        in_layers = times.ops.select(pl.col("pairwise") & (PART == "model")).to_series().gather(waits["op"])
        totals_ns["all_to_all"] = waits["ns"].filter(in_layers).sum()
        return Support(
            details={key: times.per_step_ms(totals_ns.get(key, 0)) for key in (*GPU_LINES, "all_to_all")}
        )

    def find(self, case: Case) -> Iterator[Draft]:
        if case.shares_gpu:  # they take turns, so each is late in its turn
            return
        ms, line = max((self._excess(group, case) for group in case.groups), default=(0.0, "moe"))
        # An all-to-all hands tokens to the experts and back.
        all_to_all_ms = fmean(support.details["all_to_all"] for support in case.supports(self.id))
        ms, line = max(ms, 0) + all_to_all_ms, "moe" if all_to_all_ms > ms else line
        text = "Ranks wait for one another. In each collective the last to arrive has spent more time in"
        if line == "moe":
            yield Draft(ms, f"{text} moe: its experts have more tokens.", cure=BALANCE_EXPERTS, cause=line)
        else:
            yield Draft(ms, f"{text} its kernels, such as those of {line}.", cause=line)

    def _excess(self, group: list["Account"], case: Case) -> tuple[float, str]:
        """How much longer the critical path is than it would be with equal ranks, and the line to blame."""
        totals_ms = {account.rank: sum(account.ledger[line] for line in GPU_LINES) for account in group}
        critical_ms = {
            line: fmean(each.evidence.support[self.id].details[line] for each in group) for line in GPU_LINES
        }
        usual_ms = {line: fmean(each.ledger[line] for each in group) for line in GPU_LINES}
        # Experts' tokens can only be spread, but a slow GPU can become as quick as the quickest.
        if not has_busier_experts({line: critical_ms[line] - usual_ms[line] for line in GPU_LINES}, usual_ms):
            usual_ms = min(group, key=lambda account: totals_ms[account.rank]).ledger
        excess_ms = {line: critical_ms[line] - usual_ms[line] for line in GPU_LINES}
        ms = sum(excess_ms.values())
        # Other findings have the straggler's lead, and the copies that only some ranks make.
        if case.straggler in totals_ms:
            ms -= max(0.0, totals_ms.pop(case.straggler) - max(totals_ms.values()))
        copies_ms = [each.evidence.support["bulk_copy"].ms for each in group if each.rank in totals_ms]
        ms -= max(copies_ms) - min(copies_ms)
        # Collectives that run beside other work hold nobody up.
        return min(ms, max(account.ledger["comm_wait"] for account in group)), main_cause(excess_ms, usual_ms)


DETECTOR = Imbalance()
