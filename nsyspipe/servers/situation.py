"""The facts from which a server's module chooses a cure.

`ServerType.cure(finding_id, situation)` returns the whole advice, with the best change first. It returns None
if no setting helps: the report then says so, and gives the finding's general cure. None in a field means that
the capture does not tell.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Launch = Literal["whole graph", "pieces", "eager"]


@dataclass(frozen=True)
class Situation:
    # From the manifest. A bare trace has none of these, and then `flags` is None rather than empty.
    flags: Mapping[str, Any] | None = None
    version: str | None = None
    model_config: Mapping[str, Any] = field(default_factory=dict)
    nvlink: bool | None = None

    # From the trace.
    phase: str = "decode"
    gpus: tuple[str, ...] = ()  # each recorded rank's GPU model, or "" where it is unknown
    shares_gpu: bool = False  # ranks take turns on one card
    launch: Launch | None = None  # how most steps launch the model; with `graph_miss`, the quick ones
    overlaps: bool | None = None  # the host launches a step without waiting for the last one's tokens
    batch: int | None = None  # the most requests in a step
    tokens: int | None = None  # of the mean prefill step
    kernels: tuple[str, ...] = ()  # the whole names of a step's kernels, the largest share first

    # From the finding.
    # `imbalance` and `straggler`: "moe" for busier experts, or else a line with excess.
    # `below_floor`: "attention", "linear_attention", "indexer", "experts", or "fp4 products" (dense ones;
    # also "fp8", "integer", "16-bit", and "other" for those that no setting chooses). Where kernels have no
    # roles, a block: "attention" or "mlp".
    # `host_stall`: "every step", "pauses" (rare and long), "compilation" or "garbage collection".
    # `host_sync`: "layers" (amid the model), "sampling" (after it) or "preparation" (before it).
    # `bulk_copy`: "device" (casts and copies on the GPU) or "host" (transfers, as in KV offloading).
    # `prefill_interference`: "mixed" (the steps also decode) or "separate".
    cause: str | None = None
    # `graph_miss`: the largest batch that ran outside a graph. `graph_padding`: the largest that was padded.
    # `launch_bound` in prefill: the most tokens of a step that ran without graphs and waited for the host.
    uncovered_batch: int | None = None
    padded_to: int | None = None  # `graph_padding`: the size of the graph that it ran in
