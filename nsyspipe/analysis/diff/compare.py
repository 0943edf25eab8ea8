"""Compare the runs of two sides. docs/diff.md gives the method and the keys."""

from collections.abc import Mapping
from statistics import fmean

from msgspec.structs import asdict

from nsyspipe.analysis.diff import fairness, noise
from nsyspipe.analysis.diff.fairness import Runs
from nsyspipe.analysis.diff.figures import Figures
from nsyspipe.analysis.diff.gate import gate
from nsyspipe.analysis.diff.kernels import kernel_changes, replacements
from nsyspipe.analysis.diff.operators import operator_changes
from nsyspipe.analysis.diff.result import Change, Diff, FindingChange, LineChange, Side
from nsyspipe.analysis.diff.verdict import summary, verdict
from nsyspipe.result import BLOCKS, LINES


def compare(before: Runs, after: Runs, limits: Mapping[str, float]) -> Diff:
    runs = fairness.booked_alike([*before, *after])
    figures = Figures(runs[: len(before)], runs[len(before) :])
    measured = figures.measured()
    parts = (
        [measured] if measured else figures.parts(figures.gpu_lines) + figures.parts(figures.waiting_lines)
    )
    headline = measured or figures.joined("traced", parts)
    regression_ms = sum((part.change_ms for part in parts if part.significant), 0.0)
    if regression_ms < 0 < headline.change_ms:
        regression_ms = 0.0  # a step that grew is never called faster
    is_judged = figures.has_steps and headline.before_ms > 0
    kernels = kernel_changes(figures)
    diff = Diff(
        comparable=not fairness.different_batch(before, after),
        basis="measured" if measured else "traced",
        warnings=fairness.warnings(before, after),
        before=_side(before, headline.before_ms),
        after=_side(after, headline.after_ms),
        headline=headline,
        regression_ms=regression_ms if is_judged else None,
        regression_percent=100 * regression_ms / headline.before_ms if is_judged else None,
        measured=measured,
        step=noise.change("step", *figures.means(lambda run: run.step_ms)),
        p50=figures.p50(),
        p99=figures.p99(),
        prefill=figures.prefill(),
        gpu=figures.of_lines("gpu", figures.gpu_lines),
        waiting=figures.of_lines("waiting", figures.waiting_lines),
        profiler=noise.change("profiler", *figures.means(figures.profiler_ms)),
        pauses=figures.paused(LINES),
        lines=sorted((_line(figures, line) for line in LINES), key=lambda line: -abs(line.change_ms)),
        blocks=[_block(figures, block) for block in BLOCKS] if all(run.blocks for run in runs) else [],
        operators=operator_changes(figures, before, after),
        replacements=replacements(kernels),
        kernels=kernels,
        findings=_findings(before, after),
        host_settings=None,
    )
    diff.verdict, diff.summary = verdict(diff), summary(diff)
    diff.gate = gate(diff, limits) if limits else None
    return diff


def _side(runs: Runs, step_ms: float) -> Side:
    batch = fairness.batch(runs)
    has_rate = step_ms > 0 and all(run.step_count and run.phase == "decode" for run in runs)
    rate = 1000 * fmean(run.tokens_per_step or 1 for run in runs) / step_ms if has_rate else None
    return Side(
        traces=[name for run in runs for name in run.traces],
        runs=len(runs),
        ranks=len(runs[0].ranks),
        decode_steps=sum(run.step_count for run in runs),
        step_times_ms=[ms for run in runs for ms in run.step_times_ms],
        batch=batch,
        request_tokens_per_second=rate,
        tokens_per_second=rate * batch if rate and batch else None,
    )


def _line(figures: Figures, line: str) -> LineChange:
    change = figures.of_lines(line, [line])
    return LineChange(**asdict(change), part="waiting" if line in figures.waiting_lines else "gpu")


def _block(figures: Figures, block: str) -> Change:
    lines = [line for line in figures.gpu_lines if line != "comm"]
    return figures.of_part(block, lambda run: (run.blocks or {}).get(block, 0), lines, noise.GPU_DRIFT)


def _findings(before: Runs, after: Runs) -> list[FindingChange]:
    def mean_ms(runs: Runs, name: str) -> float | None:
        found = [finding.ms for run in runs for finding in run.findings if finding.id == name]
        return sum(found) / len(runs) if found else None

    names = dict.fromkeys(finding.id for run in (*after, *before) for finding in run.findings)
    return [FindingChange(name, mean_ms(before, name), mean_ms(after, name)) for name in names]
