"""A few more requests move a step into a much larger graph, whose padding is computed too."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from nsyspipe.analysis.findings.case import Case, Draft
from nsyspipe.analysis.findings.detector import Detector
from nsyspipe.analysis.findings.evidence import RankTimes, Support
from nsyspipe.result import NS_PER_MS

LARGER_GRAPH = 1.25  # sizes closer than this factor may be one graph, or pad too little to matter

_REQUESTS = pl.col("unpadded")


class GraphPadding(Detector):
    id = "graph_padding"
    cure = "Capture CUDA graphs at batch sizes that lie closer together."

    def measure(self, times: RankTimes) -> Support:
        """Compare each graph with the next smaller. Extra time that extra requests do not explain is padding.

        The sampler runs outside the graph, so its grids grow with the real requests only.
        """
        marked = times.steps["requests"].null_count() == 0
        sampled = pl.when(pl.col("sampler_blocks").is_not_null()).then("request_growth")
        graphs = (
            times.steps.filter("whole_graph", kind="decode")
            .with_columns(
                size=pl.col("token_growth").round(2), unpadded=pl.col("requests") if marked else sampled
            )
            .drop_nulls("unpadded")
            .group_by("size")
            .agg(
                _REQUESTS.mean(),
                pl.col("busy_ns").median(),
                pl.col("tokens", "requests").max(),
                most=_REQUESTS.max(),
                steps=pl.len(),
            )
            .sort("size")
            .rows(named=True)
        )
        jumps = []
        for graph in graphs:
            if smaller := [
                each for each in graphs if LARGER_GRAPH * each["size"] < graph["size"] and each["most"]
            ]:
                size_ratio = graph["size"] / smaller[-1]["size"]
                needed = max(0.0, graph["unpadded"] / smaller[-1]["most"] - 1) / (size_ratio - 1)
                extra_ns = max(0.0, graph["busy_ns"] - smaller[-1]["busy_ns"])
                ms = times.per_step_ms(graph["steps"] * extra_ns * max(0.0, 1 - needed))
                # Where nothing counts the one or the other, the smaller graph was about full.
                full = smaller[-1]["tokens"] or smaller[-1]["requests"] or 0
                estimate = max(full + 1, round(full * graph["most"] / smaller[-1]["most"])) if full else 0
                details = {
                    "size_ratio": size_ratio,
                    "extra_ms": extra_ns / NS_PER_MS,
                    "batch": graph["requests"] or estimate,
                    "padded_to": graph["tokens"] or round(full * size_ratio),
                }
                jumps.append(Support(ms, graph["steps"] / times.steps.height, details=details))
        largest = max(jumps, key=lambda jump: jump.ms, default=Support())
        return replace(largest, ms=sum(jump.ms for jump in jumps))

    def find(self, case: Case) -> Iterator[Draft]:
        worst = case.worst(self.id)
        if not (details := worst.details):
            return
        text = (
            f"{worst.count:.0%} of the steps replay a graph with {details['size_ratio']:.1f} times the "
            f"tokens of the next smaller one, which takes {details['extra_ms']:.2f} ms more. Their requests "
            "grew far less: the rest is padding."
        )
        batch, padded_to = (int(details[key]) or None for key in ("batch", "padded_to"))
        yield Draft(case.mean_ms(self.id), text, uncovered_batch=batch, padded_to=padded_to)


DETECTOR = GraphPadding()
