"""The interface to a flash kernel, and how one call of it covers any range of diagonals."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from relpos_jax.core.backends.flash.vendor import Arrays
from relpos_jax.core.visibility import HIDDEN


class Shape(NamedTuple):
    """The pairs that a kernel visits: all, or in a square those with 0 <= i - j < `window`."""

    causal: bool = False
    window: int | None = None


class Ids(NamedTuple):
    """Segment ids, where 0 is padding."""

    queries: Int[Array, "b q"]
    keys: Int[Array, "b k"]


@dataclasses.dataclass(frozen=True)
class Kernel:
    run: Callable[[Arrays, Arrays, Ids | None, Shape], tuple[Arrays, Arrays]]
    """Either pass of plain attention, from arrays of the queries and of the keys to others:

        forward:   (q,), (k, v)                           ->  (out, log_sum_exp), ()
        backward:  (q, out, log_sum_exp, d_out), (k, v)   ->  (dq,), (dk, dv)

    All start with the axes [b, n, h]. A query that sees no key gets a finite output and a
    log-sum-exp of `HIDDEN`. In the backward pass it must come with one of `-HIDDEN`.
    """
    multiple: Callable[[int], int]
    """Given a length, what it is padded to a multiple of."""
    least_block: int
    """Of the band's products on this device."""

    def over(
        self, low: int | None, high: int | None, ids: Ids | None, of_queries: Any, of_keys: Any
    ) -> tuple[Arrays, Arrays]:
        """`run`, for the pairs of query i and key j with low <= j - i <= high. None is no limit."""
        queries, keys = of_queries[0].shape[1], of_keys[0].shape[1]
        if high is None and low is not None:  # Read backwards, these keys come before the queries.
            backwards = _backwards((ids, of_queries, of_keys))
            return _backwards(self.over(None, keys - queries - low, *backwards))

        # Moved by `high`, each query is level with its last key, as causal attention has it.
        shift, shape, sizes = 0, Shape(), (queries, keys)
        if high is not None:
            shift, sizes = high, (max(queries + high, keys),) * 2
            shape = Shape(causal=True, window=None if low is None else high - low + 1)
        rows, columns = (size + -size % self.multiple(size) for size in sizes)
        if ids is None and (queries + shift if shape.causal else columns) > keys:
            ids = Ids(*(jnp.ones(x[0].shape[:2], jnp.int32) for x in (of_queries, of_keys)))
        if ids is not None:  # Added keys are padding.
            ids = Ids(moved(ids.queries, shift, rows), moved(ids.keys, 0, columns))
        of_queries = tuple(moved(x, shift, rows) for x in of_queries)
        of_keys = tuple(moved(x, 0, columns) for x in of_keys)
        of_queries, of_keys = self.run(of_queries, of_keys, ids, shape)
        if of_keys:
            dq = moved(of_queries[0], -shift, queries)
            return (dq,), tuple(x[:, :keys] for x in of_keys)
        out, log_sum_exp = of_queries
        return (moved(out, -shift, queries), moved(log_sum_exp, -shift, queries, HIDDEN)), ()


def moved(x: Array, shift: int, length: int, filler: float = 0) -> Array:
    """An array of that length along axis 1, whose entry i + shift is entry i of `x`."""
    edges = [(0, 0, 0)] * x.ndim
    edges[1] = shift, length - shift - x.shape[1], 0
    return jax.lax.pad(x, jnp.asarray(filler, x.dtype), edges)


def _backwards(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jnp.flip(x, 1), arrays)
