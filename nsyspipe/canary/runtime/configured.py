"""The canary that `canary run` puts into a server."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .canary import Canary
from .layout import Layout
from .log import Log, explain
from .paths import Scope, kind, prepare_call, resolve
from .rules import BlockTable, Rows
from .servers.base import Batch, Config, Declared, Server
from .watch import allowed_rows

SETTINGS = ("steps", "min_batch", "rotate", "rotate_every", "between", "probe", "snapshot_mb", "watch_mb")


class ConfiguredCanary(Canary):
    """Takes its settings from a config, and its pools and batches from a `Server`."""

    def __init__(self, config: Config, server: Server, scope: Scope, log: Log, name: str) -> None:
        self._server, self._eager, self._given_log, self._name = server, config["eager"], log, name
        pools = server.pools(scope)
        self._other_writer, self._pools_agree = server.other_writer, bool(config["cache"])
        if self._eager and self._other_writer:
            raise ValueError(
                f"an eager run cannot be undone safely with {self._other_writer}. Remove [eager]"
            )
        super().__init__(
            pools,
            eager_every=self._eager["every"] if self._eager else None,
            tolerance=self._eager["tolerance"] if self._eager else 0.0,
            **{key: config[key] for key in SETTINGS},
        )

    def _open_log(self, path: Any) -> Log:
        return self._given_log

    def _agreement_name(self) -> str:
        return self._name

    def _rows(self, layouts: list[Layout], batch: Batch) -> dict[Layout, Rows]:
        if batch.shared is not None:
            return dict.fromkeys(layouts, allowed_rows(layouts[0], batch.shared))
        return {layout: allowed_rows(layout, batch.by_pool[layout.name]) for layout in layouts}

    def _block_table(self, batch: Batch) -> BlockTable | None:
        return batch.block_table() if self._other_writer and batch.block_table else None

    def prepare(self, number: int, batch: Batch, scope: Scope, call: Callable[[], Any]) -> Callable[[], Any]:
        """What is returned makes the call under watch."""
        self._server.check_pools(scope)
        eager, keep = None, []
        if self._is_eager_step(number):
            path = self._eager["call"]
            eager = prepare_call(path, scope) if path else self._server.eager(scope)
            keep = [_tensor(path, scope) for path in self._eager["keep"]]
        return functools.partial(self._replay, number, call, batch, batch.size, eager, keep)

    def skip(self, number: int, declare_all: bool) -> None:
        """Count a replay whose writes no rule describes."""
        if declare_all:
            self.declare()
        self._guarded(self._count_unwatched, number)

    def allow(self, writes: Iterable[Declared]) -> None:
        for pool, slots, pages, steps in writes:
            self.declare(pool, slots=slots, pages=pages, steps=steps)

    @property
    def active(self) -> bool:
        return self._watching and not self._failed

    def charge(self, seconds: float) -> None:
        self._spent_s += seconds

    def tidy(self) -> None:
        self._tidy()

    def fail(self, text: str) -> None:
        if not self._ended:  # what goes wrong later takes nothing from a finished watch
            self._fail(text)

    def flush(self) -> None:
        """Bring the log up to date while the server is idle. Makes no CUDA call."""
        with self._lock:
            try:
                if not self._ended:
                    self._collect()
                    self._log_progress()
            except Exception as error:
                self._fail(explain(error))


def _tensor(path: str, scope: Scope) -> torch.Tensor:
    if not isinstance(found := resolve(path, scope), torch.Tensor):
        raise ValueError(f"`{path}` is {kind(found)}, but must be a tensor")
    return found
