"""Attention with linear biases (Press, Smith and Lewis 2022)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms
from relpos_jax.schemes.times import Times


@dataclasses.dataclass(frozen=True)
class ALiBi(Scheme):
    """Subtracts slope * |offset| from the logit, with a fixed slope per head. No parameters.

    The slopes are BLOOM's, for any number of heads. It is symmetric, so an encoder cannot tell left
    from right by it.

    >>> np.log2(ALiBi().slopes(6)).tolist()
    [-2.0, -4.0, -6.0, -8.0, -1.0, -3.0]
    """

    name = "alibi"
    pairwise = True
    shift_invariant = True
    reads = ("real",)

    def slopes(self, num_heads: int) -> np.ndarray:
        """The slopes for the next lower power of two, then those that lie halfway between them."""
        power = 1 << (num_heads.bit_length() - 1)
        steps = np.concatenate([np.arange(power) + 1, np.arange(num_heads - power) + 0.5])
        return 2.0 ** (-8 * steps / power)

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        return Terms(slopes=jnp.asarray(self.slopes(num_heads), jnp.float32))

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        terms = super().token_terms(params, queries, keys, scale)
        if not isinstance(keys.positions, Times) or terms.slopes is None:
            return terms
        i, j = jax.tree.map(lambda x: x[..., None], (queries.positions, keys.positions))
        return Terms(pair_scores=(PairScore.of(_over_time, (i, terms.slopes[None, None]), j),))


def _over_time(of_query: tuple[Times, jax.Array], j: Times) -> jax.Array:
    i, slopes = of_query
    return -slopes * jnp.abs(j.since(i))
