"""From stacks to functions, on simulated samples. tests/capture/test_sampler.py has real ones."""

import lzma
import random
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

import pytest

from nsyspipe.analysis.host_functions.profile import profile_host
from nsyspipe.analysis.host_functions.stacks import is_result_wait
from nsyspipe.trace.load import load
from nsyspipe.trace.model import Trace
from nsyspipe.trace.samples import BUILT_IN, Frame, decode, samples_of
from tests.samples import TRACES

SCHEDULER = "sglang/srt/managers/scheduler.py"


def stack(*calls):
    """Each call is `function`, `file:function` or `file:function:line`."""
    frames = [Frame("<module>", "<string>", 1), Frame("event_loop", SCHEDULER, 1)]
    for call in calls:
        file, function, line = [*(call if ":" in call else f"{SCHEDULER}:{call}").split(":"), 7][:3]
        frames.append(Frame(function, file, int(line)))
    return tuple(frames)


RESULT_WAIT = stack(
    "sglang/srt/managers/batch_result_processor.py:resolve", "torch/cuda/streams.py:Event.synchronize"
)
USUAL = [(stack("schedule"), 0.6), (stack("run_batch"), 0.4), (RESULT_WAIT, 2.0)]


def sample(step, steps=600, seed=0, rank=0):
    """`step(n)` gives the stacks of step n and their ms. Samples come at random times, as py-spy's do."""
    stretches = [stretch for n in range(steps) for stretch in step(n)]
    ends = list(accumulate(ms for _, ms in stretches))
    generator = random.Random(seed)
    times = sorted(generator.uniform(0, ends[-1]) for _ in range(round(ends[-1])))
    samples = samples_of((stretches[bisect_right(ends, time)][0] for time in times), 100 + rank, 1.0)
    return replace(samples, rank=rank, step_ms=ends[-1] / steps)


def profile(*samples, **options):
    return profile_host(Trace(None, (), samples=samples), {}, samples[0].step_ms, **options)


def figures(host):
    return {function.function: function.ms for function in host.functions}


def test_work_is_given_in_ms_a_step_and_waits_are_left_out():
    host = profile(sample(lambda n: [*USUAL, (stack("plant.py:Penalties.update:12"), 3.0)]))
    assert figures(host) == pytest.approx({"update": 3.0, "schedule": 0.6, "run_batch": 0.4}, rel=0.15)
    assert (host.stall.function, host.stall.file, host.stall.line) == ("update", "plant.py", 12)
    assert (host.pause, host.sync.function, host.traced) == (None, "resolve", False)


@pytest.mark.parametrize(
    "callees",
    [
        ["torch/utils/_contextlib.py:decorate_context", "torch/nn/functional.py:linear"],
        ["sglang/srt/utils/common.py:timed.<locals>.wrapper", "json/encoder.py:encode"],
        [f"{SCHEDULER}:<listcomp>", "copy.py:deepcopy"],
        ["<frozen importlib._bootstrap>:_find_and_load"],
        ["triton/runtime/jit.py:run", f"{BUILT_IN}:launch"],
        ["requests/api.py:post", "socket.py:readinto", f"{BUILT_IN}:socket.recv_into"],
        [f"{BUILT_IN}:sleep"],
    ],
)
def test_time_in_libraries_and_decorators_is_the_callers(callees):
    host = profile(sample(lambda n: [*USUAL, (stack(".../queue.py:plugin", *callees), 3.0)]))
    assert (host.functions[0].function, host.functions[0].ms) == ("plugin", pytest.approx(3, rel=0.1))


@pytest.mark.parametrize(
    "callees",
    [
        ["torch/distributed/c10d_logger.py:wrapper", "torch/distributed/distributed_c10d.py:broadcast"],
        ["vllm/distributed/device_communicators/shm_broadcast.py:acquire_read", "vllm/utils.py:sched_yield"],
        ["multiprocessing/connection.py:_ConnectionBase.recv", "multiprocessing/connection.py:_recv"],
        ["concurrent/futures/_base.py:result", "threading.py:Condition.wait"],
        ["zmq/sugar/poll.py:poll"],
        [f"{BUILT_IN}:Tensor.item"],
        [f"{BUILT_IN}:_cuda_synchronize"],
    ],
)
def test_waiting_is_not_work(callees):
    host = profile(sample(lambda n: [*USUAL, (stack("waiter", *callees), 3.0)]))
    assert list(figures(host)) == ["schedule", "run_batch"]


