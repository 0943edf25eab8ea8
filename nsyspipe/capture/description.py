"""What goes into a capture's manifest."""

from dataclasses import replace
from datetime import datetime, timezone
from importlib import metadata
from statistics import fmean

from nsyspipe.capture.gpus import ServerGpus
from nsyspipe.capture.load.counters import idle_replicas, running_on_a_replica
from nsyspipe.capture.load.measurement import Measurement
from nsyspipe.capture.request import Request
from nsyspipe.capture.session import version
from nsyspipe.capture.target import Target
from nsyspipe.servers.routes import Counters
from nsyspipe.trace.manifest import Manifest


def describe(target: Target, request: Request, via: str) -> Manifest:
    server, gpus = target.server, target.gpus
    try:
        versions = {"nsyspipe": metadata.version("nsyspipe")}
    except metadata.PackageNotFoundError:
        versions = {}
    others = {
        "nsys": via != "torch" and version(target.nsys),
        "driver": gpus.driver,
        "server": server.version,
    }
    return Manifest(
        ranks=target.tree.ranks,
        server=server.type.name,
        model=server.model,
        model_config=server.model_config,
        flags=dict(server.flags),
        tp=server.tp,
        replicas=server.replicas,
        phase=request.phase,
        prefill_chunk=server.prefill_chunk,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        via=via,
        gpus=gpus.names,
        versions=versions | {name: value for name, value in others.items() if value},
    )


def with_step(manifest: Manifest, measurement: Measurement | None) -> Manifest:
    if not measurement:
        return manifest
    if measurement.prefill and measurement.context:
        tokens = measurement.batch * measurement.context
        manifest = replace(manifest, measured_ttft_ms=measurement.prefill.ttft_ms, prefill_tokens=tokens)
    return replace(
        manifest,
        batch=measurement.batch,
        batch_per_replica=True,
        context=measurement.context,
        measured_ms=measurement.step_ms,
        measured_spread_ms=measurement.spread_ms,
        measured_includes_prefill=measurement.includes_prefill,
        tokens_per_step=measurement.tokens_per_step,
    )


class Conditions:
    """What goes on around the window, and a trace does not show."""

    def __init__(self, target: Target, request: Request, gpus: ServerGpus) -> None:
        self._server, self._request, self._gpus = target.server, request, gpus
        self._readings: list[list[Counters]] = []

    def count_requests(self) -> None:
        if replicas := self._server.counters():
            self._readings.append(replicas)

    @property
    def idle_replicas(self) -> list[int]:
        # Our own prompts leave a replica idle between them, and our own requests may outrun the counters.
        if self._request.own_load:
            return []
        # The server's own profiler allows no count at the window's end, but a later one shows the same.
        later = [self._server.counters()] if len(self._readings) == 1 else []
        return sorted(idle_replicas(self._readings + later))

    def add_to(self, manifest: Manifest, idle: list[int]) -> Manifest:
        request = self._request
        own = request.batch if request.own_load else 0
        running = [running_on_a_replica(reading, own) for reading in self._readings]
        return replace(
            manifest,
            running_requests=fmean(running) if running else None,
            idle_ranks=[rank.rank for rank in manifest.ranks if rank.replica in idle],
            own_load=self._request.own_load,
            other_gpu_users=self._gpus.other_users(),
        )
