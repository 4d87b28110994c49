"""The keys and values of earlier tokens, for decoding."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from relpos_jax.errors import InputError
from relpos_jax.schemes.side import Side


class Cache(struct.PyTreeNode):
    """Room for the keys and values of `capacity` tokens; `attention` fills it from the left.

    Under a `Window` or `Chunks`, a full cache drops what can no longer be seen. It then needs only
    room for what a query sees, and for the tokens of one call.

    >>> from relpos_jax import RoPE, attention
    >>> cache = Cache.empty(batch=1, capacity=16, num_heads=2, head_dim=4)
    >>> q = k = v = jnp.ones((1, 3, 2, 4))
    >>> out, cache = attention(q, k, v, RoPE(), causal=True, cache=cache)
    >>> int(cache.index)
    3
    """

    keys: Float[Array, "b capacity h d"]
    """As the scheme has prepared them. If it widens them, the first call widens this."""
    values: Float[Array, "b capacity h d"]
    positions: Int[Array, "b capacity"]
    segment_ids: Int[Array, "b capacity"]
    index: Int[Array, ""]
    """How many slots are in use."""
    dropped: Int[Array, "b 2"]
    """The highest segment id of any key that it has dropped, and the highest position there."""
    kept: dict[str, Any] = struct.field(default_factory=dict)
    """Whatever else a scheme needs of each key, [b, capacity, ...]. The first call adds it."""

    @classmethod
    def empty(
        cls, batch: int, capacity: int, num_heads: int, head_dim: int, dtype: Any = jnp.float32
    ) -> "Cache":
        """`num_heads` counts the heads of the keys and values."""
        keys, values = (jnp.zeros((batch, capacity, num_heads, head_dim), dtype) for _ in range(2))
        positions, segment_ids = (jnp.zeros((batch, capacity), jnp.int32) for _ in range(2))
        index, dropped = (jnp.zeros(shape, jnp.int32) for shape in ((), (batch, 2)))
        return cls(keys, values, positions, segment_ids, index, dropped)

    @property
    def capacity(self) -> int:
        """How many tokens there is room for."""
        return self.keys.shape[1]

    def append(self, keys: Side, values: jax.Array, remark: str = "") -> "Cache":
        """Under `jit` an overflow cannot raise: `index` then exceeds `capacity`."""
        length = values.shape[1]
        used = 0 if isinstance(self.index, jax.core.Tracer) else int(self.index)
        if used + length > self.capacity:
            raise InputError(
                f"The cache has room for {self.capacity} tokens, but {used + length} are needed; "
                f"create a longer one.{remark}"
            )

        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            new = jnp.broadcast_to(new, (len(old), *new.shape[1:])).astype(old.dtype)
            return jax.lax.dynamic_update_slice_in_dim(old, new, self.index, axis=1)

        def room(x: jax.Array) -> jax.Array:
            return jnp.zeros((*self.positions.shape, *x.shape[2:]), x.dtype)

        kept = {name: getattr(keys, name) for name in ("coordinates", "derived", "alone")}
        kept = {name: arrays for name, arrays in kept.items() if jax.tree.leaves(arrays)}
        old, new = (self.keys, self.kept), jax.tree.map(room, (keys.vectors, kept))
        fits = jax.tree.map(jnp.shape, old) == jax.tree.map(jnp.shape, new)
        if not fits and (self.kept or used):
            raise InputError(
                "The cache was filled under another scheme, or with another kind of positions; "
                "give every call the same."
            )
        old_keys, old_kept = old if fits else (new[0].astype(self.keys.dtype), new[1])
        # Under `jit`, tokens that were cached without what is needed now count as an overflow.
        lacking = 0 if fits else (self.index > 0) * self.capacity
        return Cache(
            write(old_keys, keys.vectors),
            write(self.values, values),
            write(self.positions, keys.positions),
            write(self.segment_ids, keys.segment_ids),
            self.index + length + lacking,
            self.dropped,
            jax.tree.map(write, old_kept, kept),
        )

    def last(self) -> tuple[Int[Array, "b 1"], Int[Array, "b 1"]]:
        """The segment id and the position of each row's last real token; zeros if it has none."""
        slots = jnp.arange(1, self.capacity + 1) * (self.segment_ids != 0)
        is_last = (slots == slots.max(1, keepdims=True)) & (slots > 0)
        ids, positions = (x * is_last for x in (self.segment_ids, self.positions))
        return ids.sum(1, jnp.int32, keepdims=True), positions.sum(1, jnp.int32, keepdims=True)

    def side(self) -> Side:
        """All the keys that it has room for. Those not yet written are padding."""
        slots = jnp.arange(self.capacity, dtype=jnp.int32)
        kept: dict[str, Any] = {"derived": {}, **self.kept}
        return Side(self.keys, self.positions, slots, self.segment_ids, **kept)
