"""A model as a graph of states, through which the kernels of its steps must pass.

    outside ─▶ any attention block ─▶ any MLP block ─▶ head ─▶ outside
                        ▲───────────────────┘

Within a block, a state is the set of slots that have been filled.
"""

from collections.abc import Sequence

from nsyspipe.analysis.operators import slots
from nsyspipe.analysis.operators.align import FAULT, HINT, Arc, Graph, Label
from nsyspipe.analysis.operators.signs import Kind
from nsyspipe.analysis.operators.slots import Habits, Slot, Variant
from nsyspipe.floor.serving import Serving
from nsyspipe.floor.shapes import Model

# No kernel takes less than this share of its floor, unless the L2 cache holds much of the model.
LEAST_OF_FLOOR = 0.7
CACHED_BYTES = 400e6

PRODUCTS = (Kind.PRODUCT, Kind.FP4_PRODUCT, Kind.ROUTER_PRODUCT, Kind.EXPERTS)
_OUTSIDE = {**dict.fromkeys(PRODUCTS, FAULT), Kind.UNKNOWN: HINT}  # the cost of a kernel in no pass
Extras = dict[Kind, tuple[int, str | None]]  # what a kernel that fills no slot costs, and its role


def build_graph(
    model: Model, serving: Serving, bytes_per_second: float, habits: Habits, decodes: bool
) -> Graph:
    blocks = {
        layer: (
            list(slots.attention(layer, serving, habits, decodes)),
            list(slots.mlp(layer, serving, habits)),
        )
        for layer in dict.fromkeys(model.layers)
    }
    read = sum(slot.bytes for layer in model.layers for each in blocks[layer] for slot in each[0].slots)
    ns_per_byte = LEAST_OF_FLOOR * 1e9 / bytes_per_second if read / serving.pp > CACHED_BYTES else 0.0

    graph = Graph()
    outside, layer_begins, mlp_begins, layer_ends = (graph.add_state() for _ in range(4))
    for kind in Kind:
        graph.arcs[outside][kind].append(Arc(outside, _OUTSIDE.get(kind, 0), Label(None, None)))
    graph.skips[outside].append((layer_begins, HINT))
    graph.skips[layer_ends] += [(layer_begins, 0), (outside, HINT)]  # a pipeline stage may have no head
    for which, begin, end in ((0, layer_begins, mlp_begins), (1, mlp_begins, layer_ends)):
        for variant in dict.fromkeys(variant for each in blocks.values() for variant in each[which]):
            _add(graph, variant, begin, end, ns_per_byte)
    _add(graph, slots.head(model.head, serving), layer_ends, outside, ns_per_byte)
    return graph


def _add(graph: Graph, variant: Variant, begin: int, end: int, ns_per_byte: float) -> None:
    queue: list[frozenset[int]] = [frozenset()]
    states = {queue[0]: graph.add_state()}
    graph.skips[begin].append((states[queue[0]], variant.cost))
    for filled in queue:
        state = states[filled]
        waiting = {later for earlier, later in variant.before if earlier not in filled}
        ready = [index for index in range(len(variant.slots)) if index not in filled | waiting]
        for index in ready:
            slot, then = variant.slots[index], filled | {index}
            if then not in states:
                states[then] = graph.add_state()
                queue.append(then)
            label = Label(variant.block, slot.role, slot.calls)
            for kind, cost in slot.takes:
                graph.arcs[state][kind].append(Arc(states[then], cost, label, slot.bytes * ns_per_byte))
            graph.skips[state].append((states[then], slot.absent))
        if not ready:
            graph.skips[state].append((end, 0))
        # What lies between two blocks goes to the first, and what follows the head is outside.
        if filled and (ready or variant.block != "head"):
            done, next_ = ([variant.slots[index] for index in each] for each in (sorted(filled), ready))
            for kind, (cost, role) in _extras(variant, done, next_).items():
                graph.arcs[state][kind].append(Arc(state, cost, Label(variant.block, role)))


