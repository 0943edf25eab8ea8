"""The floor that `attribute` puts beside a trace, from the server's flags."""

import json
import shlex
import shutil
from dataclasses import replace

import msgspec
import pytest

import nsyspipe
from nsyspipe.analysis.expected_floor import expected_floor
from nsyspipe.capture.server.settings import keep, read_command_line
from nsyspipe.floor.result import TraceFloor
from nsyspipe.floor.roofline import floor
from nsyspipe.floor.serving import EXPERTS, Serving
from nsyspipe.servers import server_named
from tests import simulated_glm5
from tests.floor.configs import GLM5
from tests.samples import TRACES, ids

CAPTURES = sorted(path.parent for path in (TRACES / "servers").glob("*/manifest.json"))
ALL = EXPERTS | {"dense_weights", "head"}
DEFAULTS = {
    "sglang": Serving(spread=ALL),
    "vllm": Serving(spread=EXPERTS, default_state_dtype="bfloat16"),
    "trtllm": Serving(spread=EXPERTS, default_state_dtype="bfloat16"),
}


def attribute(tmp_path, name, flags=None, **keys):
    """A real capture, with a manifest that says something else."""
    folder = shutil.copytree(TRACES / "servers" / name, tmp_path / name, dirs_exist_ok=True)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["flags"] |= flags or {}
    (folder / "manifest.json").write_text(json.dumps(manifest | keys))
    return nsyspipe.attribute(folder).to_dict(), manifest["model_config"]


@pytest.mark.parametrize("capture", CAPTURES, ids=lambda path: path.name)
def test_no_real_server_beats_its_floor(capture):
    phase = "prefill" if capture.name == "vllm_saturated" else "decode"  # it has no decode step
    result = nsyspipe.attribute(capture, phase=phase).to_dict()
    least = result["floor"]
    assert 0 < least["floor_ms"] <= least["with_replication_ms"] < min(result["busy_ms"], result["min_ms"])
    assert all(result["blocks"][block] > ms for block, ms in least["blocks_with_replication"].items())
    assert "below_floor" not in ids(result["findings"])


@pytest.mark.parametrize(
    ("server", "command", "expected"),
    [
        ("vllm", "-q fp8 --kv-cache-dtype auto -pp 2", {"quantization": "fp8", "pp": 2}),
        ("vllm", "-tp 2 -dp 8 -ep -dcp 2", {"tp": 2, "dp": 8, "dcp": 2}),
        (
            "vllm",
            """-sc '{"method": "mtp", "num_speculative_tokens": 2}'""",
            {"draft_tokens": 2, "mtp_passes": 2},
        ),
        ("vllm", "--spec-method ngram --spec-tokens 5", {"draft_tokens": None}),
        ("vllm", "--mamba-ssm-cache-dtype float32", {"state_dtype": "float32"}),
        (
            "vllm",
            """--hf-overrides '{"num_hidden_layers": 4, "token": "secret"}'""",
            {"overrides": {"num_hidden_layers": 4}},
        ),
        ("sglang", "--tp 8 --dp 2", {"tp": 8}),
        ("sglang", "--tp 8 --dp 4 --enable-dp-attention", {"tp": 2, "dp": 4}),
        (
            "sglang",
            "--tp 8 --attn-dp-size 8 --moe-dense-tp-size 1 --enable-dp-lm-head",
            {"dp": 8, "spread": EXPERTS},
        ),
        ("sglang", "--speculative-algorithm EAGLE --speculative-num-draft-tokens 4", {"draft_tokens": 3}),
        (
            "sglang",
            "--speculative-algorithm NEXTN --speculative-num-steps 3",
            {"draft_tokens": None, "mtp_passes": 3},
        ),
        ("sglang", "--speculative-algorithm EAGLE", {"draft_tokens": None}),
        (
            "sglang",
            """--json-model-override-args '{"text_config": {"index_topk": 512}}'""",
            {"overrides": {"text_config": {"index_topk": 512}}},
        ),
        ("trtllm", "--tp_size 4 --enable_attention_dp", {"dp": 4}),
        ("trtllm", "--kv_cache_config.dtype fp8", {"kv_cache_dtype": "fp8"}),
    ],
)
def test_flags(server, command, expected):
    kind = server_named(server)
    flags = keep(read_command_line(shlex.split(command), kind))
    assert kind.serving(flags) == replace(DEFAULTS[server], **expected)


