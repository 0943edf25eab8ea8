"""The kernels that each block of a model must launch, in each of the orders that servers launch them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from nsyspipe.analysis.operators.align import FAULT, HINT, MISFIT
from nsyspipe.analysis.operators.signs import Kind
from nsyspipe.floor.serving import Serving
from nsyspipe.floor.shapes import BLOCK_OF_PART, LatentAttention, Layer, LinearAttention, Matrix

# The projections that follow attention. All others come before it.
OUTPUTS = ("o_proj", "out_proj", "wo_a", "wo_b")
# Whose result each needs, of those that a model has.
NEEDS = {
    "q_b_proj": ("fused_qkv_a_proj_with_mqa", "q_a_proj"),
    "kv_b_proj": ("q_b_proj", "q_proj"),
    "x_proj": ("in_proj",),
    "dt_proj": ("x_proj",),
    "wq_b": ("fused_wqa_wkv", "wq_a"),
    "indexer.wq_b": ("fused_qkv_a_proj_with_mqa", "q_a_proj", "fused_wqa_wkv", "wq_a"),
    "indexer": ("indexer.wq_b", "indexer.wk_weights_proj", "indexer.wk", "indexer.weights_proj"),
}
# While every token fits the indexer's top-k, it only stores its keys.
_ONLY_TO_SCORE = ("indexer", "indexer.wq_b", "indexer.weights_proj")


@dataclass(frozen=True)
class Slot:
    """One kernel that is expected."""

    name: str  # its role, unless it is one matrix of a fused operator
    role: str
    takes: tuple[tuple[Kind, int], ...]  # with the cost of each
    calls: tuple[tuple[str, float], ...] = ()
    bytes: float = 0.0  # of weights, on one rank
    absent: int = FAULT  # the cost of going without


class Variant(NamedTuple):
    """One way to run a block."""

    block: str
    slots: tuple[Slot, ...]
    before: frozenset[tuple[int, int]]  # the pairs of slots that come in this order
    cost: int = 0


class Habits(NamedTuple):
    """What is known of the program that runs the model."""

    orders: tuple[str, ...]  # in which it launches projections that do not need each other
    fuses: bool  # matrices that share their input, as every server does

    @property
    def apart(self) -> int:
        return FAULT if self.fuses else HINT


NORM = Slot("norm", "norm", ((Kind.NORM, 0),))


def _chain(block: str, slots: Sequence[Slot], cost: int = 0) -> Variant:
    return Variant(block, (NORM, *slots), frozenset(pairwise(range(len(slots) + 1))), cost)


def _special(role: str, kind: Kind) -> Slot:
    return Slot(role, role, ((kind, 0), (Kind.UNKNOWN, HINT)), ((role, 1.0),))


def _product(name: str, matrices: Sequence[Matrix], serving: Serving, share: float = 1.0) -> Slot:
    role, is_fp4 = matrices[0].role, any(matrix.format.bits < 8 for matrix in matrices)
    takes = [(Kind.PRODUCT, 0), (Kind.FP4_PRODUCT, 0 if is_fp4 else MISFIT), (Kind.UNKNOWN, HINT)]
    takes += [(Kind.ROUTER_PRODUCT, 0)] * (role == "router")
    size = sum(
        m.outputs
        * m.inputs
        * m.format.bits
        / 8
        / m.shards(serving.tp)
        / (serving.dp if m.part in serving.spread else 1)
        for m in matrices
    )
    return Slot(name, role, tuple(takes), ((role, share),), size)


def _by_role(layer: Layer, block: str) -> dict[str, list[Matrix]]:
    found: dict[str, list[Matrix]] = {}
    for matrix in layer.matrices:
        if BLOCK_OF_PART[matrix.part] == block:
            found.setdefault(matrix.role, []).append(matrix)
    return found


def _apart(matrices: Sequence[Matrix], serving: Serving) -> list[Slot]:
    return [_product(m.name.split(".", 1)[-1], [m], serving, 1 / len(matrices)) for m in matrices]


def head(matrix: Matrix, serving: Serving) -> Variant:
    return _chain("head", [_product(matrix.role, [matrix], serving)])


def attention(layer: Layer, serving: Serving, habits: Habits, decodes: bool) -> Iterator[Variant]:
    kind, matrices = layer.attention, _by_role(layer, "attention")
    fused = {role: _product(role, each, serving) for role, each in matrices.items()}
    tail = [fused.pop(role) for role in OUTPUTS if role in fused]
    if absorbed := fused.get("kv_b_proj"):
        # Decode applies one half to the query and the other to the result. Prefill applies all at once.
        fused["kv_b_proj"] = half = replace(absorbed, bytes=0.0)
        tail.insert(0, replace(half, name="values", calls=(), absent=FAULT * decodes))
    if isinstance(kind, LinearAttention):
        tail.insert(0, _special("linear_attention", Kind.LINEAR_ATTENTION))
        if small := fused.get("in_proj_ba"):
            fused["in_proj_ba"] = replace(small, absent=HINT)  # so small that it may be fused
    else:
        tail.insert(0, _special("attention", Kind.ATTENTION))
    if isinstance(kind, LatentAttention) and kind.indexer:
        fused["indexer"] = _special("indexer", Kind.SCORING)

    forms = [(fused, 0)]
    for role in (role for role in fused if len(matrices.get(role, ())) > 1):
        apart = {slot.name: slot for slot in _apart(matrices[role], serving)}
        others = {name: slot for name, slot in fused.items() if name != role}
        forms.append((apart | others, 0 if role.startswith("indexer") else habits.apart))
    if "indexer" in fused:
        forms += [({k: v for k, v in form.items() if k not in _ONLY_TO_SCORE}, cost) for form, cost in forms]
    known = [order.split() for order in habits.orders]
    has_orders = any(set(order) == set(form) for order in known for form, _ in forms)
    for form, cost in forms:
        for order in (order for order in known if set(order) == set(form)):
            yield _chain("attention", [*(form[name] for name in order), *tail], cost)
        yield _in_any_order(form, tail, cost + FAULT * has_orders)


def _in_any_order(inputs: Mapping[str, Slot], tail: Sequence[Slot], cost: int) -> Variant:
    place = {name: index for index, name in enumerate(inputs, 1)}
    first = len(inputs) + 1
    before = {
        *((0, index) for index in place.values()),
        *((index, first) for index in place.values()),
        *((place[need], place[name]) for name in place for need in NEEDS.get(name, ()) if need in place),
        *pairwise(range(first, first + len(tail))),
    }
    return Variant("attention", (NORM, *inputs.values(), *tail), frozenset(before), cost)


def mlp(layer: Layer, serving: Serving, habits: Habits) -> Iterator[Variant]:
    matrices = _by_role(layer, "mlp")
    routers, experts = matrices.pop("router", []), matrices.pop("experts", [])
    forms: list[tuple[list[Slot], int]] = [([], 0)]
    if matrices:
        up, down = (_product(role, each, serving) for role, each in matrices.items())
        activation = Slot("activation", "activation", ((Kind.ACTIVATION, 0),), absent=HINT)
        first, *others = _apart(matrices[up.role], serving)
        forms = [([up, activation, down], 0), ([first, activation, *others, down], habits.apart)]
    if not experts:
        yield from (_chain("mlp", slots, cost) for slots, cost in forms)
        return
    router, routed = _product("router", routers[:1], serving), _special("experts", Kind.EXPERTS)
    gate = [replace(_product("gate", [each], serving), calls=(), absent=0) for each in routers[1:]]
    for shared, cost in forms:
        for place in range(3):
            slots = [router, routed]
            slots[place:place] = [*shared, *gate]
            yield _chain("mlp", slots, cost)
    if matrices:  # the shared expert may be run as one more of the routed ones
        both = replace(routed, calls=(*routed.calls, *((f"{role} in experts", 1.0) for role in matrices)))
        yield _chain("mlp", [router, *gate, both])
