import pytest

from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.architectures import describe
from nsyspipe.floor.serving import Serving
from tests.floor.configs import LLAMA_8B, QWEN3_30B

SHARED = QWEN3_30B | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 512}
WATCHED = ["self_attn.q_proj", "mlp.gate", "mlp.experts.0.up_proj", "mlp.shared_expert.gate_proj"]
INT4 = {"num_bits": 4, "type": "int", "group_size": 32, "symmetric": True}
FP4 = {"num_bits": 4, "type": "float", "group_size": 16}


def bits(config, layer=1, method=None):
    """Bits a weight of the watched modules of a layer, and of the head."""
    model = describe(config, Serving(quantization=method))
    by_name = {matrix.name: matrix.format.bits for matrix in model.layers[layer].matrices}
    return [*(by_name[name] for name in WATCHED), model.head.format.bits]


def compressed(*groups, **keys):
    named = {f"group_{i}": {"targets": targets, "weights": w} for i, (targets, w) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **keys}


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ({}, [16, 16, 16, 16, 16]),
        ({"quant_method": "fp8"}, [8, 16, 8, 8, 16]),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "mlp.gate"]}, [8, 16, 8, 8, 16]),
        (
            {"quant_method": "fp8", "ignored_layers": ["model.layers.1.self_attn.qkv_proj"]},
            [16, 16, 8, 8, 16],
        ),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1.mlp.experts"]}, [8, 16, 16, 8, 16]),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.10", "mtp.layers.1"]}, [8, 16, 8, 8, 16]),
        ({"quant_method": "mxfp4"}, [16, 16, 4.25, 16, 16]),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.*.self_attn"]}, [16, 16, 4.5, 4.5, 16]),
        ({"quant_algo": "NVFP4", "ignore": ["*.mlp.shared_expert.*"]}, [4.5, 16, 4.5, 16, 16]),
        ({"quantization": {"quant_algo": "FP8"}}, [8, 16, 8, 8, 16]),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, [4.15625, 16, 4.15625, 4.15625, 16]),
        (
            {"quant_method": "gptq", "bits": 8, "lm_head": True, "dynamic": {"-:.*attn.*": {}}},
            [16, 16, 8, 8, 8],
        ),
        (compressed((["Linear"], INT4), ignore=["re:.*self_attn.*", "re:.*shared"]), [16, 16, 4.5, 16, 16]),
        (
            compressed((["Linear"], FP4), (["re:.*q_proj$"], {"num_bits": 8, "type": "float"})),
            [8, 16, 4.5, 4.5, 16],
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.layers.1.self_attn.q_proj": {"quant_algo": "MXFP8"},
                    "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                    "lm_head": {"quant_algo": "FP8"},
                },
            },
            [8.25, 16, 4.5, 16, 8],
        ),
    ],
)
def test_formats(quantization, expected):
    assert bits(SHARED | {"quantization_config": quantization}) == expected


@pytest.mark.parametrize(
    ("checkpoint", "method", "expected"),
    [
        ({}, "fp8", [8, 16, 8, 8, 16]),
        ({}, "experts_int8", [16, 16, 8, 16, 16]),
        ({}, "nvfp4_weight_only", [4.5, 16, 16, 4.5, 16]),
        ({"quant_method": "fp8"}, "nvfp4_online", [8, 16, 4.5, 8, 16]),
        ({"quant_algo": "NVFP4", "ignore": ["*self_attn*"]}, "modelopt_fp4", [16, 16, 4.5, 4.5, 16]),
        ({"quant_method": "awq", "bits": 4}, "awq_marlin", [4, 16, 4, 4, 16]),
    ],
)
def test_the_servers_flag(checkpoint, method, expected):
    assert bits(SHARED | {"quantization_config": checkpoint}, method=method) == expected


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model"])
def test_exclusions_in_a_multimodal_checkpoint(prefix):
    quantization = {"quant_algo": "FP8", "ignore": [f"{prefix}.layers.1.self_attn*", "model.visual*"]}
    config = {"model_type": "wrapper", "text_config": SHARED, "quantization_config": quantization}
    assert (bits(config, 1), bits(config, 2)) == ([16, 16, 8, 8, 16], [8, 16, 8, 8, 16])


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({}, "bf16"),
        ({"kv_cache_quant_algo": "FP8"}, "fp8"),
        ({"kv_cache_quant_algo": "NVFP4"}, "nvfp4"),
        ({"kv_cache_scheme": "FP8"}, "fp8"),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "fp8"),
    ],
)
def test_kv_format(keys, name):
    assert describe(LLAMA_8B | {"quantization_config": {"quant_algo": "FP8", **keys}}).kv_format.name == name


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "no 'quant_method'"),
        ({"quant_method": "modelopt"}, "no 'quant_algo'"),
        ({"quant_algo": "NVFP3"}, "NVFP3"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        ({"quant_algo": "FP8", "exclude_modules": "lm_head"}, "list of strings"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "INT2"}, "INT2"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*": {"bits": 8}}}, "dynamic"),
        (compressed(), "config_groups"),
        (compressed((["Linear"], FP4), ignore=["re:("]), "no regular expression"),
        (compressed((["Linear"], FP4), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
    ],
)
def test_refusals(quantization, cause):
    with pytest.raises(NsyspipeError, match=cause):
        describe(LLAMA_8B | {"quantization_config": quantization})
