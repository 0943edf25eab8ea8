"""The shapes that nsyspipe reads from a config, against the models that `transformers` builds from it."""

import json
import re

import pytest

from nsyspipe.floor.architectures import ARCHITECTURES, describe
from nsyspipe.floor.config import read_config
from nsyspipe.floor.shapes import GroupedAttention, LinearAttention
from tests.floor.configs import DEEPSEEK_V4, GLM5

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# Every size differs from the others and from the defaults, so that reading a wrong key shows.
BASE = {
    "hidden_size": 1536,
    "intermediate_size": 5120,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 160000,
}
QWEN_MOE = {"num_experts": 24, "num_experts_per_tok": 3, "moe_intermediate_size": 448}
SHARED = {"shared_expert_intermediate_size": 704}
LOCAL = {"num_local_experts": 10, "num_experts_per_tok": 3}
ROUTED = {
    "n_routed_experts": 24,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 448,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}
MLA = {
    "q_lora_rank": 768,
    "kv_lora_rank": 320,
    "qk_nope_head_dim": 96,
    "qk_rope_head_dim": 32,
    "v_head_dim": 160,
}
INDEXER = {"index_n_heads": 24, "index_head_dim": 112, "index_topk": 512}
DELTA = {
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 24,
    "linear_key_head_dim": 96,
    "linear_value_head_dim": 80,
}
WINDOW = {"sliding_window": 300}
QWEN_WINDOW = dict(use_sliding_window=True, max_window_layers=7, **WINDOW)
GEMMA4 = dict(hidden_size_per_layer_input=0, **WINDOW)

CASES = [
    ("llama", {}),
    ("llama", {"num_key_value_heads": None, "tie_word_embeddings": True, "head_dim": 64}),
    ("llama4_text", dict(**LOCAL, intermediate_size_mlp=7168, interleave_moe_layer_step=2)),
    ("mistral", {}),
    ("mistral", {"sliding_window": None, "head_dim": 128}),
    ("ministral", dict(head_dim=128, **WINDOW)),
    ("ministral3", {}),
    ("mixtral", LOCAL),
    ("minimax_m2", LOCAL),
    ("olmoe", {"num_experts": 24, "num_experts_per_tok": 3}),
    ("jamba", {"num_experts": 6, "num_experts_per_tok": 3, "mamba_d_state": 24, "mamba_expand": 3}),
    ("jamba", {"num_experts": 1, "attn_layer_period": 4, "attn_layer_offset": 2, "mamba_dt_rank": 40}),
    ("phi3", WINDOW),
    ("qwen2", WINDOW),
    ("qwen2", QWEN_WINDOW),
    ("qwen2_moe", QWEN_MOE | SHARED | QWEN_WINDOW),
    ("qwen3", {}),
    ("qwen3_moe", dict(**QWEN_MOE, head_dim=128, mlp_only_layers=[1], decoder_sparse_step=2)),
    ("qwen3_next", QWEN_MOE | SHARED | DELTA),
    ("qwen3_5_text", dict(**DELTA, full_attention_interval=3)),
    ("qwen3_5_moe_text", QWEN_MOE | SHARED | DELTA),
    ("deepseek_v2", ROUTED | MLA | {"q_lora_rank": None}),
    ("deepseek_v3", ROUTED | MLA | {"first_k_dense_replace": 3}),
    ("deepseek_v32", ROUTED | MLA | INDEXER),
    ("glm4", {}),
    ("glm4_moe", dict(**ROUTED, head_dim=128)),
    ("glm4_moe_lite", ROUTED | MLA),
    ("glm_moe_dsa", ROUTED | MLA | INDEXER),
    ("glm_moe_dsa", ROUTED | MLA | INDEXER | {"index_topk_freq": 4, "index_skip_topk_offset": 3}),
    ("glm_moe_dsa", ROUTED | MLA | INDEXER | {"index_topk_pattern": "FFSSFSSSFSFS"}),
    ("gpt_oss", LOCAL | WINDOW),
    ("gemma", {}),
    ("gemma2", WINDOW),
    ("gemma3_text", {"sliding_window_pattern": 4}),
    ("gemma4_text", GEMMA4),
    (
        "gemma4_text",
        dict(**GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=2, global_head_dim=384)
        | {"enable_moe_block": True, "num_experts": 24, "top_k_experts": 3, "moe_intermediate_size": 448},
    ),
]
WRAPPED = [
    ("gemma3", "gemma3_text", {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}),
    ("mistral3", "mistral", BASE),
    ("qwen2_vl", "qwen2_vl_text", BASE),
    ("qwen2_5_vl", "qwen2_5_vl_text", BASE),
    ("qwen3_vl", "qwen3_vl_text", BASE),
    ("qwen3_vl_moe", "qwen3_vl_moe_text", BASE | QWEN_MOE),
    ("glm4v_moe", "glm4v_moe_text", BASE | ROUTED | {"head_dim": 128}),
]


