"""Divide a speculative step into the pass that verifies and the passes that draft.

A pass ends by choosing tokens. What prepares the next one belongs to that.

    prepare layer head argmax | layer head argmax | prepare layers ... head accept | prepare layer head argmax
              draft                   draft                     verify                       draft
"""

import polars as pl

from nsyspipe.analysis.intervals import position_in
from nsyspipe.analysis.operations import IS_MATMUL, LINE

LARGER = 1.5  # the verify pass has this many times the matrix products of a draft, or takes so much longer
FEWEST_LAYERS = 2  # where the layers are unknown

_PRODUCTS = pl.col("products")


def verify_passes(
    ops: pl.DataFrame, steps: pl.DataFrame, layers: int | None, speculates: bool
) -> pl.Series | None:
    """For each operation, whether it is of the verify pass. None unless the counted steps speculate.

    Drafts from n-grams run on the host and leave one pass. Only `speculates` tells that from plain decoding.
    """
    products = ops.select(IS_MATMUL).to_series().arg_true()
    ends = ops.select((LINE == "sampling") & ~pl.col("moved_to_sampling")).to_series().arg_true()
    if ends.is_empty():  # no rule knows the kernels, but each pass may be a graph
        if not speculates:
            return None
        products = ops.select(IS_MATMUL | (LINE == "unexplained")).to_series().arg_true()
        ends_graph = pl.col("in_graph") & (pl.col("call") != pl.col("call").shift(-1))
        ends = ops.select(ends_graph).to_series().arg_true()
    passes = _passes(steps, products, ends, ops.height)
    counted = passes.filter("analysed", _PRODUCTS > 0)
    if not (speculates or 2 * counted.height > 3 * steps["analysed"].sum()):
        return None
    so_far = ops.select((pl.col("end_ns") - pl.col("start_ns")).cum_sum()).to_series()
    ns = so_far.gather(passes["end"] - 1)
    passes = passes.with_columns(ns=ns - ns.shift(1, fill_value=0)).with_columns(
        verifies=(pl.col("ns").rank("ordinal", descending=True) == 1).over("step")
    )
    verify, drafts = (passes.filter("analysed", verifies=each) for each in (True, False))
    if not _is_larger(verify, drafts.filter(_PRODUCTS > 0), layers):
        return None
    return passes["verifies"].gather(position_in(passes["first"], pl.int_range(ops.height, eager=True)))


def _passes(steps: pl.DataFrame, products: pl.Series, ends: pl.Series, count: int) -> pl.DataFrame:
    """step, analysed, the operations from `first` up to `end`, and its matrix `products`."""
    # Of several sampling kernels in a row, the last ends the pass, unless no other pass of its step follows.
    done = products.search_sorted(ends, side="right")
    step = position_in(steps["first"], ends)
    follows = position_in(steps["first"], products.extend_constant(None, 1).gather(done)) == step
    begins = (ends + 1).filter(done.ne_missing(done.shift(-1)) & follows)
    first = pl.concat([steps["first"], begins]).unique().sort().rename("first")
    end = first.shift(-1, fill_value=count)
    return steps.select(pl.col("step", "analysed").gather(position_in(steps["first"], first))).with_columns(
        first, end=end, products=products.search_sorted(end) - products.search_sorted(first)
    )


def _is_larger(verify: pl.DataFrame, drafts: pl.DataFrame, layers: int | None) -> bool:
    """A router that looks like a sampler cuts a step into layers, and those are all alike."""
    size = pl.col("products", "ns").median()
    own = verify.select(size).row(0)
    if own[0] < 2 * (layers or FEWEST_LAYERS):
        return False
    return drafts.is_empty() or any(
        mine > LARGER * theirs for mine, theirs in zip(own, drafts.select(size).row(0), strict=True)
    )
