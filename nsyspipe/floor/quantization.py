"""Which modules a quantisation config stores in which format."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from nsyspipe.errors import NsyspipeError
from nsyspipe.floor.config import Fields
from nsyspipe.floor.shapes import BF16, FP8, FP16, INT8, MXFP4, MXFP8, NVFP4, Format, Matrix

EVERY_LINEAR = "Linear"  # as compressed-tensors spells it
EXCLUSION_KEYS = ("exclude_modules", "ignore", "ignored_layers", "modules_to_not_convert")
KV_FORMATS = {
    **dict.fromkeys(("bf16", "bfloat16"), BF16),
    **dict.fromkeys(("fp16", "float16"), FP16),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla", "fp8_inc", "fp8_per_token_head"), FP8),
    **dict.fromkeys(("int8", "int8_per_token_head"), INT8),
    **dict.fromkeys(("nvfp4", "fp4_e2m1", "fp4_mx_block16", "fp4_e4m3_block16", "nvfp4_4over6"), NVFP4),
    # These keep windows or positions in more bits, which a floor may leave out.
    **dict.fromkeys(("nvfp4_ds_mla", "nvfp4_swa_fp8", "nvfp4_4over6_swa_fp8"), NVFP4),
    "mxfp8": MXFP8,
    "mxfp4_mla": MXFP4,
    # The mean of a key's and a value's bits, without scales.
    **{
        name: Format(name, bits)
        for bits, names in {
            6: "turboquant_k8v4",
            4: "int4_per_token_head turboquant_4bit_nc ultraquant_4bit",
            3.5: "turboquant_k3v4_nc octave_k3v4",
            3: "turboquant_3bit_nc octave_k3v3 octave_k3v3_compact",
        }.items()
        for name in names.split()
    },
}
# What the servers' --quantization makes of a 16-bit checkpoint: the format of (other matrices, experts).
AT_LOADING: dict[str, tuple[Format | None, Format | None]] = {
    **dict.fromkeys(("fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel"), (FP8, FP8)),
    **dict.fromkeys(("w8a8_fp8", "modelopt_fp8"), (FP8, FP8)),
    **dict.fromkeys(("mxfp4", "quark_mxfp4"), (MXFP4, MXFP4)),
    **dict.fromkeys(("nvfp4", "modelopt_fp4"), (NVFP4, NVFP4)),
    **dict.fromkeys(("nvfp4_online", "nvfp4_per_token"), (None, NVFP4)),
    **dict.fromkeys(("experts_int8", "int8_per_channel_weight_only"), (None, INT8)),
    "mxfp8": (MXFP8, MXFP8),
    "mxfp4_hadamard32": (MXFP4, None),
    "nvfp4_weight_only": (Format(NVFP4.name, NVFP4.bits), None),
    "unquant": (None, None),
}


class Modules:
    """A set of modules, given by names, globs and `re:` expressions. A module's children belong to it.

    A plain name matches whole dotted parts anywhere in a path: `mlp.gate` is not `mlp.gate_proj`.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self.names: set[str] = set()
        self.expressions: list[re.Pattern[str]] = []
        globs = []
        for pattern in patterns:
            if pattern.startswith("re:"):
                try:
                    self.expressions.append(re.compile(pattern.removeprefix("re:")))
                except (re.error, RecursionError, OverflowError) as error:
                    raise NsyspipeError(
                        f"{pattern!r} in the quantisation config is no regular expression: {error}."
                    ) from error
            elif re.search(r"[*?\[]", pattern):
                globs += [fnmatch.translate(pattern), fnmatch.translate(pattern + ".*")]
            else:
                self.names.add(pattern.strip(".").removesuffix(".weight"))
        if globs:
            self.expressions.append(re.compile("|".join(globs)))

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return not self.names.isdisjoint(runs) or any(found.match(module) for found in self.expressions)


