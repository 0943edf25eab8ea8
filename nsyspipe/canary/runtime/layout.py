"""Where each slot's bytes lie."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from .pool import Pool, Range

MAX_PAGE_BYTES = 16 << 20
MAX_SLOTS = 10**9
# Zeros prove that a write is missing only in a range so wide that no real write is all zeros.
# Values without a mantissa can be scales or flags, which are often zero.
WIDE_FLOAT_BYTES, WIDE_OTHER_BYTES = 8, 32


class PlacedRange(NamedTuple):
    dtype: torch.dtype
    size: int
    offset: int
    stride: int

    @property
    def is_wide(self) -> bool:
        has_mantissa = self.dtype.is_floating_point and "e8m0" not in str(self.dtype)
        return self.size >= (WIDE_FLOAT_BYTES if has_mantissa else WIDE_OTHER_BYTES)


class Layout:
    """A pool, checked against its buffers and seen as bytes."""

    def __init__(self, pool: Pool) -> None:
        self.name, self.rule, self.page_slots = pool.name, pool.rule, pool.page_slots
        try:
            buffers = _checked_buffers(pool.buffers)
            self.device = buffers[0].device
            self.buffers = [buffer.detach().reshape(-1).view(torch.uint8) for buffer in buffers]
            self._measure(pool, buffers[0])
            self._map_bytes()
            every_layer = range(len(buffers))
            self.layers = _indices(every_layer if pool.layers is None else pool.layers, len(buffers), "layer")
            self.sentinel_pages = _indices(pool.sentinel_pages, self.pages, "sentinel page")
            padding_slot = [0] if pool.rule else []
            self.exempt = _indices(padding_slot if pool.exempt is None else pool.exempt, self.slots, "slot")
        except ValueError as error:
            raise ValueError(f"pool {pool.name}: {error}") from None

    def _measure(self, pool: Pool, buffer: torch.Tensor) -> None:
        if self.page_slots < 1:
            raise ValueError("page_slots must be at least 1")
        row_bytes = buffer.nbytes // len(buffer)
        by_page = buffer.dim() == 4 and buffer.shape[1] == self.page_slots  # [pages, slots, heads, dim]
        slot = buffer[0, 0] if by_page else buffer[0]
        self.ranges = _place(pool.ranges or [Range(buffer.dtype, slot.numel())], self.page_slots)
        used = max(part.offset + (self.page_slots - 1) * part.stride + part.size for part in self.ranges)
        self.page_bytes = pool.page_bytes or used
        if self.page_bytes < used:
            raise ValueError(f"the ranges take {used} bytes a page, but page_bytes is {self.page_bytes}")
        if self.page_bytes > MAX_PAGE_BYTES:
            raise ValueError(f"a page of {self.page_bytes} bytes is over the limit of {MAX_PAGE_BYTES}")
        self.pages, rest = divmod(buffer.nbytes, self.page_bytes)
        if rest or (row_bytes % self.page_bytes and self.page_bytes % row_bytes):
            raise ValueError(
                f"pages of {self.page_bytes} bytes do not fit a buffer of {buffer.dtype} and shape "
                f"{tuple(buffer.shape)}, whose rows have {row_bytes} bytes. Check page_slots and ranges"
            )
        self.slots = self.pages * self.page_slots
        if self.slots > MAX_SLOTS:
            raise ValueError(f"{self.slots} slots are over the limit of {MAX_SLOTS}")

    def _map_bytes(self) -> None:
        slots = torch.arange(self.page_slots, device="cpu")[:, None]
        parts = [
            part.offset + slots * part.stride + torch.arange(part.size, device="cpu") for part in self.ranges
        ]
        # For each slot of a page, the offsets of its bytes; and for each byte, its slot or -1.
        self.members = torch.cat(parts, dim=1)
        self.owners = torch.full((self.page_bytes,), -1, dtype=torch.int64, device="cpu")
        self.owners[self.members] = slots
        if int((self.owners >= 0).sum()) != self.members.numel():
            raise ValueError("the ranges overlap. Check their offsets and strides")
        # Pages are read in the widest word, up to four bytes, that never straddles two slots.
        self.alignment = math.gcd(16, *(buffer.data_ptr() for buffer in self.buffers))
        edges = (edge for part in self.ranges for edge in (part.size, part.offset, part.stride))
        self.word_bytes = math.gcd(4, self.alignment, self.page_bytes, *edges)
        self.word = {4: torch.int32, 2: torch.int16, 1: torch.int8}[self.word_bytes]

    def is_like(self, other: "Layout") -> bool:
        """Whether one kernel can scan both."""
        keys = (
            "pages",
            "page_bytes",
            "page_slots",
            "ranges",
            "alignment",
            "layers",
            "sentinel_pages",
            "exempt",
        )
        return all(getattr(self, key) == getattr(other, key) for key in keys)

    def required_parts(self, strict: bool) -> list[tuple[int, int]]:
        """The start and size in words, within a slot, of each part that a due write is checked in."""
        sizes = [part.size // self.word_bytes for part in self.ranges]
        if strict:
            return [(0, sum(sizes))]
        starts = accumulate(sizes, initial=0)
        return [
            (start, size)
            for start, size, part in zip(starts, sizes, self.ranges, strict=False)
            if part.is_wide
        ]

    def offsets(self, slots: torch.Tensor) -> torch.Tensor:
        """The offset in a buffer of every byte of these slots, a row for each."""
        pages = slots // self.page_slots
        return pages[:, None] * self.page_bytes + self.members[slots % self.page_slots]


def _checked_buffers(given: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
    buffers = list(given) if isinstance(given, Sequence) else [given]
    if not buffers:
        raise ValueError("the list of buffers is empty")
    for layer, buffer in enumerate(buffers):
        if not isinstance(buffer, torch.Tensor):
            raise ValueError(f"buffers must be a tensor or a list of tensors, not {type(buffer).__name__}")
        if not (buffer.dim() and buffer.numel() and buffer.is_contiguous()):
            raise ValueError(
                f"layer {layer} is empty or not contiguous. Name the tensor that it is a view of"
            )
        if (buffer.shape, buffer.dtype, buffer.device) != (
            buffers[0].shape,
            buffers[0].dtype,
            buffers[0].device,
        ):
            raise ValueError(f"layer {layer} differs from layer 0 in shape, dtype or device. Use two pools")
    if buffers[0].device.type not in ("cpu", "cuda"):
        raise ValueError(f"buffers on {buffers[0].device} cannot be watched")
    return buffers


def _place(ranges: Sequence[Range], page_slots: int) -> list[PlacedRange]:
    placed, end = [], 0
    for part in ranges:
        dtype = getattr(torch, part.dtype, None) if isinstance(part.dtype, str) else part.dtype
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{part.dtype!r} is not a PyTorch dtype, such as bfloat16 or float8_e4m3fn")
        size = part.count * dtype.itemsize
        offset = end if part.offset is None else part.offset
        stride = size if part.stride is None else part.stride
        if size < 1 or offset < 0 or stride < size:
            raise ValueError("a range needs a positive count, no negative offset, and a stride that holds it")
        placed.append(PlacedRange(dtype, size, offset, stride))
        end = offset + page_slots * stride
    return placed


def _indices(chosen: Sequence[int], count: int, what: str) -> list[int]:
    for index in chosen:
        if not -count <= index < count:
            raise ValueError(f"there is no {what} {index}: the last is {count - 1}")
    return sorted({index % count for index in chosen})
