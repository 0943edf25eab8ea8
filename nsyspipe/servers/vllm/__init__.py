"""vLLM."""

import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from nsyspipe.servers.generic import Marker, PythonCode, ServerType, Settings
from nsyspipe.servers.routes import Call, Counters, Get, PauseRoutes, ProfilerRoutes, StepTotals
from nsyspipe.servers.vllm.cures import FLASHINFER_SAMPLER, PCIE_ALL_REDUCE, VllmCures
from nsyspipe.servers.vllm.serving import KEPT_OVERRIDES, read_serving

METRIC = r"(?m)^vllm:(\w+)(\{.*\}|) (\d{1,20}(?:\.\d+)?(?:e[-+]\d\d?)?)$"


class Vllm(ServerType):
    name = "vllm"
    title = "vLLM"
    processes = (  # VLLM_PROCESS_NAME_PREFIX replaces the word before the colons
        (r"\S+::Worker(_|$)", "rank"),
        (r"ray::RayWorker", "rank"),
        (r"\S+::(DP(MoE)?)?EngineCor", "engine"),
        (r"vllm(\.entrypoints\..*)?$", "front end"),
        (r"VLLM::|\S+::APIServer", "helper"),
    )
    process_prefix = "VLLM::"
    python = PythonCode(
        "vllm",
        idle=r"^vllm/v1/engine/core\.py:_process_input_queue queue\.py:get$",
        waits=r"^vllm/.*shm_broadcast\.py:(acquire_read|acquire_write|recv)$",
        result_waits=r"^vllm/.*:(get_output|_to_list|synchronize_input_prep)$",
    )
    projection_orders = (
        "in_proj_qkvz in_proj_ba",
        "kv_a_proj_with_mqa q_proj kv_b_proj",
        # 0.26 as torch.compile arranges it, 0.26 as it is written, and 0.36.
        "fused_qkv_a_proj_with_mqa indexer.wk_weights_proj indexer.wq_b q_b_proj indexer kv_b_proj",
        "fused_qkv_a_proj_with_mqa q_b_proj indexer.wq_b indexer.wk_weights_proj indexer kv_b_proj",
        "fused_qkv_a_proj_with_mqa indexer.wk_weights_proj q_b_proj kv_b_proj indexer.wq_b indexer",
    )
    markers = (
        Marker(
            r"^execute_(\d+_)?(context_\d+.*generation_\d+|new_\d+_cached_\d+)",
            ((r"(context|new)_[1-9]", "prefill"), (r"context_0", "decode")),
            batch=r"(?:generation|cached)_(\d+)",
            tokens=r"context_\d+\((?:sq)?(\d+)[^)]*\)_generation_\d+\((?:sq)?(\d+)",
        ),
        Marker(r"^gpu_model_runner: forward$"),
    )
    cures = VllmCures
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
        "dcp": "dcp_size",
        "decode_context_parallel_size": "dcp_size",
        "pcp": "pcp_size",
        "prefill_context_parallel_size": "pcp_size",
        "q": "quantization",
        "max_model_len": "context_length",
        "max_num_seqs": "max_running_requests",
        "sc": "speculative_config",
        "cc": "compilation_config",
        "ac": "attention_config",
    }
    respellings: ClassVar[Mapping[str, str]] = {
        "-ep": "--enable-expert-parallel",
        "-O": "--optimization-level",
        r"-O=?(\d)": r"--optimization-level=\1",
    }
    list_flags = ("cudagraph_capture_sizes",)
    kept_flags = r"""
        enable_(expert_parallel|prefix_caching|dbo) | gpu_memory_utilization | block_size
        | max_num_batched_tokens | long_prefill_token_threshold | async_scheduling | disable_log_stats
        | (moe|linear|all2all|distributed_executor)_backend | attention_config\.backend
        | kernel_config\.(moe|linear)_backend | mamba_ssm_cache_dtype
        | enforce_eager | optimization_level | performance_mode
        | (compilation_config\.)?(cudagraph_capture_sizes|max_cudagraph_capture_size)
        | compilation_config\.(mode|level|backend|cudagraph_mode|use_breakable_cudagraph)
        | compilation_config\.(use_inductor_graph_partition|decode_cudagraph_capture_request_sizes)
        | compilation_config\.max_(decode|prefill)_cudagraph_capture_(requests|tokens)
        | compilation_config\.pass_config\.(fuse|enable)_\w+
        | eplb_config\.(num_redundant_experts|window_size|step_interval) | expert_placement_strategy
        | prefill_schedule_interval
        | kv_offloading_(size|backend) | kv_transfer_config\.(kv_connector|kv_role)
        | spec_(method|tokens) | speculative_config\.(method|num_speculative_tokens)
    """
    kept_flags += KEPT_OVERRIDES
    switch_variables: ClassVar[Mapping[str, bool | None]] = {
        PCIE_ALL_REDUCE: False,
        "VLLM_ALLREDUCE_USE_FLASHINFER": None,
        "VLLM_ALLREDUCE_USE_SYMM_MEM": None,
        "VLLM_USE_NCCL_SYMM_MEM": None,
        FLASHINFER_SAMPLER: None,
        "VLLM_USE_BREAKABLE_CUDAGRAPH": None,
    }
    settings_file_flags = ("config",)
    speculation_flags = ("speculative_config", "spec_method")
    no_graphs_or_no_overlap: ClassVar[Settings] = {"enforce_eager": True, "async_scheduling": False}
    decode_node: ClassVar[Settings] = {"kv_transfer_config.kv_role": "kv_consumer"}
    prefill_chunk_flag = "max_num_batched_tokens"
    numa_flag = "--numa-bind"
    # As a library it forks its workers, and nsys does not follow a fork without an exec.
    launch_variables: ClassVar[Mapping[str, str]] = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}

    default_port = 8000
    owned_by = "vllm"
    pause = PauseRoutes(
        Call("POST", "/pause?mode=keep&clear_cache=false", admin=True),
        Call("POST", "/resume", admin=True),
        safe_since=(0, 19, 0),
        probe=Call("GET", "/is_paused", admin=True),
    )
    profiler = ProfilerRoutes(
        # Older releases take no step count, and the front end has a profiler that only a stop ends.
        stops_itself=False,
        setup="""--profiler-config '{"profiler":"torch","torch_profiler_dir":"DIR","ignore_frontend":true,"""
        """"torch_profiler_with_stack":false,"torch_profiler_dump_cuda_time_total":false}'""",
        other_files="async_llm",
    )
    no_step_counters = "/metrics has no step counters; --disable-log-stats turns them off"

    def mixes_prefill(self, flags: Settings) -> bool:
        return True

    def is_follower(self, settings: Settings) -> bool:
        return settings.get("headless") is True

    def replicas_meet(self, flags: Settings, model_config: Settings | None) -> bool:
        """Those of a model with experts do, with or without --enable-expert-parallel."""
        if not model_config:
            return True
        text = model_config.get("text_config")
        sizes = {**model_config, **(text if isinstance(text, dict) else {})}
        return any("expert" in name and size for name, size in sizes.items())

    def ask_settings(self, get: Get) -> Settings:
        settings = {"version": get("/version").json.get("version")}
        if "vllm:num_requests_running" in (metrics := get("/metrics").text):
            settings["speculative"] = "vllm:spec_decode_num_drafts" in metrics
        return settings

    def read_counters(self, get: Get, flags: Settings) -> list[Counters]:
        engines: dict[str, dict[str, float]] = {}
        for name, labels, value in re.findall(METRIC, get("/metrics").text):
            engines.setdefault("".join(re.findall(r'\bengine="(\d+)"', labels)), {})[name] = float(value)
        return [
            Counters(int(m["num_requests_running"]), int(m.get("num_requests_waiting", 0)), _step_totals(m))
            for _, m in sorted(engines.items(), key=lambda engine: int(engine[0] or 0))
            if "num_requests_running" in m
        ]

    def pause_obstacle(self, status: int, answer: Mapping[str, Any]) -> str | None:
        if status == 404:
            return "vLLM has a pause route only if it is started with VLLM_SERVER_DEV_MODE=1."
        return "someone else has paused the server." if answer.get("is_paused") else None

    def profile_folder(self, settings: Settings, variable: Callable[[str], str | None]) -> str | None:
        folder = settings.get("profiler_config.torch_profiler_dir")
        return str(folder) if folder else variable("VLLM_TORCH_PROFILER_DIR")

    def profiles_front_end(self, settings: Settings) -> bool:
        return settings.get("profiler_config.ignore_frontend") is not True

    def profile_request(self, steps: int, folder: str) -> dict[str, Any]:
        return {"max_iterations": steps, "delay_iterations": 0}


def _step_totals(metrics: Mapping[str, float]) -> StepTotals | None:
    """The inter-token latency is observed once for each decoding request in a step, by the engine's clock."""
    try:
        first_tokens = metrics["time_to_first_token_seconds_count"]
        return StepTotals(
            steps=metrics["iteration_tokens_total_count"],
            request_steps=metrics["inter_token_latency_seconds_count"],
            request_seconds=metrics["inter_token_latency_seconds_sum"],
            tokens=metrics["generation_tokens_total"] - first_tokens,
            prefill_seconds=metrics["time_to_first_token_seconds_sum"],
        )
    except KeyError:
        return None


SERVER = Vllm()