def test_quantisation_at_loading(tmp_path):
    result, _ = attribute(tmp_path, "vllm_dense", {"quantization": "fp8"})
    assert result["floor"]["floor_ms"] == pytest.approx(0.92, abs=0.01)


@pytest.mark.parametrize(("flags", "warns"), [({}, True), ({"pp_size": 2}, False)])
def test_a_pipeline_stage_has_its_share_of_the_layers(tmp_path, flags, warns):
    result, _ = attribute(tmp_path, "vllm_dense", flags | {"hf_overrides.num_hidden_layers": 72})
    assert ("floor_mismatch" in ids(result["warnings"])) == warns
    assert result["floor"]["floor_ms"] == pytest.approx(3.19 if warns else 3.19 / 2, abs=0.01)


@pytest.mark.parametrize(("counted", "batch"), [(None, 1), (1.0, 8)])
def test_other_replicas_count_as_busy_only_on_evidence(tmp_path, counted, batch):
    flags = {"dp_size": 8, "enable_expert_parallel": True}
    result, config = attribute(tmp_path, "vllm_moe", flags, running_requests=counted)
    least, serving = result["floor"], Serving(dp=8, spread=EXPERTS)
    expected = floor(config, serving, bytes_per_second=least["bytes_per_second"], batch=batch, context=130)
    assert (least["batch"], least["floor_ms"]) == (batch, pytest.approx(expected.floor_ms))


def test_what_is_not_known_is_the_least_that_it_can_be(tmp_path):
    result, _ = attribute(tmp_path, "vllm_dense", {"spec_method": "ngram"}, batch=None, context=None)
    assert (result["floor"]["context"], result["floor"]["tokens"]) == (1, 1)
    assert {"context", "draft_tokens"} <= set(result["floor"]["assumed"])


