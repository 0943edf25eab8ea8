"""A steady decode load: streams that keep the server decoding until they are closed."""

import math
import time
from dataclasses import replace
from itertools import pairwise

from nsyspipe.capture.load.measurement import PARTS, SETTLING_CHUNKS, Measurement, interpret, pure_decode
from nsyspipe.capture.load.own import CONTEXT_MARGIN, MEASURE_S, OwnLoad, Stalled, story
from nsyspipe.capture.load.streams import Stream
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.routes import count

MEASURE_STEPS = 20
# Some schedulers reserve cache for all of `max_tokens`, so a request asks for its steps, and for the tokens
# that it gets while the others connect and prefill.
START_S, CONNECT_S = 0.5, 0.005
SMALLEST_CHUNK = 512  # of a prefill, with which a server may mix a decode step
EDGE_STEPS = 16  # settling, the profiler's slow first steps, and those that the window cuts
FASTEST_STEP_S = 0.0005
MOST_TOKENS_A_STEP = 8  # with speculation


class Load(OwnLoad):
    def _check_fit(self) -> None:
        server = self._server
        if server.prefill_node:
            raise NsyspipeError(
                "this is the prefill node of a prefill/decode pair: it never decodes. Give --phase prefill, "
                "or capture the decode node."
            )
        if 0 < (most := count(server.flags.get("max_running_requests")) or 0) < self._batch:
            raise NsyspipeError(f"the server runs at most {most} requests at once. Lower --batch.")
        if server.context_length and self._context + MEASURE_STEPS + CONTEXT_MARGIN > server.context_length:
            raise NsyspipeError(
                f"the server's context of {server.context_length} tokens leaves no room to decode after "
                f"{self._context}. Lower --context."
            )
        if self._room_in_cache < MEASURE_STEPS:
            raise NsyspipeError(
                f"the server's cache of {server.cache_tokens} tokens leaves {self._batch} requests of "
                f"{self._context} no room to decode. Lower --batch or --context."
            )

    @property
    def _room_in_cache(self) -> float:
        """The tokens that a request can add to its prompt."""
        page = count(self._server.flags.get("page_size")) or 0
        share = self._server.cache_tokens // self._batch if self._server.cache_tokens else math.inf
        return share - self._context - max(CONTEXT_MARGIN, page)

    def _start(self) -> None:
        self._run_probe(16 if self._warm_up else 8)
        max_tokens = self._max_tokens()
        self._streams = []
        for number in range(self._requests):
            body = self._body(story(self._words, number), max_tokens)
            self._streams.append(self._open(body, number, repeat=True))

        def decoding() -> int:
            return sum(len(stream.completions[-1].arrivals) > SETTLING_CHUNKS for stream in self._streams)

        most = 0

        def settled() -> bool:
            nonlocal most
            most = max(most, decoding())
            take_turns = all(len(stream.completions) > 2 for stream in self._streams)
            return most == self._requests or take_turns

        try:
            self._wait(settled, decoding, self._prefill_patience_s)
        except Stalled:
            if not most:
                raise
        if most < self._requests:
            raise NsyspipeError(
                f"the server decodes only {most} of the {self._requests} requests at once. "
                "Lower --batch or --context."
            )

    def _max_tokens(self) -> int:
        # The probe's first steps may have compiled kernels.
        late = [at for at, _ in self._probe.arrivals[len(self._probe.arrivals) // 2 - 1 :]]
        step_s = max(FASTEST_STEP_S, (late[-1] - late[0]) / (len(late) - 1) if len(late) > 1 else 0)
        steps = max(self._steps, MEASURE_STEPS) + EDGE_STEPS + self._batch * self._context // SMALLEST_CHUNK
        steps += math.ceil((self._seconds + START_S + CONNECT_S * self._requests) / step_s)
        tokens = steps * (MOST_TOKENS_A_STEP if self._server.speculative else 1)
        room = min(
            self._room_in_cache, (self._server.context_length or math.inf) - self._context - CONTEXT_MARGIN
        )
        # The prompts differ, and each may come out a little longer than was aimed for.
        return int(min(tokens, max(room - self._context // 8, room / 2)))

    def measure(self, seconds: float = MEASURE_S) -> Measurement:
        since = time.monotonic()
        others = (self._server.open_requests() or 0) - self._requests
        time.sleep(seconds)

        def chunks() -> int:
            return pure_decode([stream.completions for stream in self._streams], since).chunks

        self._wait(lambda: chunks() >= MEASURE_STEPS * self._requests, chunks, self._stall_s, poll_s=0.1)
        streams = [stream.completions for stream in self._streams]
        edges = [since + (time.monotonic() - since) * part / PARTS for part in range(PARTS)]
        parts = [pure_decode(streams, start, end) for start, end in pairwise([*edges, math.inf])]
        context = self._streams[0].completions[0].prompt_tokens or self._context
        measurement = interpret(parts, self._server, self._probe, self._batch, context)
        if others := max(0, others, (self._server.open_requests() or 0) - self._requests):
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
