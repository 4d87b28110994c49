"""Flax Linen's attention layer, under any relative position scheme."""

from relpos_jax.layers.linen import (
    MultiHeadAttention,
    MultiHeadDotProductAttention,
    add_position_params,
)

__all__ = ["MultiHeadAttention", "MultiHeadDotProductAttention", "add_position_params"]
