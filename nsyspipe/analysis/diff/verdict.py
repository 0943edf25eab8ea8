"""A comparison in words: the headline, and the paragraph for a pull request."""

import math
from collections.abc import Iterator, Sequence

from nsyspipe.analysis.diff.result import Diff, KernelChange, LineChange
from nsyspipe.analysis.kernels.symbols import short_name

MOST_LINES = 3
LEAST_PART = 0.1  # of a change, for something beside it to be worth a word


def verdict(diff: Diff) -> str:
    if not diff.comparable:
        return diff.warnings[0].text
    if diff.regression_ms is None:
        return "Without decode steps on both sides, there is no telling whether the step changed."
    seen = diff.headline
    if not diff.regression_ms:
        return (
            f"The step changed by {seen.change_ms:+z.3f} ms ({seen.change_percent or 0:+z.1f}%), "
            f"which cannot be told from noise (±{seen.noise_ms:.3f} ms)."
        )
    word = "Slower" if diff.regression_ms > 0 else "Faster"
    text = f"{word} by {abs(diff.regression_ms):.3f} ms a step ({diff.regression_percent:+.1f}%)."
    if not (causes := _causes(diff)):
        return text
    return (
        f"{text} The largest part: {causes[0].name}, {causes[0].change_ms:+.3f} ms{_within(diff, causes[0])}."
    )


def _causes(diff: Diff) -> list[LineChange]:
    """The lines that moved the way the step did, the largest first."""
    sign = math.copysign(1, diff.regression_ms or 0)
    return [line for line in diff.lines if line.significant and sign * line.change_ms > 0]


def _within(diff: Diff, line: LineChange) -> str:
    """What makes most of the line's change, if one thing does."""

    def is_most(ms: float) -> bool:
        return ms / line.change_ms > 0.5

    if line.part == "waiting":
        is_paused = diff.pauses.significant and 0.5 < diff.pauses.change_ms / line.change_ms < 2
        return ", mostly in pauses" * is_paused
    for each in diff.replacements:
        if line.name in (each.new[0].category, each.vanished[0].category) and is_most(each.change_ms):
            return f", where {names(each.new)} replaced {names(each.vanished)}"
    for kernel in diff.kernels:
        if kernel.category == line.name and kernel.significant and is_most(kernel.change_ms):
            return f", from {short_name(kernel.name)}" + f" ({kernel.status})" * (kernel.status != "kept")
    return ""


def names(kernels: Sequence[KernelChange], width: int = 60) -> str:
    return short_name(kernels[0].name, width) + f" and {len(kernels) - 1} more" * (len(kernels) > 1)


def summary(diff: Diff) -> str:
    """What follows the verdict, to make a paragraph that stands alone."""
    return " ".join(_sentences(diff)) if diff.regression_ms is not None else ""


def _sentences(diff: Diff) -> Iterator[str]:
    step, old, new = diff.headline, diff.before, diff.after
    subject = "The untraced step" if diff.basis == "measured" else "The traced step"
    subject += ", less its graph launches," * (diff.basis == "traced" and diff.profiler.after_ms > 0)
    text = f"{subject} went from {step.before_ms:.3f} to {step.after_ms:.3f} ms"
    if diff.comparable and new.batch:
        text += f" at batch {round(new.batch, 1):g}"
    if old.tokens_per_second and new.tokens_per_second:
        text += f", or from {old.tokens_per_second:,.0f} to {new.tokens_per_second:,.0f} tokens a second"
    yield f"{text}."
    if not diff.comparable:
        return
    rest_ms = step.change_ms - (diff.regression_ms or step.change_ms)
    if abs(rest_ms) > LEAST_PART * abs(step.change_ms):
        yield f"That includes {rest_ms:+.3f} ms that may be noise."
    moved = [line for line in diff.lines if line.significant][:MOST_LINES]
    told = _causes(diff)[:1] if diff.regression_ms else []
    others = [
        f"{line.name} {line.change_ms:+.3f} ms"
        for line in moved
        if line not in told and abs(line.change_ms) > LEAST_PART * abs(moved[0].change_ms)
    ]
    if others:
        yield f"{'Other lines' if told else 'Lines'} that moved: {', '.join(others)}."
    operators = [each for each in diff.operators if each.significant][:MOST_LINES]
    if operators := [each for each in operators if abs(each.change_ms) > LEAST_PART * abs(step.change_ms)]:
        yield f"By operator: {', '.join(f'{each.name} {each.change_ms:+.3f} ms' for each in operators)}."
    for title, change in (("The traced p99", diff.p99), ("A prefill", diff.prefill)):
        if change and change.significant:
            yield f"{title} went from {change.before_ms:.1f} to {change.after_ms:.1f} ms."
