"""Initial values of position tables."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks

Initializer = str | Callable[[jax.Array, tuple[int, ...]], jax.Array]
"""A name in `NAMED`, or a function of a key and a shape, such as one of `jax.nn.initializers`."""


def _glorot(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Glorot's uniform range for one head's table of rows by width, as in tensor2tensor."""
    bound = (6 / (shape[0] + shape[-1])) ** 0.5
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound)


NAMED: dict[str, Callable[[jax.Array, tuple[int, ...]], jax.Array]] = {
    "glorot": _glorot,
    "normal": lambda key, shape: jax.random.normal(key, shape, jnp.float32) * shape[-1] ** -0.5,
    "unit": lambda key, shape: jax.random.normal(key, shape, jnp.float32),
    "zeros": lambda key, shape: jnp.zeros(shape, jnp.float32),
}


def resolve(initializer: Initializer) -> Callable[[jax.Array, tuple[int, ...]], jax.Array]:
    if callable(initializer):
        return initializer
    checks.choice("initializer", initializer, NAMED)
    return NAMED[initializer]
