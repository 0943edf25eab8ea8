"""What `bench --json` prints and `attribute --bench` reads. docs/bench.md defines the keys."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from nsyspipe.errors import NsyspipeError
from nsyspipe.support.files import read_json_object

SCHEMA = 1
BLOCKS = ("attention", "mlp", "other", "comm")

Ms = Annotated[float, Meta(ge=0, lt=1e12)]
Size = Annotated[int, Meta(ge=1)]


class Times(NamedTuple):
    eager_us: float
    graph_us: float


class Row(Struct, frozen=True):
    """One variant of one operation."""

    name: str
    block: str | None  # None for an operation that only describes the machine
    variant: str
    shape: dict[str, int]
    calls: int
    bytes: int
    in_step: bool = False
    eager_us: float | None = None
    graph_us: float | None = None
    skipped: str | None = None
    role: str | None = None  # as in a trace's operators

    @property
    def gigabytes_per_second(self) -> float | None:
        reads_memory = self.bytes and self.block != "comm"
        return self.bytes / self.graph_us / 1e3 if reads_memory and self.graph_us else None

    @property
    def step_ms(self) -> float | None:
        return self.calls * self.graph_us / 1e3 if self.in_step and self.graph_us is not None else None


class Blocks(Struct, kw_only=True):
    attention: Ms
    mlp: Ms
    other: Ms
    comm: Ms | None = None  # None if the all-reduce could not be timed
    total: Ms


class Step(Struct):
    eager: Blocks
    graph: Blocks


class Bench(Struct, kw_only=True):
    schema: Size = SCHEMA
    kind: str = "bench"
    model_type: str
    parameters: Size | None = None
    gpu: str
    torch: str | None = None
    tp: Size
    batch: Size
    context: Size
    step: Step
    complete: bool = False
    operations: list[Row] = []
    notes: list[str] = []

    def ms_by_role(self) -> dict[str, float]:
        """A step's, in a graph. A role is left out if a part of it was not timed."""
        timed = {row.name for row in self.operations if row.in_step}
        lacking = {row.role for row in self.operations if row.name not in timed}
        ms: dict[str, float] = {}
        for row in self.operations:
            if row.role and row.role not in lacking:
                ms[row.role] = ms.get(row.role, 0.0) + (row.step_ms or 0.0)
        return ms


def sum_step(operations: Sequence[Sequence[Row]]) -> tuple[Step, bool]:
    """The step that the variants of each operation add up to, and whether it has every operation."""
    counted = [row for variants in operations for row in variants if row.in_step]
    missing = {variants[0].block for variants in operations if not any(row.in_step for row in variants)}

    def blocks(us: Callable[[Row], float | None]) -> Blocks:
        ms = {
            block: sum((row.calls * (us(row) or 0) / 1e3 for row in counted if row.block == block), 0.0)
            for block in BLOCKS
        }
        total, comm = sum(ms.values()), ms.pop("comm")
        return Blocks(**ms, comm=None if "comm" in missing else comm, total=total)

    return Step(blocks(lambda row: row.eager_us), blocks(lambda row: row.graph_us)), missing <= {None}


def read_bench(path: Path) -> Bench:
    saved = read_json_object(path)
    if saved.get("kind") != "bench":
        raise NsyspipeError(f"{path} is no benchmark result. Make one with `nsyspipe bench CONFIG -o FILE`.")
    if isinstance(saved.get("schema"), int) and saved["schema"] > SCHEMA:
        raise NsyspipeError(f"{path} was written by a later nsyspipe. Upgrade to read it.")
    try:
        return msgspec.convert(saved, Bench)
    except msgspec.ValidationError as error:
        raise NsyspipeError(f"{path} is a damaged benchmark result: {error}.") from error
