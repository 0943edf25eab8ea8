"""What the scheduler asks of a device, and a device that only sleeps."""

import gzip
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from nsyspipe.refserver.settings import Fault

# Waits for a launched step, and returns a token for each of its requests.
Tokens = Callable[[], list[int]]


class Engine(Protocol):
    """Running requests fill the slots from 0 up, without holes."""

    def prefill(self, slot: int, prompt: list[int]) -> Tokens: ...
    def decode(self, batch: int) -> Tokens: ...
    def move(self, source: int, target: int) -> None: ...
    def set_faults(self, faults: frozenset[Fault]) -> None: ...
    def start_profile(self) -> None: ...
    def stop_profile(self, path: Path) -> None: ...


def prefill_marker(tokens: int) -> str:
    return f"step[EXTEND bs=1 toks={tokens}]"


def decode_marker(batch: int) -> str:
    return f"step[DECODE bs={batch}]"


class SleepingEngine:
    """Needs no PyTorch. Its profile shows each sleep as one kernel, `simulated_step`."""

    def __init__(self, step_ms: float) -> None:
        self.step_ms = step_ms
        self.events: list[dict[str, Any]] | None = None
        self.profile_began_us = 0.0

    def prefill(self, slot: int, prompt: list[int]) -> Tokens:
        self._step(prefill_marker(len(prompt)))
        return lambda: [0]

    def decode(self, batch: int) -> Tokens:
        self._step(decode_marker(batch))
        return lambda: [0] * batch

    def synchronize(self) -> None:
        """The sleep stands for the GPU, and by this name Python samples count it as a wait."""
        time.sleep(self.step_ms / 1000)

    def _step(self, marker: str) -> None:
        start_us = time.monotonic() * 1e6
        self.synchronize()
        if self.events is None:
            return
        span = {"ph": "X", "ts": start_us, "dur": time.monotonic() * 1e6 - start_us}
        host = span | {"pid": os.getpid(), "tid": os.getpid()}
        ids = {"correlation": len(self.events) + 1, "device": 0, "stream": 7}
        self.events += [
            host | {"cat": "user_annotation", "name": marker},
            host | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 0, "args": ids},
            span | {"cat": "kernel", "name": "simulated_step", "pid": 0, "tid": 7, "args": ids},
        ]

    def move(self, source: int, target: int) -> None:
        """A slot holds nothing here."""

    def set_faults(self, faults: frozenset[Fault]) -> None:
        """The faults that apply without a model are the scheduler's."""

    def start_profile(self) -> None:
        self.events, self.profile_began_us = [], time.monotonic() * 1e6

    def stop_profile(self, path: Path) -> None:
        span = {"ts": self.profile_began_us, "dur": time.monotonic() * 1e6 - self.profile_began_us}
        whole = {"ph": "X", "cat": "Trace", "name": "PyTorch Profiler (0)", "pid": "Spans", "tid": 0} | span
        events, self.events = [*(self.events or ()), whole], None
        path.write_bytes(gzip.compress(json.dumps({"schemaVersion": 1, "traceEvents": events}).encode()))
