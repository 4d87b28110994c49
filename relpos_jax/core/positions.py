"""The positions that tokens have unless they are given others. Padding takes none."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.counting import count_earlier, namespace
from relpos_jax.schemes.times import Times

_AT_ONCE = 256


class Counted(struct.PyTreeNode):
    """Positions that only count the tokens, where a user has given none."""

    positions: Int[Array, "#b n"]


class Consecutive(Counted):
    """Positions that rise by 1 from slot to slot within each segment, as a model promises.

    Their offsets are those of the slots, so a program needs only the back ends' fast paths.
    """


def kind_of(positions: Any) -> str | None:
    """Returns "real", "axes" or "real axes", as in `Scheme.reads`, or None for plain integers."""
    is_real = isinstance(positions, Times) or jnp.issubdtype(
        getattr(positions, "dtype", int), jnp.floating
    )
    has_axes = len(getattr(positions, "shape", ())) == 3
    return " ".join(["real"] * is_real + ["axes"] * has_axes) or None


def reads(scheme: Scheme, coordinates: Any) -> bool:
    """Whether any part of `scheme` takes these real positions, or those with several axes."""
    kind, known = kind_of(coordinates), [set(part.reads or ()) for part in scheme.parts]
    return kind is not None and any(kind in x or set(kind.split()) <= x for x in known)


def count_positions(segment_ids: Int[Array, "b n"]) -> Int[Array, "b n"]:
    """Numbers the tokens of each segment from 0, skipping padding, which gets 0.

    >>> count_positions(jnp.array([[0, 1, 1, 0, 2, 2, 1]])).tolist()
    [[0, 0, 1, 0, 0, 1, 2]]
    """
    return jnp.asarray(count_earlier(segment_ids))


def query_positions(ids: Any, kv_ids: Any, causal: bool) -> Int[Array | np.ndarray, "#b q"]:
    """Puts queries with ids of their own where they would be without padding or other segments.

    So they are the last of their segment's keys. Under causal order, each is level with its slot.

    >>> query_positions(np.array([[1, 1, 0]]), np.array([[1, 1, 1, 0, 0]]), False).tolist()
    [[1, 2, 0]]
    """
    xp, rows = namespace(ids, kv_ids), max(len(ids), len(kv_ids))
    ids, kv_ids = (xp.broadcast_to(x, (rows, x.shape[1])) for x in (ids, kv_ids))
    queries, keys = ids.shape[1], kv_ids.shape[1]
    if causal:  # Each query goes just before the key of its slot, and only keys count.
        length = max(queries, keys)
        both = xp.stack([xp.pad(x, [(0, 0), (length - x.shape[1], 0)]) for x in (ids, kv_ids)], -1)
        counts = count_earlier(both.reshape(rows, -1), xp.arange(2 * length) % 2 == 1)
        return counts[:, -2 * queries :: 2]
    totals = count_earlier(xp.hstack([kv_ids, ids]), xp.arange(keys + queries) < keys)[:, keys:]
    return totals - count_earlier(ids[:, ::-1])[:, ::-1] - (ids != 0)


def continue_positions(
    past_positions: Int[Array, "b p"], past_ids: Int[Array, "b p"], segment_ids: Int[Array, "b n"]
) -> Int[Array, "b n"]:
    """Like `count_positions`, but each segment carries on from its last past token."""

    def start(ids: Int[Array, " b"]) -> Int[Array, " b"]:
        same = (past_ids == ids[:, None]) & (past_ids != 0)
        slots = jnp.where(same, jnp.arange(past_ids.shape[1]), -1)
        is_last = same & (slots == slots.max(1, keepdims=True))
        return ((past_positions + 1) * is_last).sum(1, dtype=jnp.int32)

    ids = jnp.asarray(segment_ids)
    # Outside `jit`, even a loop with no turns would be compiled at every step.
    few = ids.shape[1] <= _AT_ONCE
    starts = jax.vmap(start)(ids.T) if few else jax.lax.map(start, ids.T, batch_size=_AT_ONCE)
    return count_positions(segment_ids) + starts.T
