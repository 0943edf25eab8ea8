"""Find the period of a step in a sequence of operations, from its structure alone.

A trace repeats on several levels: experts within a layer, layers within a step, draft passes within a
speculative cycle, steps between two prefills. Each level shows as names that recur at about the same
distance, counted in operations. The step is the shortest level that is a whole pass of the model.

An anchor is such a name, and its marks are its positions. A span runs from one mark to the next, and a unit
is a span of about the level's period.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import polars as pl

from nsyspipe.analysis.intervals import position_in
from nsyspipe.analysis.layers.fold import fold
from nsyspipe.analysis.operations import COMPUTE_NS, CONTEXT, IS_MATMUL, LINE, NAME
from nsyspipe.trace.model import OpKind

TOLERANCE = 1.5  # spacings within this factor of a period belong to it
BURST = 0.35  # occurrences closer than this share of a period count as one
MIN_COVERAGE = 0.3  # a level's regular units hold at least this share of the operations
# Any name that occurs twice has a "period". A real one has this many units, or this many names.
MIN_UNITS, MIN_NAMES = 3, 3
MIN_RECURRING = 0.6  # in a unit that holds layers, this share of the operations recur
MIN_ONE_LAUNCH = 0.6  # in a unit that is one graph, this share of the operations come from one launch
NEARLY_ALL = 0.8  # what holds for this share of the units holds for the level; the rest may be prefills
UNPREEMPTED_QUANTILE = 0.25  # other processes on the card lengthen only some runs of a kernel
# A level's traits are learnt from at most so many units and operations.
SAMPLES, SAMPLED_OPS = 7, 25_000
MAX_DRAFTS = 10  # with more light units between the heavy ones, those are prefills and not verify passes
MIN_CYCLE_COVERAGE = 0.6  # speculative cycles, if there are any, hold this share of the operations
VERIFY_TIMES_DRAFT = 2.2  # a prefill has under twice the operations of a decode step
MIN_ALIKE_GRAPH_SHARE = 0.8  # a verify pass is in graphs nearly as much as its drafts are
HEAD_OF_EXCESS = 0.3  # kernels that run once make up at least this share of what a head adds to its unit
HEAD_OF_LONGEST = 0.7  # a head reads the largest matrix, so it is about as long as a layer's longest kernel

# A step ends by choosing a token and handing it to the host.
DELIVERS = (pl.col("kind") == OpKind.COPY_TO_HOST) | (LINE == "sampling")


@dataclass(frozen=True)
class Traits:
    """Of a level's typical unit."""

    delivers: bool
    exchanges: bool  # it delivers, takes an input from the host, or passes data to another pipeline stage
    has_layers: bool
    is_one_graph: bool
    graph_share: float
    longest_op_ns: float


