"""The result of `attribute`: one typed document, which is written as JSON, read back, and rendered.

docs/api.md says what each key means. Times are ms a step, as means over ranks. A key that is added later
needs a default, so that saved results still open.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from nsyspipe.analysis.host_functions.result import HostFunction
from nsyspipe.bench.result import Bench
from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.result import TraceFloor

SCHEMA = 1
KERNEL_LINES = ("gemm", "gemm_fp4", "moe", "attention", "quant", "norm", "sampling", "elementwise", "memory")
LINES = (*KERNEL_LINES, "comm", "comm_wait", "host_gap", "device_gap", "unexplained")
BLOCKS = ("attention", "mlp", "other")
NS_PER_MS = 1e6

# A saved result may have been edited. The bounds allow for rounding, and keep NaN out.
Amount = Annotated[float, Meta(ge=-1e-6, le=1e12)]
Count = Annotated[int, Meta(ge=0, le=10**12)]


class Finding(Struct):
    id: str
    ms: Amount
    rank: int | None
    text: str
    advice: str
    # Where in the model it is, if it is about particular operators or else a block.
    roles: list[str] = []
    block: str | None = None


@dataclass(frozen=True)
class Notice:
    """A warning: something that limits how far a result can be trusted."""

    id: str
    text: str


class StepCounts(Struct):
    decode: Count
    prefill: Count
    method: str
    prefill_ms: Amount | None
    left_out: dict[str, Count]


class Unexplained(Struct):
    unknown_kernels: Amount
    graphs_without_nodes: Amount
    missing_records: Amount
    outside_trace: Amount


class HostSite(Struct):
    name: str | None
    kind: str
    ms: Amount


class LayerOperation(Struct):
    name: str
    category: str
    block: str | None
    ms: Amount
    gap_ms: Amount
    role: str | None = None


class SlowSteps(Struct):
    share: Amount
    ms: Amount
    typical_ms: Amount
    excess: dict[str, float]


class RankSteps(Struct):
    kind: list[str]
    ms: list[Amount]
    start_ms: list[float]


class RankResult(Struct):
    rank: int
    pid: int
    gpu: str | None
    decode_steps: Count
    kernels: Count
    step_ms: Amount
    busy_ms: Amount
    ledger: dict[str, Amount]
    steps: RankSteps

    @property
    def compute_ms(self) -> float:
        return sum(self.ledger[line] for line in KERNEL_LINES)

    def times_of(self, kind: str) -> list[float]:
        return [ms for own, ms in zip(self.steps.kind, self.steps.ms, strict=False) if own == kind]


class Kernel(Struct):
    name: str
    category: str
    calls: Amount
    ms: Amount
    summed_ms: Amount
    fp4: bool
    trace_calls: Count
    trace_ms: Amount
    sampling_ms: Amount = 0.0  # the part of `ms` that ran after the head, and so is on the line `sampling`

    def ms_on(self, line: str) -> float:
        return (self.ms - self.sampling_ms) * (line == self.category) + self.sampling_ms * (
            line == "sampling"
        )

    @property
    def call_us(self) -> float:
        return 1000 * self.summed_ms / self.calls if self.calls else 0.0


class Operator(Struct, kw_only=True):
    """A role in the model. Its bytes, FLOPs and floor are 0 if it has none, as a norm has not."""

    role: str
    calls: Amount
    ms: Amount  # its share of the GPU's busy time
    bytes: Annotated[float, Meta(ge=0, le=1e24)]
    flops: Annotated[float, Meta(ge=0, le=1e24)]
    floor_ms: Amount
    own_ms: Amount  # for which it ran, with or without other streams beside it
    kernels: Amount  # and copies, launched for all its calls
    kernel: str  # the one with most of its time
    format: str | None = None
    bound: str | None = None  # what sets the floor: memory, arithmetic or link
    bench_ms: Amount | None = None  # for the same calls in `nsyspipe bench`

    @property
    def efficiency(self) -> float | None:
        """The share of its limit that it reaches."""
        return self.floor_ms / self.own_ms if self.floor_ms and self.own_ms else None


class Jump(Struct):
    """Why a group's step is longer than the last one's by more than its requests explain."""

    cause: str  # "graph": it launches in more parts. "padding": its graph has more rows than it has requests.
    ms: Amount


class Group(Struct):
    """The steps of one batch, or one capture of a sweep."""

    batch: Count | None  # None where nothing tells it
    steps: Count
    step_ms: Amount
    ledger: dict[str, Amount]
    tokens: Amount | None = None  # with a graph's padding
    launch: str | None = None  # "whole graph", "pieces" or "eager"
    operators: dict[str, Amount] = {}  # ms by role
    jump: Jump | None = None
    # In a sweep.
    capture: str | None = None  # its folder's name
    context: Count | None = None
    measured_ms: Amount | None = None  # the untraced step; for prefill, the time to the first token
    floor_ms: Amount | None = None
    finding: str | None = None  # the first
    finding_ms: Amount | None = None


class Speculation(Struct):
    """The GPU's work in the draft passes and the verify pass, and its idle time before and within them."""

    draft_ms: Amount
    verify_ms: Amount
    tokens_per_step: Amount | None  # for one request; None where the capture did not measure it
    token_ms: Amount | None = None
    draft_gap_ms: Amount = 0.0
    verify_gap_ms: Amount = 0.0


