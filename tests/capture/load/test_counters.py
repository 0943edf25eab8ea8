"""The step of other people's traffic, from counters kept as SGLang 1.0.1 and vLLM 0.26 to 0.35 keep them."""

import json
import time
from types import SimpleNamespace

import pytest

from nsyspipe.capture.load import counters
from nsyspipe.capture.load.counters import idle_replicas, measure_traffic, running_on_a_replica, step_from
from nsyspipe.capture.server.discovery import find_server
from nsyspipe.capture.server.live import Server
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import server_named
from nsyspipe.servers.routes import Counters, Reply, StepTotals
from tests.capture.rig import outside_client
from tests.refserver.running import refserver

VLLM_NAMES = (
    "num_requests_running iteration_tokens_total_count inter_token_latency_seconds_count "
    "inter_token_latency_seconds_sum generation_tokens_total time_to_first_token_seconds_count "
    "time_to_first_token_seconds_sum"
)


def read(name, text, **flags):
    return server_named(name).read_counters(lambda path: Reply(200, text, ""), flags)


def vllm(steps, per_reading=10, tokens=1, queued_ms=0):
    """A step is its ms, the requests that decode, those that prefill, and those whose prefill ends."""
    totals, readings, prefill_s = [0] * 6, [], 0
    for number, (ms, decoding, prefilling, ending) in enumerate(steps):
        prefill_s = (prefill_s + ms / 1000) * bool(prefilling)
        waited_s = ending * (prefill_s + queued_ms / 1000)
        added = (1, decoding, decoding * ms / 1000, decoding * tokens + ending, ending, waited_s)
        totals = [total + more for total, more in zip(totals, added, strict=True)]
        if number % per_reading == 0:
            values = zip(VLLM_NAMES.split(), [decoding + prefilling, *totals], strict=True)
            lines = (f'vllm:{name}{{engine="0",model_name="a b"}} {float(value)}' for name, value in values)
            readings.append(read("vllm", "\n".join(lines)))
    return readings


def decode(count, ms=4, batch=8):
    return [(ms, batch, 0, 0)] * count


def test_a_steady_server():
    measured = step_from(vllm(decode(200), tokens=3))
    assert (measured.batch, measured.includes_prefill) == (8, False)
    figures = (measured.step_ms, measured.spread_ms, measured.tokens_per_step)
    assert figures == pytest.approx((4, 0, 3), abs=1e-9)


def test_a_stall_counts_and_widens_the_spread_but_one_before_the_measurement_does_not():
    measured = step_from(vllm(decode(1) + decode(1, ms=900) + decode(58) + decode(1, ms=104) + decode(50)))
    assert (measured.step_ms, measured.spread_ms) == pytest.approx((5, 5**0.5))


@pytest.mark.parametrize("chunks", [1, 45])
def test_a_prefill_is_left_out_even_before_it_is_counted(chunks):
    prefill = [(60, 8, 1, 0)] * (chunks - 1) + [(60, 8, 1, 1)]
    aborted = decode(101) + prefill[:-1][:40] + decode(100)
    for steps in (decode(100) + prefill + decode(100), decode(100) + prefill[:-1], aborted):
        measured = step_from(vllm(steps))
        assert (measured.step_ms, measured.includes_prefill) == (pytest.approx(4), False)


@pytest.mark.parametrize(("queued_ms", "step_ms"), [(0, 11.8), (5000, 4)])
def test_slow_steps_after_each_new_request_count_as_far_as_they_cannot_be_its_prefill(queued_ms, step_ms):
    cycle = [(46, 2, 1, 1), *decode(8, ms=42, batch=3), *decode(31, batch=2)]  # its decode steps take 11.8
    measured = step_from(vllm(decode(11, batch=2) + cycle * 6, queued_ms=queued_ms))
    assert (measured.step_ms, measured.includes_prefill) == (pytest.approx(step_ms, rel=0.03), False)


def test_constant_prefills_are_in_the_mean_and_marked_except_on_a_decode_node():
    readings = vllm([*decode(4), (24, 8, 1, 1)] * 40)
    measured = step_from(readings)
    assert (measured.step_ms, measured.includes_prefill) == (pytest.approx(8), True)
    assert step_from(readings, decode_node=True).includes_prefill is False


def test_idle_replicas_idle_times_and_failed_readings_change_nothing():
    busy = vllm(decode(100))
    readings = [[*reading, busy[0][0]] for reading in busy for _ in range(3)]
    measured = step_from([*readings[:9], [], *readings[9:]])
    assert (measured.step_ms, measured.batch) == (pytest.approx(4), 8)


def test_too_few_steps_are_no_measurement():
    assert step_from(vllm(decode(15), per_reading=1)) is None