@dataclass(frozen=True)
class Level:
    ops: pl.DataFrame
    period: float
    # name_id, marks (positions), regular (a count of units), coverage, bursts; the best first
    anchors: pl.DataFrame

    @cached_property
    def marks(self) -> pl.Series:
        marks: pl.Series = self.anchors["marks"][0]
        return marks

    @cached_property
    def spans(self) -> pl.DataFrame:
        """The stretches between the best anchor's marks."""
        return self.marks.to_frame("first").with_columns(length=pl.col("first").diff().shift(-1))

    @cached_property
    def _is_unit(self) -> pl.Series:
        return self.spans.select(_is_near(pl.col("length"), pl.lit(self.period))).to_series()

    @cached_property
    def units(self) -> pl.DataFrame:
        """The spans that have about the period's length."""
        return self.spans.filter(self._is_unit)

    @cached_property
    def samples(self) -> list[tuple[int, int]]:
        count = min(SAMPLES, self.units.height, 1 + int(SAMPLED_OPS // self.period))
        return [self.units.row((2 * i + 1) * self.units.height // (2 * count)) for i in range(count)]

    @cached_property
    def traits(self) -> Traits:
        units = self.ops.select("name_id", "kind", "line", "call", "in_graph", "start_ns", "end_ns")
        mean = (
            pl.concat(units.slice(first, length).with_columns(unit=first) for first, length in self.samples)
            .with_columns(context=CONTEXT, busy_ns=COMPUTE_NS)
            .group_by("unit")
            .agg(
                pl.col("in_graph").mean(),
                pl.col("busy_ns").max(),
                repeated=pl.col("context").is_duplicated().mean(),
                hidden=(pl.col("kind") == OpKind.GRAPH).any(),
                largest_launch=pl.col("call").drop_nulls().unique_counts().max().fill_null(0) / pl.len(),
            )
            .select(pl.exclude("busy_ns").mean(), pl.col("busy_ns").quantile(UNPREEMPTED_QUANTILE, "lower"))
            .row(0, named=True)
        )
        delivers = self._comes_with_each_unit(DELIVERS)
        return Traits(
            delivers,
            exchanges=delivers
            or self._comes_with_each_unit(DELIVERS | pl.col("from_host") | pl.col("pairwise")),
            # A graph that was recorded without its nodes hides its layers.
            has_layers=mean["repeated"] >= MIN_RECURRING or (delivers and mean["hidden"] >= NEARLY_ALL),
            is_one_graph=mean["largest_launch"] > MIN_ONE_LAUNCH,
            graph_share=mean["in_graph"],
            longest_op_ns=mean["busy_ns"],
        )

    def _comes_with_each_unit(self, happens: pl.Expr) -> bool:
        """Whether it happens about once for each unit, if not always within it.

        A prefill may launch the anchor before its token is delivered where a decode step does so after.
        Then one unit has no delivery, and the next has two that are a period apart.
        """
        at = self.ops.select(happens.arg_true().cast(pl.Int32)).to_series()
        is_new = position_in(self.marks, at).is_first_distinct() | (at.diff() >= self.period / TOLERANCE)
        return self.count_in_units(at.filter(is_new)) >= NEARLY_ALL * self.units.height

    def count_in_units(self, positions: pl.Series) -> int:
        return int(self._is_unit.gather(position_in(self.marks, positions)).sum())

    def longest_graph_ns(self) -> pl.Series:
        """For each span, the kernels' time in the longest graph that begins in it and is no mere piece.

        Another process on the card can make a replay far longer, so each has its graph's least time.
        """
        graphs = (
            self.ops.select(
                "call",
                "in_graph",
                ns=COMPUTE_NS,
                at=pl.int_range(pl.len(), dtype=pl.Int32),
                node=(NAME * 2**32 + pl.col("blocks")).hash(),
            )
            .filter("in_graph")
            .group_by("call")
            .agg(pl.col("at").first(), pl.col("ns", "node").sum(), ops=pl.len())
            .filter(pl.col("ops") > MIN_ONE_LAUNCH * self.period)
            .with_columns(pl.col("ns").min().over("node"))
        )
        longest = (
            graphs.group_by(span=position_in(self.marks, graphs["at"])).agg(pl.col("ns").max()).drop_nulls()
        )
        return pl.zeros(self.marks.len(), pl.Int64, eager=True).scatter(longest["span"], longest["ns"])

    def splits_graphs(self) -> bool:
        calls = self.ops["call"].gather(self.marks)
        return (calls == calls.shift(1)).sum() > (1 - NEARLY_ALL) * self.units.height


def find_step_level(ops: pl.DataFrame) -> Level | None:
    levels = _levels(ops)
    for index, level in enumerate(levels):
        if _can_be_a_step(level) and not _is_part_of_a_step(level, levels[index + 1 :]):
            return level
    return None


def _is_near(spacing: pl.Expr, period: pl.Expr) -> pl.Expr:
    return spacing.is_between(period / TOLERANCE, period * TOLERANCE)


def _anchors(ops: pl.DataFrame) -> pl.DataFrame:
    """Each name's period, and the positions at which it marks it. The widest coverage comes first."""
    marks, period = pl.col("marks"), pl.col("period")
    names = (
        ops.select("name_id", marks=pl.int_range(pl.len(), dtype=pl.Int32))
        .group_by("name_id")
        .agg(marks)
        .with_columns(gaps=marks.list.diff(null_behavior="drop"), calls=marks.list.len())
        .with_columns(period=pl.col("gaps").list.median(), closest=pl.col("gaps").list.min())
        .drop("gaps")
    )
    is_first = pl.col("name_id").ne_missing(pl.col("name_id").shift(1))
    spacing, regular = pl.when(~is_first).then(marks.diff()), pl.col("regular")
    # Next to the window's start, a name that comes in bursts may be in the middle of one.
    may_be_cut = (marks < BURST * period) & (pl.col("closest") < BURST * period)
    return (
        names.drop_nulls()
        .explode("marks")
        .filter((is_first & ~may_be_cut) | (spacing >= BURST * period))
        .with_columns(regular=pl.when(_is_near(spacing, period)).then(spacing))
        .group_by("name_id")
        .agg(
            marks,
            regular.count(),
            bursts=pl.col("calls").first() > pl.len(),
            period=regular.mean(),
            coverage=regular.sum() / ops.height,
        )
        .filter(regular > 0)
        .sort("coverage", "regular", "name_id", descending=True)
    )


def _levels(ops: pl.DataFrame) -> list[Level]:
    """Group the anchors by period around those that cover most of the window. Shortest period first."""
    anchors, levels = _anchors(ops), []
    while anchors.height and anchors["coverage"][0] >= MIN_COVERAGE:
        period = anchors["period"][0]
        belongs = _is_near(pl.col("period"), pl.lit(period))
        members, anchors = anchors.filter(belongs), anchors.filter(~belongs)
        if members["regular"][0] >= MIN_UNITS or members.height >= MIN_NAMES:
            levels.append(Level(ops, period, members))
    return sorted((level for level in levels if level.units.height), key=lambda level: level.period)


def _can_be_a_step(level: Level) -> bool:
    """Layers only hand their output to the next. A step is one graph, has a head, or talks to the outside."""
    traits = level.traits
    if traits.exchanges or traits.is_one_graph:
        return True
    # The head is the longest kernel of all, a matrix product, and runs once in each unit.
    longest = level.ops.select(pl.col("name_id").gather(COMPUTE_NS.arg_max())).item()
    heads = level.ops.select((IS_MATMUL & (pl.col("name_id") == longest)).sum()).item()
    return bool(heads) and abs(level.spans.height - int(heads)) <= 1


def _is_part_of_a_step(level: Level, longer: list[Level]) -> bool:
    if level.splits_graphs():
        return True
    if not longer:
        return _is_part_of_the_only_pass(level)
    traits = level.traits
    if not (traits.has_layers or (traits.delivers and traits.is_one_graph)):
        return True
    if not traits.delivers and any(cycle.traits.delivers for cycle in longer):
        return True
    if any(_adds_verify_pass(cycle, level) for cycle in longer):
        return True
    if traits.has_layers and traits.is_one_graph:
        return False
    # What lies within a layer is no step either, though a loop over experts repeats and reads back.
    return any(_adds_head(cycle, layer) for layer, cycle in combinations([level, *longer], 2))


def _is_part_of_the_only_pass(level: Level) -> bool:
    """In a window of about one pass, the layers are the longest level. They lack what a step has."""
    traits = level.traits
    if traits.has_layers and (traits.delivers or traits.is_one_graph):
        return False
    units = [level.ops.slice(*sample) for sample in level.samples]
    if all((unit["line"] == "sampling").any() for unit in units):
        return False
    is_new = ~pl.col("name_id").is_in(pl.concat(unit["name_id"] for unit in units).unique().implode())
    is_after = pl.row_index() >= sum(level.units.row(-1))
    ends_pass = is_new & ((LINE == "sampling") | (DELIVERS & is_after))
    if level.ops.select(ends_pass.any()).item():
        return True
    return not ((traits.delivers and traits.is_one_graph) or fold(units[len(units) // 2]))


def _adds_verify_pass(cycle: Level, level: Level) -> bool:
    """Whether nearly every cycle has, after a few of the level's units, a pass of a larger model.

    A prefill can be heavier than a decode step too, but it has as many operations and is no whole graph.
    """
    if level.traits.is_one_graph:
        graph_ns = level.longest_graph_ns()
        replays_ns = graph_ns.filter(graph_ns > 0).sort()
        # Drafts are at least half of the replays, so the lower quartile is one.
        is_large = graph_ns >= VERIFY_TIMES_DRAFT * (
            replays_ns[replays_ns.len() // 4] if replays_ns.len() else 1
        )
    else:
        is_large = level.spans["length"] >= VERIFY_TIMES_DRAFT * level.period
    large = level.spans.filter(is_large).drop_nulls()
    if cycle.anchors["coverage"][0] < MIN_CYCLE_COVERAGE or large.height < NEARLY_ALL * cycle.units.height:
        return False
    verify, draft = (level.ops.slice(*spans.row(spans.height // 2)) for spans in (large, level.units))
    # A span is also long if it has run over a prefill, which lacks the anchor. Then it hands over twice.
    copies = [(unit["kind"] == OpKind.COPY_TO_HOST).sum() for unit in (verify, draft)]
    is_one_pass = (
        level.traits.is_one_graph or not copies[1] or copies[0] < 2 * copies[1] or not level.traits.has_layers
    )
    launched_alike = (
        verify["in_graph"].sum() >= MIN_ALIKE_GRAPH_SHARE * level.traits.graph_share * verify.height
    )
    return level.spans.height <= MAX_DRAFTS * large.height and launched_alike and is_one_pass


def _adds_head(cycle: Level, level: Level) -> bool:
    """Whether each cycle has a fixed number of the level's units, and then a head."""
    firsts = position_in(level.marks, cycle.marks).drop_nulls()
    counts = firsts.diff().drop_nulls()
    if counts.len() < 2:
        return False
    count = counts.mode().sort()[0]
    if count < 2 or (counts == count).sum() < NEARLY_ALL * counts.len():
        return False
    # Several cycles vote, since a kernel that was preempted once looks like a head.
    firsts = firsts.head(-1).filter(counts == count)
    voters = firsts.gather_every(-(-firsts.len() // len(cycle.samples)))
    return 2 * sum(_holds_head(level, level.marks.slice(first, count + 1)) for first in voters) > voters.len()


def _holds_head(level: Level, marks: pl.Series) -> bool:
    """Only a whole step contains the LM head, so one of its units has more kernels and takes longer.

    Most of that time is in kernels that run once. Those of a prefill run in every layer.
    """
    lengths = marks.diff().drop_nulls()
    if lengths.n_unique() == 1:
        return False
    ops = level.ops.slice(marks[0], marks[-1] - marks[0]).select("name_id", busy_ns=COMPUTE_NS)
    busy_ns = ops["busy_ns"].cum_sum().gather(marks.slice(1) - marks[0] - 1)
    busy_ns = (busy_ns - busy_ns.shift(1, fill_value=0)).sort()
    excess_ns = busy_ns[-1] - busy_ns[(busy_ns.len() - 1) // 2]
    head_ns = ops.filter(pl.col("name_id").is_unique())["busy_ns"].sum()
    return bool(
        head_ns >= HEAD_OF_EXCESS * excess_ns
        and min(head_ns, excess_ns) >= HEAD_OF_LONGEST * level.traits.longest_op_ns
    )
