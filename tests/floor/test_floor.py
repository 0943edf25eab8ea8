import json
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsyspipe
from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.architectures import describe
from nsyspipe.floor.config import read_config
from nsyspipe.floor.operators import Step, operators
from nsyspipe.floor.roofline import floor
from nsyspipe.floor.serving import EXPERTS, Serving
from tests.floor.configs import DEEPSEEK_V4, GLM5, HYBRID, LLAMA_8B, LLAMA_70B, QWEN3_30B

INT8 = {"num_bits": 8, "type": "int"}
W8A8 = {"weights": INT8, "input_activations": INT8}


def part(config, name, batch=1, context=1024, phase="decode", gpu="H100 SXM", **serving):
    result = floor(config, Serving(**serving), gpu=gpu, batch=batch, context=context, phase=phase)
    return next(p for p in result.parts if p.name == name)


@pytest.mark.parametrize("gpu", ["RTX PRO 6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition"])
def test_glm5_on_eight_rtx_pro_6000(cli, gpu):
    result = json.loads(cli("floor", GLM5 / "config.json", "--gpu", gpu, "--tp", 8, "--json").stdout)
    assert 2.9 < result["floor_ms"] < 3.6
    assert result["parts"][0]["bytes"] == pytest.approx(27.2e9, rel=0.001)
    assert (result["layers"], result["collectives"], result["message_bytes"]) == (78, 158, 12288)


def test_the_docs_show_what_the_command_prints(cli):
    printed = cli("floor", GLM5, "--gpu", "RTX PRO 6000 Server", "--tp", 8).stdout
    assert "Floor: 3.45 ms" in printed
    assert printed in (GLM5.parents[2] / "docs/floor.md").read_text()


def test_a_dense_model_reads_all_but_its_embedding():
    result = floor(LLAMA_8B, bytes_per_second=1e12, context=1000)
    weights, cache = (8_029_995_008 - 128256 * 4096) * 2, 32 * 1000 * 2 * 8 * 128 * 2
    assert result.floor_ms == pytest.approx((weights + cache) / 1e9)
    assert (result.replicated_ms, result.collectives, result.distinct_experts) == (0, 0, None)


def test_ranks_beyond_the_kv_heads_hold_copies():
    assert part(QWEN3_30B, "kv_cache", tp=4).replicated_ms == 0
    cache = part(QWEN3_30B, "kv_cache", tp=8)
    assert cache.replicated_ms == pytest.approx(cache.ms)
    keys_and_values = 48 * 2 * 4 * 128 * 2048 * 2
    added = part(QWEN3_30B, "attention_weights", tp=8).replicated_ms
    assert added == pytest.approx(keys_and_values / 8 / 3350e6)


def test_sparse_attention_reads_its_top_k_and_every_index_key():
    cache = part(read_config(GLM5), "kv_cache", tp=8, batch=2, context=100_000)
    assert cache.bytes == 2 * 78 * (2048 * 576 + 100_000 * 128)
    assert cache.replicated_ms == pytest.approx(7 * cache.ms)


@pytest.mark.parametrize(
    ("keys", "tokens"),
    [
        ({"model_type": "mistral", "sliding_window": 4096}, 32 * 4096),
        ({"model_type": "mistral", "sliding_window": None}, 32 * 10000),
        ({"model_type": "gemma2", "sliding_window": 128, "head_dim": 128}, 16 * 128 + 16 * 10000),
        ({"model_type": "llama4_text", "moe_layers": [], "intermediate_size_mlp": 1}, 24 * 1808 + 8 * 10000),
    ],
)
def test_windows(keys, tokens):
    assert part(LLAMA_8B | keys, "kv_cache", context=10000).bytes == tokens * 2 * 8 * 128 * 2


def test_the_kv_cache_flag_overrides_the_checkpoint():
    config = read_config(GLM5)
    assert part(config, "kv_cache", context=1, kv_cache_dtype="auto").bytes == 78 * (576 + 128)
    assert part(config, "kv_cache", context=1, kv_cache_dtype="bf16").bytes == 78 * (576 * 2 + 128)


@pytest.mark.parametrize(("batch", "experts"), [(1, 8), (2, 15.5), (4096, 128)])
def test_distinct_experts(batch, experts):
    assert part(QWEN3_30B, "expert_weights", batch=batch).bytes == round(experts * 48 * 3 * 768 * 2048 * 2)


