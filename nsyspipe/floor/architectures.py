"""The architectures that nsyspipe understands, by `model_type`, and a config as a Model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from nsyspipe.errors import NsyspipeError
from nsyspipe.floor import attention, mlp
from nsyspipe.floor.config import EXPORT_APPLIED, EXPORT_FILE, Fields, overridden
from nsyspipe.floor.quantization import at_loading, foreign_module, read_kv_format, read_quantization
from nsyspipe.floor.serving import Serving
from nsyspipe.floor.shapes import BF16, FP8, FP16, MXFP4, Format, Layer, LinearAttention, Matrix, Model

MAX_LAYERS = 1024
MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
# In the config of an unknown `model_type`, such a key tells of layers that the usual fields do not describe.
UNUSUAL_KEY = re.compile(
    r"mamba|ssm|linear_(attn|num|key|conv)|conv_|hybrid|block_(configs|types?)|attn_type_list|lru_|state_size"
    r"|cross_att|encoder|kv_shared|per_layer|moe_(num|k$|topk)|ffn_config|zero_expert"
)


@dataclass(frozen=True)
class Architecture:
    build_attention: Callable[[Fields, int], attention.Built]
    build_mlp: Callable[[Fields, int], mlp.Built] = mlp.dense
    # What `transformers` assumes for keys that published configs leave out. Any other missing key is refused.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    kv_format: Format | None = None  # what servers choose for it, if not the model's own


def _qwen_slides(config: Fields, index: int) -> bool:
    return config.flag("use_sliding_window") and config.has("sliding_window")


def _qwen_first_window(config: Fields) -> int:
    return config.size("max_window_layers", 28, least=0)


_FULL = attention.grouped()
_WINDOW_IF_GIVEN = attention.grouped(lambda config, i: config.count("sliding_window") > 0)
_ALTERNATING = attention.grouped(lambda config, i: i % 2 == 0)
_GEMMA3 = attention.grouped(lambda config, i: (i + 1) % config.size("sliding_window_pattern", 6) > 0)
_QWEN = attention.grouped(lambda config, i: _qwen_slides(config, i) and i >= _qwen_first_window(config))
_QWEN2_MOE = attention.grouped(
    lambda config, i: _qwen_slides(config, i) and i % 2 == 0 and i < _qwen_first_window(config)
)
_QWEN_SHARED = partial(mlp.qwen, shared=True)
_QWEN3_5 = partial(attention.delta_net, separate_inputs=True)
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA3_DEFAULTS = _GEMMA | {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
}
_ONE_KV_HEAD_EACH = {"num_key_value_heads": None}
_DEEPSEEK_V4 = _ONE_KV_HEAD_EACH | {"expert_dtype": "fp4"}
_GENERIC = Architecture(attention.generic, mlp.generic, _ONE_KV_HEAD_EACH)

_FAMILIES = {
    "llama": Architecture(_FULL, defaults=_ONE_KV_HEAD_EACH),
    "llama4_text": Architecture(
        attention.llama4, mlp.llama4, {"head_dim": 128, "attention_chunk_size": 8192}
    ),
    "mistral": Architecture(_WINDOW_IF_GIVEN, defaults={"sliding_window": 4096}),
    "ministral": Architecture(_WINDOW_IF_GIVEN, defaults={"sliding_window": 4096}),
    "ministral3": Architecture(_WINDOW_IF_GIVEN, defaults={"head_dim": 128}),
    "mixtral": Architecture(_WINDOW_IF_GIVEN, mlp.mixtral),
    "minimax_m2": Architecture(_FULL, mlp.mixtral, {"head_dim": 128}),
    "phi3": Architecture(_WINDOW_IF_GIVEN, defaults=_ONE_KV_HEAD_EACH),
    "qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text": Architecture(_QWEN),
    "qwen3 qwen3_vl_text": Architecture(_QWEN, defaults={"head_dim": 128}),
    "qwen2_moe": Architecture(_QWEN2_MOE, _QWEN_SHARED),
    "qwen3_moe qwen3_vl_moe_text": Architecture(
        attention.grouped(_qwen_slides), partial(mlp.qwen, shared=False)
    ),
    "qwen3_next": Architecture(
        partial(attention.delta_net, separate_inputs=False), _QWEN_SHARED, {"head_dim": 256}
    ),
    "qwen3_5_text": Architecture(_QWEN3_5, defaults={"head_dim": 256}),
    "qwen3_5_moe_text": Architecture(_QWEN3_5, _QWEN_SHARED, {"head_dim": 256}),
    "deepseek_v2 deepseek_v3 kimi_k2 glm4_moe_lite": Architecture(attention.latent, mlp.deepseek),
    "deepseek_v32 glm_moe_dsa": Architecture(partial(attention.latent, sparse=True), mlp.deepseek),
    "deepseek_v4": Architecture(attention.compressed, mlp.deepseek_v4, _DEEPSEEK_V4, FP8),
    "olmoe": Architecture(_FULL, mlp.olmoe, _ONE_KV_HEAD_EACH),
    "jamba": Architecture(attention.jamba, mlp.jamba),
    "glm4": Architecture(_FULL, defaults={"head_dim": 128}),
    "glm4_moe glm4v_moe_text": Architecture(_FULL, mlp.deepseek),
    "gpt_oss": Architecture(_ALTERNATING, mlp.gpt_oss, {"head_dim": 64}),
    "gemma": Architecture(_FULL, defaults=_GEMMA),
    "gemma2": Architecture(_ALTERNATING, defaults=_GEMMA),
    "gemma3_text": Architecture(_GEMMA3, defaults=_GEMMA3_DEFAULTS),
    "gemma4_text": Architecture(attention.gemma4, mlp.gemma4, _GEMMA | {"hidden_size_per_layer_input": 256}),
}
ARCHITECTURES = {name: family for names, family in _FAMILIES.items() for name in names.split()}


def _architecture(config: Fields) -> tuple[str, Architecture]:
    name = config.values.get("model_type")
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,60}", name, re.ASCII):
        raise config.wrong("model_type", "the name of an architecture")
    if name.lower() in ARCHITECTURES:
        return name.lower(), ARCHITECTURES[name.lower()]
    unusual = (key for key, value in config.values.items() if value and UNUSUAL_KEY.search(key))
    if key := next(unusual, None):
        raise NsyspipeError(
            f"nsyspipe does not know the model_type {name!r}, and its {key[:60]!r} tells of unusual layers."
        )
    return name, _GENERIC


def _experts_are_fp4(quantization: Fields, config: Fields) -> bool:
    """DeepSeek V4 calls its method fp8 either way."""
    return bool(quantization.values.get("expert_dtype", config.values.get("expert_dtype")) == "fp4")


def describe(config: Mapping[str, Any], serving: Serving | None = None) -> Model:
    """The language model of a config, with each matrix in the format in which a server holds it."""
    serving = serving or Serving()
    config = overridden(config, serving.overrides)
    outer = Fields(config)
    inner = outer.section("text_config") or outer
    model_type, architecture = _architecture(inner)
    generic = architecture is _GENERIC
    state = serving.state_dtype or inner.values.get("mamba_ssm_dtype")
    wrapper_keys = (
        "dtype",
        "torch_dtype",
        "tie_word_embeddings",
        "quantization_config",
        "compression_config",
    )
    text = Fields(
        {
            **architecture.defaults,
            **inner.values,
            **{key: config[key] for key in wrapper_keys if outer.has(key)},
            "mamba_ssm_dtype": state or serving.default_state_dtype,
        },
        inner.where,
    )
    if "num_key_value_heads" not in text.values and not text.has("kv_lora_rank"):
        raise text.wrong("num_key_value_heads", "a whole number")

    notes = []
    if generic:
        notes.append(
            f"This floor is generic: {model_type} is not known, so its fields have the usual meaning."
        )
    dtype_key = "dtype" if text.has("dtype") else "torch_dtype"
    dtype = text.choice(dtype_key, ("bfloat16", "float16", "float32"), "bfloat16")
    if dtype == "float32":
        notes.append(
            "The checkpoint is float32. Servers load it in 16 bits by default, and so it is counted."
        )
    unquantized = FP16 if dtype == "float16" else BF16
    section = text.section("quantization_config") or text.section("compression_config")
    quantization = read_quantization(section)
    if section and section.values.get("quant_method") == "fp8" and _experts_are_fp4(section, text):
        quantization = quantization.with_experts(MXFP4._replace(multiplied_in="fp8"))
    quantization = at_loading(quantization, serving.quantization, any(map(text.count, mlp.EXPERT_COUNT_KEYS)))
    # Checkpoints of multimodal models keep the language model under one of two prefixes.
    multimodal = inner is not outer or outer.has("vision_config")
    prefixes = ["model.", "", *(["model.language_model.", "language_model.model."] if multimodal else [])]

    def stored(matrix: Matrix, scopes: list[str]) -> Matrix:
        names = [scope + name for scope in scopes for name in (matrix.name, matrix.fused) if name]
        return replace(matrix, format=quantization.format_of(names, matrix.quantizable) or unquantized)

    overrides = {key.lstrip("0") or "0": own.values for key, own in text.sections("per_layer_config").items()}
    count, hidden = text.size("num_hidden_layers", most=MAX_LAYERS), text.size("hidden_size")

    def layer_like(index: int, stored_as: int, *more: Matrix) -> Layer:
        own = Fields({**text.values, **overrides.get(str(index), {})}, text.where)
        kind, attention_matrices = architecture.build_attention(own, index)
        routing, mlp_matrices = architecture.build_mlp(own, index)
        scopes = [f"{prefix}layers.{stored_as}." for prefix in prefixes]
        return Layer(
            kind, routing, tuple(stored(m, scopes) for m in (*attention_matrices, *mlp_matrices, *more))
        )

    layers, draft = [layer_like(index, index) for index in range(count)], None
    if serving.mtp_passes and any(map(text.count, MTP_KEYS)):
        # It joins a token's embedding to the last hidden state, and is otherwise like the last layer.
        draft = layer_like(count - 1, count, Matrix("eh_proj", "draft", hidden, 2 * hidden, "outputs"))

    if not state and any(isinstance(layer.attention, LinearAttention) for layer in layers):
        notes.append(
            f"The state of linear attention is taken as {serving.default_state_dtype}. SGLang keeps float32 "
            "and vLLM 16 bits, unless told otherwise."
        )
    if config.get(EXPORT_APPLIED) and section:
        if not generic and (
            module := foreign_module(section, (m for layer in layers for m in layer.matrices))
        ):
            raise NsyspipeError(
                f"{EXPORT_FILE} beside the config is another model's: it names {module}, which {model_type} "
                "does not have. Give each model a folder of its own."
            )
        notes.append(f"The formats come from {EXPORT_FILE} beside the config.")
    elif EXPORT_APPLIED in config:
        notes.append(
            f"{EXPORT_FILE} beside the config is not applied. If it is this model's, "
            "name the config config.json."
        )

    head = Matrix("lm_head", "head", text.size("vocab_size"), hidden, "outputs", quantizable=False)
    return Model(
        model_type,
        hidden,
        tuple(layers),
        stored(head, ["", "language_model."]),
        text.flag("tie_word_embeddings"),
        read_kv_format(section, serving.kv_cache_dtype) or architecture.kv_format or unquantized,
        generic,
        tuple(notes),
        draft,
    )
