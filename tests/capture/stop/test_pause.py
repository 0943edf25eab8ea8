import os
import signal
import subprocess
import sys

import pytest

from nsyspipe.capture.load.health import check_tokens_flow
from nsyspipe.capture.load.steady import Load
from nsyspipe.capture.server.discovery import find_server
from nsyspipe.capture.stop import pause
from nsyspipe.capture.stop.pause import paused
from nsyspipe.errors import NsyspipeError
from tests.capture.scripted import models, program, scripted
from tests.refserver.running import process_tree, refserver, wait_for

pytestmark = pytest.mark.slow

VLLM_PAUSE = "POST /pause?mode=keep&clear_cache=false"


@pytest.fixture(scope="module")
def running():
    with refserver("--tp", 2, "--admin-api-key", "admin") as server:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setenv("NSYSPIPE_ADMIN_KEY", "admin")
    return find_server(running.pids)


def assert_paused(server):
    with pytest.raises(NsyspipeError, match="did not answer"):
        check_tokens_flow(server, timeout_s=0.5)


def test_a_pause_keeps_requests_and_ends_after_an_error(server):
    assert server.pause_refusal() is None
    with Load(server) as load:
        with pytest.raises(LookupError), paused(server):
            assert_paused(server)
            raise LookupError
        load.wait_steps(20)


def test_a_pause_ends_at_its_limit(server):
    with paused(server, limit_s=0.2, settle_s=0):
        assert check_tokens_flow(server) > 0


PAUSES = """
import sys, time
from nsyspipe.capture.server.discovery import find_server
from nsyspipe.capture.stop.pause import paused
with paused(find_server(list(map(int, sys.argv[1:]))), limit_s=200, settle_s=0.1):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("victim", "ending"),
    [
        ("capture", signal.SIGKILL),
        ("capture", signal.SIGHUP),
        ("capture", signal.SIGINT),
        ("watchdog", signal.SIGTERM),
        ("watchdog", signal.SIGKILL),
    ],
)
def test_a_pause_is_released_however_the_capture_ends(running, server, victim, ending):
    command = [sys.executable, "-c", PAUSES, *map(str, running.pids)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, start_new_session=True, **pipes) as capture:
        capture.stdout.readline()
        assert_paused(server)
        if victim == "capture":
            os.killpg(capture.pid, ending)
        else:
            os.kill(process_tree(capture.pid)[1], ending)
        capture.communicate()
    assert check_tokens_flow(server) > 0


def test_locked_routes_are_found_without_pausing(running):
    assert "Set NSYSPIPE_ADMIN_KEY" in find_server(running.pids).pause_refusal()
    with refserver() as locked, pytest.raises(NsyspipeError, match="started with --admin-api-key"):
        paused(find_server(locked.pids)).__enter__()


def vllm(version="0.35.0", **routes):
    usual = {"GET /is_paused": {"is_paused": False}, VLLM_PAUSE: {}, "POST /resume": {}}
    return models("vllm") | {"GET /version": {"version": version}} | usual | routes


@pytest.mark.parametrize(
    ("routes", "refusal"),
    [
        (vllm("0.12.0"), "may drop requests"),
        (vllm("dev"), "may drop requests"),
        (vllm(**{"GET /is_paused": (404, "")}), "VLLM_SERVER_DEV_MODE"),
        (vllm(**{"GET /is_paused": {"is_paused": True}}), "someone else"),
        (models("tensorrt_llm"), "only SGLang and vLLM"),
    ],
)
def test_no_pause_is_sent_that_could_do_harm(tmp_path, routes, refusal):
    with (
        scripted(routes) as http,
        program(tmp_path, "other") as process,
        pytest.raises(NsyspipeError, match=refusal),
    ):
        paused(find_server([process.pid], http.url)).__enter__()
    assert all(route.startswith("GET") for route, _, _ in http.received)


def test_a_resume_that_fails_is_retried_and_then_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(pause, "RESUME_ATTEMPTS", 2)
    with (
        scripted(vllm(**{"POST /resume": (500, "no")})) as http,
        program(tmp_path, "vllm") as process,
        pytest.raises(NsyspipeError, match=f"(?s)still be paused.*POST {http.url}/resume"),
        paused(find_server([process.pid], http.url), settle_s=0),
    ):
        wait_for(lambda: http.bodies(VLLM_PAUSE))
    assert len(http.bodies("POST /resume")) == 2
