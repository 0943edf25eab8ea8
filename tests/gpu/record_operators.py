"""Record real servers with graphs, and then without them but with module ranges and PyTorch's shapes.

    RESULTS_OUT=out python3 -m tests.gpu.record_operators NAME...

The ranges and shapes are the truth against which the roles of kernels are tested: `tests/operator_truth.py`.
"""

import json
import os
import shutil
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests.gpu.servers import MODELS, SGLang, Vllm
from tests.gpu.servers.client import stream

START_SECONDS = 400  # SGLang compiles about ten kernels for GLM-5, one after another
_FEW = {"num_hidden_layers": 5, "vocab_size": 32000}
_GLM5 = json.loads((Path(__file__).parents[2] / "traces/models/glm-5-nvfp4/config.json").read_text())
_MOE = MODELS["qwen3_moe"] | _FEW
# No two kinds of matrix in a model have one shape, since compiled code has no module ranges.
CONFIGS = {
    "qwen3": MODELS["qwen3_4b"] | {"num_hidden_layers": 4, "vocab_size": 32000},
    "llama": MODELS["llama_1b"] | _FEW,
    "qwen3_moe": _MOE | {"num_hidden_layers": 4},
    "deepseek_v3": MODELS["deepseek_v3"] | _FEW | {"num_hidden_layers": 6},
    "deepseek_v2": MODELS["deepseek_v2_lite"] | _FEW | {"num_hidden_layers": 4},
    "qwen3_next": _MOE | {
        "architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "num_hidden_layers": 8,
        "full_attention_interval": 4, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 2,
        "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts_per_tok": 10,
    },
    "qwen2_moe": _MOE | {
        "architectures": ["Qwen2MoeForCausalLM"], "model_type": "qwen2_moe", "num_experts_per_tok": 4,
        "shared_expert_intermediate_size": 5632, "num_key_value_heads": 16, "norm_topk_prob": False,
    },
    "glm4_moe": {key: value for key, value in _MOE.items() if key != "num_experts"} | {
        "architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "first_k_dense_replace": 1,
        "n_routed_experts": 32, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "use_qk_norm": True,
        "routed_scaling_factor": 2.5, "partial_rotary_factor": 0.5, "attention_bias": True,
        "num_attention_heads": 24,
    },
    # The widths of one rank of eight, with a quarter of the experts.
    "glm5": _GLM5 | _FEW | {
        "first_k_dense_replace": 2, "intermediate_size": 1536, "moe_intermediate_size": 256,
        "n_routed_experts": 64, "num_attention_heads": 8, "num_key_value_heads": 8, "moe_layer_freq": 1,
        "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid",
        "norm_topk_prob": True, "routed_scaling_factor": 2.5, "hidden_act": "silu", "rms_norm_eps": 1e-5,
        "max_position_embeddings": 8192, "rope_parameters": {"rope_theta": 1000000, "rope_type": "default"},
        "rope_interleave": True, "indexer_rope_interleave": True, "bos_token_id": 1, "eos_token_id": 2,
    },
    "mixtral": MODELS["llama_1b"] | _FEW | {
        "architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 8,
        "num_experts_per_tok": 2, "intermediate_size": 3584, "tie_word_embeddings": False,
    },
    "gemma3": MODELS["llama_1b"] | _FEW | {
        "architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "num_hidden_layers": 6,
        "head_dim": 256, "num_attention_heads": 16, "num_key_value_heads": 4, "sliding_window": 512,
        "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256,
    },
}  # fmt: skip
_SPARSE = [
    "--attention-backend", "dsa", "--kv-cache-dtype", "bfloat16",
    "--dsa-prefill-backend", "flashmla_sparse", "--dsa-decode-backend", "flashmla_sparse",
]  # fmt: skip
# Server, model, ranks, further flags.
SERVERS = {
    "sglang_deepseek_v3": (SGLang, "deepseek_v3", 1, []),
    "sglang_deepseek_v3_tp2": (SGLang, "deepseek_v3", 2, []),
    "sglang_qwen3_tp2": (SGLang, "qwen3", 2, []),
    "sglang_qwen2_moe": (SGLang, "qwen2_moe", 1, []),
    "sglang_glm5": (SGLang, "glm5", 1, _SPARSE),
    "vllm_glm5": (Vllm, "glm5", 1, []),
    "sglang_llama": (SGLang, "llama", 1, []),
    "vllm_llama_fp8": (Vllm, "llama", 1, ["--quantization", "fp8"]),
    "vllm_deepseek_v3": (Vllm, "deepseek_v3", 1, []),
    "vllm_deepseek_v2_fp8_tp2": (Vllm, "deepseek_v2", 2, ["--quantization", "fp8"]),
    "vllm_qwen3_moe_tp2": (Vllm, "qwen3_moe", 2, []),
    "vllm_qwen3_next": (Vllm, "qwen3_next", 1, ["--gdn-prefill-backend", "triton"]),
    "vllm_glm4_moe_fp8": (Vllm, "glm4_moe", 1, ["--quantization", "fp8"]),
    "vllm_mixtral": (Vllm, "mixtral", 1, []),
    "vllm_gemma3": (Vllm, "gemma3", 1, []),
}


