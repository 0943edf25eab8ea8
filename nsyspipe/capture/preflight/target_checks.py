"""The checks of a server before nsys records it. None of them changes anything."""

import re
from contextlib import suppress

from nsyspipe.capture import cupti
from nsyspipe.capture.preflight import checks, window_limit
from nsyspipe.capture.preflight.checks import Caution, Check
from nsyspipe.capture.processes import Process
from nsyspipe.capture.session import (
    READY_STATES,
    RECORDING,
    injection_library,
)
from nsyspipe.capture.stop.pause import abandoned_pauses
from nsyspipe.capture.stop.safely import no_safe_stop
from nsyspipe.capture.stop.watchdog import abandoned_windows
from nsyspipe.capture.target import Target
from nsyspipe.errors import NsyspipeError

# Nsight Compute and compute-sanitizer.
OTHER_TOOLS = re.compile(r"/(libcuda-injection|libsanitizer-collection)\.so")
RESTART = "Restart the server, with `nsyspipe launch` if you can."


def check_for_nsys(target: Target, for_load: bool) -> list[Check]:
    """With `for_load`, the capture is to send requests of its own."""
    found = []
    needed = {"container": _same_container, "ranks": _ranks, "session": _session, "nsys": _working_nsys}
    for name, check in needed.items():
        found.append(checks.run(name, lambda: check(target)))  # noqa: B023
        if found[-1].status == "failed":
            return found
    found.append(checks.run("driver", lambda: checks.suitable_driver(target.nsys, target.gpus)))
    if lacking := [target.tree.processes[pid] for pid in target.to_hold if pid not in target.agents]:
        # A server that nsys launched needs the agent only for the hold, and a pause can stand in for that.
        found.append(checks.run("compiler", checks.compiler, needed=not target.launched))
        found.append(checks.run("ptrace", lambda: checks.may_trace(lacking), needed=not target.launched))
    if target.launched or all(check.status != "failed" for check in found):
        no_agent = next(
            (c.text for c in found if c.name in ("compiler", "ptrace") and c.status != "ok"), None
        )
        found.append(checks.run("stop", lambda: _safe_stop(target, no_agent)))
    found.append(checks.run("cupti", lambda: _no_other_profiler(target)))
    if target.has_window_limit:
        found.append(checks.run("windows", lambda: window_limit.check(target.session)))
    if for_load:
        found.append(checks.run("load", lambda: f"requests go to {target.server.require_load().url}"))
    return found


def _working_nsys(target: Target) -> str:
    return checks.working_nsys(target.nsys)


def _ranks(target: Target) -> str:
    without = [process for process in target.tree.rank_processes if not process.uses_gpu()]
    if not without:
        return f"a CUDA context in each: pid {', '.join(str(rank.pid) for rank in target.tree.ranks)}"
    lack = f"no CUDA context in {', '.join(target.tree.describe(process.pid) for process in without)}"
    if target.server.flags.get("device") == "none":
        raise Caution(f"{lack}: the reference server only sleeps with --device none.")
    elsewhere = " If its workers run on other machines, as under Ray, capture there."
    is_engine = without[0].title.role == "engine"
    raise NsyspipeError(f"{lack}. Wait until the server has loaded its model.{elsewhere * is_engine}")


def _same_container(target: Target) -> str:
    for process in target.tree.rank_processes:
        for kind in ("mnt", "pid", "net"):
            try:
                same = process.shares_namespace(kind)
            except OSError as error:
                raise NsyspipeError(
                    f"pid {process.pid} may not be inspected. Run nsyspipe with sudo."
                ) from error
            if not same:
                raise NsyspipeError(
                    f"pid {process.pid} is in another {kind} namespace. Name its container with --container "
                    f"or --pod, and leave out --pid. Or run nsyspipe under `nsenter -a -t {process.pid}`."
                )
    return "the server shares our files, pids and network"


