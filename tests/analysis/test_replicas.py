"""Replicas, which may share nothing or run empty steps for shared experts, and other real layouts."""

import json
import shutil

import pytest

import nsyspipe
from tests.builder import ALL_REDUCE, ARGMAX, MS, TO_HOST, Model, Server, step, write_export
from tests.samples import TRACES, ids

pytestmark = pytest.mark.slow
DENSE = {
    "model_type": "llama", "num_hidden_layers": 12, "hidden_size": 1024, "intermediate_size": 4096,
    "num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 32000, "torch_dtype": "bfloat16",
}  # fmt: skip
MOE = DENSE | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


def capture(folder, ranks, tp=1, **keys):
    for number, rank in enumerate(ranks):
        rank.pid = 4000 + number
    write_export(folder / "trace.sqlite", ranks)
    if keys:
        listed = [{"rank": n, "pid": rank.pid, "replica": n // tp} for n, rank in enumerate(ranks)]
        manifest = {"schema": 1, "traces": ["trace.sqlite"], "ranks": listed, "tp": tp, "replicas": 2}
        (folder / "manifest.json").write_text(json.dumps(manifest | keys))
    return folder


def replica(tp=1, seed=0, waits_ms=0, late_ns=0):
    server, model = Server(tp, seed, jitter=0), Model(tp=tp > 1)
    server.host(late_ns)
    for _ in range(3):
        server.host(waits_ms * MS)
        step(server, model, "eager", prompt=300)
        for _ in range(12 if waits_ms else 150):
            step(server, model)
    return server


@pytest.mark.parametrize(("server", "flags"), [("sglang", {"dp_size": 2}), ("vllm", {"dp_size": 2})])
def test_one_replicas_wait_for_requests_is_no_stall_because_another_is_busy(tmp_path, server, flags):
    ranks = replica().ranks + replica(waits_ms=80).ranks
    keys = {"server": server, "flags": flags, "own_load": False, "model_config": DENSE}
    result = nsyspipe.attribute(capture(tmp_path, ranks, **keys), bandwidth=3000).to_dict()
    busy, waiting = result["ranks"]
    assert waiting["step_ms"] == pytest.approx(busy["step_ms"], rel=0.05)
    assert "prefill_interference" not in ids(result["findings"])


def test_replicas_that_happen_to_run_in_step_do_not_wait_for_each_other(tmp_path):
    ranks = []
    for late_ns in (0, 6000):
        server, model = Server(2, jitter=0), Model(tp=True)
        server.random.randint = lambda least, _: least
        server.host(late_ns)
        for _ in range(30):
            step(server, model)
        ranks += server.ranks
    result = nsyspipe.attribute(capture(tmp_path, ranks, tp=2, server="sglang", flags={"dp_size": 2}))
    assert result.to_dict()["ledger"]["comm_wait"] == 0


@pytest.mark.parametrize("tp", [1, 2])
def test_without_a_manifest_ranks_that_never_meet_are_no_tensor_parallel_group(tmp_path, tp):
    ranks = replica(tp).ranks + replica(tp, seed=1, late_ns=MS // 3).ranks
    (model := tmp_path / "config.json").write_text(json.dumps(DENSE))
    result = nsyspipe.attribute(capture(tmp_path, ranks) / "trace.sqlite", model=model, bandwidth=3000)
    assert result.to_dict()["floor"]["tp"] == tp


def with_an_idle_rank(lacks, title=None):
    """Rank 1 joins the collectives, with short kernels, and without those that have one of these words."""
    server, model = Server(2, title=title), Model(tp=True)
    run = server._run
    server._run = lambda op, node, _: run(
        op, node, lambda rank, op: 0.3 if rank and op.name != ALL_REDUCE else 1
    )
    for _ in range(30):
        step(server, model, batch=4)
    idle = server.ranks[1]
    idle.ops = [op for op in idle.ops if not any(word in op[2] for word in lacks)]
    kept = {op[5] for op in idle.ops}
    idle.calls = [call for call in idle.calls if call[3] in kept or "Synchronize" in call[2]]
    return server.ranks


SAMPLING = (ARGMAX, "direct_copy", TO_HOST)


@pytest.mark.parametrize(
    ("lacks", "title", "keys", "is_idle"),
    [
        ((), None, {"server": "vllm", "flags": {"dp_size": 2}, "idle_ranks": [1]}, True),
        (("PagedKVCache", "reshape_and_cache", "Rotary", "kv_indices"), None, {}, True),
        (SAMPLING, "VLLM::EngineCor", {}, True),
        (SAMPLING, None, {}, False),  # an unknown server may sample on its first rank alone
        ((), "VLLM::EngineCor", {}, False),
    ],
)
def test_a_rank_without_requests_makes_no_straggler(tmp_path, lacks, title, keys, is_idle):
    result = nsyspipe.attribute(capture(tmp_path, with_an_idle_rank(lacks, title), **keys)).to_dict()
    assert ("straggler" in ids(result["findings"])) != is_idle
    assert ("idle_replicas" in ids(result["warnings"])) == is_idle
    if is_idle:
        assert result["ledger"] == result["ranks"][0]["ledger"]
        assert not {"imbalance", "ranks_without_steps"} & {*ids(result["findings"]), *ids(result["warnings"])}


@pytest.mark.parametrize(
    ("keys", "batch"),
    [
        ({"own_load": True, "batch": 4, "batch_per_replica": True}, 8),
        ({"own_load": False, "running_requests": 4.0}, 8),
        ({"own_load": False, "running_requests": 4.0, "idle_ranks": [1]}, 4),
    ],
)
def test_the_floor_of_shared_experts_counts_the_busy_replicas_requests(tmp_path, keys, batch):
    keys |= {"server": "vllm", "flags": {"dp_size": 2}, "model_config": MOE}
    result = nsyspipe.attribute(capture(tmp_path, with_an_idle_rank(()), **keys), bandwidth=3000).to_dict()
    assert (result["batch"], result["floor"]["batch"], result["floor"]["tp"]) == (4, batch, 1)


def real(name):
    return nsyspipe.attribute(TRACES / "layouts" / name).to_dict()


def test_real_replicas_have_the_floor_of_one():
    both, one = real("sglang_dp2"), real("sglang_dp2_idle")
    assert [rank["decode_steps"] for rank in both["ranks"]] == [18, 18]
    assert (both["batch"], both["floor"]["batch"], both["floor"]["tp"]) == (2, 2, 1)
    assert (one["batch"], one["floor"]["tp"]) == (1, 1)
    assert {"idle_replicas", "missing_ranks"} & set(ids(one["warnings"])) == {"idle_replicas"}


@pytest.mark.parametrize("with_manifest", [True, False])
def test_the_empty_steps_of_a_real_vllm_are_left_out(tmp_path, with_manifest):
    folder = TRACES / "layouts" / "vllm_dp2_experts_idle"
    result = nsyspipe.attribute(
        folder if with_manifest else shutil.copy(folder / "trace.sqlite.xz", tmp_path)
    )
    assert [rank.decode_steps for rank in result.document.ranks] == [7, 0]


def test_a_token_takes_a_step_of_each_micro_batch():
    result = real("vllm_pp2_busy")
    assert (result["batch"], result["measured_ms"]) == (1, pytest.approx(20.80 / 2, abs=0.01))
    assert {"micro_batches", "comm_wait_unknown"} & set(ids(result["warnings"])) == {"micro_batches"}


def test_a_real_hybrid_of_mamba_and_attention():
    result = real("vllm_mamba")
    assert (result["layers"], result["batch"], result["ledger"]["unexplained"]) == (8, 2, 0)