def _extras(variant: Variant, done: list[Slot], ready: list[Slot]) -> Extras:
    extras: Extras = dict.fromkeys(Kind, (FAULT, None))
    extras |= {Kind.MINOR: (0, None), Kind.UNKNOWN: (0, None), Kind.ACTIVATION: (HINT, None)}
    extras[Kind.INDEXING] = (HINT, "indexer")
    extras[Kind.NORM] = (0 if len(done) == 1 else FAULT if ready else HINT, "norm")
    if len(done) == 1:
        return extras
    if variant.block == "attention":
        return extras | _in_attention(variant, done, ready)
    return extras | _in_mlp(done, ready)


def _in_attention(variant: Variant, done: list[Slot], ready: list[Slot]) -> Extras:
    core = next(slot for slot in variant.slots if slot.role.endswith("attention"))
    kinds = {Kind.ATTENTION, core.takes[0][0]}
    if not ready:
        return {}
    if core in done[:-1]:
        return {Kind.MINOR: (0, core.role)}
    if core in done:
        extras: Extras = dict.fromkeys((*kinds, Kind.MINOR, Kind.ACTIVATION), (0, core.role))
        if core.role == "linear_attention":
            extras[Kind.NORM] = (0, "norm")
        if ready[0].role == "kv_b_proj" and not ready[0].absent:
            # A prefill expands each chunk of its prefix, and may also decode.
            extras[Kind.PRODUCT] = (HINT, "kv_b_proj")
        return extras

    def indexes(among: Sequence[Slot]) -> list[bool]:
        return [slot.role.startswith("indexer") for slot in among]

    role: str | None = core.role
    if 0 < sum(indexes(done)) < sum(indexes(variant.slots)):
        role = "indexer" if all(indexes(ready)) else None
    extras = dict.fromkeys((*kinds, Kind.MINOR), (0, role))
    if any(indexes(variant.slots)):
        extras[Kind.INDEXING] = (_indexing_cost(variant, done, ready), "indexer")
    if any(slot.name == "indexer" for slot in done):  # a long prefill is scored in chunks
        extras[Kind.SCORING] = (0, "indexer")
    if done[-1].name == "indexer":  # its top-k may be named like a sampler's or a router's
        extras |= dict.fromkeys((Kind.SAMPLING, Kind.ROUTING), (0, "indexer"))
    return extras | {Kind.NORM: (0, "norm")}


def _indexing_cost(variant: Variant, done: list[Slot], ready: list[Slot]) -> int:
    """The indexer's own kernels need its keys, and run next to its other work. That tells orders apart."""
    if not any(slot.name.startswith("indexer.wk") for slot in done):
        return FAULT
    if len(variant.before) >= len(variant.slots):  # in any order, so the last slot is not known
        return 0
    last = done[-1].name
    is_near = last.startswith("indexer") or ready[0].name == "indexer"
    return 0 if is_near and last != "indexer.weights_proj" else HINT


def _in_mlp(done: list[Slot], ready: list[Slot]) -> Extras:
    names = [slot.name for slot in done]
    # Or a shared expert of unknown kernels would pass for one that is fused with the routed ones.
    extras: Extras = {Kind.UNKNOWN: (HINT, None), Kind.ACTIVATION: (FAULT, None)}
    if names[-1].endswith(("down_proj", "experts")):
        extras[Kind.NORM] = (HINT, "norm")
    if "activation" in (names[-1], *(slot.name for slot in ready)):
        extras[Kind.ACTIVATION] = (0, "activation")
    if "router" in names:
        extras[Kind.ROUTING] = (0, "experts" if "experts" in names else "router")
    if names[-1] == "router":
        extras[Kind.SAMPLING] = (HINT, "router")
    if "experts" in names:
        extras[Kind.EXPERTS] = (0, "experts")
    if names[-1] == "experts":
        extras[Kind.ACTIVATION] = (0, "experts")
    return extras
