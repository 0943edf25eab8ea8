"""A SIMULATION of GLM-5-NVFP4 on eight GPUs at 95 ms a step, with real kernel names and planted times.

python -m tests.simulated_glm5 simulated.sqlite
"""

import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.builder import ACTIVATION, ALL_REDUCE, ARGMAX, MS, NORM, TO_HOST, US, Op, Server

LAYERS, DENSE_LAYERS, RANKS = 78, 3, 8
NODE_GAP_NS = 600
PLANTED_MS = {
    "gemm": 6.0,
    "gemm_fp4": 4.0,
    "moe": 12.0,
    "attention": 5.0,
    "quant": 1.0,
    "norm": 0.8,
    "sampling": 0.2,
    "elementwise": 39.0,  # each layer casts its whole KV pool
    "comm": 18.0,
    "unexplained": 1.5,
}
STEP_MS = 95


def _real(*parts):
    rows = (Path(__file__).parent / "analysis" / "kernels.tsv").read_text().splitlines()
    return next(row.split("\t")[0] for row in rows if all(part in row for part in parts))


_GEMM, _QUANT = _real("nvjet"), _real("void vllm::cvt_fp16_to_fp4")
_FP4 = _real("void cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<cute::tuple", "Sm120", "e2m1")
_GROUPED = _real("GroupProblemShape", "e2m1")
_CAST = _real("unrolled_elementwise_kernel", "direct_copy_kernel_cuda")


class Kernel(NamedTuple):
    role: str
    line: str
    name: str
    weight: float = 1  # its part of its line's planted time


def _product(role, megabytes):
    return Kernel(role, "gemm", _GEMM, megabytes + 2)


def _mlp(prefix, width):
    return [
        Kernel(f"{prefix}gate_up_proj", "quant", _QUANT),
        Kernel(f"{prefix}gate_up_proj", "gemm_fp4", _FP4, 2 * width),
        Kernel("activation", "elementwise", ACTIVATION, 0.003),
        Kernel(f"{prefix}down_proj", "quant", _QUANT),
        Kernel(f"{prefix}down_proj", "gemm_fp4", _FP4, width),
    ]


_NORM, _REDUCE = Kernel("norm", "norm", NORM), Kernel("all_reduce", "comm", ALL_REDUCE)
PARTS = {
    "norms": [_NORM, _NORM],
    "q_b": [_product("q_b_proj", 8.4)],
    "absorb": [_product("kv_b_proj", 1.6)],
    "wq_b": [_product("indexer.wq_b", 16.8)],
    "wk_weights": [_product("indexer.wk_weights_proj", 2)],
    "wk": [_product("indexer.wk_weights_proj", 1.6), _NORM],
    "weights": [_product("indexer.wk_weights_proj", 0.4)],
    "store": [Kernel("indexer", "attention", "fused_store_indexer_cache", 0.1)],
    "score": [
        Kernel("indexer", "attention", "void deep_gemm::sm120_fp8_paged_mqa_logits<32u, 128u>()", 0.2),
        Kernel("indexer", "attention", "topk_main_kernel", 0.1),
    ],
    "router": [_product("router", 3.1), Kernel("router", "moe", "deepseek_v3_topk_kernel", 0.04)],
    "experts": [
        Kernel("experts", "moe", "tensorrt_llm::kernels::cutlass_kernels::expandInputRowsKernel", 0.04),
        Kernel("experts", "moe", _GROUPED, 2),
        Kernel("experts", "moe", "tensorrt_llm::kernels::cutlass_kernels::doActivationKernel", 0.04),
        Kernel("experts", "moe", _GROUPED),
        Kernel("experts", "moe", "tensorrt_llm::kernels::cutlass_kernels::finalizeMoeRoutingKernel", 0.04),
    ],
    "shared": _mlp("shared_experts.", 1),
}
# As SGLang 1.0.1 launches them when it captures a decode graph: within attention, and within a MoE block.
ORDER = ("norms wk_weights wq_b store score q_b absorb", "router experts shared")


def kernels(order=ORDER):
    attention, moe = ([kernel for part in parts.split() for kernel in PARTS[part]] for parts in order)
    attention = [
        _NORM,
        _product("fused_qkv_a_proj_with_mqa", 32.2),
        *attention,
        Kernel("attention", "attention", "set_mla_kv_buffer_kernel", 0.1),
        Kernel("attention", "unexplained", "a_kernel_of_the_users_own"),
        Kernel("attention", "elementwise", _CAST),
        Kernel(
            "attention", "attention", "void flashinfer::mla::BatchMLAPagedAttentionKernel<(bool)0>(T2)", 2
        ),
        _product("kv_b_proj", 2.1),
        _product("o_proj", 25.2),
        _REDUCE,
        _NORM,
    ]
    layers = [
        [*attention, *(moe if index >= DENSE_LAYERS else _mlp("", 3)), _REDUCE] for index in range(LAYERS)
    ]
    head = [_NORM, _product("lm_head", 238), Kernel("sampling", "sampling", ARGMAX)]
    return [kernel for layer in (*layers, head) for kernel in layer]


def planted(order=ORDER):
    """Each kernel of a step, with its ns."""
    step, weights = kernels(order), Counter()
    for kernel in step:
        weights[kernel.line] += kernel.weight
    return [(each, round(PLANTED_MS[each.line] * MS * each.weight / weights[each.line])) for each in step]


def simulate(steps=6, order=ORDER, ranks=RANKS, title="sglang::schedul"):
    ops = [Op(kernel.name, ns) for kernel, ns in planted(order)]
    server = Server(ranks, jitter=0.005, node_gap_ns=NODE_GAP_NS, title=title)
    for _ in range(steps):
        server.begin("decode")
        server.graph(ops)
        server.launch([Op(TO_HOST, US)])
        server.sync()
        with server.range("scheduler.process_batch_result"):
            server.host(round(planted_host_ms(len(ops)) * MS))
    return server, len(ops)


def planted_host_ms(kernels):
    return STEP_MS - sum(PLANTED_MS.values()) - kernels * NODE_GAP_NS / MS


if __name__ == "__main__":
    simulate()[0].write(sys.argv[1])
