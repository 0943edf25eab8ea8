"""Give each step its kind: decode, prefill, or the reason why it is left out."""

import polars as pl

from nsyspipe.analysis.intervals import lies_within
from nsyspipe.analysis.known import Known
from nsyspipe.analysis.ledger.across_ranks import Peers
from nsyspipe.analysis.steps.exclusions import with_exclusions
from nsyspipe.analysis.steps.idle import with_idle
from nsyspipe.analysis.steps.prefill import looks_like_prefill
from nsyspipe.trace.model import Rank

KIND = pl.col("kind")
# What the step finder calls the stretch before its first boundary, if that is no whole decode step.
CUT_OR_PREFILL = "cut or prefill"
MIN_EDGE_STEP_SHARE = 0.9  # a step at the window's edge with less of the others' operations is cut


def with_kinds(
    table: pl.DataFrame, rank: Rank, ops: pl.DataFrame, peers: Peers, known: Known
) -> pl.DataFrame:
    """Complete `kind`, which is null where no marker told it. Add `idle_ns` and `interrupts`.

    Steps that are left out are `cut` by the window's edge, `idle`, or have one of the kinds in exclusions.py.
    """
    table = _without_cut(_with_prefill(table, peers.prefills, known))
    table = with_idle(with_exclusions(table, rank, ops, peers.began_ns), ops, peers.quiet, known)
    if rank.number in known.idle_ranks:
        table = table.with_columns(kind=pl.when(KIND != "cut").then(pl.lit("idle")).otherwise(KIND))
    # A prefill holds up decode only between two decode steps, with no wait for requests before it.
    other = pl.when(KIND != "prefill").then(
        pl.when(pl.col("idle_ns") > 0).then(pl.lit("idle")).otherwise(KIND)
    )
    interrupts = (
        (KIND == "prefill") & (other.forward_fill() == "decode") & other.backward_fill().is_not_null()
    )
    # If the next decode step has one request, that is the new one, and nobody was waiting.
    next_batch = pl.when(KIND != "prefill").then(pl.col("tokens").fill_null(0)).backward_fill()
    return table.with_columns(
        interrupts=(interrupts & ~(pl.col("own_prefill") & (next_batch == 1))).fill_null(False)
    )


def _with_prefill(table: pl.DataFrame, elsewhere: pl.DataFrame, known: Known) -> pl.DataFrame:
    """`elsewhere` has the prefills of the ranks that this one waits for. They hold up its step too."""
    is_last = pl.col("step") == table.height - 1
    is_complete = ~is_last & ~KIND.is_in(["cut", CUT_OR_PREFILL]).fill_null(False)
    undecided = KIND.is_null() | (KIND == CUT_OR_PREFILL)
    own = ((undecided & looks_like_prefill(known, is_complete)) | (KIND == "prefill")).fill_null(False)
    table = table.with_columns(own_prefill=own).with_columns(
        prefills=pl.col("own_prefill") | (is_complete & pl.lit(lies_within(table, elsewhere)))
    )
    # The last step has no end. It counts only if a marker calls it a prefill and the window holds no other.
    is_only_prefill = ((KIND == "prefill") & (pl.col("step") <= 1)).fill_null(False)
    return table.with_columns(
        kind=pl.when(is_last & ~is_only_prefill)
        .then(pl.lit("cut"))
        .when("prefills")
        .then(pl.lit("prefill"))
        .otherwise(KIND.replace(CUT_OR_PREFILL, "cut").fill_null("decode"))
    )


def _without_cut(table: pl.DataFrame) -> pl.DataFrame:
    """Streams begin and end their records apart, so the window can also cut a step next to its edge."""
    place = (KIND != "cut").cum_sum()
    at_edge = (place == 1) | (place == place.max())
    table = table.with_columns(at_edge=at_edge)
    fewest = pl.col("ops").filter(~pl.col("at_edge")).min().over("kind")
    is_cut = pl.col("at_edge") & (pl.col("ops") < MIN_EDGE_STEP_SHARE * fewest)
    return table.with_columns(kind=pl.when(is_cut).then(pl.lit("cut")).otherwise(KIND)).drop("at_edge")
