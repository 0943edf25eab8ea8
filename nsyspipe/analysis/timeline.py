"""One step, operation by operation, on all ranks that share a clock."""

from dataclasses import dataclass, field

import polars as pl


@dataclass(frozen=True)
class Timeline:
    """The frames are those of `RankEvents` in window.py, with `rank`, and `start_ms` and `end_ms` from the
    step's start in place of `step` and the columns in ns.
    """

    operations: pl.DataFrame
    ms: float  # the step ends with the gap before the next one
    gaps: pl.DataFrame = field(default_factory=pl.DataFrame)
    host: pl.DataFrame = field(default_factory=pl.DataFrame)
    step: int | None = None  # None for the whole window
