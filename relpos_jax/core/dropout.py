"""Dropout masks as a hash of the element's index.

Any tile of a mask can be computed alone, so all back ends drop the same weights and the
backward pass stores no mask. Each row has its own seed, so a mask does not depend on how rows are
spread over devices. And on a CPU it costs a fraction of `jax.random.bernoulli`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, UInt32

from relpos_jax.errors import InputError


def _hash(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which each input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _mix(seeds: jax.Array, counter: jax.Array | int) -> jax.Array:
    return _hash(seeds + (jnp.asarray(counter, jnp.uint32) + 1) * np.uint32(0x9E3779B9))


def row_keys(key: Any, rows: int, name: str = "key") -> jax.Array:
    """Returns one typed key per row, given either that or a single key."""
    try:
        is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        keys = key if is_typed else jax.random.wrap_key_data(key)
    except (AttributeError, TypeError):
        keys = None
    if keys is None or keys.shape not in ((), (rows,)):
        got = repr(key) if keys is None else f"of shape {keys.shape}"
        others = f", or one for each of the {rows} rows" if rows > 1 else ""
        raise InputError(f"{name} is {got:.60}; give one key from jax.random.key{others}.")
    return keys if keys.shape else jax.random.split(keys, rows)


class DropoutSeeds(struct.PyTreeNode):
    """One seed for each row, or one for all."""

    seeds: UInt32[Array, " #b"]

    @classmethod
    def from_keys(cls, keys: jax.Array) -> "DropoutSeeds":
        words = jax.random.key_data(keys)
        return cls(_mix(_hash(words[:, 0]), words[:, -1]))

    def fork(self, index: int) -> "DropoutSeeds":
        """Returns independent seeds for each `index`."""
        return DropoutSeeds(_mix(self.seeds, index))

    def drop(self, x: jax.Array, rate: float) -> jax.Array:
        """Zeroes elements of `x` [b, ...] and rescales the rest."""
        seeds = self.seeds.reshape(-1, *[1] * (x.ndim - 1))
        return drop(x, rate, seeds, *jnp.indices(x.shape, sparse=True)[1:])

    def by_head(self, heads: int) -> UInt32[Array, "#b heads 1 1"]:
        """Seeds for `drop`, which broadcast against attention's weights."""
        return _mix(self.seeds[:, None], jnp.arange(heads))[:, :, None, None]


def drop(x: jax.Array, rate: float, seeds: jax.Array, *indices: jax.Array) -> jax.Array:
    """`indices` locate a tile within the whole. They and `seeds` broadcast against `x`."""
    if rate == 0:
        return x
    bits = functools.reduce(_mix, indices, seeds)
    return jnp.where(bits >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)
