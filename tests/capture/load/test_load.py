import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from nsyspipe.capture.load.command import load_command
from nsyspipe.capture.load.health import check_tokens_flow
from nsyspipe.capture.load.measurement import Decoding, interpret, pure_decode
from nsyspipe.capture.load.steady import Load
from nsyspipe.capture.load.streams import Completion
from nsyspipe.capture.server.discovery import find_server
from nsyspipe.capture.server.live import Server
from nsyspipe.errors import NsyspipeError
from tests.capture.scripted import models, program, scripted, tokens
from tests.refserver.running import refserver, title, wait_for


@pytest.fixture(scope="module")
def running():
    with refserver("--step-ms", 10, "--max-running-requests", 4) as server:
        yield server


@contextmanager
def standing_in(folder, routes, *command):
    with scripted(routes) as http, program(folder, *command) as process:
        yield find_server([process.pid], http.url), http


@pytest.mark.slow
def test_a_load_holds_its_batch_until_it_is_closed(running):
    server = find_server(running.pids)
    with Load(server, batch=3, context=200) as load:
        measured = load.measure()
        load.wait_steps(10)
        assert server.open_requests() == 3
    wait_for(lambda: server.open_requests() == 0)
    assert (measured.batch, measured.context, measured.tokens_per_step, measured.notes) == (3, 200, 1, [])
    assert measured.step_ms == measured.token_ms > 9
    assert (measured.spread_ms > 0, measured.includes_prefill) == (True, False)


@pytest.mark.slow
def test_other_traffic_is_noted(running):
    server = find_server(running.pids)
    with Load(server, batch=2), Load(server) as load:
        measured = load.measure()
    assert ("other requests (2)" in measured.notes[0], measured.includes_prefill) == (True, True)
    wait_for(lambda: server.open_requests() == 0)


@pytest.mark.slow
def test_a_batch_or_context_that_does_not_fit_is_refused(running):
    server = find_server(running.pids)
    with pytest.raises(NsyspipeError, match="at most 4 requests"):
        Load(server, batch=5)
    with pytest.raises(NsyspipeError, match="Lower --context"):
        Load(server, context=1 << 20)
    with pytest.raises(NsyspipeError, match=r"answered 400 .* 32768 tokens"), Load(server, context=40_000):
        pass
    with Load(server, batch=2, seconds=60), pytest.raises(NsyspipeError, match="only 2 of the 3"):
        Load(server, batch=3, context=8, stall_s=2).__enter__()
    wait_for(lambda: server.open_requests() == 0)


@pytest.mark.slow
def test_a_server_that_hangs_drops_requests_or_dies():
    with refserver("--admin-api-key", "admin") as running:
        server = find_server(running.pids)
        with Load(server, stall_s=2) as load:
            running.post("/faults", {"faults": ["freeze"]})
            with pytest.raises(NsyspipeError, match="no token came"):
                load.wait_steps(1000)
            with pytest.raises(NsyspipeError, match="gives no tokens"):
                check_tokens_flow(server, timeout_s=0.3)
            running.post("/pause_generation", key="admin")
            with pytest.raises(NsyspipeError, match="dropped a request"):
                load.wait_steps(1000)
        running.post("/faults")
        running.post("/continue_generation", key="admin")
        assert check_tokens_flow(server) > 0
        with Load(server) as load:
            os.kill(running.ranks[0], signal.SIGKILL)
            with pytest.raises(NsyspipeError, match=r"broke off|failed"):
                load.wait_steps(1000)


def test_a_load_waits_for_the_last_ones_requests_to_go(tmp_path):
    counts = [1]

    def loads(_):
        return {"loads": [{"num_running_reqs": counts.pop() if len(counts) > 1 else counts[0]}]}

    routes = models("sglang") | tokens() | {"GET /v1/loads": loads}
    with standing_in(tmp_path, routes, "sglang") as (server, _):
        with Load(server, batch=2):
            counts += [3] * 5
        with Load(server):
            assert counts == [1]


def test_a_speculative_step_is_a_chunk(tmp_path):
    routes = models("vllm") | tokens(per_chunk=(1, 4, 2, 3))
    with (
        standing_in(tmp_path, routes, "vllm", "serve", "m", "--spec-method", "mtp") as (server, _),
        Load(server, context=100) as load,
    ):
        measured = load.measure()
    assert measured.tokens_per_step == pytest.approx(2.5, abs=0.2)
    assert measured.step_ms == pytest.approx(measured.token_ms * measured.tokens_per_step)
    assert measured.context == 100


@pytest.mark.slow
def test_a_strict_server_that_ends_requests_early(tmp_path):
    stream = tokens(counted=False, most=30)["POST /v1/completions"]
    routes = {"POST /v1/completions": lambda body: (422, "unknown") if "ignore_eos" in body else stream(body)}
    with standing_in(tmp_path, models("x") | routes, "other") as (server, http), Load(server) as load:
        assert load.measure().step_ms > 3
        load.wait_steps(70)
    assert len(http.bodies("POST /v1/completions")) >= 5


