"""The order in which a model's code launched a graph's kernels, which its streams then run side by side."""

import polars as pl

from nsyspipe.analysis.intervals import END, START
from nsyspipe.analysis.operations import IS_MATMUL, LINE

WAITED_NS = 3_000  # a stream that rests this long between two nodes was waiting for another

_STREAM, _NODE, _STRETCH = pl.col("stream"), pl.col("node"), pl.col("stretch")
_SWITCHES = _STREAM.ne_missing(_STREAM.shift(1))
_IN_SAME_REPLAY = (
    pl.col("in_graph")
    & pl.col("in_graph").shift(1)
    & pl.col("call").eq_missing(pl.col("call").shift(1))
    & (pl.col("step") == pl.col("step").shift(1))
).fill_null(False)


def launch_order(ops: pl.DataFrame) -> tuple[pl.Series | None, bool]:
    """The rows in that order, or None if they are in it; and whether it is sure for attention's products.

    A graph's nodes are numbered as they were captured, but PyTorch's profiler may leave the numbers out.
    """
    numbered = bool(ops["node"].max())
    disturbed = _NODE.shift(1) > _NODE if numbered else _SWITCHES
    if not ops.select((_IN_SAME_REPLAY & disturbed).any()).item():
        return None, True
    if not numbered:
        return _by_stream(ops)
    key = (~_IN_SAME_REPLAY).cum_sum().cast(pl.UInt64) * 2**32 + _NODE
    return ops.select(pl.arg_sort_by(key, maintain_order=True)).to_series(), True


def _by_stream(ops: pl.DataFrame) -> tuple[pl.Series, bool]:
    """Keep each stream's kernels together, from one place where all streams meet to the next.

    stream 1   norm | gate_up  act  down           | add | norm
    stream 2        | router  top-k  experts ===== |
    """
    meets = pl.col("normalises") | LINE.is_in(["comm", "attention"])
    ops = ops.select(
        "stream", "line", START, END,
        replay=(~_IN_SAME_REPLAY).cum_sum(),
        run=_SWITCHES.cum_sum(),
        stretch=(~_IN_SAME_REPLAY | meets | meets.shift(1, fill_value=False)).cum_sum(),
    )  # fmt: skip
    waited = (START - END.shift(1).over("stretch", "stream") > WAITED_NS).fill_null(False)
    joins = _SWITCHES & waited & (pl.col("run") == pl.col("run").max().over("stretch"))
    key = (_STRETCH + joins.cum_sum()).cast(pl.UInt64) * 2**32 + _STREAM
    others = ops.filter(IS_MATMUL & ~(LINE == "moe").any().over("stretch"))
    forks = others.select((_SWITCHES & (pl.col("replay") == pl.col("replay").shift(1))).any()).item()
    return ops.select(pl.arg_sort_by(key, maintain_order=True)).to_series(), not forks
