"""What keeps the server decoding during a window: our requests, the user's command, or its own clients."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from nsyspipe.capture.folders import make_private
from nsyspipe.capture.load.command import load_command
from nsyspipe.capture.load.counters import measure_traffic
from nsyspipe.capture.load.measurement import Measurement, unknown_step
from nsyspipe.capture.load.own import MEASURE_S, OwnLoad
from nsyspipe.capture.load.prefill import PrefillLoad
from nsyspipe.capture.load.steady import Load
from nsyspipe.capture.request import Progress, Request
from nsyspipe.capture.sampler import Sampled, sampling
from nsyspipe.capture.server.live import Server
from nsyspipe.capture.target import Target
from nsyspipe.errors import NsyspipeError
from nsyspipe.trace.samples import Samples

LOAD_LOG = "load.log"
COMMAND_START_SECONDS = 120  # a benchmark may first load a tokenizer and a data set
BLIND_START_SECONDS = 5
OWN_TRAFFIC_SECONDS = 10
SAMPLING_SECONDS = 2  # 2,000 samples put a function that takes a fifth of the step within 5% or so
SAMPLER_START_SECONDS = 0.5


def own_load(server: Server, request: Request, warm_up: bool, seconds: float = 0) -> OwnLoad:
    kind = PrefillLoad if request.phase == "prefill" else Load
    sizes = {"batch": request.batch, "context": request.context, "steps": request.steps}
    return kind(server, seconds=seconds, warm_up=warm_up, **sizes)


@dataclass(frozen=True)
class Untraced:
    """What the server did just before the window."""

    measurement: Measurement | None = None
    samples: tuple[Samples, ...] = ()


def measure_own(target: Target, request: Request, progress: Progress) -> Untraced:
    if not request.own_load:
        return Untraced()
    progress.nodes.meet()  # another node's trial would disturb the step
    if progress.nodes.follows:
        return _follow(target, request, progress)
    what = "time to first token" if request.phase == "prefill" else "step"
    each = f" on each of {target.server.replicas} replicas" * (target.server.replicas > 1)
    progress.stage(f"measuring the untraced {what} at batch {request.batch}{each}")
    seconds = SAMPLER_START_SECONDS + SAMPLING_SECONDS if request.sampling else MEASURE_S
    with (
        own_load(target.server, request, True, seconds) as load,
        _sampling(target, request, progress) as sampled,
    ):
        measurement = _announced(load.measure(SAMPLING_SECONDS if sampled.running else MEASURE_S), progress)
    return _untraced(measurement, sampled, progress)


def _measure_others(
    target: Target, request: Request, progress: Progress, goes_on: Callable[[], bool]
) -> Untraced:
    progress.stage("measuring the untraced step from the server's counters")
    measurement = None
    with _sampling(target, request, progress) as sampled:
        enough = time.monotonic() + SAMPLING_SECONDS
        try:
            measurement = _announced(measure_traffic(target.server, goes_on), progress)
        except NsyspipeError as error:
            progress.warn(unknown_step(str(error)))
        while sampled.running and time.monotonic() < enough and goes_on():
            time.sleep(0.1)
    return _untraced(measurement, sampled, progress)


def _follow(target: Target, request: Request, progress: Progress) -> Untraced:
    """A further node samples its ranks for as long as the leader measures."""
    with _sampling(target, request, progress) as sampled:
        pass
    return _untraced(None, sampled, progress)


@contextmanager
def _sampling(target: Target, request: Request, progress: Progress) -> Iterator[Sampled]:
    # Where the scheduler is a process of its own, its stalls show in the ranks only as waits.
    engines = [pid for pid, process in target.tree.processes.items() if process.title.role == "engine"]
    ranks = dict.fromkeys(engines) | {rank.pid: rank.rank for rank in target.tree.ranks}
    progress.nodes.meet()
    with sampling(ranks) if request.sampling else nullcontext(Sampled()) as sampled:
        yield sampled
        progress.nodes.meet()


def _untraced(measurement: Measurement | None, sampled: Sampled, progress: Progress) -> Untraced:
    for problem in sampled.problems:
        progress.warn(f"no Python functions can be named: {problem}")
    told = progress.nodes.from_leader(
        measurement and [measurement.step_ms, measurement.pace_ms, measurement.batch]
    )
    if told and progress.nodes.follows:
        measurement = Measurement(told[0], told[1], None, told[2], None)
    step_ms = measurement.step_ms if measurement else None
    return Untraced(measurement, tuple(replace(each, step_ms=step_ms) for each in sampled.samples))


def _announced(measurement: Measurement, progress: Progress) -> Measurement:
    if measurement.step_ms:
        spread = "" if measurement.spread_ms is None else f" ± {measurement.spread_ms:.2f}"
        prefill = ", prefills included" * measurement.includes_prefill
        progress.note(f"{measurement.step_ms:.2f}{spread} ms a step at batch {measurement.batch}{prefill}")
    if first := measurement.prefill:
        spread = "" if first.spread_ms is None else f" ± {first.spread_ms:.2f}"
        sizes = f"{measurement.batch} prompts of " * (measurement.batch > 1) + f"{measurement.context} tokens"
        progress.note(f"{first.ttft_ms:.2f}{spread} ms to the first token of {sizes}")
    for note in measurement.notes:
        progress.warn(note)
    return measurement


@dataclass(frozen=True)
class OtherTraffic:
    untraced: Untraced
    check: Callable[[], None] = lambda: None  # raises if the source of the requests has failed


@contextmanager
def other_traffic(target: Target, request: Request, progress: Progress) -> Iterator[OtherTraffic]:
    """Enters once requests run that are not ours, and their step has been measured."""
    server = target.server
    progress.nodes.meet()  # another node's attach would disturb the step
    if progress.nodes.follows:
        yield OtherTraffic(_follow(target, request, progress))
        return
    if request.load_command is None:
        if not _await_requests(server, OWN_TRAFFIC_SECONDS, lambda: True):
            raise NsyspipeError(
                "the server has no requests, so there is nothing to record. Leave out --no-load."
            )
        yield OtherTraffic(_measure_others(target, request, progress, lambda: True))
        return
    progress.stage("waiting for --load-command to send requests")
    make_private(request.folder)
    with load_command(server, request.load_command, request.folder / LOAD_LOG) as command:
        if server.open_requests() is None:
            time.sleep(BLIND_START_SECONDS)
        arrived = _await_requests(server, COMMAND_START_SECONDS, lambda: command.running)

        def goes_on() -> bool:  # a command that has ended may have left its load in the background
            return command.running or bool(server.open_requests())

        untraced = _measure_others(target, request, progress, goes_on) if arrived else Untraced()
        arrived = arrived and _await_requests(server, OWN_TRAFFIC_SECONDS, lambda: command.running)
        command.check()
        if not arrived:
            raise NsyspipeError(
                "--load-command kept no request running until the window. Make it run for 15 s or more. "
                f"Its output is in {command.log}."
            )
        yield OtherTraffic(untraced, command.check)


def _await_requests(server: Server, seconds: float, may_come: Callable[[], bool]) -> bool:
    """A server that does not count its requests gets the benefit of the doubt."""
    deadline = time.monotonic() + seconds
    while server.open_requests() == 0:
        if time.monotonic() > deadline or not may_come():
            return False
        time.sleep(0.05)
    return True
