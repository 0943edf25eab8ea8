"""Each kernel's true role, from the module ranges and operand shapes that `gpu/record_operators.py` records.

It shares no code with nsyspipe, which gets each recording without them.

    python -m tests.operator_truth FOLDER...
"""

import json
import lzma
import re
import sys
import tempfile
from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import nsyspipe

ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


def read(path):
    return json.loads(lzma.decompress(path.read_bytes()))


def contexts(trace):
    """Each operation in order of launch, with the ranges and PyTorch operators around it, innermost first."""
    events = trace["traceEvents"]
    launches = {e["args"]["correlation"]: e for e in events if e["cat"].startswith("cuda_")}
    spans = sorted(
        (e for e in events if e["cat"] in ("cpu_op", "user_annotation")), key=lambda e: (e["ts"], -e["dur"])
    )
    ops = [e for e in events if e["cat"] in ON_GPU and e["args"]["correlation"] in launches]
    starts, open_spans, seen = [span["ts"] for span in spans], [], 0
    for op in sorted(ops, key=lambda e: (launches[e["args"]["correlation"]]["ts"], e["ts"])):
        launch = launches[op["args"]["correlation"]]
        until = bisect_right(starts, launch["ts"])
        open_spans = [s for s in (*open_spans, *spans[seen:until]) if s["ts"] + s["dur"] >= launch["ts"]]
        seen = until
        yield op, [span for span in reversed(open_spans) if span["tid"] == launch["tid"]]


OUTSIDE = "outside the layers"  # nsyspipe's `preparation` and `sampling`
# The first that fits the innermost span decides, and otherwise the next span.
SPANS = {
    r"module .*(layernorm|_norm|\.norm)$|::\w*qknorm": "norm",
    r"module .*\.act_fn$": "activation",
    r"module .*\.(gate|topk|shared_expert_gate)$|_moe_C::.*topk|aten::topk": "router",
    r"module .*\.experts$|vllm::moe_forward|fused_experts": "experts",
    r"module .*\.indexer$|sparse_attn_indexer": "indexer",
    r"module .*\.linear_attn$|gdn_attention": "linear_attention",
    r"module .*\.self_attn$|vllm::unified_": "attention",
    r"module .*\.(mlp|shared_experts?|\d+)$": "between operators",
}


def role_of_module(name):
    path = re.sub(r".*layers\.\d+\.\w+\.(mla_attn\.)*|\.weight$", "", name)
    if path in ("gate", "shared_expert_gate"):
        return "router"
    return {"fused_qkv_a_proj": "fused_qkv_a_proj_with_mqa", "model.embed_tokens": "lm_head"}.get(path, path)


def true_role(op, spans, roles_by_shape):
    """None for what torch.compile generated: it runs in no module, and its name is no independent witness."""
    if found := re.search("AllReduce|cross_device_reduce|AllGather", op["name"]):
        return "all_gather" if found[0] == "AllGather" else "all_reduce"
    for span in spans:
        name = span["name"]
        if name == "aten::bmm":
            return "kv_b_proj"  # the only batched product in these models
        if re.search(r"(::|_)(add|ge)?mm$", name):
            weight = span["args"]["Input Dims"][2 if name.endswith(("addmm", "scaled_mm")) else 1]
            if len(roles := roles_by_shape[tuple(sorted(weight))]) == 1:
                return min(roles)
        if re.fullmatch(r"module .*layers.*(_proj|_mqa_|_with_mqa|\.wq_b|\.wk|_proj_\w+)", name):
            return role_of_module(name)
        if name.startswith("vllm::moe_forward") and op["name"].startswith("triton_"):
            return None
        if role := next((role for pattern, role in SPANS.items() if re.search(pattern, name)), None):
            return role
    compiled = op["name"].startswith("triton_") or (spans and spans[0]["name"].startswith(op["name"]))
    return None if compiled else OUTSIDE


