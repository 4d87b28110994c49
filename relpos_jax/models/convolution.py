"""Convolutions along the tokens: DeBERTa-v2's beside its first layer, wav2vec 2.0's before it."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from relpos_jax.core.dropout import DropoutSeeds
from relpos_jax.core.products import product
from relpos_jax.errors import InputError
from relpos_jax.models import block
from relpos_jax.models.architecture import ACTIVATIONS, Architecture
from relpos_jax.models.block import Hidden


class Convolution(nn.Module):
    """Adds a convolution of the layer's input to its output. It stops at a segment's ends."""

    arch: Architecture

    def setup(self) -> None:
        self.linear, self.norm = block.dense(self.arch, self.arch.features), block.norm(self.arch)

    def __call__(
        self, before: Hidden, after: Hidden, segment_ids: jax.Array, seeds: DropoutSeeds | None
    ) -> Hidden:
        conventions, length = self.arch.conventions, before.shape[1]
        reach = conventions.convolution_width // 2

        def neighbours(x: jax.Array) -> jax.Array:
            x = jnp.pad(x, [(0, 0), (reach, reach), (0, 0)])
            return jnp.stack([x[:, i : i + length] for i in range(2 * reach + 1)], axis=-1)

        ids = segment_ids[..., None]
        near = jnp.where(neighbours(ids) == ids[..., None], neighbours(before), 0)
        y = block.drop(self.linear(near.reshape(len(near), length, -1)), self.arch.dropout, seeds)
        return self.norm(after + ACTIVATIONS[conventions.convolution_activation](y))


class InputConvolution(nn.Module):
    """Adds GELU of a convolution to the input. It stops at a segment's ends."""

    arch: Architecture

    @nn.compact
    def __call__(self, x: Hidden, segment_ids: jax.Array) -> Hidden:
        width, groups = self.arch.conventions.input_convolution  # type: ignore[misc]
        length, features = x.shape[1:]
        if features % groups:
            raise InputError(
                f"input_convolution has {groups} groups; give a divisor of {features}."
            )
        shape = (width, features // groups, features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (features,), jnp.float32)
        ids = segment_ids[..., None]
        padded = [jnp.pad(y, [(0, 0), (width // 2, width // 2), (0, 0)]) for y in (x, ids)]

        @jax.checkpoint  # One offset at a time, so that memory does not grow with the width.
        def add(total: jax.Array, offset: jax.Array) -> tuple[jax.Array, None]:
            near, its_ids = (jax.lax.dynamic_slice_in_dim(y, offset, length, 1) for y in padded)
            near = jnp.where(its_ids == ids, near, 0).reshape(*x.shape[:2], groups, -1)
            weights = jnp.asarray(kernel)[offset].reshape(shape[1], groups, -1)
            y = product("bngi,igo->bngo", near, weights, self.arch.dtype, None)
            return total + y.reshape(x.shape), None

        total, _ = jax.lax.scan(add, jnp.zeros_like(x, jnp.float32) + bias, jnp.arange(width))
        return x + ACTIVATIONS["exact_gelu"](total)
