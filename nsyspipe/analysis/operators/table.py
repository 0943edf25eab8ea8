"""Each role's time in a step, beside its bytes, FLOPs and floor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import polars as pl

from nsyspipe.analysis.operations import LINE
from nsyspipe.analysis.operators.program import CACHED_BYTES
from nsyspipe.analysis.operators.roles import UNASSIGNED, Calls
from nsyspipe.bench.result import Bench
from nsyspipe.floor.result import OperatorFloor
from nsyspipe.result import NS_PER_MS, Attribution, Notice, Operator

WAITING = "comm_wait"
FEW_ROLES = 0.5  # unassigned, of the compute
BEATEN = 1.1  # times its limit
# Skewed routing and shared prefixes can beat these floors.
_MAY_BEAT = ("experts", "attention", "indexer", "draft")
_FUSED = " in experts"


@dataclass(frozen=True)
class RoleTimes:
    """One rank's, for each step."""

    kernels: pl.DataFrame  # role, name_id, kernels, ms, own_ms
    calls: dict[tuple[str, str], float]


def time_roles(ops: pl.DataFrame, shares: pl.DataFrame, calls: Calls, step_count: int) -> RoleTimes:
    roles = ops["role"].dtype.categories  # type: ignore[attr-defined]
    # One key is far quicker to group by than two.
    key = ops["name_id"] * len(roles) + ops["role"].to_physical()
    spent = (
        shares.filter("analysed")
        .select("ns", "own_ns", key=2 * pl.lit(key).gather("op") + (LINE == WAITING))
        .group_by("key")
        .agg(ms=pl.col("ns").sum() / NS_PER_MS, own_ms=pl.col("own_ns").sum() / NS_PER_MS)
    )
    counts = (2 * key.filter(ops["analysed"])).rename("key").value_counts(name="kernels")
    own = pl.col("key") // 2
    role = (
        pl.when(pl.col("key") % 2 == 1)
        .then(pl.lit(WAITING))
        .otherwise(pl.lit(roles).gather(own % len(roles)))
    )
    kernels = spent.join(counts, on="key", how="full", coalesce=True).select(
        role.alias("role"),
        (own // len(roles)).alias("name_id"),
        pl.col("kernels", "ms", "own_ms").fill_null(0) / step_count,
    )
    return RoleTimes(kernels, {pair: count / step_count for pair, count in calls.items()})


def operator_table(
    times: Sequence[RoleTimes], names: pl.Series, floors: Sequence[OperatorFloor]
) -> list[Operator]:
    """Means over the ranks, the largest first and `unassigned` last."""
    # Sorted sums come out the same to the last bit, in whatever order threads deliver their terms.
    figures = pl.col("kernels", "ms", "own_ms").sort().sum()
    rows = (
        pl.concat(each.kernels for each in times)
        .group_by("role", "name_id")
        .agg(figures / len(times))
        .sort("ms", "name_id", descending=True)
        .group_by("role")
        .agg(figures, pl.col("name_id").first())
        .sort(pl.col("role") != UNASSIGNED, "ms", "role", descending=True)
    )
    calls: dict[str, Counter[str]] = {role: Counter() for role in rows["role"]}
    for role, work in sorted({pair for each in times for pair in each.calls}):
        calls.setdefault(role, Counter())[work] = fmean(each.calls.get((role, work), 0) for each in times)  # type: ignore[assignment]
    by_role = {floor.role: floor for floor in floors}
    return [
        _operator(role, kernels, ms, own_ms, names[name_id], calls[role], by_role)
        for role, kernels, ms, own_ms, name_id in rows.iter_rows()
        if ms
    ]


def _operator(
    role: str,
    kernels: float,
    ms: float,
    own_ms: float,
    kernel: str,
    calls: Mapping[str, float],
    floors: Mapping[str, OperatorFloor],
) -> Operator:
    """The floor is that of the calls that were found, which a pipeline stage has only some of."""
    own = floors.get(role)
    if own and (own.bound == "link" or role == "draft"):
        calls = {role: min(kernels, own.calls)}
    parts = [
        (floors[name], count / floors[name].calls)
        for work, count in calls.items()
        if (name := work.removesuffix(_FUSED)) in floors
    ]
    return Operator(
        role=role,
        calls=calls.get(role, kernels),
        ms=ms,
        bytes=sum(floor.bytes * share for floor, share in parts) + 0.0,
        flops=sum(floor.flops * share for floor, share in parts) + 0.0,
        floor_ms=sum(floor.ms * share for floor, share in parts) + 0.0,
        own_ms=own_ms,
        kernels=kernels,
        kernel=kernel,
        format=own.format if own else None,
        bound=own.bound if own else None,
    )


def add_benchmark(result: Attribution, bench: Bench) -> None:
    """For as many calls as the trace has. Another model's or another split's shapes say nothing."""
    floor = result.floor
    if not floor or result.phase != "decode":
        return
    is_same_model = bench.model_type == floor.model_type and bench.parameters in (None, floor.parameters)
    if not is_same_model or bench.tp != floor.tp:
        other = f"for TP{bench.tp}, and the trace TP{floor.tp}" if is_same_model else "another model's"
        text = f"The benchmark is {other}, so no operator is compared with it. Run `nsyspipe bench` again."
        result.warnings.append(Notice("floor_mismatch", text))
        return
    timed, calls = bench.ms_by_role(), {each.role: each.calls * floor.pp for each in floor.operators}
    for operator in result.operators:
        if operator.role in timed.keys() & calls.keys():
            operator.bench_ms = timed[operator.role] * operator.calls / calls[operator.role]


def about_roles(result: Attribution) -> list[Notice]:
    return [*_too_quick(result), *_too_few(result)]


def _too_quick(result: Attribution) -> list[Notice]:
    """No matrix is read faster than the memory allows, so the server's is smaller than the config's."""
    if sum(each.bytes for each in result.operators) < CACHED_BYTES:
        return []
    quick = (each for each in result.operators if each.floor_ms > BEATEN * each.own_ms > 0)
    if not (first := next((each for each in quick if each.role not in _MAY_BEAT), None)):
        return []
    text = (
        f"{first.role} takes {first.own_ms:.2f} ms, less than its floor of {first.floor_ms:.2f}, so the "
        "floors are too high. Check --model, --tp and --gpu, and whether the server quantises at loading."
    )
    return [Notice("floor_mismatch", text)]


def _too_few(result: Attribution) -> list[Notice]:
    unassigned_ms = sum(each.ms for each in result.operators if each.role == UNASSIGNED)
    share = unassigned_ms / max(result.busy_ms - result.collectives_ms, unassigned_ms, 1e-9)
    if share < FEW_ROLES or not (result.floor and result.floor.has_layers(result.layers)):
        return []  # `floor_mismatch` says why
    text = f"{share:.0%} of the kernels' time has no role: their order does not follow the model's config. "
    return [Notice("few_roles", text + "Check --model, and give --rules for kernels that are unexplained.")]
