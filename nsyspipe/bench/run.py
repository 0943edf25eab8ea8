"""Running a plan on a machine's GPUs."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import pynvml
import torch
from msgspec.structs import replace

from nsyspipe.bench.all_reduce import time_all_reduce
from nsyspipe.bench.operations import attention_kernels, calls_of
from nsyspipe.bench.plan import MACHINE, Operation, format_of, plan
from nsyspipe.bench.result import Bench, Row, Times, sum_step
from nsyspipe.bench.timing import Timer, time_on_gpu
from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.shapes import Model

GIB = 1 << 30
MAX_CALLS = 32  # in one timed batch
BATCH_BYTES = GIB // 2  # a batch has fewer calls if they would read more than this
RESERVE_BYTES = 2 * GIB  # for the CUDA context, libraries' workspaces, results and the buffer that clears L2
MIN_FREE_BYTES = RESERVE_BYTES + GIB


@dataclass(frozen=True)
class Card:
    device: torch.device
    name: str
    capability: tuple[int, int]
    l2_bytes: int
    free_bytes: int
    used_bytes: int


def find_cards(most: int) -> list[Card]:
    """Ask NVML for the memory, since even a CUDA context could take the last that a live server has left."""
    if not torch.cuda.is_available():
        raise NsyspipeError(
            f"PyTorch {torch.__version__} finds no CUDA GPU. Run the benchmark on the server's machine, "
            "with a CUDA build of PyTorch; `nsyspipe floor` needs no GPU."
        )
    cards = []
    for index in range(min(most, torch.cuda.device_count())):
        card = torch.cuda.get_device_properties(index)
        try:
            used = torch.cuda.device_memory_used(index)
        except (pynvml.NVMLError, RuntimeError) as error:
            raise NsyspipeError(
                f"cannot read how much of GPU {index} is free: {error}. Check nvidia-smi."
            ) from error
        free = max(0, card.total_memory - used)
        cards.append(
            Card(
                torch.device("cuda", index),
                card.name,
                (card.major, card.minor),
                card.L2_cache_size,
                free,
                used,
            )
        )
    return cards


def _reason_to_skip(variant: str, card: Card, needed: int) -> str | None:
    has = "this GPU has {}.{}".format(*card.capability)
    if variant == "fp8" and card.capability < (8, 9):
        return f"FP8 needs compute capability 8.9; {has}"
    if variant == "nvfp4" and card.capability < (10, 0):
        return f"FP4 needs compute capability 10.0; {has}"
    if variant == "grouped" and card.capability[0] not in (9, 10):
        # Elsewhere it loops over the experts on the host, which no graph can hold.
        return f"PyTorch has a grouped GEMM kernel for compute capability 9 and 10 only; {has}"
    if needed + RESERVE_BYTES > card.free_bytes:
        return f"it needs {(needed + RESERVE_BYTES) / GIB:.1f} GiB, and {card.free_bytes / GIB:.1f} are free"
    return None


def _time(operation: Operation, variant: str, card: Card, timer: Timer) -> Times | str:
    count = max(1, min(MAX_CALLS, BATCH_BYTES // max(1, operation.bytes(variant))))
    while count > 1 and operation.held_bytes(variant, count) + RESERVE_BYTES > card.free_bytes:
        count //= 2
    if reason := _reason_to_skip(variant, card, operation.held_bytes(variant, count)):
        return reason
    try:
        torch.cuda.empty_cache()
        # Reading, where writing would leave dirty lines for the timed calls to evict.
        clear_l2 = torch.zeros(card.l2_bytes, dtype=torch.float32, device=card.device).sum
        with attention_kernels(variant), warnings.catch_warnings(action="ignore"):
            return timer(list(islice(calls_of(operation.shape, variant, card.device), count)), clear_l2)
    except (RuntimeError, ValueError) as error:
        return "PyTorch: " + str(error).strip().partition("\n")[0]


def _with_outcome(row: Row, outcome: Times | str, in_step: bool) -> Row:
    if isinstance(outcome, str):
        return replace(row, skipped=outcome)
    return replace(row, in_step=in_step, eager_us=outcome.eager_us, graph_us=outcome.graph_us)


def _rows(operation: Operation, calls: int, card: Card, timer: Timer) -> list[Row]:
    rows: list[Row] = []
    for variant in operation.variants:
        row = Row(
            operation.name,
            operation.block,
            variant,
            operation.shape._asdict(),
            calls,
            operation.bytes(variant),
            role=operation.role,
        )
        wanted = operation.block is not None and not any(row.in_step for row in rows)
        rows.append(_with_outcome(row, _time(operation, variant, card, timer), wanted))
    return rows


def _all_reduce(model: Model, tp: int, batch: int, cards: list[Card], share_gpu: bool, timer: Timer) -> Row:
    shape = {"ranks": tp, "values": batch * model.hidden}
    row = Row(
        "all-reduce",
        "comm",
        "nccl",
        shape,
        model.all_reduces(tp),
        model.message_bytes(batch),
        role="all_reduce",
    )
    shared, ranks_a_card = len(cards) < tp, -(-tp // len(cards))
    if shared and not share_gpu:
        return replace(row, skipped=f"{tp} ranks need {tp} GPUs, and PyTorch sees {len(cards)}")
    needed = RESERVE_BYTES * (ranks_a_card + 1)  # this process keeps its context
    if full := next((card for card in cards if card.free_bytes < needed), None):
        return replace(row, skipped=f"{full.device} has less than {needed // GIB} GiB free")
    torch.cuda.empty_cache()
    devices = [cards[rank % len(cards)].device for rank in range(tp)]
    outcome = time_all_reduce(devices, shape["values"], timer)
    return _with_outcome(replace(row, variant="shared GPU") if shared else row, outcome, in_step=not shared)


def _notes(timed: dict[Operation, list[Row]], cards: list[Card]) -> Iterator[str]:
    stand_ins = defaultdict(list)
    for operation, rows in timed.items():
        for row in rows:
            if row.in_step and (used := format_of(row.variant)).bits != operation.format.bits:
                stand_ins[operation.format.name, used.name].append(operation.name)
    for (own, timed_in), names in stand_ins.items():
        yield f"Held in {own}, but counted at its time in {timed_in}: {', '.join(dict.fromkeys(names))}."
    for card in cards:
        if card.used_bytes > RESERVE_BYTES:
            held = f"{card.used_bytes / GIB:.0f} GiB of {card.device}"
            yield f"Other processes hold {held}. If they were at work, these times are too long."


def run(
    model: Model,
    cards: list[Card],
    *,
    tp: int,
    batch: int,
    context: int,
    share_gpu: bool = False,
    progress: Callable[[str], None] = lambda text: None,
    timer: Timer = time_on_gpu,
) -> Bench:
    """All but the all-reduce runs on the first card."""
    card = cards[0]
    if card.free_bytes < MIN_FREE_BYTES:
        raise NsyspipeError(
            f"{card.device} has {card.free_bytes / GIB:.1f} GiB free, and the benchmark needs "
            f"{MIN_FREE_BYTES // GIB}. Stop the server that holds it, or set CUDA_VISIBLE_DEVICES."
        )
    operations = dict.fromkeys(MACHINE, 0) | plan(model, tp, batch, context)
    progress(f"Timing {len(operations)} operations on {card.name}")
    timed = {operation: _rows(operation, calls, card, timer) for operation, calls in operations.items()}
    rows, notes = list(timed.values()), [*model.notes, *_notes(timed, cards)]
    if tp > 1:
        if share_gpu or len(cards) == tp:
            progress(f"Starting {tp} ranks for the all-reduce")
        reduce = _all_reduce(model, tp, batch, cards, share_gpu, timer)
        rows.append([reduce])
        if not reduce.skipped and not reduce.in_step:
            notes.append("Ranks that share a GPU take turns, so their all-reduce is left out of the step.")
    step, complete = sum_step(rows)
    return Bench(
        model_type=model.model_type,
        parameters=model.parameters,
        gpu=card.name,
        torch=str(torch.__version__),
        tp=tp,
        batch=batch,
        context=context,
        step=step,
        complete=complete,
        operations=[row for variants in rows for row in variants],
        notes=notes,
    )