def test_a_server_that_streams_nothing_is_not_hammered(tmp_path):
    with (
        standing_in(tmp_path, models("x") | tokens(most=1), "other") as (server, http),
        pytest.raises(NsyspipeError, match="ends each request at once"),
        Load(server),
    ):
        pass
    assert len(http.bodies("POST /v1/completions")) == 2


def test_requests_fit_the_context_and_share_no_prompt(tmp_path):
    with (
        standing_in(tmp_path, models("vllm", max_model_len=600) | tokens(), "vllm") as (server, http),
        Load(server, batch=2, context=400),
    ):
        _, first, second = http.bodies("POST /v1/completions")[:3]
    assert 100 < first["max_tokens"] < 200
    assert first["prompt"][:40] != second["prompt"][:40]


def completion(times, **fields):
    return Completion([(time, index + 1) for index, time in enumerate(times)], **fields)


def test_only_steps_in_which_every_stream_decodes_are_measured():
    steady = [completion([1, 2, 3, 4, 5, 6, 20, 21, 22, 23, 24])]
    renewed = [completion([1, 2, 3, 4, 5, 6], ended=True), completion([20, 21, 22, 23, 24])]
    assert pure_decode([steady], since=0) == Decoding(21, 8, 8)
    assert pure_decode([steady], since=0, until=6) == Decoding(3, 3, 3)
    assert pure_decode([steady, renewed], since=0) == Decoding(10, 10, 10)
    assert pure_decode([steady, renewed], since=5) == Decoding(6, 6, 6)
    assert pure_decode([steady, [renewed[0], Completion()]], since=0) == Decoding(6, 6, 6)
    assert pure_decode([steady, [Completion()]], since=0) == Decoding(0, 0, 0)


@pytest.mark.parametrize(
    ("server", "probe", "tokens_sent", "step_ms", "token_ms"),
    [
        ({"speculative": False}, {"counted": True}, 400, 2.5, 2.5),
        ({"speculative": True}, {"counted": True}, 400, 10, 2.5),
        (
            {"speculative": True, "flags": {"stream_interval": 4}},
            {"counted": True},
            400,
            None,
            2.5,
        ),
        ({}, {"counted": True}, 400, None, 2.5),
        ({}, {"counted": True}, 100, 10, 10),
        ({}, {"total_tokens": 16}, 100, 10, 10),
        ({}, {"total_tokens": 40}, 100, None, None),
    ],
)
def test_a_step_is_reported_only_when_the_stream_shows_it(server, probe, tokens_sent, step_ms, token_ms):
    measured = interpret(
        [Decoding(1.0, 100, tokens_sent)],
        Server(front_end=None, **server),
        completion(range(15), **probe),
        1,
        8,
    )
    assert (measured.step_ms, measured.token_ms) == (step_ms, token_ms)
    assert bool(measured.notes) == (step_ms is None)


@pytest.mark.parametrize(("speculative", "spread_ms"), [(False, 1), (True, 2)])
def test_the_spread_is_that_of_the_parts_means(speculative, spread_ms):
    parts = [Decoding(seconds, 50, 100) for seconds in (0.9, 1.0, 1.1)] + [Decoding(0, 0, 0)]
    measured = interpret(parts, Server(None, speculative=speculative), Completion(counted=True), 1, 8)
    assert measured.spread_ms == pytest.approx(spread_ms)


@pytest.mark.slow
def test_a_load_command_gets_the_address_and_its_failure_is_reported(running, tmp_path):
    log = tmp_path / "load.log"
    with load_command(
        find_server(running.pids), 'echo "$NSYSPIPE_URL $NSYSPIPE_MODEL"; exit 3', log
    ) as command:
        wait_for(lambda: not command.running)
        with pytest.raises(NsyspipeError, match="status 3"):
            command.check()
    assert log.read_text() == f"{running.url} nsyspipe-reference\n"
    assert log.stat().st_mode & 0o777 == 0o600


RUNS_A_COMMAND = """
import os, pathlib, sys
from nsyspipe.capture.server.discovery import find_server
from nsyspipe.capture.load.command import load_command
stubborn = "trap '' TERM; sleep 100 & echo $!; wait"
with load_command(find_server([os.getpid()]), stubborn, pathlib.Path(sys.argv[1])):
    sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.slow
def test_a_load_commands_children_end_with_the_capture(tmp_path, killed):
    log = tmp_path / "load.log"
    with subprocess.Popen([sys.executable, "-c", RUNS_A_COMMAND, log], stdin=subprocess.PIPE) as capture:
        child = int(wait_for(lambda: log.exists() and log.read_text()))
        wait_for(lambda: title(child) == "sleep")
        if killed:
            capture.kill()
    wait_for(lambda: not title(child), 30)
