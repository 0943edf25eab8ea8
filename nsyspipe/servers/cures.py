"""What every server's cures share: a method for each finding, and the questions that they ask.

A method yields its advice sentence by sentence, the best change first. The first sentence is one whole
change, with each part in backticks after "remove", "add" or "set": tests/gpu/prove_cures.py applies it
to real servers.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from nsyspipe.servers.situation import Situation

Advice = Iterator[str]

# By what is in a GPU's name.
SM120 = r"RTX (PRO \d+|50\d0|6000D)|GB10"
SM100 = r"\bG?B[23]00\b"
HOPPER = r"\bG?H(20|100|200|800)\b"
WITHOUT_NVLINK = rf"{SM120}|RTX (40\d0|\d+ Ada)|\b(L4|L20|L40S?|A10G?|T4)\b"
# Up to here the servers capture graphs for every batch by default, so their memory is small.
CHEAP_GRAPHS = 256
PCIE_ALL_REDUCE_RANKS = (2, 4, 8)
CUSTOM_ALL_REDUCE_BYTES = 8 << 20  # larger messages go to NCCL, whatever the flags say
# In tokens. A smaller chunk of prefill leaves the GPU's arithmetic unused, and a larger takes much memory.
SMALLEST_CHUNK, LARGEST_CHUNK = 512, 16384
FULL_CHUNK = 0.7  # steps with this share of the limit on average are mostly cut by it
LARGEST_PREFILL_GRAPH = 8192

# Reasons that hold for every server.
OVERLAPS = "The scheduler then works while the GPU does."
GRAPHS_COST = "More graphs take memory from the KV cache, and time at start-up."
PREFILLS_TOGETHER = "The replicas then prefill together, and less often."


class Cures(ABC):
    """A finding without a method of its name has no cure among the server's settings."""

    chunk_setting: ClassVar[str]  # the flag that limits the tokens of a step

    def __init__(self, situation: Situation) -> None:
        self.situation = situation
        self.flags = situation.flags or {}
        self.cause = situation.cause

    def advice(self, finding_id: str) -> str | None:
        pieces = getattr(self, finding_id, None)
        return " ".join(pieces() if pieces else ()) or None

    # Cures that every server chooses in the same way.

    def straggler(self) -> Advice:
        """A rank that is always late in the experts has the popular ones."""
        if self.cause == "moe":
            yield from self.imbalance()

    def host_sync(self) -> Advice:
        """The layers of a step that is in a graph cannot wait for the GPU."""
        if self.cause == "layers" and self.situation.launch == "eager" and self.situation.flags is not None:
            yield from self.launch_bound()

    @abstractmethod
    def launch_bound(self) -> Advice: ...

    @abstractmethod
    def imbalance(self) -> Advice: ...

    def comm_bound(self) -> Advice:
        if self.situation.shares_gpu:
            yield "No setting helps while the ranks take turns on one card: give each a GPU of its own."
        elif self.runs("all_?reduce|cross_device_reduce") or not self.situation.kernels:
            yield from self.faster_large_all_reduce() if self.has_large_messages else self.faster_all_reduce()

    def faster_large_all_reduce(self) -> Advice:
        if self.over_pcie and self.tp_ranks > 1 and self.size("pp") == 1:
            yield (
                "No setting makes such large all-reduces fast without NVLink. If this server only prefills, "
                "use pipeline stages in place of tensor parallelism: they send each token once a stage."
            )

    def larger_chunks(self) -> Advice:
        """The host's work is the same for a step of any size, so fewer chunks need less of it."""
        chunk, tokens = self.number(self.chunk_setting), self.situation.tokens
        if (
            chunk
            and tokens
            and 0 < FULL_CHUNK * chunk <= tokens
            and chunk < LARGEST_CHUNK
            and self.size("pp") == 1
        ):
            yield self.with_chunks_of(min(4 * chunk, LARGEST_CHUNK))
            yield "Long prompts then take fewer steps, but each holds decoding up for longer."

    def with_chunks_of(self, tokens: int) -> str:
        return f"Add `--{self.chunk_setting.replace('_', '-')} {tokens}`."

    @abstractmethod
    def faster_all_reduce(self) -> Advice: ...

    def pipeline_bubble(self) -> Advice:
        stages, ranks = self.size("pp"), self.size("pp") * self.size("tp")
        tokens = self.situation.tokens or 0
        if stages > 1 and tokens >= 2 * SMALLEST_CHUNK:
            yield self.with_chunks_of(round_up(max(tokens / stages, SMALLEST_CHUNK), SMALLEST_CHUNK))
            yield "The stages then work on different chunks of one prompt."
        elif stages > 1 and self.one_node and not self.over_pcie and self.splits_over(ranks):
            yield self.without_pipeline(ranks) + " Every GPU then works on every token."
        else:
            yield (
                "Only tensor parallelism in its place makes a token faster, and that needs fast links. "
                "More requests at a time fill the pipeline, since each stage needs a batch of its own."
            )

    @abstractmethod
    def without_pipeline(self, ranks: int) -> str: ...

    def chooses_kernel(self, flag: str, current: str, suited: Sequence[str] = ()) -> Advice:
        """`suited` are values that run on this GPU and format. Which is faster, only a trial shows."""
        now = f", and is {current}" if current not in ("", "auto") else ""
        others = [f"`{flag} {each}`" for each in suited if each != current]
        if others:
            yield f"Run with {' or '.join(others)}, and compare with `nsyspipe diff`."
            yield f"That flag chooses this kernel{now}."
        else:
            yield f"`{flag}` chooses this kernel{now}. Compare its other values with `nsyspipe diff`."

    # The flags. A manifest may be edited or foreign, so a value of another type counts as absent.

    def number(self, *names: str) -> int | None:
        values = (self.flags.get(name) for name in names)
        return next((value for value in values if type(value) is int), None)

    def sizes(self, *names: str) -> list[int]:
        lists = (self.flags.get(name) for name in names)
        found = next((each for each in lists if isinstance(each, list)), [])
        return sorted(size for size in found if type(size) is int)

    def word(self, *names: str) -> str:
        """In lower case, and only if it is safe to show as part of a command."""
        value = next((self.flags[name] for name in names if name in self.flags), "")
        return str(value).lower() if re.fullmatch(r"\w{1,40}", str(value), re.ASCII) else ""

    def any_on(self, *names: str) -> bool:
        return any(self.flags.get(name) for name in names)

    def size(self, parallelism: str) -> int:
        return max(self.number(f"{parallelism}_size") or 1, 1)

    def before(self, *version: int) -> bool:
        """An unknown version, or a build without a number, counts as the newest."""
        numbers = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", self.situation.version or "")
        own = tuple(int(number or 0) for number in numbers.groups()) if numbers else ()
        return (0, 2) <= own < version

    # The machine and the trace.

    def runs(self, kernel: str) -> bool:
        return any(re.search(kernel, name, re.IGNORECASE) for name in self.situation.kernels)

    def on(self, gpu: str) -> bool:
        return any(re.search(gpu, name) for name in self.situation.gpus)

    @property
    def is_nvfp4(self) -> bool:
        return "nvfp4" in str(self.config("quantization_config")).lower()

    @property
    def over_pcie(self) -> bool:
        return self.on(WITHOUT_NVLINK) if self.situation.nvlink is None else not self.situation.nvlink

    @property
    def one_node(self) -> bool:
        return (self.number("nnodes") or 1) == 1

    @property
    def tp_ranks(self) -> int:
        return len(self.situation.gpus) if self.situation.flags is None else self.size("tp")

    @property
    def reduces_with_nccl(self) -> bool:
        return self.runs(r"[nr]ccl\w*AllReduce") or not self.situation.kernels

    @property
    def could_reduce_over_pcie(self) -> bool:
        """With FlashInfer's PCIe kernels, which serve decode steps only."""
        fits = self.tp_ranks in PCIE_ALL_REDUCE_RANKS and self.one_node and self.situation.phase == "decode"
        return fits and self.over_pcie and self.reduces_with_nccl and not self.runs("pcie_ipc")

    @property
    def could_reduce_directly(self) -> bool:
        """SGLang and vLLM refuse their custom all-reduce across nodes, and over PCIe beyond two GPUs."""
        return self.reduces_with_nccl and self.one_node and (self.tp_ranks <= 2 or not self.over_pcie)

    @property
    def has_large_messages(self) -> bool:
        width = self.config("hidden_size")
        return type(width) is int and 2 * width * (self.situation.tokens or 0) > CUSTOM_ALL_REDUCE_BYTES

    def prefill_graph_above(self, largest: int) -> int | None:
        """The size of a graph for the prefills that ran without one, if they exceed the `largest`."""
        tokens = self.situation.uncovered_batch if self.situation.phase == "prefill" else None
        if not tokens or not largest < tokens <= LARGEST_PREFILL_GRAPH:
            return None
        return 1 << (tokens - 1).bit_length()

    @property
    def sorts_vocabulary(self) -> bool:
        return self.runs(r"Device\w*RadixSort")

    @property
    def batch(self) -> int | None:
        return self.situation.uncovered_batch or self.situation.batch

    def batch_to_cover(self, limit: int | None) -> int | None:
        """The server's `limit` on requests, unless graphs up to there would take much memory."""
        if not self.batch:
            return limit and min(limit, CHEAP_GRAPHS)
        if self.batch <= CHEAP_GRAPHS:
            roomy = max(1 << self.batch.bit_length(), 16)
        else:
            roomy = round_up(self.batch * 1.25, 32)
        return limit if limit and self.batch <= limit <= max(roomy, CHEAP_GRAPHS) else roomy

    # The model.

    def config(self, *names: str) -> Any:
        """A multimodal model keeps its language model's sizes in `text_config`."""
        whole = self.situation.model_config
        text = whole.get("text_config")
        sections = [text, whole] if isinstance(text, Mapping) else [whole]
        return next((each[name] for each in sections for name in names if each.get(name)), None)

    @property
    def has_experts(self) -> bool:
        return self.config("n_routed_experts", "num_experts", "num_local_experts") not in (None, 1)

    @property
    def has_mamba(self) -> bool:
        return bool(self.config("model_type") == "jamba")

    @property
    def has_sparse_attention(self) -> bool:
        """DeepSeek's, as in GLM-5."""
        return bool(self.config("index_topk"))

    @property
    def is_quantized(self) -> bool:
        return bool(self.word("quantization") or self.checkpoint_format)

    @property
    def checkpoint_format(self) -> Mapping[str, Any]:
        """ModelOpt nests its settings one level deeper."""
        section = self.config("quantization_config")
        if not isinstance(section, Mapping):
            return {}
        return section["quantization"] if isinstance(section.get("quantization"), Mapping) else section

    @property
    def is_float16(self) -> bool:
        dtype = self.word("dtype")
        return (self.config("dtype", "torch_dtype") if dtype in ("", "auto") else dtype) in (
            "float16",
            "half",
        )

    def has_fp8_cache(self, flag: str) -> bool:
        """`auto` means FP8 if the checkpoint declares it."""
        if self.word(flag) not in ("", "auto"):
            return self.word(flag).startswith("fp8")
        scheme = self.checkpoint_format.get("kv_cache_scheme")
        bits = scheme.get("num_bits") if isinstance(scheme, Mapping) else None
        return bits == 8 or self.checkpoint_format.get("kv_cache_quant_algo") == "FP8"

    @property
    def could_cache_bf16(self) -> bool:
        """On SM120 the kernels for sparse attention read only FP8, and the server would not start."""
        maybe_sparse = self.has_sparse_attention or not self.situation.model_config
        return not (maybe_sparse and self.on(SM120)) and not self.is_float16

    def splits_over(self, ranks: int) -> bool:
        """Whether tensor parallelism can cut the model so. Quantised weights come in blocks of up to 128."""
        heads, width = (
            self.config("num_attention_heads"),
            self.config("moe_intermediate_size", "intermediate_size"),
        )
        kv_heads = self.config("num_key_value_heads") or heads
        if not all(type(each) is int for each in (heads, kv_heads, width)):
            return False
        block = 128 if self.is_quantized else 1
        return not (heads % ranks or (kv_heads % ranks and ranks % kv_heads) or width % (ranks * block))


def round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
