# mypy: allow-untyped-calls
"""The GPU time that watching adds to a step, sampled with events that are read only once they have passed."""

from collections import deque

import torch

# Prime, so that the samples do not fall in step with a rotation or a compression ratio.
SAMPLED_EVERY = 53


class Timer:
    """Four stamps make a sample: around the work before a replay, and around the work after it."""

    def __init__(self, samples_ms: deque[float]) -> None:
        self._samples_ms = samples_ms
        self._events: list[torch.cuda.Event] = []

    def begin(self) -> bool:
        """Take a sample's first stamp, unless the last sample is still under way."""
        self.read()
        if len(self._events) == 4:
            return False
        self._events = []
        self.stamp()
        return True

    def stamp(self) -> None:
        self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[-1].record()

    def read(self) -> None:
        if len(self._events) == 4 and self._events[-1].query():
            pairs = zip(self._events[::2], self._events[1::2], strict=True)
            self._samples_ms.append(sum(start.elapsed_time(end) for start, end in pairs))
            self._events = []
