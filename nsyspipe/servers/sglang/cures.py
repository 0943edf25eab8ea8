"""Which of SGLang's settings cure each finding."""

from nsyspipe.servers.cures import (
    GRAPHS_COST,
    HOPPER,
    OVERLAPS,
    PREFILLS_TOGETHER,
    SM100,
    SM120,
    Advice,
    Cures,
    round_up,
)

PHASE_FLAGS = (0, 5, 14)  # the release that gave decode and prefill their own graph flags
MOST_GRAPHS = 64  # with one for each batch size, more take long to capture
# Settings that rule a change out, or show that it is made already.
AGAINST_UNPADDED = ("disable_cuda_graph_padding", "enable_torch_compile", "cuda_graph_bs_decode")
AGAINST_COMPILING = ("enable_torch_compile", "disable_cuda_graph_padding")
AGAINST_DELAYER = ("enable_prefill_delayer", "disable_overlap_schedule")
AGAINST_MIXING = ("enable_mixed_chunk", "speculative_algorithm", "enable_hisparse")
AGAINST_FUSION = (
    "flashinfer_allreduce_fusion_backend",
    "enable_flashinfer_allreduce_fusion",
    "enforce_disable_flashinfer_allreduce_fusion",
)
NVSWITCH = rf"{HOPPER}|\bG?B[123]00\b"  # GPUs whose switch can reduce
PCIE_ALL_REDUCE = "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE"


