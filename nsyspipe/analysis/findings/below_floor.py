"""An operator takes far longer than its floor. Where kernels have no roles, a whole block does."""

from collections.abc import Iterator
from statistics import fmean

import polars as pl

from nsyspipe.analysis.findings.case import Case, Draft
from nsyspipe.analysis.findings.detector import Detector
from nsyspipe.analysis.findings.evidence import RankTimes, Support
from nsyspipe.analysis.intervals import DURATION, END, START
from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.analysis.operators.table import operator_table
from nsyspipe.floor.result import TraceFloor
from nsyspipe.result import Operator

TIMES_FLOOR = 3  # good kernels reach half of the peak or more
# A kernel takes this long however little it reads, so a small model never nears its floor.
KERNEL_LATENCY_MS = 0.004
# And a call this much more: cuBLAS takes up to 11 us for a few MB, and the others work in several stages.
PRODUCT_LATENCY_MS, STAGES_LATENCY_MS = 0.006, 0.012
IN_STAGES = ("attention", "linear_attention", "indexer", "experts")
OWN_KERNELS = ("router", "kv_b_proj", "lm_head")  # servers run them past their choice of dense kernels
SAMPLED_STEPS = 15
MEMORY_BOUND_TOKENS = 16  # up to here, arithmetic does not make a step three times as long on any GPU
NAMED = 3  # operators in one finding
_TITLES = {"attention": "Attention", "mlp": "The MLP"}


def _is_certain(floor: TraceFloor, name: str) -> bool:
    """No finding rests on an assumption. `name` is a role or a block."""
    # A layer's weights have no use for the context, nor in a prefill for how the tokens divide into prompts.
    harmless = set() if name in ("attention", "indexer") else {"context", "cached_tokens"}
    if floor.phase == "prefill" and name not in ("attention", "indexer", "linear_attention", "lm_head"):
        harmless.add("batch")
    peak_is_known = floor.flops_per_second or (floor.tokens or 0) <= MEMORY_BOUND_TOKENS
    return bool(not floor.generic and peak_is_known and harmless.issuperset(floor.assumed))


def _reachable_ms(operator: Operator, floor: TraceFloor) -> float:
    """Its floor with its activations. In a large step they can be more than the weights."""
    own = next((each for each in floor.operators if each.role == operator.role and each.unfused_ms), None)
    return operator.floor_ms * (own.unfused_ms / own.ms if own else 1)


def _cause(operator: Operator) -> str:
    """Operators of one cause have their kernels chosen by one setting."""
    if operator.role in IN_STAGES:
        return operator.role
    if operator.role in OWN_KERNELS:
        return "other products"
    format = operator.format or ""
    if format in ("bf16", "fp16"):
        return "16-bit products"
    return f"{next((bits for bits in ('fp4', 'fp8') if bits in format), 'integer')} products"


def _latency_ms(operator: Operator) -> float:
    call_ms = STAGES_LATENCY_MS if operator.role in IN_STAGES else PRODUCT_LATENCY_MS
    return operator.kernels * KERNEL_LATENCY_MS + operator.calls * call_ms


