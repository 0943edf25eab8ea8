"""The steps of a capture in order, from the checks to the raw files in its folder."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from nsyspipe.capture.attach import agent, join
from nsyspipe.capture.description import Conditions, describe, with_step
from nsyspipe.capture.folders import make_private, owner_of
from nsyspipe.capture.gpus import server_gpus
from nsyspipe.capture.load import traffic
from nsyspipe.capture.load.measurement import unknown_step
from nsyspipe.capture.preflight import checks, window_limit
from nsyspipe.capture.preflight.target_checks import check_for_nsys
from nsyspipe.capture.preflight.trial import open_tried_session
from nsyspipe.capture.processes import read_process
from nsyspipe.capture.request import Progress, Request
from nsyspipe.capture.session import Session, injection_library
from nsyspipe.capture.stop.pause import abandoned_pauses, resume_abandoned
from nsyspipe.capture.stop.safely import Stopped, StopPlan, plan_stop
from nsyspipe.capture.stop.watchdog import Job, Watchdog, abandoned_windows, keep_report
from nsyspipe.capture.target import Target
from nsyspipe.capture.torch_profiler import GUARD_SECONDS, Profiler
from nsyspipe.errors import NsyspipeError
from nsyspipe.trace.manifest import Manifest, write_manifest
from nsyspipe.trace.samples import Samples

ATTACH_RISK = (
    "The server was not started under nsys. Attaching loads the profiler into its GPU processes through "
    "ptrace.\nNVIDIA does not document that, and it stays loaded until the server restarts."
)
# For the recording, report and export together: of a large model by the step, of a fast one by the second.
BASE_BYTES, BYTES_PER_RANK_STEP, BYTES_PER_RANK_SECOND = 200_000_000, 2_000_000, 100_000_000
UNKNOWN_STEP_SECONDS = 0.25
WARM_STEPS = 3  # the first traced launch of a graph is slow
SPARE_SECONDS = 60
USUAL_HOLD_SECONDS = 3


@dataclass(frozen=True)
class Recorded:
    manifest: Manifest
    # By the leader's wall clock: the stretch that the capture did not disturb.
    window_ns: tuple[int, int] | None = None
    samples: tuple[Samples, ...] = ()


def needed_bytes(request: Request, ranks: int) -> int:
    window = (
        request.steps * BYTES_PER_RANK_STEP if request.own_load else request.seconds * BYTES_PER_RANK_SECOND
    )
    return BASE_BYTES + int(ranks * window)


def check_and_ask(target: Target, request: Request, progress: Progress) -> None:
    """All that comes before the server is touched."""
    sends_requests = request.own_load and not progress.nodes.follows
    found = [] if request.via_torch else check_for_nsys(target, for_load=sends_requests)
    space = needed_bytes(request, len(target.tree.ranks))
    found.append(checks.run("disk", lambda: checks.disk_space([request.folder, target.temp], space)))
    if failed := [check.text for check in found if check.status == "failed"]:
        raise NsyspipeError("\n".join(failed))
    if sends_requests:
        traffic.own_load(target.server, request, warm_up=True)  # refuses a batch or a context that cannot fit
    notes = [] if progress.nodes.follows else target.server.notes  # only the leader's settings are used
    for warning in [check.text for check in found if check.status == "warning"] + notes:
        progress.warn(warning)
    if request.via_torch and any(map(injection_library, target.tree.rank_processes)):
        raise NsyspipeError("the server is under nsys, and cannot have two profilers. Leave out --via torch.")
    progress.nodes.meet()
    if target.to_attach and not request.via_torch:
        progress.confirm(ATTACH_RISK)
    progress.nodes.meet()


def record_with_torch(target: Target, request: Request, progress: Progress) -> Recorded:
    profiler = Profiler(target.server, len(target.tree.ranks) if target.tree.ranks_are_certain else None)
    untraced = traffic.measure_own(target, request, progress)
    make_private(request.folder)
    with server_gpus(target.tree) as gpus, ExitStack() as stack:
        if not request.own_load:
            untraced = stack.enter_context(traffic.other_traffic(target, request, progress)).untraced
        manifest = with_step(describe(target, request, "torch"), untraced.measurement)
        conditions = Conditions(target, request, gpus)

        @contextmanager
        def load(is_test: bool) -> Iterator[None]:
            """Our requests are new for the window, so that they ask for no cache to outlast the test."""
            own = traffic.own_load(target.server, request, False, GUARD_SECONDS) if request.own_load else None
            with own or nullcontext():
                if not is_test:  # not afterwards: requests pile up while the server writes its traces
                    conditions.count_requests()
                yield

        step_ms = untraced.measurement.pace_ms if untraced.measurement else None
        traces = profiler.record(request.folder, request.steps, step_ms, progress, load)
        manifest = replace(
            conditions.add_to(manifest, conditions.idle_replicas),
            nvlink=gpus.nvlink(),
            traces=[t.name for t in traces],
        )
    write_manifest(request.folder, manifest)
    return Recorded(manifest, samples=untraced.samples)


def record_with_nsys(target: Target, request: Request, progress: Progress, lock: socket.socket) -> Recorded:
    variables, nodes = target.variables, progress.nodes
    if target.session:
        _recover(target, target.session, progress)
    with ExitStack() as on_failure:
        if not (session := target.session):
            progress.stage("trying the attach on a throwaway process")
            tried = open_tried_session(target.nsys, target.tree.rank_processes, target.gpus)
            on_failure.callback(join.discard_session, tried.session)
            session, variables = tried.session, tried.variables
            if tried.skipped:
                progress.warn(f"the attach could not be tried on a throwaway process: {tried.skipped}.")
        began = time.monotonic()
        untraced = traffic.measure_own(target, request, progress)
        measurement, load_seconds = untraced.measurement, time.monotonic() - began
        step_ms = measurement and measurement.pace_ms
        step_seconds = step_ms / 1000 if step_ms else UNKNOWN_STEP_SECONDS
        window_seconds = 3 * request.steps * step_seconds if request.own_load else request.seconds
        with nodes.turn():
            plan, failures = _prepare_stop(target, step_seconds, window_seconds, progress)
        nodes.meet()  # none is attached unless all can be stopped
        on_failure.pop_all()
    with nodes.turn():
        missing = _attach(target, variables, failures, progress)
    manifest = with_step(describe(target, request, "launch" if target.launched else "attach"), measurement)
    manifest = replace(manifest, missing_ranks=missing, nodes=nodes.count, node=nodes.number)
    if target.has_window_limit:
        window_limit.count_window(session)
    # Nodes start and stop in turns, and each records while it waits for the others.
    limit = SPARE_SECONDS * nodes.count + window_seconds + 2 * load_seconds
    watchdog = Watchdog(lock)
    was_traced = False

    def start(manifest: Manifest) -> Manifest:
        nonlocal was_traced
        was_traced = bool(abandoned_windows(session, target.temp))
        if manifest.measured_ms and was_traced:
            progress.warn(unknown_step("an earlier capture's recording ran while it was measured"))
            manifest = replace(manifest, measured_ms=None, measured_spread_ms=None)
        nodes.meet()
        job = Job(session, plan, target.temp, request.folder.absolute(), manifest, limit)
        with nodes.turn():
            progress.stage("starting the recording")
            if held_seconds := watchdog.start(job):
                _report_standstill("hold", held_seconds, progress)
        nodes.meet()
        return manifest

    turn = ExitStack()
    try:
        recorded = _window(target, request, progress, manifest, start)
        turn.enter_context(nodes.turn())
    except BaseException:
        if watchdog.recording:
            progress.note(
                "stopping the recording safely. That goes on in the background if you interrupt it."
            )
            if isinstance(outcome := watchdog.finish(), NsyspipeError):
                progress.warn(str(outcome))
        raise
    with turn:
        progress.stage("stopping the recording")
        stopped = watchdog.finish()
    if not isinstance(stopped, Stopped):
        raise stopped
    _report_standstill(stopped.way, stopped.seconds, progress)
    manifest = replace(recorded.manifest, traces=[stopped.report.name], stop=stopped.way)
    samples = untraced.samples or recorded.samples
    return Recorded(manifest, recorded.window_ns, () if was_traced else samples)


def _recover(target: Target, session: Session, progress: Progress) -> None:
    """From a capture whose processes were all killed. The watchdog stops a recording that it left running."""
    if abandoned_pauses(session):
        progress.stage("resuming the server, which a killed capture left paused")
        resume_abandoned(target.server, session)
    for window in abandoned_windows(session, target.temp):
        for report in window.glob("*.nsys-rep"):
            kept = keep_report(report, target.temp)
            progress.warn(f"a capture that was killed left its report. It is in {kept}.")


def _prepare_stop(
    target: Target, step_seconds: float, window_seconds: float, progress: Progress
) -> tuple[StopPlan, dict[int, str]]:
    """Also returns why a process has no agent, for each that has none."""
    progress.stage("making sure that the recording can be stopped safely")
    lacking = [target.tree.processes[pid] for pid in target.to_hold if pid not in target.agents]
    try:
        if lacking:
            checks.may_trace(lacking)
        failures = agent.load([process.pid for process in lacking], bool(owner_of(target.first_rank)))
    except NsyspipeError as error:
        failures = {process.pid: str(error) for process in lacking}
    # A rank without the agent cannot be attached, and so need not be held.
    # But nsys traces all that it launched.
    pids = [pid for pid in target.to_hold if target.launched or pid not in failures]
    if not pids:
        raise NsyspipeError(f"no rank could be attached: {next(iter(failures.values()))}")
    no_hold = next((failures[pid] for pid in pids if pid in failures), None)
    plan = plan_stop(target.server, pids, no_hold, step_seconds, window_seconds)
    return plan, failures


def _attach(
    target: Target, variables: dict[str, str], failures: dict[int, str], progress: Progress
) -> list[int]:
    """Returns the numbers of the ranks that are left out."""
    if target.launched:
        return []
    failures = failures | {
        p: "an earlier attach failed" for p in target.agents if target.profiler_of(p) == "failed"
    }
    if pids := [pid for pid in target.to_attach if pid not in failures]:
        progress.stage(f"attaching to {len(pids)} rank{'s' * (len(pids) > 1)}")
        failures |= join.attach(pids, variables)
    for pid, why in failures.items():
        progress.warn(f"{target.tree.describe(pid)} is left out: {why}.")
    if len(failures) == len(target.tree.ranks):
        raise NsyspipeError("no rank could be attached. Restart the server with `nsyspipe launch`.")
    return [rank.rank for rank in target.tree.ranks if rank.pid in failures]


def _window(
    target: Target,
    request: Request,
    progress: Progress,
    manifest: Manifest,
    start: Callable[[Manifest], Manifest],
) -> Recorded:
    """`start` begins the recording, and returns the manifest that an interrupted capture will save."""
    samples: tuple[Samples, ...] = ()
    with server_gpus(target.tree) as gpus, ExitStack() as stack:
        manifest = replace(manifest, nvlink=gpus.nvlink())
        if request.own_load and progress.nodes.follows:
            manifest = start(manifest)
        elif request.own_load:
            # Before the load, so that a fast server does not fill the report while nsys gets ready.
            manifest = start(manifest)
            progress.stage(f"recording {request.steps} steps")
            load = stack.enter_context(traffic.own_load(target.server, request, warm_up=False))
            load.wait_steps(WARM_STEPS)
            wait = partial(load.wait_steps, request.steps + 2)  # the window's edges cut two
        else:
            others = stack.enter_context(traffic.other_traffic(target, request, progress))
            manifest = start(with_step(manifest, others.untraced.measurement))
            samples = others.untraced.samples
            progress.stage(f"recording for {request.seconds:g} s")
            wait = partial(_watch, target, request.seconds, others.check)
        conditions = Conditions(target, request, gpus)
        conditions.count_requests()
        began = time.time_ns()
        if not progress.nodes.follows:
            wait()
        ended = time.time_ns()
        conditions.count_requests()
        began, ended, idle = progress.nodes.from_leader([began, ended, conditions.idle_replicas])
        return Recorded(conditions.add_to(manifest, idle), (began, ended), samples)


def _watch(target: Target, seconds: float, check_source: Callable[[], None]) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
        check_source()
        if not all(read_process(rank.pid) for rank in target.tree.ranks):
            raise NsyspipeError("the server ended during the window.")


def _report_standstill(way: str, seconds: float, progress: Progress) -> None:
    told = f"the server was {'held' if way == 'hold' else 'paused'} for {seconds:.2f} s"
    if seconds > USUAL_HOLD_SECONDS:
        progress.warn(f"{told}, far longer than usual.")
    else:
        progress.note(told)
