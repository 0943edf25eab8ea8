"""The watch around a replay."""

import itertools
import multiprocessing.util
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch

from .agreement import Agreement
from .eager import Comparison
from .layout import Layout
from .log import Log, explain
from .pool import Pool
from .process import capturing
from .recorder import PHASES, Recorder, Step
from .rules import BlockTable, Rows
from .scanner import RECORDED
from .summary import summarise
from .timer import SAMPLED_EVERY, Timer
from .watch import Watch, allowed_rows

T = TypeVar("T")

# Ticks, doubled, must fit in the marks' 31 bits.
MAX_STEPS = 100_000_000
_serials = itertools.count()


class Canary:
    """Checks what each replay changes in `pools` against what its batch allows.

    Arguments that cannot work raise ValueError here. After that the canary never raises: when it fails it
    switches itself off, says so on standard error, and its verdict is `failed`.
    """

    # Why something else may write the pools at any time. Then only the running requests' slots are guarded.
    _other_writer: str | None = None
    # Whether all pools always get the same batch and declarations. One launch then scans all, if alike.
    _pools_agree = False

    def __init__(
        self,
        pools: Sequence[Pool],
        *,
        log: str | os.PathLike[str] | None = None,
        steps: int | None = None,
        min_batch: int = 1,
        rotate: int | None = None,
        rotate_every: int = 16,
        between: bool = True,
        probe: bool = True,
        eager_every: int | None = None,
        tolerance: float = 0.0,
        snapshot_mb: int = 4096,
        watch_mb: int | None = None,
    ) -> None:
        counts = {"steps": steps, "rotate": rotate, "rotate_every": rotate_every, "eager_every": eager_every}
        for name, count in counts.items():
            if count is not None and not 1 <= count <= MAX_STEPS:
                raise ValueError(f"{name} must be from 1 to {MAX_STEPS}, not {count}")
        if not 0 <= tolerance < 1:
            raise ValueError(f"tolerance must be at least 0 and below 1, not {tolerance}")
        self._limit, self._min_batch = steps or MAX_STEPS, min_batch
        self._between = between = between and not self._other_writer
        self._eager_every, self._tolerance = eager_every, tolerance
        self._layouts = [Layout(pool) for pool in pools]
        at_once, stripes = _plan(self._layouts, rotate, watch_mb, snapshot_mb, bool(eager_every))
        # A rotation copies whole layers to the host, so the larger they are, the rarer it must be.
        self._rotate_every = rotate_every * stripes
        self._recent_steps: deque[int] = deque(maxlen=stripes)
        self._device = self._layouts[0].device
        self._on_gpu = self._device.type == "cuda"
        self._agreement = Agreement(self._agreement_name()) if eager_every else None
        self._log = self._open_log(log)
        # Ordinary tensors can be changed in any autograd mode, so that a step need not switch modes.
        with torch.inference_mode(False), self._on_device():
            first, *others = at_once
            together = self._pools_agree and all(map(first.is_like, others))
            groups = [[first, *others]] if together else [[layout] for layout in at_once]
            self._watches = [Watch(group, at_once[group[0]], stripes, not probe) for group in groups]
        self._watched_layouts = [watch.layout for watch in self._watches]
        self._log.write(
            "watching",
            pools=[_describe(layout, probe) for layout in self._layouts],
            steps=steps,
            min_batch=min_batch,
            between=between,
            probe=probe,
            eager_every=eager_every,
            tolerance=tolerance,
            other_writer=self._other_writer,
            stripes=stripes,
        )
        self._recorder = Recorder(self._log, self._watches)
        self._lock = threading.RLock()
        self._calls = self._watched = self._unwatched = 0
        self._transfers_until = 0  # the last tick at which a declared transfer may land
        self._spent_s = 0.0  # host time outside replay(), which counts towards the next step's overhead
        self._stream: torch.cuda.Stream | None = None
        self._stream_handle: int | None = None
        self._follow_stream()
        self._timer, self._timed = Timer(self._recorder.gpu_ms), False
        self._watching, self._failed, self._ended, self._in_step = True, False, False, False
        # This keeps the pinned memory alive while kernels may use it. Unlike atexit, it runs in workers too.
        self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    def _open_log(self, path: str | os.PathLike[str] | None) -> Log:
        return Log(None if path is None else Path(path).absolute())

    def _rows(self, layouts: list[Layout], batch: Any) -> dict[Layout, Rows]:
        return {layout: allowed_rows(layout, batch) for layout in layouts}

    def _block_table(self, batch: Any) -> BlockTable | None:
        return None

    def _agreement_name(self) -> str:
        return f"canary{next(_serials)}"

    def replay(
        self,
        replay: Callable[[], T],
        batch: Any,
        *,
        size: int | None = None,
        eager: Callable[[], Any] | None = None,
        keep: Sequence[torch.Tensor] = (),
    ) -> T:
        """Call `replay` under watch and return its result. `batch` holds the real rows, without padding.

        `size` defaults to the number of slots that the first rule names. `eager` runs the same step without
        the graph; the `keep` tensors, and those that `replay` returns, are protected from it.
        """
        number, self._calls = self._calls, self._calls + 1
        return replay() if capturing() else self._replay(number, replay, batch, size, eager, keep)

    def declare(
        self, pool: str | None = None, *, slots: Any = None, pages: Any = None, steps: int = 0
    ) -> None:
        """Allow writes from outside the graph, until the next watched replay starts or `steps` more end.

        With neither slots nor pages, all of the pool but its sentinels may change. No pool means all pools.
        """
        if self._watching and not capturing():
            self._guarded(self._declare, pool, slots, pages, steps)

    def report(self) -> dict[str, Any]:
        """Wait for the steps so far, and return what `nsyspipe canary report --json` would print."""
        if self._watches:
            self._guarded(self._wait)
        return summarise([self._log.events])

    def close(self) -> None:
        """Stop watching, finish the log, and give the memory back."""
        with self._lock:
            if not self._watches:
                return
            for action in (self._stop, self._wait):
                try:
                    with self._on_device():
                        action()
                except Exception as error:
                    self._fail(explain(error))
            self._watches.clear()
            self._layouts.clear()
            self._watched_layouts.clear()
            self._recorder.pending.clear()
            self._at_exit.cancel()

    def __enter__(self) -> "Canary":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _replay(
        self,
        number: int,
        replay: Callable[[], T],
        batch: Any,
        size: int | None,
        eager: Callable[[], Any] | None,
        keep: Sequence[torch.Tensor],
    ) -> T:
        started = time.perf_counter()
        begun = self._guarded(self._begin, number, batch, size, eager, keep) if self._watching else None
        spent, self._spent_s = self._spent_s + time.perf_counter() - started, 0.0
        try:
            try:
                result = replay()
            except (KeyboardInterrupt, SystemExit):
                self._guarded(self._stop)
                raise
            except BaseException as error:
                if begun:
                    self._fail(f"step {number} raised {type(error).__name__}")
                raise
            if begun:
                started = time.perf_counter()
                step, comparison = begun
                self._guarded(self._finish, step, comparison, result)
                if comparison and eager:
                    self._compare(step, comparison, eager)
                    self._guarded(self._publish, step)
                self._recorder.host_ms.append(1e3 * (spent + time.perf_counter() - started))
            return result
        finally:
            if self._ended or not self._watching:
                self._tidy()

    def _tidy(self) -> None:
        """Close a watch that is over, from the thread that replays."""
        if self._watches and not self._watching:
            self._guarded(self._collect)
        if self._watches and self._ended:
            self.close()

    def _guarded(self, action: Callable[..., T], *arguments: Any) -> T | None:
        with self._lock:
            if self._failed:
                return None
            try:
                if self._is_current_device():
                    return action(*arguments)
                with torch.cuda.device(self._device):
                    return action(*arguments)
            except Exception as error:
                self._fail(explain(error))
                return None

    def _begin(
        self, number: int, batch: Any, size: int | None, eager: Any, keep: Sequence[torch.Tensor]
    ) -> tuple[Step, Comparison | None] | None:
        if self._recorder.full:
            self._stop()
        if not self._watching:
            return None
        self._follow_stream()
        comparing = self._is_eager_step(number)
        if comparing and eager is None:
            raise ValueError("eager_every is set, so replay() needs eager=")
        self._timed = self._on_gpu and self._watched % SAMPLED_EVERY == 1 and self._timer.begin()
        layouts = self._layouts if comparing else self._watched_layouts
        rows = self._rows(layouts, batch)
        if size is None:
            size = next(
                (rows[layout].locations.numel() for layout in layouts if layout.rule), self._min_batch
            )
        tick = self._next_tick()
        if size < self._min_batch:
            for watch in self._watches:
                watch.scanner.mark(rows[watch.layout], tick, watch.layout.slots)
            self._count_unwatched(number)
            return None

        self._recorder.begin_step()
        self._in_step = True
        self._recent_steps.append(number)
        since = tick - len(PHASES) * (len(self._recent_steps) - 1)
        step = Step(number, size, self._unwatched, tick, self._recent_steps[0], self._watched > 0, [], [], [])
        group, within_group = divmod(self._watched, self._rotate_every)
        turn = self._watched if self._watched + 1 < self._limit else None  # the last step reads all stripes
        block_table = self._block_table(batch)
        for watch in self._watches:
            if not self._between:
                watch.declare(None, None, tick)
            step.gap_checked &= watch.all_declared_until < since
            step.places_before.append(watch.scanner.places)
            watch.before_replay(tick, since, rows[watch.layout], None if within_group else group, turn)
            step.places.append(watch.scanner.places)
            if block_table:
                watch.scanner.guard(block_table, tick + 1)
        comparison = Comparison(rows, keep, self._device) if comparing else None
        self._watched, self._unwatched = self._watched + 1, 0
        if self._timed:
            self._timer.stamp()
        return step, comparison

    def _finish(self, step: Step, comparison: Comparison | None, result: Any) -> None:
        if self._timed:
            self._timer.stamp()
        tick = step.tick + 1
        for watch in self._watches:
            step.all_declared.append(tick <= watch.all_declared_until)
            watch.scanner.scan_after(tick, watch.threshold(tick), only_guarded=bool(self._other_writer))
        if self._timed:
            self._timer.stamp()
        if comparison:
            comparison.save_replayed(result)
        else:
            self._publish(step)

    def _compare(self, step: Step, comparison: Comparison, eager: Callable[[], Any]) -> None:
        # Not under _guarded: the server's code must run in the server's own autograd mode.
        try:
            if self._failed or not self._agreement:
                return
            # Undoing the eager run would undo a transfer that lands meanwhile. After a violation, either the
            # config is wrong about where the run writes, or there is a writer that nobody declared.
            violated = any(watch.scanner.counters[RECORDED] for watch in self._watches)
            if step.tick < self._transfers_until or violated:
                self._agreement.decline(step.number)
            elif self._agreement.agreed(step.number):
                try:
                    step.compared = comparison.run(eager, self._tolerance)
                    step.slots_compared = comparison.has_due_slots
                finally:
                    with torch.inference_mode(), self._on_device():
                        for watch in self._watches:
                            watch.scanner.undo(step.tick + 2)
        except Exception as error:
            self._guarded(self._queue, step)
            self._fail(f"the eager comparison of step {step.number} failed: {explain(error)}")

    def _queue(self, step: Step) -> None:
        for watch in self._watches:
            watch.scanner.publish()
        self._recorder.pending.append(step)
        self._in_step = False

    def _publish(self, step: Step) -> None:
        self._queue(step)
        if self._watched >= self._limit:
            self._stop()
        if self._recorder.is_due():
            self._collect()

    def _count_unwatched(self, number: int) -> None:
        self._unwatched += 1
        self._recorder.skipped += 1
        if self._agreement and self._is_eager_step(number):
            self._agreement.decline(number)

    def _is_eager_step(self, number: int) -> bool:
        return self._eager_every is not None and number % self._eager_every == 0

    def _next_tick(self) -> int:
        return len(PHASES) * self._watched + 1

    def _declare(self, pool: str | None, slots: Any, pages: Any, steps: int) -> None:
        if pool is not None and all(layout.name != pool for layout in self._layouts):
            raise ValueError(f"a write was declared for pool {pool}, which does not exist")
        until = self._next_tick() + max(0, len(PHASES) * min(steps, MAX_STEPS) - 1)
        if steps:
            self._transfers_until = max(self._transfers_until, until)
        for watch in self._watches:
            if pool is None or pool in watch.names:
                watch.declare(slots, pages, until)

    def _is_current_device(self) -> bool:
        return not self._on_gpu or torch._C._cuda_getDevice() == self._device.index

    def _on_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._is_current_device() else torch.cuda.device(self._device)

    def _follow_stream(self) -> None:
        if not self._on_gpu:
            return
        # Asked in every step, and the handle alone is much quicker to get than a Stream.
        handle = torch._C._cuda_getCurrentRawStream(self._device.index)
        if handle != self._stream_handle:
            stream = torch.cuda.current_stream(self._device.index)
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream, self._stream_handle = stream, handle
            for watch in self._watches:
                watch.scanner.stream = handle

    def _collect(self) -> None:
        """Makes no CUDA call, so another thread may do this even while the server captures a graph."""
        recorder = self._recorder
        recorder.collect()
        if not self._ended and not recorder.pending and (recorder.full or not self._watching):
            self._ended = True
            recorder.settle(always=True)
            self._log.write("end", evidence_full=recorder.full)
            self._log.say(f"watched {recorder.steps} steps: {summarise([self._log.events])['verdict']}")

    def _wait(self) -> None:
        recorder = self._recorder
        # A watch that was cut short can have kernels in flight, on its pinned memory, with no step pending.
        if self._stream is not None and (recorder.pending or recorder.full or self._failed):
            self._stream.synchronize()
        self._timer.read()
        self._collect()
        if recorder.pending and not self._failed:
            raise ValueError(f"the device did not report on step {recorder.pending[0].number}")
        self._log_progress()

    def _log_progress(self) -> None:
        self._recorder.log_progress() if self._in_step else self._recorder.settle()

    def _stop(self) -> None:
        """Leave the server's memory as if nothing had watched it."""
        if not self._watching:
            return
        self._watching = False
        self._follow_stream()
        for watch in self._watches:
            watch.clear_sentinels()
        if self._agreement:
            self._agreement.leave()

    def _fail(self, text: str) -> None:
        """Any thread may call this. The thread that replays then closes the watch."""
        with self._lock:
            if not self._failed:
                self._failed = self._ended = True
                self._log.fail(text)


