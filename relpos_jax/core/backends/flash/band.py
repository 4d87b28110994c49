"""Products over a few diagonals. Column w of a band holds the pairs with j - i = low + w."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from relpos_jax.core.backends.flash.kernel import Ids, moved


@dataclasses.dataclass(frozen=True)
class Band:
    """A block of queries meets just the keys that its diagonals cross."""

    low: int
    width: int
    block: int
    einsum: Callable[..., Array]

    def logits(
        self, q: Float[Array, "b q h d"], k: Float[Array, "b k kv_heads d"]
    ) -> Float[Array, "b q h w"]:
        blocks = in_blocks(q, self.block)
        by_key = self.einsum("bmhqd,bmhkd->bmhqk", blocks, self._reached(k, q.shape[1]))
        return as_tokens(self._by_diagonal(by_key), q.shape[1])

    def mix(
        self, weights: Float[Array, "b q h w"], v: Float[Array, "b k kv_heads d"]
    ) -> Float[Array, "b q h d"]:
        by_key, queries = self._by_key(in_blocks(weights, self.block)), weights.shape[1]
        out = self.einsum("bmhqk,bmhkd->bmhqd", by_key, self._reached(v, queries))
        return as_tokens(out, queries)

    def seen(self, ids: Ids | None, queries: int, keys: int) -> Bool[Array, "#b q 1 w"]:
        if ids is None:
            slots = jnp.arange(queries)[:, None] + self.low + jnp.arange(self.width)
            return ((slots >= 0) & (slots < keys))[None, :, None]
        own = in_blocks(ids.queries[..., None, None], self.block)
        others = self._reached(ids.keys[..., None, None], queries).swapaxes(3, 4)
        return as_tokens(self._by_diagonal((own == others) & (own != 0)), queries)

    @property
    def _reach(self) -> int:
        """How many keys a block of queries meets, rounded up to suit matrix units."""
        return self.block + self.width - 1 + (1 - self.width) % 16

    def _reached(self, x: Float[Array, "b k h d"], queries: int) -> Float[Array, "b m h reach d"]:
        """For each block of queries, the keys from its first query's first on."""
        count, starts = -(-queries // self.block), range(0, self._reach, self.block)
        blocks = in_blocks(moved(x, -self.low, count * self.block + starts[-1]), self.block)
        parts = [blocks[:, i : i + count, :, : self._reach - at] for i, at in enumerate(starts)]
        return jnp.concatenate(parts, 3)

    def _by_diagonal(self, x: Array) -> Array:
        """Moves row i of the last two axes left by i, by reading them as longer rows."""
        return _reread(x, self._reach + 1)[..., : self.width]

    def _by_key(self, x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0)] * 4 + [(0, self._reach + 1 - self.width)])
        return _reread(padded, self._reach)


def in_blocks(x: Float[Array, "b n h d"], block: int) -> Float[Array, "b m h block d"]:
    count = -(-x.shape[1] // block)
    return moved(x, 0, count * block).reshape(len(x), count, block, *x.shape[2:]).swapaxes(2, 3)


def as_tokens(blocks: Float[Array, "b m h block d"], length: int) -> Float[Array, "b n h d"]:
    return jax.lax.collapse(blocks.swapaxes(2, 3), 1, 3)[:, :length]


def _reread(x: Array, columns: int) -> Array:
    """The same numbers in the same order, as rows of another length."""
    *others, rows, old = x.shape
    edges = [(0, 0, 0)] * len(others) + [(0, rows * (columns - old), 0)]
    flat = jax.lax.pad(x.reshape(*others, rows * old), jnp.zeros((), x.dtype), edges)
    return flat.reshape(*others, rows, columns)
