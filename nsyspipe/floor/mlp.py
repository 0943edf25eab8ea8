"""A layer's dense MLP or mixture of experts, from its config."""

from nsyspipe.floor.config import Fields
from nsyspipe.floor.shapes import Matrix, Routing

Built = tuple[Routing | None, list[Matrix]]
EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")
ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
GATED_NAMES = ("gate_proj", "up_proj", "down_proj")
NUMBERED_NAMES = ("w1", "w3", "w2")


def _gated(
    config: Fields,
    module: str,
    width: int,
    routing: Routing | None = None,
    names: tuple[str, str, str] = GATED_NAMES,
) -> list[Matrix]:
    if not width:
        return []
    hidden, fused = config.size("hidden_size"), f"{module}.gate_up_proj"
    # Servers need one format for all of a layer's experts, so the first stands for them all.
    gate, up, down = (f"{module}.0.{name}" if routing else f"{module}.{name}" for name in names)
    part, copies = ("expert_weights", routing.experts) if routing else ("dense_weights", 1)
    return [
        Matrix(gate, part, width, hidden, "outputs", fused=fused, copies=copies),
        Matrix(up, part, width, hidden, "outputs", fused=fused, copies=copies),
        Matrix(down, part, hidden, width, "inputs", fused=f"{module}.down_proj", copies=copies),
    ]


def _router(config: Fields, name: str, outputs: int) -> Matrix:
    return Matrix(name, "router", outputs, config.size("hidden_size"), None, quantizable=False)


def _routing(config: Fields, usual_key: str, per_token_key: str = "num_experts_per_tok") -> Routing:
    experts = config.size(next(filter(config.has, (usual_key, *EXPERT_COUNT_KEYS)), usual_key))
    return Routing(experts, config.size(per_token_key, most=experts))


def _plain(config: Fields, module: str = "mlp", width_key: str = "intermediate_size") -> Built:
    return None, _gated(config, module, config.size(width_key))


def dense(config: Fields, index: int) -> Built:
    for key in EXPERT_COUNT_KEYS:
        if config.count(key):
            raise config.wrong(key, "absent, since this 'model_type' has no experts")
    return _plain(config)


def mixtral(config: Fields, index: int) -> Built:
    routing, width = _routing(config, "num_local_experts"), config.size("intermediate_size")
    experts = _gated(config, "block_sparse_moe.experts", width, routing, NUMBERED_NAMES)
    return routing, [_router(config, "block_sparse_moe.gate", routing.experts), *experts]


def gpt_oss(config: Fields, index: int) -> Built:
    routing = _routing(config, "num_local_experts")
    experts = _gated(config, "mlp.experts", config.size("intermediate_size"), routing)
    return routing, [_router(config, "mlp.router", routing.experts), *experts]


def olmoe(config: Fields, index: int) -> Built:
    routing = _routing(config, "num_experts")
    experts = _gated(config, "mlp.experts", config.size("intermediate_size"), routing)
    return routing, [_router(config, "mlp.gate", routing.experts), *experts]


def qwen(config: Fields, index: int, *, shared: bool) -> Built:
    if index in config.list_of("mlp_only_layers", int) or (index + 1) % config.size("decoder_sparse_step", 1):
        return _plain(config)
    routing = _routing(config, "num_experts")
    matrices = [
        _router(config, "mlp.gate", routing.experts),
        *_gated(config, "mlp.experts", config.size("moe_intermediate_size"), routing),
    ]
    if shared and (width := config.size("shared_expert_intermediate_size", least=0)):
        matrices += [
            *_gated(config, "mlp.shared_expert", width),
            _router(config, "mlp.shared_expert_gate", 1),
        ]
    return routing, matrices


def deepseek(config: Fields, index: int) -> Built:
    if kind := config.of_layer("mlp_layer_types", index, ("dense", "sparse")):
        sparse = kind == "sparse"
    else:
        first = config.size("first_k_dense_replace", least=0)
        sparse = index >= first and index % config.size("moe_layer_freq", 1) == 0
    if not sparse:
        return _plain(config)
    routing, width = _routing(config, "n_routed_experts"), config.size("moe_intermediate_size")
    return routing, [
        _router(config, "mlp.gate", routing.experts),
        *_gated(config, "mlp.experts", width, routing),
        *_gated(config, "mlp.shared_experts", width * config.size("n_shared_experts", least=0)),
    ]


def deepseek_v4(config: Fields, index: int) -> Built:
    routing, width = _routing(config, "n_routed_experts"), config.size("moe_intermediate_size")
    return routing, [
        _router(config, "ffn.gate", routing.experts),
        *_gated(config, "ffn.experts", width, routing, NUMBERED_NAMES),
        *_gated(
            config, "ffn.shared_experts", width * config.size("n_shared_experts", 1), None, NUMBERED_NAMES
        ),
    ]


def llama4(config: Fields, index: int) -> Built:
    if config.has("moe_layers"):
        sparse = index in config.list_of("moe_layers", int)
    else:
        sparse = (index + 1) % config.size("interleave_moe_layer_step", 1) == 0
    if not sparse:
        return _plain(config, "feed_forward", "intermediate_size_mlp")
    routing, width = _routing(config, "num_local_experts"), config.size("intermediate_size")
    return routing, [
        _router(config, "feed_forward.router", routing.experts),
        *_gated(config, "feed_forward.experts", width, routing),
        *_gated(config, "feed_forward.shared_expert", width),
    ]


def jamba(config: Fields, index: int) -> Built:
    period, offset = config.size("expert_layer_period", 2), config.size("expert_layer_offset", 1, least=0)
    if index % period != offset or config.size("num_experts") == 1:
        return _plain(config, "feed_forward")
    routing = _routing(config, "num_experts")
    experts = _gated(config, "feed_forward.experts", config.size("intermediate_size"), routing)
    return routing, [_router(config, "feed_forward.router", routing.experts), *experts]


def gemma4(config: Fields, index: int) -> Built:
    if not config.flag("enable_moe_block"):
        return _plain(config)
    routing = _routing(config, "num_experts", "top_k_experts")
    return routing, [
        _router(config, "router.proj", routing.experts),
        *_gated(config, "experts", config.size("moe_intermediate_size"), routing),
        *_gated(config, "mlp", config.size("intermediate_size")),
    ]


def generic(config: Fields, index: int) -> Built:
    """Where the fields leave it open, the smaller reading: only SiLU is sure to come with a gate."""

    def first(*keys: str) -> int:
        return next(filter(None, map(config.count, keys)), 0)

    kind = config.of_layer("mlp_layer_types", index, ("dense", "sparse"))
    early = index < first("first_k_dense_replace", "num_dense_layers")
    has_experts = first(*EXPERT_COUNT_KEYS) and config.flag("is_moe", True)
    if not has_experts or (kind == "dense" if kind else early):
        routing, matrices = _plain(config)
    else:
        routing = _routing(config, "num_experts")
        width = first("moe_intermediate_size") or config.size("intermediate_size")
        matrices = [
            _router(config, "mlp.gate", routing.experts),
            *_gated(config, "mlp.experts", width, routing),
            *_gated(config, "mlp.shared_experts", width * first("n_shared_experts", "num_shared_experts")),
        ]
    activation = next((config.values[key] for key in ACTIVATION_KEYS if config.has(key)), "silu")
    gated = activation in ("silu", "swish", "swiglu")
    return routing, [matrix for matrix in matrices if gated or not matrix.name.endswith("gate_proj")]
