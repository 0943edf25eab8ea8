"""The captures of a server's nodes as one. The node that takes the requests has the capture's own folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nsyspipe.servers.routes import count
from nsyspipe.servers.titles import read_title
from nsyspipe.trace.manifest import Manifest


def node_folder(folder: Path, node: int) -> Path:
    return folder / f"node-{node}" if node else folder


def joined(manifests: Sequence[Manifest]) -> Manifest:
    """Each rank's `node` becomes its manifest's position. What holds for the server comes from the first."""
    if len(manifests) == 1:
        return manifests[0]
    first = manifests[0]
    apart = first.replicas if _are_whole_servers(manifests) else 0
    ranks = [
        replace(rank, node=node, replica=rank.replica + node * apart)
        for node, each in enumerate(manifests)
        for rank in each.ranks
    ]
    if not all(each.ranks for each in manifests):  # a list of some would have the others left out
        ranks = []
    numbers = {(rank.node, rank.rank): rank.rank for rank in ranks}
    if len(set(numbers.values())) < len(numbers):  # each node has counted from 0
        positions = [read_title(rank.title).position for rank in ranks]
        if len(set(map(tuple, positions))) == len(ranks):
            ranks.sort(key=lambda rank: read_title(rank.title).position)
        numbers = {(rank.node, rank.rank): number for number, rank in enumerate(ranks)}

    def renumbered(name: str) -> list[int]:
        keys = ((node, rank) for node, each in enumerate(manifests) for rank in getattr(each, name))
        return sorted(numbers[key] for key in keys if key in numbers)

    audits = [each.audit for each in manifests if each.audit]
    return replace(
        first,
        replicas=apart * len(manifests) or first.replicas,
        ranks=sorted((replace(r, rank=numbers[r.node, r.rank]) for r in ranks), key=lambda r: r.rank),
        missing_ranks=renumbered("missing_ranks"),
        idle_ranks=renumbered("idle_ranks"),
        gpus=[gpu for each in manifests for gpu in each.gpus],
        # Each node knows only of the links between its own GPUs.
        nvlink=False if any(each.nvlink is False for each in manifests) else None,
        other_gpu_users=[user for each in manifests for user in each.other_gpu_users],
        audit=joined_audit(audits) if len(audits) == len(manifests) else first.audit,
    )


def _are_whole_servers(manifests: Sequence[Manifest]) -> bool:
    """As replicas behind a balancer are: each has all the ranks of a model, and the same ones."""
    layouts = {tuple((rank.replica, rank.title) for rank in each.ranks) for each in manifests}
    return len(layouts) == 1 and all(
        each.tp and len(each.ranks) >= each.tp * (count(each.flags.get("pp_size")) or 1) for each in manifests
    )


def is_copy(manifest: Manifest, of: Manifest) -> bool:
    """Whether both tell of one capture. A scrubbed copy lists the ranks of the other nodes too."""
    marks = [(each.created, each.node, each.measured_ms) for each in (manifest, of)]
    pids = [{rank.pid for rank in each.ranks} for each in (manifest, of)]
    return bool(of.created) and marks[0] == marks[1] and pids[0] >= pids[1]


def joined_audit(audits: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A stored audit may have been edited, so nothing is assumed of it."""
    if len(audits) == 1:
        return audits[0]
    checks = [
        row | {"subject": f"{row.get('subject')} of node {node}"}
        for node, audit in enumerate(audits)
        if isinstance(audit.get("checks"), list)
        for row in audit["checks"]
        if isinstance(row, dict)
    ]
    return audits[0] | {"checks": checks}
