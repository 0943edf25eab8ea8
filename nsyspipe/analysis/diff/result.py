"""The result of `diff`: one typed document, which is written as JSON and rendered.

docs/diff.md says what each key means.
"""

from typing import Literal

from msgspec import Struct

from nsyspipe.result import Notice

Outcome = Literal["passed", "inconclusive", "failed"]


class Change(Struct):
    name: str
    before_ms: float
    after_ms: float
    change_ms: float
    change_percent: float | None  # None where it began at nothing
    noise_ms: float | None  # None where it cannot be known
    significant: bool


class LineChange(Change):
    part: Literal["gpu", "waiting"]


class KernelChange(Change):
    category: str
    status: Literal["new", "vanished", "kept"]
    before_calls: float
    after_calls: float


class OperatorChange(Change):
    """The kernels are the main ones, and None on a side that lacks the operator."""

    before_kernel: str | None
    after_kernel: str | None
    before_floor_ms: float
    after_floor_ms: float


class Replacement(Struct):
    """Kernels that vanished, and the new ones that took their place. Each list has its largest first."""

    vanished: list[KernelChange]
    new: list[KernelChange]
    before_ms: float
    after_ms: float
    change_ms: float


class Side(Struct):
    traces: list[str]
    runs: int
    ranks: int
    decode_steps: int
    step_times_ms: list[float]
    batch: float | None
    request_tokens_per_second: float | None
    tokens_per_second: float | None


class FindingChange(Struct):
    id: str
    before_ms: float | None
    after_ms: float | None


class HostSetting(Struct):
    check: str
    subject: str
    before: str | None
    after: str | None


class Check(Struct):
    figure: str
    limit_percent: float
    seen_percent: float
    outcome: Outcome
    text: str


class Gate(Struct):
    limit_percent: float | None  # the step's
    failed: bool
    outcome: Outcome
    checks: list[Check]
    text: str

    @property
    def exit_status(self) -> int:
        return {"passed": 0, "failed": 1, "inconclusive": 3}[self.outcome]


class Diff(Struct, kw_only=True):
    schema: int = 1
    verdict: str = ""
    summary: str = ""
    gate: Gate | None = None
    comparable: bool
    basis: Literal["measured", "traced"]
    warnings: list[Notice]
    before: Side
    after: Side
    headline: Change  # the measured step, or else the traced one without the profiler's cost
    regression_ms: float | None
    regression_percent: float | None
    measured: Change | None
    step: Change  # traced, with the profiler's cost
    p50: Change | None
    p99: Change | None
    prefill: Change | None
    gpu: Change
    waiting: Change
    profiler: Change
    pauses: Change
    lines: list[LineChange]
    blocks: list[Change]
    operators: list[OperatorChange]
    replacements: list[Replacement]
    kernels: list[KernelChange]
    findings: list[FindingChange]
    host_settings: list[HostSetting] | None
