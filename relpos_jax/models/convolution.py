"""The convolution that DeBERTa-v2 runs beside its first layer."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from relpos_jax.core.dropout import DropoutSeeds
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
