"""A layer's attention, from its config."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nsyspipe.floor.config import Fields
from nsyspipe.floor.shapes import (
    BF16,
    FP8,
    FP16,
    FP32,
    INT8,
    Attention,
    GroupedAttention,
    Indexer,
    LatentAttention,
    LinearAttention,
    Matrix,
)

Built = tuple[Attention, list[Matrix]]
Slides = Callable[[Fields, int], bool]  # says whether a layer has a window, in a config without `layer_types`
FULL, SLIDING, CHUNKED, LINEAR = (
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "linear_attention",
)
STATE_FORMATS = {"float32": FP32, "bfloat16": BF16, "float16": FP16, "fp8": FP8, "int8": INT8}
# DeepSeek V4's kinds of layer, and how many tokens each compresses into an entry.
COMPRESSIONS = {SLIDING: 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}

_matrix = partial(Matrix, part="attention_weights")


def _outputs_split(name: str, outputs: int, inputs: int, fused: str | None = None) -> Matrix:
    return _matrix(name, outputs=outputs, inputs=inputs, split="outputs", fused=fused)


def _replicated(name: str, outputs: int, inputs: int, fused: str | None = None) -> Matrix:
    return _matrix(name, outputs=outputs, inputs=inputs, split=None, fused=fused)


def _projections(
    config: Fields, attention: GroupedAttention, *, gated: bool = False, keys_are_values: bool = False
) -> Built:
    hidden, width = config.size("hidden_size"), attention.heads * attention.head_dim
    if attention.heads % attention.kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of the {attention.heads} attention heads")
    return attention, [
        _outputs_split("self_attn.q_proj", width * (2 if gated else 1), hidden, "self_attn.qkv_proj"),
        *(
            _matrix(
                f"self_attn.{name}_proj",
                outputs=attention.kv_heads * attention.head_dim,
                inputs=hidden,
                split="outputs",
                most_shards=attention.kv_heads,
                fused="self_attn.qkv_proj",
            )
            for name in ("k" if keys_are_values else "kv")
        ),
        _matrix("self_attn.o_proj", outputs=hidden, inputs=width, split="inputs"),
    ]


def _heads(config: Fields, window: int | None = None, chunked: bool = False) -> GroupedAttention:
    heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    return GroupedAttention(heads, config.size("num_key_value_heads", heads), head_dim, window, chunked)


def _window(config: Fields, index: int, slides: Slides) -> int | None:
    kind = config.of_layer("layer_types", index, (FULL, SLIDING))
    return config.size("sliding_window") if (kind == SLIDING if kind else slides(config, index)) else None


def grouped(slides: Slides = lambda config, index: False) -> Callable[[Fields, int], Built]:
    return lambda config, index: _projections(config, _heads(config, _window(config, index, slides)))


def gemma4(config: Fields, index: int) -> Built:
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if config.count(key):
            raise config.wrong(key, "0: nsyspipe does not understand the E2B and E4B kind of Gemma")
    last = index == config.size("num_hidden_layers") - 1
    heads = _heads(config, None if last else _window(config, index, lambda _, i: (i + 1) % 6 > 0))
    keys_are_values = heads.window is None and config.flag("attention_k_eq_v")
    if heads.window is None and not config.has("per_layer_config"):
        kv_heads = config.size("num_global_key_value_heads", heads.kv_heads)
        head_dim = config.size("global_head_dim", 512)
        heads = GroupedAttention(heads.heads, kv_heads if keys_are_values else heads.kv_heads, head_dim)
    return _projections(config, heads, keys_are_values=keys_are_values)


def llama4(config: Fields, index: int) -> Built:
    if kind := config.of_layer("layer_types", index, (FULL, CHUNKED)):
        chunked = kind == CHUNKED
    elif has_rope := config.list_of("no_rope_layers", int)[index : index + 1]:
        chunked = bool(has_rope[0])
    else:
        chunked = (index + 1) % config.size("no_rope_layer_interval", 4) > 0
    window = config.count("attention_chunk_size") if chunked else 0
    return _projections(config, _heads(config, window or None, chunked))


def delta_net(config: Fields, index: int, *, separate_inputs: bool) -> Built:
    kind = config.of_layer("layer_types", index, (FULL, LINEAR))
    if kind == FULL if kind else (index + 1) % config.size("full_attention_interval", 4) == 0:
        return _projections(config, _heads(config), gated=config.flag("attn_output_gate", True))
    attention = LinearAttention(
        config.size("linear_num_value_heads"),
        config.size("linear_key_head_dim"),
        config.size("linear_value_head_dim"),
        STATE_FORMATS[config.choice("mamba_ssm_dtype", STATE_FORMATS)],
    )
    hidden, values = config.size("hidden_size"), attention.heads * attention.value_dim
    qkv = 2 * config.size("linear_num_key_heads") * attention.key_dim + values
    inputs = {"qkvz": {"qkv": qkv, "z": values}, "ba": {"b": attention.heads, "a": attention.heads}}
    prefix = "linear_attn.in_proj_"
    return attention, [
        *(
            _outputs_split(prefix + (name if separate_inputs else fused), outputs, hidden, prefix + fused)
            for fused, members in inputs.items()
            for name, outputs in members.items()
        ),
        _matrix("linear_attn.out_proj", outputs=hidden, inputs=values, split="inputs"),
    ]


def jamba(config: Fields, index: int) -> Built:
    period, offset = config.size("attn_layer_period", 8), config.size("attn_layer_offset", 4, least=0)
    if index % period == offset:
        return _projections(config, _heads(config))
    hidden, state = config.size("hidden_size"), config.size("mamba_d_state", 16)
    channels = hidden * config.size("mamba_expand", 2)
    is_auto = config.values.get("mamba_dt_rank") in (None, "auto")
    rank = -(-hidden // 16) if is_auto else config.size("mamba_dt_rank")
    format = STATE_FORMATS[config.choice("mamba_ssm_dtype", STATE_FORMATS)]
    return LinearAttention(channels, state, 1, format), [
        _outputs_split("mamba.in_proj", 2 * channels, hidden),
        _matrix("mamba.x_proj", outputs=rank + 2 * state, inputs=channels, split="inputs", quantizable=False),
        replace(_outputs_split("mamba.dt_proj", channels, rank), quantizable=False),
        _matrix("mamba.out_proj", outputs=hidden, inputs=channels, split="inputs"),
    ]


def _has_indexer(config: Fields, index: int) -> bool:
    if kind := config.of_layer("indexer_types", index, ("full", "shared")):
        return kind == "full"
    if isinstance(pattern := config.values.get("index_topk_pattern"), str):
        config = Fields({"index_topk_pattern": list(pattern)}, config.where)
    if kind := config.of_layer("index_topk_pattern", index, ("F", "S", "full", "shared")):
        return kind in ("F", "full")
    position = max(index - config.size("index_skip_topk_offset", 2, least=0) + 1, 0)
    return position % max(config.count("index_topk_freq"), 1) == 0


def latent(config: Fields, index: int, *, sparse: bool = False) -> Built:
    # A `deepseek_v3` config with an indexer is how V3.2 is given to libraries that predate it.
    sparse = sparse or config.has("index_topk")
    indexer = None
    if sparse and _has_indexer(config, index):
        indexer = Indexer(config.size("index_n_heads"), config.size("index_head_dim"))
    hidden, heads, rank = (config.size(key) for key in ("hidden_size", "num_attention_heads", "kv_lora_rank"))
    rope, nope, value = (config.size(key) for key in ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
    if "q_lora_rank" not in config.values:
        raise config.wrong("q_lora_rank", "a whole number, or null if queries are not compressed")
    if q_rank := config.size("q_lora_rank") if sparse else config.count("q_lora_rank"):
        fused = "self_attn.fused_qkv_a_proj_with_mqa"
        matrices = [
            _replicated("self_attn.q_a_proj", q_rank, hidden, fused),
            _replicated("self_attn.kv_a_proj_with_mqa", rank + rope, hidden, fused),
            _outputs_split("self_attn.q_b_proj", heads * (nope + rope), q_rank),
        ]
    else:
        matrices = [
            _outputs_split("self_attn.q_proj", heads * (nope + rope), hidden),
            _replicated("self_attn.kv_a_proj_with_mqa", rank + rope, hidden),
        ]
    matrices += [
        _outputs_split("self_attn.kv_b_proj", heads * (nope + value), rank),
        _matrix("self_attn.o_proj", outputs=hidden, inputs=heads * value, split="inputs"),
    ]
    if indexer:
        fused = "self_attn.indexer.wk_weights_proj"
        matrices += [
            _replicated("self_attn.indexer.wq_b", indexer.heads * indexer.head_dim, q_rank),
            _replicated("self_attn.indexer.wk", indexer.head_dim, hidden, fused),
            _matrix(
                "self_attn.indexer.weights_proj",
                outputs=indexer.heads,
                inputs=hidden,
                split=None,
                fused=fused,
                quantizable=False,
            ),
        ]
    top_k = config.size("index_topk") if sparse else None
    return LatentAttention(heads, rank, rope, nope, value, top_k, indexer), matrices


def _compression(config: Fields, index: int) -> int:
    if kind := config.of_layer("layer_types", index, COMPRESSIONS):
        return (config.section("compress_rates") or Fields({})).size(kind, COMPRESSIONS[kind], least=0)
    if not config.has("compress_ratios"):
        return 4 if index > 2 and index % 2 else 128
    ratio: list[int] = config.list_of("compress_ratios", int)[index : index + 1]
    if not ratio or ratio[0] not in COMPRESSIONS.values():
        raise config.wrong("compress_ratios", "a list with 0, 4 or 128 for each layer")
    return ratio[0]


def compressed(config: Fields, index: int) -> Built:
    """DeepSeek V4: one vector is an entry's key and value for all heads. Names are the checkpoint's."""
    keys = ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank", "o_groups", "o_lora_rank")
    hidden, heads, width, q_rank, groups, o_rank = map(config.size, keys)
    compression = _compression(config, index)
    sparse = compression == 4

    def compressor(module: str, outputs: int) -> list[Matrix]:
        both = _replicated(f"{module}.wkv", outputs, hidden, f"{module}.fused_wkv_wgate")
        return [replace(both, name=f"{module}.{name}", quantizable=False) for name in ("wkv", "wgate")]

    matrices = [
        _replicated("attn.wq_a", q_rank, hidden, "attn.fused_wqa_wkv"),
        _replicated("attn.wkv", width, hidden, "attn.fused_wqa_wkv"),
        _outputs_split("attn.wq_b", heads * width, q_rank),
        _outputs_split("attn.wo_a", groups * o_rank, -(-heads * width // groups)),
        _matrix("attn.wo_b", outputs=hidden, inputs=groups * o_rank, split="inputs"),
        # The groups of a sparse layer overlap, so each token is projected for two.
        *(compressor("attn.compressor", width * (1 + sparse)) if compression else ()),
    ]
    indexer = Indexer(config.size("index_n_heads"), config.size("index_head_dim")) if sparse else None
    if indexer:
        matrices += [
            _replicated("attn.indexer.wq_b", indexer.heads * indexer.head_dim, q_rank),
            replace(_replicated("attn.indexer.weights_proj", indexer.heads, hidden), quantizable=False),
            *compressor("attn.indexer.compressor", 2 * indexer.head_dim),
        ]
    top_k, window = config.size("index_topk") if sparse else None, config.size("sliding_window")
    return LatentAttention(heads, width, 0, width, width, top_k, indexer, window, compression), matrices


def generic(config: Fields, index: int) -> Built:
    if config.has("kv_lora_rank"):
        return latent(config, index)
    slides = config.count("sliding_window") > 0 and config.flag("use_sliding_window", True)
    return _projections(config, _heads(config, _window(config, index, lambda *_: slides)))
