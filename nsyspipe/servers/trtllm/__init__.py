"""TensorRT-LLM."""

from collections.abc import Mapping
from typing import ClassVar

from nsyspipe.servers.generic import Marker, PythonCode, ServerType, Settings
from nsyspipe.servers.routes import Get, ProfilerRoutes
from nsyspipe.servers.trtllm.cures import TensorRtLlmCures
from nsyspipe.servers.trtllm.serving import KEPT_OVERRIDES, read_serving


class TensorRtLlm(ServerType):
    name = "trtllm"
    title = "TensorRT-LLM"
    # Its ranks are MPI processes without a title.
    processes = ((r"trtllm(-|worker|$)|tensorrt_llm\.commands\.serve$", "front end"),)
    process_prefix = "trtllm"
    python = PythonCode(
        "tensorrt_llm",
        waits=r"^tensorrt_llm/.*:(mpi_\w+|broadcast|tp_broadcast|tp_allgather)$",
        result_waits=r"^tensorrt_llm/.*:_?update_requests$",
    )
    markers = (
        Marker(
            r"_forward_step.*\d+ ctx reqs",
            ((r"\b0 ctx reqs", "decode"), (r"ctx reqs", "prefill")),
            batch=r"(\d+) gen reqs",
            tokens=r"(\d+) ctx tokens, (\d+) gen reqs",
        ),
    )
    cures = TensorRtLlmCures
    serving = staticmethod(read_serving)

    aliases: ClassVar[Mapping[str, str]] = {
        "model": "model_path",
        "tensor_parallel_size": "tp_size",
        "pipeline_parallel_size": "pp_size",
        "moe_expert_parallel_size": "ep_size",
        "max_seq_len": "context_length",
        "max_batch_size": "max_running_requests",
    }
    kept_flags = r"""
        max_num_tokens | enable_attention_dp | attention_dp_config\.enable_balance | moe_tensor_parallel_size
        | cuda_graph_config(\.(batch_sizes|max_batch_size|enable_padding))?
        | torch_compile_config(\.enable_(fullgraph|inductor|piecewise_cuda_graph|userbuffers))?
        | disable_overlap_scheduler | allreduce_strategy | attn_backend | sampler_type
        | moe_config\.(backend|max_num_tokens|load_balancer(\.(num_slots|layer_updates_per_iter))?)
        | kv_cache_config\.(dtype|enable_block_reuse|free_gpu_memory_fraction|host_cache_size)
        | kv_cache_config\.tokens_per_block | num_postprocess_workers
        | speculative_config\.(decoding_type|max_draft_len|num_nextn_predict_layers)
        | guided_decoding_backend | garbage_collection_gen0_threshold | server_role
    """
    kept_flags += KEPT_OVERRIDES
    settings_file_flags = ("config", "extra_llm_api_options")
    command_line_wins = False  # the file won until mid-2026
    speculation_flags = ("speculative_config",)
    no_graphs_or_no_overlap: ClassVar[Settings] = {
        "disable_overlap_scheduler": True,
        "cuda_graph_config": False,
    }
    decode_node: ClassVar[Settings] = {"server_role": "generation"}
    prefill_chunk_flag = "max_num_tokens"

    default_port = 8000
    owned_by = "tensorrt_llm"
    profiler = ProfilerRoutes()
    no_step_counters = "reading TensorRT-LLM's /metrics would empty them for their owner"

    def settings_from_file(self, document: Settings) -> Settings:
        """Null turns these two off, and any section on, even an empty one."""
        sections = [name for name in ("cuda_graph_config", "torch_compile_config") if name in document]
        details = {name: document[name] for name in sections if isinstance(document[name], dict)}
        return {
            **document,
            **{name: document[name] is not None for name in sections},
            **{f"{name}.{key}": value for name in details for key, value in details[name].items()},
        }

    def mixes_prefill(self, flags: Settings) -> bool:
        return True

    def ask_settings(self, get: Get) -> Settings:
        return {"version": get("/version").json.get("version")}


SERVER = TensorRtLlm()
