"""What only the ranks together can tell: when each collective had them all, and when all were quiet."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from nsyspipe.analysis.intervals import DURATION, END, REACHED, START, lies_within, position_in
from nsyspipe.analysis.operations import IS_COMM
from nsyspipe.trace.model import Rank

CLOCK_SLACK_NS = 2_000  # between the GPUs of one host
LOOSE_NS = 1_000_000  # collectives that last so long on every rank need not end together
QUIET_NS = 10_000_000  # scheduling a new request can take this long, so a shorter gap is never a wait for one
MATCHING = 0.8  # of two ranks' collectives must pair up, or the ranks are of different groups
FITTING = 0.8  # the quantile of the misfit that judges a shift between clocks; the rest may be lost kernels
FEWEST_TO_ALIGN = 8  # collectives: fewer fit at too many shifts
PROBES = 32  # collectives on which each shift is tried

_INTERVALS = pl.Schema({"start_ns": pl.Int64, "end_ns": pl.Int64})
_WAITS = pl.Schema({"op": pl.UInt32, "wait_ns": pl.Int64, "matched": pl.Boolean, "holds_up": pl.Float32})


@dataclass(frozen=True)
class Peers:
    """What the other ranks add to one rank's analysis."""

    # op; wait_ns: how long a collective ran before its last rank arrived; matched: all its ranks recorded it;
    # holds_up: if this rank came last, the number of ranks in the collective, and otherwise 0
    waits: pl.DataFrame
    quiet: pl.DataFrame  # start_ns, end_ns: this rank's long gaps that all others share
    unmatched: bool  # most of its collectives, while others recorded too, were found on no other rank
    rough: bool  # nothing but wall clocks ties it to the ranks of other files
    group: frozenset[int]  # the positions, among the trace's ranks, of those that share its collectives
    shift_ns: int  # takes its times to the clock of that group
    began_ns: int  # on its own clock: the first operation of the rank of that group that began last
    # start_ns, end_ns: the prefills of the group's other ranks, in order
    prefills: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_INTERVALS))