@dataclass(frozen=True)
class Quantization:
    excluded: Modules
    targets: Sequence[tuple[Format | None, Modules]]  # the first that names a module decides

    def format_of(self, names: Sequence[str], quantizable: bool) -> Format | None:
        """The format of a module that goes by any of `names`; None if it is not quantised."""
        if any(name in self.excluded for name in names):
            return None
        named = (format for format, modules in self.targets if any(name in modules for name in names))
        general = (format for format, modules in self.targets if quantizable and EVERY_LINEAR in modules)
        return next(chain(named, general), None)

    def with_experts(self, format: Format | None) -> "Quantization":
        return Quantization(self.excluded, [(format, Modules(["experts"])), *self.targets])


Targets = dict[Format, list[str]]


def _integer(bits: int, config: Fields, *, zero_points: bool) -> Format:
    group = config.size("group_size", -1, least=-1)  # -1: one scale a row, which is too little to count
    return Format(f"int{bits}", bits + ((16 + bits * zero_points) / group if group > 0 else 0))


def _modelopt_format(config: Fields) -> Format:
    int4 = _integer(4, config, zero_points=False)
    formats = {
        **dict.fromkeys(("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "fp8_block_scales"), FP8),
        **dict.fromkeys(("nvfp4", "nvfp4_awq", "w4a16_nvfp4", "w4a8_nvfp4_fp8"), NVFP4),
        **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "w4a8_mxfp4_mxfp8"), MXFP4),
        **dict.fromkeys(("w4a16_awq", "w4a8_awq"), int4),
        "mxfp8": MXFP8,
    }
    algorithm = config.choice("quant_algo", formats)
    format = formats[algorithm]
    if format is NVFP4:
        format = format._replace(bits=4 + 8 / config.size("group_size", 16))
    activations = {"w4a16": BF16, "w4a8": FP8}.get(algorithm.partition("_")[0], format)
    return format._replace(multiplied_in=activations.multiplied_in)


def _modelopt(config: Fields) -> Targets:
    if not config.has("quant_algo") and config.has("kv_cache_quant_algo"):
        return {}
    if config.values.get("quant_algo") != "MIXED_PRECISION":
        return {_modelopt_format(config): [EVERY_LINEAR]}
    # Laid over another method, it would leave the format of the modules that it does not list open.
    config.choice("quant_method", ("modelopt", "modelopt_mixed"), "modelopt")
    targets: Targets = defaultdict(list)
    for module, own in config.sections("quantized_layers").items():
        targets[_modelopt_format(own)].append(module)
    if not targets:
        raise config.wrong("quantized_layers", "a JSON object that gives each module's 'quant_algo'")
    return targets


def _compressed_tensors(config: Fields) -> Targets:
    if sparsity := config.section("sparsity_config"):
        sparsity.choice("format", ("dense",), "dense")
    targets: Targets = defaultdict(list)
    groups = config.sections("config_groups")
    if not groups and not config.has("kv_cache_scheme"):
        raise config.wrong("config_groups", "a JSON object of quantisation schemes")
    for group in groups.values():
        if not (weights := group.section("weights")):
            continue
        bits = weights.size("num_bits", most=8)
        if weights.choice("type", ("int", "float")) == "int":
            format = _integer(bits, weights, zero_points=not weights.flag("symmetric", True))
        elif bits == 8:
            format = MXFP8 if weights.values.get("group_size") == 32 else FP8
        elif bits == 4 and weights.size("group_size") in (16, 32):
            format = NVFP4 if weights.size("group_size") == 16 else MXFP4
        else:
            raise group.wrong("weights", "8-bit floats, or 4-bit floats in groups of 16 or 32")
        if activations := group.section("input_activations"):
            if activations.size("num_bits", 16) == 8:
                format = format._replace(
                    multiplied_in="int8" if activations.values.get("type") == "int" else "fp8"
                )
        else:
            format = format._replace(multiplied_in=BF16.multiplied_in)
        targets[format] += group.list_of("targets", str) or [EVERY_LINEAR]
    return targets


def _awq_or_gptq(config: Fields) -> Targets:
    if config.has("modules_in_block_to_quantize"):
        raise config.wrong("modules_in_block_to_quantize", "absent: nsyspipe does not understand it")
    format = _integer(config.size("bits", most=8), config, zero_points=True)
    return {format: [EVERY_LINEAR, *(["lm_head"] if config.flag("lm_head") else [])]}


