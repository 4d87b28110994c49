"""Flax NNX's attention layer, under any relative position scheme."""

from relpos_jax.layers.nnx import MultiHeadAttention

__all__ = ["MultiHeadAttention"]
