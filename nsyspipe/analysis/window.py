"""Any step of the window, operation by operation, with its gaps and what the host did meanwhile.

A result keeps only figures, so a rank is examined again when it is first asked for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import polars as pl

from nsyspipe.analysis.account import Account
from nsyspipe.analysis.examine import Examined, Setting, examine
from nsyspipe.analysis.host_functions.profile import functions_at
from nsyspipe.analysis.intervals import DURATION, END, START, innermost
from nsyspipe.analysis.ledger.across_ranks import Peers
from nsyspipe.analysis.ledger.gaps import CAUSES
from nsyspipe.analysis.timeline import Timeline
from nsyspipe.errors import NsyspipeError
from nsyspipe.result import LINES, NS_PER_MS
from nsyspipe.trace.model import CallKind, Rank, Trace

_NS = pl.col("ns")


@dataclass(frozen=True)
class RankEvents:
    """One rank's whole window, in order of `start_ns`. Ranks that share collectives are on one clock.

    `step` is the rank's own number for a step, as in `Window.steps`, and null in one that the window cuts.
    """

    steps: pl.DataFrame  # step, kind, start_ns, end_ns
    # step, stream, name, category (its ledger line), part, block, layer (from 0), role, in_graph, start_ns,
    # end_ns, and ledger_ns: its share of the ledger, which is less than its duration where kernels overlap
    operations: pl.DataFrame
    # step, line (host_gap, device_gap, unexplained, or idle for a wait for requests), start_ns, end_ns.
    # For a host_gap also its main `cause` (a key of a result's `host_gap`), the CUDA call or else the NVTX
    # range that is its `site`, and the Python `function` if samples were taken during the trace.
    gaps: pl.DataFrame
    # CUDA calls and ranges: thread, name, kind (launch, graph_launch, copy, sync, other, range), and times
    host: pl.DataFrame


class Window:
    def __init__(
        self, trace: Trace, peers: Sequence[Peers], setting: Setting, accounts: Sequence[Account]
    ) -> None:
        self._trace, self._peers, self._setting, self.accounts = trace, peers, setting, accounts
        self._leader = max(range(len(accounts)), key=lambda index: accounts[index].counted.height)
        self._events: dict[int, RankEvents] = {}

    @property
    def leader(self) -> int:
        """The rank whose numbers name the steps: the first of those with the most steps of the phase."""
        return self.accounts[self._leader].rank

    @cached_property
    def ranks_on_one_clock(self) -> list[int]:
        """Those whose times can be set beside the leader's."""
        clock, group = self._trace.ranks[self._leader].clock, self.accounts[self._leader].group
        return [r.number for index, r in enumerate(self._trace.ranks) if r.clock == clock or index in group]

    @property
    def names(self) -> pl.DataFrame:
        """Each `name` of the trace, with its line and traits."""
        return self._setting.names

    @cached_property
    def steps(self) -> pl.DataFrame:
        """rank, step, kind, start_ms, ms, batch, tokens, launch and the lines, of each rank's whole steps."""
        return pl.concat(
            account.numbered.select(
                pl.lit(account.rank).alias("rank"),
                pl.col("number").alias("step"),
                "kind",
                (START / NS_PER_MS).alias("start_ms"),
                "ms",
                *("batch", "tokens", "launch"),
                *LINES,
            )
            for account in self.accounts
        )

    @property
    def typical(self) -> int | None:
        """The median step of the phase; None if there is none."""
        ordered = self._by_time
        return ordered[len(ordered) // 2] if ordered else None

    @property
    def slowest(self) -> int | None:
        return self._by_time[-1] if self._by_time else None

    @cached_property
    def _by_time(self) -> list[int]:
        steps = self.accounts[self._leader].numbered.filter(self._setting.phase.includes)
        return steps.sort("ms", "number")["number"].to_list()

    def number_of(self, step: int | str) -> int:
        """`step` is a number, `slowest` or `typical`."""
        count = self.accounts[self._leader].numbered.height
        if step in ("slowest", "typical"):
            number = self.slowest if step == "slowest" else self.typical
            if number is None:
                raise NsyspipeError(f"the window has no whole {self._setting.phase.name} step to show.")
            return number
        if not count:
            raise NsyspipeError("the window has no whole step to show.")
        if not (str(step).isdecimal() and len(str(step)) < 20 and int(step) < count):
            raise NsyspipeError(
                f"there is no step {step!r}. Give `slowest`, `typical`, or a number from 0 to {count - 1}."
            )
        return int(step)

    def shift_ns(self, index: int) -> int:
        """What takes a rank's times to the clock of those with which it shares collectives."""
        return self._peers[index].shift_ns

    def events(self, index: int, *, keep: bool = True) -> RankEvents:
        """`index` is a position among the result's ranks. `keep` the large frames only to reuse them."""
        if index in self._events:
            return self._events[index]
        rank, peers = self._trace.ranks[index], self._peers[index]
        found = examine(rank, peers, self._setting)
        events = _events(self._trace, rank, found, self.accounts[index], peers.shift_ns)
        return self._events.setdefault(index, events) if keep else events

    def timeline(self, step: int | str | None = None) -> Timeline:
        """On all ranks that can be read on the leader's clock. By default the typical step, or without
        steps the whole window.
        """
        account, shift_ns = self.accounts[self._leader], self._peers[self._leader].shift_ns
        number = self.typical if step is None else self.number_of(step)
        span = account.steps if number is None else account.numbered.filter(number=number)
        start_ns, end_ns = span.select(START.min() + shift_ns, END.max() + shift_ns).row(0)
        ranks = self._trace.ranks
        shown = [index for index, rank in enumerate(ranks) if rank.number in self.ranks_on_one_clock]

        def within(table: Callable[[RankEvents], pl.DataFrame]) -> pl.DataFrame:
            return pl.concat(
                table(self.events(index))
                .filter(end_ns > START, start_ns < END)
                .select(
                    pl.lit(ranks[index].number).alias("rank"),
                    pl.exclude("step", "^.*_ns$"),
                    start_ms=(START.clip(start_ns, end_ns) - start_ns) / NS_PER_MS,
                    end_ms=(END.clip(start_ns, end_ns) - start_ns) / NS_PER_MS,
                )
                for index in shown
            )

        operations, gaps, host = (within(attrgetter(name)) for name in ("operations", "gaps", "host"))
        return Timeline(operations, (end_ns - start_ns) / NS_PER_MS, gaps, host, number)


def _events(trace: Trace, rank: Rank, found: Examined, account: Account, shift_ns: int) -> RankEvents:
    numbers = pl.repeat(None, account.steps.height, dtype=pl.UInt32, eager=True)
    numbers.scatter(account.numbered["step"], account.numbered["number"])
    names = trace.names.cast(pl.Categorical)
    step = pl.lit(numbers).gather("step").alias("step")
    tables = (
        account.numbered.select(pl.col("number").alias("step"), "kind", START, END),
        _operations(found, names).with_columns(step),
        _gaps(trace, rank, found, names).with_columns(step),
        _host(rank, names),
    )
    return RankEvents(
        *(
            table.with_columns(START + shift_ns, END + shift_ns).sort("start_ns", maintain_order=True)
            for table in tables
        )
    )


def _operations(found: Examined, names: pl.Series) -> pl.DataFrame:
    shares = found.shares.group_by("op").agg(_NS.sum())
    # A layer begins with the first attention after an MLP.
    within = pl.when(pl.col("block") != "other").then("block")
    begins = (within.forward_fill() == "attention") & (within.forward_fill().shift(1).ne_missing("attention"))
    in_layers = within.forward_fill().is_not_null() & within.backward_fill().is_not_null()
    layer = pl.when(in_layers).then(begins.fill_null(False).cum_sum().clip(1) - 1).over("step")
    return found.ops.select(
        "step",
        "stream",
        name=pl.lit(names).gather("name_id"),
        category="line",
        part="part",
        block="block",
        layer=pl.col("layer") if found.calls else layer,
        role=pl.col("role") if "role" in found.ops.columns else pl.lit(None, pl.String),
        in_graph="in_graph",
        start_ns=START,
        end_ns=END,
        ledger_ns=pl.zeros(found.ops.height, pl.Float64, eager=True).scatter(shares["op"], shares["ns"]),
    )


def _gaps(trace: Trace, rank: Rank, found: Examined, names: pl.Series) -> pl.DataFrame:
    table = found.gaps.table.with_row_index("gap")
    longest_calls = (
        found.gaps.calls.group_by("gap", "name_id", "kind")
        .agg(_NS.sum())
        .sort("gap", "ns", "name_id")
        .unique("gap", keep="last")
    )
    hosted = table.filter(END > START).join(longest_calls, on="gap", how="left", maintain_order="left")
    in_call = (pl.col("host_gap") - pl.col("calls_ns") < _NS).fill_null(False)
    ranges = innermost(rank.ranges, hosted.select("thread", at_ns=START + DURATION // 2))
    hosted = hosted.with_columns(
        kind=pl.when(in_call).then("kind"),
        name_id=pl.when(in_call).then("name_id").otherwise(rank.ranges["name_id"].gather(ranges)),
    )
    host = hosted.select(
        "step",
        line=pl.when("is_wait").then(pl.lit("idle")).otherwise(pl.lit("host_gap")),
        start_ns=START,
        end_ns=END,
        cause=pl.coalesce(pl.when(fits).then(pl.lit(cause)) for cause, fits in CAUSES.items()),
        site=pl.lit(names).gather("name_id"),
        function=functions_at(trace, rank, hosted),
    )
    rest = table.select(
        "step",
        line=pl.when(pl.col("device_gap") > 0).then(pl.lit("device_gap")).otherwise(pl.lit("unexplained")),
        start_ns=END,
        end_ns=END + pl.col("device_gap") + pl.col("unexplained"),
    )
    gaps = pl.concat([host, rest.filter(END > START)], how="diagonal")
    return gaps.with_columns(pl.col("line", "cause", "function").cast(pl.Categorical))


def _host(rank: Rank, names: pl.Series) -> pl.DataFrame:
    kinds = pl.Series([*(kind.name.lower() for kind in CallKind), "range"], dtype=pl.Categorical)
    events = pl.concat(
        [rank.ranges.with_columns(kind=pl.lit(len(CallKind), pl.UInt8)), rank.calls], how="diagonal"
    )
    return events.select(
        "thread",
        name=pl.lit(names).gather("name_id"),
        kind=pl.lit(kinds).gather("kind"),
        start_ns=START,
        end_ns=END,
    )
