"""All of a capture that happens where the server runs. The analysis follows, perhaps on another machine."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nsyspipe.audit import audit
from nsyspipe.capture import record
from nsyspipe.capture.finder import find_only_server
from nsyspipe.capture.folders import hand_to_sudo_user, only_capture_into, only_capture_of, require_unused
from nsyspipe.capture.load.own import let_last_load_drain
from nsyspipe.capture.request import Progress, Request
from nsyspipe.capture.target import Target, find_target, health
from nsyspipe.capture.tree import find_tree
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.files import replacing
from nsyspipe.support.nsys import export
from nsyspipe.trace.manifest import write_manifest
from nsyspipe.trace.samples import write_samples
from nsyspipe.trace.trim import trim

EXPORT_NAME = "trace.sqlite"


@dataclass(frozen=True)
class Taken:
    """What the analysis needs besides the files. It travels as JSON."""

    well: bool
    health: str  # a sentence
    ranks_are_certain: bool


class TakeFailed(NsyspipeError):
    """The server had been touched, so the user must also hear how it is."""

    def __init__(self, message: str, health: str) -> None:
        super().__init__(message)
        self.health = health


def take(request: Request, progress: Progress) -> Taken:
    with only_capture_into(request.folder):
        require_unused(request.folder)
        return _take(request, progress)


def _take(request: Request, progress: Progress) -> Taken:
    tree = find_tree(request.pid or find_only_server())
    well = None
    with only_capture_of(tree.ranks[0].pid) as lock:
        target = find_target(tree, request.url)
        if not request.pid:
            progress.stage(f"found {target.summary}")
        server = target.server
        progress.nodes.choose_leader(server.type.name, not server.load_refusal, request.own_load)
        record.check_and_ask(target, request, progress)
        try:
            if request.via_torch:
                recorded = record.record_with_torch(target, request, progress)
            else:
                recorded = record.record_with_nsys(target, request, progress, lock)
            for user in recorded.manifest.other_gpu_users:
                who = f"pid {user.pid} ({user.busy_percent:.0f}% busy)" if user.pid else "another process"
                progress.warn(
                    f"{who} also used GPU {user.gpu}, which makes the server's kernels take longer."
                )
            # This node's recording is worth having even if another's stop failed.
            with suppress(NsyspipeError):
                progress.nodes.meet()
            progress.stage("checking that the server is well")
            well = health(target)
            progress.note(well[1])
            _complete(recorded, target, request.folder, progress)
            let_last_load_drain(target.server)  # the next capture of a sweep would count its requests
        except NsyspipeError as error:
            said = f"failed while {progress.current}: {error}"
            raise TakeFailed(said, (well or health(target))[1]) from error
        except KeyboardInterrupt:
            progress.say(f"Interrupted while {progress.current}.")
            progress.say((well or health(target))[1])
            raise
        finally:
            hand_to_sudo_user(request.folder)
    return Taken(*well, tree.ranks_are_certain)


def _complete(recorded: record.Recorded, target: Target, folder: Path, progress: Progress) -> None:
    manifest = replace(recorded.manifest, audit=audit([rank.pid for rank in recorded.manifest.ranks]))
    if recorded.samples:
        write_samples(folder, recorded.samples)
    if recorded.window_ns:
        progress.stage("exporting the report")
        with replacing(folder / EXPORT_NAME, 0o600) as partial:
            export(folder / manifest.traces[0], partial, target.nsys)
            trim(partial, recorded.window_ns, progress.nodes.clock_offset_ns)
        manifest = replace(manifest, traces=[EXPORT_NAME])
    write_manifest(folder, manifest)
