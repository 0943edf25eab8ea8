"""SGLang."""

from collections.abc import Mapping
from typing import Any, ClassVar

from nsyspipe.errors import NsyspipeError
from nsyspipe.servers.generic import Marker, PythonCode, ServerType, Settings
from nsyspipe.servers.routes import (
    Call,
    Counters,
    Get,
    PauseRoutes,
    ProfilerRoutes,
    StepTotals,
    count,
    objects,
)
from nsyspipe.servers.sglang.cures import PCIE_ALL_REDUCE, SGLangCures
from nsyspipe.servers.sglang.serving import KEPT_OVERRIDES, read_serving


class SGLang(ServerType):
    name = "sglang"
    title = "SGLang"
    processes = (
        (r"sglang::sched", "rank"),
        (r"sglang::", "helper"),
        (r"sglang(\.launch_server|\.cli\..*)?$", "front end"),
    )
    process_prefix = "sglang::"
    python = PythonCode(
        "sglang",
        idle=r"^sglang/.*:(on_idle|self_check_during_idle|maybe_sleep_on_idle)$",
        waits=r"^sglang/.*(shm_broadcast\.py:acquire_|:broadcast_pyobj$|:point_to_point_pyobj$)",
        result_waits=r"^sglang/.*(batch_result|output_processor|overlap_utils)",
    )
    projection_orders = (
        "in_proj_qkvz in_proj_ba",
        "q_proj kv_a_proj_with_mqa kv_b_proj",
        *(
            f"fused_qkv_a_proj_with_mqa {middle} kv_b_proj"
            for middle in (
                # 1.0 in a decode graph, and outside one; then both while there is nothing to score.
                "indexer.wk_weights_proj indexer.wq_b indexer q_b_proj",
                "q_b_proj indexer.wk_weights_proj indexer.wq_b indexer",
                "indexer.wk_weights_proj q_b_proj",
                "q_b_proj indexer.wk_weights_proj",
                # Without the fused indexer: 1.0 in a decode graph, 0.5 in one, and either outside.
                "indexer.weights_proj indexer.wq_b indexer.wk indexer q_b_proj",
                "q_b_proj indexer.weights_proj indexer.wq_b indexer.wk indexer",
                "q_b_proj indexer.wq_b indexer.wk indexer.weights_proj indexer",
            )
        ),
    )
    markers = (
        Marker(
            r"^step\[[A-Z_0-9]+[^\]]*\]$",
            (
                (r"^step\[DRAFT(_EXTEND| .* toks=)", "follow-up"),
                (r"^step\[DRAFT", "draft"),
                (r"^step\[\w*VERIFY", "verify"),
                (r"^step\[DECODE", "decode"),
                (r"^step\[\w*(EXTEND|PREFILL|MIXED)", "prefill"),
                (r"^step\[IDLE", "idle"),
            ),
            batch=r"bs=(\d+)",
            tokens=r"toks=(\d+)",
        ),
    )
    cures = SGLangCures
    serving = staticmethod(read_serving)

    aliases: ClassVar[Mapping[str, str]] = {
        "model": "model_path",
        "tp": "tp_size",
        "tensor_parallel": "tp_size",
        "tensor_parallel_size": "tp_size",
        "pp": "pp_size",
        "pipeline_parallel_size": "pp_size",
        "dp": "dp_size",
        "data_parallel_size": "dp_size",
        "ep": "ep_size",
        "expert_parallel_size": "ep_size",
        "dcp": "dcp_size",
        "decode_context_parallel_size": "dcp_size",
        "quant": "quantization",
        "speculative_algo": "speculative_algorithm",
        "fp4_gemm_backend": "fp4_gemm_runner_backend",
        "fp8_gemm_backend": "fp8_gemm_runner_backend",
    }
    list_flags = ("cuda_graph_bs", "cuda_graph_bs_decode")
    kept_flags = r"""
        (attn_dp|attn_cp|moe_dp|moe_dense_tp)_size | enable_dp_(attention|lm_head) | load_balance_method
        | pp_(max_micro_batch_size|async_batch_depth) | mem_fraction_static | page_size | max_total_tokens
        | chunked_prefill_size | max_prefill_tokens | enable_(mixed_chunk|dynamic_chunking|prefill_delayer)
        | prefill_decode_interval | disable_radix_cache | mamba_ssm_dtype
        | ((decode|prefill)_attention|[dn]sa_(decode|prefill|topk)|linear_attn|sampling|grammar)_backend
        | (moe_runner|moe_a2a|fp[48]_gemm_runner|bf16_gemm)_backend | disable_shared_experts_fusion
        | disable_(decode_|prefill_)?cuda_graph | disable_cuda_graph_padding
        | cuda_graph_((max_)?bs(_decode)?|backend_(decode|prefill))
        | cuda_graph_config\.(decode\.bs|(decode|prefill)\.(backend|max_bs))
        | disable_piecewise_cuda_graph | piecewise_cuda_graph_max_tokens
        | enable_torch_compile | torch_compile_max_bs | enable_fused_(qk_norm_rope|moe_sum_all_reduce)
        | disable_overlap_schedule | num_continuous_decode_steps | scheduler_recv_interval
        | enable_(two|single)_batch_overlap | gc_threshold | enable_deterministic_inference
        | enable_(symm_mem|torch_symm_mem|nccl_nvls|mscclpp) | flashinfer_allreduce_fusion_backend
        | (enable|enforce_disable)_flashinfer_allreduce_fusion
        | ep_(num_redundant_experts|dispatch_algorithm) | deepep_mode
        | enable_(hierarchical_cache|lmcache|hisparse) | hicache_(ratio|size|write_policy|io_backend)
        | disaggregation_(mode|decode_enable_offload_kvcache)
        | speculative_(algorithm|num_steps|eagle_topk|num_draft_tokens)
    """
    kept_flags += KEPT_OVERRIDES
    switch_variables: ClassVar[Mapping[str, bool | None]] = {PCIE_ALL_REDUCE: False}
    settings_file_flags = ("config",)
    speculation_flags = ("speculative_algorithm",)
    no_graphs_or_no_overlap: ClassVar[Settings] = {
        "disable_overlap_schedule": True,
        "disable_cuda_graph": True,
        "disable_decode_cuda_graph": True,
    }
    decode_node: ClassVar[Settings] = {"disaggregation_mode": "decode"}
    prefill_node: ClassVar[Settings] = {"disaggregation_mode": "prefill"}
    prefill_chunk_flag = "chunked_prefill_size"
    numa_flag = "--numa-node"

    default_port = 30000
    owned_by = "sglang"
    token_route = "/health_generate"
    needs_router = "bootstrap room"
    locked_routes = (
        "SGLang opens it only if it is started with --admin-api-key, and that key is in NSYSPIPE_ADMIN_KEY."
    )
    pause = PauseRoutes(
        Call("POST", "/pause_generation", {"mode": "in_place"}, admin=True),
        Call("POST", "/continue_generation", {"torch_empty_cache": False}, admin=True),
        safe_since=(0, 5, 10),
        # It checks the key first, and then rejects a body that is no JSON object without pausing.
        probe=Call("POST", "/pause_generation", [], admin=True),
        probe_passes=(400, 422),
    )
    profiler = ProfilerRoutes()
    no_step_counters = "/v1/loads has no step counters, which SGLang 1.0 has"

    def ask_settings(self, get: Get) -> Settings:
        reply = get("/server_info")
        if reply.status == 404:
            reply = get("/get_server_info")
        if not (settings := reply.json):
            raise NsyspipeError(reply.summary)
        return settings | {"speculative": bool(settings.get("speculative_algorithm"))}

    def mixes_prefill(self, flags: Settings) -> bool:
        return bool(flags.get("enable_mixed_chunk"))

    def is_follower(self, settings: Settings) -> bool:
        return bool(count(settings.get("node_rank")))

    def replicas_meet(self, flags: Settings, model_config: Settings | None) -> bool:
        return read_serving(flags).dp > 1

    def read_counters(self, get: Get, flags: Settings) -> list[Counters]:
        """The scheduler publishes them after each prefill and after every 15 decode steps."""
        replicas = []
        for load in objects(get("/v1/loads").json.get("loads")):
            running = count(load.get("num_running_reqs"))
            queued, unreceived = (
                count(load.get(f"num_{kind}_reqs", 0)) for kind in ("waiting", "unreceived")
            )
            if running is None or queued is None or unreceived is None:
                return []
            cache_tokens = count(load.get("max_total_num_tokens")) or None
            replicas.append(Counters(running, queued + unreceived, _step_totals(load, flags), cache_tokens))
        return replicas

    def profile_request(self, steps: int, folder: str) -> dict[str, Any]:
        # Python stacks, which are on by default, are what makes the export slow and huge.
        return super().profile_request(steps, folder) | {"with_stack": False}


def _step_totals(load: Mapping[str, Any], flags: Settings) -> StepTotals | None:
    """`decode_moments` sums 1, b, t, b·b, b·t and the tokens, for each step's batch b and microseconds t.

    t runs from one decode launch to the next, and never across a prefill's launch. But the overlap scheduler
    waits for a prefill only after it has launched the following decode step, so then t holds the prefill.
    """
    if "decode_moments" not in load:
        return None
    try:
        steps, requests, _, _, request_us, tokens = map(float, load["decode_moments"] or [0] * 6)
        overlaps = not flags.get("disable_overlap_schedule")
        prefill_seconds = float(load["total_prefill_busy_us"]) / 1e6 if overlaps else None
    except (KeyError, TypeError, ValueError):
        return None
    return StepTotals(steps, requests, request_us / 1e6, tokens, prefill_seconds)


SERVER = SGLang()
