"""Making room in a full cache, so that a stream under a window or chunks never ends.

A row drops its padding, and then its oldest keys. It notes the highest segment id that has lost a
key, and the highest position lost there. Any query that could miss a key is refused by that note.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from relpos_jax.core import meshes, positions
from relpos_jax.core.cache import Cache
from relpos_jax.errors import checks
from relpos_jax.schemes.base import Scheme, chunk_sizes, sights
from relpos_jax.schemes.counting import count_earlier
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.sight import Sight

_LIMITS = jnp.iinfo(jnp.int32)


def sight_of(
    scheme: Scheme, coordinates: Any = None, by_pair: Mapping[str, Any] | None = None
) -> tuple[Sight | None, str]:
    """The sight by which a cache may drop keys. If there is one, but it may not, says why."""
    bounds = sights(scheme)
    if not bounds:
        return None, ""
    narrowest = min(bounds, key=lambda part: bounds[part].room)
    sight = bounds[narrowest]._replace(first=max(x.first for x in bounds.values()))
    causes = [
        f"{part!r} does not promise that it is `pairwise`"
        for part in scheme.parts
        if part.pairwise is None or (sight.first and not part.pairwise)
    ]
    causes += [f"{part!r} has edges by slot" for part in scheme.parts if part.needs_edges]
    causes += [
        f"`{name}` goes by its slots"
        for name in ("mask", "bias")
        if (x := (by_pair or {}).get(name)) is not None and x.shape[3] > 1
    ]
    if positions.reads(narrowest, coordinates):
        causes.append("the positions have several axes")
    if causes:
        return None, f" It cannot drop the keys that {narrowest!r} hides, since {causes[0]}."
    return sight, ""


def append(
    cache: Cache, queries: Side, keys: Side, values: jax.Array, sight: Sight | None, why_not: str
) -> tuple[Cache, Side, Bool[Array, "#b #q"]]:
    """Returns the new cache, the queries in their new slots, and those that miss no key."""
    start, count = cache.index, values.shape[1]
    if sight is None or count > cache.capacity:
        cache = cache.append(keys, values, why_not)
        return cache, queries, (cache.index <= cache.capacity).reshape(1, 1)

    # An overflow must stay in the index, where it shows.
    excess = (start + count - cache.capacity) * (start <= cache.capacity)
    if isinstance(excess, jax.core.Tracer):
        by_row = {x: getattr(cache, x) for x in ("positions", "segment_ids", "dropped")}
        cache = cache.replace(**meshes.vary_alike(by_row, jnp.integer))
        cache = jax.lax.cond(excess > 0, lambda x: _drop(x, excess, sight), lambda x: x, cache)
    elif excess > 0:
        cache = _drop(cache, excess, sight)
    queries = queries.replace(slots=queries.slots + cache.index - start)

    segment, position = cache.dropped[:, :1], cache.dropped[:, 1:]
    is_past = (queries.segment_ids == segment) & (sight.earliest(queries.positions) > position)
    valid = ~queries.real | (_rank(queries.segment_ids) > _rank(segment)) | is_past
    checks.holds(
        valid,
        f"The cache has room for {cache.capacity} tokens, and has had to drop keys that a query "
        f"may see. Give it room for {sight.room} and one call's tokens, and let a row's segment "
        "ids and each segment's positions rise from call to call.",
    )
    cache = cache.append(keys, values)
    return cache, queries, valid & (cache.index <= cache.capacity)


def starts_chunks(cache: Cache, keys: Side, scheme: Scheme) -> list[Bool[Array, "b 1"]]:
    """Without causal order, the earlier part of a chunk would have had to see these keys."""
    valid = []
    for size in chunk_sizes(scheme):
        segment, position = cache.last()
        same = (keys.segment_ids == segment) & (keys.positions // size == position // size)
        valid.append(~(same & keys.real).any(1, keepdims=True))
        checks.holds(
            valid[-1],
            f"An earlier call ended inside a chunk of {size} tokens, so its queries missed the "
            "rest. Give each call whole chunks, or causal=True.",
        )
    return valid


def _drop(cache: Cache, count: jax.Array, sight: Sight) -> Cache:
    """Moves `count` tokens of each row to its end, where the next call overwrites them."""
    ids = cache.segment_ids
    is_first = count_earlier(ids) < sight.first if sight.first else False
    is_pinned = is_first & (ids == cache.last()[0])
    worth = jnp.where(jnp.arange(cache.capacity) < cache.index, (ids != 0) * (1 + is_pinned), 3)
    goes = jnp.argsort(jnp.argsort(worth, stable=True)) < count

    ranks = jnp.hstack([_rank(cache.dropped[:, :1]), _rank(ids) * goes])
    places = jnp.hstack([cache.dropped[:, 1:], jnp.where(is_first, _LIMITS.max, cache.positions)])
    segment = ranks.max(1, keepdims=True)
    position = places.max(1, keepdims=True, initial=_LIMITS.min, where=ranks == segment)

    order = jnp.argsort(goes, stable=True)
    by_slot = cache.replace(index=None, dropped=None)
    return jax.tree.map(lambda x: jax.vmap(lambda row, i: row[i])(x, order), by_slot).replace(
        index=cache.index - count, dropped=jnp.hstack([segment.astype(jnp.int32), position])
    )


def _rank(segment_ids: Any) -> jax.Array:
    """Orders the ids so that 0, which is no segment, comes before any other."""
    return jnp.asarray(segment_ids).astype(jnp.uint32)
