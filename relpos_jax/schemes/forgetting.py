"""The forget gate of the Forgetting Transformer (Lin et al. 2025)."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class Forgetting(Scheme):
    """Adds to the logit the log of every gate after the key, up to the query's.

    A token's gate is sigmoid(x @ kernel + bias + initial_bias) for each head, so a constant one is
    ALiBi. For a key on the right, the roles are swapped. It is for self-attention: a query that is
    none of the keys gives NaN. The parameters are `kernel` [features, heads] and `bias` [heads].
    `features` is the width of the layer's input x; layers and models set it, and it is otherwise
    heads * head_dim.

    >>> Forgetting().init(jax.random.key(0), num_heads=2, head_dim=4)["kernel"].shape
    (8, 2)
    """

    name = "forgetting"
    pairwise = False
    shift_invariant = True
    needs_inputs = True
    zeroed = ()

    _: dataclasses.KW_ONLY
    initial_bias: float = 5.0
    features: int | None = None
    share_layers: bool = False

    def __post_init__(self) -> None:
        checks.above("initial_bias", self.initial_bias, -100)
        if self.features is not None:
            checks.integer("features", self.features, 1)
        checks.flags(self, "share_layers")

    def for_width(self, features: int) -> Self:
        return dataclasses.replace(self, features=self.features or features)

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        shape = (self.features or num_heads * head_dim, num_heads)
        kernel = jax.random.normal(key, shape, jnp.float32) * shape[0] ** -0.5
        return {"kernel": kernel, "bias": jnp.zeros(num_heads, jnp.float32)}

    def derive(self, params: Params, vectors: jax.Array, inputs: jax.Array) -> jax.Array:
        kernel = params["kernel"]
        checks.array("inputs", inputs, jnp.floating, batch=None, n=None, features=len(kernel))
        logits = jnp.matmul(inputs.astype(jnp.float32), kernel, precision="highest")
        return jax.nn.log_sigmoid(logits + params["bias"] + self.initial_bias)

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        if len(queries.slots) > len(keys.slots):
            raise InputError("Forgetting needs each query to be one of the keys; use it there.")
        # Sorting joins the pieces of a segment, so that no other's gates lie between them.
        order = jnp.argsort(keys.segment_ids, axis=1, stable=True)[..., None]
        gates = jnp.take_along_axis(jnp.where(keys.real[..., None], keys.derived, 0), order, 1)
        back = jnp.argsort(order, axis=1)
        sums = tuple(jnp.take_along_axis(x, back, 1) for x in _running_sums(gates))
        high, low, own_gates = (
            jax.lax.dynamic_slice_in_dim(x, queries.slots[0], len(queries.slots), 1)
            for x in (*sums, keys.derived)
        )
        is_a_key = jnp.isclose(own_gates, queries.derived, 1e-2, 1e-6) | ~queries.real[..., None]
        of_queries = checks.poison(high, is_a_key), low
        return Terms(pair_scores=(PairScore.of(_between, of_queries, sums),))


def _running_sums(gates: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sums in float32, and what their rounding has lost, which grows with the length."""
    high = jnp.cumsum(gates, axis=1)
    lost = gates - jnp.diff(high, axis=1, prepend=0)
    return high, jnp.cumsum(jax.lax.stop_gradient(lost), axis=1)


def _between(of_query: tuple[jax.Array, ...], of_key: tuple[jax.Array, ...]) -> jax.Array:
    # Sums that are near each other subtract exactly, however large they are.
    return -jnp.abs((of_query[0] - of_key[0]) + (of_query[1] - of_key[1]))
