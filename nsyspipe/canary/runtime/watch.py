"""Pools under watch: their scanner, their sentinels, and the rotation through their layers."""

from typing import Any

import torch

from .device import private_copy
from .layout import Layout
from .log import explain
from .rules import Compressed, Rows, Writes
from .scanner import NOTHING, ONLY_SENTINELS, Scanner

# A small finite number in every floating-point type, in case a padded row reads it.
SENTINEL_BYTE = 0x25
INDEX_TYPES = (torch.int64, torch.int32)


def scanner_class(device: torch.device) -> type[Scanner]:
    if device.type == "cpu":
        return Scanner
    from .kernels import TritonScanner

    return TritonScanner


def indices(values: Any, device: torch.device, what: str) -> torch.Tensor:
    """A flat tensor of integers on `device`, without waiting for the device."""
    tensor = values if isinstance(values, torch.Tensor) else torch.tensor(values, device="cpu")
    if tensor.dtype not in INDEX_TYPES:
        if tensor.numel():
            raise ValueError(f"{what} must be int32 or int64, not {tensor.dtype}")
        tensor = tensor.long()
    return _flat(tensor, device)


def _flat(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device != device:
        # The clone is because the caller may change a pinned tensor before the copy has run.
        tensor = (
            tensor.clone().pin_memory().to(device, non_blocking=True) if tensor.is_cpu else tensor.to(device)
        )
    return tensor.contiguous() if tensor.dim() == 1 else tensor.reshape(-1).contiguous()


def allowed_rows(layout: Layout, batch: Any) -> Rows:
    rule, device = layout.rule, layout.device
    if rule is None:
        return Rows(torch.empty(0, dtype=torch.int64, device=device))
    if isinstance(rule, Compressed):
        locations, lengths = rule.fields(batch)
        rows = Rows(
            indices(locations, device, "out_cache_loc"), indices(lengths, device, "seq_lens"), rule.ratio
        )
    else:
        try:
            given = rule(batch)
        except Exception as error:
            raise ValueError(f"pool {layout.name}: its rule failed: {explain(error)}") from error
        if not isinstance(given, tuple):
            raise ValueError(f"pool {layout.name}: the rule must return Writes, not {type(given).__name__}")
        slots, due, required = Writes(*given)
        if due is not None and due.dtype != torch.bool:
            raise ValueError(f"pool {layout.name}: `due` must hold booleans, not {due.dtype}")
        gate = None if due is None else _flat(due, device)
        rows = Rows(indices(slots, device, "slots"), gate, required=bool(required))
    if rows.gate is not None and rows.gate.numel() != rows.locations.numel():
        raise ValueError(
            f"pool {layout.name}: the batch has {rows.locations.numel()} slots, "
            f"but says of {rows.gate.numel()} rows whether they are due"
        )
    return rows


class Watch:
    """Of one pool, or of several that are alike and always get the same batch and declarations."""

    def __init__(self, layouts: list[Layout], at_once: int, stripes: int, strict: bool) -> None:
        self.layout, self.names = layouts[0], [layout.name for layout in layouts]
        self.scanner = scanner_class(self.layout.device)(layouts, at_once, stripes, strict)
        self.all_declared_until = 0
        self._addresses = [buffer.data_ptr() for buffer in self.scanner.all_buffers]
        self._filled: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    @torch.inference_mode()
    def fill_sentinels(self) -> None:
        """Fill the blank slots, where a stray zero would not show. Data is never overwritten."""
        layout = self.layout
        pages, size = layout.sentinel_pages, layout.page_slots
        slots = {slot for page in pages for slot in range(page * size, (page + 1) * size)} - {*layout.exempt}
        if not slots:
            return
        places = private_copy(layout.offsets(torch.tensor(sorted(slots), device="cpu")), layout.device)
        for buffer in self.scanner.all_buffers:
            found = buffer[places]
            blank = private_copy((found == 0).all(dim=1, keepdim=True), layout.device)
            buffer[places] = found.masked_fill(blank, SENTINEL_BYTE)
            self._filled.append((buffer, places, blank))

    @torch.inference_mode()
    def clear_sentinels(self) -> None:
        while self._filled:
            buffer, places, blank = self._filled.pop()
            found = buffer[places]
            buffer[places] = found.masked_fill(blank & (found == SENTINEL_BYTE).all(dim=1, keepdim=True), 0)

    def before_replay(self, tick: int, since: int, rows: Rows, group: int | None, turn: int | None) -> None:
        """Check what has changed from tick `since` on in the stripe whose turn it is, and mark `rows`.

        With `group`, check all stripes and go on to those layers.
        """
        scanner = self.scanner
        self._check_addresses()
        if group == 0:
            self.fill_sentinels()
            scanner.scan_before(tick, NOTHING, rows)
        elif group is None or scanner.at_once == len(self.layout.layers):
            if scanner.stripes > 1:
                scanner.choose_stripe(turn)
            scanner.scan_before(tick, self.threshold(since), rows)
        else:
            scanner.choose_stripe(None)
            scanner.scan_after(tick, self.threshold(since))
            scanner.choose_layers(group)
            self._check_addresses()
            scanner.scan_before(tick, NOTHING, rows)

    def threshold(self, tick: int) -> int:
        return ONLY_SENTINELS if tick <= self.all_declared_until else 2 * tick + 1

    def _check_addresses(self) -> None:
        scanner = self.scanner
        for position, buffer in enumerate(scanner.buffers, scanner.first):
            if buffer.data_ptr() != self._addresses[position]:
                pool, layer = scanner.all_places[position]
                raise ValueError(f"pool {pool}: layer {layer} has moved in memory")

    def declare(self, slots: Any, pages: Any, until: int) -> None:
        layout = self.layout
        if slots is None and pages is None:
            self.all_declared_until = max(self.all_declared_until, until)
        if slots is not None:
            self.scanner.mark(Rows(indices(slots, layout.device, "slots")), until, layout.slots)
        if pages is not None:
            page = indices(pages, layout.device, "pages").long()[:, None]
            within = torch.arange(layout.page_slots, device=layout.device)
            marks = torch.cat([page * layout.page_slots + within, layout.slots + page], dim=1)
            marks = marks.masked_fill((page < 0) | (page >= layout.pages), -1)
            self.scanner.mark(Rows(marks.reshape(-1)), until, layout.slots + layout.pages)