def build(name):
    kind, model, ranks, flags = SERVERS[name]
    MODELS[f"operators_{model}"] = CONFIGS[model]
    if kind is SGLang:
        usual = ["--sleep-on-idle", "--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", "1", "4"]
        split = ["--tp", "2", "--disable-custom-all-reduce"]
    else:
        usual = ["--max-num-seqs", "4", "--max-model-len", "4096", "--max-num-batched-tokens", "2048"]
        split = ["-tp", "2", "--distributed-executor-backend", "mp"]
    plant = Path(__file__).resolve().with_name("operators_plant")
    env = {"PYTHONPATH": str(plant)}
    if model == "glm5":
        env = {
            "PYTHONPATH": f"{plant}:{plant / 'sparse'}",
            "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
            "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",  # short prompts would need FlashAttention
        }
    return kind(
        f"operators_{name}",
        f"operators_{model}",
        [*usual, *(split if ranks > 1 else []), *flags],
        env=env,
        plant={"scheduler" if kind is SGLang else "runner": "recorder:record"},
        one_card=ranks > 1,
    )


def ask(server, batch, prompt, tokens):
    with ThreadPoolExecutor(batch) as pool:
        list(pool.map(lambda _: stream(server, prompt, tokens), range(batch)))


def order(server, label, mode, skip, steps):
    time.sleep(0.5)
    text = json.dumps({"label": label, "mode": mode, "skip": skip, "steps": steps})
    (server.folder / "order.json").write_text(text)


def record(server):
    # Up to 2,048 tokens, SGLang's graphs leave the indexer's scoring out.
    prompts = {4: 2100 if "glm5" in server.name else 512, 1: 512}
    with suppress(TimeoutError):  # it compiles the kernels
        ask(server, 4, prompts[4], 8)
    for mode in ("graph", *["as_captured"] * isinstance(server, SGLang), "eager"):
        for batch in (4, 1):
            order(server, f"{mode}_{batch}", mode, 20, 10)
            ask(server, batch, prompts[batch], 42)
    order(server, "prefill", "eager", 2, 18)  # vLLM's runner is called three times for each
    for _ in range(24):
        ask(server, 1, 512, 1)


def hand_in(server, out):
    """Again and again, so that a run which is cut short still leaves what it has."""
    for path in (*server.folder.glob("*.json.xz"), *server.folder.glob("server.log")):
        shutil.copy(path, out)


def run(name):
    server, out = build(name), Path(os.environ["RESULTS_OUT"]) / name
    out.mkdir(parents=True, exist_ok=True)
    kind, model, ranks, flags = SERVERS[name]
    quantization = {"quantization": "fp8"} if "fp8" in flags else {}
    manifest = {"schema": 1, "server": kind.archive, "tp": ranks, "flags": {"tp_size": ranks} | quantization}
    (out / "manifest.json").write_text(json.dumps(manifest | {"model_config": CONFIGS[model]}))

    def work():
        try:
            server.start()
            if server.wait(START_SECONDS):
                record(server)
        except Exception:
            traceback.print_exc()
        finally:
            server.stop()

    worker = threading.Thread(target=work)
    worker.start()
    while worker.is_alive():
        worker.join(3)
        hand_in(server, out)
    print(f"{name}: {len(list(out.glob('*.json.xz')))} recordings", flush=True)


if __name__ == "__main__":
    with ThreadPoolExecutor(len(SERVERS)) as pool:
        list(pool.map(run, sys.argv[1:]))
