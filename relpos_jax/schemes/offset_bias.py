"""The base of schemes that add any function of the offset to the logit."""

import abc

import jax
from jaxtyping import Array, Float, Int

from relpos_jax.schemes.base import Params, Positions, Scheme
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

    @abc.abstractmethod
    def bias(self, params: Params, offsets: Int[Array, "b 1 q k"]) -> Float[Array, "b #h q k"]:
        """Maps offsets [b, 1, q, k] to what is added to the logits, [b, h or 1, q, k]."""

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        return Terms(scores=(jax.tree_util.Partial(self._score, params),))

    def _score(
        self, params: Params, q: jax.Array, q_positions: Positions, k_positions: Positions
    ) -> jax.Array:
        return self.bias(params, k_positions[:, None, None, :] - q_positions[:, None, :, None])
