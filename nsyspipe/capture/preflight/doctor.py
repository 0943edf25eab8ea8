"""The checks of a capture, without the capture."""

import os
import tempfile
from pathlib import Path

from nsyspipe.capture.attach import join
from nsyspipe.capture.finder import NoServer, find_only_server
from nsyspipe.capture.folders import only_capture_of
from nsyspipe.capture.gpus import Gpus, read_gpus
from nsyspipe.capture.preflight import checks
from nsyspipe.capture.preflight.checks import Caution, Check
from nsyspipe.capture.preflight.target_checks import check_for_nsys
from nsyspipe.capture.preflight.trial import open_tried_session
from nsyspipe.capture.processes import Process, read_process
from nsyspipe.capture.record import needed_bytes
from nsyspipe.capture.request import Request
from nsyspipe.capture.target import find_target
from nsyspipe.capture.tree import find_tree
from nsyspipe.support.nsys import find_nsys

USUAL_CAPTURE = Request(pid=None, folder=Path())


def check(pid: int | None, url: str | None) -> list[Check]:
    """Without a pid, the only server there is checked, or else the machine alone."""
    try:
        pid = pid or find_only_server()
    except NoServer as error:
        return [Check("server", "warning", str(error)), *check_machine()]
    return check_server(pid, url)


def check_machine() -> list[Check]:
    gpus = read_gpus()
    found = [checks.run("nsys", lambda: checks.working_nsys(find_nsys()))]
    if found[0].status == "ok":
        found.append(checks.run("driver", lambda: checks.suitable_driver(find_nsys(), gpus)))
    # `nsyspipe launch` works without these two.
    found.append(checks.run("compiler", checks.compiler, needed=False))
    found.append(checks.run("ptrace", checks.may_trace, needed=False))
    found.append(_disk(Path(tempfile.gettempdir()), ranks=max(len(gpus.names), 1)))
    if all(check.status == "ok" for check in found) and (us := read_process(os.getpid())):
        found.append(checks.run("attach", lambda: _trial(find_nsys(), [us], gpus), needed=False))
    return found


def check_server(pid: int, url: str | None) -> list[Check]:
    tree = find_tree(pid)
    with only_capture_of(tree.ranks[0].pid):
        target = find_target(tree, url)
        found = [Check("server", "ok", target.summary), *check_for_nsys(target, for_load=False)]
        found += [_disk(target.temp, len(tree.ranks))]
        if not target.session and all(check.status != "failed" for check in found):
            found.append(checks.run("attach", lambda: _trial(target.nsys, tree.rank_processes, target.gpus)))
    # A capture can do without requests of its own.
    found.append(
        checks.run("load", lambda: f"requests go to {target.server.require_load().url}", needed=False)
    )
    return found + [Check("settings", "warning", note) for note in target.server.notes]


def _disk(temp: Path, ranks: int) -> Check:
    return checks.run("disk", lambda: checks.disk_space([Path(), temp], needed_bytes(USUAL_CAPTURE, ranks)))


def _trial(nsys: Path, ranks: list[Process], gpus: Gpus) -> str:
    tried = open_tried_session(nsys, ranks, gpus)
    join.discard_session(tried.session)
    if tried.skipped:
        raise Caution(f"it could not be tried on a throwaway process: {tried.skipped}.")
    return "works on a throwaway process"
