"""Functional interpolation for relative positions (Li et al. 2024)."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class FIRE(Scheme):
    """Adds a small network's output for ln(1 + |c (i - j)|) / ln(1 + |c| max(i, L)) to the logit.

    The network has one ReLU layer of `hidden` units, and an output for each head. c is learned
    from `slope` on, and L as a multiple of `threshold`. The bias depends on i as well as on the
    offset, so a shift changes it.

    With a memory, i counts from the memory's start.

    >>> FIRE().init(jax.random.key(0), num_heads=8, head_dim=64)["out_kernel"].shape
    (32, 8)
    """

    name = "fire"
    pairwise = True
    zeroed = ("out_kernel",)

    threshold: float = 512.0
    _: dataclasses.KW_ONLY
    slope: float = 0.1
    hidden: int = 32
    share_layers: bool = False

    def __post_init__(self) -> None:
        checks.above("threshold", self.threshold, 0)
        checks.above("slope", self.slope, 0)
        checks.integer("hidden", self.hidden, 1)
        checks.flags(self, "share_layers")

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        # PyTorch's ranges, as in the paper's code. A bias of the output would cancel in softmax.
        drawn = jax.random.uniform(key, (self.hidden, 2 + num_heads), jnp.float32, -1, 1)
        return {
            "c": jnp.float32(self.slope),
            "multiple": jnp.float32(1),
            "in_kernel": drawn[:, 0],
            "in_bias": drawn[:, 1],
            "out_kernel": drawn[:, 2:] * self.hidden**-0.5,
        }

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        i, j = queries.positions[..., None], keys.positions[..., None]
        return Terms(pair_scores=(PairScore.of(self._score, i, j, params),))

    def _score(self, i: jax.Array, j: jax.Array, params: Params) -> jax.Array:
        c, threshold = jnp.abs(params["c"]), jnp.abs(params["multiple"] * self.threshold)
        distances = jnp.log1p(c * jnp.abs(i - j))
        x = distances / (jnp.log1p(c * jnp.maximum(i, threshold)) + 1e-6)
        hidden = jax.nn.relu(x[:, 0, ..., None] * params["in_kernel"] + params["in_bias"])
        return jnp.einsum("bqkf,fh->bhqk", hidden, params["out_kernel"])
