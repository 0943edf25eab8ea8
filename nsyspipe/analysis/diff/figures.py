"""Each figure of two sides, with its noise. docs/diff.md gives the method."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean, stdev

from nsyspipe.analysis.diff import noise
from nsyspipe.analysis.diff.fairness import Runs, common_slowdown
from nsyspipe.analysis.diff.noise import Estimate
from nsyspipe.analysis.diff.result import Change
from nsyspipe.analysis.overhead import graph_tracing_ms, missed_ms
from nsyspipe.result import KERNEL_LINES, LINES, Attribution

Lines = Sequence[str]

WAITING_LINES = ("comm_wait", "host_gap", "device_gap")


class Figures:
    """A step is the GPU's work, its waiting, and the profiler's cost. Pauses are part of the first two."""

    def __init__(self, before: Runs, after: Runs) -> None:
        self.sides, self.runs = (before, after), [*before, *after]
        self.has_steps = all(run.step_count for run in self.runs)
        self.is_measured = self.has_steps and all(run.measured_ms for run in self.runs)
        # Without launch records, the host's gaps are on the line `unexplained`.
        hides_gaps = any(run.unexplained.missing_records > run.ledger["unexplained"] / 2 for run in self.runs)
        self.waiting_lines = (*WAITING_LINES, "unexplained") if hides_gaps else WAITING_LINES
        self.gpu_lines = tuple(line for line in LINES if line not in self.waiting_lines)
        self.host_lines = ("host_gap", "unexplained") if hides_gaps else ("host_gap",)
        self.least_ms = noise.LEAST_SHARE * min(run.step_ms for run in self.runs)
        # More runs average out what the host's speed and the GPU's clocks do to one.
        self.run_share = 1 / math.sqrt(min(len(before), len(after)))
        self.clocks = _clock_slowdown(before, after)

    def means(self, figure: Callable[[Attribution], float]) -> tuple[float, float]:
        before, after = self.sides
        return fmean(map(figure, before)), fmean(map(figure, after))

    def judged(self, name: str, estimate: Callable[[Attribution], Estimate], more_ms: float = 0) -> Change:
        old, new = (noise.over_runs([estimate(run) for run in runs]) for runs in self.sides)
        return self._change(name, old.ms, new.ms, old.margin_ms + new.margin_ms + more_ms)

    def _change(self, name: str, old_ms: float, new_ms: float, noise_ms: float) -> Change:
        return noise.change(name, old_ms, new_ms, max(self.least_ms, noise_ms) if self.has_steps else None)

    def _clock_share(self, figure: Callable[[Attribution], float]) -> float:
        """By what share the GPU's clocks alone may have moved a figure the way that it went."""
        old_ms, new_ms = self.means(figure)
        return max(0.0, (self.clocks if new_ms > old_ms else 1 / self.clocks) - 1) * self.run_share

    def measured(self) -> Change | None:
        if not self.is_measured:
            return None
        clocks_ms = self._clock_share(lambda run: run.measured_ms or 0) * min(
            self.means(lambda run: run.busy_ms)
        )
        return self.judged("measured", self._measured, clocks_ms)

    def _measured(self, run: Attribution) -> Estimate:
        measured_ms = run.measured_ms or 0.0
        # Once the GPU waits at all, the host's speed may set the whole step.
        idle_ms = max(0.0, measured_ms - run.step_ms + sum(run.ledger[line] for line in self.host_lines))
        drift_ms = noise.GPU_DRIFT * measured_ms + min(idle_ms, noise.HOST_DRIFT * measured_ms)
        scatter_ms = run.measured_spread_ms
        if scatter_ms is None:
            # The trace shows what share of the time is pauses, and the measurement saw as many again.
            paused_ms = min(idle_ms, measured_ms * run.percent(self._paused_ms(run, self.host_lines)) / 100)
            scatter_ms = paused_ms * noise.pause_uncertainty([run.step_times_ms]) / math.sqrt(2)
        # Slow steps that the measurement missed are the trace's, and as uncertain as its pauses.
        more_ms = missed_ms(run)
        doubt = max(noise.TRACED_HOST_DRIFT, noise.pause_uncertainty([run.step_times_ms]))
        return Estimate(measured_ms + more_ms, math.hypot(max(scatter_ms, drift_ms), doubt * more_ms))

    def profiler_ms(self, run: Attribution, lines: Lines = LINES) -> float:
        """It comes off the host's gaps, then off the device's."""
        left_ms = run.overhead_ms if self.is_measured else graph_tracing_ms(run)
        total_ms = 0.0
        for line in (*self.host_lines, "device_gap"):
            own_ms = min(left_ms, run.ledger[line])
            left_ms, total_ms = left_ms - own_ms, total_ms + own_ms * (line in lines)
        return total_ms

    def net_ms(self, run: Attribution, lines: Lines = LINES) -> float:
        return sum(run.ledger[line] for line in lines) - self.profiler_ms(run, lines)

    def of_lines(self, name: str, lines: Lines) -> Change:
        """Of GPU lines, or of waiting lines. The noise of one part must not hide a change in the other."""
        if self.is_measured and {"host_gap", "device_gap"} & {*lines}:
            # These are now what the measured step leaves over, and are as certain as it is.
            return self.judged(
                name, lambda run: Estimate(self.net_ms(run, lines), self._measured(run).margin_ms)
            )
        return self.joined(name, self.parts(lines))

    def parts(self, lines: Lines) -> list[Change]:
        """The lines' usual time, and what pauses add to it."""
        usual, paused = self._usual_change(lines), self.paused(lines)
        old_ms, new_ms = self.means(noise.quick_step_ms)
        if usual.change_ms * paused.change_ms < 0 and (new_ms - old_ms) / usual.change_ms < 0.5:
            # Where about half of the steps are slow, one side calls them pauses and the other usual.
            larger = max(usual, paused, key=lambda part: abs(part.change_ms))
            return [self._change("net", *_totals([usual, paused]), larger.noise_ms or 0)]
        return [usual, paused]

    def joined(self, name: str, parts: Sequence[Change]) -> Change:
        """If the significant parts make most of the change, the others' noise does not matter."""
        old_ms, new_ms = _totals(parts)
        certain = [part for part in parts if part.significant]
        is_most = sum(part.change_ms for part in certain) / (new_ms - old_ms or math.inf) > 0.5
        noises_ms = (part.noise_ms or 0 for part in (certain if is_most else parts))
        return self._change(name, old_ms, new_ms, math.hypot(*noises_ms))

    def _usual_change(self, lines: Lines) -> Change:
        old_ms, new_ms = self.means(lambda run: self._usual(run, lines).ms)
        if lines[0] in self.gpu_lines:
            more_ms = self._clock_share(lambda run: self._usual(run, lines).ms) * min(old_ms, new_ms)
        else:
            more_ms = self._tracing_ms(new_ms > old_ms, lines)
        return self.judged("usual", partial(self._usual, lines=lines), more_ms)

    def _usual(self, run: Attribution, lines: Lines) -> Estimate:
        paused_ms = self._paused_ms(run, lines)
        if lines[0] in self.waiting_lines:
            # Waiting is what makes the step times vary, so they tell how many steps are independent.
            count, drift = (
                noise.independent_steps(noise.usual_steps(run.step_times_ms)),
                noise.TRACED_HOST_DRIFT,
            )
        else:
            count, drift = _gpu_steps(run), noise.GPU_DRIFT
        scatter_ms = noise.SIGMAS * sum(_usual_deviation(run, line) for line in lines) / math.sqrt(count)
        drift_ms = drift * (sum(run.ledger[line] for line in lines) - paused_ms)
        return Estimate(self.net_ms(run, lines) - paused_ms, max(scatter_ms, drift_ms))

    def paused(self, lines: Lines) -> Change:
        """What pauses add to the lines. Those of all of a side's runs are counted together."""
        old_ms, new_ms = self.means(lambda run: self._paused_ms(run, lines))
        old_share, new_share = (
            max(noise.TRACED_HOST_DRIFT, noise.pause_uncertainty([run.step_times_ms for run in runs]))
            for runs in self.sides
        )
        slow_share = max(self.means(lambda run: run.slow_steps.share if run.slow_steps else 0))
        tracing_ms = slow_share * self._tracing_ms(new_ms > old_ms, lines)
        return self._change(
            "pauses", old_ms, new_ms, math.hypot(old_share * old_ms + new_share * new_ms, tracing_ms)
        )

    def _paused_ms(self, run: Attribution, lines: Lines) -> float:
        if not (slow := run.slow_steps):
            return 0.0
        each = (min(slow.share * slow.excess.get(line, 0), self.net_ms(run, [line])) for line in lines)
        return sum(max(0.0, ms) for ms in each)

    def _tracing_ms(self, after_is_slower: bool, lines: Lines) -> float:
        if not {*self.host_lines} & {*lines}:
            return 0.0
        return self._tracing_share(after_is_slower) * min(self.means(lambda run: run.p50_ms))

    def _tracing_share(self, after_is_slower: bool) -> float:
        """By what share of the quicker side's step tracing alone may have made the other side slower.

        Tracing slows CUDA calls and the code between them alike, so the idle time in calls tells by how much.
        The quicker side's host may have been busy for its whole step, hidden behind the GPU's work.
        """
        calls_ms = self.means(lambda run: sum(run.host_gap.values()) - run.host_gap.get("host_code", 0))
        quick_ms, slow_ms = calls_ms if after_is_slower else calls_ms[::-1]
        slowdown = min(slow_ms / quick_ms if quick_ms else math.inf, noise.MOST_TRACING_SLOWDOWN)
        return max(0.0, slowdown - 1) * self.run_share

    def of_part(
        self, name: str, part_ms: Callable[[Attribution], float], lines: Lines, drift: float
    ) -> Change:
        """A block or a kernel has its share of its lines' variance."""

        def estimate(run: Attribution) -> Estimate:
            ms, whole_ms = part_ms(run), sum(run.ledger[line] for line in lines)
            share = max(0.0, ms / whole_ms) if whole_ms > max(ms, 0) else 1
            deviation_ms = sum(run.deviation[line] for line in lines)
            return Estimate(
                ms, max(noise.SIGMAS * deviation_ms * math.sqrt(share / _gpu_steps(run)), drift * ms)
            )

        return self.judged(name, estimate, self._clock_share(part_ms) * min(self.means(part_ms)))

    def p50(self) -> Change | None:
        def estimate(run: Attribution) -> Estimate:
            return Estimate(run.p50_ms, self._margin_of_a_step(run, run.p50_ms))

        return self._traced_time("p50", estimate) if self.has_steps else None

    def p99(self) -> Change | None:
        def estimate(run: Attribution) -> Estimate:
            recurring_ms = min(run.p99_ms, noise.recurring_p99_ms(run.step_times_ms or [run.p99_ms]))
            return Estimate(run.p99_ms, run.p99_ms - recurring_ms + self._margin_of_a_step(run, recurring_ms))

        return self._traced_time("p99", estimate) if self.has_steps else None

    def prefill(self) -> Change | None:
        has_prefills = all(run.steps.prefill_ms for run in self.runs)
        return self._traced_time("prefill", _prefill) if has_prefills else None

    def _margin_of_a_step(self, run: Attribution, step_ms: float) -> float:
        gpu = self._usual(run, self.gpu_lines)
        drift_ms = noise.TRACED_HOST_DRIFT * (step_ms - gpu.ms)
        return gpu.margin_ms + max(drift_ms, self._usual(run, self.waiting_lines).margin_ms)

    def _traced_time(self, name: str, estimate: Callable[[Attribution], Estimate]) -> Change:
        old, new = (noise.over_runs([estimate(run) for run in runs]) for runs in self.sides)
        share = max(self._tracing_share(new.ms > old.ms), self._clock_share(lambda run: estimate(run).ms))
        more_ms = share * min(old.ms, new.ms)
        return noise.change(name, old.ms, new.ms, old.margin_ms + new.margin_ms + more_ms)


