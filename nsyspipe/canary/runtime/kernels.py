# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# ruff: noqa: ANN001, ANN202
"""The scanner's operations as Triton kernels. `scanner.py` says what they do."""

from typing import Any

import torch
import triton
import triton.language as tl

from . import scanner
from .device import private_copy
from .layout import Layout
from .rules import BlockTable, Rows

# Words that a program hashes at a time, and words that it compares at a time in a changed page.
TILE_WORDS = 2048
COMPARED_WORDS = 512
MARKED_ROWS = 128
# Programs that share the tokens of one request.
GUARDS = 8

# A kernel can read only globals that are constexpr.
CAPACITY = tl.constexpr(scanner.CAPACITY)
COLUMNS = tl.constexpr(len(scanner.Evidence._fields))
EXEMPT = tl.constexpr(scanner.EXEMPT)
SENTINEL = tl.constexpr(scanner.SENTINEL)
MISSING = tl.constexpr(scanner.MISSING)
BEYOND_POOL = tl.constexpr(scanner.BEYOND_POOL)
SENTINEL_IN_USE = tl.constexpr(scanner.SENTINEL_IN_USE)
RECORDED = tl.constexpr(scanner.RECORDED)
TICK = tl.constexpr(scanner.TICK)
WRITES_SEEN = tl.constexpr(scanner.WRITES_SEEN)
UNCHANGED = tl.constexpr(scanner.UNCHANGED)
COUNTERS = tl.constexpr(scanner.COUNTERS)
NOTHING = tl.constexpr(scanner.NOTHING)
BEFORE, AFTER, UNDO = map(tl.constexpr, range(3))


@triton.jit
def _record(evidence, counters, chosen, tick, mark, position, place, old, new):
    flags = chosen.to(tl.int32)
    count = tl.sum(flags, 0)
    if count > 0:
        rows = tl.atomic_add(counters + RECORDED, count.to(tl.int64)) + tl.cumsum(flags, 0) - 1
        kept = chosen & (rows < CAPACITY)
        row = evidence + rows * COLUMNS
        tl.store(row, tick, kept)
        tl.store(row + 1, mark, kept)
        tl.store(row + 2, position, kept)
        tl.store(row + 3, place, kept)
        tl.store(row + 4, old, kept)
        tl.store(row + 5, new, kept)


