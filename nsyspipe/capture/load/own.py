"""What nsyspipe's own loads share: their prompts, the first short request, and waiting for tokens."""

import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from nsyspipe.capture.load.measurement import Measurement
from nsyspipe.capture.load.streams import Completion, Rejected, Stream
from nsyspipe.capture.server.live import Server
from nsyspipe.errors import NsyspipeError

MAX_REQUESTS = 1000
MAX_CONTEXT = 1 << 21
MEASURE_S = 0.5
# Servers keep a few places of the context for themselves, and speculation looks ahead.
CONTEXT_MARGIN = 16
SLOWEST_PREFILL_TOKENS_PER_S = 200
# Some servers go on decoding a request for two seconds after its stream has closed.
DRAIN_S = 4
PROBE_WORDS = 64
VOCABULARY = (
    "the river town old road king night water light house field story ship north winter stone garden "
    "letter market mountain child teacher music bridge forest morning small long found made kept saw and with"
)


class Stalled(NsyspipeError):
    """The server is there, and sends no tokens."""


def story(words: int, seed: int) -> str:
    """Each stream has its own, so that they share no cache and choose different experts."""
    opening = ["Once", "upon", "a", "time"]
    return " ".join((random.Random(seed).choices(VOCABULARY.split(), k=words) + opening)[-words:])


def greedy_request(server: Server, prompt: str | list[int], max_tokens: int) -> dict[str, Any]:
    body = {"model": server.served_name, "prompt": prompt, "max_tokens": max_tokens}
    return body | {"temperature": 0, "stream": True}


def let_last_load_drain(server: Server) -> None:
    """Its requests would enlarge the next one's batch."""
    if server.last_load:
        closed, others = server.last_load
        while time.monotonic() < closed + DRAIN_S and (server.open_requests() or 0) > others:
            time.sleep(0.05)


class OwnLoad(ABC):
    """`batch` requests on each replica, for as long as the block lasts."""

    def __init__(
        self,
        server: Server,
        *,
        batch: int = 1,
        context: int = 128,
        steps: int = 50,
        seconds: float = 0,
        warm_up: bool = True,
        stall_s: float = 60,
    ) -> None:
        """It is to last for `steps` steps and `seconds` more. Refuses what the server cannot hold."""
        self._client = server.require_load()
        self._server, self._batch, self._context = server, batch, context
        self._steps, self._seconds, self._warm_up, self._stall_s = steps, seconds, warm_up, stall_s
        self._requests = batch * server.replicas
        self._streams: list[Stream] = []
        self._closed = threading.Event()
        self._others: int | None = None
        self._probe = Completion()
        self._options: dict[str, Any] = {
            "ignore_eos": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        if not (1 <= self._requests <= MAX_REQUESTS and 1 <= context <= MAX_CONTEXT):
            raise NsyspipeError(
                f"--batch goes from 1 to {MAX_REQUESTS // server.replicas}, and --context from 1 to "
                f"{MAX_CONTEXT}."
            )
        self._check_fit()

    @abstractmethod
    def _check_fit(self) -> None: ...

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def measure(self, seconds: float = MEASURE_S) -> Measurement: ...

    @abstractmethod
    def wait_steps(self, steps: int) -> None: ...

    def __enter__(self) -> "OwnLoad":
        let_last_load_drain(self._server)
        self._others = self._server.open_requests()
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        for stream in self._streams:
            stream.close()
        if self._others is not None:
            self._server.last_load = time.monotonic(), self._others

    def _body(self, prompt: str | list[int], max_tokens: int) -> dict[str, Any]:
        return greedy_request(self._server, prompt, max_tokens) | self._options

    def _open(self, body: dict[str, Any], number: int, *, repeat: bool = False) -> Stream:
        return Stream(self._client, body, repeat=repeat, replica=self._server.replica_for(number))

    def _run_probe(self, tokens: int) -> None:
        """One short request warms each replica up, and shows the tokens per word and the speed."""
        body = self._body(story(min(self._context, PROBE_WORDS), seed=0), tokens)
        self._streams = [self._open(body, number) for number in range(self._server.replicas)]
        probes = [stream.completions[0] for stream in self._streams]
        try:
            self._wait(
                lambda: all(probe.ended for probe in probes),
                lambda: sum(len(probe.arrivals) for probe in probes),
                self._stall_s,
            )
        except Rejected:
            # `ignore_eos` and the running count are extensions, which a strict server refuses.
            if self._server.type.name or "ignore_eos" not in self._options:
                raise
            self._options = {"stream_options": {"include_usage": True}}
            self._run_probe(tokens)
        else:
            self._probe, self._server.proven_request = probes[0], body

    @property
    def _words(self) -> int:
        """Of a story of about `context` tokens."""
        probe_words = min(self._context, PROBE_WORDS)
        return max(1, round(self._context * probe_words / (self._probe.prompt_tokens or probe_words)))

    @property
    def _prefill_patience_s(self) -> float:
        return self._stall_s + self._context / SLOWEST_PREFILL_TOKENS_PER_S

    def _wait(
        self, done: Callable[[], bool], progress: Callable[[], int], patience_s: float, poll_s: float = 0.005
    ) -> None:
        best, deadline = -1, 0.0
        while not done():
            if error := next(filter(None, (stream.error for stream in self._streams)), None):
                raise error
            if (reached := progress()) > best:
                best, deadline = reached, time.monotonic() + patience_s
            elif time.monotonic() > deadline:
                raise Stalled(f"no token came in {patience_s:.0f} s. The server is hung, paused or full.")
            time.sleep(poll_s)
