"""The part of a watch that runs beside the buffers, and never makes the host wait.

Each page has a hash. Only a page whose hash changed is compared with the snapshot, and each word that
changed is checked against its slot's mark. A word that was not allowed goes into `evidence`, which the host
reads once `published` shows that the scan has run.

Scans are numbered by ticks, which only grow, so marks never need clearing. A mark of `2 * tick + 1` lets a
slot change up to that tick, `2 * tick` says that its row of the batch was not due, and `2 * tick - 1` that a
running request holds it.

A scan can be limited to a stripe of the pages. The scan before a replay then also covers the steps since that
stripe's last turn, and so takes their marks into account.

Only `undo` writes to the buffers, so a missing write has to be told from their bytes alone. A due slot that
stays all zeros was not written. One that keeps older bytes may have got the same again, as happens when a
request is repeated, and is only counted.

Here this is done with PyTorch, for CPU tensors. `kernels.py` has the same operations in Triton.
"""

import ctypes
from bisect import bisect_right
from typing import NamedTuple

import torch

from .device import private, private_copy
from .layout import Layout
from .rules import BlockTable, Rows

EXEMPT = 2**31 - 1
SENTINEL = -1
# What a row of evidence has in place of a mark when its index is a slot and not a word.
MISSING, BEYOND_POOL, SENTINEL_IN_USE = -2, -3, -4
# Thresholds: a change is a violation if its slot's mark is lower.
ONLY_SENTINELS, NOTHING = 0, SENTINEL

CAPACITY = 1 << 16
COUNTERS = 4
RECORDED, TICK, WRITES_SEEN, UNCHANGED = range(COUNTERS)


class Place(NamedTuple):
    pool: str
    layer: int


class Evidence(NamedTuple):
    tick: int
    mark: int
    position: int  # among the buffers that were watched at that tick
    place: int
    old: int
    new: int


def hash_keys(words: int) -> torch.Tensor:
    """Distinct keys, none zero: MurmurHash3's finaliser, a bijection on 32 bits, of 1, 2, 3..."""
    keys = torch.arange(1, words + 1, dtype=torch.int64, device="cpu")
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        keys = ((keys ^ (keys >> shift)) * factor) & 0xFFFFFFFF
    return (keys ^ (keys >> 16)).to(torch.int32)


