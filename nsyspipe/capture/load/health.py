"""Whether a server still gives tokens. /health will not do: a hung engine may pass it.

A request of a new kind can compile kernels, or reach code that has never run there. So the check repeats the
load's own first request, or sends none and watches other people's.
"""

import time

from nsyspipe.capture.load.own import greedy_request, story
from nsyspipe.capture.load.streams import Stream
from nsyspipe.capture.server.client import NoAnswer
from nsyspipe.capture.server.live import Server
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.routes import Call

POLL_S = 0.01


def check_tokens_flow(server: Server, timeout_s: float = 30) -> float | None:
    """The seconds until tokens came, or None if the server can be neither watched nor asked."""
    began = time.monotonic()
    try:
        if server.proven_request:
            _ask_each_replica(server, server.proven_request, timeout_s)
        elif not _watch_counters(server, timeout_s):
            if server.type.token_route and server.control:
                reply = server.control.call(Call("GET", server.type.token_route, timeout_s=timeout_s))
                if reply.status != 200:
                    raise NoAnswer(f"{server.type.token_route} answered {reply.summary}")
            elif server.load_refusal:
                return None
            else:
                _ask_each_replica(server, greedy_request(server, story(8, 0), 2), timeout_s)
    except NsyspipeError as error:
        raise NsyspipeError(f"the server gives no tokens: {error}") from error
    return time.monotonic() - began


def _ask_each_replica(server: Server, body: dict[str, object], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    streams = [
        Stream(server.require_load(), body, repeat=False, replica=server.replica_for(number))
        for number in range(server.replicas)
    ]
    try:
        for stream in streams:
            while not stream.completions[0].ended:
                if stream.error:
                    raise stream.error
                if time.monotonic() > deadline:
                    raise NoAnswer(f"/v1/completions did not answer in {timeout_s:.0f} s.")
                time.sleep(POLL_S)
    finally:
        for stream in streams:
            stream.close()


def _watch_counters(server: Server, timeout_s: float) -> bool:
    """Until each busy replica has taken a step. False if none is busy, or the server does not count steps."""
    deadline = time.monotonic() + timeout_s
    still = {place: each for place, each in enumerate(server.counters()) if each.running and each.totals}
    if not still:
        return False
    while still:
        if time.monotonic() > deadline:
            raise NoAnswer(f"it has requests, and its counters have not moved in {timeout_s:.0f} s.")
        time.sleep(10 * POLL_S)
        for place, now in enumerate(server.counters()):
            if place in still and (now.totals != still[place].totals or not now.running):
                del still[place]
    return True
