"""From the events of each rank to one verdict. Needs no PyTorch."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .log import SCHEMA

Event = dict[str, Any]

# A write that went astray is also missing where it belongs, so within a step the first of these is the cause.
VIOLATIONS = ("aliasing", "gating", "wrong_data")
NO_CALL = "no process has called the hook"
NO_PROGRESS: Event = {
    "steps": 0,
    "skipped": 0,
    "settled": True,
    "gaps": 0,
    "compared": 0,
    "writes": 0,
    "unchanged": 0,
    "batch_sizes": {},
    "layers": {},
    "host_ms": None,
    "gpu_ms": None,
}


def summarise(
    logs: Sequence[Sequence[Event]], *, all_ranks: bool = False, silent: Sequence[str] = ()
) -> dict[str, Any]:
    """Each log starts with its `armed` event.

    A folder that is `silent`, with no rank's log, bars `clean`. With `all_ranks` the logs are of one watch,
    whatever number each node's folder gave it, and a rank without one bars `clean` too.
    """
    # A process that could not find the hook is no rank, and matters only if nothing else was watched.
    notices = sorted({event["text"] for log in logs for event in log if event["event"] == "notice"})
    logs = [log for log in logs if is_rank(log)]
    ranks = sorted(map(_rank, logs), key=lambda rank: (rank["arming"] or 0, rank["rank"] or 0, rank["pid"]))
    findings = sorted(
        (
            {key: log[0][key] for key in ("arming", "rank", "pid")} | _without(event, "event")
            for log in logs
            for event in log
            if event["event"] == "finding"
        ),
        key=lambda one: (
            0 if all_ranks else one["arming"] or 0,
            one["step"],
            VIOLATIONS.index(one["verdict"]),
            one["rank"] or 0,
        ),
    )
    absent = absent_ranks(ranks)
    errors = [f"{name(rank)}: {error}" for rank in ranks for error in rank["errors"]]
    gaps = [gap for rank in ranks for gap in _shortfalls(rank)]
    if all_ranks and absent:
        gaps.append(f"there is no log of rank {spans(absent)}")
    if ranks:
        gaps += [f"no process that logs to {folder} has called the hook" for folder in silent]

    if findings:
        verdict = findings[0]["verdict"]
    elif errors:
        verdict = "failed"
    elif not any(rank["steps"] for rank in ranks):
        verdict, gaps = "nothing_watched", gaps or notices or [NO_CALL]
    else:
        verdict = "incomplete" if gaps else "clean"
    return {
        "schema": SCHEMA,
        "verdict": verdict,
        "first_bad_step": findings[0]["step"] if findings else None,
        "findings": findings,
        "problems": errors + gaps,
        "ranks": ranks,
        "cannot_rule_out": _limits([rank for rank in ranks if rank["steps"]], absent),
    }


def absent_ranks(ranks: Sequence[Event]) -> list[int]:
    """Replicas number their ranks alike, so each must be whole by itself.

    Among logs that name no replica, each rank needs as many as any other.
    """
    replicas: dict[tuple[str | None, int], Counter[int]] = defaultdict(Counter)
    for rank in ranks:
        if rank["ranks"]:
            replicas[rank["replica"], rank["ranks"]][rank["rank"]] += 1
    absent: set[int] = set()
    for (_, size), logs in replicas.items():
        most = max(logs.values())
        absent |= {number for number in range(size) if logs[number] < most}
    return sorted(absent)


def is_rank(log: Sequence[Event]) -> bool:
    return bool(log[-1]["event"] != "notice")


def name(rank: Event) -> str:
    return f"pid {rank['pid']}" if rank["rank"] is None else f"rank {rank['rank']}"


def spans(numbers: Iterable[int]) -> str:
    """1, 2, 3, 7 as `1-3, 7`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _without(event: Event, *keys: str) -> Event:
    return {key: value for key, value in event.items() if key not in keys}