def _session(target: Target) -> str:
    if not target.under_nsys:
        if not target.to_attach:
            raise NsyspipeError(f"an earlier attach failed, and it cannot be tried twice. {RESTART}")
        return "none yet: the capture will attach"
    process = target.under_nsys[0]
    if not (session := target.session):
        raise NsyspipeError(
            f"pid {process.pid} has nsys's library, but its session cannot be found. {RESTART}"
        )
    state = session.state()
    if state is None or state == "Shutdown":
        raise NsyspipeError(f"the server's nsys session has ended, and it cannot join another. {RESTART}")
    if not (session.folder / "injection_files").is_dir():
        raise NsyspipeError(
            f"the files of the server's nsys session are gone from {session.temp}. A cleaner deleted "
            f"them, or another version of nsys that ran with the same TMPDIR. {RESTART}"
        )
    if state == RECORDING and abandoned_windows(session, target.temp):
        raise Caution("a capture that was killed has left nsys recording. The next one stops that first.")
    if state not in READY_STATES:
        raise NsyspipeError(
            f"somebody else is using nsys session {session.id}: its state is {state}. Wait for them."
        )
    if target.launched:
        _check_launch_flags(process, state)
    return f"{'launched under' if target.launched else 'attached to'} nsys, session {session.id}"


def _safe_stop(target: Target, no_agent: str | None) -> str:
    """As far as can be told before the agent is loaded. The capture then rehearses the hold."""
    has_gil = {
        pid: target.agents[pid].has_gil if pid in target.agents else target.tree.processes[pid].has_gil()
        for pid in target.to_hold
    }
    no_gil = (f"{target.tree.describe(pid)} has no GIL." for pid, gil in has_gil.items() if not gil)
    no_hold = no_agent or next(no_gil, None)
    if target.session and abandoned_pauses(target.session):
        raise Caution("a capture that was killed has left the server paused. The next one resumes it.")
    if not no_hold:
        return "the ranks can be held while nsys stops"
    if no_pause := target.server.pause_refusal():
        raise no_safe_stop(no_hold, no_pause)
    return "the server can be paused while nsys stops"


def _check_launch_flags(process: Process, state: str) -> None:
    commands = [ancestor.command for ancestor in process.ancestry()]
    if not (command := next((c for c in commands if re.match(r"(\S*/)?nsys (launch|profile) ", c)), None)):
        return
    # The server's own flags follow nsys's, and may look like them. A value follows a flag, and the program
    # does not.
    flags = "".join(re.findall(r"^\S+ \w+(?: -\S*=\S*| -[^\s=]+(?: [^-\s]\S*)?)*", command))
    if re.search(r"nsys profile .*(?<= )(-d|--duration)[= ]*0*[1-9]", flags):
        raise NsyspipeError(f"`nsys profile --duration` ends the server after its first window. {RESTART}")
    if state == "StartRange" and "nsys launch " in flags:
        raise NsyspipeError("somebody else has armed the nsys session with a capture range. Wait for them.")
    if (traced := re.search(r" (?:-t[= ]?|--trace[= ])(\S+)", flags)) and "cuda" not in traced[1]:
        raise NsyspipeError(f"nsys was launched without `-t cuda`, so it records no kernels. {RESTART}")
    if not re.search(r"--cuda-graph-trace[= ]node", flags):
        raise Caution(
            "nsys was launched without --cuda-graph-trace=node, so time inside CUDA graphs will be "
            "unexplained. `nsyspipe launch` sets it."
        )


def _no_other_profiler(target: Target) -> str:
    for process in target.tree.rank_processes:
        who = target.tree.describe(process.pid)
        if any(map(OTHER_TOOLS.search, process.mapped_files())):
            raise NsyspipeError(f"{who} runs under Nsight Compute or compute-sanitizer. {RESTART}")
        ours = injection_library(process)
        with suppress(OSError):  # the ptrace check reports that
            if (client := cupti.client_of(process.pid)) and (not ours or client.parent != ours.parent):
                raise NsyspipeError(
                    f"another profiler has CUPTI in {who}. PyTorch's keeps it from the first /start_profile "
                    f"on, even once it has stopped. Capture with --via torch, or: {RESTART}"
                )
    return "no other profiler is in the way"
