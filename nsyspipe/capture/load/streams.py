"""Streamed completions, and when their tokens arrive."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPResponse
from typing import Any

from nsyspipe.capture.server.client import NETWORK_ERRORS, Client
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import known_servers
from nsyspipe.servers.routes import Call, count, json_object, objects

MAX_EVENT_BYTES = 1 << 20
CONNECT_TIMEOUT_S = 10
REPLICA_HEADER = "X-Data-Parallel-Rank"  # SGLang's and vLLM's way around their own load balancers


class Rejected(NsyspipeError):
    """The server did not like the request's fields."""


@dataclass
class Completion:
    """One request. `arrivals` has the time of each chunk with the count of tokens so far."""

    arrivals: list[tuple[float, int]] = field(default_factory=list)
    prompt_tokens: int | None = None
    counted: bool = False  # the server counts tokens in every chunk; otherwise a chunk is taken for one
    total_tokens: int | None = None
    first_token_at: float | None = None  # also if that token is the last, and so no arrival
    ended: bool = False


class Stream:
    """Sends a request on a thread of its own, and with `repeat` sends it again whenever it ends."""

    def __init__(
        self, client: Client, body: dict[str, Any], *, repeat: bool, replica: int | None = None
    ) -> None:
        self.completions = [Completion()]
        self.error: NsyspipeError | None = None
        self._client, self._repeat = client, repeat
        headers = {} if replica is None else {REPLICA_HEADER: str(replica)}
        self._call = Call("POST", "/v1/completions", body, timeout_s=CONNECT_TIMEOUT_S, headers=headers)
        self._socket: socket.socket | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Servers abort a request whose connection closes."""
        self._closed = True
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        try:
            self._complete(self.completions[-1])
            while self._repeat and not self._closed:
                if len(self.completions[-1].arrivals) < 2:
                    raise NsyspipeError(
                        "the server ends each request at once, or sends it in one piece. "
                        "Bring a load with --load-command, or record its own traffic with --no-load."
                    )
                self.completions.append(Completion())
                self._complete(self.completions[-1])
        except NETWORK_ERRORS as error:
            self.error = self._client.no_answer(self._call, error)
        except NsyspipeError as error:
            self.error = error

    def _complete(self, completion: Completion) -> None:
        with closing(self._client.connection(CONNECT_TIMEOUT_S)) as connection:
            connection.connect()
            self._socket = connection.sock
            # Silence is judged by whoever waits for tokens: during a hold or a pause it is expected.
            connection.sock.settimeout(None)
            if self._closed:
                return
            with self._client.send(connection, self._call) as response:
                self._check(response)
                finished = False
                for event in _events(response):
                    finished |= self._record(event, completion)
        if not finished:
            raise NsyspipeError("the server broke off a stream of tokens. It may have died: see its log.")
        completion.ended = True

    def _check(self, response: HTTPResponse) -> None:
        if response.status == 200:
            return
        message = f"{self._client.url}/v1/completions answered {self._client.read(response).summary}"
        if response.status in (401, 403):
            raise NsyspipeError(f"{message}\n{self._client.key_cure()}")
        _refuse_decode_node(message)
        kind = Rejected if response.status in (400, 422) else NsyspipeError
        raise kind(f"{message}\nCheck --context and --url, or bring a load with --load-command.")

    def _record(self, event: dict[str, Any], completion: Completion) -> bool:
        now = time.monotonic()
        choice = next(iter(objects(event.get("choices"))), {})
        if event.get("error") or event.get("object") == "error" or choice.get("finish_reason") == "abort":
            detail = event.get("error") or event.get("message") or "aborted"
            message = f"the server dropped a request: {self._client.quote(str(detail))}"
            _refuse_decode_node(message)
            raise NsyspipeError(message)
        usage = next(iter(objects([event.get("usage")])), {})
        total = count(usage.get("completion_tokens"))
        completion.prompt_tokens = count(usage.get("prompt_tokens")) or completion.prompt_tokens
        completion.total_tokens = total or completion.total_tokens
        if choice:
            completion.first_token_at = completion.first_token_at or now
        if choice and not choice.get("finish_reason"):
            before = completion.arrivals[-1][1] if completion.arrivals else 0
            completion.counted = total is not None
            if total is None or total > before:
                completion.arrivals.append((now, total or before + 1))
        return bool(choice.get("finish_reason"))


def _refuse_decode_node(message: str) -> None:
    if any(server.needs_router and server.needs_router in message for server in known_servers().values()):
        raise NsyspipeError(f"{message}\nThis is a decode node: give its router's address with --url.")


def _events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    while line := response.readline(MAX_EVENT_BYTES):
        if line.startswith(b"data:") and (event := json_object(line[5:])):
            yield event
