"""Large copies, casts and fills compute nothing."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from nsyspipe.analysis.findings.case import Case, Draft
from nsyspipe.analysis.findings.detector import Detector
from nsyspipe.analysis.findings.evidence import RankTimes, Support
from nsyspipe.analysis.findings.wording import how_many
from nsyspipe.analysis.intervals import DURATION
from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.analysis.operations import IS_COMM, LINE
from nsyspipe.trace.model import OpKind

# Any kernel takes a few microseconds. A copy counts in part from this long, and in whole from twice as long.
LATENCY_NS = 3_000

_NS = pl.col("ns")


class BulkCopy(Detector):
    id = "bulk_copy"
    cure = (
        "Look for a whole buffer that is converted or copied in each step, such as a KV pool cast for an "
        "attention kernel."
    )
    least_share = 0.03  # healthy models spend a percent or two on casts

    def measure(self, times: RankTimes) -> Support:
        """Transfers to and from the host count in interrupting prefills too, as in KV offloading."""
        is_transfer = (pl.col("kind") == OpKind.COPY_TO_HOST) | pl.col("from_host")
        size = (DURATION / LATENCY_NS - 1).clip(0, 1) * (
            pl.col("moves_data") & ~IS_COMM & (LINE != "sampling")
        )
        ops = times.ops.select("name_id", "block", "^role$", size=size, transfer=is_transfer)
        bulk = times.shares.filter(ops["size"].gather(times.shares["op"]) > 0)
        bulk = bulk.hstack(ops[bulk["op"]]).with_columns(
            _NS * pl.col("size"), interrupts=times.all_steps["interrupts"].gather(bulk["step"])
        )
        bulk = bulk.filter(pl.col("analysed") | (pl.col("interrupts") & pl.col("transfer")))
        parts = {
            "transfers": bulk.filter("transfer"),
            "prefill": bulk.filter(~pl.col("analysed")),
            **{block: bulk.filter("analysed", block=block) for block in ("attention", "mlp")},
        }
        if "role" in bulk.columns:
            parts |= {f"role {role}": part for (role,), part in bulk.filter("analysed").group_by("role")}
        return Support(
            times.per_step_ms(bulk["ns"].sum()),
            bulk["op"].n_unique() / times.steps.height,
            culprits=times.culprits(bulk),
            details={name: times.per_step_ms(part["ns"].sum()) for name, part in parts.items()},
        )

    def find(self, case: Case) -> Iterator[Draft]:
        worst = case.worst(self.id)  # the others wait for the rank that copies most
        if not worst.ms:
            return
        largest = short_name(case.trace.names[worst.culprits[0][0] or 0])
        text = (
            f"{how_many(worst.count)} copies, casts or fills a step compute nothing. The largest: {largest}."
        )
        if 2 * worst.details["prefill"] > worst.ms:
            text += " Most follow a prefill, while the decoding requests wait."
        draft = Draft(worst.ms, text, case.only_rank(self.id), cause="device")
        if 2 * worst.details["transfers"] > worst.ms:
            cure = "Copy from pinned memory on a stream of its own, or stop offloading to the host."
            draft = replace(draft, cause="host", cure=cure)
        yield draft


DETECTOR = BulkCopy()
