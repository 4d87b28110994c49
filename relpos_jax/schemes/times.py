"""Real positions, such as time stamps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from relpos_jax.errors import InputError, checks


class Times(struct.PyTreeNode):
    """Real positions as a whole and a fractional part, so that `jit` rounds nothing away.

    In float32, a Unix time moves in steps of 128 seconds. Call `of` outside `jit`.

    >>> times = Times.of(np.array([[1_800_000_000.25, 1_800_000_001.0]]))
    >>> times.since(Times.of(np.array([[1_800_000_000.0]]))).tolist()
    [[0.25, 1.0]]
    """

    whole: Int[Array, "*n"]
    fraction: Float[Array, "*n"]

    @classmethod
    def of(cls, positions: Any) -> "Times":
        """Refuses numbers so large that their type skips whole ones; under `jit` they give NaN.

        Fractions go well before that: float32 has steps of 1/16 at a million.
        """
        xp: Any = jnp if isinstance(positions, jax.core.Tracer) else np
        positions = xp.asarray(positions)
        checks.array("positions", positions.ravel(), jnp.floating, all=None)
        limit = min(2 ** (jnp.finfo(positions.dtype).nmant + 1), 2**31 - 1)
        valid = abs(positions) < limit
        if xp is np and not valid.all():
            raise InputError(
                f"positions holds {positions[~valid][0]}, but {positions.dtype} ones must be under "
                f"{limit:,}; give float64 seconds, outside jit."
            )
        whole = xp.floor(positions)
        fraction = xp.where(valid, positions - whole, xp.nan)
        return cls(jnp.asarray(whole.astype(np.int32)), jnp.asarray(fraction, jnp.float32))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape

    def since(self, other: "Times") -> jax.Array:
        """The difference, in float32. It is NaN beyond 2**31."""
        whole = self.whole - other.whole
        fits = (whole >= 0) == (self.whole >= other.whole)
        return checks.poison(whole + (self.fraction - other.fraction), fits)
