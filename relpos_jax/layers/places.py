"""The positions of a layer's tokens, where a call gives none.

`attention` takes its queries to be the last of its keys, and knows padding by segment ids alone. A
layer may instead be given two sequences, or padding that only a mask shows.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.core.cache import Cache
from relpos_jax.core.positions import Counted, continue_positions, count_positions
from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Scheme, overrides, sights


def require(holds: Any, x: jax.Array, message: str) -> jax.Array:
    """Raises unless `holds`, [] or [#b, n], is all true. Under `jit`, the rows of `x` turn NaN."""
    if isinstance(holds, jax.core.Tracer):
        rows = jnp.atleast_2d(holds).all(1)
        return checks.poison(x, jnp.expand_dims(rows, range(1, x.ndim)))
    checks.holds(holds, message)
    return x


def same_tokens(q: Any, k: Any) -> Any:
    """Whether two inputs are one sequence. `k is q` cannot tell: `jit` and `remat` hide that."""
    if k is q or q.shape != k.shape:
        return k is q
    return ((q == k) | ((q != q) & (k != k))).all()  # Padding may hold NaN.


@functools.lru_cache(maxsize=256)
def matter(scheme: Scheme, heads: int, head_dim: int) -> bool:
    """Whether positions may have any effect under `scheme`."""
    if overrides(scheme, "prepare", "rotate", "token_terms"):
        return True
    terms = jax.eval_shape(
        lambda: scheme.terms(scheme.init(jax.random.key(0), heads, head_dim), heads, 1.0)
    )
    return terms._reads_offsets or bool(terms.scores)


def check_first_tokens(q: jax.Array, scheme: Scheme, keywords: dict[str, Any]) -> jax.Array:
    """The first tokens that a window keeps in sight must not be padding that only a mask shows."""
    mask, cache = keywords["mask"], keywords["cache"]
    first = max((sight.first for sight in sights(scheme).values()), default=0)
    if not first or mask is None or keywords["kv_segment_ids"] is not None:
        return q
    used = mask.any((1, 2))
    if cache is not None and used.shape[1] == cache.capacity:  # It may know its own padding.
        used |= (cache.segment_ids == 0) & (jnp.arange(cache.capacity) < cache.index)
    return require(
        _skipped(used)[:, : first + 1] == 0,
        q,
        f"The mask hides some of the first {first} tokens, which {scheme!r} keeps in sight. If "
        "they are padding, give segment_ids.",
    )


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
        q, counted = _after_cache(q, mask.any((1, 2)), cache)
        return q, keywords | counted
    elif mask is not None and mask.shape[3] == keys and mask.shape[2] in (1, keys):
        skipped = _skipped(mask.any((1, 2)))
        q = require(
            same | (skipped == _skipped(mask.any((1, 3)))),
            q,
            "The mask shows padding before some queries or keys, and inputs_k is not inputs_q, so "
            "the layer cannot tell where they lie. Give positions and kv_positions.",
        )
        return q, keywords | {"kv_positions": Counted(np.arange(keys, dtype=np.int32) - skipped)}
    return q, keywords


def _skipped(used: Any) -> Any:
    """Counts the padding before each token. That at the end counts as tokens, as by default."""
    before = (~used).cumsum(1, dtype=np.int32) - ~used
    return before.clip(None, (before * used).max(1, keepdims=True))


def _after_cache(q: jax.Array, used: Any, cache: Cache) -> tuple[jax.Array, dict[str, Any]]:
    """A key that no query sees is taken for padding, and repeats the position before it.

    So the next call carries on from that, and can tell if its own mask shows such a key after all.
    """
    ids, at, count = cache.segment_ids, cache.positions, q.shape[1]
    repeats = (jnp.diff(at, prepend=-1) == 0) & (jnp.diff(ids, prepend=1) == 0) & (ids != 0)
    q = require(
        ~(used & repeats),
        q,
        "The mask shows a cached token that it hid when the token was new, and that was then taken "
        "for padding. Give positions, or segment_ids.",
    )
    first = continue_positions(at, ids, jnp.ones((1, 1), jnp.int32))
    new = jnp.take(used, cache.index + jnp.arange(count), axis=1, mode="clip")
    return q, {
        "q_positions": first + jnp.arange(count, dtype=jnp.int32) - _skipped(new),
        "kv_positions": first - 1 + jnp.cumsum(new, axis=1, dtype=jnp.int32),
    }
