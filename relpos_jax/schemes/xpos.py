"""Rotations that fade with the distance (Sun et al. 2022)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Positions, Scheme
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.rope import RoPE
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms

_RANGE = 20.0
"""The most by which the logarithms of the factors of one origin's queries may differ."""


@dataclasses.dataclass(frozen=True)
class XPos(Scheme):
    """Interleaved RoPE, with pair m's product times ((2m/d + 0.4) / 1.4) ** ((i - j) / scale_base).

    It has no parameters, and is for causal attention over positions that rise. The usual way splits
    that factor between q and k once, and overflows about 36,000 tokens from its origin. Here each
    tile of pairs has an origin of its own, so any position and any length will do.

    >>> from relpos_jax import attention
    >>> x, at = jnp.ones((1, 2, 1, 8)), jnp.array([[0, 1_000_000]])
    >>> round(attention(x, x, x, XPos(), kv_positions=at, causal=True).mean().item(), 3)
    1.0
    """

    name = "xpos"
    pairwise = True
    needs_causal = True
    shift_invariant = True

    base: float = 10000.0
    scale_base: float = 512.0

    def __post_init__(self) -> None:
        checks.above("base", self.base, 1)
        checks.above("scale_base", self.scale_base, 0)

    def rotate(self, x: jax.Array, positions: Positions) -> jax.Array:
        return RoPE(self.base, interleaved=True).rotate(x, positions)

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        i, j = queries.positions[..., None], keys.positions[..., None]
        return Terms(product=PairScore.of(self._product, i, j))

    def _product(self, q: jax.Array, k: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        d = q.shape[-1]
        rates = -np.log((np.arange(d) // 2 * 2 / d + 0.4) / 1.4) / self.scale_base
        precision = "highest" if q.dtype == jnp.float32 else None

        def factors(distances: jax.Array) -> jax.Array:
            # Only keys far after their query reach the bound. They are hidden, but must be finite.
            exponents = distances[..., None].astype(jnp.float32) * rates.astype(np.float32)
            return jnp.exp(jnp.minimum(exponents, 2 * _RANGE))

        def together(q: jax.Array, i: jax.Array) -> jax.Array:
            origin = i.min(2, keepdims=True)
            rows, columns = (
                (q * factors(origin - i))[:, :, :, 0],
                (k * factors(j - origin))[:, :, 0],
            )
            return jnp.einsum("bhqd,bhkd->bhqk", rows, columns, precision=precision)

        def one_by_one(q: jax.Array, i: jax.Array) -> jax.Array:
            queries = tuple(jnp.moveaxis(x, 2, 0)[:, :, :, None] for x in (q, i))
            rows = jax.lax.map(jax.checkpoint(lambda x: together(*x)), queries)
            return jnp.moveaxis(rows[:, :, :, 0], 0, 2)

        spread = jnp.ptp(i, axis=2).max().astype(jnp.float32)
        return jax.lax.cond(spread * float(rates[0]) <= _RANGE, together, one_by_one, q, i)
