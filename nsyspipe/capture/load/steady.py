"""A steady decode load: `batch` streams that keep the server decoding until they are closed."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from nsyspipe.capture.load.measurement import PARTS, SETTLING_CHUNKS, Measurement, interpret, pure_decode
from nsyspipe.capture.load.streams import Completion, Rejected, Stream
from nsyspipe.capture.server.client import NoAnswer
from nsyspipe.capture.server.live import Server
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.routes import Call, objects

MAX_BATCH = 1000
MAX_CONTEXT = 1 << 21
MEASURE_S = 0.5
MEASURE_STEPS = 20
# Some schedulers reserve cache for all of `max_tokens`, so a request asks for a minute's worth and no more.
REQUEST_S = 60
REQUEST_TOKENS = (1024, 32768)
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


def _prompt(words: int, seed: int) -> str:
    """Each stream has its own, so that they share no cache and choose different experts."""
    opening = ["Once", "upon", "a", "time"]
    return " ".join((random.Random(seed).choices(VOCABULARY.split(), k=words) + opening)[-words:])


class Load:
    def __init__(
        self,
        server: Server,
        *,
        batch: int = 1,
        context: int = 128,
        steps: int = 50,
        warm_up: bool = True,
        stall_s: float = 60,
    ) -> None:
        self._client = server.require_load()
        self._server, self._batch, self._context, self._steps = server, batch, context, steps
        self._warm_up, self._stall_s = warm_up, stall_s
        self._streams: list[Stream] = []
        self._others: int | None = None
        self._probe = Completion()
        self._options: dict[str, Any] = {
            "ignore_eos": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        self._check_sizes()

    def _check_sizes(self) -> None:
        if not (1 <= self._batch <= MAX_BATCH and 1 <= self._context <= MAX_CONTEXT):
            raise NsyspipeError(f"--batch goes from 1 to {MAX_BATCH}, and --context from 1 to {MAX_CONTEXT}.")
        flags = self._server.flags
        most_requests = flags.get("max_running_requests")
        if (
            isinstance(most_requests, int)
            and flags.get("dp_size", 1) == 1
            and 0 < most_requests < self._batch
        ):
            raise NsyspipeError(f"the server runs at most {most_requests} requests at once. Lower --batch.")
        length = self._server.context_length
        if length and self._context + MEASURE_STEPS + CONTEXT_MARGIN > length:
            raise NsyspipeError(
                f"the server's context of {length} tokens leaves no room to decode after "
                f"{self._context}. Lower --context."
            )

    def __enter__(self) -> "Load":
        self._let_last_load_drain()
        self._others = self._server.open_requests()
        try:
            self._run_probe()
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for stream in self._streams:
            stream.close()
        if self._others is not None:
            self._server.last_load = time.monotonic(), self._others

    def _let_last_load_drain(self) -> None:
        """Its requests would enlarge this one's batch."""
        if self._server.last_load:
            closed, others = self._server.last_load
            while time.monotonic() < closed + DRAIN_S and (self._server.open_requests() or 0) > others:
                time.sleep(0.05)

    def _open(self, words: int, max_tokens: int, seed: int, *, repeat: bool) -> Stream:
        body = {"model": self._server.served_name, "prompt": _prompt(words, seed), "max_tokens": max_tokens}
        return Stream(self._client, body | {"temperature": 0, "stream": True} | self._options, repeat=repeat)

    def _run_probe(self) -> None:
        """One short request warms the server up, and shows its tokens per word and its speed."""
        words, tokens = min(self._context, PROBE_WORDS), 16 if self._warm_up else 4
        self._streams = [self._open(words, tokens, seed=0, repeat=False)]
        self._probe = self._streams[0].completions[0]
        try:
            self._wait(lambda: self._probe.ended, lambda: len(self._probe.arrivals), self._stall_s)
        except Rejected:
            # `ignore_eos` and the running count are extensions, which a strict server refuses.
            if self._server.type.name or "ignore_eos" not in self._options:
                raise
            self._options = {"stream_options": {"include_usage": True}}
            self._run_probe()

    def _start(self) -> None:
        probe_words = min(self._context, PROBE_WORDS)
        words = max(1, round(self._context * probe_words / (self._probe.prompt_tokens or probe_words)))
        max_tokens = self._max_tokens()
        self._streams = []
        for seed in range(self._batch):
            self._streams.append(self._open(words, max_tokens, seed, repeat=True))

        def decoding() -> int:
            return sum(len(stream.completions[-1].arrivals) > SETTLING_CHUNKS for stream in self._streams)

        try:
            patience_s = self._stall_s + self._context / SLOWEST_PREFILL_TOKENS_PER_S
            self._wait(lambda: decoding() == self._batch, decoding, patience_s)
        except Stalled:
            if not decoding():
                raise
            raise NsyspipeError(
                f"the server decodes only {decoding()} of the {self._batch} requests at once. "
                "Lower --batch or --context."
            ) from None

    def _max_tokens(self) -> int:
        fewest, most = REQUEST_TOKENS
        tokens = fewest
        if len(self._probe.arrivals) > 1:
            (start, before), (end, after) = self._probe.arrivals[0], self._probe.arrivals[-1]
            tokens = max(fewest, min(most, int(REQUEST_S * (after - before) / max(end - start, 1e-6))))
        tokens += self._steps
        if length := self._server.context_length:
            # The prompts differ, and each may come out a little longer than was aimed for.
            room = length - self._context - CONTEXT_MARGIN
            tokens = min(tokens, max(room - self._context // 8, room // 2))
        return tokens

    def measure(self, seconds: float = MEASURE_S) -> Measurement:
        since = time.monotonic()
        others = (self._server.open_requests() or 0) - self._batch
        time.sleep(seconds)

        def chunks() -> int:
            return pure_decode([stream.completions for stream in self._streams], since).chunks

        self._wait(lambda: chunks() >= MEASURE_STEPS * self._batch, chunks, self._stall_s, poll_s=0.1)
        streams = [stream.completions for stream in self._streams]
        edges = [since + (time.monotonic() - since) * part / PARTS for part in range(PARTS)]
        parts = [pure_decode(streams, start, end) for start, end in pairwise([*edges, math.inf])]
        context = self._streams[0].completions[0].prompt_tokens or self._context
        measurement = interpret(parts, self._server, self._probe, self._batch, context)
        if others := max(0, others, (self._server.open_requests() or 0) - self._batch):
            measurement = replace(measurement, includes_prefill=True)
            measurement.notes.append(
                f"The server had other requests ({others}), so the untraced step is that of a larger batch, "
                "with their prefill in it."
            )
        return measurement

    def wait_steps(self, steps: int) -> None:
        before = [self._steps_taken(stream) for stream in self._streams]

        def taken() -> int:
            return min(self._steps_taken(s) - start for s, start in zip(self._streams, before, strict=True))

        self._wait(lambda: taken() >= steps, taken, self._stall_s)

    def _steps_taken(self, stream: Stream) -> int:
        """At least so many. Where a step may give several tokens, only a chunk proves one."""
        started = [completion.arrivals for completion in stream.completions if completion.arrivals]
        if self._server.speculative is False:
            return sum(arrivals[-1][1] for arrivals in started)
        return sum(map(len, started))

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


class Stalled(NsyspipeError):
    """The server is there, and sends no tokens."""


def check_tokens_flow(server: Server, timeout_s: float = 30) -> float:
    """Return the seconds that a short request took. /health will not do: a hung engine may pass it."""
    if server.load_refusal and server.type.token_route and server.control:
        client, call = server.control, Call("GET", server.type.token_route, timeout_s=timeout_s)
    else:
        body = {"model": server.served_name, "prompt": _prompt(8, 0), "max_tokens": 2}
        client, call = server.require_load(), Call("POST", "/v1/completions", body, timeout_s=timeout_s)
    start = time.monotonic()
    try:
        reply = client.call(call)
    except NoAnswer as error:
        raise NsyspipeError(f"the server gives no tokens: {error}") from error
    if reply.status != 200 or (call.body and not objects(reply.json.get("choices"))):
        raise NsyspipeError(f"the server gives no tokens: {call.path} answered {reply.summary}")
    return time.monotonic() - start
