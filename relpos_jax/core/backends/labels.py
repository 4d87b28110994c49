"""Moving numbers between labels [.., q, r] and keys [.., q, k].

`add` gives each key the number of its label, and `pool` sums the keys' numbers by label. They are
each other's transpose, so either is the other's gradient. Each class knows more about its labels
than the one before, and is cheaper for it. A gather is quick on a CPU and ruinous on a TPU, so
those that could use one have two forms.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from relpos_jax.core.products import wide

ByLabel = Float[Array, "b h q r"]
ByKey = Float[Array, "b h q k"]

WIDE_BAND = 256
"""With so many labels, a CPU is quicker to look up each pair than to write each diagonal."""


def _by_platform(*operands: Any, gathering: Any, on_tpu: Any) -> jax.Array:
    return jax.lax.platform_dependent(*operands, tpu=on_tpu, default=gathering)


def rows_of(table: Float[Array, "r h d"], labels: Int[Array, "q k"]) -> Float[Array, "q k h d"]:
    """Each pair's row of the table."""

    def by_one_hot(table: jax.Array) -> jax.Array:
        one_hot = jax.nn.one_hot(labels, len(table), dtype=table.dtype)
        return jnp.einsum("qkr,rhd->qkhd", one_hot, table, precision="highest")

    def gather(table: jax.Array) -> jax.Array:
        return jnp.take(table, labels, axis=0, mode="clip")

    return _by_platform(table.astype(wide(table.dtype)), gathering=gather, on_tpu=by_one_hot)


@dataclasses.dataclass
class AnyLabels:
    """Labels of any pattern."""

    labels: Int[Array, "#b q k"]
    count: int

    def add(self, to: ByKey, x: ByLabel) -> ByKey:
        one_hot = functools.partial(self._by_one_hot, "bhqr,bqkr->bhqk")
        return to + _by_platform(x, gathering=self._gather, on_tpu=one_hot)

    def pool(self, x: ByKey) -> ByLabel:
        one_hot = functools.partial(self._by_one_hot, "bhqk,bqkr->bhqr")
        return _by_platform(x, gathering=self._scatter, on_tpu=one_hot)

    def _by_one_hot(self, spec: str, x: jax.Array) -> jax.Array:
        one_hot = jax.nn.one_hot(self.labels, self.count, dtype=x.dtype)
        return jnp.einsum(spec, x, one_hot, precision="highest")

    def _gather(self, x: ByLabel) -> ByKey:
        return jnp.take_along_axis(x, self.labels[:, None], axis=-1, mode="clip")

    def _scatter(self, x: ByKey) -> ByLabel:
        def sums(x: jax.Array, labels: jax.Array) -> jax.Array:
            *others, _ = jnp.indices(x.shape, sparse=True)
            zeros = jnp.zeros_like(x, shape=(*x.shape[:-1], self.count))
            return zeros.at[(*others, labels)].add(x, mode="clip")

        # Under `vmap` the compiler knows that each row keeps to itself, and leaves a batch split.
        return (jax.vmap(sums) if len(self.labels) > 1 else sums)(x, self.labels[:, None])


