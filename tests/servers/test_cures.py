"""Each row: a finding, its situation, and the first change that the advice must name."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nsyspipe.servers import GENERIC, known_servers, server_named
from nsyspipe.servers.situation import Situation
from tests.servers.advice import apply, first_change

FINDINGS = [
    "launch_bound", "graph_miss", "graph_padding", "host_stall", "host_sync", "slow_sampling", "straggler",
    "imbalance", "pipeline_bubble", "prefill_interference", "bulk_copy", "comm_bound", "tiny_kernels",
    "below_floor",
]  # fmt: skip
NCCL = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
CUSTOM = "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 2>()"
SORT = "void at_cuda_detail::cub::DeviceSegmentedRadixSortKernel<float>()"
FP4 = "void cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<cutlass::float_e2m1_t>>()"
H100, RTX = "NVIDIA H100 80GB HBM3", "NVIDIA RTX PRO 6000 Blackwell Server Edition"
DENSE = {"num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 9728}
MOE = DENSE | {"num_experts": 128, "moe_intermediate_size": 768}
GLM5 = {
    "model_type": "glm_moe_dsa", "dtype": "bfloat16", "index_topk": 2048, "n_routed_experts": 256,
    "num_attention_heads": 64, "moe_intermediate_size": 2048,
    "quantization_config": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"},
}  # fmt: skip

DECODE = "cuda_graph_config.decode."
SGLANG = Situation(
    flags={
        DECODE + "backend": "full", DECODE + "max_bs": 16, "max_running_requests": 16, "tp_size": 1,
        "disable_decode_cuda_graph": False, "disable_overlap_schedule": False, "attention_backend": "fa3",
        "sampling_backend": "flashinfer", "kv_cache_dtype": "auto", "chunked_prefill_size": 8192,
    },
    version="1.0.1", model_config=DENSE, gpus=(H100,), launch="whole graph", overlaps=True, batch=1,
)  # fmt: skip
VLLM = replace(SGLANG, flags={}, version="0.26.0")
TRTLLM = replace(VLLM, version="1.2.1")
NONE, NO_CHANGE = None, ""


def but(base, flags=(), **facts):
    """`flags=None` makes it a bare trace."""
    if flags is None:
        return replace(base, flags=None, version=None, model_config={}, **facts)
    return replace(base, flags=base.flags | dict(flags), **facts)


def ranks(base, count, gpu, flags=(), **facts):
    facts = {"gpus": (gpu,) * count, "nvlink": gpu == H100, "kernels": (NCCL,)} | facts
    return but(base, {"tp_size": count} | dict(flags), **facts)


OLD_SGLANG = replace(SGLANG, flags={"cuda_graph_max_bs": 8, "cuda_graph_bs": [1, 2, 4, 8]}, version="0.5.10")
# Our first user's machine: GLM-5-NVFP4 on eight RTX PRO 6000 cards without NVLink.
FIRST_USER = ranks(
    SGLANG, 8, RTX, {"kv_cache_dtype": "fp8_e4m3", "attention_backend": "flashinfer"},
    model_config=GLM5, kernels=(NCCL, FP4),
)  # fmt: skip
FIRST_USER_ON_VLLM = replace(FIRST_USER, flags={"tp_size": 8}, version="0.36.0")
SPARSE = {"attention_backend": "dsa", "dsa_decode_backend": "flashinfer_sparse_mla"}
TO_SPARSE = (
    "add --attention-backend dsa --dsa-prefill-backend flashinfer_sparse_mla "
    "--dsa-decode-backend flashinfer_sparse_mla"
)
SGLANG_PCIE, VLLM_PCIE = "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE", "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC"
EAGER, PIECES = {"launch": "eager"}, {"launch": "pieces"}
NO_OVERLAP, NO_CUSTOM = {"disable_overlap_schedule": True}, {"disable_custom_all_reduce": True}
EVERY_STEP = {"cause": "every step", "overlaps": False}
SMALL_GRAPHS = {DECODE + "max_bs": 2}
CC, PADDED = "compilation_config.", {"uncovered_batch": 257, "padded_to": 512}
PREFILL_GRAPHS = {"cuda_graph_config.prefill.backend": "breakable", "cuda_graph_config.prefill.max_bs": 512}
LONG_PROMPT = {"phase": "prefill", "tokens": 888, "uncovered_batch": 888} | EAGER
FULL_CHUNKS = {"phase": "prefill", "tokens": 512} | PIECES
WIDE_PREFILL = {"phase": "prefill", "tokens": 8192, "model_config": DENSE | {"hidden_size": 4096}}

# fmt: off
SGLANG_ROWS = [
    ("launch_bound", but(SGLANG, {"disable_decode_cuda_graph": True}, **EAGER),
     "remove --disable-decode-cuda-graph"),
    ("launch_bound", but(OLD_SGLANG, {"disable_cuda_graph": True}, **EAGER), "remove --disable-cuda-graph"),
    ("launch_bound",
     but(OLD_SGLANG, {"disable_cuda_graph": True, "attention_backend": "torch_native"}, **EAGER),
     "remove --attention-backend torch_native"),
    ("launch_bound", but(SGLANG, {"moe_a2a_backend": "deepep", "deepep_mode": "normal"}, **EAGER),
     "add --deepep-mode auto"),
    ("launch_bound", but(SGLANG, {DECODE + "backend": "breakable"}, **PIECES),
     "add --cuda-graph-backend-decode full"),
    ("launch_bound", but(SGLANG, {DECODE + "backend": "disabled"}, **EAGER), NO_CHANGE),
    ("launch_bound", but(SGLANG, SMALL_GRAPHS, batch=8, **EAGER), "add --cuda-graph-max-bs-decode 16"),
    ("launch_bound", but(SGLANG, None, **EAGER), "remove --disable-decode-cuda-graph"),
    ("launch_bound", but(SGLANG, None), NONE),
    ("launch_bound", SGLANG, NONE),
    ("launch_bound", but(SGLANG, {"disable_prefill_cuda_graph": True}, phase="prefill", **EAGER),
     "remove --disable-prefill-cuda-graph"),
    ("launch_bound", but(SGLANG, {"cuda_graph_config.prefill.backend": "disabled"}, phase="prefill", **EAGER),
     NO_CHANGE),
    ("launch_bound", but(SGLANG, PREFILL_GRAPHS, **LONG_PROMPT), "add --cuda-graph-max-bs-prefill 1024"),
    ("launch_bound", but(OLD_SGLANG, {"piecewise_cuda_graph_max_tokens": 512}, **LONG_PROMPT),
     "add --piecewise-cuda-graph-max-tokens 1024"),
    ("launch_bound", but(OLD_SGLANG, {"disable_piecewise_cuda_graph": True}, **LONG_PROMPT),
     "remove --disable-piecewise-cuda-graph"),
    ("launch_bound", but(SGLANG, PREFILL_GRAPHS | {"chunked_prefill_size": 512}, **FULL_CHUNKS),
     "add --chunked-prefill-size 2048"),
    ("launch_bound", but(SGLANG, PREFILL_GRAPHS, **FULL_CHUNKS), NONE),
    ("host_stall", but(SGLANG, {"chunked_prefill_size": 512}, **FULL_CHUNKS),
     "add --chunked-prefill-size 2048"),
    ("pipeline_bubble", but(SGLANG, {"pp_size": 4}, **WIDE_PREFILL), "add --chunked-prefill-size 2048"),
    ("comm_bound", ranks(SGLANG, 8, H100, NO_CUSTOM, **WIDE_PREFILL), "add --enable-nccl-nvls"),
    ("comm_bound", ranks(SGLANG, 2, RTX, NO_CUSTOM, **WIDE_PREFILL), NO_CHANGE),
    ("below_floor", but(SGLANG, {"prefill_attention_backend": "triton"}, cause="attention", **WIDE_PREFILL),
     "remove --prefill-attention-backend triton"),
    ("graph_miss", but(SGLANG, SMALL_GRAPHS, uncovered_batch=3), "add --cuda-graph-max-bs-decode 16"),
    ("graph_miss", but(SGLANG, SMALL_GRAPHS | {"cuda_graph_bs_decode": [1, 2]}, uncovered_batch=3),
     "remove --cuda-graph-bs-decode, add --cuda-graph-max-bs-decode 16"),
    ("graph_miss", but(SGLANG, {"max_running_requests": 4096}, uncovered_batch=300),
     "add --cuda-graph-max-bs-decode 384"),
    ("graph_miss", but(SGLANG, {"max_running_requests": 512, "attn_dp_size": 8}, uncovered_batch=20),
     "add --cuda-graph-max-bs-decode 64"),
    ("graph_miss", but(OLD_SGLANG, uncovered_batch=20), "add --cuda-graph-max-bs 32"),
    ("graph_miss", but(SGLANG, uncovered_batch=12), NONE),
    ("graph_padding", but(SGLANG, {"cuda_graph_bs_decode": [256, 512]}, **PADDED),
     "remove --cuda-graph-bs-decode, add --cuda-graph-max-bs-decode 512"),
    ("graph_padding", but(SGLANG, uncovered_batch=9, padded_to=12), "add --disable-cuda-graph-padding"),
    ("graph_padding", but(SGLANG, {"enable_torch_compile": True}, uncovered_batch=9, padded_to=12), NONE),
    ("host_stall", but(SGLANG, NO_OVERLAP, **EVERY_STEP), "remove --disable-overlap-schedule"),
    ("host_stall", but(SGLANG, **EVERY_STEP), NONE),
    ("host_stall", but(SGLANG, NO_OVERLAP | {"pp_size": 2}, **EVERY_STEP), NONE),
    ("host_stall", but(SGLANG, NO_OVERLAP, cause="pauses"), NONE),
    ("host_stall", but(SGLANG, None, **EVERY_STEP), "remove --disable-overlap-schedule"),
    ("host_stall", but(SGLANG, None, cause="every step"), NONE),
    ("host_stall", but(OLD_SGLANG, NO_OVERLAP | {"speculative_algorithm": "EAGLE"}, **EVERY_STEP),
     "set SGLANG_ENABLE_SPEC_V2=1"),
    ("host_stall", but(OLD_SGLANG, NO_OVERLAP | {"speculative_algorithm": "NGRAM"}, **EVERY_STEP), NONE),
    ("host_stall", but(SGLANG, cause="garbage collection"), NO_CHANGE),
    ("host_sync", but(SGLANG, {"disable_decode_cuda_graph": True}, cause="layers", **EAGER),
     "remove --disable-decode-cuda-graph"),
    ("host_sync", but(SGLANG, cause="sampling"), NONE),
    ("slow_sampling", but(SGLANG, {"sampling_backend": "pytorch"}, kernels=(SORT,)),
     "add --sampling-backend flashinfer"),
    ("slow_sampling", but(SGLANG, kernels=(SORT,)), NONE),
    ("imbalance", but(SGLANG, {"ep_size": 8}, cause="moe"), "add --enable-eplb"),
    ("straggler", but(SGLANG, {"ep_size": 8, "enable_eplb": True}, cause="moe"),
     "add --ep-num-redundant-experts 8"),
    ("imbalance", but(SGLANG, cause="moe"), NONE),
    ("imbalance", but(SGLANG, {"attn_dp_size": 4}, cause="attention"),
     "add --load-balance-method total_tokens"),
    ("straggler", but(SGLANG, {"ep_size": 8}, cause="gemm"), NONE),
    ("pipeline_bubble", ranks(SGLANG, 2, H100, {"pp_size": 2}), "remove --pp-size, add --tp-size 4"),
    ("pipeline_bubble", ranks(SGLANG, 2, H100, {"pp_size": 3}), NO_CHANGE),
    ("pipeline_bubble", ranks(SGLANG, 2, H100, {"pp_size": 2, "nnodes": 2}), NO_CHANGE),
    ("pipeline_bubble", ranks(SGLANG, 2, RTX, {"pp_size": 4}), NO_CHANGE),
    ("comm_bound", ranks(SGLANG, 8, H100, NO_CUSTOM), "remove --disable-custom-all-reduce"),
    ("comm_bound", ranks(SGLANG, 2, RTX, NO_CUSTOM), "remove --disable-custom-all-reduce"),
    ("comm_bound", ranks(SGLANG, 16, H100, NO_CUSTOM | {"nnodes": 2}), NONE),
    ("comm_bound", ranks(SGLANG, 2, H100, NO_CUSTOM, shares_gpu=True), NO_CHANGE),
    ("comm_bound", ranks(SGLANG, 8, H100, kernels=(CUSTOM,)), NONE),
    ("comm_bound", ranks(SGLANG, 8, H100, kernels=(CUSTOM,), model_config=MOE),
     "add --flashinfer-allreduce-fusion-backend auto"),
    ("comm_bound", ranks(SGLANG, 8, H100, NO_CUSTOM, kernels=("deep_ep::intranode::dispatch",)), NONE),
    ("comm_bound", ranks(SGLANG, 6, RTX), NONE),
    ("bulk_copy", but(SGLANG, {"kv_cache_dtype": "fp8_e4m3"}, cause="device"), "add --kv-cache-dtype bf16"),
    ("bulk_copy", but(SGLANG, cause="device"), NONE),
    ("bulk_copy", but(SGLANG, {"enable_hierarchical_cache": True}, cause="host"),
     "add --hicache-write-policy write_through_selective"),
    ("tiny_kernels", SGLANG, "add --enable-torch-compile"),
    ("tiny_kernels", but(SGLANG, {"enable_torch_compile": True}), NONE),
    ("below_floor", but(SGLANG, {"attention_backend": "triton"}, cause="attention"),
     "remove --attention-backend triton"),
    ("below_floor", but(SGLANG, cause="attention"), NO_CHANGE),
    ("below_floor", but(SGLANG, cause="16-bit products", batch=64), NONE),
    ("below_floor", but(SGLANG, cause="16-bit products", **WIDE_PREFILL), NONE),
    ("below_floor", but(SGLANG, cause="other products"), NONE),
    ("prefill_interference", but(SGLANG, cause="separate"), "add --enable-mixed-chunk"),
    ("prefill_interference", but(SGLANG, {"disable_prefill_cuda_graph": True}, cause="separate"),
     "remove --disable-prefill-cuda-graph"),
    ("prefill_interference", but(SGLANG, {"speculative_algorithm": "EAGLE"}, cause="separate"), NO_CHANGE),
    ("prefill_interference", but(SGLANG, {"attn_dp_size": 4}, cause="separate"),
     "add --enable-prefill-delayer"),
    ("prefill_interference", but(SGLANG, NO_OVERLAP | {"attn_dp_size": 4}, cause="separate"), NO_CHANGE),

    ("comm_bound", FIRST_USER, f"set {SGLANG_PCIE}=1"),
    ("comm_bound", but(FIRST_USER, NO_CUSTOM), f"set {SGLANG_PCIE}=1"),
    ("comm_bound", but(FIRST_USER, None, nvlink=None), f"set {SGLANG_PCIE}=1"),
    ("comm_bound", but(FIRST_USER, {SGLANG_PCIE: True}), NO_CHANGE),
    ("comm_bound",
     but(FIRST_USER, kernels=("flashinfer::comm::pcie_ipc::ipc_rsag_push_param_kernel",)), NONE),
    ("comm_bound", but(FIRST_USER, phase="prefill"), NONE),
    ("bulk_copy", but(FIRST_USER, cause="device"), TO_SPARSE),
    ("bulk_copy", but(FIRST_USER, {"kv_cache_dtype": "bfloat16"}, cause="device"),
     f"{TO_SPARSE} --kv-cache-dtype fp8_e4m3"),
    ("bulk_copy", but(FIRST_USER, SPARSE, cause="device"), NONE),
    ("bulk_copy", but(FIRST_USER, cause="device", model_config={}), NONE),
    ("below_floor", but(FIRST_USER, SPARSE, cause="attention"), NONE),
    ("below_floor", but(FIRST_USER, cause="fp4 products"), "add --fp4-gemm-backend flashinfer_cudnn"),
    ("tiny_kernels", FIRST_USER, NONE),
]
VLLM_ROWS = [
    ("launch_bound", but(VLLM, **LONG_PROMPT), "add --max-cudagraph-capture-size 1024"),
    ("launch_bound", but(VLLM, None, **LONG_PROMPT), "add --max-cudagraph-capture-size 1024"),
    ("launch_bound", but(VLLM, version="0.36.0", **LONG_PROMPT),
     "add -cc.max_prefill_cudagraph_capture_tokens=1024"),
    ("launch_bound", but(VLLM, {"max_cudagraph_capture_size": 1024}, **LONG_PROMPT), NONE),
    ("launch_bound", but(VLLM, {"max_num_batched_tokens": 512}, **FULL_CHUNKS),
     "add --max-num-batched-tokens 2048"),
    ("launch_bound", but(VLLM, {"enforce_eager": True}, **EAGER), "remove --enforce-eager"),
    ("launch_bound", but(VLLM, {CC + "cudagraph_mode": "PIECEWISE"}, **PIECES),
     "add -cc.cudagraph_mode=FULL_AND_PIECEWISE"),
    ("launch_bound", but(VLLM, {CC + "cudagraph_mode": "NONE"}, **EAGER),
     "add -cc.cudagraph_mode=FULL_AND_PIECEWISE"),
    ("launch_bound", but(VLLM, {CC + "mode": 0}, **EAGER), "add -cc.cudagraph_mode=FULL_DECODE_ONLY"),
    ("launch_bound", but(VLLM, {"optimization_level": 1}, **PIECES), "add -O2"),
    ("launch_bound",
     but(VLLM, {"max_cudagraph_capture_size": 4, "max_running_requests": 32}, batch=8, **EAGER),
     "add --max-cudagraph-capture-size 32"),
    ("launch_bound", but(VLLM, {"attention_backend": "TREE_ATTN"}, **PIECES), "remove --attention-backend"),
    ("launch_bound", but(VLLM, **PIECES), NO_CHANGE),
    ("launch_bound", but(VLLM, **EAGER), NO_CHANGE),
    ("launch_bound", but(VLLM, None, **EAGER), "remove --enforce-eager"),
    ("launch_bound", but(VLLM, None, **PIECES), "add -cc.cudagraph_mode=FULL_AND_PIECEWISE"),
    ("launch_bound", VLLM, NONE),
    ("launch_bound", but(VLLM, phase="prefill", **EAGER), NONE),
    ("launch_bound", but(VLLM, {CC + "cudagraph_mode": "FULL_DECODE_ONLY"}, phase="prefill", **EAGER),
     "add -cc.cudagraph_mode=FULL_AND_PIECEWISE"),
    ("graph_miss", but(VLLM, {"cudagraph_capture_sizes": [1, 2]}, uncovered_batch=3),
     "remove --cudagraph-capture-sizes, add --max-cudagraph-capture-size 16"),
    ("graph_miss", but(VLLM, {CC + "max_cudagraph_capture_size": 8}, uncovered_batch=20),
     "add -cc.max_cudagraph_capture_size=32"),
    ("graph_miss", but(VLLM, {"speculative_config.num_speculative_tokens": 3}, uncovered_batch=200),
     "add --max-cudagraph-capture-size 1024"),
    ("graph_miss", but(VLLM, {CC + "max_decode_cudagraph_capture_requests": 4}, uncovered_batch=6),
     "add -cc.max_decode_cudagraph_capture_requests=16"),
    ("graph_miss", but(VLLM, uncovered_batch=20), NONE),
    ("graph_padding", but(VLLM, {"cudagraph_capture_sizes": [256, 512]}, **PADDED),
     "remove --cudagraph-capture-sizes, add --max-cudagraph-capture-size 512"),
    ("graph_padding", but(VLLM, uncovered_batch=9, padded_to=16), "add --performance-mode interactivity"),
    ("host_stall", but(VLLM, {"async_scheduling": False}, **EVERY_STEP), "remove --no-async-scheduling"),
    ("host_stall", but(VLLM, **EVERY_STEP), NONE),
    ("host_stall", but(VLLM, version="0.11.2", **EVERY_STEP), "add --async-scheduling"),
    ("host_stall", but(VLLM, version="0.1.dev9+g1a2b", **EVERY_STEP), NONE),
    ("host_stall", but(VLLM, {"speculative_config.method": "ngram"}, **EVERY_STEP), NO_CHANGE),
    ("host_stall", but(VLLM, {"spec_method": "suffix", "async_scheduling": False}, **EVERY_STEP), NONE),
    ("host_stall", but(VLLM, None, **EVERY_STEP), "remove --no-async-scheduling"),
    ("host_stall", but(VLLM, {"async_scheduling": False}, cause="compilation"), NONE),
    ("slow_sampling", but(VLLM, {"VLLM_USE_FLASHINFER_SAMPLER": False}, kernels=(SORT,)),
     "set VLLM_USE_FLASHINFER_SAMPLER=1"),
    ("slow_sampling", but(VLLM, version="0.19.0", kernels=(SORT,)), "set VLLM_USE_FLASHINFER_SAMPLER=1"),
    ("slow_sampling", but(VLLM, kernels=(SORT,)), NO_CHANGE),
    ("imbalance", ranks(VLLM, 8, H100, {"enable_expert_parallel": True}, cause="moe"), "add --enable-eplb"),
    ("imbalance", ranks(VLLM, 8, H100, {"enable_expert_parallel": True, "enable_eplb": True}, cause="moe"),
     "add --eplb-config.num_redundant_experts 8"),
    ("imbalance", ranks(VLLM, 8, H100, {"enable_expert_parallel": True, "quantization": "awq"}, cause="moe"),
     "remove --enable-expert-parallel"),
    ("imbalance", ranks(VLLM, 8, H100, cause="moe"), NONE),
    ("pipeline_bubble", ranks(VLLM, 1, H100, {"pp_size": 4}),
     "remove --pipeline-parallel-size, add --tensor-parallel-size 4"),
    ("pipeline_bubble", ranks(VLLM, 1, H100, {"pp_size": 4, "quantization": "fp8"}, model_config=MOE),
     NO_CHANGE),
    ("comm_bound", ranks(VLLM, 4, H100, NO_CUSTOM), "remove --disable-custom-all-reduce"),
    ("comm_bound", ranks(VLLM, 2, H100, kernels=(CUSTOM,)), NONE),
    ("bulk_copy", but(VLLM, {"kv_cache_dtype": "fp8"}, cause="device"), "add --kv-cache-dtype bfloat16"),
    ("bulk_copy", but(VLLM, cause="device", model_config=GLM5), "add --kv-cache-dtype bfloat16"),
    ("bulk_copy", but(VLLM, {"kv_offloading_size": 64.0}, cause="host"), "remove --kv-offloading-size"),
    ("tiny_kernels", but(VLLM, {CC + "mode": 0}), "add -cc.mode=3"),
    ("tiny_kernels", VLLM, NONE),
    ("below_floor", but(VLLM, {"moe_backend": "marlin"}, cause="experts"), "remove --moe-backend"),
    ("below_floor", but(VLLM, cause="mlp"), NONE),
    ("prefill_interference", but(VLLM, cause="mixed"), NO_CHANGE),
    ("prefill_interference", but(VLLM, {"dp_size": 4}, model_config=MOE),
     "add --prefill-schedule-interval 8"),
    ("prefill_interference", but(VLLM, {"dp_size": 4}, model_config=MOE, version="0.19.0"), NO_CHANGE),

    ("comm_bound", FIRST_USER_ON_VLLM, f"set {VLLM_PCIE}=1"),
    ("bulk_copy", but(FIRST_USER_ON_VLLM, cause="device"), NONE),
]
GRAPHS = "set cuda_graph_config: {{enable_padding: true, {}}}"
TRTLLM_ROWS = [
    ("launch_bound", but(TRTLLM, {"max_num_tokens": 512}, **FULL_CHUNKS),
     "add --max_num_tokens 2048, set enable_chunked_prefill: true"),
    ("launch_bound", but(TRTLLM, {"cuda_graph_config": False}, **EAGER),
     GRAPHS.format("max_batch_size: 128")),
    ("launch_bound", TRTLLM, NONE),
    ("graph_miss", but(TRTLLM, uncovered_batch=33), GRAPHS.format("max_batch_size: 128")),
    ("graph_miss", but(TRTLLM, {"cuda_graph_config.enable_padding": True}, uncovered_batch=33), NONE),
    ("graph_miss", but(TRTLLM, {"cuda_graph_config.enable_padding": True}, uncovered_batch=150),
     GRAPHS.format("max_batch_size: 256")),
    ("graph_padding", but(TRTLLM, {"cuda_graph_config.batch_sizes": [256, 512]}, **PADDED),
     GRAPHS.format("batch_sizes: [256, 264, 512]")),
    ("host_stall", but(TRTLLM, {"disable_overlap_scheduler": True}, **EVERY_STEP),
     "set disable_overlap_scheduler: false"),
    ("host_stall", but(TRTLLM, **EVERY_STEP), NONE),
    ("host_stall", but(TRTLLM, cause="garbage collection"), "set garbage_collection_gen0_threshold: 100000"),
    ("imbalance", ranks(TRTLLM, 4, H100, {"ep_size": 4}, model_config=MOE, cause="moe"),
     "set moe_expert_parallel_size: 1"),
    ("pipeline_bubble", ranks(TRTLLM, 2, H100, {"pp_size": 2}), "remove --pp_size, add --tp_size 4"),
    ("comm_bound", ranks(TRTLLM, 8, H100, {"allreduce_strategy": "NCCL"}), "set allreduce_strategy: AUTO"),
    ("comm_bound", ranks(TRTLLM, 8, H100), NONE),
    ("below_floor", but(TRTLLM, {"attn_backend": "VANILLA"}, cause="attention"), "set attn_backend: TRTLLM"),
    ("prefill_interference", but(TRTLLM, {"enable_attention_dp": True}),
     "set attention_dp_config: {enable_balance: true}"),
]
# fmt: on
ROWS = [
    pytest.param(server, *row, id=f"{server}-{number}-{row[0]}")
    for server, rows in {"sglang": SGLANG_ROWS, "vllm": VLLM_ROWS, "trtllm": TRTLLM_ROWS}.items()
    for number, row in enumerate(rows)
]


@pytest.mark.parametrize(("server", "finding", "situation", "expected"), ROWS)
def test_the_first_change(server, finding, situation, expected):
    advice = server_named(server).cure(finding, situation)
    assert (advice and ", ".join(map(" ".join, first_change(advice)))) == expected


@pytest.mark.parametrize(
    ("server", "situation", "release"),
    [
        ("sglang", replace(FIRST_USER, version="0.5.10"), "0.5.21"),
        ("sglang", FIRST_USER, None),
        ("vllm", replace(FIRST_USER_ON_VLLM, version="0.26.0"), "0.30"),
        ("vllm", FIRST_USER_ON_VLLM, None),
    ],
)
def test_a_release_without_the_pcie_all_reduce_is_told_which_has_it(server, situation, release):
    upgrade = re.match(r"Upgrade to \w+ ([\d.]+)", server_named(server).cure("comm_bound", situation))
    assert (upgrade and upgrade[1]) == release


CAUSES = [None, "every step", "garbage collection", "layers", "moe", "attention", "mlp", "device", "host"]


def all_advice(server, situation):
    found = (server.cure(each, replace(situation, cause=cause)) for each in FINDINGS for cause in CAUSES)
    return " ".join(filter(None, found))


@pytest.mark.parametrize(("server", "situation"), [("sglang", FIRST_USER), ("vllm", FIRST_USER_ON_VLLM)])
def test_nothing_stops_glm5_from_starting_on_sm120(server, situation):
    advice = all_advice(server_named(server), but(situation, NO_CUSTOM))
    assert "PCIE_IPC" in advice
    assert not re.search(r"bf16|bfloat16|torch-compile|custom-all-reduce", advice)


@pytest.mark.parametrize(("server", "situation"), [("sglang", SGLANG), ("vllm", VLLM), ("trtllm", TRTLLM)])
def test_a_server_with_graphs_and_overlap_is_never_told_about_them(server, situation):
    advice = all_advice(server_named(server), situation)
    assert advice
    assert not re.search(r"disable.(decode-)?cuda.graph|enforce-eager|disable.overlap|async-sched", advice)


def test_an_unknown_server_and_an_unknown_finding_have_no_cure():
    assert all_advice(GENERIC, FIRST_USER) == ""
    assert server_named("sglang").cure("something_new", SGLANG) is None


def test_the_flags_that_cures_read_are_kept_in_manifests():
    for server, _, situation, _ in (row.values for row in ROWS):
        kind = server_named(server)
        kept = re.compile("|".join(each.kept_flags for each in (GENERIC, kind)), re.VERBOSE)
        unread = [name for name in situation.flags or () if not kept.fullmatch(name)]
        assert set(unread) <= set(kind.switch_variables)


FLAG_NAMES = sorted({name for row in ROWS for name in row.values[2].flags or ()})
VALUES = st.sampled_from([True, False, 0, -1, 1, 8, 2.5, "", "x`; rm", "none", [], [0], ["x"], {}, 10**30])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.sampled_from(FLAG_NAMES), VALUES, min_size=10),
    st.dictionaries(st.sampled_from([*GLM5, *DENSE, "text_config"]), VALUES),
    st.sampled_from(["eager", "pieces"]),
)
def test_an_edited_manifest_breaks_nothing_and_reaches_no_command(flags, config, launch):
    situation = replace(FIRST_USER, flags=flags, model_config=config, launch=launch, version="x`", **PADDED)
    assert "x`;" not in "".join(all_advice(server, situation) for server in known_servers().values())


def test_a_change_is_applied_as_printed():
    advice = "Remove `--sizes` and add `--largest 16 -O2`, and set `A=1`. If not, add `--never`."
    flags = ["-O1", "--sizes", "1", "2", "--largest", "2", "--kept"]
    assert apply(first_change(advice), flags, {}) == (["--kept", "--largest", "16", "-O2"], {"A": "1"})
    with pytest.raises(ValueError, match="not given"):
        apply([("remove", "--absent")], flags, {})


@pytest.mark.parametrize(
    ("server", "situation", "setting"),
    [
        ("sglang", but(SGLANG, cause="16-bit products"), "--bf16-gemm-backend gemv"),
        ("sglang", but(FIRST_USER, cause="16-bit products"), "--bf16-gemm-backend gemv"),
        ("sglang", but(SGLANG, cause="16-bit products", gpus=("NVIDIA B200",)), "--bf16-gemm-backend torch"),
        ("vllm", but(VLLM, cause="linear_attention", phase="prefill"), "--gdn-prefill-backend"),
        (
            "vllm",
            but(VLLM, cause="linear_attention", model_config={"model_type": "jamba"}),
            "--mamba-backend",
        ),
    ],
)
def test_a_slow_operator_gets_the_setting_that_this_gpu_has(server, situation, setting):
    assert f"`{setting}`" in server_named(server).cure("below_floor", situation)
