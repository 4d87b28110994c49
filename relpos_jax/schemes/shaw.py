"""Relative self-attention (Shaw, Uszkoreit and Vaswani 2018)."""

import dataclasses

import jax

from relpos_jax.errors import checks
from relpos_jax.schemes import initializers
from relpos_jax.schemes.base import Params
from relpos_jax.schemes.terms import Terms, left_and_right
from relpos_jax.schemes.vectors import LabelVectors


@dataclasses.dataclass(frozen=True)
class Shaw(LabelVectors):
    """Learned vectors for each clipped offset r = clip(j - i), added to the keys and the values.

        e[i,j] = q[i] . (k[j] + keys[r]) / sqrt(d)               equation 4
        z[i]   = sum over j of softmax(e)[i,j] * (v[j] + values[r])   equation 3

    `clip` is one distance or a pair (left, right). The parameters `keys` and `values` have shape
    [left + right + 1, heads or 1, head_dim], and row r + left belongs to offset r.

    The options `keys` and `values` say which tables exist. `per_head` gives each head its own, as
    in the paper's base model. A clip of 0 is allowed, and carries no order.

    >>> Shaw(clip=2).init(jax.random.key(0), num_heads=8, head_dim=64)["keys"].shape
    (5, 1, 64)
    """

    name = "shaw"
    shift_invariant = True

    clip: int | tuple[int, int] = 16
    keys: bool = True
    values: bool = True
    per_head: bool = False
    _: dataclasses.KW_ONLY
    share_layers: bool = False
    initializer: initializers.Initializer = "glorot"

    def __post_init__(self) -> None:
        if isinstance(self.clip, list):
            object.__setattr__(self, "clip", tuple(self.clip))
        left_and_right("clip", self.clip, 0)
        checks.flags(self, "keys", "values", "per_head", "share_layers")
        initializers.resolve(self.initializer)

    @property
    def _sides(self) -> tuple[int, int]:
        return self.clip if isinstance(self.clip, tuple) else (self.clip, self.clip)

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        return self._init_tables(key, sum(self._sides) + 1, num_heads, head_dim)

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        return self._table_terms(params, self._sides)
