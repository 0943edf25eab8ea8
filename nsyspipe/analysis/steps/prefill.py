"""Tell a prefill or mixed step from a decode step by its work.

A decode step has the same few tokens for each request, whatever its batch and however it is launched.
"""

import polars as pl

from nsyspipe.analysis.known import Known

MOST_PADDING = 2  # a graph or its pieces can round the tokens up to twice their number
GRID_NOISE = 1.25  # grids come in whole blocks, so equal work can differ by this much
SPECULATION = 4  # the drafts for each request can vary by this factor from step to step
DECODE_QUANTILE = 0.1  # of the tokens for each request: the steps with the fewest are decode
# A sampler has a block or more for each request, and no decode step has so many tokens for each block.
MANY_TOKENS, TOKENS_A_REQUEST = 64, 8
FEWEST_BATCHES = 3  # two sizes of the sampler may be only two ways of sampling
TIMES_A_REPLAY = 3  # launching kernels one by one does not make the kernels themselves this much slower

_IN_ONE_GRAPH = pl.col("whole_graph")
_REQUESTS = pl.col("request_growth").fill_null(1.0)


def looks_like_prefill(known: Known, is_complete: pl.Expr) -> pl.Expr:
    """For each row of `measure_work`. Only the steps that the window does not cut set the standard.

    Servers replay one whole graph only for decode. Any other step is a prefill if it has more tokens for each
    request than decode has, if it runs attention kernels for prefill that other steps do not, or if its
    kernels take several times as long as those of a replay with as many requests.
    """
    if known.prompts:  # nothing else runs, except the one needless decode step of an overlap scheduler
        tokens = pl.coalesce("tokens", "norm_rows")
        return (tokens > MOST_PADDING * known.prompts.requests).fill_null(~_IN_ONE_GRAPH)
    is_replay = _IN_ONE_GRAPH & is_complete
    slack = SPECULATION if known.speculates else 1

    per_request = pl.col("token_growth") / _REQUESTS
    # Without a sampler that the rules know, the replays' requests may not show, so allow for their largest.
    shows_requests = pl.col("sampler_blocks").filter(is_replay).is_not_null().all()
    of_replays = per_request.filter(is_replay)
    usual = pl.coalesce(
        pl.when(shows_requests)
        .then(of_replays.quantile(DECODE_QUANTILE, "lower"))
        .otherwise(of_replays.max()),
        per_request.filter(is_complete).quantile(DECODE_QUANTILE, "lower"),
    )
    # Decode would have used the graph that exists for so many requests, so padding explains nothing.
    has_graph = shows_requests & (_REQUESTS.filter(is_replay).max() >= _REQUESTS).fill_null(False)
    more_tokens = per_request > slack * usual * pl.when(has_graph).then(GRID_NOISE).otherwise(MOST_PADDING)

    # A speculative step runs them too, but then every step does. So ask for more than twice the fewest.
    kernels = pl.col("attends_prefill")
    prefill_attention = kernels > 2 * kernels.filter(is_complete).min() + 1

    busy_ns = pl.col("busy_ns")
    larger_batch = (_REQUESTS / _REQUESTS.filter(is_replay).median()).clip(lower_bound=1)
    heavier = busy_ns > TIMES_A_REPLAY * larger_batch * busy_ns.filter(is_replay).median()
    heavier &= pl.col("graphs") != pl.col("graphs").filter(is_replay).median()

    signs = (more_tokens, _more_tokens_than_requests(known), prefill_attention, heavier)
    return ~_IN_ONE_GRAPH & pl.any_horizontal(sign.fill_null(False) for sign in signs)


def _more_tokens_than_requests(known: Known) -> pl.Expr:
    """This needs no decode step to compare with, as on a server that is saturated with chunked prefill."""
    tokens, sampler_blocks = pl.coalesce("tokens", "norm_rows"), pl.col("sampler_blocks")
    if known.speculates:
        return (tokens >= MANY_TOKENS) & (tokens > SPECULATION * TOKENS_A_REQUEST * sampler_blocks)
    # A sampler that splits the vocabulary has many blocks for each request, so a known count is better.
    many = (tokens >= MANY_TOKENS) & (tokens > TOKENS_A_REQUEST * pl.coalesce("sampled", sampler_blocks))
    # Outside graphs nothing is padded. So where equal tokens serve several batches, a budget fills the steps.
    is_eager = pl.col("graphs") == 0
    batches = pl.col("request_growth").filter(is_eager).drop_nulls().n_unique().over(tokens)
    filled = is_eager & (tokens >= MANY_TOKENS) & (batches >= FEWEST_BATCHES)
    return many | filled | (pl.col("tokens") > MOST_PADDING * pl.lit(known.most_requests, pl.Int64))