def compare_ranks(ranks: Sequence[Rank], names: pl.DataFrame) -> list[Peers]:
    collectives = [_operations(rank, names, IS_COMM & ~pl.col("pairwise")) for rank in ranks]
    transfers = [_operations(rank, names, IS_COMM & pl.col("pairwise")) for rank in ranks]
    clocks = _common_clocks(ranks, collectives)
    on_clock = [_moved(table, shift) for table, (_, shift) in zip(collectives, clocks, strict=True)]
    gaps = [rank.ops.select(start_ns=REACHED, end_ns=START).filter(DURATION > QUIET_NS) for rank in ranks]
    rough = len({rank.clock for rank in ranks}) > 1 and _end_loosely(collectives)
    began_ns = [rank.ops["start_ns"][0] + shift for rank, (_, shift) in zip(ranks, clocks, strict=True)]
    peers = {}
    for clock in {clock for clock, _ in clocks}:
        members = [index for index, (own, _) in enumerate(clocks) if own == clock]
        waits, groups = _waits([on_clock[index] for index in members])
        receives = _transfer_waits([_moved(transfers[index], clocks[index][1]) for index in members])
        everyone = pl.concat(_moved(gaps[index], clocks[index][1]) for index in members)
        for index, own_waits, own_receives, group in zip(members, waits, receives, groups, strict=True):
            middle = gaps[index].select(START + DURATION // 2 + clocks[index][1]).to_series()
            sharing = everyone["start_ns"].sort().search_sorted(middle) - everyone[
                "end_ns"
            ].sort().search_sorted(middle)
            found = own_waits["op"]
            meanwhile = collectives[index]["op"].is_between(found.min() or 0, found.max() or 2**31)
            unmatched = 2 * found.len() < meanwhile.sum()
            shared_gaps = gaps[index].filter(sharing >= len(members))
            peers[index] = Peers(
                pl.concat([own_waits.clear() if unmatched else own_waits, own_receives]).sort("op"),
                shared_gaps,
                unmatched,
                rough,
                frozenset([index] if unmatched else (members[place] for place in group)),
                clocks[index][1],
                max(began_ns[members[place]] for place in group) - clocks[index][1],
            )
    return [peers[index] for index in range(len(ranks))]


def held_up_by_prefills(peers: Sequence[Peers], steps: Sequence[pl.DataFrame]) -> dict[int, Peers]:
    """The ranks that took a step for decode during a prefill of their group, each with those prefills.

    `steps` has each rank's table of steps.
    """
    found = {}
    for index, own in enumerate(peers):
        prefills = pl.concat(
            _moved(
                steps[other].filter(kind="prefill").select(START, END), peers[other].shift_ns - own.shift_ns
            )
            for other in own.group
        ).sort("start_ns")
        if lies_within(steps[index].filter(kind="decode"), prefills).any():
            found[index] = replace(own, prefills=prefills)
    return found


def _operations(rank: Rank, names: pl.DataFrame, chosen: pl.Expr) -> pl.DataFrame:
    fits = names.select(chosen.fill_null(False)).to_series().gather(rank.ops["name_id"])
    return rank.ops.select("name_id", "start_ns", "end_ns").with_row_index("op").filter(fits)


def _transfer_waits(transfers: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """A send or receive waits until its partner begins: the last one that any other rank begins meanwhile."""
    found = []
    for index, own in enumerate(transfers):
        theirs = pl.concat(
            table.clear() if other == index else table for other, table in enumerate(transfers)
        )
        starts = theirs["start_ns"].sort()
        partner_ns = starts.gather(position_in(starts, own["end_ns"]))
        waits = own.select("op", wait_ns=partner_ns - START, matched=False, holds_up=None)
        found.append(waits.filter(pl.col("wait_ns") > 0).cast(_WAITS))
    return found


def _moved(table: pl.DataFrame, shift_ns: int) -> pl.DataFrame:
    return table.with_columns(START + shift_ns, END + shift_ns)


def _common_clocks(ranks: Sequence[Rank], collectives: list[pl.DataFrame]) -> list[tuple[int, int]]:
    """For each rank, the clock that it can be read on, and the shift that takes it there."""
    moves = {ranks[0].clock: (ranks[0].clock, 0)}
    for rank, table in zip(ranks, collectives, strict=True):
        if rank.clock not in moves:
            shift = _clock_shift(collectives[0], table)
            moves[rank.clock] = (rank.clock, 0) if shift is None else (ranks[0].clock, shift)
    return [moves[rank.clock] for rank in ranks]


def _end_loosely(collectives: list[pl.DataFrame]) -> bool:
    """As when ranks take turns on one GPU. The wall clocks are then the only guide."""
    return all((table.select(DURATION.median()).item() or 0) > LOOSE_NS for table in collectives)


def _clock_shift(reference: pl.DataFrame, other: pl.DataFrame) -> int | None:
    """A collective ends at about the same time everywhere. Slide one list of ends along the other until
    their distances agree best; of equally good places, as in a perfectly regular trace, take the nearest.
    """
    if min(reference.height, other.height) < FEWEST_TO_ALIGN:
        return None
    if _end_loosely([reference, other]):
        return 0 if _partners(reference, other) is not None else None
    probes = reference.with_row_index("probe").slice(reference.height // 4, reference.height // 2)
    probes = probes.gather_every(max(1, probes.height // PROBES)).select(
        pl.col("probe").cast(pl.Int64), "end_ns"
    )
    lag = pl.col("lag")
    shift = END - pl.lit(other["end_ns"]).gather(pl.col("probe") + lag)
    fits = (
        pl.DataFrame({"lag": pl.int_range(-reference.height, other.height, eager=True)})
        .join(probes, how="cross")
        .filter((pl.col("probe") + lag).is_between(0, other.height - 1))
        .with_columns(shift=shift)
        .group_by("lag")
        .agg(
            pl.len(),
            shift=pl.col("shift").quantile(0.5, "lower").cast(pl.Int64),
            misfit=(pl.col("shift") - pl.col("shift").median()).abs().quantile(FITTING),
        )
        .filter(2 * pl.col("len") > probes.height)
        .sort("misfit", lag.abs())
    )
    if fits.is_empty():
        return None
    best: int = fits["shift"][0]
    return best if _partners(reference, _moved(other, best)) is not None else None


def _waits(collectives: list[pl.DataFrame]) -> tuple[list[pl.DataFrame], list[set[int]]]:
    """Group each kernel's runs into collectives, around those of one rank. Ranks that do not fit it, as
    those of another tensor-parallel group, form groups of their own.
    """
    found = [[pl.DataFrame(schema=_WAITS)] for _ in collectives]
    groups = [{index} for index in range(len(collectives))]
    by_name = [table.partition_by("name_id", as_dict=True) for table in collectives]
    for name in set().union(*by_name):
        remaining = {index: tables[name] for index, tables in enumerate(by_name) if name in tables}
        while len(remaining) > 1:
            leader = max(remaining, key=lambda index: remaining[index].height)
            reference = remaining.pop(leader)
            group = {
                index: fit
                for index, table in remaining.items()
                if (fit := _partners(reference, table)) is not None
            }
            remaining = {index: table for index, table in remaining.items() if index not in group}
            if group:
                group[leader] = reference
                starts = pl.DataFrame({str(index): table["start_ns"] for index, table in group.items()})
                arrival = starts.max_horizontal()
                present = starts.select(pl.sum_horizontal(pl.all().is_not_null())).to_series()
                matched = present == present.max()
                together = starts.select(pl.sum_horizontal(pl.all() == arrival)).to_series()
                holds_up = ((arrival == START) * present / together).cast(pl.Float32)
                for index, table in group.items():
                    waits = table.select("op", wait_ns=arrival - START, matched=matched, holds_up=holds_up)
                    found[index].append(waits.drop_nulls())
                    groups[index].update(group)
    return [pl.concat(tables) for tables in found], groups


def _partners(reference: pl.DataFrame, other: pl.DataFrame) -> pl.DataFrame | None:
    """`other`, rearranged so that each row is the partner of that row of `reference`, or null.

    Partners overlap, since none can end before all have begun. So may neighbours, where ranks share a GPU:
    the order decides first, and the nearest end only where lost kernels have broken the order.
    """
    ends = other.select(partner_end="end_ns").with_row_index("partner").sort("partner_end")
    nearest = (
        reference.select("end_ns")
        .with_row_index()
        .sort("end_ns")
        .join_asof(ends, left_on="end_ns", right_on="partner_end", strategy="nearest")
        .sort("index")["partner"]
        .cast(pl.Int64)
    )
    row = pl.int_range(reference.height, eager=True)
    span = other.select(START.min(), END.max()).row(0)
    shared = reference.select((span[0] <= END) & (span[1] >= START)).to_series()
    if not shared.any():
        return None

    def overlapping(rows: pl.Series) -> pl.Series:
        partner = other[rows.clip(0, other.height - 1)]
        meet = (partner["start_ns"] <= reference["end_ns"] + CLOCK_SLACK_NS) & (
            reference["start_ns"] <= partner["end_ns"] + CLOCK_SLACK_NS
        )
        return pl.select(pl.when(meet & rows.is_between(0, other.height - 1)).then(rows)).to_series()

    lag = (nearest - row).filter(shared).mode().sort()[0]
    in_order = max((overlapping(row + lag + step) for step in (0, -1, 1)), key=pl.Series.count)
    rows = in_order.fill_null(overlapping(nearest))
    return (
        other.select(pl.all().gather(rows))
        if rows.count() >= MATCHING * min(int(shared.sum()), other.height)
        else None
    )
