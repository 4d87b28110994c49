"""Sliding-window attention (Beltagy, Peters and Cohan 2020)."""

import dataclasses

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class Window(Scheme):
    """A query sees only the keys whose offset is under `size`, either way. No parameters.

    >>> Window(128).terms({}, num_heads=8, scale=0.125).window
    128
    """

    name = "window"
    shift_invariant = True

    size: int = 512

    def __post_init__(self) -> None:
        checks.integer("size", self.size, 1)

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        return Terms(window=self.size)
