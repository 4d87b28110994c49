"""Stick-breaking attention (Tan et al. 2025)."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore, Scan
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class StickBreaking(Scheme):
    """No softmax: each key, from the nearest on, takes a share of the weight that is left.

        weight[i,j] = sigmoid(logit[i,j]) * product of (1 - sigmoid(logit[i,l])) for j < l < i

    A token does not see itself, and its weights sum to at most 1. It is for causal attention, and
    has no parameters.

    >>> from relpos_jax import attention
    >>> x = jnp.zeros((1, 4, 1, 2))
    >>> _, weights = attention(x, x, x, StickBreaking(), causal=True, return_weights=True)
    >>> [round(float(w), 3) for w in weights[0, 0, 3]]
    [0.125, 0.25, 0.5, 0.0]
    """

    name = "stick_breaking"
    pairwise = True
    shift_invariant = True
    needs_causal = True

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        i, j = queries.slots[None, :, None], keys.slots[None, :, None]
        # sigmoid(z) = exp(z) * (1 - sigmoid(z)), so a key's own factor can be part of the total.
        scan = Scan(_log_of_rest, PairScore(jnp.add), softmax=False)
        return Terms(sees=(PairScore.of(jnp.greater, i, j),), scans=(scan,))


@jax.custom_jvp
def _log_of_rest(logits: jax.Array) -> jax.Array:
    """`jax.nn.log_sigmoid(-logits)`, with a cheaper derivative."""
    return -jnp.maximum(logits, 0) - jnp.log1p(jnp.exp(-abs(logits)))


_log_of_rest.defjvps(lambda tangent, _, logits: -jax.nn.sigmoid(logits) * tangent)
