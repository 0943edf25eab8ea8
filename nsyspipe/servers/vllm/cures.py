"""Which of vLLM's settings cure each finding."""

import re
from collections.abc import Sequence

from nsyspipe.servers.cures import GRAPHS_COST, OVERLAPS, PREFILLS_TOGETHER, SM120, Advice, Cures, round_up

PCIE_ALL_REDUCE = "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC"
FLASHINFER_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"
# Each can be given as a flag, or as a key of a flag whose value is JSON.
ATTENTION_BACKEND = ("attention_backend", "attention_config.backend")
GRAPH_SIZES = ("cudagraph_capture_sizes", "compilation_config.cudagraph_capture_sizes")
LARGEST_GRAPH = ("max_cudagraph_capture_size", "compilation_config.max_cudagraph_capture_size")
LARGEST_PREFILL_GRAPH = "max_prefill_cudagraph_capture_tokens"
DEFAULT_LARGEST_GRAPH = 512
IN_JSON = "If `-cc` is given as JSON, put the key there instead, since the dotted form replaces the JSON."


class VllmCures(Cures):
    """Its flags are only those that were typed, so one that is absent has its default."""

    chunk_setting = "max_num_batched_tokens"

    def launch_bound(self) -> Advice:
        launch, mode = self.situation.launch, self.word("compilation_config.cudagraph_mode")
        level = self.number("optimization_level")
        if launch == "whole graph":
            return
        if self.flags.get("enforce_eager"):
            yield "Remove `--enforce-eager`."
        elif self.situation.phase == "prefill":
            yield from list(self.prefill_graphs()) or self.larger_chunks()
        elif not mode and level in (0, 1) and not self.compiler_is_off:
            yield f"Add `-O2`. At `-O{level}` a decode step is not one FULL graph."
        elif (self.compiler_is_off or level == 0) and mode not in ("full", "full_decode_only"):
            # Graphs in pieces need the compiler: without it, asking for them turns all graphs off.
            yield self.compile_with("cudagraph_mode", "FULL_DECODE_ONLY")
        elif mode in ("none", "piecewise"):
            yield self.compile_with("cudagraph_mode", "FULL_AND_PIECEWISE")
        elif self.situation.flags is None:
            if launch == "pieces":
                yield self.compile_with("cudagraph_mode", "FULL_AND_PIECEWISE")
            else:
                yield "Remove `--enforce-eager` if it is given."
                yield "If not, the batch is too large for the graphs."
                yield from self.larger_graphs()
        elif larger := list(self.larger_graphs()):
            yield from larger
        elif launch == "pieces":
            yield from self.default_backend(*ATTENTION_BACKEND)
            yield "vLLM falls back to pieces if its attention cannot run in a FULL graph: see its log."
        elif launch == "eager":
            yield "No flag turns CUDA graphs off: vLLM did so itself, and its log says why at start-up."

    def prefill_graphs(self) -> Advice:
        mode = self.word("compilation_config.cudagraph_mode")
        level = self.number("optimization_level")
        if level == 0 and not mode:
            yield "Add `-O2`."
        elif mode in ("none", "full_decode_only") and level != 0 and not self.compiler_is_off:
            yield self.compile_with("cudagraph_mode", "FULL_AND_PIECEWISE")
        elif self.compiler_is_off:
            yield self.compile_with("mode", 3) + " Graphs for prefill need the compiler."
        elif larger := list(self.larger_prefill_graphs()):
            yield from larger
            if self.situation.flags is None:
                yield "`--enforce-eager` must go too, if it is given."
        elif self.situation.flags is None and self.situation.launch == "eager":
            yield "Remove `--enforce-eager` if it is given."

    def larger_prefill_graphs(self) -> Advice:
        """Since 0.35 prefill has sizes of its own, unless the shared ones are given."""
        listed, own = self.sizes(*GRAPH_SIZES), self.number(f"compilation_config.{LARGEST_PREFILL_GRAPH}")
        shared = listed[-1] if listed else self.number(*LARGEST_GRAPH)
        default = min(
            2 * (self.number("max_running_requests") or DEFAULT_LARGEST_GRAPH), DEFAULT_LARGEST_GRAPH
        )
        if size := self.prefill_graph_above(own or shared or default):
            if own or (self.situation.version and not self.before(0, 35) and not shared):
                yield self.compile_with(LARGEST_PREFILL_GRAPH, size)
            else:
                yield self.default_graphs_up_to(size)
            yield f"Prefills of {self.situation.uncovered_batch} tokens then replay graphs. {GRAPHS_COST}"

    def graph_miss(self) -> Advice:
        if self.situation.phase == "decode":
            yield from self.larger_graphs()

    def larger_graphs(self) -> Advice:
        """Sizes count tokens. vLLM refuses a size that is given both as a flag and in `-cc`."""
        per_request = 1 + (self.number("speculative_config.num_speculative_tokens", "spec_tokens") or 0)
        limit = self.number("max_running_requests")
        requests = self.batch_to_cover(limit)
        if not requests:
            return
        needed = (self.batch or requests) * per_request
        size = round_up(requests * per_request, 8 if requests * per_request <= 256 else 16)
        listed = self.sizes(*GRAPH_SIZES)
        given = listed[-1] if listed else self.number(*LARGEST_GRAPH)
        most_requests = "max_decode_cudagraph_capture_requests"
        if (self.number(f"compilation_config.{most_requests}") or requests) < (self.batch or requests):
            yield self.compile_with(most_requests, requests)
        elif given and given < needed:
            yield self.default_graphs_up_to(size) + f" The graphs end at {given} tokens."
        elif not given and (needed > DEFAULT_LARGEST_GRAPH or self.situation.flags is None):
            yield self.default_graphs_up_to(size)

    def graph_padding(self) -> Advice:
        batch, padded = self.situation.uncovered_batch, self.situation.padded_to
        if not batch or not padded:
            return
        usual, listed = round_up(batch, 8 if batch <= 256 else 16), self.sizes(*GRAPH_SIZES)
        reason = f" vLLM's own sizes pad {batch} tokens to {usual} at most."
        if usual < padded and listed:
            yield self.default_graphs_up_to(round_up(listed[-1], 16)) + reason
        elif usual < padded and self.situation.flags is None:
            yield "Remove `--cudagraph-capture-sizes`, or that key of `-cc`." + reason
        elif batch <= 32 and not listed and not self.before(0, 19) and "performance_mode" not in self.flags:
            yield "Add `--performance-mode interactivity`. It captures a graph for every batch up to 32."

    def default_graphs_up_to(self, size: int) -> str:
        """A list of sizes would override the largest."""
        start = "Add"
        if GRAPH_SIZES[0] in self.flags:
            start = "Remove `--cudagraph-capture-sizes` and add"
        elif GRAPH_SIZES[1] in self.flags:
            start = "Take `cudagraph_capture_sizes` out of `-cc`, and add"
        if LARGEST_GRAPH[1] in self.flags:
            return f"{start} `-cc.max_cudagraph_capture_size={size}`. {IN_JSON}"
        return f"{start} `--max-cudagraph-capture-size {size}`."

    def compile_with(self, key: str, value: str | int) -> str:
        change = f"Add `-cc.{key}={value}`."
        has_config = any(name.startswith("compilation_config.") for name in self.flags)
        return f"{change} {IN_JSON}" if has_config or self.situation.flags is None else change

    def host_stall(self) -> Advice:
        """vLLM freezes its heap by itself, so no setting helps against garbage collection."""
        if self.cause not in (None, "every step"):
            return
        method = self.word("speculative_config.method", "spec_method")
        turned_off = self.flags.get("async_scheduling") is False
        if method == "ngram" and not self.before(0, 19):
            also = ", and remove `--no-async-scheduling`" if turned_off else ""
            yield f"Change the speculative method from `ngram` to `ngram_gpu`{also}. {OVERLAPS}"
        elif method and not re.search("eagle|mtp|dflash|dspark|ngram_gpu", method):
            return  # the other methods rule it out
        elif self.before(0, 14):
            if not self.flags.get("async_scheduling") and not method and self.size("pp") == 1:
                yield f"Add `--async-scheduling`. {OVERLAPS}"
        elif turned_off:
            yield f"Remove `--no-async-scheduling`. {OVERLAPS}"
        elif self.situation.flags is None and self.situation.overlaps is False:
            yield "Remove `--no-async-scheduling` if it is given."
        else:
            yield from self.larger_chunks()

    def slow_sampling(self) -> Advice:
        if not self.sorts_vocabulary:
            return
        on = self.flags.get(FLASHINFER_SAMPLER)
        if on is False or (on is None and (self.before(0, 26) or self.situation.flags is None)):
            yield f"Set `{FLASHINFER_SAMPLER}=1`. It applies top-k and top-p without sorting."
        else:
            yield "No setting helps: vLLM sorts when a request has a `seed`, or FlashInfer is missing."

    def imbalance(self) -> Advice:
        if self.cause != "moe":
            return
        ranks = self.size("tp") * self.size("dp")
        formats = (self.word("quantization"), self.checkpoint_format.get("quant_method"))
        if self.situation.flags is None:
            yield "Add `--enable-eplb` if the experts are spread with `--enable-expert-parallel`."
        elif not self.flags.get("enable_expert_parallel"):
            return  # every rank holds a slice of every expert
        elif self.flags.get("enable_eplb"):
            if not self.number("eplb_config.num_redundant_experts"):
                yield f"Add `--eplb-config.num_redundant_experts {ranks}`. Busy experts then get copies."
        elif not self.is_quantized or "fp8" in formats:
            yield "Add `--enable-eplb`. It moves experts between the ranks by their load."
        elif self.size("dp") == 1:  # EPLB refuses some quantised experts at start-up
            yield "Remove `--enable-expert-parallel`. Every rank then holds an equal slice of every expert."

    def without_pipeline(self, ranks: int) -> str:
        return f"Remove `--pipeline-parallel-size` and add `--tensor-parallel-size {ranks}`."

    def faster_all_reduce(self) -> Advice:
        if self.could_reduce_directly and self.flags.get("disable_custom_all_reduce"):
            yield "Remove `--disable-custom-all-reduce`."
        elif self.could_reduce_over_pcie and self.flags.get(PCIE_ALL_REDUCE):
            yield "The PCIe all-reduce is asked for but does not run: vLLM's log says why at start-up."
        elif self.could_reduce_over_pcie:
            start = "Upgrade to vLLM 0.30 or newer, and set" if self.before(0, 30) else "Set"
            yield (
                f"{start} `{PCIE_ALL_REDUCE}=1` if `nsyspipe audit` finds peer access between the GPUs. It "
                "replaces NCCL with FlashInfer's all-reduce for GPUs without NVLink. Without peer access, "
                "vLLM would not start."
            )
        elif self.could_reduce_directly and self.situation.flags is None:
            yield "Remove `--disable-custom-all-reduce` if it is given."

    def bulk_copy(self) -> Advice:
        if self.cause == "host":
            if self.flags.get("kv_offloading_size"):
                yield "Remove `--kv-offloading-size`, unless the prefixes that it keeps save more than this."
            elif self.word("kv_transfer_config.kv_role") == "kv_both" and not self.is_disaggregated:
                yield "Remove `--kv-transfer-config`, unless the prefixes that it keeps save more than this."
            if self.flags.get("cpu_offload_gb"):
                yield "Remove `--cpu-offload-gb` if the weights fit on the GPUs."
        elif self.has_fp8_cache("kv_cache_dtype"):
            yield from self.default_backend(*ATTENTION_BACKEND)
            if self.could_cache_bf16:
                yield (
                    "Add `--kv-cache-dtype bfloat16` if the copies are casts of the FP8 cache. "
                    "The cache then holds half as many tokens."
                )

    def tiny_kernels(self) -> Advice:
        reason = " torch.compile then fuses small kernels."
        if self.flags.get("enforce_eager"):
            yield "Remove `--enforce-eager`." + reason
        elif self.compiler_is_off:
            yield self.compile_with("mode", 3) + reason
        elif self.number("optimization_level") == 0:
            yield "Add `-O2`." + reason

    def below_floor(self) -> Advice:
        quantized = self.cause in ("fp4 products", "fp8 products", "integer products")
        quantized |= self.cause == "mlp" and self.is_quantized
        if self.cause == "attention":
            yield from self.kernel_of(*ATTENTION_BACKEND)
        elif self.cause == "experts" or (self.cause == "mlp" and self.has_experts):
            # vLLM never picks b12x by itself.
            on_sm120 = self.is_nvfp4 and self.on(SM120) and not self.before(0, 26)
            suited = ["flashinfer_b12x", "marlin"] if on_sm120 else []
            yield from self.kernel_of("moe_backend", "kernel_config.moe_backend", suited)
        elif self.cause == "linear_attention" and not self.before(0, 26):
            if self.has_mamba and self.situation.phase == "decode":
                yield from self.chooses_kernel("--mamba-backend", "")
            elif not self.has_mamba and self.situation.phase == "prefill":
                yield from self.chooses_kernel("--gdn-prefill-backend", "")
        elif quantized and not self.before(0, 26):
            yield from self.kernel_of("linear_backend", "kernel_config.linear_backend")

    def kernel_of(self, flag: str, key: str, suited: Sequence[str] = ()) -> Advice:
        chosen = [*self.default_backend(flag, key)]
        yield from chosen or self.chooses_kernel(f"--{flag.replace('_', '-')}", "", suited)

    def default_backend(self, flag: str, key: str) -> Advice:
        for name in (flag, key):
            if self.word(name) not in ("", "auto"):
                head, dot, rest = name.partition(".")
                yield f"Remove `--{head.replace('_', '-')}{dot}{rest}`. vLLM then picks one for the GPU."

    def prefill_interference(self) -> Advice:
        if self.is_disaggregated:
            return
        if self.flags.get("enable_prefix_caching") is False:
            yield "Remove `--no-enable-prefix-caching` if prompts share prefixes."
        if self.flags.get("enable_chunked_prefill") is False:
            yield "Remove `--no-enable-chunked-prefill`. A long prompt then stops no other request."
        together = self.size("dp") > 1 and self.has_experts and not self.before(0, 26)
        if together and (self.number("prefill_schedule_interval") or 1) == 1:
            yield f"Add `--prefill-schedule-interval 8`. {PREFILLS_TOGETHER}"
        yield (
            "Only prefill on other GPUs, with `--kv-transfer-config`, takes all of this time away. "
            "A lower `--max-num-batched-tokens` shortens each pause, but not their sum."
        )

    @property
    def compiler_is_off(self) -> bool:
        mode = self.word("compilation_config.mode", "compilation_config.level")
        return mode not in ("", "3", "vllm_compile")

    @property
    def is_disaggregated(self) -> bool:
        role = self.word("kv_transfer_config.kv_role")
        return role in ("kv_producer", "kv_consumer") or "nixl" in self.word(
            "kv_transfer_config.kv_connector"
        )
