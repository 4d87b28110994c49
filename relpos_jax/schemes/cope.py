"""Contextual position encoding (Golovneva et al. 2024)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes import initializers
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore, Scan
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms

_COPIES = 8


@dataclasses.dataclass(frozen=True)
class CoPE(Scheme):
    """Shaw's key term on learned counts: each query counts only the keys that matter to it.

        p[i,j]      = min(max_position - 1, sum of sigmoid(logit[i,l]) for l from j to i)
        logit[i,j] += q[i] . table[p[i,j]]

    The second line is not scaled, and interpolates linearly between rows. The parameter `table` has
    shape [max_position, head_dim]. It is for causal attention.

    >>> CoPE(16).init(jax.random.key(0), num_heads=8, head_dim=64)["table"].shape
    (16, 64)
    """

    name = "cope"
    pairwise = True
    shift_invariant = True
    needs_causal = True

    max_position: int = 64
    _: dataclasses.KW_ONLY
    share_layers: bool = False
    initializer: initializers.Initializer = "zeros"

    def __post_init__(self) -> None:
        checks.integer("max_position", self.max_position, 2)
        checks.flags(self, "share_layers")
        initializers.resolve(self.initializer)

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        return {"table": initializers.resolve(self.initializer)(key, (self.max_position, head_dim))}

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        by_row = jnp.einsum("bqhd,rd->bqhr", queries.vectors / scale, params["table"])
        return Terms(scans=(Scan(jax.nn.sigmoid, PairScore.of(_add_row, by_row, None)),))


def _add_row(logits: jax.Array, counts: jax.Array, by_row: jax.Array, _: Any) -> jax.Array:
    # Far keys take turns among copies of the last row, so that their gradients add up in parallel.
    last = by_row.shape[-1] - 1 + jnp.arange(counts.shape[3]) % _COPIES
    table = jnp.pad(by_row[:, :, :, 0], [(0, 0)] * 3 + [(0, _COPIES)], mode="edge")
    row = jnp.minimum(counts.astype(jnp.int32), last)
    with_slopes = jnp.stack([table[..., :-1], jnp.diff(table)], axis=-1)
    found = jnp.take_along_axis(with_slopes, row[..., None], 3, mode="clip")
    return logits + found[..., 0] + (counts - row) * found[..., 1]
