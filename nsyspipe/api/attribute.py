"""`attribute` and `classify`, for programs, commands and recipes alike."""

import math
import os
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from pathlib import Path

import polars as pl

from nsyspipe.analysis.executor import executor
from nsyspipe.analysis.expected_floor import FloorOptions
from nsyspipe.analysis.groups import group_for, groups_in, with_jumps
from nsyspipe.analysis.kernels import classify as categories
from nsyspipe.analysis.one_step import one_step
from nsyspipe.analysis.operators.table import add_benchmark
from nsyspipe.analysis.phases import PHASES
from nsyspipe.analysis.pipeline import Options, analyse
from nsyspipe.analysis.steps.find import Overrides
from nsyspipe.analysis.window import Window
from nsyspipe.api.frames import Result
from nsyspipe.bench import read_bench
from nsyspipe.errors import NsyspipeError
from nsyspipe.result import Attribution, Notice
from nsyspipe.trace.load import load
from nsyspipe.trace.manifest import Manifest
from nsyspipe.trace.sweep import sweep_points

StrPath = str | os.PathLike[str]


def attribute(
    traces: StrPath | Iterable[StrPath],
    *,
    step_ms: float | None = None,
    phase: str | None = None,
    by: str | None = None,
    step: int | str | None = None,
    rules: StrPath | Iterable[StrPath] = (),
    step_marker: str | None = None,
    step_kernel: str | None = None,
    model: StrPath | None = None,
    gpu: str | None = None,
    bandwidth: float | None = None,
    tp: int | None = None,
    batch: int | None = None,
    context: int | None = None,
    bench: StrPath | None = None,
    scheduler: str | None = None,
) -> Result:
    """Account for a step of one recording. The arguments are the flags of `nsyspipe attribute`.

    Raises NsyspipeError for input that cannot be used.
    """
    for name, amount in {"step_ms": step_ms, "bandwidth": bandwidth}.items():
        if amount is not None and not (isinstance(amount, Real) and 0 < amount < math.inf):
            raise NsyspipeError(f"{name} is {amount!r}. Give a positive number, without a unit.")
    for name, size in {"tp": tp, "batch": batch, "context": context}.items():
        if size is not None and not (isinstance(size, Integral) and size >= 1):
            raise NsyspipeError(f"{name} is {size!r}. Give a whole number, at least 1.")
    if step_marker is not None and step_kernel is not None:
        raise NsyspipeError("--step-marker and --step-kernel both say where steps begin. Give one of them.")
    if by not in (None, "batch"):
        raise NsyspipeError(f"--by is {by!r}. Give `batch`. A sweep's folder needs no such flag.")
    if phase is not None and phase not in PHASES:
        raise NsyspipeError(f"--phase is {phase!r}. Give one of: {', '.join(PHASES)}.")
    if not (paths := as_paths(traces)):
        raise NsyspipeError("no trace was given. Name a capture's folder or a trace file.")
    options = Options(
        rules=categories.load_rules(as_paths(rules)),
        phase=None if phase is None else PHASES[phase],
        overrides=Overrides(step_marker, step_kernel),
        floor=FloorOptions(None if model is None else Path(model), gpu, bandwidth, tp, batch, context),
        measured_ms=step_ms,
    )
    benchmark = None if bench is None else read_bench(Path(bench))
    with executor(scheduler) as map_tasks:

        def analysed(paths: list[Path]) -> tuple[Attribution, Window]:
            # Workers have their own current folder. Here, one file at a time bounds the memory.
            trace, manifest = (
                load([path.absolute() for path in paths], map_tasks) if scheduler else load(paths)
            )
            return analyse(trace, manifest or Manifest(), options, map_tasks)

        if points := sweep_points(paths):
            document, window = _sweep(points, options, analysed)
        else:
            document, window = analysed(paths)
            if by and document.step_count:
                document.groups = groups_in(window, document)
    if step is not None:
        document.step = one_step(window, step)
    document.traces, document.bench = [path.name for path in paths], benchmark
    if benchmark:
        add_benchmark(document, benchmark)
    return Result(document, window)


def _sweep(
    points: list[tuple[Path, Manifest]],
    options: Options,
    analysed: Callable[[list[Path]], tuple[Attribution, Window]],
) -> tuple[Attribution, Window]:
    """The largest capture's result, with a group for each capture."""
    if options.measured_ms or options.floor.batch or options.floor.context:
        raise NsyspipeError(
            "--step-ms, --batch and --context are for one capture. Name one folder of this sweep."
        )
    if len({manifest.phase for _, manifest in points}) > 1:
        raise NsyspipeError("some of these captures are of prefill and others of decode. Give one kind.")
    if len({(manifest.server, manifest.model) for _, manifest in points}) > 1:
        raise NsyspipeError(
            "these captures are of different servers or models, so they make no sweep. Name one, or compare "
            "two with `nsyspipe diff`."
        )
    groups, stepless = [], []
    for folder, manifest in points:
        document, window = analysed([folder])
        if document.step_count:
            groups.append(group_for(window, document, manifest, folder.name))
            shown = document, window
        else:
            stepless.append(folder.name)
    if groups:
        document, window = shown
    if stepless:
        text = f"No step was found in {', '.join(stepless)}: left out. Attribute one alone to see why."
        document.warnings.append(Notice("sweep_incomplete", text))
    document.groups = with_jumps(groups, document.phase)
    return document, window


def classify(names: Iterable[str], *, rules: StrPath | Iterable[StrPath] = ()) -> pl.DataFrame:
    """Each kernel name's `category`, the `rule` that gave it, and whether it computes on `fp4` weights."""
    given = pl.Series([names] if isinstance(names, str) else list(names), dtype=pl.String)
    found = categories.classify(given, categories.load_rules(as_paths(rules)))
    return found.select("name", "category", "rule", "fp4")


def as_paths(given: StrPath | Iterable[StrPath]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(path) for path in given]
