"""What `floor --json` prints. docs/floor.md defines the keys."""

from msgspec import Struct


class Part(Struct, kw_only=True):
    name: str
    block: str
    formats: list[str]
    bytes: int  # of all ranks, counted once
    flops: float = 0.0
    ms: float
    arithmetic_ms: float = 0.0  # the part of `ms` in operators that multiply longer than they read
    replicated_ms: float


class OperatorFloor(Struct, kw_only=True):
    """All of an operator's calls in a step, on one rank, as servers divide the work."""

    role: str
    block: str
    format: str
    calls: float
    bytes: float
    flops: float
    ms: float
    bound: str  # memory, arithmetic or link
    unfused_ms: float = 0.0  # the floor of kernels that move their activations too; 0 for a collective


class Floor(Struct, kw_only=True):
    schema: int = 1
    model_type: str
    generic: bool = False
    layers: int
    parameters: int
    gpu: str | None
    bytes_per_second: float
    flops_per_second: float | None = None
    phase: str = "decode"
    tp: int
    dp: int = 1
    pp: int = 1
    batch: int
    context: int
    tokens: int | None = None
    floor_ms: float
    replicated_ms: float
    with_replication_ms: float
    tokens_per_second: float
    blocks: dict[str, float]
    blocks_with_replication: dict[str, float]
    parts: list[Part]
    operators: list[OperatorFloor] = []
    memory_bytes: int | None = None
    fits: bool | None = None
    distinct_experts: float | None
    collectives: int
    message_bytes: int
    notes: list[str]

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    def has_layers(self, traced: int | None) -> bool:
        """Whether a rank of this model could run so many. Pipeline stages may be of any size."""
        return traced is None or (traced < self.layers if self.pp > 1 else traced == self.layers)


class TraceFloor(Floor, kw_only=True):
    """The floor of a traced step: the `floor` of `attribute --json`."""

    efficiency: float | None  # the floor over the step; None if the trace has no steps
    assumed: list[str]  # what nothing tells: batch, context, tokens, cached_tokens, draft_tokens or tp
