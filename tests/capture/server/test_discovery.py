import json
import pickle
import shlex

import pytest

from nsyspipe.capture.load.health import check_tokens_flow
from nsyspipe.capture.load.steady import Load
from nsyspipe.capture.processes import Process
from nsyspipe.capture.server.client import base_url
from nsyspipe.capture.server.discovery import find_server
from nsyspipe.errors import NsyspipeError
from tests.capture.scripted import models, program, scripted, tokens
from tests.refserver.running import refserver


@pytest.mark.slow
def test_the_reference_server_is_described_without_its_keys(monkeypatch):
    with refserver("--tp", 2, "--api-key", "user-secret", "--admin-api-key", "admin-secret") as running:
        with pytest.raises(NsyspipeError, match="Set NSYSPIPE_API_KEY"):
            find_server(running.pids).require_load()
        assert check_tokens_flow(find_server(running.pids)) > 0
        monkeypatch.setenv("NSYSPIPE_API_KEY", "wrong")
        with pytest.raises(NsyspipeError, match="Correct NSYSPIPE_API_KEY"):
            find_server(running.pids).require_load()
        monkeypatch.setenv("NSYSPIPE_API_KEY", "user-secret\r\n")
        server = pickle.loads(pickle.dumps(find_server(running.pids)))
        assert server.open_requests() == 0
    assert (server.type.name, server.url, server.tp, server.notes) == ("sglang", running.url, 2, [])
    assert (server.model, server.model_config["model_type"]) == ("nsyspipe-reference", "qwen2_moe")
    assert server.version.startswith("1.0.1")
    assert server.flags["max_running_requests"] == 16
    assert "secret" not in repr(server) + json.dumps(server.flags)


@pytest.mark.parametrize(
    ("command", "kind", "is_worker"),
    [
        ("python3 -u -m sglang.launch_server --model x", "sglang", False),
        ("/v/bin/python3.12 /v/bin/sglang serve --model-path x", "sglang", False),
        ("'sglang::scheduler_DP0_TP3_EP3   '", "sglang", True),
        ("sglang::detokenizer", "sglang", False),
        ("/v/bin/python -X faulthandler /v/bin/vllm serve x", "vllm", False),
        ("python -m vllm.entrypoints.openai.api_server", "vllm", False),
        ("VLLM::Worker_TP3", "vllm", True),
        ("prod::EngineCore_DP0", "vllm", True),
        ("VLLM::APIServer_0", "vllm", False),
        ("/usr/bin/python /usr/local/bin/trtllm-serve x", "trtllm", False),
        ("python -m mpi4py.futures.server", None, True),
        ("python -c 'from multiprocessing.spawn import spawn_main'", None, True),
        ("python train.py --model /models/vllm", None, False),
        ("bash -c 'vllm serve x'", None, False),
        ("python", None, False),
    ],
)
def test_processes_are_told_apart(command, kind, is_worker):
    process = Process(1, 0, 0, 0, tuple(shlex.split(command)))
    assert (process.title.server.name, process.is_worker) == (kind, is_worker)


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "http://localhost:8000"),
        (" http://h:1/v1/ ", "http://h:1"),
        ("https://h/llm/v1/chat/completions", "https://h/llm"),
        ("http://[::1]:9/", "http://[::1]:9"),
    ],
)
def test_addresses_as_people_type_them(typed, url):
    assert base_url(typed) == url


@pytest.mark.parametrize(
    "typed", ["", "ftp://h", "h:port", "h:99999", "http://", "h x", "a..b", "[::1", "http://me:secret@h"]
)
def test_bad_addresses_are_refused_and_not_echoed(typed):
    with pytest.raises(NsyspipeError, match="--url") as raised:
        base_url(typed)
    assert "secret" not in str(raised.value)


