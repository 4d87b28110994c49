"""Attention in chunks, as in streaming Conformers and Llama 4."""

import dataclasses

import jax

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.sight import Sight
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class Chunks(Scheme):
    """A query sees its own chunk of `size` positions, and `left` chunks before it. No parameters.

    Unless attention is causal, it also sees the later keys of its chunk. The first chunk starts at
    position 0, so a shift changes who is seen. With a memory, that is the memory's start.

    >>> from relpos_jax import attention
    >>> x = jax.numpy.ones((1, 6, 1, 2))
    >>> _, weights = attention(x, x, x, Chunks(2, left=1), return_weights=True)
    >>> weights[0, 0, 4].tolist()
    [0.0, 0.0, 0.25, 0.25, 0.25, 0.25]
    """

    name = "chunks"
    pairwise = True

    size: int = 512
    left: int = 0

    def __post_init__(self) -> None:
        checks.integer("size", self.size, 1)
        checks.integer("left", self.left, 0)

    @property
    def _sight(self) -> Sight:
        return Sight(self.left * self.size, chunk=self.size)

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        i, j = (side.positions[..., None] // self.size for side in (queries, keys))
        # The window hides nothing more, but lets a back end skip the tiles beyond it.
        window = ((self.left + 1) * self.size, self.size)
        return Terms(window=window, sees=(PairScore.of(self._sees, i, j),))

    def _sees(self, of_query: jax.Array, of_key: jax.Array) -> jax.Array:
        return (of_key <= of_query) & (of_query - of_key <= self.left)