def _gptq_exclusions(config: Fields) -> list[str]:
    rules = list(config.sections("dynamic"))
    if not all(rule.startswith("-:") for rule in rules):
        raise config.wrong("dynamic", "only exclusions ('-:...'): nsyspipe does not understand overrides")
    return ["re:" + rule.removeprefix("-:") for rule in rules]


METHODS: dict[str, Callable[[Fields], Targets]] = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "fp8": lambda config: {FP8: [EVERY_LINEAR]},
    "fbgemm_fp8": lambda config: {FP8: [EVERY_LINEAR]},
    "mxfp8": lambda config: {MXFP8: [EVERY_LINEAR]},
    "mxfp4": lambda config: {MXFP4: ["experts"]},
    "awq": _awq_or_gptq,
    "gptq": _awq_or_gptq,
}


def read_quantization(config: Fields | None) -> Quantization:
    if config is None or not config.values:
        return Quantization(Modules([]), [])
    config = config.section("quantization") or config  # hf_quant_config.json, pasted in whole
    method = "modelopt" if config.has("quant_algo") else config.choice("quant_method", METHODS)
    excluded = [pattern for key in EXCLUSION_KEYS for pattern in config.list_of(key, str)]
    if method == "gptq":
        excluded += _gptq_exclusions(config)
    targets = METHODS[method](config)
    return Quantization(Modules(excluded), [(format, Modules(names)) for format, names in targets.items()])


def at_loading(checkpoint: Quantization, method: str | None, has_experts: bool) -> Quantization:
    """With a server's --quantization. For a quantised checkpoint, that only chooses the kernels."""
    if method == "nvfp4_online" and has_experts:  # but this one converts FP8 experts too
        return checkpoint.with_experts(NVFP4)
    if not method or checkpoint.targets:
        return checkpoint
    flag = Fields({"--quantization": method}, "the options, for a checkpoint that is not quantised,")
    others, experts = AT_LOADING[flag.choice("--quantization", AT_LOADING)]
    others = NVFP4 if method == "nvfp4_online" else others
    return Quantization(checkpoint.excluded, [(others, Modules([EVERY_LINEAR]))]).with_experts(experts)


_KINDS_OF_MODULE = [re.compile(each) for each in (r"experts?\b|\.(gate|router)$", "indexer", "linear_attn")]


def foreign_module(config: Fields, matrices: Iterable[Matrix]) -> str | None:
    """A module of a layer that the config excludes and the model lacks: the config is another's."""
    own = {name for matrix in matrices for name in (matrix.name, matrix.fused) if name}
    patterns = [pattern for key in EXCLUSION_KEYS for pattern in config.list_of(key, str)]
    # Exporters also list globs for modules that they have not seen, but never under a layer's number.
    in_layers = [found[1] for each in patterns if (found := re.search(r"\blayers\.\d+\.(.+)", each))]
    for kind in _KINDS_OF_MODULE:
        if not any(map(kind.search, own)) and (module := next(filter(kind.search, in_layers), None)):
            return module
    named = (re.fullmatch(r"model\.layers\.[\d*]+\.(self_attn\.\w+_proj\w*)\*?", each) for each in patterns)
    return next((found[1] for found in named if found and found[1] not in own), None)


def read_kv_format(config: Fields | None, kv_cache_dtype: str | None) -> Format | None:
    """The format that the server's flag or else the checkpoint asks for; None if neither does."""
    if kv_cache_dtype not in (None, "auto"):
        flag = Fields({"--kv-cache-dtype": kv_cache_dtype}, "the options")
        return KV_FORMATS[flag.choice("--kv-cache-dtype", KV_FORMATS)]
    if config is None:
        return None
    config = config.section("quantization") or config
    for key in ("kv_cache_quant_algo", "kv_cache_scheme"):
        if isinstance(config.values.get(key), str):
            return KV_FORMATS.get(config.choice(key, [*KV_FORMATS, "none"]))
        if scheme := config.section(key):
            if (bits := scheme.size("num_bits")) not in (4, 8):
                raise scheme.wrong("num_bits", "4 or 8")
            return FP8 if bits == 8 else NVFP4
    return None
