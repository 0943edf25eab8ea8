"""A whole capture: take it where the server runs, and prove it here by analysing it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nsyspipe.capture.request import Progress, Request
from nsyspipe.capture.take import EXPORT_NAME, TakeFailed, Taken, take
from nsyspipe.errors import NsyspipeError
from nsyspipe.result import Attribution
from nsyspipe.trace.manifest import Manifest, read_manifest


class CaptureFailed(NsyspipeError):
    def __init__(self, message: str, result: Attribution | None) -> None:
        super().__init__(message)
        self.result = result  # the ledger of whatever was recorded


def capture(request: Request, take: Callable[[Request, Progress], Taken] = take) -> Attribution:
    """Returns what `attribute` makes of the capture. `take` may do its work on other machines."""
    progress, folder = Progress(request.yes), request.folder
    try:
        taken = take(request, progress)
        result = _analyse(folder, taken, progress)
    except TakeFailed as error:
        raise CaptureFailed(f"{error}\n{_salvage(folder)}\n{error.health}", None) from error
    except KeyboardInterrupt:
        progress.say(_salvage(folder))
        raise
    progress.stage(f"saved in {folder}. It holds keys and environments: share it through `nsyspipe scrub`.")
    return result


def _analyse(folder: Path, taken: Taken, progress: Progress) -> Attribution:
    progress.stage("analysing")
    result = None
    try:
        manifest = read_manifest(folder) or Manifest()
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
        return attribute(folder).document
    except NoKernelsError as error:
        raise NsyspipeError(f"no rank's kernels were recorded.{_why_not(folder, manifest)}") from error


def _why_not(folder: Path, manifest: Manifest) -> str:
    from nsyspipe.trace.trim import profiler_errors

    if EXPORT_NAME in manifest.traces and (errors := profiler_errors(folder / EXPORT_NAME)):
        return f" nsys says: {' '.join(errors)}"
    forked = " Under `nsys launch`, workers must be spawned, not forked." * (manifest.via == "launch")
    return f" Check that the server decodes on a GPU during the window, and record a longer one.{forked}"


def _verify(result: Attribution, manifest: Manifest, taken: Taken, folder: Path) -> None:
    steps = {rank.rank: rank.decode_steps for rank in result.ranks}
    if not taken.ranks_are_certain and any(steps.values()):
        return  # of an unknown program's processes, some may have a CUDA context and no part in decoding
    lacks = {
        "could not be attached": [r for r in manifest.ranks if r.rank in manifest.missing_ranks],
        "has no kernels": [r for r in manifest.ranks if r.rank not in (*steps, *manifest.missing_ranks)],
        "has no whole decode step": [r for r in manifest.ranks if steps.get(r.rank) == 0],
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
    return "Nothing was saved."
