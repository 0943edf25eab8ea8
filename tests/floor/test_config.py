import contextlib
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nsyspipe
from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.architectures import ARCHITECTURES, describe
from nsyspipe.floor.config import read_config
from nsyspipe.floor.roofline import floor
from tests.floor.configs import DEEPSEEK_V4, GLM5, LLAMA_8B, QWEN3_30B


def test_a_folder_of_links_as_in_the_hugging_face_cache(tmp_path):
    (tmp_path / "snapshot").mkdir()
    for number, source in enumerate(GLM5.iterdir()):
        (tmp_path / str(number)).write_text(source.read_text(), encoding="utf-8-sig")
        (tmp_path / "snapshot" / source.name).symlink_to(tmp_path / str(number))
    config = read_config(tmp_path / "snapshot/config.json")
    assert config == read_config(GLM5)
    assert config["quantization_config"]["quant_algo"] == "NVFP4"


def test_an_id_in_the_hugging_face_cache(tmp_path, monkeypatch, cli):
    repository = tmp_path / "hub/models--nvidia--GLM-5.1-NVFP4"
    shutil.copytree(GLM5, repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    assert (
        cli("floor", "nvidia/GLM-5.1-NVFP4", "--gpu", "B200").stdout
        == cli("floor", GLM5, "--gpu", "B200").stdout
    )
    missing = cli("floor", "nvidia/other", "--gpu", "B200")
    assert (missing.returncode, str(tmp_path) in missing.stderr) == (2, True)


def test_another_models_export_is_not_applied(tmp_path):
    shutil.copy(GLM5 / "hf_quant_config.json", tmp_path)
    for name in ("llama.json", "config.json"):
        (tmp_path / name).write_text(json.dumps(LLAMA_8B))
    model = describe(read_config(tmp_path / "llama.json"))
    assert (model.layers, len(model.notes)) == (describe(LLAMA_8B).layers, 1)
    with pytest.raises(NsyspipeError, match="q_a_proj"):
        describe(read_config(tmp_path))


@pytest.mark.parametrize(
    ("config", "excluded", "weight", "cause"),
    [
        (LLAMA_8B, "model.layers.3.mlp.gate", "a.weight_scale", "mlp.gate"),
        (QWEN3_30B, "model.layers.0.linear_attn*", "a.weight_scale", "linear_attn"),
        (LLAMA_8B, "lm_head", "a.weight", "no quantised weights"),
        (QWEN3_30B, "model.layers.3.mlp.gate", "a.weight_scale", None),
        (LLAMA_8B, "*.mlp.gate", "a.weight_scale", None),
    ],
)
def test_an_export_must_fit_the_modules_and_the_weights(tmp_path, config, excluded, weight, cause):
    files = {
        "config.json": config,
        "hf_quant_config.json": {"quant_algo": "FP8", "exclude_modules": [excluded]},
        "model.safetensors.index.json": {"weight_map": {weight: "model-1.safetensors"}},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    if cause:
        with pytest.raises(NsyspipeError, match=cause):
            describe(read_config(tmp_path))
    else:
        assert describe(read_config(tmp_path)).layers[0].matrices[0].format.name == "fp8"


def test_mtp_passes_read_one_more_layer_and_the_head_each():
    plain, drafting = (nsyspipe.floor(GLM5, gpu="B200", draft_tokens=3, mtp=mtp) for mtp in (False, True))
    parts = {part["name"]: part["bytes"] for part in drafting["parts"]}
    # The checkpoint keeps that layer in BF16: attention, router, nine experts, and the joining matrix.
    layer = parts["attention_weights"] / 78 + 2 * 6144 * (256 + 9 * 3 * 2048 + 2 * 6144)
    assert parts["draft"] == pytest.approx(3 * (layer + parts["head"]), rel=1e-3)
    assert drafting["floor_ms"] - plain["floor_ms"] == pytest.approx(parts["draft"] / 8e9)


@pytest.mark.parametrize("config", [LLAMA_8B, QWEN3_30B, read_config(GLM5)])
def test_an_unknown_type_with_ordinary_fields_gets_a_generic_floor(config):
    known, unknown = (floor(each, gpu="B200") for each in (config, config | {"model_type": "new"}))
    assert (unknown.floor_ms, unknown.generic, known.generic) == (known.floor_ms, True, False)
    assert "generic" in unknown.notes[0]


def test_an_export_that_quantises_only_the_cache_keeps_the_weights_method(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(LLAMA_8B | {"quantization_config": {"quant_method": "fp8"}})
    )
    (tmp_path / "hf_quant_config.json").write_text('{"quant_algo": null, "kv_cache_quant_algo": "FP8"}')
    model = describe(read_config(tmp_path))
    assert (model.layers[0].matrices[0].format.name, model.kv_format.name) == ("fp8", "fp8")


@pytest.mark.parametrize(
    ("path", "cause"), [(GLM5 / "hf_quant_config.json", "no shapes"), (GLM5.parent, "config.json")]
)
def test_a_wrong_path_is_one_line(cli, path, cause):
    done = cli("floor", path, "--gpu", "B200")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "no 'model_type'"),
        (LLAMA_8B | {"model_type": "zamba", "mamba_d_state": 16}, "zamba.*mamba_d_state"),
        (LLAMA_8B | {"model_type": "a\x1b[2J"}, "model_type"),
        (DEEPSEEK_V4 | {"compress_ratios": [3] * 43}, "compress_ratios"),
        (LLAMA_8B | {"hidden_size": None}, "no 'hidden_size'"),
        (LLAMA_8B | {"hidden_size": "4096"}, "'hidden_size'.*whole number"),
        (LLAMA_8B | {"hidden_size": True}, "'hidden_size'.*whole number"),
        (LLAMA_8B | {"num_hidden_layers": 10**9}, "1 to 1024"),
        (LLAMA_8B | {"num_local_experts": 8}, "has no experts"),
        (LLAMA_8B | {"layer_types": ["mamba"] * 32}, "layer_types"),
        (LLAMA_8B | {"layer_types": ["full_attention"]}, "layer_types"),
        (LLAMA_8B | {"torch_dtype": "int8"}, "int8"),
        (LLAMA_8B | {"model_type": "gemma4_text"}, "E2B"),
        ({k: v for k, v in QWEN3_30B.items() if k != "num_key_value_heads"}, "num_key_value_heads"),
        (QWEN3_30B | {"num_experts_per_tok": 200}, "num_experts_per_tok"),
    ],
)
def test_what_is_not_understood_is_refused(config, cause):
    with pytest.raises(NsyspipeError, match=cause):
        describe(config)


EVERY_KEY = (
    DEEPSEEK_V4
    | QWEN3_30B
    | read_config(GLM5)
    | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 8}
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["0", "quant_algo"]), inner),
    max_leaves=4,
)
OPTIONAL_KEYS = ["text_config", "per_layer_config", "layer_types", "index_topk_pattern", "sliding_window"]


@pytest.mark.slow
@settings(max_examples=300)
@given(
    st.sampled_from([*sorted(ARCHITECTURES), "unknown"]), st.sampled_from([*EVERY_KEY, *OPTIONAL_KEYS]), JSON
)
def test_any_value_gives_a_floor_or_a_refusal(model_type, key, value):
    with contextlib.suppress(NsyspipeError):
        assert 0 < floor(EVERY_KEY | {"model_type": model_type, key: value}, gpu="B200").floor_ms < 1e30
