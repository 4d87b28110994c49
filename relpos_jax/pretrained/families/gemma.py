"""Gemma 2 (Riviere et al. 2024) and the text model of Gemma 3 (Kamath et al. 2025)."""

import dataclasses

from relpos_jax.models import Architecture
from relpos_jax.pretrained.families import llama, rotation
from relpos_jax.pretrained.families.base import Config, layers
from relpos_jax.schemes import Scheme, SoftCap


def _architecture(config: Config, position: Scheme) -> Architecture:
    config.require(use_bidirectional_attention=False)
    arch = llama.architecture(
        config,
        position,
        **llama.attention_biases(config),
        scale_attention=False,
        scaled_terms=config.size("query_pre_attn_scalar"),
        norm_from_zero=True,
        sublayer_norms=True,
        logit_cap=config.get("final_logit_softcapping"),
    )
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    return dataclasses.replace(arch, activation=activation, scale_embedding=True)


def _gemma2(config: Config) -> Architecture:
    position = llama.position(config, config["sliding_window"], lambda layer: layer % 2 == 0)
    cap = config["attn_logit_softcapping"]
    return _architecture(config, position if cap is None else position + SoftCap(cap))


def _gemma3(config: Config) -> Architecture:
    config.require(attn_logit_softcapping=None)  # transformers reads it, and then ignores it.
    ropes = {
        rotation.FULL: rotation.of_layer_type(config, rotation.FULL, "rope_theta", 1e6),
        rotation.SLIDING: rotation.of_layer_type(
            config, rotation.SLIDING, "rope_local_base_freq", 1e4, scaled=False
        ),
    }
    period = config.size("sliding_window_pattern")
    position = llama.position(
        config, config["sliding_window"], lambda layer: (layer + 1) % period != 0, ropes=ropes
    )
    return dataclasses.replace(_architecture(config, position), query_key_norm=True)


_NORMS = {
    "self_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "default_theta": 10000.0,
}

GEMMA2 = dataclasses.replace(
    llama.LLAMA,
    architecture=_gemma2,
    weights={**llama.LLAMA.weights, **layers("decoder", "layers", _NORMS)},
    tokens={"bos": "<bos>", "eos": "<eos>", "pad": "<pad>"},
    template="bos text | bos text",
    defaults={**_DEFAULTS, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
)
GEMMA3 = dataclasses.replace(
    GEMMA2, architecture=_gemma3, defaults={**_DEFAULTS, "sliding_window_pattern": 6}
)
