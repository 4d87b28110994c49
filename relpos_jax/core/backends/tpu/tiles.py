"""What all three kernels do with one tile: find its labels and compute its logits.

The grid walks over square blocks of the score matrix. Offsets are clipped, so a block far from
the diagonal has one label, and is a single tile of plain attention plus a term per row. A block
near the diagonal is cut into small tiles, and only those that the band crosses pay for look-ups.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from relpos_jax.core.backends.tpu.labels import Band, Constant, dot
from relpos_jax.core.visibility import Visibility


class Operands(NamedTuple):
    """The kernels' inputs: arrays outside a kernel, references to blocks inside.

    All are [batch, heads or fewer, ...]. The comments give the last two axes; `w` is `Plan.width`.
    """

    q: Any  # [q, d]
    k: Any  # [k, d]
    v: Any  # [k, d]
    table_q: Any = None  # [q, d]
    key_table: Any = None  # [w, d]
    value_table: Any = None  # [w, d]
    bias: Any = None  # [1, w]
    slopes: Any = None  # [1, 1]
    q_segments: Any = None  # [1, q]
    kv_segments: Any = None  # [1, k]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static geometry of one call. Every size is a multiple of `tile`."""

    block: int
    tile: int
    left: int  # Offsets at or below -left share a label,
    right: int  # as do those at or above right.
    first_query: int  # The key slot of query 0.
    visibility: Visibility  # Without its arrays, which are operands.

    @property
    def width(self) -> int:
        """Rows in a table: one per offset in the band, and one more tile on each side."""
        return self.left + self.right + 2 * self.tile


class Tile(NamedTuple):
    """A square part of the current block."""

    rows: Any  # Slices of the block's queries
    columns: Any  # and keys.
    offset: Array  # Key slot minus query slot at the top left corner.
    labels: Band | Constant

    def offsets(self) -> Array:
        """Key slot minus query slot, [rows, columns]."""
        shape = (self.rows.size, self.columns.size)
        i, j = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        return j - i + self.offset

    def distances(self) -> Array:
        return jnp.abs(self.offsets()).astype(jnp.float32)

    def per_query(self, ref: Any) -> Array:
        """Reads [rows, 1] from [1, block]: a stored column would be padded 128-fold on a TPU."""
        return jnp.expand_dims(ref[0, self.rows], 1)


def for_each_tile(
    plan: Plan, is_seen: Array, q_block: Array, k_block: Array, body: Callable[[Tile], None]
) -> None:
    """Calls `body` on the tiles of a block that `is_seen`, except those that causality hides."""

    def visit(row: Any, column: Any, size: int) -> None:
        offset = corner + column - row
        rows, columns = pl.ds(row, size), pl.ds(column, size)
        before, after = offset + size <= -plan.left, offset - size >= plan.right
        seen = plan.visibility.sees_any(last_query=size - 1, first_key=offset)

        @pl.when(seen & (before | after))
        def _far() -> None:
            edge = jnp.where(before, 0, plan.width - plan.tile)
            body(Tile(rows, columns, offset, Constant(edge, plan.tile)))

        @pl.when(seen & ~before & ~after)
        def _near() -> None:
            if size == plan.tile:
                body(Tile(rows, columns, offset, Band(offset + plan.left, plan.tile)))
                return
            count = size // plan.tile

            @pl.loop(0, count * count)
            def _part(index: Array) -> None:
                i, j = lax.div(index, jnp.int32(count)), lax.rem(index, jnp.int32(count))
                top, left = (pl.multiple_of(x * plan.tile, plan.tile) for x in (i, j))
                visit(top, left, plan.tile)

    corner = (k_block - q_block) * plan.block - plan.first_query
    pl.when(is_seen)(lambda: visit(0, 0, plan.block))


def logits(plan: Plan, refs: Operands, tile: Tile) -> Array:
    """The tile's float32 logits, -inf where the query may not see the key."""
    scores = dot("qd,kd->qk", refs.q[tile.rows, :], refs.k[tile.columns, :])
    by_label = []
    if refs.key_table is not None:
        by_label.append(tile.labels.project(refs.table_q[tile.rows, :], refs.key_table))
    if refs.bias is not None:
        by_label.append(tile.labels.bias(refs.bias, tile.rows.size))
    if by_label:
        scores += tile.labels.lookup(sum(by_label[1:], by_label[0]))
    if refs.slopes is not None:
        scores -= refs.slopes[0, 0] * tile.distances()
    # Only the band meets the diagonal.
    seen = plan.visibility if isinstance(tile.labels, Band) else plan.visibility.below_diagonal()
    if refs.q_segments is not None:
        ids = tile.per_query(refs.q_segments), refs.kv_segments[:, tile.columns]
        seen = seen.with_segments(*ids)
    return seen.hide(scores, 0, tile.offsets(), -jnp.inf)
