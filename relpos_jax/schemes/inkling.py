"""The relative logits of the Inkling language models."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes import initializers
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms, TokenTable


@dataclasses.dataclass(frozen=True)
class Inkling(Scheme):
    """Shaw's key term with a narrow query of its own: r[i] = x[i] @ projection.

        logit[i,j] = scale * q[i] . k[j] + r[i] . table[i - j]   for 0 <= i - j < extent

    Keys further back, and those to the right, get no second term. The parameters are `projection`
    [features, heads, channels] and `table` [extent, channels]. `features` is the width of the
    layer's input x; layers and models set it, and it is otherwise heads * head_dim.

    >>> Inkling(extent=8).init(jax.random.key(0), num_heads=2, head_dim=4)["table"].shape
    (8, 16)
    """

    name = "inkling"
    pairwise = True
    shift_invariant = True
    needs_inputs = True
    zeroed = ("table",)

    extent: int = 512
    _: dataclasses.KW_ONLY
    channels: int = 16
    features: int | None = None
    share_layers: bool = False
    initializer: initializers.Initializer = "glorot"

    def __post_init__(self) -> None:
        checks.integer("extent", self.extent, 1)
        checks.integer("channels", self.channels, 1)
        if self.features is not None:
            checks.integer("features", self.features, 1)
        checks.flags(self, "share_layers")
        initializers.resolve(self.initializer)

    def for_width(self, features: int) -> Self:
        return dataclasses.replace(self, features=self.features or features)

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        first, second = jax.random.split(key)
        shape = (self.features or num_heads * head_dim, num_heads, self.channels)
        return {
            "projection": jax.random.normal(first, shape, jnp.float32) * shape[0] ** -0.5,
            "table": initializers.resolve(self.initializer)(second, (self.extent, self.channels)),
        }

    def derive(self, params: Params, vectors: jax.Array, inputs: jax.Array) -> jax.Array:
        projection = params["projection"]
        checks.array("inputs", inputs, jnp.floating, batch=None, n=None, features=len(projection))
        return jnp.einsum("bnf,fhc->bnhc", inputs, projection)

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        # By offset, with a row of zeros for each side's far keys.
        rows = jnp.pad(params["table"][::-1, None], [(1, 1), (0, 0), (0, 0)])
        return Terms(query_tables=(TokenTable((self.extent, 1), rows, queries.derived),))
