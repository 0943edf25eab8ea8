"""Replicas, small caches, prefills, sweeps and further nodes, on the reference server and scripted ones."""

import json
import time

import pytest

from nsyspipe.capture.load.health import check_tokens_flow
from nsyspipe.capture.load.prefill import PrefillLoad
from nsyspipe.capture.load.steady import Load
from nsyspipe.capture.preflight.target_checks import check_for_nsys
from nsyspipe.capture.server.discovery import find_server
from nsyspipe.capture.target import find_target, health
from nsyspipe.capture.tree import find_tree
from nsyspipe.errors import NsyspipeError
from tests.capture.rig import NSYSPIPE, manifest_of, outside_client
from tests.capture.scripted import models, program, scripted, tokens
from tests.capture.test_processes import SGLANG, leaves, tree
from tests.refserver.running import refserver

pytestmark = pytest.mark.slow
COMPLETIONS = "POST /v1/completions"


@pytest.fixture(scope="module")
def replicated():
    with refserver("--dp-size", 2, "--tp", 2, "--admin-api-key", "admin") as running:
        yield running


@pytest.fixture
def via_torch(cli_process, tmp_path, monkeypatch):
    monkeypatch.setenv("NSYSPIPE_ADMIN_KEY", "admin")

    def capture(server, *flags):
        common = ("--pid", server.pid, "--via", "torch", "--no-sampling", "--json", "-o", tmp_path / "out")
        return cli_process("capture", *common, *flags)

    return capture


def running_on_each(running):
    return [load["num_running_reqs"] for load in running.get("/v1/loads")[1]["loads"]]


def test_every_replica_gets_the_batch_whatever_its_turn(replicated):
    server = find_server(replicated.pids)
    with outside_client(replicated):
        others = running_on_each(replicated)
        with Load(server, batch=3):
            assert running_on_each(replicated) == [3 + each for each in others]


def test_a_capture_of_replicas_has_the_batch_and_the_floor_of_one(replicated, via_torch, tmp_path):
    ran = via_torch(replicated, "--batch", 2, "--steps", 12)
    assert ran.returncode == 0, ran.stderr
    result, manifest = json.loads(ran.stdout), manifest_of(tmp_path / "out")
    assert [rank["replica"] for rank in manifest["ranks"]] == [0, 0, 1, 1]
    assert (manifest["replicas"], manifest["tp"], manifest["batch"], manifest["idle_ranks"]) == (2, 2, 2, [])
    assert (len(result["ranks"]), result["batch"]) == (4, 2)


def test_a_replica_that_other_peoples_traffic_leaves_idle_is_no_failure(rig, tmp_path):
    with refserver("--dp-size", 2, prefix=[*NSYSPIPE, "launch", "--"], env=rig.env) as server:
        with outside_client(server):
            busy = running_on_each(server).index(1)
            rig.plant_kernels([server.ranks[busy]])
            ran = rig.capture(server.pid, tmp_path / "theirs", "--no-load", "--seconds", "0.3", "--json")
        assert ran.returncode == 0, ran.stderr
        assert manifest_of(tmp_path / "theirs")["idle_ranks"] == [1 - busy]
        assert "missing_ranks" not in [warning["id"] for warning in json.loads(ran.stdout)["warnings"]]
        # Our own requests reach it, so then its kernels have been lost.
        ran = rig.capture(server.pid, tmp_path / "ours")
    assert (ran.returncode, f"rank {1 - busy} (pid" in ran.stderr) == (2, True)


def test_the_servers_own_profiler_takes_an_idle_replica_too(replicated, via_torch, tmp_path):
    with outside_client(replicated):
        idle = running_on_each(replicated).index(0)
        ran = via_torch(replicated, "--no-load", "--steps", 12)
    assert ran.returncode == 0, ran.stderr
    assert manifest_of(tmp_path / "out")["idle_ranks"] == [2 * idle, 2 * idle + 1]
    warnings = {warning["id"] for warning in json.loads(ran.stdout)["warnings"]}
    assert ("idle_replicas" in warnings, "missing_ranks" in warnings) == (True, False)


def test_a_batch_runs_in_a_cache_that_is_just_large_enough():
    with refserver("--max-total-tokens", 16 * 260, "--step-ms", 3) as running:
        server = find_server(running.pids)
        with Load(server, batch=16, seconds=2, stall_s=5) as load:
            assert load.measure().batch == 16
        with pytest.raises(NsyspipeError, match="cache of 4160 tokens"):
            Load(server, batch=16, context=256)


def test_requests_ask_for_the_window_and_no_minute_more(tmp_path):
    with scripted(models("sglang") | tokens()) as http, program(tmp_path, "sglang") as process:
        load = Load(find_server([process.pid], http.url), batch=2, steps=50)
        with load:
            pass
    assert 50 < http.bodies(COMPLETIONS)[-1]["max_tokens"] < 50 + 0.6 / 0.004 + 20


def test_requests_that_take_turns_are_refused_without_a_long_wait():
    with refserver("--max-total-tokens", 300, "--step-ms", 2) as running:
        server = find_server(running.pids)
        server.cache_tokens = None
        with pytest.raises(NsyspipeError, match="only 1 of the 2"), Load(server, batch=2, stall_s=3600):
            pass


def test_the_health_check_repeats_the_loads_first_request(tmp_path):
    with scripted(models("vllm") | tokens()) as http, program(tmp_path, "vllm") as process:
        server = find_server([process.pid], http.url)
        with Load(server):
            pass
        check_tokens_flow(server)
    first, *_, last = http.bodies(COMPLETIONS)
    assert (last, last["temperature"]) == (first, 0)


