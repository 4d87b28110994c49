"""Shaw's key term by row and by column of an image (Bello et al. 2019), as in BoTNet and SAM."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes import cells, initializers
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class GridShaw(Scheme):
    """logit = scale * q . (k + rows[dy + height - 1] + columns[dx + width - 1]).

    dy and dx are the key's row and column less the query's. Tokens fill the grid row by row,
    unless their positions are [batch, n, 2]. The parameters `rows` and `columns` have shapes
    [2 * height - 1, heads or 1, head_dim] and [2 * width - 1, heads or 1, head_dim].

    `per_head` gives each head its own tables. A token outside the grid raises `InputError`, or
    gives NaN under `jit`. SAM's tables are reversed, and 1 / sqrt(head_dim) times as large.
    The first `prefix` tokens, such as a class token, have no cell, and their pairs get no term.

    >>> GridShaw(4, 6).init(jax.random.key(0), num_heads=8, head_dim=64)["columns"].shape
    (11, 1, 64)
    """

    name = "grid"
    pairwise = True
    reads = ("axes",)

    height: int = 32
    width: int = 32
    _: dataclasses.KW_ONLY
    per_head: bool = False
    share_layers: bool = False
    initializer: initializers.Initializer = "glorot"
    prefix: int = 0

    def __post_init__(self) -> None:
        checks.integer("height", self.height, 1)
        checks.integer("width", self.width, 1)
        checks.integer("prefix", self.prefix, 0)
        checks.flags(self, "per_head", "share_layers")
        initializers.resolve(self.initializer)

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        draw, heads = initializers.resolve(self.initializer), num_heads if self.per_head else 1
        return {
            name: draw(jax.random.fold_in(key, axis), (2 * size - 1, heads, head_dim))
            for axis, (name, size) in enumerate([("rows", self.height), ("columns", self.width)])
        }

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        """A query has a logit for each row, and a key says which row is its own. So for columns."""
        cells.check_fills(keys, self.width, self.prefix)
        channels = []
        for axis, (name, size) in enumerate([("rows", self.height), ("columns", self.width)]):
            of_queries, of_keys = (self._one_hot(side, axis) for side in (queries, keys))
            offsets = jnp.arange(size) - jnp.arange(size)[:, None] + size - 1
            vectors = jnp.tensordot(of_queries, params[name][offsets], 1, precision="highest")
            logits = jnp.einsum("bqhd,bqyhd->bqhy", queries.vectors, vectors)
            channels.append((logits, of_keys[:, :, None]))
        return Terms(channels=tuple(channels))

    def _one_hot(self, side: Side, axis: int) -> jax.Array:
        sizes = self.height, self.width
        places, in_prefix, valid = cells.within(side, *sizes, self.prefix)
        places = jnp.where(in_prefix, -1, places[..., axis])
        ones = jax.nn.one_hot(places, sizes[axis], dtype=jnp.float32)
        # Not `checks.poison`: XLA turns a product with a one-hot array into a selection.
        return jnp.where(valid[..., None], ones, jnp.nan)
