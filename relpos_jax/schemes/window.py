"""Sliding-window attention (Beltagy, Peters and Cohan 2020)."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.counting import count_earlier
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.sight import Sight
from relpos_jax.schemes.terms import Terms, left_and_right


@dataclasses.dataclass(frozen=True)
class Window(Scheme):
    """A query sees only the keys whose offset is under `size`, either way. No parameters.

    `size` may be a pair (left, right). With positions [batch, n, axes], that holds on every axis.

    The `first` tokens of each sequence stay in sight of all, wherever they lie (Xiao et al. 2024).
    They keep their own positions. With a memory, they are the memory's first. With any, a cache
    still stays small, but a call on a whole sequence skips no hidden keys.

    >>> Window(128).terms({}, num_heads=8, scale=0.125).window
    128
    """

    name = "window"
    pairwise = True
    shift_invariant = True
    reads = ("axes",)

    size: int | tuple[int, int] = 512
    first: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.size, list):
            object.__setattr__(self, "size", tuple(self.size))
        left_and_right("size", self.size, 1)
        checks.integer("first", self.first, 0)

    @property
    def _sides(self) -> tuple[int, int]:
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    @property
    def _sight(self) -> Sight:
        return Sight(self._sides[0] - 1, first=self.first)

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        return Terms() if self.first else Terms(window=self.size)

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        if keys.positions.ndim == 2 and not self.first:
            return super().token_terms(params, queries, keys, scale)
        i, j = (x.positions.reshape(*x.positions.shape[:2], 1, -1) for x in (queries, keys))
        is_first = count_earlier(keys.segment_ids)[..., None] < self.first
        return Terms(sees=(PairScore.of(self._sees, i, (j, jnp.asarray(is_first))),))

    def _sees(self, i: jax.Array, of_key: tuple[jax.Array, jax.Array]) -> jax.Array:
        (left, right), (j, is_first) = self._sides, of_key
        return ((i - j < left) & (j - i < right)).all(-1) | is_first
