"""Functions of a query and a key, which the back ends call on tiles of pairs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct


class PairScore(struct.PyTreeNode):
    """`function(*arrays)` has a value for each pair. It is called on tiles of them, of any size.

    The first four axes of each array, and of the result, broadcast against the logits [b, h, q, k].
    Make `function` a method or a module's function, since a new one is compiled anew.
    """

    function: Callable[..., jax.Array] = struct.field(pytree_node=False)
    arrays: tuple[Any, ...] = ()
    params: tuple[Any, ...] = ()
    """Further arguments, with four unit axes in front. Given any, a tile has all the heads."""

    @classmethod
    def of(
        cls, function: Callable[..., jax.Array], of_queries: Any, of_keys: Any, *params: Any
    ) -> "PairScore":
        """Takes trees of arrays [#b, n, #h, ...], and any parameters.

        `function` gets those of the queries as [#b, #h, q, 1, ...], those of the keys as
        [#b, #h, 1, k, ...], and then the parameters as they are.
        """
        rows = jax.tree.map(lambda x: x.swapaxes(1, 2)[:, :, :, None], of_queries)
        columns = jax.tree.map(lambda x: x.swapaxes(1, 2)[:, :, None], of_keys)
        shared = jax.tree.map(lambda x: jnp.asarray(x)[None, None, None, None], params)
        return cls(function, (rows, columns), shared)

    def __call__(self, *first: jax.Array) -> jax.Array:
        params = jax.tree.map(lambda x: x[0, 0, 0, 0], self.params)
        return self.function(*first, *self.arrays, *params)


class Scan(struct.PyTreeNode):
    """Changes the logits by a sum that each query carries along the keys, from right to left.

    total[i,j] = the sum of step(logit[i,l]) over the keys l that i sees, from j on
    logit[i,j] = finish(logit[i,j], total[i,j], *finish.arrays)
    """

    step: Callable[[jax.Array], jax.Array] = struct.field(pytree_node=False)
    finish: PairScore
    softmax: bool = struct.field(pytree_node=False, default=True)
    """If False, it acts last, and the weights are exp(logit), with no normalising."""
