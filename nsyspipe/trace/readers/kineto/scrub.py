"""Copy a PyTorch trace with only the events and fields that analysis needs."""

import re
from pathlib import Path

import msgspec

from nsyspipe.servers.titles import read_title
from nsyspipe.trace.readers.kineto.events import Distributed, Event, Piece, pieces
from nsyspipe.trace.readers.kineto.read import CATEGORIES, Arguments, arguments, place_of
from nsyspipe.trace.readers.reader import RankLabels
from nsyspipe.trace.samples import encode

_NUMBER = re.compile(rb'"?[-+.\deE]+"?')


def scrub_kineto(path: Path, labels: RankLabels, target: Path) -> None:
    header = Piece([])
    merged: dict[str, str] = {}
    with target.open("wb") as file:
        file.write(b'{"schemaVersion": 1, "traceEvents": [\n')
        for piece in pieces(path):
            header.take_keys_of(piece)
            events = [event for event in piece.traceEvents if event.cat in CATEGORIES and event.ph == "X"]
            for event, allowed in zip(events, arguments(events), strict=True):
                _keep_numbers(event, allowed, merged)
                file.write(msgspec.json.encode(event) + b",\n")
        pid, number = next(iter(labels.numbers.items()))
        title = msgspec.Raw(msgspec.json.encode({"name": labels.title(pid)}))
        file.write(msgspec.json.encode(Event("M", name=msgspec.Raw(b'"process_name"'), pid=pid, args=title)))
        header.distributedInfo, header.host_name = Distributed(number, labels.expected_ranks), labels.host
        header.nsyspipeSamples = encode(labels.samples) if labels.samples else None
        file.write(msgspec.json.encode(header).replace(b'{"traceEvents":[', b"\n", 1))


def _keep_numbers(event: Event, allowed: Arguments, merged: dict[str, str]) -> None:
    """Any field may hold text, such as a thread's name. `merged` has new labels for a merge's processes."""
    label, pid = place_of(event.pid)
    if label and label not in merged:
        rank = read_title(label).rank
        merged[label] = f"[process{len(merged)}{'' if rank is None else f'-TP{rank}'}]"
    event.pid, event.tid = f"{merged[label]} {pid}" if label else pid, place_of(event.tid)[1]
    event.ts, event.dur = (
        raw if _NUMBER.fullmatch(raw) else msgspec.Raw(b"null") for raw in (event.ts, event.dur)
    )
    texts = [name for name in allowed.__struct_fields__ if isinstance(getattr(allowed, name), str)]
    event.args = msgspec.Raw(msgspec.json.encode(msgspec.structs.replace(allowed, **dict.fromkeys(texts))))
