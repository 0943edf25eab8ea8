"""The terms in which a server's module describes its HTTP routes. `capture` makes the requests."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: dict[str, Any] | list[Any] | None = None
    admin: bool = False
    timeout_s: float = 10
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    status: int  # 0 if there was no answer
    text: str = field(repr=False)
    summary: str  # the status and the start of the text, safe to show

    @property
    def json(self) -> dict[str, Any]:
        return json_object(self.text) if self.status == 200 else {}


class Get(Protocol):
    def __call__(self, path: str) -> Reply: ...


@dataclass(frozen=True)
class PauseRoutes:
    """A pause that keeps every request."""

    pause: Call
    resume: Call
    safe_since: tuple[int, ...]  # an older release knows no pause modes, and would abort the requests
    probe: Call  # changes nothing, and shows whether a pause would be accepted
    probe_passes: tuple[int, ...] = (200,)


@dataclass(frozen=True)
class ProfilerRoutes:
    """How /start_profile and /stop_profile behave."""

    stops_itself: bool = True  # after the steps that it was asked for, so that it needs no stop
    setup: str | None = None  # where the traces' folder is fixed at launch: how to start the server
    other_files: str | None = None  # a pattern in the names of traces that are no rank's


class StepTotals(NamedTuple):
    """Sums since the server's start. A step of eight requests adds 8 to `request_steps`."""

    steps: float
    request_steps: float
    request_seconds: float
    tokens: float
    # At least the prefills' time that `request_seconds` holds, once they have ended. None if it holds none.
    prefill_seconds: float | None


@dataclass(frozen=True)
class Counters:
    """What one data-parallel replica reports."""

    running: int
    waiting: int
    totals: StepTotals | None = None
    cache_tokens: int | None = None  # what its KV cache holds, where requests must reserve their share


def json_object(text: str | bytes) -> dict[str, Any]:
    """Empty for anything but a JSON object: other programs' ports answer with all sorts."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def count(value: Any) -> int | None:
    return value if type(value) is int and value >= 0 else None
