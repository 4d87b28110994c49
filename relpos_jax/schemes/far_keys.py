"""Clipped RoPE's product, in a form that lets a back end split it into plain attentions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.times import Times


class FarKeys(struct.PyTreeNode):
    """Where the offset is over `clip`, either way, these take the place of q and k."""

    clip: int = struct.field(pytree_node=False)
    to_left: Float[Array, "b q h d"]
    """The scaled queries, for the keys that lie far before them."""
    to_right: Float[Array, "b q h d"]
    keys: Float[Array, "b k kv_heads d"]
    positions: tuple[Any, Any]
    """Of the queries and of the keys."""

    def by_pair(self) -> PairScore:
        """The same as any other `Terms.product`. It computes all three products for all pairs."""
        i, j = jax.tree.map(lambda x: x[..., None], self.positions)
        keys = self.keys.repeat(self.to_left.shape[2] // self.keys.shape[2], axis=2)
        return PairScore.of(_product(self.clip), (i, self.to_left, self.to_right), (j, keys))


@functools.cache  # Compilations are found again by the function's identity.
def _product(clip: int) -> Any:
    def product(q: jax.Array, k: jax.Array, of_query: Any, of_key: Any) -> jax.Array:
        (i, to_left, to_right), (j, far_key) = of_query, of_key
        offsets = j.since(i) if isinstance(j, Times) else j - i

        def dot(q: jax.Array, k: jax.Array) -> jax.Array:
            return jnp.einsum("bhqd,bhkd->bhqk", q[:, :, :, 0], k[:, :, 0].astype(q.dtype))

        far = jnp.where(offsets < 0, dot(to_left, far_key), dot(to_right, far_key))
        return jnp.where(abs(offsets) > clip, far, dot(q, k))

    return product
