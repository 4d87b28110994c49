"""Where the queries and the keys are: the defaults for what a caller leaves out."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from relpos_jax.core import positions
from relpos_jax.core.cache import Cache
from relpos_jax.core.visibility import blank
from relpos_jax.errors import InputError
from relpos_jax.schemes import counting
from relpos_jax.schemes.side import Side


def with_defaults(
    queries: Side, keys: Side, cache: Cache | None, causal: bool, promised: bool, by_offsets: bool
) -> tuple[Side, Side, Bool[Array | np.ndarray, " #b"]]:
    """Gives both their positions, and the queries their segments. Returns `consecutive_rows` too.

    `promised` says that all rows are consecutive, and `by_offsets` that the scheme cannot tell
    positions from slots with the same offsets.
    """
    _check_pairing(queries, keys, causal)
    is_counted = keys.positions is None and queries.positions is None
    if cache is not None:
        ids = jnp.ones_like(keys.slots)[None] if keys.segment_ids is None else keys.segment_ids
        keys = keys.replace(segment_ids=ids, whole=False)
        if keys.positions is None:
            at = positions.continue_positions(cache.positions, cache.segment_ids, ids)
            keys = keys.replace(positions=at)
    elif keys.positions is None and keys.segment_ids is None:
        queries, keys = (_at_slots(x) if x.positions is None else x for x in (queries, keys))
        promised = is_counted
    elif keys.positions is None:
        keys = keys.replace(positions=counting.count_earlier(keys.segment_ids))
        if queries.positions is None and queries.segment_ids is not None:
            own = positions.query_positions(queries.segment_ids, keys.segment_ids, causal)
            queries = queries.replace(positions=own)
    whole = queries.whole and keys.whole and not causal
    queries, keys = (x.replace(whole=whole) for x in (_last_of(keys, queries), keys))

    if cache is not None:
        queries, keys = (x.replace(slots=x.slots + cache.index) for x in (queries, keys))
        return queries, keys, np.zeros(1, bool)
    rows = np.ones(1, bool) if promised else consecutive_rows(queries, keys)
    if by_offsets and (is_counted or promised) and isinstance(rows, np.ndarray) and rows.all():
        queries, keys = _at_slots(queries), _at_slots(keys)  # One row then serves them all.
    return queries, keys, rows


def _last_of(keys: Side, queries: Side) -> Side:
    """Fills in what the queries lack from the last keys."""
    count = len(queries.slots)
    for name in ("segment_ids", "positions", "coordinates"):
        if getattr(queries, name) is None and (of_keys := getattr(keys, name)) is not None:
            if count > len(keys.slots):
                word = name.replace("coordinates", "positions")
                raise InputError(f"There are more queries than keys; give q_{word} with kv_{word}.")
            queries = queries.replace(**{name: jax.tree.map(lambda x: x[:, -count:], of_keys)})
    return queries


def _check_pairing(queries: Side, keys: Side, causal: bool) -> None:
    if keys.segment_ids is None and queries.segment_ids is not None:
        raise InputError("q_segment_ids is given without kv_segment_ids; give both.")
    only_of_keys = keys.segment_ids is not None and queries.segment_ids is None
    if only_of_keys and not causal and len(queries.slots) < len(keys.slots):
        raise InputError(
            f"kv_segment_ids is given for {len(keys.slots)} keys, but nothing says which of the "
            f"{len(queries.slots)} queries are real; give q_segment_ids too."
        )
    kinds = [positions.kind_of(side.coordinates) for side in (queries, keys)]
    if kinds[0] != kinds[1] and (kinds[0] or queries.positions is not None):
        raise InputError("q_positions and kv_positions are of different kinds; give both alike.")


def _at_slots(side: Side) -> Side:
    return side.replace(positions=side.slots[None])


def without_unused(
    queries: Side, keys: Side, v: jax.Array, mask: jax.Array | None, cached: bool
) -> tuple[Side, Side, jax.Array]:
    """Zeroes padding, and the tokens that the mask leaves out, since they may hold anything."""
    if keys.segment_ids is not None:
        queries, keys, v = (
            _blank(queries, queries.real),
            _blank(keys, keys.real),
            blank(v, keys.real),
        )
    if mask is not None:
        queries = queries.replace(vectors=blank(queries.vectors, mask.any((1, 3))))
    # A later call may see the cached keys that this one's mask hides.
    return queries, *without_hidden(keys, v, None if cached else mask)


def without_hidden(keys: Side, v: jax.Array, mask: jax.Array | None) -> tuple[Side, jax.Array]:
    if mask is None:
        return keys, v
    k, alone, v = blank((keys.vectors, keys.alone, v), mask.any((1, 2)))
    return keys.replace(vectors=k, alone=alone), v


def _blank(side: Side, used: Bool[Array, "#b n"]) -> Side:
    return side.replace(vectors=blank(side.vectors, used), inputs=blank(side.inputs, used))


def consecutive_rows(queries: Side, keys: Side) -> Bool[Array | np.ndarray, " #b"]:
    """The rows in which all pairs within a segment have the offsets of their slots.

    That is so if position - slot is the same throughout each segment, even one in several pieces.
    The answer is in NumPy, and so known when compiling, unless `jit` hides the numbers.
    """
    given = [x for side in (queries, keys) for x in (side.positions, side.segment_ids)]
    xp = counting.namespace(*given)
    rows, drifts, ids = max(len(x) for x in given if x is not None), [], []
    for side in (queries, keys):
        slots = xp.arange(len(keys.slots) - len(side.slots), len(keys.slots), dtype=np.int32)
        shape = (rows, len(slots))
        drifts.append(xp.broadcast_to(xp.asarray(side.positions) - slots, shape))
        ids.append(xp.broadcast_to(1 if side.segment_ids is None else side.segment_ids, shape))
    drift, segment = xp.hstack(drifts), xp.hstack(ids)
    if keys.segment_ids is not None:
        if xp is jnp and drift.shape[1] <= counting.BY_PAIRS:
            differs = drift[:, :, None] != drift[:, None]
            return ~(counting.same_segment(segment) & differs).any((1, 2))
        segment, drift = counting.sorted_by_first(segment, drift)
    together = (segment[:, 1:] == segment[:, :-1]) & (segment[:, 1:] != 0)
    return ~(together & (drift[:, 1:] != drift[:, :-1])).any(1)
