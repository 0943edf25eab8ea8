"""`capture --via torch`: the server's own profiler, through /start_profile and /stop_profile.

The routes' answers prove little. A server may say yes when a worker's profiler failed, and a stop can block
for ever, after which a second one only gives 500. So success is judged by the files, and stop is sent once.

The server stands still while it writes them, for a time that grows with the steps. A test of a few steps
shows how long a traced step takes, and how long the window will freeze the server.
"""

import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from nsyspipe.capture.load.counters import await_steps
from nsyspipe.capture.request import Progress
from nsyspipe.capture.server.cleanup_guard import CleanupGuard
from nsyspipe.capture.server.client import NoAnswer
from nsyspipe.capture.server.live import Server
from nsyspipe.capture.torch_files import (
    TraceFolder,
    copy_traces,
    has_kernels,
    new_folder,
    recorded_seconds,
    traced_step_seconds,
)
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import known_servers
from nsyspipe.servers.routes import Call, Reply

TEST_STEPS, TEST_TIMEOUT_S = 5, 30
SLOWDOWN = 1.25  # of a step under the profiler, until the test has shown it
UNKNOWN_STEP_MS = 50
CUT_STEPS = 2  # by the edges of a window that we end
LONG_FREEZE_S = 3  # about the longest hold of a capture with nsys
GUARD_SECONDS = 0.5  # for the process that makes the calls to start
USE_NSYS = "Capture without --via torch: that way needs no route of the server's."


@dataclass(frozen=True)
class Window:
    traces: list[Path]
    freeze_s: float  # from the recording's end until the last file was written


