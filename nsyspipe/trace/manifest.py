"""`manifest.json`: what a capture knows about its server and a trace does not hold."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nsyspipe.errors import NsyspipeError
from nsyspipe.support.files import read_json_object, write_text

FILE_NAME = "manifest.json"
SCHEMA = 1
MAX_NODES = 1024


@dataclass(frozen=True)
class RankProcess:
    rank: int
    pid: int
    title: str = ""
    replica: int = 0  # under data parallelism
    node: int = 0  # pids repeat between nodes


@dataclass(frozen=True)
class GpuUser:
    """A process that is not the server's, and was busy on one of its GPUs."""

    gpu: str
    pid: int | None = None  # as NVML gives it, which in a container may be the host's
    busy_percent: float | None = None


@dataclass(frozen=True)
class Manifest:
    """Every field has a default, so that a manifest written before the field existed still opens."""

    traces: list[str] = field(default_factory=list)  # file names in the capture's folder
    ranks: list[RankProcess] = field(default_factory=list)  # all of the server's, recorded or not
    missing_ranks: list[int] = field(default_factory=list)
    idle_ranks: list[int] = field(default_factory=list)  # their replica had no request during the window
    server: str | None = None  # the `name` of one of nsyspipe.servers
    model: str | None = None
    model_config: dict[str, Any] | None = None  # config.json, with `quantization_config` merged in
    flags: dict[str, Any] = field(default_factory=dict)  # the server's settings, keys removed
    tp: int | None = None
    replicas: int = 1  # data-parallel ones, on all nodes
    nodes: int = 1  # that were captured together
    node: int = 0  # which of them this is. Node 0 takes the requests, and node N is in its folder `node-N`.
    phase: str = "decode"  # what the capture set out to record, or "prefill"
    batch: int | None = None
    batch_per_replica: bool = False  # if not, `batch` counts the requests of all replicas
    context: int | None = None
    prefill_tokens: int | None = None  # sent to each replica at once, in a capture of prefill
    prefill_chunk: int | None = None  # the most tokens that one step prefills, where the server tells
    measured_ttft_ms: float | None = None  # untraced, from sending those prompts to the last first token
    measured_ms: float | None = None  # the mean untraced step, stalls included
    measured_spread_ms: float | None = None  # the standard deviation of that mean over parts of the time
    measured_includes_prefill: bool = False  # `measured_ms` may hold the time of prefills too
    running_requests: float | None = None  # the mean for one replica, by the server's own counters
    own_load: bool | None = None  # nsyspipe's own requests ran throughout the window
    tokens_per_step: float | None = None  # over 1 with speculative decoding
    created: str | None = None  # ISO 8601, UTC
    via: str | None = None  # "attach", "launch" or "torch"
    stop: str | None = None  # how the server was kept quiet for the stop: "hold", "pause" or "idle"
    gpus: list[str] = field(default_factory=list)
    nvlink: bool | None = None  # the server's GPUs reach each other over NVLink
    other_gpu_users: list[GpuUser] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    audit: dict[str, Any] | None = None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    text = json.dumps({"schema": SCHEMA, **asdict(manifest)}, indent=2)
    write_text(folder / FILE_NAME, text + "\n", mode=0o600)


def read_manifest(folder: Path) -> Manifest | None:
    import msgspec  # which the recorder lacks: it only writes

    path = folder / FILE_NAME
    if not path.is_file():
        return None
    stored = read_json_object(path)
    if stored.get("schema") != SCHEMA:
        raise NsyspipeError(
            f"{path} does not say \"schema\": {SCHEMA}, so it is another program's or a newer nsyspipe's. "
            "Upgrade nsyspipe, or name the trace file itself and move the manifest away."
        )
    try:
        manifest = msgspec.convert(stored, Manifest)  # it passes over keys that a later release added
        _check_ranges(manifest)
    except (msgspec.ValidationError, ValueError) as error:
        raise NsyspipeError(f"{path} is damaged: {error}. Correct or remove it.") from error
    return manifest


def _check_ranges(manifest: Manifest) -> None:
    for name in (
        "measured_ms",
        "measured_ttft_ms",
        "tp",
        "replicas",
        "batch",
        "prefill_tokens",
        "prefill_chunk",
    ):
        value = getattr(manifest, name)
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} is not a positive number")
    for name in ("measured_spread_ms", "running_requests"):
        if not 0 <= (getattr(manifest, name) or 0) < math.inf:
            raise ValueError(f"{name} is negative, or not a number")
    if manifest.phase not in ("decode", "prefill"):
        raise ValueError("phase is neither decode nor prefill")
    if not 0 <= manifest.node < manifest.nodes <= MAX_NODES:
        raise ValueError(f"node is not one of 1 to {MAX_NODES} nodes")
    if any(name in ("", "..") or Path(name).name != name for name in manifest.traces):
        raise ValueError("traces names a file outside the capture's folder")