def build(config, auto=transformers.AutoModelForCausalLM):
    with torch.device("meta"):
        return auto.from_config(config)


def in_matrices(model):
    """The parameters that are no norm, bias, decay or short convolution."""
    named = model.named_parameters()
    return sum(p.numel() for name, p in named if p.ndim > 1 and not re.search("bias|conv1d|A_log", name))


def kind_of(attention):
    if isinstance(attention, LinearAttention):
        return "linear_attention"
    if isinstance(attention, GroupedAttention) and attention.window:
        return "chunked_attention" if attention.chunked else "sliding_attention"
    return "indexed_attention" if getattr(attention, "top_k", None) else "full_attention"


@pytest.mark.parametrize(("model_type", "keys"), CASES, ids=[name for name, _ in CASES])
def test_parameters_and_layer_kinds(model_type, keys):
    typed = {"model_type": model_type, **BASE, **keys}
    config = transformers.AutoConfig.for_model(**typed)
    real = build(config)
    uniform = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or [uniform] * 12
    # Both as published, with defaults left out, and as this release of `transformers` saves it.
    for form in (typed, json.loads(config.to_json_string(use_diff=False))):
        model = describe(form)
        assert model.parameters == in_matrices(real)
        assert model.parameters == pytest.approx(real.num_parameters(), rel=0.01)
        assert [kind_of(layer.attention) for layer in model.layers] == kinds


@pytest.mark.parametrize(("outer", "inner", "keys"), WRAPPED, ids=[name for name, _, _ in WRAPPED])
def test_the_language_model_of_a_multimodal_config(outer, inner, keys):
    typed = {"model_type": outer, "tie_word_embeddings": True, "text_config": {"model_type": inner, **keys}}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(typed)))
    assert describe(typed).parameters == in_matrices(build(config, transformers.AutoModel).language_model)


def test_every_architecture_is_checked():
    # These three are other names for a checked one, which `transformers` does not build under that name.
    aliases = {"kimi_k2": "deepseek_v3", "qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2"}
    checked = {"deepseek_v4"} | {name for name, _ in CASES} | {inner for _, inner, _ in WRAPPED}
    assert set(ARCHITECTURES) == checked | set(aliases)
    assert all(ARCHITECTURES[alias] is ARCHITECTURES[name] for alias, name in aliases.items())


@pytest.mark.parametrize("ratios", [DEEPSEEK_V4["compress_ratios"], None])
def test_deepseek_v4(ratios):
    typed = DEEPSEEK_V4 | {"compress_ratios": ratios, "o_lora_rank": 768, "o_groups": 4, "index_n_heads": 24}
    del typed["quantization_config"]
    config = transformers.AutoConfig.for_model(**typed)
    real = build(config)
    mixing = sum(p.numel() for name, p in real.named_parameters() if name.endswith((".fn", "hc_fn")))
    for form in (typed, json.loads(config.to_json_string(use_diff=False))):
        assert describe(form).parameters == in_matrices(real) - mixing


@pytest.mark.parametrize("model_type", ["granite", "olmo2", "smollm3", "cohere", "starcoder2", "granitemoe"])
def test_the_generic_reading(model_type):
    config = transformers.AutoConfig.for_model(model_type, **BASE)
    model = describe(json.loads(config.to_json_string(use_diff=False)))
    assert (model.generic, model.parameters) == (True, in_matrices(build(config)))


def test_glm5():
    real = build(transformers.AutoConfig.from_pretrained(GLM5))
    assert describe(read_config(GLM5)).parameters == in_matrices(real)
    assert real.num_parameters() == pytest.approx(744e9, rel=0.001)