def _totals(parts: Sequence[Change]) -> tuple[float, float]:
    return sum(part.before_ms for part in parts), sum(part.after_ms for part in parts)


def _clock_slowdown(before: Runs, after: Runs) -> float:
    """A slowdown that most kernels share is noise, as far as the GPU's speed wanders within a run."""

    def wandering(run: Attribution) -> float:
        line = max(KERNEL_LINES, key=run.ledger.__getitem__)
        return run.deviation[line] / (run.ledger[line] or math.inf)

    most = 1 + noise.CLOCK_RANGE * max(map(wandering, (*before, *after)))
    return max(1 / most, min(common_slowdown(before, after), most))


def _gpu_steps(run: Attribution) -> int:
    """For the GPU's work, a trace counts as one independent step for each stretch, however many it holds."""
    return max(1, min(run.step_count, noise.STRETCHES))


def _usual_deviation(run: Attribution, line: str) -> float:
    """From step to step, without the pauses."""
    if not (slow := run.slow_steps):
        return run.deviation[line]
    usual = noise.usual_steps(run.step_times_ms)
    between = slow.share * (1 - slow.share) * min(abs(slow.excess.get(line, 0)), run.max_ms) ** 2
    rest_ms = math.sqrt(max(0.0, run.deviation[line] ** 2 - between))
    # That still holds the pauses' differences from each other, which the usual steps' own times do not.
    return min(rest_ms, stdev(usual)) if len(usual) > 1 else rest_ms


def _prefill(run: Attribution) -> Estimate:
    mean_ms = run.steps.prefill_ms or 0.0
    times = max((rank.times_of("prefill") for rank in run.ranks), key=len)
    deviation_ms = stdev(times) if len(times) > 1 else mean_ms / 4
    scatter_ms = noise.SIGMAS * deviation_ms / math.sqrt(len(times) or 1)
    return Estimate(mean_ms, max(scatter_ms, noise.TRACED_HOST_DRIFT * mean_ms))
