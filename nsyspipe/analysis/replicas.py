"""Data-parallel replicas: which ranks can wait for one another at all."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from nsyspipe.analysis.account import Account
from nsyspipe.analysis.ledger.across_ranks import Peers, compare_ranks
from nsyspipe.servers import server_named
from nsyspipe.trace.manifest import Manifest
from nsyspipe.trace.model import Trace


def compare_within_replicas(trace: Trace, manifest: Manifest, names: pl.DataFrame) -> list[Peers]:
    """Replicas that share nothing are compared apart, or chance would pair their collectives, and one's wait
    for requests would count as a stall because another was busy.
    """
    if server_named(manifest.server).replicas_meet(manifest.flags, manifest.model_config):
        return compare_ranks(trace.ranks, names)
    replica_of = {rank.rank: rank.replica for rank in manifest.ranks}
    places: dict[int | None, list[int]] = {}
    for place, rank in enumerate(trace.ranks):
        places.setdefault(replica_of.get(rank.number), []).append(place)
    found = {}
    for own in places.values():
        for place, peers in zip(own, compare_ranks([trace.ranks[each] for each in own], names), strict=True):
            found[place] = replace(peers, group=frozenset(own[each] for each in peers.group))
    return [found[place] for place in range(len(trace.ranks))]


def with_evident_tp(manifest: Manifest, trace: Trace, names: pl.DataFrame, peers: list[Peers]) -> Manifest:
    """Where no capture tells the size of a tensor-parallel group, ranks that never meet show it.

    Pipeline stages meet in sends and receives, and an unknown kernel may be a collective.
    """
    sizes = {len(each.group) for each in peers}
    if (
        manifest.ranks
        or manifest.tp
        or manifest.flags
        or len(sizes) > 1
        or min(sizes) == len(peers)
        or (trace.expected_ranks or 0) > len(peers)
        or any(each.unmatched for each in peers)
    ):
        return manifest
    may_meet = names.select((pl.col("pairwise") | (pl.col("line") == "unexplained")).any()).item()
    return manifest if may_meet else replace(manifest, tp=min(sizes))


def running_empty_steps(accounts: Sequence[Account], server: str | None) -> list[int]:
    """The ranks that had no request, and only took part in the collectives of those that had.

    Such a rank runs no attention, or chooses no token: in the known servers every rank of a busy replica's
    last stage does.
    """

    def lacks(account: Account, line: str) -> bool:
        others = (accounts[place] for place in account.group)
        return not account.ledger[line] and any(each.counted.height and each.ledger[line] for each in others)

    return [
        account.rank
        for account in accounts
        if account.counted.height and (lacks(account, "attention") or (server and lacks(account, "sampling")))
    ]
