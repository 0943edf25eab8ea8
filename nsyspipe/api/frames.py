"""What `nsyspipe.attribute` returns."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, get_type_hints

import polars as pl

from nsyspipe.analysis.host_functions.result import HostFunction
from nsyspipe.analysis.timeline import Timeline
from nsyspipe.analysis.window import Window
from nsyspipe.result import LINES, Attribution, Finding, Group, Kernel, Notice, Operator, to_dict

_PLAIN = (str, int, float, bool)


class Result:
    """Where a step goes. Times are in ms; docs/api.md lists the frames' columns."""

    def __init__(self, document: Attribution, window: Window) -> None:
        self.document = document
        self.window = window

    @cached_property
    def typical_step(self) -> Timeline:
        return self.window.timeline()

    def __repr__(self) -> str:
        return f"<Result: {self.verdict}>"

    def _repr_html_(self) -> str:
        from nsyspipe.report.attribution import answer
        from nsyspipe.report.notebook import as_html

        return as_html(answer(self.document))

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
        return _frame(self.document.kernels, Kernel)

    @property
    def operators(self) -> pl.DataFrame:
        """Empty unless the model is known."""
        return _frame(self.document.operators, Operator).with_columns(
            efficiency=pl.Series([each.efficiency for each in self.document.operators], dtype=pl.Float64)
        )

    @property
    def host_functions(self) -> pl.DataFrame:
        """Empty without samples of Python's stack."""
        return _frame(self.document.host_functions, HostFunction)

    @property
    def groups(self) -> pl.DataFrame:
        """A row for each batch with `by="batch"`, or for each capture of a sweep."""
        groups = self.document.groups
        return _frame(groups, Group).with_columns(
            jump=pl.Series([group.jump and group.jump.cause for group in groups], dtype=pl.String),
            jump_ms=pl.Series([group.jump and group.jump.ms for group in groups], dtype=pl.Float64),
            **{line: pl.Series([group.ledger[line] for group in groups], dtype=pl.Float64) for line in LINES},
        )

    @property
    def findings(self) -> pl.DataFrame:
        return _frame(self.document.findings, Finding)

    @property
    def warnings(self) -> pl.DataFrame:
        return _frame(self.document.warnings, Notice)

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


def _frame(rows: Sequence[object], row_type: type) -> pl.DataFrame:
    """A column for each plain field, with the same types whether or not there are rows."""
    hints = get_type_hints(row_type)
    schema = {
        name: plain for name, hint in hints.items() for plain in _PLAIN if hint in (plain, plain | None)
    }
    return pl.DataFrame({name: [getattr(row, name) for row in rows] for name in schema}, schema)