@pytest.mark.parametrize("moves", [True, False])
def test_under_other_peoples_traffic_the_health_check_sends_nothing(tmp_path, moves):
    def loads(_):
        moments = [time.monotonic() if moves else 1] * 6
        return {"loads": [{"num_running_reqs": 2, "decode_moments": moments, "total_prefill_busy_us": 0}]}

    with (
        scripted(models("sglang") | {"GET /v1/loads": loads}) as http,
        program(tmp_path, "sglang") as process,
    ):
        server = find_server([process.pid], http.url)
        http.received.clear()
        if moves:
            assert check_tokens_flow(server) > 0
        else:
            with pytest.raises(NsyspipeError, match="gives no tokens"):
                check_tokens_flow(server, timeout_s=0.3)
    assert {route for route, _, _ in http.received} == {"GET /v1/loads"}


FURTHER_NODE = """
import http.server, sys, threading
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path.startswith("/health") else 404)
        self.end_headers()
threading.Thread(target=http.server.HTTPServer(("127.0.0.1", 0), Health).serve_forever, daemon=True).start()
"""


def test_a_further_node_is_loaded_and_checked_through_the_first(tmp_path):
    flags = ("--model-path", "m", "--tp", 16, "--nnodes", 2, "--node-rank", 1, "--config", "gone.yaml")
    first = models("sglang") | tokens() | {"GET /server_info": {"tp_size": 16, "node_rank": 0}}
    with program(tmp_path, "sglang", "serve", *flags, code=FURTHER_NODE) as node, scripted(first) as http:
        alone = find_server([node.pid])
        assert (alone.control, check_tokens_flow(alone)) == (None, None)
        with pytest.raises(NsyspipeError, match="first node's address with --url"):
            Load(alone)
        server = find_server([node.pid], http.url)
        with Load(server):
            assert (server.control.url, server.flags["node_rank"]) == (http.url, 1)
        assert check_tokens_flow(server) > 0


def test_a_further_node_is_not_called_unwell():
    with tree(f"{SGLANG} --node-rank 1", leaves("sglang::scheduler_TP8")) as pids:
        assert health(find_target(find_tree(pids["sglang::scheduler_TP8"]), None))[0]


def test_an_engine_without_a_cuda_context_is_never_attached():
    with tree("vllm serve", leaves("VLLM::EngineCore")) as pids:
        found = check_for_nsys(find_target(find_tree(pids["vllm serve"]), None), for_load=False)
    assert (found[-1].name, found[-1].status) == ("ranks", "failed")


def test_a_prefill_capture_has_the_time_to_first_token_and_no_decode_step(replicated, via_torch, tmp_path):
    ran = via_torch(replicated, "--phase", "prefill", "--context", "8k", "--steps", 6)
    assert ran.returncode == 0, ran.stderr
    result, manifest = json.loads(ran.stdout), manifest_of(tmp_path / "out")
    assert (manifest["phase"], manifest["context"], manifest["prefill_tokens"]) == ("prefill", 8192, 8192)
    assert manifest["measured_ttft_ms"] > 5
    assert (manifest["measured_ms"], result["phase"], result["steps"]["decode"]) == (None, "prefill", 0)
    assert result["step_ms"] < 25, "the rests between prompts were counted"


@pytest.mark.parametrize("takes_ids", [True, False])
def test_no_prompt_of_a_prefill_load_can_come_from_the_prefix_cache(tmp_path, takes_ids):
    def answer(body):
        prompt = body["prompt"]
        if isinstance(prompt, list) and not takes_ids:
            return 400, "prompt must be a string"
        usage = {"prompt_tokens": len(prompt) if isinstance(prompt, list) else 2 * len(prompt.split())}
        time.sleep(0.02)
        return (event for event in [{"choices": [{"finish_reason": "length"}], "usage": usage}])

    with scripted(models("x") | {COMPLETIONS: answer}) as http, program(tmp_path, "other") as process:
        server = find_server([process.pid], http.url)
        with PrefillLoad(server, batch=2, context=600) as load:
            measured = load.measure(0)
    starts = [str(body["prompt"][:60]) for body in http.bodies(COMPLETIONS)[1:]]
    assert len(set(starts)) == len(starts) >= 8
    assert (measured.context, measured.step_ms, measured.prefill.ttft_ms >= 20) == (600, None, True)


def test_a_sweep_is_one_capture_for_each_point(replicated, via_torch, tmp_path):
    ran = via_torch(replicated, "--batch", "4,1,4", "--context", "64, 1k", "--steps", 8)
    assert ran.returncode == 0, ran.stderr
    found = {folder.name: manifest_of(folder) for folder in (tmp_path / "out").iterdir()}
    assert {name: (each["running_requests"], each["context"]) for name, each in found.items()} == {
        f"batch-{batch}-context-{context}": (batch, context) for batch in (1, 4) for context in (64, 1024)
    }


def test_a_sweep_that_cannot_fit_records_nothing(replicated, via_torch, tmp_path):
    ran = via_torch(replicated, "--batch", "1,8,32")
    assert (ran.returncode, "at most 16 requests" in ran.stderr, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("batch", ["1,,2", "0", "1,x", "", ",".join(map(str, range(1, 40)))])
def test_a_bad_list_gets_one_message(cli, tmp_path, batch):
    ran = cli("capture", "--pid", 4194999, "--batch", batch, cwd=tmp_path)
    assert (ran.returncode, ran.stderr.count("\n"), "no process" in ran.stderr) == (2, 1, False)
