"""How much work each step does, read from its kernels' grids.

Most kernels of a layer launch thread blocks in proportion to the step's tokens, and the sampler's in
proportion to its requests. So comparing each kernel with its own smallest grid in the window gives both,
without knowing the kernel.
"""

import polars as pl

from nsyspipe.analysis.operations import COMPUTE_NS, IS_MATMUL, LINE
from nsyspipe.trace.model import OpKind

# Norms, rotary embeddings, cache stores and activations grow with the tokens. They are over a quarter of a
# step's kernels, so this quantile of the growth is theirs.
GROWS_WITH_TOKENS = 0.8
MANY_PIECES, MOST_OPS_A_PIECE = 5, 100
MOST_ROWS_A_BLOCK = 8  # of a norm; another gather than the embedding fits that only by chance

_STEP, _BLOCKS, _GROWTH = pl.col("step"), pl.col("blocks"), pl.col("growth")


def measure_work(ops: pl.DataFrame, names: pl.DataFrame) -> pl.DataFrame:
    """A row for each step, in order:

    ops, busy_ns        its operations, and their time without collectives
    graphs, graph_ops   its graph launches, and the operations in them
    whole_graph         one graph does most of its work
    token_growth        its tokens, as a multiple of the window's fewest
    request_growth      the same for its requests; null if the sampler runs in a graph, which may pad them
    tokens              their number, where a kernel's grid is known to be that
    norm_rows           the smallest grid of a norm, which is about the tokens
    sampled             the requests, where a sampling kernel's grid is known to be that
    sampler_blocks      the usual grid of a sampling kernel, which is at least the requests
    attends_prefill, attends_decode     its attention kernels that only one kind of step runs
    """
    by_name = (
        ops.select("step", "name_id", "grid_x", log_blocks=_log_blocks(), busy_ns=COMPUTE_NS)
        .group_by("step", "name_id")
        .agg(pl.col("log_blocks").mean(), pl.col("busy_ns").sum(), pl.col("grid_x").max(), calls=pl.len())
    )
    traits = ("normalises", "grid_is_tokens", "attends_prefill", "attends_decode")
    by_name = by_name.join(names.select("name_id", *traits), "name_id")
    calls, last_step = pl.col("calls"), ops["step"][-1]
    totals = by_name.group_by("step").agg(
        pl.col("busy_ns").sum(),
        *(calls.filter(trait).sum().alias(trait) for trait in ("attends_prefill", "attends_decode")),
        ops=calls.sum(),
        tokens=pl.col("grid_x").filter(pl.col("grid_is_tokens") & (pl.col("grid_x") > 0)).max(),
        norm_rows=pl.col("log_blocks").filter("normalises").min().exp(),
    )
    weight_so_far = calls.cum_sum() / calls.sum()
    tokens = (
        _with_growth(by_name, last_step)
        .sort("growth")
        .group_by("step")
        .agg(token_growth=_GROWTH.filter(weight_so_far >= GROWS_WITH_TOKENS).first())
    )
    work = totals
    for part in (
        tokens,
        _requests(ops, last_step),
        _graphs(ops),
        _sampled(ops, names),
        _embedded(ops, names),
    ):
        work = work.join(part, on="step", how="left")
    fits_norms = (pl.col("embedded") / pl.col("norm_rows")).is_between(0.99, MOST_ROWS_A_BLOCK)
    return (
        work.with_columns(
            pl.col("graphs", "graph_ops").fill_null(0),
            pl.col("token_growth").fill_null(1.0),
            tokens=pl.coalesce("tokens", pl.when(fits_norms).then("embedded")).cast(pl.Int64),
            whole_graph=(2 * pl.col("graph_ns") > pl.col("busy_ns")).fill_null(False),
        )
        .drop("graph_ns", "embedded")
        .sort("step")
    )


def _log_blocks() -> pl.Expr:
    return pl.when(_BLOCKS > 0).then(_BLOCKS.cast(pl.Float32).log())


def _with_growth(by_name: pl.DataFrame, last_step: int) -> pl.DataFrame:
    """The window cuts its first and last step, so their grids are no standard for the others."""
    log_blocks = pl.col("log_blocks")
    is_inner = _STEP.is_between(1, last_step - 1) | (last_step < 2)
    smallest = log_blocks.filter(is_inner).min().over("name_id")
    return by_name.with_columns(growth=(log_blocks - smallest).cast(pl.Float64).exp()).drop_nulls("growth")


