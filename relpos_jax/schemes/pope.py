"""Polar coordinate position embedding (Gopalakrishnan et al. 2025)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.errors import checks
from relpos_jax.schemes import angles
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.side import Side


@dataclasses.dataclass(frozen=True)
class PoPE(Scheme):
    """Each channel c gives a magnitude, and the position alone gives its angle.

        logit[i,j] = scale * sum over c of softplus(q[i,c]) * softplus(k[j,c])
                                           * cos((j - i) * base ** (-c / head_dim) + phase[c])

    The parameter `phase` has shape [heads, head_dim]. It starts at 0, and counts as clipped to
    [-2 pi, 0]. Queries and keys become twice as wide, and so do a cache's keys.

    >>> PoPE().init(jax.random.key(0), num_heads=8, head_dim=64)["phase"].shape
    (8, 64)
    """

    name = "pope"
    pairwise = True
    shift_invariant = True
    reads = ("real",)
    zeroed = ()

    base: float = 10000.0
    _: dataclasses.KW_ONLY
    share_layers: bool = False

    def __post_init__(self) -> None:
        checks.above("base", self.base, 1)
        checks.flags(self, "share_layers")

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        return {"phase": jnp.zeros((num_heads, head_dim), jnp.float32)}

    def prepare(self, params: Params, queries: Side, keys: Side) -> tuple[jax.Array, jax.Array]:
        # Unlike `clip`, this has its whole gradient at 0, where the phase starts.
        phase = params["phase"].astype(jnp.float32)
        phase = jnp.where(phase > 0, 0, jnp.where(phase < -2 * np.pi, -2 * np.pi, phase))
        # The queries take the phase, since a key may serve several heads.
        return self._polar(queries, -phase), self._polar(keys, 0.0)

    def _polar(self, side: Side, phase: jax.Array | float) -> jax.Array:
        frequencies = angles.frequencies(2 * side.vectors.shape[3], self.base)
        sin, cos = (x[:, :, None] for x in angles.sin_cos(side.positions, frequencies))
        real = cos * jnp.cos(phase) - sin * jnp.sin(phase)
        imaginary = sin * jnp.cos(phase) + cos * jnp.sin(phase)
        # Stacked before they meet the batch, or a CPU works the sines out again for every row.
        turns = jnp.stack([real, imaginary], axis=3)
        return jax.lax.collapse(jax.nn.softplus(side.vectors)[:, :, :, None] * turns, 3)