def true_roles(trace):
    """Of a recording without graphs: its operations in order of launch, each with its role."""
    by_shape = defaultdict(set)
    for name, shape in trace["weights"].items():
        if len(shape) == 2:
            by_shape[tuple(sorted(shape))].add(role_of_module(name))
    return [(op, true_role(op, spans, by_shape)) for op, spans in contexts(trace)]


def in_graphs(trace, eager):
    """A replay launches what the eager run did. A kernel and grid with several roles has them in order."""

    def key(op):
        return op["name"], str(op["args"].get("grid"))

    heads = [index for index, (_, role) in enumerate(eager) if role == "lm_head"]
    heads = [index for index in heads if index + 1 not in heads]
    roles = defaultdict(list)
    for op, role in eager[heads[1] + 1 : heads[2] + 1]:
        roles[key(op)].append(role)
    alike = defaultdict(list)
    for op, _ in contexts(trace):
        alike[op["args"]["correlation"], key(op)].append(op)
    for (_, own), ops in alike.items():
        within = [role for role in roles[own] if role != OUTSIDE]
        if len(set(roles[own])) == 1:
            yield from ((op, roles[own][0]) for op in ops)
        else:
            yield from zip(ops, within if len(within) == len(ops) else [None] * len(ops), strict=True)


def compare(path):
    """Busy ns of whole steps by (true role, nsyspipe's role), without collectives, which would swamp them."""
    trace = read(path)
    if path.name.startswith("graph"):
        twins = (path.with_name(path.name.replace("graph", mode)) for mode in ("as_captured", "eager"))
        truth = list(in_graphs(trace, true_roles(read(next(twin for twin in twins if twin.exists())))))
    else:
        truth = true_roles(trace)
    launches = [event for event in trace["traceEvents"] if event["cat"].startswith("cuda_")]
    manifest = json.loads((path.parent / "manifest.json").read_text())
    phase = "prefill" if path.name.startswith("prefill") else "decode"
    with tempfile.TemporaryDirectory() as folder:
        bare = {
            "deviceProperties": trace["deviceProperties"],
            "traceEvents": [*launches, *(op for op, _ in truth)],
        }
        Path(folder, "trace.json").write_text(json.dumps(bare))
        Path(folder, "manifest.json").write_text(
            json.dumps(manifest | {"traces": ["trace.json"], "phase": phase})
        )
        result = nsyspipe.attribute(folder, phase=phase)
    events = result.window.events(0)
    steps = set(events.steps.filter(kind=phase)["step"])
    found = events.operations.sort("start_ns", "end_ns").iter_rows(named=True)
    ns = Counter()
    for (op, role), own in zip(
        sorted(truth, key=lambda pair: (pair[0]["ts"], pair[0]["dur"])), found, strict=True
    ):
        assert op["cat"] != "kernel" or op["name"] == own["name"]
        given = OUTSIDE if own["role"] in ("preparation", "sampling") else own["role"]
        if own["step"] in steps and not (role == given and own["category"] == "comm"):
            ns[role, given] += own["ledger_ns"]
    return ns


def scores(ns):
    """The shares of the time that have a role, of that with a truth, and of that which is right."""
    assigned = {pair: each for pair, each in ns.items() if pair[1] != "unassigned"}
    judged = {pair: each for pair, each in assigned.items() if pair[0]}
    right = sum(each for (truth, given), each in judged.items() if truth == given)
    sums = [sum(ns.values()), sum(assigned.values()), sum(judged.values()), right]
    return [part / whole if whole else 0.0 for whole, part in pairwise(sums)]


if __name__ == "__main__":
    print("recording: with a role, of that with a truth, of that right; the largest mistakes")
    for recording in sorted(path for folder in sys.argv[1:] for path in Path(folder).glob("*.0.json.xz")):
        spent = compare(recording)
        wrong = [
            f"{truth} as {given} {each / spent.total():.1%}"
            for (truth, given), each in spent.most_common()
            if truth not in (None, given) or given == "unassigned"
        ]
        print(
            f"{recording.parent.name}/{recording.name.split('.')[0]}:",
            *(f"{s:.1%}" for s in scores(spent)),
            wrong[:4],
        )