@pytest.mark.parametrize(
    ("keys", "options", "found"),
    [
        ({}, {}, True),
        ({"model_type": "new"}, {}, False),
        ({"num_hidden_layers": 40}, {}, False),
        ({}, {"gpu": "new", "bandwidth": 1e5, "batch": 16}, True),
        ({}, {"gpu": "new", "bandwidth": 1e5, "batch": 512}, False),
    ],
)
def test_no_finding_rests_on_a_doubtful_floor(tmp_path, keys, options, found):
    trace = simulated_glm5.simulate(steps=4)[0].write(tmp_path / "t.sqlite")
    shutil.copy(GLM5 / "hf_quant_config.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((GLM5 / "config.json").read_text()) | keys))
    result = nsyspipe.attribute(
        trace, model=tmp_path, **{"gpu": "RTX PRO 6000", "batch": 1} | options
    ).to_dict()
    assert ("below_floor" in ids(result["findings"])) == found


@pytest.mark.parametrize(
    ("tokens", "options", "expected"),
    [
        (2048.0, {}, (1, 1, 2048, ["batch", "context"])),
        (2048.0, {"context": 500}, (4, 500, 2048, ["cached_tokens"])),
        (2048.0, {"context": 9000}, (1, 2048, 2048, ["context", "cached_tokens"])),
        (None, {"context": 500, "batch": 2}, (2, 500, 1000, ["cached_tokens"])),
        (None, {}, (1, 1, 1, ["batch", "context", "tokens"])),
    ],
)
def test_the_floor_of_a_traced_prefill(monkeypatch, tokens, options, expected):
    def as_prefill(trace, manifest, options, result):
        prefill = msgspec.structs.replace(result, phase="prefill", batch=None, tokens=tokens)
        return expected_floor(trace, manifest, options, prefill)

    monkeypatch.setattr("nsyspipe.analysis.pipeline.expected_floor", as_prefill)
    least = nsyspipe.attribute(TRACES / "servers/vllm_dense", **options).to_dict()["floor"]
    assert least["phase"] == "prefill"
    assert (least["batch"], least["context"], least["tokens"], least["assumed"]) == expected


def test_a_saved_floor_without_the_later_keys_opens():
    saved = nsyspipe.attribute(TRACES / "servers/vllm_dense").to_dict()["floor"]
    for key in ("generic", "flops_per_second", "phase", "dp", "pp", "tokens", "memory_bytes", "fits"):
        del saved[key]
    for part in saved["parts"]:
        del part["flops"], part["arithmetic_ms"]
    assert msgspec.convert(saved, TraceFloor).floor_ms == saved["floor_ms"]


def bare(tmp_path, capture, **options):
    """A real capture's trace, with its model but without its manifest."""
    config = tmp_path / "model.json"
    config.write_text(
        json.dumps(json.loads((TRACES / capture / "manifest.json").read_text())["model_config"])
    )
    trace = shutil.copy(next((TRACES / capture).glob("trace.*")), tmp_path)
    return nsyspipe.attribute(trace, model=config, **options).to_dict()


@pytest.mark.parametrize(
    ("capture", "options", "assumed"),
    [
        ("servers/sglang_tp2", {}, ["context"]),
        ("layouts/vllm_dp2_experts_idle", {}, ["context", "tp"]),
        ("layouts/vllm_dp2_experts_idle", {"tp": 1}, ["context"]),
        ("servers/sglang_eagle", {"batch": 1}, ["context", "draft_tokens"]),
    ],
)
def test_what_a_bare_trace_does_not_show_is_assumed(tmp_path, capture, options, assumed):
    result = bare(tmp_path, capture, **options)
    assert result["floor"]["assumed"] == assumed
    assert ("floor_assumed" in ids(result["warnings"])) == ("tp" in assumed)


@pytest.mark.parametrize("capture", ["layouts/vllm_prefill_chunks", "layouts/sglang_prefill_chunks"])
def test_neither_a_chunks_prefix_nor_an_interruption_makes_a_kernel_slow(tmp_path, capture):
    """Another process took turns of 3 ms on the card, and only the manifest says so."""
    result = bare(tmp_path, capture, phase="prefill", context=8192)
    assert any(
        each["role"].endswith("proj") and each["ms"] > 4 * each["floor_ms"] for each in result["operators"]
    )
    assert "below_floor" not in ids(result["findings"])


def test_replicas_that_were_not_recorded_leave_the_experts_batch_open(tmp_path):
    result, _ = attribute(tmp_path, "vllm_moe", {"dp_size": 8}, batch=None, context=None)
    assert "batch" in result["floor"]["assumed"]


def test_a_product_that_beats_its_floor_shows_that_the_floor_is_wrong(tmp_path):
    assert ids(bare(tmp_path, "servers/vllm_fp8")["warnings"]) == ["floor_mismatch"]
    assert not bare(tmp_path, "servers/vllm_dense")["warnings"]


def test_a_generic_floor_says_so(tmp_path):
    result, _ = attribute(tmp_path, "vllm_dense", {"hf_overrides.model_type": "new"})
    assert ids(result["warnings"]) == ["floor_assumed"]


def test_a_healthy_servers_prefills_are_not_below_the_floor():
    result = nsyspipe.attribute(TRACES / "servers/sglang_mixed", phase="prefill").to_dict()
    assert result["floor"]["tokens"] == 256
    assert "below_floor" not in ids(result["findings"])