@dataclasses.dataclass
class Band:
    """Labels clip(corner + j - i, 0, count - 1), with count > 1.

    The first and the last label each fill a triangle, and every other has one diagonal.
    """

    corner: jax.Array | int
    count: int

    def add(self, to: ByKey, x: ByLabel) -> ByKey:
        def by_diagonals(to: ByKey, x: ByLabel) -> ByKey:
            first, last = self._triangles(to)
            to = jax.lax.platform_dependent(to, x[..., 1:-1], cpu=self._scatter, default=self._skew)
            return to + jnp.where(first, x[..., :1], jnp.where(last, x[..., -1:], 0))

        def by_pairs(to: ByKey, x: ByLabel) -> ByKey:
            return to + self._take(to, x, jnp.arange(x.shape[2])[:, None])

        if self.count < WIDE_BAND:
            return by_diagonals(to, x)
        return jax.lax.platform_dependent(to, x, cpu=by_pairs, default=by_diagonals)

    def pool(self, x: ByKey) -> ByLabel:
        first, last = (x.sum(-1, keepdims=True, where=side) for side in self._triangles(x))
        diagonals = jax.lax.platform_dependent(x, cpu=self._gather, default=self._unskew)
        return jnp.concatenate([first, diagonals, last], axis=-1)

    def of_keys(self, like: ByKey, x: Float[Array, "b h k r"]) -> ByKey:
        """Gives each pair the number that its key has for its label."""

        def gather(x: jax.Array) -> ByKey:
            return self._take(like, x, jnp.arange(x.shape[2]))

        def mirror(x: jax.Array) -> ByKey:
            band = Band(self.count - 1 - self.corner, self.count)
            return band.add(jnp.zeros_like(like.swapaxes(2, 3)), x[..., ::-1]).swapaxes(2, 3)

        return jax.lax.platform_dependent(x.astype(like.dtype), cpu=gather, default=mirror)

    def _take(self, like: ByKey, x: Float[Array, "b h n r"], rows: Int[Array, "#q #k"]) -> ByKey:
        at = self._unclipped(like).clip(0, self.count - 1) + self.count * rows
        return x.reshape(*x.shape[:2], -1).at[:, :, at].get(mode="promise_in_bounds")

    def _unclipped(self, x: ByKey) -> Int[Array, "q k"]:
        return self.corner + jnp.arange(x.shape[3]) - jnp.arange(x.shape[2])[:, None]

    def _triangles(self, x: ByKey) -> tuple[jax.Array, jax.Array]:
        unclipped = self._unclipped(x)
        return unclipped <= 0, unclipped >= self.count - 1

    def _columns(self, x: ByKey) -> tuple[Int[Array, "q r"], jax.Array]:
        """Where each row meets each diagonal, and whether it does."""
        columns = jnp.arange(1, self.count - 1) + jnp.arange(x.shape[2])[:, None] - self.corner
        return columns, (columns >= 0) & (columns < x.shape[3])

    def _windows(self, x: ByKey) -> tuple[Int[Array, "n 1"], Int[Array, " n"]]:
        """Where each row's diagonals start in `x.ravel()`, moved to lie inside it, and by how much.

        A CPU moves a row's diagonals much faster as one window than one by one. A window may reach
        into the next row, with zeros. Of those that hold anything, only the two outermost move.
        """
        rows = jnp.arange(0, x.size, x.shape[3]).reshape(x.shape[:3])
        starts = (rows + self._columns(x)[0][:, 0]).ravel()
        inside = starts.clip(0, x.size - (self.count - 2))
        return inside[:, None], inside - starts

    def _scatter(self, to: ByKey, diagonals: ByLabel) -> ByKey:
        if not 0 < self.count - 2 <= to.shape[3]:
            return self._skew(to, diagonals)
        starts, moved = self._windows(to)
        windows = jnp.where(self._columns(to)[1], diagonals, 0).reshape(len(starts), -1)
        axes = jax.lax.ScatterDimensionNumbers((1,), (), (0,))
        flat = jax.lax.scatter_add(to.ravel(), starts, _roll_ends(windows, -moved), axes)
        return flat.reshape(to.shape)

    def _gather(self, x: ByKey) -> ByLabel:
        if not 0 < self.count - 2 <= x.shape[3]:
            return self._unskew(x)
        starts, moved = self._windows(x)
        axes = jax.lax.GatherDimensionNumbers((1,), (), (0,))
        windows = jax.lax.gather(x.ravel(), starts, axes, (self.count - 2,), mode="clip")
        return jnp.where(
            self._columns(x)[1], _roll_ends(windows, moved).reshape(*x.shape[:3], -1), 0
        )

    def _skew(self, to: ByKey, diagonals: ByLabel) -> ByKey:
        return to + self._skewed(to, diagonals)

    def _skewed(self, like: ByKey, diagonals: ByLabel) -> ByKey:
        """Reading rows of w + 1 numbers as rows of w shifts each further right than the last."""
        b, h, q, k = like.shape
        width = max(k, self.count)
        diagonals = jnp.where(self._columns(like)[1], diagonals, 0)
        rows = jnp.pad(diagonals, [(0, 0)] * 3 + [(1, width + 2 - self.count)])
        flat = jnp.pad(rows.reshape(b, h, -1), [(0, 0), (0, 0), (k, self.count)])
        # A corner beyond the padding has no diagonal inside the tile, so any slice will do.
        flat = jax.lax.dynamic_slice_in_dim(flat, k + self.corner, q * width, axis=2)
        return flat.reshape(b, h, q, width)[..., :k]

    def _unskew(self, x: ByKey) -> ByLabel:
        diagonals = jnp.zeros_like(x, shape=(*x.shape[:3], self.count - 2))
        return jax.linear_transpose(functools.partial(self._skewed, x), diagonals)(x)[0]


def _roll_ends(rows: Float[Array, "n r"], shifts: Int[Array, " n"]) -> Float[Array, "n r"]:
    for i in {0, len(rows) - 1}:
        rows = rows.at[i].set(jnp.roll(rows[i], shifts[i]))
    return rows


@dataclasses.dataclass
class OneLabel:
    """A tile beyond the clip, where every pair has the same label."""

    label: jax.Array | int
    count: int

    def add(self, to: ByKey, x: ByLabel) -> ByKey:
        return to + jax.lax.dynamic_slice_in_dim(x, self.label, 1, axis=-1)

    def pool(self, x: ByKey) -> ByLabel:
        return jnp.where(jnp.arange(self.count) == self.label, x.sum(-1, keepdims=True), 0)


Labels = AnyLabels | Band | OneLabel
