"""From changed bytes to what a log says about one slot."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from .layout import Layout
from .scanner import BEYOND_POOL, MISSING, SENTINEL, SENTINEL_IN_USE, Evidence, Place

SHOWN_CHANGES = 16

# Byte offset in the buffer -> (old, new). It may hold unchanged neighbours too.
Bytes = dict[int, tuple[int, int]]


def from_evidence(layout: Layout, places: list[Place], evidence: list[Evidence]) -> Iterator[dict[str, Any]]:
    """One finding for each slot in the evidence of one scan."""
    owners = layout.owners.tolist()
    slots: dict[tuple[int, int, int, int], Bytes] = defaultdict(dict)
    for row in evidence:
        if row.mark == BEYOND_POOL:
            raise ValueError(
                f"pool {layout.name}: the batch names slot {row.place}, but the last is {layout.slots - 1}. "
                "Either the rule or the layout is wrong, or the server's index is"
            )
        if row.mark == SENTINEL_IN_USE:
            raise ValueError(
                f"pool {layout.name}: the batch names slot {row.place}, so the allocator does hand out page "
                f"{row.place // layout.page_slots}. Take it out of sentinel_pages"
            )
        if row.mark == MISSING:
            page, owner = divmod(row.place, layout.page_slots)
            slots[row.position, page, owner, row.mark] = {}
            continue
        start = row.place * layout.word_bytes
        page, within = divmod(start, layout.page_bytes)
        changes = slots[row.position, page, owners[within], row.mark]
        for byte in range(layout.word_bytes):
            changes[start + byte] = (row.old >> 8 * byte & 0xFF, row.new >> 8 * byte & 0xFF)

    for (position, page, owner, mark), changes in sorted(slots.items()):
        if mark == MISSING:
            verdict, cause = "gating", "missing"
        elif mark == 2 * evidence[0].tick:
            verdict, cause = "gating", "not_due"
        else:
            verdict, cause = "aliasing", "sentinel" if mark == SENTINEL else "stray"
        yield finding(layout, verdict, cause, places[position], page, owner, changes)


def finding(
    layout: Layout, verdict: str, cause: str, place: Place, page: int, owner: int, changes: Bytes
) -> dict[str, Any]:
    changed = sorted(offset for offset, (old, new) in changes.items() if old != new)
    shown: list[dict[str, Any]] = []
    end = 0
    for offset in changed:
        if offset >= end and len(shown) < SHOWN_CHANGES:
            start, dtype = _element(layout, offset, owner, changes)
            end = start + dtype.itemsize
            old, new = (bytes(changes[byte][side] for byte in range(start, end)) for side in (0, 1))
            shown.append(
                {
                    "offset": start,
                    "dtype": str(dtype).removeprefix("torch."),
                    "old": _value(old, dtype),
                    "new": _value(new, dtype),
                    "old_hex": old[::-1].hex(),
                    "new_hex": new[::-1].hex(),
                }
            )
    return {
        "verdict": verdict,
        "cause": cause,
        "pool": place.pool,
        "layer": place.layer,
        "page": page,
        "slot": page * layout.page_slots + owner if owner >= 0 else None,
        "changed_bytes": len(changed),
        "first_byte": min(changed, default=None),
        "last_byte": max(changed, default=None),
        "changes": shown,
    }


def _element(layout: Layout, offset: int, owner: int, known: Bytes) -> tuple[int, torch.dtype]:
    """Where the value that holds this byte starts, and its type; the byte alone if not all of it is known."""
    for part in layout.ranges if owner >= 0 else ():
        within = offset % layout.page_bytes - part.offset - owner * part.stride
        start = offset - within % part.dtype.itemsize
        if 0 <= within < part.size and all(start + byte in known for byte in range(part.dtype.itemsize)):
            return start, part.dtype
    return offset, torch.uint8


def _value(raw: bytes, dtype: torch.dtype) -> str:
    """As text, because JSON has no NaN."""
    try:
        value = torch.frombuffer(bytearray(raw), dtype=dtype).item()
    except RuntimeError:  # packed types, such as two fp4 values in a byte
        return "?"
    return f"{value:.7g}" if isinstance(value, float) else str(value)
