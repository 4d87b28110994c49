"""Counting the tokens of each segment."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

BY_PAIRS = 256
"""In rows up to this length, comparing all pairs of tokens is quicker than XLA's sort."""


def namespace(*arrays: Any) -> Any:
    """NumPy, whose results are known when compiling, unless `jit` hides any of these numbers."""
    return jnp if any(isinstance(x, jax.core.Tracer) for x in arrays) else np


def count_earlier(ids: Any, counted: Any = True) -> Int[Array | np.ndarray, "b n"]:
    """For each real token, how many earlier ones of its segment are `counted`."""
    xp = namespace(ids, counted)
    slots = xp.arange(ids.shape[1], dtype=np.int32)
    if xp is jnp and len(slots) <= BY_PAIRS:
        earlier = same_segment(ids) & (slots < slots[:, None]) & jnp.atleast_2d(counted)[:, None]
        return earlier.sum(2, dtype=jnp.int32)
    ids, slots, counted = sorted_by_first(*xp.broadcast_arrays(ids, slots, counted))
    before = xp.cumsum(counted, 1, dtype=np.int32) - counted
    at_starts = before * (ids != xp.roll(ids, 1, 1))
    at_start = (np.maximum.accumulate if xp is np else jax.lax.cummax)(at_starts, axis=1)
    return sorted_by_first(slots, (before - at_start) * (ids != 0))[1]


def same_segment(ids: Int[Array, "b n"]) -> Bool[Array, "b n n"]:
    return (ids[:, :, None] == ids[:, None]) & (ids[:, None] != 0)


def sorted_by_first(*arrays: Any) -> tuple[Any, ...]:
    """Sorts the rows of arrays [b, n] stably. A gather would draw a split batch together."""
    if namespace(*arrays) is jnp:
        return tuple(jax.lax.sort(arrays))
    order = np.argsort(arrays[0], axis=1, kind="stable")
    return tuple(np.take_along_axis(x, order, 1) for x in arrays)
