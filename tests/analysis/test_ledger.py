"""The ledger against a slow, plain sweep over every nanosecond."""

from collections import Counter

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nsyspipe.analysis.ledger.busy import busy_shares
from nsyspipe.analysis.ledger.gaps import GAP_LINES, by_cause, idle_gaps
from nsyspipe.analysis.operations import Line
from nsyspipe.trace.model import CALLS, RANGES, CallKind, Gpu, Rank

times = st.integers(0, 120)
operations = st.lists(
    st.fixed_dictionaries(
        {
            "start_ns": times,
            "length": st.integers(0, 30),
            "stream": st.integers(0, 2),
            "line": st.sampled_from(["gemm", "norm", "comm", "unexplained"]),
            "wait_ns": st.integers(0, 35),
            "call": st.none() | st.integers(0, 7),
            "lost_before": st.sampled_from([0, 0, 0, 1]),
        }
    ),
    min_size=1,
    max_size=14,
)
calls = st.lists(
    st.tuples(times, st.integers(0, 25), st.sampled_from(list(CallKind)), st.integers(0, 1)),
    min_size=8,
    max_size=8,
)


def sweep(ops, calls, step_starts):
    ledger, kernels, causes = Counter(), Counter(), Counter()
    by_start = sorted(range(len(ops)), key=lambda index: ops[index]["start_ns"])
    for now in range(step_starts[0], max(op["end_ns"] for op in ops)):
        step = sum(start <= now for start in step_starts) - 1
        earliest_on_stream = {}
        for index in by_start:
            if ops[index]["start_ns"] <= now < ops[index]["end_ns"]:
                earliest_on_stream.setdefault(ops[index]["stream"], index)
        lines = {
            index: "comm_wait" if now < ops[index]["start_ns"] + ops[index]["wait_ns"] else ops[index]["line"]
            for index in earliest_on_stream.values()
        }
        computing = [index for index, line in lines.items() if not line.startswith("comm")]
        if owners := computing or [index for index, line in lines.items() if line == "comm"] or list(lines):
            for index in owners:
                ledger[step, lines[index]] += 1 / len(owners)
                kernels[index] += 1 / len(owners)
            continue
        index = next(index for index in by_start if ops[index]["start_ns"] > now)
        call = ops[index]["call"]
        if call is None or ops[index]["lost_before"]:
            ledger[step, "unexplained"] += 1
        elif now >= calls[call]["end_ns"] or (index and ops[index - 1]["call"] == call):
            ledger[step, "device_gap"] += 1
        else:
            ledger[step, "host_gap"] += 1
            inside = (
                c
                for c in calls
                if c["thread"] == calls[call]["thread"] and c["start_ns"] <= now < c["end_ns"]
            )
            kind = next((c["kind"] for c in inside), None)
            causes[{None: "host_code", 0: "launch", 1: "graph_launch"}.get(kind, "cuda_call")] += 1
    return ledger, kernels, causes


@given(operations, calls, st.data())
def test_agrees_with_a_plain_sweep(ops, calls, data):
    for op in ops:
        op["end_ns"] = op["start_ns"] + op["length"]
        op["wait_ns"] *= op["line"] == "comm"
    calls = [
        {
            "start_ns": start,
            "end_ns": start + length,
            "name_id": 0,
            "kind": int(kind),
            "thread": thread,
            "correlation": 0,
        }
        for start, length, kind, thread in sorted(calls)
    ]
    starts = [op["start_ns"] for op in ops]
    step_starts = sorted({min(starts), *data.draw(st.lists(st.sampled_from(starts), max_size=3))})
    frame = pl.DataFrame(ops, schema_overrides={"line": Line, "call": pl.UInt32})
    rank = Rank(0, 1, Gpu("0"), 0, frame, pl.DataFrame(calls, CALLS), pl.DataFrame(schema=RANGES))

    shares = busy_shares(frame, pl.Series(step_starts))
    gaps = idle_gaps(rank, frame, pl.Series(step_starts))

    ledger, kernels = Counter(), Counter()
    for op, step, line, ns in shares["op", "step", "line", "ns"].rows():
        ledger[step, line] += ns
        kernels[op] += ns
    for gap in gaps.table.to_dicts():
        ledger.update({(gap["step"], line): gap[line] for line in GAP_LINES})
    everything = pl.repeat(True, gaps.table.height, eager=True)
    expected_ledger, expected_kernels, expected_causes = sweep(ops, calls, step_starts)
    assert dict(+ledger) == pytest.approx(dict(expected_ledger))
    assert dict(+kernels) == pytest.approx(dict(expected_kernels))
    assert +Counter(by_cause(gaps.sites(rank, everything))) == expected_causes
