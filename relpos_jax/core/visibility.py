"""Who sees whom."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.schemes.pair_score import PairScore

HIDDEN = -1e30
"""The logit of a key that a query does not see. Finite, so that no gradient is NaN."""

FLOOR = HIDDEN / 2
"""The least value subtracted before `exp`: the weights of a query that sees no key stay zero."""


class Visibility(struct.PyTreeNode):
    """Causal order, segments, a mask, a window and rules, answered for a pair or for a tile.

    The arrays broadcast against the logits. A slot is an index along the keys' axis, and the
    queries have the last slots.
    """

    causal: bool = struct.field(pytree_node=False, default=False)
    q_segment_ids: Int[Array, "#b 1 q 1"] | None = None
    kv_segment_ids: Int[Array, "#b 1 1 k"] | None = None
    mask: Bool[Array, "#b #h #q #k"] | None = None
    window: tuple[int, int] | None = struct.field(pytree_node=False, default=None)
    """Only the keys that lie under so far to the left and to the right are seen."""
    rules: tuple[PairScore, ...] = ()
    """The scheme's own; each is False for the pairs that it hides."""

    def with_segments(self, q_segment_ids: Any, kv_segment_ids: Any) -> "Visibility":
        return self.replace(q_segment_ids=q_segment_ids, kv_segment_ids=kv_segment_ids)

    # For a pair.

    def hide(
        self,
        logits: Float[Array, "*n q k"],
        q_slots: Any,
        kv_slots: Any,
        hidden: float = HIDDEN,
        offsets: Any = None,
    ) -> Float[Array, "*n q k"]:
        """Replaces the logits of the keys that a query does not see.

        A window goes by `offsets`, which by default are those of the slots.
        """
        rules = ([] if self.mask is None else [self.mask]) + [rule() for rule in self.rules]
        if self.causal:
            rules.append(kv_slots <= q_slots)
        if self.window is not None:
            offsets = kv_slots - q_slots if offsets is None else offsets
            rules.append((-self.window[0] < offsets) & (offsets < self.window[1]))
        if (ids := self.kv_segment_ids) is not None:
            rules.append((ids == self.q_segment_ids) & (ids != 0))
        for rule in rules:
            logits = jnp.where(rule, logits, hidden)
        return logits

    # For a tile: bounds that spare a back end the tiles in which nothing is seen. They take
    # a window to go by slots.

    def tiles_seen(
        self, q_slots: Any, kv_slots: Any, height: int, width: int
    ) -> Bool[Array, "#b q_tiles k_tiles"]:
        """False for the tiles in which nothing is seen. Their sides must divide the lengths."""
        q_slots, kv_slots = q_slots.reshape(1, -1, 1, height), kv_slots.reshape(1, 1, -1, width)
        seen = self.sees_any(*jnp.broadcast_arrays(q_slots[..., -1], kv_slots[..., 0]))
        if self.window is not None:
            seen &= q_slots[..., 0] - kv_slots[..., -1] < self.window[0]
            seen &= kv_slots[..., 0] - q_slots[..., -1] < self.window[1]
        if self.q_segment_ids is None or self.kv_segment_ids is None:
            return seen
        q_lowest, q_highest = _id_range(self.q_segment_ids, q_slots.shape)
        kv_lowest, kv_highest = _id_range(self.kv_segment_ids, kv_slots.shape)
        return seen & (jnp.maximum(q_lowest, kv_lowest) <= jnp.minimum(q_highest, kv_highest))

    def last_key(self, query: Any, last: Any) -> Any:
        """The last slot that the query in slot `query` may see, where the keys end at `last`."""
        return query if self.causal else last

    def sees_any(self, last_query: Any, first_key: Any) -> Any:
        """Whether anything may be seen in the tile that has this lower left corner."""
        return first_key <= self.last_key(last_query, first_key)

    def below_diagonal(self) -> "Visibility":
        """The rules that are left in a tile whose keys all come before its queries."""
        return self.replace(causal=False)


def _id_range(ids: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The lowest and the highest id in each tile, without padding."""
    ids, limits = ids.reshape(len(ids), *shape[1:]), jnp.iinfo(ids.dtype)
    lowest = ids.min(-1, initial=limits.max, where=ids != 0)
    return lowest, ids.max(-1, initial=limits.min, where=ids != 0)


def extent(seen: Bool[Array, "*n t"]) -> tuple[Int[Array, "*n"], Int[Array, "*n"]]:
    """The start and the stop of the shortest range that holds all that is true."""
    index = jnp.arange(seen.shape[-1], dtype=jnp.int32)
    stop = jnp.where(seen, index + 1, 0).max(-1)
    return jnp.where(seen, index, stop[..., None]).min(-1), stop


def blank(arrays: Any, used: Bool[Array, "#b #n"]) -> Any:
    """Zeroes the unused tokens of arrays [b, n, ...]. A weight of 0 would not stop a NaN."""
    return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(used, range(2, x.ndim)), x, 0), arrays)