def sglang(steps, prefill_ms, **flags):
    """Steps of 4 ms at batch 8, of which one waited for a prefill if there was one."""
    us = 4000 * steps + 1000 * prefill_ms
    moments = [steps, 8 * steps, us, 64 * steps, 8 * us, 8 * steps] if steps else None
    load = {"num_running_reqs": 8, "num_waiting_reqs": 2, "num_unreceived_reqs": 1}
    load |= {"decode_moments": moments, "total_prefill_busy_us": 1000 * prefill_ms}
    return read("sglang", json.dumps({"loads": [load]}), **flags)


def test_sglangs_overlap_scheduler_books_a_prefill_to_the_next_decode_step():
    readings = [sglang(steps, 500 * (steps > 60)) for steps in range(0, 150, 15)]
    measured = step_from(readings)
    assert (measured.step_ms, measured.batch, measured.includes_prefill) == (pytest.approx(4), 8, False)
    assert (readings[0][0].running, readings[0][0].waiting) == (8, 3)
    assert sglang(15, 500, disable_overlap_schedule=True)[0].totals.prefill_seconds is None


def test_sglangs_steps_outside_the_graph_after_each_prefill_count():
    """As on a real server whose third request missed the graphs. Its client saw 12.9 ms a token."""
    readings, steps, ms, prefills = [], 0, 0, 0
    for _ in range(5):
        for count, took_ms, prefill in [(15, 4 * 15, 0), (6, 4 * 6, 0), (15, 40 + 8 * 42 + 4 * 7, 1)]:
            steps, ms, prefills = steps + count, ms + took_ms, prefills + prefill
            moments = [steps, 2 * steps, 1000 * ms, 4 * steps, 2000 * ms, 2 * steps]
            load = {"num_running_reqs": 2, "num_waiting_reqs": 0, "decode_moments": moments}
            load["total_prefill_busy_us"] = 46_000 * prefills
            readings.append(read("sglang", json.dumps({"loads": [load]})))
    assert step_from(readings).step_ms == pytest.approx((8 * 42 + 28 * 4) / 36, rel=0.05)


@pytest.mark.parametrize("moments", ["x", [1, 2], [None] * 6, 7])
def test_counters_of_another_shape_are_no_step_counters(moments):
    load = {"num_running_reqs": 1, "decode_moments": moments, "total_prefill_busy_us": 0}
    assert read("sglang", json.dumps({"loads": [load]})) == [Counters(1, 0)]


@pytest.mark.parametrize("name", ["sglang", "vllm", "trtllm", None])
def test_a_server_without_counters_says_why(name):
    control = SimpleNamespace(ask=lambda path, timeout_s: Reply(404, "Not Found", ""))
    with pytest.raises(NsyspipeError) as raised:
        measure_traffic(Server(None, server_named(name), control=control))
    assert str(raised.value) == server_named(name).no_step_counters


def test_a_server_that_stands_still_is_given_up_on(monkeypatch):
    monkeypatch.setattr(counters, "MAX_S", 0.2)
    with pytest.raises(NsyspipeError, match="too few decode steps"):
        measure_traffic(SimpleNamespace(counters=lambda: sglang(15, 0), decode_node=False))


@pytest.mark.parametrize(
    ("running", "own", "mean"),
    [([16], 1, 16), ([4, 0, 6, 0], 0, 5), ([0], 0, 0), ([2], 3, 3), ([0, 0], 1, 1)],
)
def test_running_requests_are_those_of_one_busy_replica(running, own, mean):
    assert running_on_a_replica([Counters(each, waiting=9) for each in running], own) == mean


@pytest.mark.parametrize(
    ("start", "end", "idle"),
    [
        ([(3, 10), (0, 5)], [(3, 40), (0, 5)], {1}),
        ([(3, 10), (0, 5)], [(3, 40), (0, 9)], set()),  # a request came and went
        ([(3, 10), (0, 5)], [(3, 40), (1, 5)], set()),
        ([(0, 10), (0, 5)], [(0, 10), (0, 5)], set()),
    ],
)
def test_a_replica_is_idle_only_if_it_served_nothing(start, end, idle):
    readings = [
        [Counters(running, 0, StepTotals(when, served, 0, 0, None)) for running, served in reading]
        for when, reading in enumerate((start, end))
    ]
    assert idle_replicas(readings) == idle


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--overlap"], ["--fault", "pause"]])
def test_the_step_is_what_a_client_of_a_live_server_sees(flags):
    with refserver("--step-ms", 5, *flags) as running, outside_client(running) as arrivals:
        server, began = find_server(running.pids), time.monotonic()
        measured = measure_traffic(server)
        seen = [arrival for arrival in arrivals if arrival > began]
        assert server.open_requests() == 1
    assert measured.step_ms == pytest.approx(1000 * (seen[-1] - seen[0]) / (len(seen) - 1), rel=0.15)
    assert (measured.batch, measured.includes_prefill) == (1, False)
