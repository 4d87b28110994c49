"""Llama (Touvron et al. 2023), and the families that differ from it in a few details."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from relpos_jax.errors import InputError, checks
from relpos_jax.models import Architecture, Conventions
from relpos_jax.pretrained.families import rotation
from relpos_jax.pretrained.families.base import Config, Family, attention, layers
from relpos_jax.schemes import NoPE, PerLayer, Scheme, Window


def architecture(
    config: Config, scheme: Scheme, biases: bool = False, **conventions: Any
) -> Architecture:
    config.require(is_causal=True)
    return Architecture(
        config.size("vocab_size"),
        scheme,
        Conventions(norm_epsilon=config.get("rms_norm_eps", 1e-6), **conventions),
        features=config.size("hidden_size"),
        num_heads=config.size("num_attention_heads"),
        num_kv_heads=config.get("num_key_value_heads"),
        num_layers=config.size("num_hidden_layers"),
        mlp_features=config.size("intermediate_size"),
        activation=config.activation("hidden_act", "silu"),
        rms_norm=True,
        gated_mlp=True,
        biases=biases,
        head_features=config.get("head_dim"),
        scale_embedding=False,
        dropout=0.0,
        attention_dropout=config.get("attention_dropout") or 0.0,
    )


def _rope(config: Config) -> Scheme:
    return rotation.read(config, config.get("rope_theta") or config["default_theta"])


def attention_biases(config: Config) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.get("attention_bias", False))


def _by_layer(config: Config, key: str, default: Callable[[int], Any]) -> list[Any]:
    count = config.size("num_hidden_layers")
    values = [default(i) for i in range(count)] if config.get(key) is None else config[key]
    if not isinstance(values, list) or len(values) < count:
        raise InputError(f"{key} is {values!r}, but there are {count} layers.")
    return values[:count]


def position(
    config: Config,
    window: int | None,
    slides: Callable[[int], bool],
    turns: Callable[[int], bool] = lambda layer: True,
    ropes: Mapping[str, Scheme] | None = None,
) -> Scheme:
    """`slides` says which layers have the window, unless the config has layer_types.

    `ropes` has the RoPE of each type of layer, if they differ.
    """
    ropes, schemes = ropes or dict.fromkeys(rotation.LAYER_TYPES, _rope(config)), []
    kinds = _by_layer(
        config, "layer_types", lambda i: rotation.SLIDING if window and slides(i) else rotation.FULL
    )
    for i, kind in enumerate(kinds):
        checks.choice("an entry of layer_types", kind, rotation.LAYER_TYPES)
        scheme = ropes[kind] if turns(i) else NoPE()
        if kind == rotation.SLIDING:
            checks.integer("the sliding_window in use", window, 1)
            scheme = scheme + Window(window or 0) if turns(i) else Window(window or 0)
        schemes.append(scheme)
    return schemes[0] if len(set(schemes)) == 1 else PerLayer(schemes)


def _llama(config: Config) -> Architecture:
    rope = _rope(config)
    biases = config.get("mlp_bias", False)
    return architecture(config, rope, biases=biases, **attention_biases(config))


def _mistral(config: Config) -> Architecture:
    return architecture(config, position(config, config["sliding_window"], lambda layer: True))


def _qwen_position(config: Config) -> Scheme:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    return position(config, window, lambda layer: layer >= config.get("max_window_layers", 28))


def _qwen2(config: Config) -> Architecture:
    return architecture(config, _qwen_position(config), qkv_bias=True)


def _qwen3(config: Config) -> Architecture:
    arch = architecture(config, _qwen_position(config), **attention_biases(config))
    return dataclasses.replace(arch, query_key_norm=True)


def _smollm3(config: Config) -> Architecture:
    interval = config.size("no_rope_layer_interval")
    # Despite its name, 1 in this list means RoPE.
    turns = _by_layer(config, "no_rope_layers", lambda layer: (layer + 1) % interval)
    scheme = position(
        config,
        config.get("sliding_window"),
        slides=lambda layer: bool(config.get("use_sliding_window")) and not turns[layer],
        turns=lambda layer: bool(turns[layer]),
    )
    biases = config.get("mlp_bias", False)
    return architecture(config, scheme, biases=biases, **attention_biases(config))


_LAYER = {
    "self_norm": "input_layernorm",
    **attention("self_attention", "self_attn", "q_proj k_proj v_proj o_proj"),
    "self_attention/query_norm": "self_attn.q_norm",
    "self_attention/key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp_in": "mlp.gate_proj",
    "mlp_linear": "mlp.up_proj",
    "mlp_out": "mlp.down_proj",
}

LLAMA = Family(
    kind="causal",
    architecture=_llama,
    prefix="model.",
    weights={
        "embedding/table": "embed_tokens.weight",
        "embedding/output_table": "lm_head.weight",
        **layers("decoder", "layers", _LAYER),
        "decoder/final_norm": "norm",
    },
    unused=r".*rotary_emb\.inv_freq",
    tokens={"bos": "<s>", "eos": "</s>"},
    template=None,
    defaults={"tie_word_embeddings": False, "default_theta": 10000.0},
)


def _like_llama(reader: Callable[[Config], Architecture], **defaults: Any) -> Family:
    return dataclasses.replace(LLAMA, architecture=reader, defaults={**LLAMA.defaults, **defaults})


MISTRAL = _like_llama(_mistral, num_key_value_heads=8, sliding_window=4096)
QWEN2 = _like_llama(_qwen2, num_key_value_heads=32, sliding_window=4096)
QWEN3 = _like_llama(_qwen3, num_key_value_heads=32, sliding_window=4096, head_dim=128)
SMOLLM3 = _like_llama(
    _smollm3,
    num_key_value_heads=4,
    default_theta=2e6,
    no_rope_layer_interval=4,
    tie_word_embeddings=True,
)
