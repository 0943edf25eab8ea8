"""Whether two sides may be compared, and putting their kernels on the same lines."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median

from msgspec.structs import replace

from nsyspipe.analysis.diff.noise import FEWEST_PAUSES, pauses
from nsyspipe.analysis.overhead import missed_ms
from nsyspipe.result import LINES, Attribution, Notice

Runs = Sequence[Attribution]

ALIKE = 1.1  # other people's traffic never gives quite the same batch twice
COMMON_SLOWDOWN = 1.05  # that is worth a warning


def batch(runs: Runs) -> float | None:
    known = _batches(runs)
    return fmean(known) if known else None


def _batches(runs: Runs) -> list[float]:
    """A result saved without `batch` may have it in its floor."""
    each = (run.batch or (run.floor and "batch" not in run.floor.assumed and run.floor.batch) for run in runs)
    return [float(count) for count in each if count]


def different_batch(before: Runs, after: Runs) -> Notice | None:
    old, new = batch(before), batch(after)
    if not old or not new:
        return None
    is_steady = old.is_integer() and new.is_integer()
    if max(old, new) <= min(old, new) * (1 if is_steady else ALIKE):
        return None
    text = f"Not comparable: the batch was {round(old, 1):g} before and {round(new, 1):g} after."
    return Notice("different_batch", text)


def common_slowdown(before: Runs, after: Runs) -> float:
    """How many times as long a call takes afterwards, for the median kernel. 1 if the sides share few."""

    def call_us(runs: Runs) -> dict[str, float]:
        tables = [
            {k.name: k.call_us for k in run.kernels if k.calls > 0.5 and k.call_us and k.category != "comm"}
            for run in runs
        ]
        shared = (name for name in tables[0] if all(name in table for table in tables))
        return {name: fmean(table[name] for table in tables) for name in shared}

    old, new = call_us(before), call_us(after)
    ratios = [new[name] / old[name] for name in old.keys() & new.keys()]
    return median(ratios) if len(ratios) > min(len(old), len(new)) / 3 else 1


def booked_alike(runs: Runs) -> list[Attribution]:
    """Another release, or other rules, may have put a kernel on another line. The last run's choice holds.

    What follows the head counts as sampling only if every run could tell.
    """
    categories = {kernel.name: kernel.category for run in runs for kernel in run.kernels}
    by_place = all(any(kernel.sampling_ms for kernel in run.kernels) for run in runs)

    def rebooked(run: Attribution) -> Attribution:
        kernels = [
            replace(kernel, category=categories[kernel.name], sampling_ms=kernel.sampling_ms * by_place)
            for kernel in run.kernels
        ]
        moved = [(old, new) for old, new in zip(run.kernels, kernels, strict=True) if old != new]
        ledger = {
            line: run.ledger[line] + sum(new.ms_on(line) - old.ms_on(line) for old, new in moved)
            for line in LINES
        }
        # A collective's time is split between two lines, and an edited result may name any line.
        is_sound = min(ledger.values()) > -1e-6 and abs(sum(ledger.values()) - run.step_ms) < 1e-3
        return replace(run, kernels=kernels, ledger=ledger) if is_sound else run

    return [rebooked(run) for run in runs]


def warnings(before: Runs, after: Runs) -> list[Notice]:
    found = [*_about_both(before, after)]
    for label, runs in (("Before", before), ("After", after)):
        if not all(run.step_count for run in runs):
            text = f"{label}: no decode step was found, so its figures are the whole window's."
            found.append(Notice("no_steps", text))
        if all(run.measured_ms for run in (*before, *after)) and (ms := fmean(map(missed_ms, runs))):
            text = f"{label}: the measured step left out slow steps, so the trace's {ms:.2f} ms are added."
            found.append(Notice("slow_steps_added", text))
        own = {notice.id: notice.text for run in runs for notice in run.warnings if notice.id != "no_steps"}
        found += [Notice(name, f"{label}: {text}") for name, text in own.items()]
    return found


def _about_both(before: Runs, after: Runs) -> Iterator[Notice]:
    if notice := different_batch(before, after):
        yield notice
    elif not 1 / COMMON_SLOWDOWN < (slowdown := common_slowdown(before, after)) < COMMON_SLOWDOWN:
        text = (
            f"Most kernels' times changed together, by {100 * (slowdown - 1):+.0f}%. With the same work, "
            "that points to the GPU's clocks (nvidia-smi -lgc locks them) or to another process on it."
        )
        yield Notice("different_clocks", text)
    for ((name, title), old), new in zip(_traits(before).items(), _traits(after).values(), strict=True):
        if old and new and old != new:
            yield Notice(f"different_{name}", f"The two differ in {title}: {old} before, {new} after.")
    categories = {kernel.name: kernel.category for kernel in before[0].kernels}
    if moved := sum(categories.get(k.name, k.category) != k.category for k in after[-1].kernels):
        text = f"Other rules put {moved} kernel(s) on another line. The later side's lines are used for both."
        yield Notice("different_rules", text)
    measured = [bool(run.measured_ms) for run in (*before, *after)]
    if any(measured) and not all(measured):
        text = "Only some of the runs have a measured step, so the traced steps are compared."
        yield Notice("partly_measured", text)
    if not all(measured) and (wanted := _steps_to_see_pauses(before, after)):
        text = (
            "Before has no pauses, but is so short that it may have missed them. "
            f"To be sure that they are new, record {wanted} steps of it."
        )
        yield Notice("short_baseline", text)


def _steps_to_see_pauses(before: Runs, after: Runs) -> int | None:
    old, new = (sum(len(pauses(run.step_times_ms)) for run in runs) for runs in (before, after))
    if old or new < FEWEST_PAUSES:
        return None
    wanted = FEWEST_PAUSES * sum(run.step_count for run in after) // new
    return wanted if sum(run.step_count for run in before) < wanted else None


def _traits(runs: Runs) -> dict[tuple[str, str], str]:
    """What should be equal in a fair comparison. Empty where it is unknown."""
    tokens = [run.tokens_per_step for run in runs if run.tokens_per_step]
    values: dict[tuple[str, str], Sequence[object]] = {
        ("ranks", "their number of ranks"): [len(run.ranks) for run in runs],
        ("gpus", "their GPUs"): [rank.gpu for run in runs for rank in run.ranks],
        ("layers", "their number of layers"): [run.layers for run in runs],
        ("speculation", "speculation, so judge them by tokens a second"): [
            "on" if count > 1 else "off" for count in tokens
        ],
    }
    return {key: " and ".join(sorted({str(one) for one in each if one})) for key, each in values.items()}
