"""Which of TensorRT-LLM's settings cure each finding."""

from nsyspipe.servers.cures import OVERLAPS, PREFILLS_TOGETHER, Advice, Cures, round_up

DEFAULT_LARGEST_GRAPH = 128
DEFAULT_GC_THRESHOLD = 20_000


class TensorRtLlmCures(Cures):
    """Its settings are those that were typed. All that are named here go in its YAML file."""

    chunk_setting = "max_num_tokens"

    def with_chunks_of(self, tokens: int) -> str:
        return f"Add `--max_num_tokens {tokens}`, and set `enable_chunked_prefill: true` in the YAML file."

    def launch_bound(self) -> Advice:
        if self.situation.phase == "prefill":
            asked = self.flags.get("torch_compile_config.enable_piecewise_cuda_graph")
            if self.situation.launch == "eager" and not asked:
                yield _set("torch_compile_config: {enable_piecewise_cuda_graph: true}")
                yield "Not every model can be compiled: try it on a spare server first."
            else:
                yield from self.larger_chunks()
        elif self.situation.launch != "whole graph":
            yield from self.graph_miss()

    def graph_miss(self) -> Advice:
        """Without padding, which is off by default, only the batch sizes that were captured use a graph."""
        listed = self.sizes("cuda_graph_config.batch_sizes")
        largest = (
            listed[-1] if listed else self.number("cuda_graph_config.max_batch_size") or DEFAULT_LARGEST_GRAPH
        )
        pads = self.flags.get("cuda_graph_config.enable_padding")
        if self.situation.phase == "decode" and (not pads or (self.batch or 0) > largest):
            yield _graphs_up_to(max(self.batch_to_cover(self.number("max_running_requests")) or 0, largest))

    def graph_padding(self) -> Advice:
        listed = self.sizes("cuda_graph_config.batch_sizes")
        batch, padded = self.situation.uncovered_batch, self.situation.padded_to
        if listed and batch and padded and round_up(batch, 8) < padded:
            sizes = sorted({*listed, round_up(batch, 8)})
            yield _set(f"cuda_graph_config: {{enable_padding: true, batch_sizes: {sizes}}}")
        elif batch and padded and round_up(batch, 8) < padded:
            yield f"List the sizes in `cuda_graph_config.batch_sizes`, {round_up(batch, 8)} among them."

    def host_stall(self) -> Advice:
        if self.cause == "garbage collection":
            threshold = self.number("garbage_collection_gen0_threshold") or DEFAULT_GC_THRESHOLD
            yield _set(f"garbage_collection_gen0_threshold: {5 * max(threshold, DEFAULT_GC_THRESHOLD)}")
        elif self.cause in (None, "every step") and self.word("server_role") != "context":
            unknown = self.situation.flags is None and self.situation.overlaps is False
            if self.flags.get("disable_overlap_scheduler") or unknown:
                yield _set("disable_overlap_scheduler: false")
                yield OVERLAPS

    def imbalance(self) -> Advice:
        balances = any(name.startswith("moe_config.load_balancer") for name in self.flags)
        if self.cause == "moe" and self.size("ep") > 1 and not balances:
            if not self.flags.get("enable_attention_dp") and self.splits_over(self.size("tp")):
                yield _set("moe_expert_parallel_size: 1")
                yield "Every rank then holds an equal slice of every expert. `--ep_size` must go too."
            else:
                yield "`moe_config.load_balancer` moves experts by their load: see its guide to Wide-EP."

    def without_pipeline(self, ranks: int) -> str:
        return f"Remove `--pp_size` and add `--tp_size {ranks}`."

    def faster_all_reduce(self) -> Advice:
        if self.word("allreduce_strategy") == "nccl" and self.could_reduce_directly:
            yield _set("allreduce_strategy: AUTO")

    def bulk_copy(self) -> Advice:
        if self.cause == "host" and self.number("kv_cache_config.host_cache_size"):
            yield "Remove `host_cache_size` from `kv_cache_config`, unless its prefixes save more than this."
        elif self.cause != "host" and self.has_fp8_cache("kv_cache_config.dtype"):
            yield from self.default_attention()

    def below_floor(self) -> Advice:
        if self.cause == "attention":
            yield from self.default_attention()
        elif self.cause in ("experts", "mlp") and self.word("moe_config.backend") == "vanilla":
            yield _set("moe_config: {backend: CUTLASS}")
        elif self.cause == "experts":
            yield from self.chooses_kernel("moe_config.backend", self.word("moe_config.backend").upper())

    def default_attention(self) -> Advice:
        if self.word("attn_backend") not in ("", "trtllm"):
            yield _set("attn_backend: TRTLLM")

    def prefill_interference(self) -> Advice:
        if self.word("server_role") in ("context", "generation"):
            return
        if self.flags.get("enable_attention_dp") and not self.flags.get("attention_dp_config.enable_balance"):
            yield _set("attention_dp_config: {enable_balance: true}")
            yield PREFILLS_TOGETHER
        if self.flags.get("kv_cache_config.enable_block_reuse") is False:
            yield "Remove `enable_block_reuse: false` from `kv_cache_config` if prompts share prefixes."
        yield "Only prefill on other GPUs, with `trtllm-serve disaggregated`, takes all of this time away."


def _set(setting: str) -> str:
    return f"Set `{setting}` in the YAML file of `--extra_llm_api_options`."


def _graphs_up_to(batch: int) -> str:
    return _set(f"cuda_graph_config: {{enable_padding: true, max_batch_size: {batch}}}")
