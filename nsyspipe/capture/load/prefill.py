"""A load of prefills alone: rounds of new prompts that ask for one token each.

requests   |=====>     |=====>     |=====>
GPU         ■■ ■■ rest  ■■ ■■ rest  ■■ ■■       a long prompt takes several steps
"""

import math
import random
import threading
import time
from dataclasses import dataclass
from statistics import fmean

from nsyspipe.capture.load.measurement import Measurement, Prefill, spread
from nsyspipe.capture.load.own import CONTEXT_MARGIN, MEASURE_S, OwnLoad, story
from nsyspipe.capture.load.streams import Rejected
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.routes import count

REST_S = 0.05  # long enough for the analysis to see that the server waited for a request
MEASURE_ROUNDS = 3
USUAL_CHUNK = 8192  # to reckon the steps of a round by, where the server does not tell its own
SMALLEST_VOCABULARY = 32000


@dataclass(frozen=True)
class Round:
    seconds: float  # from sending the prompts until the last has its token
    prompt_tokens: float  # their mean, as the server counts


class PrefillLoad(OwnLoad):
    def _check_fit(self) -> None:
        server = self._server
        if server.decode_node:
            raise NsyspipeError(
                "this is the decode node of a prefill/decode pair: it never prefills. Capture the other."
            )
        for name, tokens in (("context", server.context_length), ("cache", server.cache_tokens)):
            if tokens and self._context + CONTEXT_MARGIN > tokens:
                raise NsyspipeError(
                    f"the server's {name} of {tokens} tokens takes no prompt of {self._context}. "
                    f"Give --context {max(1, tokens - CONTEXT_MARGIN)} or less."
                )

    def _start(self) -> None:
        self._rounds: list[Round] = []
        self._takes_ids = True
        self._run_probe(1)
        # The first prompt of a length compiles kernels, so no figure comes from it.
        try:
            self._send_round()
        except Rejected:
            self._takes_ids = False
            self._send_round()
        self._error: NsyspipeError | None = None
        self._sender = threading.Thread(target=self._send_rounds, daemon=True)
        self._sender.start()

    def _prompt(self) -> str | list[int]:
        """Never the same, or the server's prefix cache would answer. Ids give the very length asked for."""
        if not self._takes_ids:
            return story(self._words, random.getrandbits(64))
        config = self._server.model_config or {}
        size = count(config.get("vocab_size")) or SMALLEST_VOCABULARY
        # Special tokens, such as an image's placeholder, lie at either end.
        return random.choices(range(size // 8, size // 2 + 1), k=self._context)

    def _send_round(self) -> Round:
        bodies = [self._body(self._prompt(), 1) for _ in range(self._requests)]
        began = time.monotonic()
        self._streams = [self._open(body, number) for number, body in enumerate(bodies)]
        answers = [stream.completions[0] for stream in self._streams]

        def answered() -> int:
            return sum(answer.ended for answer in answers)

        patience_s = self._batch * self._prefill_patience_s
        self._wait(lambda: self._closed.is_set() or answered() == len(answers), answered, patience_s)
        return Round(
            max(answer.first_token_at or began for answer in answers) - began,
            fmean(answer.prompt_tokens or self._context for answer in answers),
        )

    def _send_rounds(self) -> None:
        try:
            while not self._closed.wait(REST_S):
                self._rounds.append(self._send_round())
        except NsyspipeError as error:
            self._error = error
        finally:
            for stream in self._streams:
                stream.close()

    def _wait_rounds(self, total: int) -> None:
        while len(self._rounds) < total:
            if not self._sender.is_alive():
                raise self._error or NsyspipeError("the load has ended.")
            time.sleep(0.005)

    @property
    def _steps_a_round(self) -> int:
        return math.ceil(self._batch * self._context / (self._server.prefill_chunk or USUAL_CHUNK))

    def measure(self, seconds: float = MEASURE_S) -> Measurement:
        first = len(self._rounds)
        time.sleep(seconds)
        self._wait_rounds(first + MEASURE_ROUNDS)
        rounds = self._rounds[first:]
        times_ms = [1000 * each.seconds for each in rounds]
        context = round(fmean(each.prompt_tokens for each in rounds))
        prefill = Prefill(
            fmean(times_ms), spread(times_ms), (fmean(times_ms) + 1000 * REST_S) / self._steps_a_round
        )
        notes = []
        if self._others:
            notes.append(
                f"The server had other requests ({self._others}), and the time to first token includes "
                "waiting for them."
            )
        return Measurement(None, None, None, self._batch, context, notes=notes, prefill=prefill)

    def wait_steps(self, steps: int) -> None:
        """Until a round ends. A window from one such moment to another holds whole prompts."""
        self._wait_rounds(len(self._rounds) + math.ceil(steps / self._steps_a_round))
