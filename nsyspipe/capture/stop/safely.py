"""Starting and stopping a recording while the server launches nothing, which is the only safe time."""

import shlex
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nsyspipe.capture.processes import read_process
from nsyspipe.capture.server.live import Server
from nsyspipe.capture.session import FLUSH_SECONDS, RECORDING, Session
from nsyspipe.capture.stop import hold
from nsyspipe.capture.stop.pause import noted_pause
from nsyspipe.errors import NsyspipeError

# Far more than nsys needs, because releasing a rank while nsys still works inside it is what hangs a server.
HOLD_LIMIT_SECONDS = 10
PATIENCE_SECONDS = 30
REHEARSAL_SECONDS = 8
START_HOLD_LIMIT_SECONDS = 3


@dataclass(frozen=True)
class StopPlan:
    server: Server
    pids: list[int]
    ways: list[str]  # of "hold" and "pause", the better first
    step_seconds: float
    patience_seconds: float
    hold_limit_seconds: float
    flush_seconds: float

    @property
    def server_is_alive(self) -> bool:
        return all(map(read_process, self.pids))


@dataclass(frozen=True)
class Stopped:
    report: Path
    way: str
    seconds: float  # for which the server stood still


class StillRecording(NsyspipeError):
    pass


def no_safe_stop(no_hold: str | None, no_pause: str | None) -> NsyspipeError:
    """An idle server is no way out: a request or a health check that arrives during the stop can hang it."""
    return NsyspipeError(
        "there is no safe way to stop a recording on this server, so none was started.\n"
        f"  hold:  {no_hold}\n  pause: {no_pause}\n"
        "Cure one of these, restart the server with `nsyspipe launch`, or capture with --via torch."
    )


def plan_stop(
    server: Server, pids: list[int], no_hold: str | None, step_seconds: float, window_seconds: float
) -> StopPlan:
    """Find the ways that work now, trying the hold for real unless `no_hold` says why it cannot work."""
    limit = HOLD_LIMIT_SECONDS + 2 * step_seconds
    if not no_hold:
        try:
            with hold.held(
                pids, step_seconds=step_seconds, patience_seconds=REHEARSAL_SECONDS, limit_seconds=limit
            ):
                pass
        except hold.HoldError as error:
            no_hold = str(error)
    no_pause = server.pause_refusal()
    ways = [way for way, refusal in (("hold", no_hold), ("pause", no_pause)) if not refusal]
    if not ways:
        raise no_safe_stop(no_hold, no_pause)
    # nsys needs about as long to process a fast rank's kernels as they took to run.
    flush_seconds = FLUSH_SECONDS + len(pids) * window_seconds
    return StopPlan(server, pids, ways, step_seconds, PATIENCE_SECONDS, limit, flush_seconds)


@contextmanager
def _paused(session: Session, plan: StopPlan) -> Iterator[float]:
    began = time.monotonic()
    settle = max(0.5, 3 * plan.step_seconds)
    with noted_pause(plan.server, session, limit_s=plan.hold_limit_seconds + settle, settle_s=settle):
        yield began


def _held(plan: StopPlan, patience_seconds: float, limit_seconds: float) -> AbstractContextManager[float]:
    return hold.held(
        plan.pids,
        step_seconds=plan.step_seconds,
        patience_seconds=patience_seconds,
        limit_seconds=limit_seconds,
    )


def _quiet(session: Session, plan: StopPlan, way: str) -> AbstractContextManager[float]:
    """Yields the time since which the server has been kept from its work."""
    if way == "pause":
        return _paused(session, plan)
    return _held(plan, plan.patience_seconds, plan.hold_limit_seconds)


def start_safely(session: Session, plan: StopPlan, report: Path) -> float | None:
    """Returns for how long the ranks were held, if they could be.

    CUPTI that is turned on in the middle of a launch can miss all kernels outside graphs from then until the
    server restarts. That does not hang the server, so a start goes ahead without a hold too.
    """
    limit = START_HOLD_LIMIT_SECONDS + 4 * plan.step_seconds
    seconds = None

    @contextmanager
    def held_if_possible() -> Iterator[None]:
        nonlocal seconds
        since = None
        with ExitStack() as quiet:
            with suppress(hold.HoldError):
                since = quiet.enter_context(_held(plan, REHEARSAL_SECONDS, limit))
            yield
        seconds = since and min(time.monotonic() - since, limit)

    session.start(report, plan.pids, held_if_possible() if "hold" in plan.ways else None)
    return seconds


def stop_safely(session: Session, plan: StopPlan) -> Stopped:
    refusals = []
    for way in plan.ways:
        with ExitStack() as quiet:
            try:
                since = quiet.enter_context(_quiet(session, plan, way))
            except NsyspipeError as error:
                refusals.append(f"{way}: {error}")
                if plan.server_is_alive:
                    continue
                since = None  # a server that has lost a rank can come to no more harm
            return _stop(session, plan, way, since, quiet)
    raise StillRecording(
        f"the server could not be kept still ({'; '.join(refusals)}), and stopping now could hang it.\n"
        + _still_recording(session)
    )


def _stop(session: Session, plan: StopPlan, way: str, since: float | None, quiet: ExitStack) -> Stopped:
    released: list[float] = []

    def release() -> None:
        quiet.close()
        released.append(time.monotonic())

    try:
        report = session.stop(plan.pids, release, plan.flush_seconds)
    except NsyspipeError as error:
        if not plan.server_is_alive:
            raise
        if (state := session.state()) == RECORDING:
            raise StillRecording(f"{error}\n{_still_recording(session)}") from error
        if state is None:
            raise NsyspipeError(
                f"{error}\nnsys itself has crashed or was killed, and the server cannot join another "
                "session. To capture it, restart it with `nsyspipe launch` and the newest nsys."
            ) from error
        raise
    return Stopped(report, way, min(released[0] - since, plan.hold_limit_seconds) if since else 0)


def _still_recording(session: Session) -> str:
    return (
        "nsys is STILL RECORDING, which slows the server and fills the disk. Capture again, which stops it "
        "first, or run this when the server is idle: "
        f"TMPDIR={shlex.quote(str(session.temp))} {shlex.quote(str(session.nsys))} "
        f"stop --session={session.id}"
    )
