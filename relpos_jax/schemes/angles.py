"""Sines and cosines of integer positions, as accurate at position 2**30 as at position 1."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from relpos_jax.errors import checks
from relpos_jax.schemes.times import Times


def frequencies(width: int, base: float = 10000.0) -> np.ndarray:
    """The usual geometric series, base^(-2m/width), for m below width/2."""
    return base ** (-np.arange(0, width, 2) / width)


def sin_cos(
    positions: Int[Array, "*n"] | Times, frequencies: np.ndarray
) -> tuple[Float[Array, "*n m"], Float[Array, "*n m"]]:
    """Returns the sine and the cosine of position * frequency, in float32.

    A float32 product would be off by 0.007 at position 2**20. So the angle is counted in units
    of 2**-32 turns, where integer overflow drops the whole turns exactly.
    """
    positions, rest = (
        (positions.whole, positions.fraction) if isinstance(positions, Times) else (positions, None)
    )
    fraction, whole = np.modf(frequencies / (2 * np.pi) % 1 * 2**32)
    positions, fits = checks.int32("positions", positions[..., None])
    units = (positions * whole.astype(np.uint32).view(np.int32)).astype(jnp.float32)
    units += positions.astype(jnp.float32) * fraction.astype(np.float32)
    angles: jax.Array = units * np.float32(2 * np.pi / 2**32)
    angles = angles if fits is None else checks.poison(angles, fits)
    if rest is not None:
        angles += rest[..., None] * frequencies.astype(np.float32)
    return jnp.sin(angles), jnp.cos(angles)
