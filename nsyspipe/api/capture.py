"""A whole capture: take it where the server runs, and prove it here by analysing it."""

import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from nsyspipe.capture.folders import hand_to_sudo_user, only_capture_into, require_unused
from nsyspipe.capture.request import Progress, Request
from nsyspipe.capture.take import EXPORT_NAME, TakeFailed, Taken, take
from nsyspipe.errors import NsyspipeError
from nsyspipe.result import Attribution
from nsyspipe.trace.manifest import Manifest

SAVED = "saved in {}. It holds keys and environments: share it through `nsyspipe scrub`."


class CaptureFailed(NsyspipeError):
    def __init__(self, message: str, result: Attribution | None) -> None:
        super().__init__(message)
        self.result = result  # the ledger of whatever was recorded


def capture(request: Request, take: Callable[[Request, Progress], Taken] = take) -> Attribution:
    """Returns what `attribute` makes of the capture. `take` may do its work on other machines."""
    progress = Progress(request.yes)
    result = _capture(request, take, progress)
    progress.stage(SAVED.format(request.folder))
    return result


def sweep(points: Sequence[Request], take: Callable[[Request, Progress], Taken] = take) -> Attribution:
    """One capture for each of `points`, whose folders lie side by side. Returns them as one result."""
    from nsyspipe.api.attribute import attribute

    progress, folder = Progress(points[0].yes), points[0].folder.parent
    # The largest goes first, so that a server that cannot hold it is not touched at all.
    in_order = sorted(points, key=lambda point: -point.batch * point.context)
    with only_capture_into(folder):
        require_unused(folder)
        try:
            for done, point in enumerate(in_order):
                progress.stage(f"{point.folder.name}, {done + 1} of {len(points)}")
                _capture(point, take, progress)
        except NsyspipeError as error:
            if not folder.exists():
                raise
            said = f"the sweep ended at {point.folder.name}: {error}\n{_salvage(folder)}"
            raise CaptureFailed(said, None) from error
        except KeyboardInterrupt:
            progress.say(_salvage(folder))
            raise
        finally:
            hand_to_sudo_user(folder)
    result = attribute(folder).document
    progress.stage(SAVED.format(folder))
    return result


def _capture(request: Request, take: Callable[[Request, Progress], Taken], progress: Progress) -> Attribution:
    folder = request.folder
    # Once polars is loaded, as after a sweep's first point, a read that Ctrl-C interrupts would go on.
    signal.siginterrupt(signal.SIGINT, True)
    taken = None
    try:
        taken = take(request, progress)
        return _analyse(folder, taken, progress)
    except TakeFailed as error:
        raise CaptureFailed(f"{error}\n{_salvage(folder)}\n{error.health}", None) from error
    except KeyboardInterrupt:
        if taken:  # until then, `take` says how the server is
            progress.say(f"Interrupted while analysing.\n{taken.health}")
        progress.say(_salvage(folder))
        raise


def _analyse(folder: Path, taken: Taken, progress: Progress) -> Attribution:
    from nsyspipe.trace.sources import find_sources

    progress.stage("analysing")
    result = None
    try:
        manifest = find_sources([folder])[1] or Manifest()
        result = _attribute(folder, manifest)
        _verify(result, manifest, taken, folder)
        if not taken.well:
            raise NsyspipeError("the capture is whole, but the server gave no tokens after it.")
    except NsyspipeError as error:
        said = f"failed while analysing: {error}\n{_salvage(folder)}\n{taken.health}"
        raise CaptureFailed(said, result) from error
    return result


def _attribute(folder: Path, manifest: Manifest) -> Attribution:
    from nsyspipe.api.attribute import attribute
    from nsyspipe.trace.recording import NoKernelsError

    try:
        return attribute(folder, phase=manifest.phase).document
    except NoKernelsError as error:
        raise NsyspipeError(f"no rank's kernels were recorded.{_why_not(folder, manifest)}") from error


def _why_not(folder: Path, manifest: Manifest) -> str:
    from nsyspipe.trace.trim import profiler_errors

    if EXPORT_NAME in manifest.traces and (errors := profiler_errors(folder / EXPORT_NAME)):
        return f" nsys says: {' '.join(errors)}"
    forked = " Under `nsys launch`, workers must be spawned, not forked." * (manifest.via == "launch")
    return (
        f" Check that the server {manifest.phase}s on a GPU in the window, and record a longer one.{forked}"
    )


def _verify(result: Attribution, manifest: Manifest, taken: Taken, folder: Path) -> None:
    steps = {rank.rank: rank.steps.kind.count(manifest.phase) for rank in result.ranks}
    if not taken.ranks_are_certain and any(steps.values()):
        return  # of an unknown program's processes, some may have a CUDA context and no part in decoding
    # Other people's requests need not reach every replica.
    busy = {rank.replica for rank in manifest.ranks if steps.get(rank.rank)}
    needed = [rank for rank in manifest.ranks if manifest.own_load or not busy or rank.replica in busy]
    lacks = {
        "could not be attached": [r for r in manifest.ranks if r.rank in manifest.missing_ranks],
        "has no kernels": [r for r in needed if r.rank not in (*steps, *manifest.missing_ranks)],
        f"has no whole {manifest.phase} step": [r for r in needed if steps.get(r.rank) == 0],
    }
    if faults := [f"rank {r.rank} (pid {r.pid}) {lack}" for lack, ranks in lacks.items() for r in ranks]:
        cure = _why_not(folder, manifest) if len(faults) > len(manifest.missing_ranks) else ""
        raise NsyspipeError(f"the capture is incomplete: {', '.join(faults)}.{cure}")


def _salvage(folder: Path) -> str:
    """Also removes a folder that has nothing in it."""
    with suppress(OSError):
        if names := sorted(path.name for path in folder.iterdir()):
            return f"Kept in {folder}: {', '.join(names)}."
        folder.rmdir()
    return f"Nothing was saved in {folder}."