@given(st.sampled_from([1, 2, 4, 8, 16]), st.integers(1, 512), st.integers(1, 200_000))
def test_blocks_sum_to_the_floor_and_ideal_sharding_divides_it(tp, batch, context):
    config = QWEN3_30B | {"num_hidden_layers": 2}
    one, many = (floor(config, Serving(tp=n), gpu="B200", batch=batch, context=context) for n in (1, tp))
    assert many.floor_ms * tp == pytest.approx(one.floor_ms)
    assert sum(many.blocks.values()) == pytest.approx(many.floor_ms)
    assert sum(many.blocks_with_replication.values()) == pytest.approx(many.with_replication_ms)
    assert many.floor_ms <= many.with_replication_ms <= one.floor_ms


@pytest.mark.parametrize(
    ("name", "gigabytes", "assumed"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 1597, False),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 1792, False),
        ("rtx_pro_6000", 1792, True),
        ("NVIDIA H100 80GB HBM3", 3350, False),
        ("NVIDIA H100 PCIe", 2000, False),
        ("h100-nvl", 3900, False),
        ("h100", 3350, True),
        ("NVIDIA H200 NVL", 4800, False),
        ("NVIDIA H20", 4000, False),
        ("NVIDIA A100-SXM4-40GB", 1555, False),
        ("NVIDIA A100-PCIE-40GB", 1555, False),
        ("NVIDIA A100-SXM4-80GB", 2039, False),
        ("NVIDIA A100 80GB PCIe", 1935, False),
        ("NVIDIA L40S", 864, False),
        ("NVIDIA L4", 300, False),
        ("NVIDIA GH200 480GB", 4000, False),
        ("NVIDIA GH200 120GB", 4000, False),
        ("NVIDIA GH200 144G HBM3e", 4900, False),
        ("GH200", 4900, True),
        ("NVIDIA GB200", 8000, False),
        ("NVIDIA GB10", 273, False),
        ("NVIDIA H800", 3350, False),
        ("NVIDIA H800 PCIe", 2000, False),
        ("NVIDIA H20-3e", 4800, False),
        ("NVIDIA B300 SXM6 AC", 8000, False),
        ("RTX 6000 Pro", 1792, True),
        ("NVIDIA GeForce RTX 5090", 1792, False),
    ],
)
def test_gpu_names(name, gigabytes, assumed):
    result = floor(LLAMA_8B, gpu=name)
    assert (result.bytes_per_second, bool(result.notes)) == (gigabytes * 1e9, assumed)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpu": "NVIDIA GeForce RTX 4090 Laptop GPU"}, "--bandwidth"),
        ({"gpu": "NVIDIA H100 80GB HBM3 MIG 1g.10gb"}, "--bandwidth"),
        ({"gpu": "NVIDIA RTX 6000 Ada Generation"}, "--bandwidth"),
        ({"gpu": "RTX A1000"}, "--bandwidth"),
        ({}, "--gpu"),
        ({"bytes_per_second": float("nan")}, "not plausible"),
        ({"bytes_per_second": 0}, "not plausible"),
        ({"gpu": "B200", "serving": Serving(tp=3)}, "32 attention heads"),
        ({"gpu": "B200", "serving": Serving(pp=33)}, "--pp"),
        ({"gpu": "B200", "serving": Serving(dp=10**400)}, "--dp"),
        ({"gpu": "B200", "serving": Serving(quantization="gguf")}, "--quantization"),
        ({"gpu": "B200", "teraflops": float("nan")}, "TFLOPS"),
        ({"gpu": "B200", "batch": 10**400}, "--batch"),
        ({"gpu": "B200", "serving": Serving(kv_cache_dtype="int3")}, "--kv-cache-dtype"),
    ],
)
def test_refused_options(options, cause):
    with pytest.raises(NsyspipeError, match=cause):
        floor(LLAMA_8B, **options)


def test_a_large_batch_is_limited_by_arithmetic_operator_by_operator():
    result = floor(LLAMA_70B, Serving(tp=4), gpu="H100 SXM", batch=1024, context=100)
    weights = result.parameters - 128256 * 8192
    multiplying_ms, cache = 2 * 1024 * weights / 4 / 989e9, 1024 * 100 * 80 * 2 * 8 * 128 * 2
    assert multiplying_ms == pytest.approx(36, rel=0.01)
    assert result.floor_ms == pytest.approx(multiplying_ms + cache / 4 / 3350e6)
    assert sum(part.arithmetic_ms for part in result.parts) == pytest.approx(multiplying_ms)


