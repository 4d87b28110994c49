"""Logits with a soft limit, as in Gemma 2."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class SoftCap(Scheme):
    """Replaces each logit by cap * tanh(logit / cap). No parameters.

    That comes after every added term, `bias` included, and before masking. So hide keys by `mask`,
    and not by a large negative `bias`.

    >>> (capped,) = SoftCap(2.0).terms({}, num_heads=8, scale=0.125).maps
    >>> capped(jnp.array([0.0, 1000.0])).tolist()
    [0.0, 2.0]
    """

    name = "soft_cap"
    shift_invariant = True

    cap: float = 50.0

    def __post_init__(self) -> None:
        checks.above("cap", self.cap, 0)

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        return Terms(maps=(PairScore(self._capped),))

    def _capped(self, logits: jax.Array) -> jax.Array:
        return self.cap * jnp.tanh(logits / self.cap)