def test_vllm_with_a_model_in_the_hub_cache(tmp_path):
    repository = tmp_path / "home/hub/models--org--m"
    (repository / "snapshots/abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    (repository / "snapshots/abc/config.json").write_text('{"model_type": "llama"}')
    (repository / "snapshots/abc/hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "NVFP4"}}'
    )
    metrics = (
        '# HELP vllm:num_requests_running 9\nvllm:num_requests_running{engine="0"} 2.0\n'
        'vllm:num_requests_running{engine="1"} 1.0\nvllm:num_requests_waiting{engine="0"} 4.0\n'
        'vllm:num_requests_waiting_by_reason{reason="capacity"} 4.0\nvllm:spec_decode_num_drafts_total 0.0\n'
    )
    routes = models("vllm", "alias", root="org/m", max_model_len=4096)
    routes |= {"GET /version": {"version": "0.35.0"}, "GET /metrics": metrics}
    environment = {"HF_HOME": str(tmp_path / "home")}
    with (
        scripted(routes) as http,
        program(tmp_path, "vllm", "serve", "--config", "c.yaml", env=environment) as p,
    ):
        server = find_server([p.pid], http.url)
        assert server.open_requests() == 7
    assert (server.type.name, server.version, server.model, server.tp) == ("vllm", "0.35.0", "alias", None)
    assert (server.speculative, server.context_length) == (True, 4096)
    assert server.model_config["quantization_config"]["quant_algo"] == "NVFP4"
    assert "YAML" in server.notes[0]


def test_tensorrt_llms_metrics_are_left_to_their_owner(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text('{"max_position_embeddings": 512}')
    with (
        scripted(models("tensorrt_llm") | {"GET /version": {"version": "1.2.1"}}) as http,
        program(tmp_path, "trtllm-serve", "m", "--tp_size", 4, cwd=tmp_path) as process,
    ):
        server = find_server([process.pid], http.url)
        assert server.open_requests() is None
    assert (server.type.name, server.version, server.tp, server.context_length) == ("trtllm", "1.2.1", 4, 512)
    assert http.bodies("GET /metrics") == []


@pytest.mark.slow
def test_a_decode_node_is_loaded_through_its_router_and_controlled_directly():
    with (
        refserver("--disaggregation-mode", "decode") as node,
        scripted(models("router") | tokens()) as router,
    ):
        alone = find_server(node.pids)
        assert alone.decode_node
        with pytest.raises(NsyspipeError, match="router's address with --url"):
            Load(alone)
        assert check_tokens_flow(alone) > 0
        for own_name in ("localhost", "127.0.0.1", "0.0.0.0"):
            with pytest.raises(NsyspipeError, match="router's address with --url"):
                find_server(node.pids, f"{own_name}:{node.port}/v1").require_load()
        with (
            refserver("--disaggregation-mode", "decode") as another_node,
            pytest.raises(NsyspipeError, match="This is a decode node"),
            Load(find_server(node.pids, another_node.url)),
        ):
            pass
        routed = find_server(node.pids, router.url)
        with Load(routed) as load:
            load.wait_steps(3)
        assert (routed.url, routed.control.url, routed.open_requests()) == (router.url, node.url, 0)


LISTENERS = """
import select, socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range({count})]
print(flush=True)
input()
print(select.select(sockets, [], [], 0)[0])
"""


@pytest.mark.parametrize(("name", "count"), [("sglang::scheduler_TP0", 1), ("train.py", 2), ("vllm", 1)])
def test_ports_that_may_not_be_http_get_no_request(tmp_path, name, count):
    code = LISTENERS.format(count=count)
    with program(tmp_path, name, code=code) as process:
        assert len(Process(process.pid, 0, 0, 0, ()).listening()) == count
        server = find_server([process.pid])
        assert process.communicate(b"\n\n")[0].split() == [b"[]"]
    with pytest.raises(NsyspipeError, match="no HTTP port was found"):
        server.require_load()


def test_keys_pass_no_proxy_follow_no_redirect_and_are_not_echoed(monkeypatch, tmp_path):
    monkeypatch.setenv("NSYSPIPE_API_KEY", "secret")
    with scripted({}) as elsewhere, program(tmp_path, "other") as process:
        for variable in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(variable, elsewhere.url)
        for reply, message in [((307, elsewhere.url), "redirect"), ((500, "bad: Bearer secret"), r"\[key\]")]:
            with scripted({"GET /v1/models": reply}) as http, pytest.raises(NsyspipeError, match=message):
                find_server([process.pid], http.url).require_load()
            assert http.received[0][2] == "Bearer secret"
    assert elsewhere.received == []


@pytest.mark.parametrize(
    "reply",
    [
        "<html>",
        "[]",
        {"data": 3},
        {"data": [{"id": 3}]},
        {"data": [{"id": "a"}, {"id": "b"}]},
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_another_programs_answers_are_no_crash(tmp_path, reply):
    with scripted({"GET /v1/models": reply}) as http, program(tmp_path, "other") as process:
        server = find_server([process.pid], http.url)
    with pytest.raises(NsyspipeError, match="does not name one model"):
        server.require_load()


def test_a_process_that_is_gone(tmp_path):
    with program(tmp_path, "other") as process:
        pass
    with pytest.raises(NsyspipeError, match="has ended"):
        find_server([process.pid])


@pytest.mark.parametrize(
    ("command", "metrics", "speculative"),
    [
        (["vllm", "serve", "m"], "", False),
        (["vllm", "serve", "--config", "c.yaml"], "", None),
        (["vllm", "serve", "--config", "c.yaml"], "vllm:num_requests_running 0.0", False),
        (["vllm", "serve", "m", "--speculative-config.method=mtp"], "", True),
        (["wrapper.py"], "", None),
    ],
)
def test_speculation_is_ruled_out_only_on_evidence(tmp_path, command, metrics, speculative):
    with scripted(models("vllm") | {"GET /metrics": metrics}) as http, program(tmp_path, *command) as process:
        assert find_server([process.pid], http.url).speculative is speculative
