# mypy: allow-untyped-calls
"""Run a replayed step again without its graph, from the same state, and compare what the two wrote."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .device import private_copy
from .findings import finding
from .layout import Layout
from .rules import Rows, Writes
from .scanner import Place


class _Touched(NamedTuple):
    layout: Layout
    due: torch.Tensor  # these slots come first among the places
    places: torch.Tensor


class _State(NamedTuple):
    slots: list[list[torch.Tensor]]  # by pool and layer
    tensors: list[tuple[torch.Tensor, torch.Tensor]]
    generators: tuple[torch.Tensor, torch.Tensor | None]


class Comparison:
    """Made before the replay. Whatever can fail without the eager call does so before the ranks agree."""

    def __init__(
        self, rows: Mapping[Layout, Rows], keep: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        self._keep, self._device = list(keep), device
        self._touched = [_touched(layout, allowed.writes()) for layout, allowed in rows.items()]
        self.has_due_slots = any(len(pool.due) for pool in self._touched)
        self._before = self._save(self._keep)

    def save_replayed(self, result: Any) -> None:
        # A graph's results live in fixed buffers, which the eager path may share.
        self._replayed = self._save([*self._keep, *_tensors(result)])

    def run(self, eager: Callable[[], Any], tolerance: float) -> list[dict[str, Any]]:
        try:
            self._restore(self._before)
            eager()
            expected = self._save([])
        finally:
            self._restore(self._replayed)
        findings: list[dict[str, Any]] = []
        states = (self._before.slots, expected.slots, self._replayed.slots)
        for touched, *pool in zip(self._touched, *states, strict=True):
            for layer, sides in enumerate(zip(*pool, strict=True)):
                findings += _differences(touched, layer, sides, tolerance)
        return findings

    def _save(self, tensors: Sequence[torch.Tensor]) -> _State:
        with torch.inference_mode():
            return _State(
                [
                    [private_copy(buffer[pool.places], self._device) for buffer in pool.layout.buffers]
                    for pool in self._touched
                ],
                [(tensor, private_copy(tensor, tensor.device)) for tensor in tensors],
                (
                    torch.get_rng_state(),
                    torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else None,
                ),
            )

    def _restore(self, state: _State) -> None:
        with torch.inference_mode():
            for pool, layers in zip(self._touched, state.slots, strict=True):
                for buffer, saved in zip(pool.layout.buffers, layers, strict=True):
                    buffer[pool.places] = saved
            for tensor, saved in state.tensors:
                tensor.copy_(saved)
        torch.set_rng_state(state.generators[0])
        if state.generators[1] is not None:
            torch.cuda.set_rng_state(state.generators[1], self._device)


def _touched(layout: Layout, writes: Writes) -> _Touched:
    slots = writes.slots.to("cpu", torch.int64)
    exempt = torch.tensor(layout.exempt, dtype=torch.int64, device="cpu")
    valid = (slots >= 0) & (slots < layout.slots) & ~torch.isin(slots, exempt)
    is_due = valid if writes.due is None else valid & writes.due.cpu()
    due = slots[is_due].unique()
    places = layout.offsets(torch.cat([due, slots[valid & ~is_due], exempt]))
    return _Touched(layout, due, private_copy(places, layout.device))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if 0 not in value.stride():  # a broadcast view cannot be written to
            yield value
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, field.name, None) for field in dataclasses.fields(value)])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    else:  # no deeper, since another object may lead to the whole model
        yield from _tensors([one for one in getattr(value, "__dict__", {}).values() if torch.is_tensor(one)])


def _differences(
    touched: _Touched, layer: int, sides: Sequence[torch.Tensor], tolerance: float
) -> Iterator[dict[str, Any]]:
    layout, place = touched.layout, Place(touched.layout.name, layer)
    before, expected, replayed = (side[: len(touched.due)].cpu() for side in sides)
    for row in (expected != replayed).any(dim=1).nonzero()[:, 0].tolist():
        if tolerance and _close(layout, expected[row], replayed[row], tolerance):
            continue
        places = layout.offsets(touched.due[row : row + 1])[0].tolist()
        pairs = zip(expected[row].tolist(), replayed[row].tolist(), strict=True)
        page, owner = divmod(int(touched.due[row]), layout.page_slots)
        if torch.equal(before[row], replayed[row]):
            yield finding(layout, "gating", "missing", place, page, owner, {})
        else:
            changes = dict(zip(places, pairs, strict=True))
            yield finding(layout, "wrong_data", "differs", place, page, owner, changes)


def _close(layout: Layout, expected: torch.Tensor, replayed: torch.Tensor, tolerance: float) -> bool:
    """Whether no value is off by more than `tolerance` times the largest of its range."""
    sizes = [part.size for part in layout.ranges]
    for part, *raw in zip(layout.ranges, expected.split(sizes), replayed.split(sizes), strict=True):
        if torch.equal(*raw):
            continue
        if not part.dtype.is_floating_point:
            return False
        wanted, got = (side.clone().view(part.dtype).double() for side in raw)
        if not (wanted.isfinite().all() and (wanted - got).abs().max() <= tolerance * wanted.abs().max()):
            return False
    return True
