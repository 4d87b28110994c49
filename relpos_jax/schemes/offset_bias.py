"""The base of schemes that add any function of the offset to the logit."""

import abc

import jax
from jaxtyping import Array, Float, Int

from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms


class OffsetBias(Scheme, abc.ABC):
    """Subclass it with a `name` and `bias`; caching, packing and linear memory then come free.

    >>> import dataclasses
    >>> @dataclasses.dataclass(frozen=True)
    ... class Logarithmic(OffsetBias):
    ...     name = "logarithmic"
    ...     def bias(self, params, offsets):
    ...         return -jax.numpy.log1p(abs(offsets))
    """

    shift_invariant = True

    pairwise = True

    @abc.abstractmethod
    def bias(self, params: Params, offsets: Int[Array, "b 1 q k"]) -> Float[Array, "b #h q k"]:
        """Maps offsets [b, 1, q, k] to what is added to the logits, [b, h or 1, q, k]."""

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        i, j = queries.positions[..., None], keys.positions[..., None]
        own = Terms(pair_scores=(PairScore.of(self._score, i, j, params),))
        return super().token_terms(params, queries, keys, scale) + own

    def _score(self, i: jax.Array, j: jax.Array, params: Params) -> jax.Array:
        return self.bias(params, j - i)
