"""A bias for each offset on a grid, as in Swin (Liu et al. 2021) and BEiT (Bao et al. 2022)."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes import cells, initializers
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class GridBias(Scheme):
    """logit = scale * q . k + bias[(dy + height - 1) * (2 * width - 1) + dx + width - 1].

    dy and dx are the query's row and column less the key's, so that the tables of Swin and BEiT
    serve as they are. Tokens lie as for `GridShaw`. The parameter `bias` has shape [rows, heads].

    The first `prefix` tokens have no cell. If there are any, the table ends with three more rows:
    for such a token as the query, as the key, and as both.

    >>> GridBias(14, 14, prefix=1).init(jax.random.key(0), num_heads=8, head_dim=64)["bias"].shape
    (732, 8)
    """

    name = "grid_bias"
    pairwise = True
    reads = ("axes",)

    height: int = 32
    width: int = 32
    prefix: int = 0
    _: dataclasses.KW_ONLY
    share_layers: bool = False
    initializer: initializers.Initializer = "zeros"

    def __post_init__(self) -> None:
        checks.integer("height", self.height, 1)
        checks.integer("width", self.width, 1)
        checks.integer("prefix", self.prefix, 0)
        checks.flags(self, "share_layers")
        initializers.resolve(self.initializer)

    @property
    def _num_offsets(self) -> int:
        return (2 * self.height - 1) * (2 * self.width - 1)

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        rows = self._num_offsets + (3 if self.prefix else 0)
        return {"bias": initializers.resolve(self.initializer)(key, (rows, num_heads))}

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        cells.check_fills(keys, self.width, self.prefix)
        score = PairScore.of(self._bias, self._places(queries), self._places(keys), params["bias"])
        return Terms(pair_scores=(score,))

    def _places(self, side: Side) -> tuple[jax.Array, ...]:
        """Numbers the cells so that the difference of two numbers tells both offsets."""
        places, in_prefix, valid = cells.within(side, self.height, self.width, self.prefix)
        number = places[..., 0] * (2 * self.width - 1) + places[..., 1]
        return tuple(x[..., None] for x in (number, in_prefix.astype(jnp.int32), valid))

    def _bias(
        self, query: tuple[jax.Array, ...], key: tuple[jax.Array, ...], table: jax.Array
    ) -> jax.Array:
        (i, i_in_prefix, i_is_valid), (j, j_in_prefix, j_is_valid) = query, key
        extra = i_in_prefix + 2 * j_in_prefix
        rows = jnp.where(extra > 0, self._num_offsets + extra - 1, i - j + self._num_offsets // 2)
        bias = jnp.moveaxis(table.at[rows[:, 0]].get(mode="clip"), -1, 1)
        return jnp.where(i_is_valid & j_is_valid, bias, jnp.nan)
