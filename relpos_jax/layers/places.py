"""The positions of a layer's tokens, where a call gives none.

`attention` takes its queries to be the last of its keys, and knows padding by segment ids alone. A
layer may instead be given two sequences, or padding that only a mask shows.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.core.cache import Cache
from relpos_jax.core.positions import continue_positions, count_positions
from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Scheme, overrides


def require(holds: Any, x: jax.Array, message: str) -> jax.Array:
    """Raises unless `holds`, [] or [#b, n], is all true. Under `jit`, the rows of `x` turn NaN."""
    if isinstance(holds, jax.core.Tracer):
        rows = jnp.atleast_2d(holds).all(1)
        return checks.poison(x, jnp.expand_dims(rows, range(1, x.ndim)))
    if not np.all(holds):
        raise InputError(message)
    return x


def same_tokens(q: Any, k: Any) -> Any:
    """Whether two inputs are one sequence. `k is q` cannot tell: `jit` and `remat` hide that."""
    if k is q or q.shape != k.shape:
        return k is q
    return ((q == k) | ((q != q) & (k != k))).all()  # Padding may hold NaN.


def matter(scheme: Scheme) -> bool:
    """Whether positions have any effect under `scheme`."""
    in_order = scheme.select(lambda part: not part.needs_edges)
    return overrides(in_order, "prepare", "rotate", "terms", "token_terms")


def with_positions(
    q: jax.Array, keys: int, keywords: dict[str, Any], same: Any
) -> tuple[jax.Array, dict[str, Any]]:
    """Adds positions to the `keywords` of `attention`, where its own defaults would be wrong.

    `same` is from `same_tokens`. What has the wrong shape is left for `attention` to name.
    """
    of_q, of_kv = keywords["q_segment_ids"], keywords["kv_segment_ids"]
    mask, cache = keywords["mask"], keywords["cache"]
    if q.shape[1] != keys:
        if not keywords["causal"]:
            raise InputError(
                f"There are {q.shape[1]} queries and {keys} keys, so the layer cannot tell where "
                "they lie against each other. Give positions and kv_positions; or causal=True, if "
                "the queries are the last keys; or no scheme, for plain cross-attention."
            )
    elif of_kv is not None:
        if of_q is not None and cache is None and of_q.shape[1] == of_kv.shape[1] == keys:
            counted = {"q_positions": count_positions(of_q), "kv_positions": count_positions(of_kv)}
            return q, keywords | counted
    elif mask is not None and cache is not None and mask.shape[3] == cache.capacity:
        return q, keywords | {"kv_positions": _after_cache(mask.any((1, 2)), keys, cache)}
    elif mask is not None and mask.shape[3] == keys and mask.shape[2] in (1, keys):
        skipped = _skipped(mask.any((1, 2)))
        q = require(
            same | (skipped == _skipped(mask.any((1, 3)))),
            q,
            "The mask shows padding before some queries or keys, and inputs_k is not inputs_q, so "
            "the layer cannot tell where they lie. Give positions and kv_positions.",
        )
        return q, keywords | {"kv_positions": np.arange(keys, dtype=np.int32) - skipped}
    return q, keywords


def _skipped(used: Any) -> Any:
    """Counts the padding before each token. That at the end counts as tokens, as by default."""
    before = (~used).cumsum(1, dtype=np.int32) - ~used
    return before.clip(None, (before * used).max(1, keepdims=True))


def _after_cache(used: Any, count: int, cache: Cache) -> jax.Array:
    """Padding repeats the position before it, so that the next call carries on from that."""
    first = continue_positions(cache.positions, cache.segment_ids, jnp.ones((1, 1), jnp.int32))
    new = jnp.take(used, cache.index + jnp.arange(count), axis=1, mode="clip")
    return first - 1 + jnp.cumsum(new, axis=1, dtype=jnp.int32)
