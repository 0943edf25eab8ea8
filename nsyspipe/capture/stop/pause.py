"""A pause that keeps every request. By default the servers' pause routes would drop them."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nsyspipe.capture.folders import make_scratch
from nsyspipe.capture.server.cleanup_guard import CleanupGuard
from nsyspipe.capture.server.client import NoAnswer
from nsyspipe.capture.server.live import Server
from nsyspipe.capture.session import Session
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.routes import Reply

RESUME_ATTEMPTS = 4


class StillPaused(NsyspipeError):
    pass


@contextmanager
def paused(server: Server, limit_s: float = 30, settle_s: float = 0.5) -> Iterator[None]:
    """A server may answer with a step still in flight, which `settle_s` must outlast."""
    if (refusal := server.pause_refusal()) or not server.control or not server.type.pause:
        raise NsyspipeError(f"the server cannot be paused: {refusal}")
    pause, resume = server.type.pause.pause, server.type.pause.resume
    guard = CleanupGuard(server.control, pause, resume, limit_s=limit_s, attempts=RESUME_ATTEMPTS)
    try:
        with guard:
            if guard.reply.status != 200:
                why = server.why_refused(pause.path, guard.reply)
                raise NsyspipeError(f"the server cannot be paused: {why}")
            time.sleep(settle_s)
            yield
    finally:
        outcome = guard.undone
        if outcome and not (isinstance(outcome, Reply) and outcome.status == 200):
            raise _still_paused(server, outcome.summary if isinstance(outcome, Reply) else str(outcome))


def _still_paused(server: Server, why: str) -> StillPaused:
    assert server.type.pause
    route = (server.control.url if server.control else "") + server.type.pause.resume.path
    return StillPaused(
        f"the server may still be paused: {why}\nResume it by sending POST {route} with the body {{}}."
    )


def _note_prefix(session: Session) -> str:
    return f"nsyspipe-paused-{session.id}-"


def abandoned_pauses(session: Session) -> list[Path]:
    return list(session.temp.glob(_note_prefix(session) + "*"))


@contextmanager
def noted_pause(server: Server, session: Session, limit_s: float, settle_s: float) -> Iterator[None]:
    """A pause outlives all our processes, so an empty folder tells the next capture that it was ours."""
    note = make_scratch(session.temp, session.owner, _note_prefix(session))
    resumed = True
    try:
        with paused(server, limit_s, settle_s):
            yield
    except StillPaused:
        resumed = False
        raise
    finally:
        if resumed:
            shutil.rmtree(note, ignore_errors=True)


def resume_abandoned(server: Server, session: Session) -> None:
    if not server.control or not server.type.pause:
        raise NsyspipeError("a capture that was killed left the server paused. Give --url to resume it.")
    resume = server.type.pause.resume
    try:
        reply = server.control.call(resume)
    except NoAnswer as error:
        raise _still_paused(server, str(error)) from error
    if reply.status != 200:
        raise _still_paused(server, server.why_refused(resume.path, reply))
    for note in abandoned_pauses(session):
        shutil.rmtree(note, ignore_errors=True)