class Scanner:
    """Of `at_once` layers of pools that share a geometry and their marks, as K and V do.

    With `strict`, every due slot that does not change counts as not written.
    """

    def __init__(self, layouts: list[Layout], at_once: int, stripes: int, strict: bool) -> None:
        self.layout = layout = layouts[0]
        self.at_once, self.stripes, self.strict = at_once, stripes, strict
        self.all_places = [Place(one.name, layer) for layer in layout.layers for one in layouts]
        self.all_buffers = [one.buffers[layer] for layer in layout.layers for one in layouts]
        self._group_size = count = at_once * len(layouts)
        self.choose_layers(0)
        self.choose_stripe(None)
        self.stream: int | None = None  # the handle of the server's current one
        self.page_words = layout.page_bytes // layout.word_bytes
        device, word_bytes = layout.device, layout.word_bytes
        self.keys = private_copy(hash_keys(self.page_words), device)
        self.owners = private_copy(layout.owners[::word_bytes].to(torch.int32), device)
        self.members = private_copy((layout.members[:, ::word_bytes] // word_bytes).to(torch.int32), device)
        self.parts = layout.required_parts(strict)
        # A page of zeros hashes to zero, so these two agree from the start.
        self.hashes = private((count, layout.pages), torch.int64, device).zero_()
        self.snapshot = self._on_host((count, layout.pages * self.page_words), layout.word)
        # After the slots' marks comes one for each page, for the bytes that belong to no slot.
        marks = torch.zeros(layout.slots + layout.pages, dtype=torch.int32, device="cpu")
        marks[: layout.slots].view(layout.pages, -1)[layout.sentinel_pages] = SENTINEL
        marks[layout.exempt] = EXEMPT
        self.marks = private_copy(marks, device)
        # The steps' own marks are kept apart, so that one launch can set them while it checks the gap.
        self.step_marks = private((len(marks),), torch.int32, device).fill_(SENTINEL)
        self.evidence = self._on_host((CAPACITY, len(Evidence._fields)), torch.int64)
        self.read = 0
        self._next_tick = self.evidence[0, 0]
        # By row and buffer of the running step: the slot that it must write or -1, and its parts' hashes.
        self.awaited = private((256, count, 1 + len(self.parts)), torch.int64, device)
        self.awaited_rows, self._most_rows = 0, len(self.awaited)
        self.counters = private((COUNTERS,), torch.int64, device).zero_()
        self._published = self._on_host((COUNTERS,), torch.int64)
        # Read in every step, and this view of the same memory is many times quicker than the tensor.
        self.published = (ctypes.c_int64 * COUNTERS).from_address(self._published.data_ptr())

    def _on_host(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # A GPU reads and writes pinned memory directly, so the snapshot takes none of the server's.
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=self.layout.device.type == "cuda")

    def choose_layers(self, group: int) -> None:
        self.first = group % -(-len(self.all_places) // self._group_size) * self._group_size
        chosen = slice(self.first, self.first + self._group_size)
        self.places, self.buffers = self.all_places[chosen], self.all_buffers[chosen]

    def choose_stripe(self, turn: int | None) -> None:
        """The pages that the next scans read. None is all of them."""
        pages, stripes = self.layout.pages, 1 if turn is None else self.stripes
        stripe = (turn or 0) % stripes
        self.start, self.stop = stripe * pages // stripes, (stripe + 1) * pages // stripes

    def publish(self) -> None:
        """Show the counters to the host, once the scans so far have run."""
        self._published.copy_(self.counters)

    def take_evidence(self, tick: int) -> list[Evidence]:
        """What the scans up to `tick`, which must have been published, found since the last call."""
        if self.read == CAPACITY or not 0 < self._next_tick.item() <= tick:
            return []
        # Scans record in order, so the finished rows come first.
        start, ticks = self.read, self.evidence[:, 0]
        self.read = bisect_right(
            range(CAPACITY), False, start, key=lambda row: not 0 < int(ticks[row]) <= tick
        )
        self._next_tick = self.evidence[min(self.read, CAPACITY - 1), 0]
        return [Evidence(*row) for row in self.evidence[start : self.read].tolist()]

    def scan_before(self, tick: int, threshold: int, rows: Rows) -> None:
        """Scan, and mark the slots of the step that is about to run, for the next tick."""
        count = rows.locations.numel()
        self.awaited_rows = count if rows.required and self.parts else 0
        if self.awaited_rows > self._most_rows:
            self._most_rows = 2 * count
            with torch.inference_mode(False):
                self.awaited = private((2 * count, *self.awaited.shape[1:]), torch.int64, self.layout.device)
        self._before(tick, threshold, rows)

    def scan_after(self, tick: int, threshold: int, only_guarded: bool = False) -> None:
        """Scan, and check that the step's due slots were written."""
        rows, self.awaited_rows = self.awaited_rows, 0
        self._after(tick, threshold, 2 * tick - 1 if only_guarded else SENTINEL, rows)

    def undo(self, tick: int) -> None:
        """Record what has changed since the last scan, and put it back."""
        self._scan(tick, 2 * tick + 1, self.marks, undo=True)

    def mark(self, rows: Rows, tick: int, limit: int) -> None:
        """Let the due slots below `limit` change up to `tick`."""
        self._mark(self.marks, rows, tick, limit)

    def guard(self, table: BlockTable, tick: int) -> None:
        """Mark the slots of the running requests, for a scan that is `only_guarded`."""
        for request, length in enumerate(table.lengths.tolist()):
            blocks = table.blocks[request if table.rows is None else int(table.rows[request])]
            tokens = torch.arange(length, device="cpu")
            locations = (
                blocks[tokens // table.block_size].long() * table.block_size + tokens % table.block_size
            )
            self._mark(self.step_marks, Rows(locations // table.ratio), tick - 1, self.layout.slots)

    def _mark(
        self, target: torch.Tensor, rows: Rows, tick: int, limit: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the due slots and their marks."""
        slots, due, _ = rows.writes()
        slots = slots.to(torch.int64)
        due = torch.ones_like(slots, dtype=torch.bool) if due is None else due
        marks = torch.where((slots >= 0) & (slots < limit), self.marks[slots.clamp(0, limit - 1)], EXEMPT)
        ordinary = (marks != EXEMPT) & (marks != SENTINEL)
        target.scatter_reduce_(0, slots[ordinary], (2 * tick + due[ordinary]).to(torch.int32), "amax")
        return slots[due], marks[due]

    def _before(self, tick: int, threshold: int, rows: Rows) -> None:
        marks = torch.maximum(self.marks, self.step_marks) if self.stripes > 1 else self.marks
        self._scan(tick, threshold, marks)
        slots, marks = self._mark(self.step_marks, rows, tick + 1, self.layout.slots)
        self._record(slots >= self.layout.slots, tick, BEYOND_POOL, 0, slots, 0, 0)
        self._record(marks == SENTINEL, tick, SENTINEL_IN_USE, 0, slots, 0, 0)
        if self.awaited_rows:
            slots = slots[(marks != EXEMPT) & (marks != SENTINEL)]
            self.awaited_rows = len(slots)
            for position in range(len(self.buffers)):
                self.awaited[: len(slots), position] = torch.cat(
                    [slots[:, None], self._hash(position, slots)], 1
                )

    def _after(self, tick: int, threshold: int, lowest: int, rows: int) -> None:
        for position in range(len(self.buffers) if rows else 0):
            slots, before = self.awaited[:rows, position, 0], self.awaited[:rows, position, 1:]
            same = self._hash(position, slots) == before
            missing = (same if self.strict else same & (before == 0)).any(dim=1)
            self._record(missing, tick, MISSING, position, slots, 0, 0)
            self.counters[UNCHANGED] += (~missing & same.all(dim=1)).sum()
            self.counters[WRITES_SEEN] += (~missing & ~same.all(dim=1)).sum()
        ignored = (self.step_marks < lowest) & (self.marks != SENTINEL)
        self._scan(tick, threshold, torch.maximum(self.marks, self.step_marks).masked_fill(ignored, EXEMPT))

    def _hash(self, position: int, slots: torch.Tensor) -> torch.Tensor:
        """Of each required part of these slots."""
        layout = self.layout
        within = self.members[slots % layout.page_slots].long()
        words = self.buffers[position].view(layout.word).view(layout.pages, -1)
        terms = words[slots[:, None] // layout.page_slots, within].long() * self.keys[within]
        return torch.stack([terms[:, start : start + size].sum(dim=1) for start, size in self.parts], dim=1)

    def _scan(self, tick: int, threshold: int, all_marks: torch.Tensor, undo: bool = False) -> None:
        layout = self.layout
        stripe = slice(self.start, self.stop)
        for position, buffer in enumerate(self.buffers):
            words = buffer.view(layout.word).view(layout.pages, -1)
            hashes = (words[stripe].to(torch.int64) * self.keys).sum(dim=1)
            pages = self.start + (hashes != self.hashes[position, stripe]).nonzero()
            snapshot = self.snapshot[position].view(layout.pages, -1)
            old, new = snapshot[pages[:, 0]], words[pages[:, 0]]
            marks = all_marks[
                torch.where(self.owners < 0, layout.slots + pages, pages * layout.page_slots + self.owners)
            ]
            places = pages * self.page_words + torch.arange(self.page_words, device="cpu")
            self._record((old != new) & (marks < threshold), tick, marks, position, places, old, new)
            if undo:
                words[pages[:, 0]] = old
            else:
                self.hashes[position, stripe], snapshot[pages[:, 0]] = hashes, new
        self.counters[TICK] = tick

    def _record(self, chosen: torch.Tensor, *columns: torch.Tensor | int) -> None:
        if not chosen.any():
            return
        start = min(int(self.counters[RECORDED]), CAPACITY)
        for column, values in enumerate(columns):
            kept = torch.as_tensor(values, device="cpu").expand(chosen.shape)[chosen][: CAPACITY - start]
            self.evidence[start : start + len(kept), column] = kept
        self.counters[RECORDED] += chosen.sum()