@pytest.mark.parametrize(
    ("gpu", "quantization", "teraflops"),
    [
        ("H100 SXM", {}, 989),
        ("H100 SXM", {"quant_method": "fp8"}, 1979),
        ("A100 SXM", {"quant_method": "fp8"}, 312),
        ("H100 SXM", {"quant_method": "awq", "bits": 4}, 989),
        ("H100 SXM", {"quant_algo": "NVFP4"}, 989),
        ("B200", {"quant_algo": "NVFP4"}, 9000),
        ("B200", {"quant_algo": "W4A8_NVFP4_FP8"}, 4500),
        ("B200", {"quant_algo": "W4A16_NVFP4"}, 2250),
        ("A100 SXM", {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": INT8}}}, 312),
        ("A100 SXM", {"quant_method": "compressed-tensors", "config_groups": {"0": W8A8}}, 624),
    ],
)
def test_the_peak_is_that_of_the_format(gpu, quantization, teraflops):
    mlp = part(LLAMA_8B | {"quantization_config": quantization}, "dense_weights", batch=4096, gpu=gpu)
    assert mlp.flops / mlp.ms / 1e9 == pytest.approx(teraflops)


def test_a_gpu_that_is_given_by_its_figures():
    memory_only = floor(LLAMA_8B, bytes_per_second=3350e9, batch=4096, context=1)
    both = floor(LLAMA_8B, bytes_per_second=3350e9, teraflops=989, batch=4096, context=1)
    assert (memory_only.flops_per_second, len(memory_only.notes)) == (None, 1)
    assert memory_only.floor_ms < both.floor_ms == floor(LLAMA_8B, gpu="h100", batch=4096, context=1).floor_ms


@pytest.mark.parametrize("context", [1, 700, 50_000])
@pytest.mark.parametrize("window", [None, 512])
def test_a_prefill_is_causal_and_has_one_row_of_logits_a_prompt(context, window):
    config = LLAMA_8B | {"model_type": "mistral", "sliding_window": window}
    cache, head = (part(config, name, 3, context, "prefill") for name in ("kv_cache", "head"))
    pairs = sum(min(position, window or position) for position in range(1, context + 1))
    assert cache.flops == pytest.approx(3 * 32 * pairs * 32 * 4 * 128, rel=0.001)
    assert head.flops == 3 * 2 * 128256 * 4096


def test_replicas_that_share_their_experts():
    def least(config=QWEN3_30B, batch=256, **serving):
        return floor(config, Serving(**serving), gpu="B200", batch=batch)

    one, shared = least(), least(dp=8, spread=EXPERTS)
    assert shared.floor_ms == pytest.approx(one.floor_ms / 8)
    assert [part.name for part in shared.parts if part.replicated_ms] == [
        "attention_weights",
        "router",
        "head",
    ]
    assert least(dp=8).floor_ms == least(batch=32).floor_ms
    assert least(LLAMA_8B, dp=8, spread=EXPERTS).floor_ms == least(LLAMA_8B, batch=32).floor_ms


def test_context_parallelism_divides_a_latent_cache():
    assert part(read_config(GLM5), "kv_cache", tp=8, dcp=8).replicated_ms == pytest.approx(0)


def test_drafted_tokens_touch_more_experts_and_the_same_cache():
    assert part(QWEN3_30B, "expert_weights", draft_tokens=3) == part(QWEN3_30B, "expert_weights", batch=4)
    plain, verifying = part(QWEN3_30B, "kv_cache"), part(QWEN3_30B, "kv_cache", draft_tokens=3)
    assert (verifying.bytes, verifying.flops) == (plain.bytes, 4 * plain.flops)


@pytest.mark.parametrize(
    ("serving", "batch", "fits"),
    [
        ({}, 1, False),
        ({"tp": 2}, 1, True),
        ({"pp": 2}, 1, True),
        ({"dp": 2}, 2, False),
        ({"tp": 4}, 1024, False),
    ],
)
def test_whether_it_fits(serving, batch, fits):
    result = floor(LLAMA_70B, Serving(**serving), gpu="H100 SXM", batch=batch)
    assert (result.fits, any("not fit" in note for note in result.notes)) == (fits, not fits)


@pytest.mark.parametrize(
    ("keys", "serving", "size"),
    [
        ({}, {}, 4),
        ({}, {"default_state_dtype": "bfloat16"}, 2),
        ({"mamba_ssm_dtype": "float32"}, {"default_state_dtype": "bfloat16"}, 4),
        ({"mamba_ssm_dtype": "float32"}, {"state_dtype": "bfloat16"}, 2),
    ],
)
def test_the_state_of_linear_attention(keys, serving, size):
    assert part(HYBRID | keys, "kv_cache", **serving).bytes == 3 * 32 * 128 * 128 * size


def test_deepseek_v4_reads_its_window_and_its_compressed_entries():
    assert floor(DEEPSEEK_V4, gpu="B200").parameters == pytest.approx(284e9, rel=0.005)
    entries = 43 * 128 + 21 * 512 + 20 * (65536 // 128)
    assert part(DEEPSEEK_V4, "kv_cache", context=65536).bytes == entries * 512 + 21 * (65536 // 4) * 128
    assert part(DEEPSEEK_V4, "expert_weights").formats == ["mxfp4"]
    assert part(DEEPSEEK_V4, "dense_weights").formats == ["fp8"]
    assert part(DEEPSEEK_V4 | {"expert_dtype": "fp8"}, "expert_weights").formats == ["fp8"]


def test_operators_are_fused_as_servers_fuse_them():
    def calls(config):
        step = Step(prefill=False, requests=1, tokens=1, context=1, replicas=1)
        return Counter(call[0].role for call in operators(describe(config), step, Serving()))

    in_each_layer = dict.fromkeys(("qkv_proj", "attention", "o_proj", "gate_up_proj", "down_proj"), 32)
    assert calls(LLAMA_8B) == in_each_layer | {"lm_head": 1}
    some = {"q_b_proj": 78, "indexer": 78, "gate_up_proj": 3, "shared_experts.down_proj": 75, "experts": 75}
    assert calls(read_config(GLM5)).items() >= some.items()


def test_the_commands_options(cli):
    options = "--gpu B200 --tp 2 --dp 4 --ep --pp 2 --dcp 2 --draft-tokens 3 --batch 8"
    options += " --kv-cache-dtype mxfp8 --json"
    result = json.loads(
        cli("floor", GLM5, *options.split(), "--overrides", '{"num_hidden_layers": 8}').stdout
    )
    serving = Serving(2, 4, EXPERTS, 2, 2, 3, kv_cache_dtype="mxfp8")
    expected = floor(read_config(GLM5) | {"num_hidden_layers": 8}, serving, gpu="B200", batch=8)
    assert (result["with_replication_ms"], result["tokens"]) == (expected.with_replication_ms, 32)
    assert json.loads(cli("floor", GLM5, *options.split(), "--phase", "prefill").stdout)["tokens"] == 8192
    assert cli("floor", GLM5, "--gpu", "B200", "--overrides", "[").returncode == 2


def test_it_needs_neither_polars_nor_torch():
    code = "import sys, nsyspipe.floor, nsyspipe.bench; print({'polars', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def on_one_rank(config, serving, **sizes):
    return {each.role: each for each in floor(config, serving, gpu="B200", **sizes).operators}


@pytest.mark.parametrize(("batch", "busy", "each"), [(1, None, 1), (64, None, 8), (64, 1, 64), (64, 2, 32)])
@pytest.mark.parametrize("spread", [EXPERTS, frozenset()])
def test_a_replica_has_its_own_requests_whatever_the_idle_ones_do(batch, busy, each, spread):
    found = on_one_rank(read_config(GLM5), Serving(dp=8, spread=spread), batch=batch, busy_replicas=busy)
    assert found["attention"].bytes == pytest.approx(78 * each * 1024 * 576)
    assert found["o_proj"].flops == pytest.approx(78 * each * 2 * 6144 * 16384)


def test_a_narrow_matrix_in_a_large_step_moves_more_activations_than_weights():
    found = on_one_rank(read_config(GLM5), Serving(tp=8), phase="prefill", context=16384)
    moved = 6144 * 256 * 4.5 / 8 + 16384 * (6144 + 256) * 2
    down = found["shared_experts.down_proj"]
    assert down.unfused_ms == pytest.approx(75 * moved / 8e9)
    assert down.unfused_ms > 4 * down.ms
    assert found["o_proj"].unfused_ms == pytest.approx(found["o_proj"].ms)
    assert found["attention"].unfused_ms == pytest.approx(2 * found["attention"].ms)  # in 16 bits


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mtp": True}, "--draft-tokens"),
        ({"mtp": True, "draft_tokens": 2}, "no MTP layer"),
        ({"tp": 4, "dcp": 8}, "must divide"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(options, cause):
    with pytest.raises(NsyspipeError, match=cause):
        nsyspipe.floor(LLAMA_8B, gpu="B200", **options)