def test_failed_reads_do_not_inflate_a_long_function():
    whole = sample(lambda n: [(stack("short"), 2.0), (stack("long"), 3.0)])
    short = next(i for i, frames in enumerate(whole.stacks) if whole.frames[frames[-1]].function == "short")
    kept = [each for i, each in enumerate(whole.order) if each != short or i % 2]
    host = profile(replace(whole, order=kept, failed=len(whole.order) - len(kept)))
    assert figures(host)["long"] == pytest.approx(3.0, rel=0.05)


def test_an_idle_schedulers_loop_is_neither_work_nor_steps():
    idle = [(stack("schedule"), 0.5), (stack("on_idle"), 0.5)] * 1000
    samples = replace(sample(lambda n: USUAL + idle * (n % 300 == 7)), step_ms=3.0)
    assert figures(profile(samples)) == pytest.approx({"schedule": 0.6, "run_batch": 0.4}, rel=0.15)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("every", "ms"), [(20, 80), (100, 20), (600, 200), (6, 30)])
def test_a_rare_pause_gets_its_own_function(every, ms, seed):
    pause = [(stack("free", "compact", name), ms / 20) for name in ("move", "sort")] * 10
    host = profile(sample(lambda n: USUAL + pause * (n % every == 3), seed=seed))
    assert (host.pause.function.function, host.stall.function) == ("compact", "schedule")
    assert host.pause.function.ms == pytest.approx(ms / every, rel=0.2)
    assert (host.pause.count, host.pause.mean_ms) == pytest.approx((600 / every, ms), rel=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_pauses_that_take_most_of_the_time_are_known_by_their_number(seed):
    step = [(stack("schedule"), 0.3), (RESULT_WAIT, 0.5)]
    host = profile(sample(lambda n: step + [(stack("compact"), 20)] * (n % 12 == 3), 840, seed))
    assert (host.pause.function.function, host.pause.mean_ms) == ("compact", pytest.approx(20, rel=0.2))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("ms", [3, 30, 300])
@pytest.mark.parametrize("rest_ms", [0.05, 1])
def test_a_function_that_fills_every_step_is_no_pause(ms, rest_ms, seed):
    host = profile(sample(lambda n: [(stack("slow"), ms), (stack("rest"), rest_ms)], 3000 // ms, seed))
    assert (host.pause, host.stall.function) == (None, "slow")


def test_a_prefill_is_no_pause_but_a_compile_within_a_layer_is():
    def layer(name, *callees):
        module = "torch/nn/modules/module.py:_call_impl"
        return stack("extend", module, "sglang/m.py:forward", module, f"sglang/{name}.py:{name}", *callees)

    prefill = [(layer("attention"), 0.4), (layer("mlp"), 0.4)] * 50
    assert profile(sample(lambda n: USUAL + prefill * (n % 50 == 3))).pause is None
    compiling = [(layer("mlp", "triton/compiler/compiler.py:compile"), 300)]
    assert profile(sample(lambda n: USUAL + compiling * (n == 3))).pause.function.function == "mlp"


def test_garbage_collection_is_called_that():
    called = profile(sample(lambda n: USUAL + [(stack("tidy", f"{BUILT_IN}:gc.collect"), 60)] * (n == 9)))
    assert (called.pause.function.function, called.pause.function.line) == ("garbage collection", 7)

    scattered = sample(lambda n: USUAL + [(stack(f"allocates_{n}"), 60)] * (n % 200 == 3))
    assert "garbage collection" not in figures(profile(replace(scattered, queued_ms=170)))
    automatic = profile(scattered)
    assert (automatic.pause.function.function, automatic.pause.count) == ("garbage collection", 3)
    assert figures(automatic)["garbage collection"] == pytest.approx(0.3, rel=0.25)


def test_short_pauses_elsewhere_do_not_make_a_functions_long_ones_garbage_collection():
    long, short = [(stack("compact"), 400)], [(stack("log"), 15)]
    host = profile(sample(lambda n: USUAL + long * (n % 300 == 3) + short * (n % 30 == 9)))
    assert (host.pause.function.function, host.pause.count) == ("compact", 2)


def test_a_call_of_the_collector_keeps_its_line_beside_a_pause_of_like_length():
    rare = {9: [(stack("tidy", f"{BUILT_IN}:gc.collect"), 90)], 300: [(stack("compact"), 60)]}
    host = profile(sample(lambda n: USUAL + rare.get(n, [])))
    assert (host.pause.function.function, host.pause.function.line) == ("garbage collection", 7)
    assert "compact" in figures(host)


@pytest.mark.parametrize(("queued_ms", "named"), [(30, "schedule"), (150, None)])
def test_no_function_is_blamed_for_what_may_be_a_wait_for_a_core(queued_ms, named):
    samples = sample(lambda n: USUAL + [(stack("schedule"), 120)] * (n == 9))
    pause = profile(replace(samples, queued_ms=queued_ms)).pause
    assert (pause and pause.function.function) == named


@pytest.mark.parametrize(("every", "doubt"), [(600, True), (200, False)])
def test_a_still_pause_that_repeats_in_one_function_is_that_functions(every, doubt):
    pause = profile(sample(lambda n: USUAL + [(stack("compact"), 60)] * (n % every == 3))).pause
    assert (pause.function.function, pause.may_be_garbage_collection) == ("compact", doubt)


@pytest.mark.parametrize(("wait_ms", "culprit"), [(0.5, "execute"), (5.0, "execute"), (0.02, "resolve")])
def test_the_regular_wait_for_the_result_yields_to_another(wait_ms, culprit):
    wait = stack("plant.py:execute", "torch/cuda/streams.py:Stream.synchronize")
    assert profile(sample(lambda n: [*USUAL, (wait, wait_ms)])).sync.function == culprit


@pytest.mark.parametrize(("name", "waits"), [("eager_sync", True), ("graph_ahead", False)])
def test_tolist_is_a_wait_only_if_the_trace_has_blocking_reads(name, waits):
    trace, _ = load([TRACES / f"{name}.sqlite.xz"])
    samples = sample(lambda n: [*USUAL, (stack("route", f"{BUILT_IN}:Tensor.tolist"), 3.0)])
    host = profile_host(replace(trace, samples=(samples,)), {}, 6.0)
    assert (host.sync.function == "route", "route" not in figures(host)) == (waits, waits)


def test_the_slowest_rank_gives_a_functions_time():
    ranks = sample(lambda n: USUAL), sample(lambda n: [*USUAL, (stack("schedule"), 5.0)], rank=1)
    assert figures(profile(*ranks))["schedule"] == pytest.approx(5.6, rel=0.1)
    assert figures(profile(*ranks, rank=0))["schedule"] == pytest.approx(0.6, rel=0.15)


@pytest.mark.parametrize(
    ("name", "largest", "waiter", "wait_ms"),
    [
        ("sglang_no_overlap", "alloc_for_decode_default", "resolve_output_ids", 3.0),
        ("vllm_no_async", "prepare_inputs", "get_output", 2.5),
    ],
)
def test_real_schedulers_have_no_pause_and_only_their_regular_wait(name, largest, waiter, wait_ms):
    path = TRACES / "host_samples" / f"{name}.json.xz"
    host = profile(*decode(lzma.decompress(path.read_bytes()), path))
    assert (host.stall.function, host.sync.function, host.pause) == (largest, waiter, None)
    assert host.sync.ms == pytest.approx(wait_ms, rel=0.05)
    assert is_result_wait(Frame(waiter, host.sync.file, 0))