class FirstToken(Struct):
    """The time from sending a capture's prompts until each has its first token."""

    measured_ms: Amount  # without tracing
    tokens: Count  # of all the prompts
    steps: Amount  # that prefill them
    outside_ms: Amount  # of those steps: HTTP, tokenising and scheduling


class Excess(Struct):
    """A kernel, an operator or a place in the host, in one step and in a typical one."""

    name: str
    ms: Amount
    typical_ms: Amount


class OneStep(Struct):
    """One step against the typical ones, on one rank."""

    number: Count
    kind: str
    rank: int
    start_ms: float
    ms: Amount
    typical_ms: Amount
    batch: Amount | None
    typical_batch: Amount | None
    tokens: Amount | None
    typical_tokens: Amount | None
    launch: str
    typical_launch: str
    ledger: dict[str, Amount]
    typical_ledger: dict[str, Amount]
    # The largest difference first.
    operators: list[Excess]
    kernels: list[Excess]
    host: list[Excess]


class Attribution(Struct, kw_only=True):
    schema: int = SCHEMA
    traces: list[str] = []
    verdict: str = ""
    server: str | None = None
    phase: str = "decode"
    findings: list[Finding] = []
    warnings: list[Notice] = []
    steps: StepCounts
    step_ms: Amount
    p50_ms: Amount
    p99_ms: Amount
    min_ms: Amount
    max_ms: Amount
    measured_ms: Amount | None
    measured_spread_ms: Amount | None = None
    batch: Amount | None = None
    batch_source: str | None = None
    tokens: Amount | None = None
    tokens_source: str | None = None
    tokens_per_step: Amount | None = None  # for one request; over 1 with speculative decoding
    unexplained_ms: Amount
    overhead_ms: Amount = 0.0
    idle_ms: Amount
    busy_ms: Amount
    fp4_ms: Amount
    ledger: dict[str, Amount]
    unexplained: Unexplained
    host_gap: dict[str, Amount]
    host_sites: list[HostSite]
    host_functions: list[HostFunction] = []
    layers: Count | None
    blocks: dict[str, Amount] | None
    layer: list[LayerOperation]
    slow_steps: SlowSteps | None
    deviation: dict[str, Amount]
    ranks: Annotated[list[RankResult], Meta(min_length=1)]
    kernels: list[Kernel]
    operators: list[Operator] = []
    groups: list[Group] = []
    speculation: Speculation | None = None
    first_token: FirstToken | None = None
    step: OneStep | None = None
    floor: TraceFloor | None = None
    audit: dict[str, Any] | None = None
    bench: Bench | None = None

    def __post_init__(self) -> None:
        if missing := [line for line in LINES if line not in self.ledger or line not in self.deviation]:
            raise ValueError(f"the line `{missing[0]}` is missing")
        if not math.isclose(sum(self.ledger[line] for line in LINES), self.step_ms, rel_tol=0.01):
            raise ValueError("its ledger does not sum to `step_ms`")

    @property
    def step_count(self) -> int:
        """The steps that the figures are means over. With none, they are totals for the whole window."""
        return self.steps.prefill if self.phase == "prefill" else self.steps.decode

    @property
    def step_times_ms(self) -> list[float]:
        """In order, on the rank that has the most. Ranks move in lockstep, so the others add nothing."""
        return max((rank.times_of(self.phase) for rank in self.ranks), key=len)

    @property
    def operations(self) -> float:
        """Kernels and copies in a step."""
        return sum(kernel.calls for kernel in self.kernels)

    @property
    def excess_ms(self) -> float:
        """By how much the traced step exceeds the measured one beyond what tracing can cost."""
        return max(0.0, self.step_ms - self.overhead_ms - (self.measured_ms or self.step_ms)) * bool(
            self.step_count
        )

    @property
    def collectives_ms(self) -> float:
        return self.ledger["comm"] + self.ledger["comm_wait"]

    @property
    def gpu_idle_ms(self) -> float:
        return self.step_ms - self.busy_ms

    def percent(self, ms: float) -> float:
        """Of the traced step."""
        return 100 * ms / self.step_ms if self.step_ms else 0.0

    def kernels_on(self, line: str) -> list[tuple[Kernel, float]]:
        """Each with its ms on that line, the largest first."""
        found = [(kernel, ms) for kernel in self.kernels if (ms := kernel.ms_on(line)) > 0]
        return sorted(found, key=lambda pair: -pair[1])


def to_dict(document: Struct) -> dict[str, Any]:
    plain: dict[str, Any] = msgspec.to_builtins(document)
    return plain


def from_dict(document: dict[str, Any], name: str) -> Attribution:
    """Check a saved result. `name` is its file's, for the error."""
    schema = document.get("schema")
    if not isinstance(schema, int) or not {"ledger", "kernels"} & document.keys() or "before" in document:
        raise NsyspipeError(
            f"{name} is neither a trace nor a result of `nsyspipe attribute --json`. Check the path."
        )
    if schema > SCHEMA:
        raise NsyspipeError(f"{name} has schema {schema}, from a later nsyspipe. Upgrade nsyspipe.")
    try:
        return msgspec.convert(document, Attribution)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise NsyspipeError(
            f"{name} is a damaged result: {error}. Save it again with `nsyspipe attribute --json`."
        ) from error