@triton.jit
def _read_rows(marks, locations, gate, rows, inside, limit, RATIO: tl.constexpr):
    slot = tl.load(locations + rows, inside, other=-1).to(tl.int64)
    is_due = inside
    if RATIO > 0:
        slot = tl.where(slot < 0, -1, slot // RATIO)
        is_due = is_due & (tl.load(gate + rows, inside, other=0) % RATIO == 0)
    elif gate is not None:
        is_due = tl.load(gate + rows, inside, other=0) != 0
    return slot, is_due, tl.load(marks + slot, (slot >= 0) & (slot < limit), other=EXEMPT)


@triton.jit
def _hash_part(
    buffer, keys, members, parts, slot, part,
    WORDS: tl.constexpr, PAGE_SLOTS: tl.constexpr, SLOT_WORDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    member = members + slot % PAGE_SLOTS * SLOT_WORDS + tl.load(parts + 2 * part)
    size = tl.load(parts + 2 * part + 1)
    sums = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, SLOT_WORDS, BLOCK):
        inside = start + tl.arange(0, BLOCK) < size
        within = tl.load(member + start + tl.arange(0, BLOCK), inside, other=0)
        words = tl.load(buffer + slot // PAGE_SLOTS * WORDS + within, inside, other=0)
        sums += words.to(tl.int64) * tl.load(keys + within).to(tl.int64)
    return tl.sum(sums, 0)


@triton.jit(
    do_not_specialize=[
        "awaited", "locations", "gate", "count", "required", "first", "lowest_page", "page_limit", "tick",
        "threshold", "lowest",
    ]
)  # fmt: skip
def _scan(
    addresses, hashes, snapshot, marks, step_marks, keys, owners, members, parts, evidence, counters, awaited,
    locations, gate, count, required, first, lowest_page, page_limit, tick, threshold, lowest,
    PHASE: tl.constexpr, RATIO: tl.constexpr, STRICT: tl.constexpr, STRIPED: tl.constexpr,
    BUFFERS: tl.constexpr,
    PAGES: tl.constexpr, WORDS: tl.constexpr, PAGE_SLOTS: tl.constexpr, SLOT_WORDS: tl.constexpr,
    PARTS: tl.constexpr, ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    COMPARED: tl.constexpr,
):  # fmt: skip
    """The first `count` programs of a buffer take a row of the batch each, the others a tile of pages."""
    program, position = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    buffer = tl.load(addresses + first + position).to(tl.pointer_type(snapshot.dtype.element_ty))
    buffer = tl.multiple_of(buffer, ALIGNMENT)
    if program < count:
        entry = awaited + (program * BUFFERS + position) * (1 + PARTS)
        # `_record` takes vectors, so a row is the first of two lanes.
        lane = tl.arange(0, 2)
        if PHASE == BEFORE:
            limit = PAGES * PAGE_SLOTS
            named, is_due, found = _read_rows(marks, locations, gate, program + lane, lane == 0, limit, RATIO)
            ordinary = (found != EXEMPT) & (found != SENTINEL)
            if position == 0:
                tl.atomic_max(step_marks + named, 2 * (tick + 1) + is_due.to(tl.int32), ordinary)
                impossible = is_due & ((named >= limit) | (found == SENTINEL))
                kind = tl.where(named >= limit, BEYOND_POOL, SENTINEL_IN_USE)
                _record(evidence, counters, impossible, tick, kind, 0, named, 0, 0)
            if required != 0:
                slot = tl.max(tl.where(ordinary & is_due, named, -1), 0)
                tl.store(entry, slot)
                if slot >= 0:
                    for part in range(PARTS):
                        hashed = _hash_part(
                            buffer, keys, members, parts, slot, part, WORDS, PAGE_SLOTS, SLOT_WORDS, COMPARED
                        )
                        tl.store(entry + 1 + part, hashed)
        elif PHASE == AFTER:
            slot = tl.load(entry)
            if slot >= 0:
                missing, written = 0, 0
                for part in range(PARTS):
                    was = tl.load(entry + 1 + part)
                    same = was == _hash_part(
                        buffer, keys, members, parts, slot, part, WORDS, PAGE_SLOTS, SLOT_WORDS, COMPARED
                    )
                    missing += tl.where(same if STRICT else same & (was == 0), 1, 0)
                    written += tl.where(same, 0, 1)
                if missing > 0:
                    _record(evidence, counters, lane == 0, tick, MISSING, position, slot, 0, 0)
                else:
                    tl.atomic_add(counters + tl.where(written > 0, WRITES_SEEN, UNCHANGED), 1)
    else:
        first_page = lowest_page + (program - count) * ROWS
        pages = first_page + tl.arange(0, ROWS)
        stored = hashes + position * PAGES + pages
        before = tl.load(stored, pages < page_limit, other=0)

        sums = tl.zeros((ROWS, BLOCK), tl.int64)
        for start in range(0, WORDS, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            inside = (pages[:, None] < page_limit) & (columns < WORDS)
            words = tl.load(buffer + pages[:, None] * WORDS + columns, inside, other=0)
            sums += words.to(tl.int64) * tl.load(keys + columns, columns < WORDS, other=0).to(tl.int64)
        now = tl.sum(sums, 1)
        changed = (now != before).to(tl.int32)

        if tl.sum(changed, 0) > 0:
            # Every warp must have read the old hashes, or they would disagree about this branch.
            tl.debug_barrier()
            if PHASE != UNDO:
                tl.store(stored, now, pages < page_limit)
            # A snapshot that is being taken anew is not read: it lies across the PCIe bus.
            compared = tl.where(threshold == NOTHING, 0, WORDS)
            for row in range(ROWS):
                page = first_page + row
                if tl.sum(tl.where(pages == page, changed, 0), 0) > 0:
                    for offset in range(0, WORDS, COMPARED):
                        within = offset + tl.arange(0, COMPARED)
                        places = page * WORDS + within
                        saved = snapshot + position * PAGES * WORDS + places
                        new = tl.load(buffer + places, within < WORDS, other=0)
                        old = tl.load(saved, within < compared, other=0)
                        differs = (old != new) | ((within >= compared) & (within < WORDS))
                        owner = tl.load(owners + within, within < WORDS, other=0)
                        slots = tl.where(owner < 0, page + PAGES * PAGE_SLOTS, page * PAGE_SLOTS + owner)
                        mark = tl.load(marks + slots, differs, other=EXEMPT)
                        if PHASE == AFTER:
                            own = tl.load(step_marks + slots, differs, other=SENTINEL)
                            mark = tl.where(
                                (own < lowest) & (mark != SENTINEL), EXEMPT, tl.maximum(mark, own)
                            )
                        elif STRIPED:
                            mark = tl.maximum(mark, tl.load(step_marks + slots, differs, other=SENTINEL))
                        _record(evidence, counters, mark < threshold, tick, mark, position, places, old, new)
                        tl.debug_barrier()
                        if PHASE == UNDO:
                            tl.store(buffer + places, old, differs)
                        else:
                            tl.store(saved, new, differs)
        if program + position == count:
            tl.store(counters + TICK, tick)


@triton.jit
def _publish(counters, published):
    tl.store(published + tl.arange(0, COUNTERS), tl.load(counters + tl.arange(0, COUNTERS)))


@triton.jit(do_not_specialize=["locations", "gate", "count", "tick", "limit"])
def _mark(marks, locations, gate, count, tick, limit, RATIO: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, is_due, mark = _read_rows(marks, locations, gate, rows, rows < count, limit, RATIO)
    tl.atomic_max(marks + slot, 2 * tick + is_due.to(tl.int32), (mark != EXEMPT) & (mark != SENTINEL))


@triton.jit(do_not_specialize=["blocks", "rows", "lengths", "stride", "width", "tick", "limit"])
def _guard(
    marks, step_marks, blocks, rows, lengths, stride, width, tick, limit,
    BLOCK_SIZE: tl.constexpr, RATIO: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + row).to(tl.int32), width * BLOCK_SIZE)
    if rows is not None:
        row = tl.load(rows + row).to(tl.int64)
    start = tl.program_id(1) * BLOCK
    while start < length:
        tokens = start + tl.arange(0, BLOCK)
        block = tl.load(blocks + row * stride + tokens // BLOCK_SIZE, tokens < length, other=-1).to(tl.int64)
        slot = (block * BLOCK_SIZE + tokens % BLOCK_SIZE) // RATIO
        mark = tl.load(marks + slot, (block >= 0) & (slot < limit), other=EXEMPT)
        tl.atomic_max(step_marks + slot, 2 * tick - 1, (mark != EXEMPT) & (mark != SENTINEL))
        start += tl.num_programs(1) * BLOCK


class TritonScanner(scanner.Scanner):
    def __init__(self, layouts: list[Layout], at_once: int, stripes: int, strict: bool) -> None:
        super().__init__(layouts, at_once, stripes, strict)
        layout = self.layout
        # A table of addresses lets one launch serve all buffers.
        addresses = [buffer.data_ptr() for buffer in self.all_buffers]
        self.addresses = private_copy(torch.tensor(addresses, device="cpu"), layout.device)
        self.part_table = private_copy(
            torch.tensor(self.parts or [(0, 0)], dtype=torch.int32, device="cpu"), layout.device
        )
        block = min(triton.next_power_of_2(self.page_words), TILE_WORDS)
        self._tile_pages = TILE_WORDS // block
        self._geometry = (
            int(strict), int(stripes > 1), len(self.hashes), layout.pages, self.page_words, layout.page_slots,
            self.members.shape[1], len(self.parts), layout.alignment, self._tile_pages, block,
            min(block, COMPARED_WORDS),
        )  # fmt: skip
        self._fixed = (
            self.addresses, self.hashes, self.snapshot, self.marks, self.step_marks, self.keys, self.owners,
            self.members, self.part_table, self.evidence, self.counters,
        )  # fmt: skip
        self._launchers: dict[Any, tuple[Any, tuple[Any, ...]]] = {}

    def _launch(
        self,
        kernel: Any,
        variant: Any,
        grid: tuple[int, int, int],
        fixed: tuple[torch.Tensor, ...],
        *rest: Any,
    ) -> None:
        """Picking a kernel's variant and checking its tensors takes Triton longer than the kernel runs.

        So it does both once, and after that its launcher is called directly, as PyTorch's compiler does.
        `variant` must tell apart all that it would specialise on, and all that `fixed` can be.
        """
        if known := self._launchers.get(variant):
            # A declaration's indices were made on its caller's stream.
            device = self.layout.device.index
            stream = torch._C._cuda_getCurrentRawStream(device) if kernel is _mark else self.stream
            known[0](*grid, stream, *known[1], *rest)
        elif compiled := kernel[grid](*fixed, *rest):  # the interpreter compiles nothing
            no_hooks = (None, None, None)
            addresses = (tensor.data_ptr() for tensor in fixed)
            first = (compiled.function, compiled.packed_metadata, *no_hooks, *addresses)
            self._launchers[variant] = compiled.run, first

    def _launch_scan(
        self, phase: int, tick: int, threshold: int, lowest: int, count: int, rows: Rows | None = None
    ) -> None:
        locations, gate, ratio, _ = rows or (None, None, 0, False)
        tiles = -((self.start - self.stop) // self._tile_pages) or 1  # one of them stores the tick
        self._launch(
            _scan, (phase, self._most_rows, rows and (rows.locations.dtype, _dtype(gate), ratio)),
            (count + tiles, len(self.buffers), 1), (*self._fixed, self.awaited), locations, gate,
            count, self.awaited_rows, self.first, self.start, self.stop, tick, threshold, lowest,
            phase, ratio, *self._geometry,
        )  # fmt: skip

    def publish(self) -> None:
        # A copy would go through PyTorch's dispatcher and the GPU's copy engine, and both are slower.
        self._launch(_publish, "publish", (1, 1, 1), (self.counters, self._published))

    def _before(self, tick: int, threshold: int, rows: Rows) -> None:
        self._launch_scan(BEFORE.value, tick, threshold, 0, rows.locations.numel(), rows)

    def _after(self, tick: int, threshold: int, lowest: int, rows: int) -> None:
        self._launch_scan(AFTER.value, tick, threshold, lowest, rows)

    def undo(self, tick: int) -> None:
        self._launch_scan(UNDO.value, tick, 2 * tick + 1, 0, 0)

    def mark(self, rows: Rows, tick: int, limit: int) -> None:
        locations, gate, ratio, _ = rows
        if count := locations.numel():
            self._launch(
                _mark, ("mark", locations.dtype, _dtype(gate), ratio), (-(-count // MARKED_ROWS), 1, 1),
                (self.marks,), locations, gate, count, tick, limit, ratio, MARKED_ROWS,
            )  # fmt: skip

    def guard(self, table: BlockTable, tick: int) -> None:
        blocks, rows, lengths, block_size, ratio = table
        if count := lengths.numel():
            self._launch(
                _guard, ("guard", blocks.dtype, _dtype(rows), lengths.dtype, block_size, ratio),
                (count, GUARDS, 1), (self.marks, self.step_marks),
                blocks, rows, lengths, blocks.stride(0), blocks.shape[1], tick, self.layout.slots,
                block_size, ratio, TILE_WORDS,
            )  # fmt: skip


def _dtype(tensor: torch.Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype
