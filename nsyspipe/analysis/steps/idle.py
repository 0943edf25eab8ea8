"""Tell a server that waits for requests from one that stalls.

A pause is a stall unless there is evidence that no request was running.
"""

from math import ceil

import polars as pl

from nsyspipe.analysis.intervals import DURATION, position_in
from nsyspipe.analysis.known import Known, Prompts

# No server waits for requests amid its layers, which lie between these shares of a step's operations.
LAYERS_BEGIN, LAYERS_END = 0.15, 0.85
DOUBTFUL_STEPS = 10  # where no prefill can show a new request, a pause this many steps long may be a wait
BATCH_NOISE = 1.5  # the sampler's grids tell the requests only roughly
FEWEST_STEPS = 3

_KIND = pl.col("kind")
_BATCH = pl.coalesce("requests", "tokens")


def with_idle(table: pl.DataFrame, ops: pl.DataFrame, quiet: pl.DataFrame, known: Known) -> pl.DataFrame:
    """Add `idle_ns`, each step's wait for requests. A decode step that has one becomes `idle`, since
    the wait hides the host's work at its end, unless hardly any other is left.

    `quiet` holds the intervals in which no rank ran anything.
    """
    if quiet.is_empty() or known.always_busy:
        return table.with_columns(idle_ns=pl.lit(0, pl.Int64))
    usual_ns = table.select(DURATION.filter(_KIND == "decode").quantile(0.5, "lower")).item() or 0
    # A new request begins with a prefill, except on a decode node, or where the window's end hides it. Even
    # there, several requests hardly end in the same step.
    hides_prefill = (pl.row_index() == pl.len() - 2) | known.decode_node
    steps = table.with_columns(
        new_request=_starts_all_requests(),
        next_is_new=_starts_all_requests().shift(-1, fill_value=False),
        cannot_tell=hides_prefill & ((_BATCH.fill_null(1) == 1) | known.speculates),
    )[position_in(table["start_ns"], quiet["start_ns"]).fill_null(0)]
    starts = ops["start_ns"].sort()
    ops_done = starts.search_sorted(quiet["start_ns"]) - starts.search_sorted(steps["start_ns"])
    progress = ops_done / steps["ops"]
    before_request = pl.when(pl.lit(progress) < LAYERS_BEGIN).then("new_request").otherwise("next_is_new")
    may_be_wait = pl.col("cannot_tell") & (DOUBTFUL_STEPS * usual_ns < DURATION)
    idle = (
        quiet.hstack(steps.select("step", "kind", "new_request", "next_is_new", "cannot_tell"))
        .filter(before_request | may_be_wait, _KIND != "lost", ~progress.is_between(LAYERS_BEGIN, LAYERS_END))
        .group_by("step")
        .agg(idle_ns=DURATION.sum())
    )
    idle_ns = pl.col("idle_ns")
    waits = (_KIND == "decode") & (idle_ns > 0)
    unbroken = (_KIND == "decode").sum() - waits.sum()
    has_others = unbroken >= waits.sum().clip(upper_bound=FEWEST_STEPS)
    return table.join(idle, on="step", how="left", maintain_order="left").with_columns(
        idle_ns.fill_null(0),
        kind=pl.when(waits & has_others).then(pl.lit("idle")).otherwise(_KIND),
    )


def _starts_all_requests() -> pl.Expr:
    """For a prefill: the next decode step has no more requests than the prefills before it brought.

    If it has more, the others were running all along.
    """
    prefills, requests = pl.col("prefills"), pl.col("request_growth")
    brought = requests.sum().over(prefills.rle_id())
    decoding = pl.when(_KIND == "decode").then(requests).backward_fill()
    return prefills & ~((decoding > BATCH_NOISE * brought) & (brought > 0)).fill_null(False)


def waits_between_rounds(
    gaps: pl.DataFrame, ops: pl.DataFrame, steps: pl.DataFrame, prompts: Prompts
) -> pl.Series:
    """For each gap, whether the server waits in it for a capture's next prompts. That may take only a few ms.

    The prefills tell how many rounds there were. Each ends with one of the longest gaps between two passes.
    """
    prefills = steps.filter(_KIND == "prefill")
    tokens = prefills["tokens"].fill_null(prompts.tokens // prompts.steps).sum()
    rounds = min(prefills.height, ceil(tokens / prompts.tokens))
    parts, opens_step = ops["part"], ops["step"].is_first_distinct()
    begins = (parts == "model") & ((parts.shift(1) != "model") | opens_step)
    outside_model = ((parts != "model") | opens_step).gather(gaps["op"])
    ns = pl.col("host_gap")
    longest = (
        gaps.with_row_index("gap")
        .with_columns(passes=begins.fill_null(False).cum_sum().gather(gaps["op"]))
        .filter(outside_model)
        .group_by("passes")
        .agg(pl.col("gap").get(ns.arg_max()), ns.max())
        .top_k(rounds, by=["host_gap", "gap"])
        .filter(2 * ns > ns.median())
    )
    return pl.repeat(False, gaps.height, eager=True).scatter(longest["gap"], True)