def _plan(
    layouts: list[Layout], rotate: int | None, watch_mb: int | None, snapshot_mb: int, eager: bool
) -> tuple[dict[Layout, int], int]:
    """How many layers of each pool are watched at once, and in how many stripes. A step reads one."""
    stripes = 1
    at_once = {one: len(one.layers) for one in layouts if one.layers}
    if not at_once:
        raise ValueError("no layer of any pool is chosen, so there is nothing to watch")
    if len({layout.name for layout in layouts}) < len(layouts):
        raise ValueError("two pools have the same name")
    if len({layout.device for layout in layouts}) > 1:
        raise ValueError("the pools of one canary must be on one device")
    if not eager:  # an eager run is undone from the snapshot, which must then hold every chosen layer
        layer_bytes = sum(layout.pages * layout.page_bytes for layout in at_once)
        fitting = watch_mb and max(1, (watch_mb << 20) // layer_bytes)
        stripes = -(-layer_bytes // (watch_mb << 20)) if watch_mb else 1
        at_once = {one: min(count, rotate or count, fitting or count) for one, count in at_once.items()}
    needed_mb = sum(count * layout.pages * layout.page_bytes for layout, count in at_once.items()) / 2**20
    if needed_mb > snapshot_mb:
        raise ValueError(
            f"the snapshot would take {needed_mb:.0f} MiB of host memory, and snapshot_mb is {snapshot_mb}. "
            f"Raise it, or watch fewer layers at once with `layers`{'' if eager else ' or `rotate`'}"
        )
    return at_once, stripes


def _describe(layout: Layout, probe: bool) -> dict[str, Any]:
    return {
        "name": layout.name,
        "layer_count": len(layout.buffers),
        "pages": layout.pages,
        "page_bytes": layout.page_bytes,
        "page_slots": layout.page_slots,
        "exempt": layout.exempt,
        "sentinel_pages": layout.sentinel_pages,
        "layers": layout.layers,
        "narrow_ranges": sum(probe and not part.is_wide for part in layout.ranges) if layout.rule else 0,
    }