class Profiler:
    def __init__(self, server: Server, ranks: int | None, timeout_s: float = 120) -> None:
        """Refuses a server whose profiler cannot be used, before any load is sent."""
        if not server.control:
            raise NsyspipeError(f"--via torch needs the server's HTTP port: {server.load_refusal}")
        if not server.type.profiler:
            able = ", ".join(each.title for each in known_servers().values() if each.profiler)
            raise NsyspipeError(f"--via torch works only with {able}. {USE_NSYS}")
        self._server, self._control, self._routes = server, server.control, server.type.profiler
        self._ranks, self._timeout_s = ranks or server.tp or 1, timeout_s
        if self._routes.setup and not server.profile_folder:
            missing = server.control.ask("/start_profile").status == 404
            lack = "has no /start_profile (404)" if missing else "names no folder for PyTorch traces"
            raise NsyspipeError(
                f"{server.type.title} {lack}. Start it with {self._routes.setup}.\n{USE_NSYS}"
            )

    def record(
        self,
        folder: Path,
        steps: int,
        step_ms: float | None,
        progress: Progress,
        load: Callable[[bool], AbstractContextManager[object]] = nullcontext,
    ) -> list[Path]:
        """Copy each rank's trace of `steps` steps into `folder`. `load(is_test)` keeps the server busy."""
        try:
            return self._test_and_record(folder, steps, step_ms or UNKNOWN_STEP_MS, progress, load)
        except OSError as error:
            raise NsyspipeError(
                f"cannot use the folder for the server's traces: {error}. Run as the server's user."
            ) from error

    def _test_and_record(
        self,
        folder: Path,
        steps: int,
        step_ms: float,
        progress: Progress,
        load: Callable[[bool], AbstractContextManager[object]],
    ) -> list[Path]:
        progress.stage(f"testing the server's profiler on {TEST_STEPS} steps")
        step_s, timeout_s = SLOWDOWN * step_ms / 1000, min(self._timeout_s, TEST_TIMEOUT_S)
        with load(True):
            traces_in = self._folder()
            test = self._window(traces_in, TEST_STEPS, step_s, timeout_s, folder, progress, is_test=True)
        tested = float(TEST_STEPS)
        if not self._routes.stops_itself:
            step_s = traced_step_seconds(test.traces[0], self._server.type.markers) or step_s
            tested = recorded_seconds(test.traces[0]) / step_s or tested
        traces_in.discard()
        freeze_s = test.freeze_s * max(1, steps / tested)
        if freeze_s > LONG_FREEZE_S:
            fewer = int(tested * LONG_FREEZE_S / test.freeze_s)
            helps = test.freeze_s < LONG_FREEZE_S  # fewer steps than the test's may save nothing
            cure = f"With --steps {fewer} it is under {LONG_FREEZE_S} s." if helps else USE_NSYS
            progress.confirm(
                f"The server gives no client a token while it writes its traces: for {steps} steps, by the "
                f"test, about {freeze_s:.0f} s. {cure}"
            )
        progress.stage(f"recording {steps} steps with the server's profiler")
        with load(False):
            traces_in = self._folder()
            window = self._window(traces_in, steps, step_s, self._timeout_s, folder, progress)
        traces = copy_traces(window.traces, folder)
        traces_in.discard()
        return traces

    def _folder(self) -> TraceFolder:
        if fixed := self._server.profile_folder:
            return TraceFolder(self._server.front_end.path(fixed), fixed, temporary=False)
        return new_folder(self._server.front_end)

    def _window(
        self,
        traces_in: TraceFolder,
        steps: int,
        step_s: float,
        timeout_s: float,
        salvage_to: Path,
        progress: Progress,
        *,
        is_test: bool = False,
    ) -> Window:
        old, window_s = set(traces_in.sizes()), (steps + CUT_STEPS) * step_s
        body = self._server.type.profile_request(steps, traces_in.theirs)
        start = Call("POST", "/start_profile", body, admin=True, timeout_s=timeout_s)
        stop = Call("POST", "/stop_profile", admin=True, timeout_s=timeout_s)
        traces: dict[Path, bool] = {}
        asked = time.time()
        with CleanupGuard(self._control, start, stop, limit_s=window_s + timeout_s) as profile:
            began = time.time()
            self._check_start(profile.reply, traces_in)
            if self._routes.stops_itself:
                of_one = max(1, self._ranks // self._server.replicas)
                traces = self._wait_for_traces(traces_in, old, 2 * window_s + timeout_s / 3, of_one)
                if of_one <= len(traces) < self._ranks:  # an idle replica never counts its steps off
                    traces = self._wait_for_traces(traces_in, old, 1 + time.time() - began)
                if len(traces) >= self._ranks:
                    profile.dismiss()
            elif self._server.profiles_front_end:
                time.sleep(window_s)  # a trace of the counters being read takes minutes to write
            else:
                # By the clock alone, a server that has sped up since the test would freeze for longer.
                await_steps(self._server, steps + CUT_STEPS, window_s)
            ended = time.time()
        stopped, answered = profile.undone, time.time()
        if len(traces) < self._ranks:
            # An error here may only mean that the step count ended the window first.
            traces = self._wait_for_traces(traces_in, old, timeout_s if isinstance(stopped, Reply) else 1)
        if len(traces) < self._ranks:
            saved = f", saved in {salvage_to}" if copy_traces(list(traces), salvage_to) else ""
            how = f"/stop_profile answered {stopped.summary}." if isinstance(stopped, Reply) else stopped
            raise NsyspipeError(
                f"the server agreed to start, but {len(traces)} of {self._ranks} ranks wrote a trace{saved}. "
                f"{how} No second stop was sent: it could only fail, or crash the server. "
                f"Late files would land in {traces_in.theirs}.\n{USE_NSYS}"
            )
        if is_test and isinstance(stopped, NoAnswer):
            raise NsyspipeError(
                f"{stopped} That was for a few steps, so a whole window could stall the server for minutes. "
                f"Its files are in {traces_in.theirs}.\n{USE_NSYS}"
            )
        # A replica that had no request rightly has no kernels.
        busy = [path for path, found in traces.items() if found]
        if not busy or (len(busy) < len(traces) and self._server.replicas == 1):
            traces_in.discard()
            raise NsyspipeError(
                f"{min(traces.keys() - busy).name} holds no kernel. Either the server had no requests, or "
                f"another profiler such as nsys is loaded in it.\n{USE_NSYS}"
            )
        if self._routes.stops_itself:
            freeze_s = max(0, *(path.stat().st_mtime - began - recorded_seconds(path) for path in busy))
        else:
            freeze_s = answered - ended
        if began - asked > GUARD_SECONDS + 1:
            progress.note(f"starting its profiler stalled the server for up to {began - asked:.1f} s")
        report = progress.warn if freeze_s > LONG_FREEZE_S else progress.note
        report(f"the server stood still for {freeze_s:.2f} s while it wrote its traces")
        return Window(busy, freeze_s)

    def _check_start(self, reply: Reply, traces_in: TraceFolder) -> None:
        if reply.status == 200:
            return
        traces_in.discard()
        why = self._server.why_refused("/start_profile", reply)
        if reply.status == 404:
            why = "the server has no /start_profile (404). Check --url, which must not name a router."
        elif reply.status in (409, 500):
            why += " A profile may be open already: end it with POST /stop_profile."
        raise NsyspipeError(f"{why}\n{USE_NSYS}")

    def _wait_for_traces(
        self, traces_in: TraceFolder, old: set[Path], timeout_s: float, enough: int | None = None
    ) -> dict[Path, bool]:
        """The new files that are whole, and whether each holds a kernel."""
        deadline = time.monotonic() + timeout_s
        whole: dict[Path, bool] = {}
        last_sizes: dict[Path, int] = {}
        while len(whole) < (enough or self._ranks) and time.monotonic() < deadline:
            time.sleep(0.05)
            sizes = traces_in.sizes()
            for path in sorted(sizes.keys() - old - whole.keys()):
                if self._routes.other_files and re.search(self._routes.other_files, path.name):
                    continue
                if sizes[path] == last_sizes.get(path) and (found := has_kernels(path)) is not None:
                    whole[path] = found
            last_sizes = sizes
        return dict(sorted(whole.items()))