class SGLangCures(Cures):
    """Its flags are the values in force, so some were chosen by SGLang itself and not typed."""

    chunk_setting = "chunked_prefill_size"

    def launch_bound(self) -> Advice:
        if self.situation.phase == "prefill":
            graphs, chunks = list(self.prefill_graphs()), list(self.larger_chunks())
            yield from graphs or chunks or self.why_no_prefill_graphs()
        elif self.situation.launch != "whole graph":
            yield from list(self.decode_graphs()) or self.larger_graphs()

    def decode_graphs(self) -> Advice:
        backend = self.word("decode_attention_backend", "attention_backend")
        kind = self.word("cuda_graph_config.decode.backend", "cuda_graph_backend_decode")
        switches = [
            name for name in ("disable_decode_cuda_graph", "disable_cuda_graph") if self.flags.get(name)
        ]
        if backend in ("torch_native", "flex_attention"):
            flag = "decode-attention" if "decode_attention_backend" in self.flags else "attention"
            yield f"Remove `--{flag}-backend {backend}`. That backend turns CUDA graphs off."
        elif self.word("moe_a2a_backend") == "deepep" and self.word("deepep_mode") == "normal":
            yield "Add `--deepep-mode auto`. The mode `normal` turns CUDA graphs off."
        elif switches:
            yield f"Remove `--{switches[0].replace('_', '-')}`."
        elif self.word("cuda_graph_backend_decode") in ("disabled", "breakable") or kind == "breakable":
            yield "Add `--cuda-graph-backend-decode full`."
        elif kind == "disabled":
            yield "No flag turns CUDA graphs off: SGLang did so itself, and its log says why at start-up."
        elif self.situation.flags is None:
            if self.situation.launch == "pieces":
                yield "Add `--cuda-graph-backend-decode full`."
            else:
                yield f"Remove `--disable{self.phase_suffix}-cuda-graph` if it is given."
                if not self.situation.version:
                    yield "Before SGLang 0.5.14 it is `--disable-cuda-graph`."
                yield "If it is not given, the batch is too large for the graphs."
                yield from self.larger_graphs()

    def prefill_graphs(self) -> Advice:
        off = (
            "--disable-piecewise-cuda-graph" if self.before(*PHASE_FLAGS) else "--disable-prefill-cuda-graph"
        )
        kind = self.word("cuda_graph_config.prefill.backend")
        largest = self.number("cuda_graph_config.prefill.max_bs", "piecewise_cuda_graph_max_tokens")
        if self.any_on("disable_prefill_cuda_graph", "disable_piecewise_cuda_graph"):
            yield f"Remove `{off}`."
        elif self.word("cuda_graph_backend_prefill") == "disabled":
            yield "Remove `--cuda-graph-backend-prefill disabled`."
        elif kind == "disabled" and self.size("pp") > 1:
            yield "Add `--cuda-graph-backend-prefill breakable`. With a pipeline it is off by default."
        elif kind != "disabled" and largest and (size := self.prefill_graph_above(largest)):
            flag = (
                "piecewise-cuda-graph-max-tokens"
                if self.before(*PHASE_FLAGS)
                else "cuda-graph-max-bs-prefill"
            )
            yield f"Add `--{flag} {size}`. The graphs end at {largest} tokens. {GRAPHS_COST}"
        elif not (kind or largest) and self.situation.phase == "prefill" and self.situation.launch == "eager":
            yield f"Remove `{off}` if it is given."

    def why_no_prefill_graphs(self) -> Advice:
        if self.word("cuda_graph_config.prefill.backend") == "disabled":
            if self.flags.get("enable_two_batch_overlap"):
                yield "Remove `--enable-two-batch-overlap`. It turns the graphs for prefill off."
            else:
                yield "SGLang has turned the graphs for prefill off itself, and its log says why at start-up."

    def faster_large_all_reduce(self) -> Advice:
        has_switch = self.on(NVSWITCH) and not self.over_pcie and self.tp_ranks > 2
        settled = self.any_on("enable_nccl_nvls", "enable_symm_mem", "enable_deterministic_inference")
        if has_switch and self.reduces_with_nccl and not settled:
            yield "Add `--enable-nccl-nvls`. The NVLink switch then does the sums."
        else:
            yield from super().faster_large_all_reduce()

    def graph_miss(self) -> Advice:
        if self.situation.phase == "decode":
            yield from self.larger_graphs()

    def larger_graphs(self) -> Advice:
        largest = self.largest_graph
        if largest and self.batch and self.batch <= largest:
            return
        limit = self.number("max_running_requests")
        size = self.batch_to_cover(limit and max(limit // self.attention_replicas, 1))
        if size and size > (largest or 0):
            yield self.default_graphs_up_to(size) + (
                f" The graphs end at a batch of {largest}." if largest else ""
            )
            if not self.sizes("cuda_graph_bs_decode") and "cuda_graph_max_bs_decode" not in self.flags:
                yield f"A list in `--cuda-graph-bs{self.phase_suffix}` would override it."

    def graph_padding(self) -> Advice:
        batch, padded, largest = self.situation.uncovered_batch, self.situation.padded_to, self.largest_graph
        if not batch or not padded:
            return
        usual = round_up(batch, 8 if batch <= 256 else 16 if batch <= 512 else 32)
        if usual < padded:
            # The sizes are coarser than SGLang's own, so a list was given.
            suffix, size = self.phase_suffix, max(largest or 0, padded)
            yield f"Remove `--cuda-graph-bs{suffix}` and add `--cuda-graph-max-bs{suffix} {size}`."
            yield f"SGLang's own sizes pad a batch of {batch} to {usual} at most."
        elif largest and largest <= MOST_GRAPHS and not self.any_on(*AGAINST_UNPADDED):
            yield "Add `--disable-cuda-graph-padding`. It captures a graph for every batch size."

    def default_graphs_up_to(self, size: int) -> str:
        change = f"`--cuda-graph-max-bs{self.phase_suffix} {size}`."
        listed = self.sizes("cuda_graph_bs_decode")
        return f"Remove `--cuda-graph-bs-decode` and add {change}" if listed else f"Add {change}"

    def host_stall(self) -> Advice:
        if self.cause == "garbage collection":
            yield "Send `POST /freeze_gc` to the warm server, so that Python stops scanning what it holds."
            if not self.before(1, 0) and "gc_threshold" not in self.flags:
                yield "If the pauses return, add `--gc-threshold 50000`."
        elif self.cause in (None, "every step"):
            yield from list(self.overlap()) or self.larger_chunks()

    def overlap(self) -> Advice:
        speculation = self.word("speculative_algorithm")
        if self.situation.flags is None:
            if self.situation.overlaps is False:
                yield "Remove `--disable-overlap-schedule` if it is given."
        elif not self.flags.get("disable_overlap_schedule") or self.size("pp") > 1:
            return  # it is on, or a pipeline forces it off
        elif speculation and self.before(0, 5, 11):
            if speculation != "ngram" and (self.number("speculative_eagle_topk") or 1) == 1:
                yield "Set `SGLANG_ENABLE_SPEC_V2=1`. Without it, speculation turns overlap off."
        else:
            yield f"Remove `--disable-overlap-schedule`. {OVERLAPS}"
            if speculation or self.config("linear_conv_kernel_dim", "mamba_d_state", "ssm_state_size"):
                yield "If it is not given, SGLang turned overlap off itself, and its log says why."

    def slow_sampling(self) -> Advice:
        chosen = self.word("sampling_backend") != "flashinfer"
        if self.sorts_vocabulary and chosen and not self.flags.get("enable_deterministic_inference"):
            yield "Add `--sampling-backend flashinfer`. It applies top-k and top-p without sorting."

    def imbalance(self) -> Advice:
        ranks = self.size("ep")
        takes_turns = self.word("load_balance_method") in ("", "auto", "round_robin")
        if self.cause == "moe" and self.situation.flags is None:
            yield "Add `--enable-eplb` if the experts are spread with `--ep-size`."
        elif self.cause == "moe" and ranks > 1 and not self.flags.get("enable_lora"):
            if not self.flags.get("enable_eplb"):
                if self.word("moe_runner_backend") != "flashinfer_megamoe":
                    yield "Add `--enable-eplb`. It moves experts between the ranks by their load."
            elif not self.number("ep_num_redundant_experts"):
                yield f"Add `--ep-num-redundant-experts {ranks}`. Busy experts then get copies."
        elif self.cause == "attention" and self.attention_replicas > 1 and takes_turns:
            yield "Add `--load-balance-method total_tokens`. It evens out the replicas' contexts."

    def without_pipeline(self, ranks: int) -> str:
        return f"Remove `--pp-size` and add `--tp-size {ranks}`."

    def faster_all_reduce(self) -> Advice:
        if self.flags.get("enable_deterministic_inference"):
            return  # it fixes the order of the sums, which rules out every faster kernel
        if self.could_reduce_directly and self.flags.get("disable_custom_all_reduce"):
            yield "Remove `--disable-custom-all-reduce`."
        elif self.could_reduce_over_pcie and not self.is_float16:
            if self.flags.get(PCIE_ALL_REDUCE):
                yield "The PCIe all-reduce is asked for but does not run: SGLang's log says why at start-up."
            else:
                start = "Upgrade to SGLang 0.5.21 or newer, and set" if self.before(0, 5, 21) else "Set"
                yield (
                    f"{start} `{PCIE_ALL_REDUCE}=1`. It replaces NCCL with FlashInfer's all-reduce for GPUs "
                    "without NVLink. `nsyspipe audit` shows whether they have the peer access that it needs."
                )
        elif self.could_reduce_directly and self.situation.flags is None:
            yield "Remove `--disable-custom-all-reduce` if it is given."
        elif self.on(HOPPER) and self.has_experts and self.one_node and not self.over_pcie:
            asked = self.any_on(*AGAINST_FUSION) or self.runs("allreduce_fusion")
            if not asked and self.attention_replicas == 1 and not self.before(*PHASE_FLAGS):
                yield "Add `--flashinfer-allreduce-fusion-backend auto`. It fuses all-reduce and norm."

    def bulk_copy(self) -> Advice:
        if self.cause == "host":
            if self.flags.get("enable_hierarchical_cache") and self.word("hicache_write_policy") in (
                "",
                "write_through",
            ):
                yield "Add `--hicache-write-policy write_through_selective`. It copies only reused prefixes."
            if self.number("cpu_offload_gb"):
                yield "Remove `--cpu-offload-gb` if the weights fit on the GPUs."
        elif self.is_glm5_on_sm120:
            yield from self.sparse_attention_on_sm120()
        elif self.has_fp8_cache("kv_cache_dtype") and self.could_cache_bf16:
            yield (
                "Add `--kv-cache-dtype bf16` if the copies are casts of the FP8 cache. "
                "The cache then holds half as many tokens."
            )

    def sparse_attention_on_sm120(self) -> Advice:
        """SGLang starts with no other sparse kernel there, nor with this one on a BF16 cache."""
        in_use = self.word("dsa_decode_backend") == "flashinfer_sparse_mla"
        backend = self.word("decode_attention_backend", "attention_backend")
        if (in_use and backend in ("", "dsa")) or self.runs("sparse_mla_decode"):
            return
        change = "`--attention-backend dsa --dsa-prefill-backend flashinfer_sparse_mla "
        change += "--dsa-decode-backend flashinfer_sparse_mla"
        if self.word("kv_cache_dtype") not in ("", "auto", "fp8_e4m3"):
            change += " --kv-cache-dtype fp8_e4m3"
        steps = [
            *(["upgrade to SGLang 0.5.17 or newer"] if self.before(0, 5, 17) else []),
            *(
                f"remove `--{each}-attention-backend`"
                for each in ("prefill", "decode")
                if f"{each}_attention_backend" in self.flags
            ),
            f"add {change}`",
        ]
        sentence = ", then ".join(steps)
        yield f"{sentence[0].upper()}{sentence[1:]}."
        yield "On this GPU it is the kernel that reads the FP8 cache as it is."

    def tiny_kernels(self) -> Advice:
        """torch.compile is experimental in SGLang, so only for plain models. It stops at a batch of 32."""
        plain = self.situation.model_config and not (self.has_experts or self.is_quantized)
        excluded = self.any_on(*AGAINST_COMPILING)
        if plain and not excluded and self.situation.launch == "whole graph" and (self.batch or 1) <= 32:
            yield "Add `--enable-torch-compile`. It fuses small kernels, and makes start-up minutes longer."

    def below_floor(self) -> Advice:
        if self.cause == "attention":
            yield from self.attention_kernel()
        elif self.cause == "experts" or (self.cause == "mlp" and self.has_experts):
            yield from self.expert_kernel()
        elif self.cause == "fp4 products" or (self.cause == "mlp" and self.runs("e2m1|fp4")):
            backend = self.word("fp4_gemm_runner_backend")
            if self.on(SM120) and backend in ("", "auto", "flashinfer_cutlass"):
                yield "Add `--fp4-gemm-backend flashinfer_cudnn` if you have CUDA 13 and cuDNN 9.15 or newer."
            else:
                yield from self.chooses_kernel("--fp4-gemm-backend", backend)
        elif self.cause == "fp8 products":
            yield from self.chooses_kernel("--fp8-gemm-backend", self.word("fp8_gemm_runner_backend"))
        elif self.cause == "linear_attention":
            family = "mamba" if self.has_mamba else "linear_attn"
            yield from self.chooses_kernel(
                f"--{family.replace('_', '-')}-backend", self.word(f"{family}_backend")
            )
        elif self.cause == "16-bit products":
            yield from self.bf16_kernel()
        elif self.cause == "indexer" and not self.before(1, 0):
            yield from self.chooses_kernel("--dsa-topk-backend", self.word("dsa_topk_backend"))
            if self.on(SM100):
                yield "`--dsa-paged-mqa-logits-backend cutedsl` replaces the kernel that scores."

    def bf16_kernel(self) -> Advice:
        """The flag's own kernels take only a few rows of BF16. All else goes to cuBLAS whatever it says."""
        if self.before(1, 0) or self.is_float16 or self.situation.phase != "decode":
            return
        backend = self.word("bf16_gemm_backend")
        if self.on(SM100) and not self.flags.get("enable_deterministic_inference"):
            other = "cutedsl" if backend == "torch" else "torch"
            yield from self.chooses_kernel("--bf16-gemm-backend", backend, [other])
        elif self.on(f"{HOPPER}|{SM120}") and backend == "gemv":
            yield from self.chooses_kernel("--bf16-gemm-backend", backend, ["auto"])
        elif self.on(f"{HOPPER}|{SM120}") and self.batch == 1 and not self.word("speculative_algorithm"):
            yield from self.chooses_kernel("--bf16-gemm-backend", backend, ["gemv"])

    def attention_kernel(self) -> Advice:
        phase = self.situation.phase
        backend = self.word(f"{phase}_attention_backend", "attention_backend")
        flag = f"{phase}-attention" if f"{phase}_attention_backend" in self.flags else "attention"
        if self.is_glm5_on_sm120:
            yield from self.sparse_attention_on_sm120()
        elif backend in ("triton", "torch_native", "flex_attention"):
            yield f"Remove `--{flag}-backend {backend}` if it is given."
            yield "SGLang then picks the fastest for the GPU and the model."
        elif self.config("index_topk"):
            family = "nsa" if backend == "nsa" else "dsa"
            current = self.word(f"dsa_{phase}_backend", f"nsa_{phase}_backend")
            yield from self.chooses_kernel(f"--{family}-{phase}-backend", current)
        else:
            yield from self.chooses_kernel(f"--{flag}-backend", backend)

    def expert_kernel(self) -> Advice:
        backend, suited = self.word("moe_runner_backend"), []
        if self.is_nvfp4 and self.on(f"{SM120}|{SM100}"):
            suited = (
                ["flashinfer_cutlass", "marlin"]
                if self.on(SM120)
                else ["flashinfer_trtllm", "flashinfer_cutlass"]
            )
            suited = suited[1:] if backend in ("", "auto") else suited  # SGLang's own choice is the first
        yield from self.chooses_kernel("--moe-runner-backend", backend, suited)

    def prefill_interference(self) -> Advice:
        if self.word("disaggregation_mode") in ("prefill", "decode"):
            return
        yield from self.prefill_graphs()
        if self.flags.get("disable_radix_cache"):
            yield "Remove `--disable-radix-cache` if prompts share prefixes."
        if self.attention_replicas > 1:
            if not self.any_on(*AGAINST_DELAYER):
                yield f"Add `--enable-prefill-delayer`. {PREFILLS_TOGETHER}"
        elif self.cause == "separate" and not self.any_on(*AGAINST_MIXING):
            chunks = (self.number("chunked_prefill_size") or 1) > 0
            if chunks and self.size("pp") == 1:
                yield "Add `--enable-mixed-chunk`. Each prefill step then also decodes."
        yield "Only prefill on other GPUs, with `--disaggregation-mode`, takes all of this time away."

    @property
    def phase_suffix(self) -> str:
        return "" if self.before(*PHASE_FLAGS) else "-decode"

    @property
    def largest_graph(self) -> int | None:
        listed = self.sizes("cuda_graph_config.decode.bs", "cuda_graph_bs_decode", "cuda_graph_bs")
        names = ("cuda_graph_config.decode.max_bs", "cuda_graph_max_bs_decode", "cuda_graph_max_bs")
        return listed[-1] if listed else self.number(*names)

    @property
    def attention_replicas(self) -> int:
        return max(self.size("attn_dp"), self.size("dp") if self.flags.get("enable_dp_attention") else 1)

    @property
    def is_glm5_on_sm120(self) -> bool:
        return self.config("model_type") == "glm_moe_dsa" and self.on(SM120)