def _rank(log: Sequence[Event]) -> Event:
    last = {event["event"]: _without(event, "event") for event in log}
    watching = last.get("watching", {})
    return {
        **{key: log[0][key] for key in ("arming", "rank", "ranks", "pid")},
        "replica": log[0].get("replica"),
        **NO_PROGRESS,
        **last.get("progress", {}),
        "pools": watching.get("pools", []),
        "settings": _without(watching, "pools"),
        "finished": "end" in last,
        "cut_short": "gone" in last
        and "end" not in last
        and not last.get("progress", NO_PROGRESS).get("settled", True),
        "evidence_full": last.get("end", {}).get("evidence_full", False),
        "errors": [event["text"] for event in log if event["event"] == "error"],
    }


def _shortfalls(rank: Event) -> list[str]:
    if rank["errors"]:
        return []
    if rank["cut_short"]:
        return [
            f"the log of {name(rank)} stops after {rank['steps']} steps, with later ones unchecked: "
            "its process crashed or was killed, or the log was copied while it ran"
        ]
    if not rank["steps"]:
        if not rank["settled"]:
            return [f"{name(rank)} has begun its first step, which is not checked yet"]
        if rank["skipped"]:
            return [f"{name(rank)} skipped all {rank['skipped']} steps: below min_batch, or `when` was false"]
        return [f"{name(rank)} has watched no step: no graph was replayed, or `when` was false"]
    if rank["settings"]["eager_every"] and not rank["compared"]:
        return [f"{name(rank)} was to compare steps with an eager run, and compared no slot"]
    return [
        f"{name(rank)} checked no replay of pool {pool['name']}: all of it was declared each time"
        for pool in rank["pools"]
        if pool["layers"] and not rank["layers"].get(pool["name"])
    ]


def _limits(ranks: list[Event], absent: list[int]) -> list[str]:
    if not ranks:
        return []
    limits = [
        "corruption of any other memory: other pools, activations, weights, metadata",
        "a read from the wrong address, and a write that leaves the same bytes or is undone within the step",
        "a due write that covers only some bytes of a range",
        "wrong indices in the batch itself, which the rules trust",
        "faults in a process that never called the hook",
        "a race that the canary's own delay hides: check that answers were still corrupted while it watched",
    ]
    if not all(rank["compared"] for rank in ranks):
        limits.append("wrong data in the right slot: no step was compared with an eager run")
    else:
        limits.append("wrong data in a step that was not compared, or that the eager run gets wrong too")
    if unchanged := sum(rank["unchanged"] for rank in ranks):
        limits.append(f"a missing write among the {unchanged} due ones that left the bytes that were there")
    for writer in {rank["settings"].get("other_writer") for rank in ranks} - {None}:
        limits.append(f"writes to slots of no running request, and between replays, because of {writer}")
    if (stripes := max(rank["settings"].get("stripes", 1) for rank in ranks)) > 1:
        limits.append(
            f"with one of a layer's {stripes} stripes read in each step: a write to a slot that was allowed "
            f"within {stripes} steps, at the end of a watch that was cut short, or where gaps are unchecked"
        )
    if any(rank["gaps"] < rank["steps"] - 1 for rank in ranks):
        limits.append("writes between replays where a whole pool was declared or `between` is off")
    if not any(rank["writes"] for rank in ranks):
        limits.append("a wrong rule or page layout: no due write was seen")
    sizes = {int(size) for rank in ranks for size in rank["batch_sizes"]}
    limits.append(f"faults in other steps, or at batch sizes other than {spans(sizes)}")
    for rank in ranks:
        for pool in rank["pools"]:
            steps = Counter({int(k): count for k, count in rank["layers"].get(pool["name"], {}).items()})
            if unseen := [layer for layer in range(pool["layer_count"]) if not steps[layer]]:
                limits.append(f"stray writes to {pool['name']} in layer {spans(unseen)}, never watched")
            if any(count < rank["steps"] for count in steps.values()):
                limits.append(
                    f"stray writes to a layer of {pool['name']} while it was not its turn, or all declared"
                )
            if pool.get("narrow_ranges"):
                limits.append(f"a missing write to a range of {pool['name']} that is too narrow to check")
            if pool["exempt"]:
                limits.append(f"writes to slot {spans(pool['exempt'])} of {pool['name']}, which is exempt")
    if not all(rank["finished"] for rank in ranks):
        limits.append("faults in the latest steps: the watch is still running, or its process was killed")
    if absent:
        limits.append(f"faults on rank {spans(absent)}, whose log was not given")
    return list(dict.fromkeys(limits))
