"""Continuous batching. Every rank runs this on the same commands, and so takes the same steps."""

import time

from nsyspipe.refserver.engine import Engine, Tokens
from nsyspipe.refserver.messages import (
    Abort,
    Command,
    Generate,
    Pause,
    Report,
    SetFaults,
    StartProfile,
    StopProfile,
)
from nsyspipe.refserver.settings import Fault, Settings

STALL_S = 0.003
STRAGGLER_S = 0.030
PAUSE_S = 0.100
STEPS_BETWEEN_PAUSES = 40


# Each delay has a function of its own, for a capture's Python samples to name.
def planted_stall() -> None:
    time.sleep(STALL_S)


def planted_straggler() -> None:
    time.sleep(STRAGGLER_S)


def planted_pause() -> None:
    time.sleep(PAUSE_S)


class StepCounters:
    """As in SGLang's /v1/loads. A decode step lasts from one decode launch to the next."""

    def __init__(self) -> None:
        self.decode_moments: tuple[float, ...] = (0,) * 6
        self.prefill_us = 0.0
        self.last_decode: float | None = None

    def count_decode(self, batch: int) -> None:
        now = time.monotonic()
        if self.last_decode is not None:
            us = (now - self.last_decode) * 1e6
            step = (1, batch, us, batch * batch, batch * us, batch)
            self.decode_moments = tuple(map(sum, zip(self.decode_moments, step, strict=True)))
        self.last_decode = now

    def count_prefill(self, launched: float) -> None:
        self.prefill_us += (time.monotonic() - launched) * 1e6
        self.last_decode = None


class Scheduler:
    def __init__(self, settings: Settings, replica: int, rank: int, engine: Engine) -> None:
        self.settings, self.replica, self.rank, self.engine = settings, replica, rank, engine
        self.faults = settings.faults
        self.paused = False
        self.steps = 0
        self.counters = StepCounters()
        self.waiting: list[Generate] = []
        self.running: list[Generate] = []
        self.in_flight: tuple[list[int], Tokens] | None = None
        self.profile: StartProfile | None = None
        self.answers: list[tuple[int, int | str]] = []
        engine.set_faults(self.faults)

    @property
    def _can_step(self) -> bool:
        return bool(self.waiting or self.running) and not self.paused and Fault.FREEZE not in self.faults

    @property
    def busy(self) -> bool:
        return self._can_step or self.in_flight is not None

    def iterate(self, commands: list[Command]) -> Report:
        self.answers = []
        for command in commands:
            self._handle(command)
        launched = self._launch() if self._can_step else None
        if self.settings.overlap:
            launched, self.in_flight = self.in_flight, launched
        if launched:
            ids, tokens = launched
            self.answers += zip(ids, tokens(), strict=True)
        if self.profile and self.profile.steps_left == 0:
            self._write_profile(self.profile)
        return Report(
            self.answers,
            len(self.running),
            len(self.waiting),
            self.counters.decode_moments,
            self.counters.prefill_us,
        )

    def _launch(self) -> tuple[list[int], Tokens]:
        if Fault.STALL in self.faults:
            planted_stall()
        if Fault.STRAGGLER in self.faults and self.rank == self.settings.tp - 1:
            planted_straggler()
        self.steps += 1
        if Fault.PAUSE in self.faults and self.steps % STEPS_BETWEEN_PAUSES == 0:
            planted_pause()
        if self.waiting and self._has_room(self.waiting[0]):
            batch = [self.waiting.pop(0)]
            launched = time.monotonic()
            tokens = self.engine.prefill(len(self.running), batch[0].prompt)
            self.counters.count_prefill(launched)
            self.running += batch
        else:
            batch = list(self.running)
            self.counters.count_decode(len(batch))
            tokens = self.engine.decode(len(batch))
        for request in batch:
            request.tokens_left -= 1
            if not request.tokens_left:
                self._retire(request.id)
        if self.profile and self.profile.steps_left and Fault.PROFILE_HANG not in self.faults:
            self.profile.steps_left -= 1
        return [request.id for request in batch], tokens

    def _has_room(self, new: Generate) -> bool:
        """As in SGLang under `ignore_eos`, a request reserves cache for all that it asks for."""
        reserved = sum(request.cache_tokens for request in (*self.running, new))
        fits = not self.running or reserved <= (self.settings.max_total_tokens or reserved)
        return fits and len(self.running) < self.settings.max_running_requests

    def _retire(self, request_id: int) -> None:
        self.waiting = [request for request in self.waiting if request.id != request_id]
        for slot, request in enumerate(self.running):
            if request.id == request_id:
                last = self.running.pop()
                if last is not request:
                    self.engine.move(len(self.running), slot)
                    self.running[slot] = last
                return

    def _handle(self, command: Command) -> None:
        match command:
            case Generate():
                self.waiting.append(command)
            case Abort():
                self._retire(command.id)
            case Pause():
                self.paused = command.paused
                self.counters.last_decode = None
            case SetFaults():
                self.faults = command.faults
                self.engine.set_faults(self.faults)
                self.answers.append((command.id, 0))
            case StartProfile() if self.profile:
                self.answers.append((command.id, "Profiling is already in progress."))
            case StartProfile():
                self.profile = command
                if Fault.PROFILE_HANG not in self.faults:
                    self.engine.start_profile()
                self.answers.append((command.id, 0))
            case StopProfile() if not self.profile:
                self.answers.append((command.id, "Profiling is not in progress."))
            case StopProfile() if self.profile and Fault.PROFILE_HANG not in self.faults:
                self._write_profile(self.profile)
                self.answers.append((command.id, 0))
            case StopProfile():
                self.profile = None

    def _write_profile(self, profile: StartProfile) -> None:
        self.profile = None
        place = f"-TP-{self.rank}" + f"-DP-{self.replica}" * (self.settings.dp > 1)
        self.engine.stop_profile(profile.folder / f"{profile.name}{place}.trace.json.gz")
