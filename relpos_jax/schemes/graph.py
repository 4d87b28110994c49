"""Relation-aware attention over any labelled graph (Shaw et al. 2018, section 3.1)."""

import dataclasses

import jax

from relpos_jax.errors import checks
from relpos_jax.schemes import initializers
from relpos_jax.schemes.base import Params
from relpos_jax.schemes.terms import Terms
from relpos_jax.schemes.vectors import LabelVectors


@dataclasses.dataclass(frozen=True)
class Graph(LabelVectors):
    """Shaw's key and value vectors, for the label `edges[b, i, j]` in place of the offset.

    The parameters `keys` and `values` have shape [num_labels, heads or 1, head_dim].
    `relpos_jax.graphs` makes labels from an edge list, a tree or a grid.

    Labels run from 0 to `num_labels` - 1. The options `keys`, `values` and `per_head` are as in
    `Shaw`. In an encoder-decoder it acts on the source alone.

    >>> Graph(num_labels=3).init(jax.random.key(0), num_heads=8, head_dim=64)["values"].shape
    (3, 1, 64)
    """

    name = "graph"
    shift_invariant = True
    needs_edges = True

    num_labels: int = 16
    keys: bool = True
    values: bool = True
    per_head: bool = False
    _: dataclasses.KW_ONLY
    share_layers: bool = False
    initializer: initializers.Initializer = "glorot"

    def __post_init__(self) -> None:
        checks.integer("num_labels", self.num_labels, 1)
        checks.flags(self, "keys", "values", "per_head", "share_layers")
        initializers.resolve(self.initializer)

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        return self._init_tables(key, self.num_labels, num_heads, head_dim)

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        return self._table_terms(params, None)