def _requests(ops: pl.DataFrame, last_step: int) -> pl.DataFrame:
    """From the sampler's kernels. Where the rules know none, a step's last kernel stands for them."""
    ops = ops.select("step", "name_id", "blocks", "line", "in_graph", "kind")
    kernels = (ops["kind"] == OpKind.KERNEL).arg_true()
    steps = ops["step"].gather(kernels)
    named = ops.filter(LINE == "sampling")
    last = ops[kernels.filter(steps.ne_missing(steps.shift(-1)))].filter(
        ~_STEP.is_in(named["step"].implode())
    )
    by_name = (
        pl.concat([named, last])
        .filter(~pl.col("in_graph"))
        .group_by("step", "name_id")
        .agg(LINE.first(), log_blocks=_log_blocks().mean())
    )
    sizes = by_name.group_by("step").agg(
        sampler_blocks=pl.col("log_blocks").filter(LINE == "sampling").median().exp()
    )
    growth = _with_growth(by_name, last_step).group_by("step").agg(request_growth=_GROWTH.max())
    return sizes.join(growth, on="step", how="left")


def _having(ops: pl.DataFrame, names: pl.DataFrame, trait: pl.Expr) -> pl.Series:
    """The positions of the operations whose name has the trait."""
    has_trait = names.select(trait.fill_null(False)).to_series()
    return has_trait.gather(ops["name_id"]).arg_true() if has_trait.any() else pl.Series(dtype=pl.UInt32)


def _sampled(ops: pl.DataFrame, names: pl.DataFrame) -> pl.DataFrame:
    """A second stage that reduces the first one's partial results has fewer blocks, so take the most."""
    along_y, grid_x = pl.col("grid_y_is_requests"), pl.col("grid_x").cast(pl.Int64)
    samplers = ops.select("step", "name_id", "grid_x", "blocks", "in_graph")[
        _having(ops, names, pl.col("grid_is_requests") | along_y)
    ]
    return (
        samplers.with_columns(names["grid_y_is_requests"].gather(samplers["name_id"]))
        .filter(~pl.col("in_graph"), grid_x > 0)
        .group_by("step")
        .agg(sampled=pl.when(along_y).then(_BLOCKS // grid_x).otherwise(grid_x).max())
    )


def _embedded(ops: pl.DataFrame, names: pl.DataFrame) -> pl.DataFrame:
    at = _having(ops, names, pl.col("gathers_rows"))
    gathers = ops.select("step", "grid_x")[at]
    if gathers.height:
        products = ops.select(IS_MATMUL).to_series().arg_true()
        # The step of the last matrix product before each gather.
        earlier = pl.concat([pl.Series([None], dtype=pl.UInt32), ops["step"].gather(products)])
        gathers = gathers.filter(_STEP.ne_missing(earlier.gather(products.search_sorted(at))))
    return gathers.group_by("step").agg(embedded=pl.col("grid_x").max())


def _graphs(ops: pl.DataFrame) -> pl.DataFrame:
    # Without launch records, a run of graph nodes counts as one launch.
    follows = pl.col("in_graph").shift(1, fill_value=False) & pl.col("call").eq_missing(
        pl.col("call").shift(1)
    )
    # One piece among many holds most of the time only if another process on the card interrupted it. A graph
    # that was recorded without its nodes shows no size.
    is_piece = pl.col("ops").is_between(2, MOST_OPS_A_PIECE) & (
        MANY_PIECES * pl.col("ops") < pl.col("ops").sum()
    )
    return (
        ops.select("step", "in_graph", opens=~follows, busy_ns=COMPUTE_NS)
        .filter("in_graph")
        .group_by(launch=pl.col("opens").cum_sum())
        .agg(_STEP.first(), pl.col("busy_ns").sum(), ops=pl.len())
        .group_by("step")
        .agg(
            graphs=pl.len(), graph_ops=pl.col("ops").sum(), graph_ns=pl.col("busy_ns").filter(~is_piece).max()
        )
    )
