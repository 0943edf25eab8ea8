"""What `nsyspipe.attribute` returns."""

from functools import cached_property
from typing import Any

import polars as pl
from msgspec import to_builtins

from nsyspipe.analysis.timeline import Timeline
from nsyspipe.analysis.window import Window
from nsyspipe.result import LINES, Attribution, to_dict


class Result:
    """Where a decode step goes. Times are in ms; docs/api.md lists the frames' columns."""

    def __init__(self, document: Attribution, window: Window) -> None:
        self.document = document
        self.window = window

    @cached_property
    def typical_step(self) -> Timeline:
        return self.window.timeline()

    def __repr__(self) -> str:
        return f"<Result: {self.verdict}>"

    def to_dict(self) -> dict[str, Any]:
        """What `nsyspipe attribute --json` prints."""
        return to_dict(self.document)

    @property
    def verdict(self) -> str:
        return self.document.verdict

    @property
    def step_ms(self) -> float:
        """The mean traced step."""
        return self.document.step_ms

    @property
    def unexplained_ms(self) -> float:
        return self.document.unexplained_ms

    @property
    def ledger(self) -> pl.DataFrame:
        ms = [self.document.ledger[line] for line in LINES]
        return pl.DataFrame({"line": LINES, "ms": ms}).with_columns(share=pl.col("ms") / self.step_ms)

    @property
    def ranks(self) -> pl.DataFrame:
        keys = ("rank", "pid", "decode_steps", "step_ms")
        return pl.DataFrame(
            {key: getattr(rank, key) for key in keys} | rank.ledger for rank in self.document.ranks
        )

    @property
    def steps(self) -> pl.DataFrame:
        """Each rank's steps, with their ledgers."""
        return self.window.steps.clone()

    @property
    def kernels(self) -> pl.DataFrame:
        return pl.DataFrame(to_builtins(self.document.kernels))

    @property
    def findings(self) -> pl.DataFrame:
        schema = {"id": pl.String, "ms": pl.Float64, "rank": pl.Int64, "text": pl.String, "advice": pl.String}
        return pl.DataFrame(to_builtins(self.document.findings), schema)

    @property
    def warnings(self) -> pl.DataFrame:
        return pl.DataFrame(to_builtins(self.document.warnings), {"id": pl.String, "text": pl.String})

    @property
    def timeline(self) -> pl.DataFrame:
        """The operations of one typical step."""
        return self.typical_step.operations.clone()

    def operations(self, step: int | str = "typical") -> pl.DataFrame:
        """What the GPUs ran in one step: a number from `steps`, `slowest` or `typical`."""
        return self.window.timeline(step).operations

    def gaps(self, step: int | str = "typical") -> pl.DataFrame:
        """When they ran nothing in that step, and what the host was doing."""
        return self.window.timeline(step).gaps
