import pytest

from nsyspipe.bench.plan import Attend, AttendLatent, ExpertGemm, Gemm, HeadGemm, Index, plan
from nsyspipe.floor.architectures import describe
from nsyspipe.floor.config import read_config
from nsyspipe.floor.roofline import floor
from nsyspipe.floor.serving import Serving
from tests.floor.configs import GLM5, LLAMA_8B, QWEN3_30B


def planned(config, tp=1, batch=1, context=1024):
    operations = plan(describe(config), tp, batch, context)
    return {(op.name, op.shape): (calls, op.variants[0]) for op, calls in operations.items()}


def test_glm5_at_tp8():
    assert planned(read_config(GLM5), tp=8, context=4096) == {
        ("self_attn.fused_qkv_a_proj_with_mqa", Gemm(1, 2624, 6144)): (78, "bf16"),
        ("self_attn.q_b_proj", Gemm(1, 2048, 2048)): (78, "bf16"),
        ("self_attn.kv_b_proj (keys)", HeadGemm(8, 1, 512, 192)): (78, "bf16"),
        ("self_attn.kv_b_proj (values)", HeadGemm(8, 1, 256, 512)): (78, "bf16"),
        ("self_attn.o_proj", Gemm(1, 6144, 2048)): (78, "bf16"),
        ("self_attn.indexer.wq_b", Gemm(1, 4096, 2048)): (78, "bf16"),
        ("self_attn.indexer.wk_weights_proj", Gemm(1, 160, 6144)): (78, "bf16"),
        ("indexer", Index(1, 32, 4096, 2048, 128)): (78, "matmul"),
        ("attention", AttendLatent(1, 8, 4096, 2048, 512, 64)): (78, "matmul"),
        ("mlp.gate_up_proj", Gemm(1, 3072, 6144)): (3, "nvfp4"),
        ("mlp.down_proj", Gemm(1, 6144, 1536)): (3, "nvfp4"),
        ("mlp.gate", Gemm(1, 256, 6144)): (75, "bf16"),
        ("routing", (1, 256, 8)): (75, "top-k"),
        ("mlp.experts.gate_up_proj", ExpertGemm(256, 8, 8, 512, 6144)): (75, "nvfp4"),
        ("mlp.experts.down_proj", ExpertGemm(256, 8, 8, 6144, 256)): (75, "nvfp4"),
        ("mlp.shared_experts.gate_up_proj", Gemm(1, 512, 6144)): (75, "nvfp4"),
        ("mlp.shared_experts.down_proj", Gemm(1, 6144, 256)): (75, "nvfp4"),
        ("lm_head", Gemm(1, 19360, 6144)): (1, "bf16"),
    }


def test_a_rank_keeps_a_whole_kv_head_and_a_batch_picks_more_experts():
    operations = planned(QWEN3_30B, tp=8, batch=4)
    assert operations["self_attn.qkv_proj", Gemm(4, (4 + 1 + 1) * 128, 2048)] == (48, "bf16")
    assert operations["attention", Attend(4, 4, 1, 1024, 128)] == (48, "flash")
    assert operations["mlp.experts.down_proj", ExpertGemm(128, 29, 32, 2048, 96)] == (48, "grouped")


@pytest.mark.parametrize("tp", [1, 8])
@pytest.mark.parametrize(
    "config",
    [
        LLAMA_8B | {"model_type": "gemma2", "sliding_window": 128},
        QWEN3_30B | {"quantization_config": {"quant_method": "fp8"}},
        read_config(GLM5),
    ],
    ids=lambda config: config["model_type"],
)
def test_the_plan_reads_the_bytes_of_the_floor(config, tp):
    operations = plan(describe(config), tp, 1, 1024)
    planned_bytes = sum(calls * op.bytes(op.variants[0]) for op, calls in operations.items())
    floor_ms = floor(config, Serving(tp=tp), bytes_per_second=1e12).with_replication_ms
    assert planned_bytes / 1e9 == pytest.approx(floor_ms, rel=0.005)