def _steady_shares(times: RankTimes) -> dict[str, float]:
    """For each role and block, the share of its time that is left if each kernel takes its median.

    A kernel that does not suit is slow in every step. One that another process interrupts is slow in some.
    """
    if "role" not in times.ops.columns:
        return {}
    steps = times.steps.gather_every(-(-times.steps.height // SAMPLED_STEPS))
    ops = times.ops.select("step", "role", "block", "name_id", START, END)
    place = ("role", "block", "name_id")
    sampled = (
        pl.concat(ops.slice(first, count) for first, count in steps.select("first", "ops").iter_rows())
        .with_columns(ns=DURATION, nth=pl.int_range(pl.len()).over("step", *place))
        .group_by(*place, "nth")
        .agg(pl.col("ns").sum(), steady_ns=(pl.col("ns").median() * pl.len()).cast(pl.Int64))
    )
    share = (pl.col("steady_ns").sum() / pl.col("ns").sum().clip(1)).clip(upper_bound=1)
    return {
        f"steady {kind} {name}": value
        for kind in ("role", "block")
        for name, value in sampled.group_by(kind).agg(share).iter_rows()
    }


class BelowFloor(Detector):
    id = "below_floor"
    cure = (
        "See whether these kernels suit this GPU and weight format; `nsyspipe bench` shows what plain ones "
        "reach."
    )

    def measure(self, times: RankTimes) -> Support:
        counts = {block: (pl.col("analysed") & (pl.col("block") == block)).sum() for block in _TITLES}
        calls = times.ops.select(**counts).row(0, named=True)
        details = {block: count / times.steps.height for block, count in calls.items()}
        return Support(details=details | _steady_shares(times))

    def _steady(self, case: Case, kind: str, name: str) -> float:
        return fmean(each.details.get(f"steady {kind} {name}", 1.0) for each in case.supports(self.id))

    def find(self, case: Case) -> Iterator[Draft]:
        # Another process's turn on the card counts in the kernel that it interrupts.
        if not (floor := case.result.floor) or case.manifest.other_gpu_users:
            return
        working = list(self._without_copies(case, floor))
        slow = sorted(self._slow_operators(case, floor, working), key=lambda each: -each[2])
        for cause in dict.fromkeys(_cause(operator) for operator, _, _ in slow):
            yield self._about([each for each in slow if _cause(each[0]) == cause], cause)
        if not floor.has_layers(case.result.layers):
            return
        for block in _TITLES:
            roles = {each.role for each in floor.operators if each.block == block}
            if _is_certain(floor, block) and not any(each.role in roles for each, _, _ in slow):
                judged_ms = sum(ms for each, ms in working if each.role in roles and each.floor_ms)
                yield from self._slow_block(case, floor, block, judged_ms)

    def _without_copies(self, case: Case, floor: TraceFloor) -> Iterator[tuple[Operator, float]]:
        """Each with its ms apart from bulk copies."""
        times = [account.roles for account in case.without_straggler if account.roles]
        for operator in operator_table(times, case.trace.names, floor.operators) if times else ():
            copies = (each.details.get(f"role {operator.role}", 0) for each in case.supports("bulk_copy"))
            yield operator, operator.ms - fmean(copies)

    def _slow_operators(
        self, case: Case, floor: TraceFloor, working: list[tuple[Operator, float]]
    ) -> Iterator[tuple[Operator, float, float]]:
        """Each with its ms, and the ms that it could save."""
        for operator, ms in working:
            working_ms = ms * self._steady(case, "role", operator.role) - _latency_ms(operator)
            reachable_ms = _reachable_ms(operator, floor)
            is_slow = working_ms > TIMES_FLOOR * reachable_ms > 0
            if is_slow and operator.role not in ("all_reduce", "draft") and _is_certain(floor, operator.role):
                yield operator, ms, working_ms - reachable_ms

    def _about(self, slow: list[tuple[Operator, float, float]], cause: str) -> Draft:
        (first, ms, _), *others = slow
        # With bulk copies in it, the largest kernel may be one of those.
        kernel = f", mostly in {short_name(first.kernel)}" if 2 * ms > first.ms else ", without its copies"
        text = f"{first.role} takes {ms:.2f} ms{kernel}. Its floor is {first.floor_ms:.2f}, and the latency "
        text += f"of its {first.kernels:,.0f} kernels {_latency_ms(first):.2f}."
        if others:
            named = [f"{each.role} ({ms:.2f} for {each.floor_ms:.2f})" for each, ms, _ in others[: NAMED - 1]]
            more = f" and {len(slow) - NAMED} more" * (len(slow) > NAMED)
            text += f" Also slow: {', '.join(named)}{more}."
        return Draft(
            sum(saved for _, _, saved in slow), text, cause=cause, roles=[each.role for each, _, _ in slow]
        )

    def _slow_block(self, case: Case, floor: TraceFloor, block: str, judged_ms: float) -> Iterator[Draft]:
        """`judged_ms` of it are in operators that were found to be quick enough."""
        if not (
            known := [(each.blocks, each.evidence.support) for each in case.without_straggler if each.blocks]
        ):
            return
        ms = fmean(blocks[block] - support["bulk_copy"].details[block] for blocks, support in known)
        calls = fmean(support[self.id].details.get(block, 0) for _, support in known)
        floor_ms, latency_ms = floor.blocks_with_replication[block], calls * KERNEL_LATENCY_MS
        working_ms = ms * self._steady(case, "block", block) - latency_ms
        reachable_ms = sum(each.unfused_ms for each in floor.operators if each.block == block)
        if working_ms > TIMES_FLOOR * reachable_ms > 0 and 2 * judged_ms < ms:
            text = (
                f"{_TITLES[block]} takes {ms:.2f} ms. Its floor is {floor_ms:.2f}, and the "
                f"latency of its {calls:,.0f} kernels {latency_ms:.2f}."
            )
            yield Draft(working_ms - reachable_ms, text, cause=block, block=block)


DETECTOR = BelowFloor()
