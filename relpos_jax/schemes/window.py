"""Sliding-window attention (Beltagy, Peters and Cohan 2020)."""

import dataclasses

import jax

from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class Window(Scheme):
    """A query sees only the keys whose offset is under `size`, either way. No parameters.

    `size` may be a pair (left, right). With positions [batch, n, axes], that holds on every axis.

    >>> Window(128).terms({}, num_heads=8, scale=0.125).window
    128
    """

    name = "window"
    shift_invariant = True
    reads = ("axes",)

    size: int | tuple[int, int] = 512

    def __post_init__(self) -> None:
        if isinstance(self.size, list):
            object.__setattr__(self, "size", tuple(self.size))
        if len(self._sides) != 2:
            raise InputError(f"size is {self.size!r}; give one distance or a pair (left, right).")
        for side in self._sides:
            checks.integer("size", side, 1)

    @property
    def _sides(self) -> tuple[int, int]:
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        return Terms(window=self.size)

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        if keys.positions.ndim == 2:
            return super().token_terms(params, queries, keys, scale)
        i, j = queries.positions[:, :, None], keys.positions[:, :, None]
        return Terms(sees=(PairScore.of(self._is_near, i, j),))

    def _is_near(self, i: jax.Array, j: jax.Array) -> jax.Array:
        left, right = self._sides
        return ((i - j < left) & (j - i < right)).all(-1)
