"""Table look-ups inside a tile, without a gather.

A tile sees `r` consecutive rows of a table. `lookup` spreads [q, r] over the tile's
[q, k], and `pool`, its transpose, sums [q, k] into [q, r]. The rest are products with those rows.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def dot(spec: str, x: Array, y: Array) -> Array:
    """An einsum of two matrices, multiplied in the dtype of `y` and summed in float32."""
    left, right = spec.split("->")[0].split(",")
    (shared,) = set(left) & set(right)
    axes = ((left.index(shared),), (right.index(shared),)), ((), ())
    precision = "highest" if y.dtype == jnp.float32 else "default"
    return lax.dot_general(x.astype(y.dtype), y, axes, precision, jnp.float32)


def _skew(x: Array) -> Array:
    """Rotates row i to the right by i."""
    # Inside a kernel, a TPU goes by the name of its compiler.
    return lax.platform_dependent(x, mosaic=_skew_by_roll, default=_skew_by_reshape)


def _skew_by_roll(x: Array) -> Array:
    return pltpu.roll(x, 0, 1, stride=1, stride_axis=0)


def _skew_by_reshape(x: Array) -> Array:
    # Interpreted, a strided roll becomes one roll per row, which takes seconds to compile.
    rows, width = x.shape
    flat = jnp.pad(jnp.tile(x, 2).ravel(), (0, width))[width:]
    return flat[: rows * (2 * width - 1)].reshape(rows, -1)[:, :width]


def _flip(x: Array) -> Array:
    """Reverses the rows, as a matrix product, since a TPU kernel has no reversal."""
    size = len(x)
    i, j = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1))
    return dot("pq,qr->pr", (i + j == size - 1).astype(jnp.float32), x)


class Band:
    """Labels that vary: element (i, j) has row `size + j - i` of the `2 * size` that it sees."""

    def __init__(self, start: Array, size: int) -> None:
        self.size = size
        self.table_rows = pl.ds(pl.multiple_of(start, size), 2 * size)

    def lookup(self, by_label: Array) -> Array:
        return _skew(by_label)[:, self.size :]

    def pool(self, weights: Array, dtype: Any) -> Array:
        # Row i must move left by i, but the hardware only skews to the right. Upside down, it does.
        flipped = _flip(weights.astype(dtype))
        wide = jnp.concatenate([flipped, jnp.zeros_like(flipped)], axis=1)
        return _flip(_skew(pltpu.roll(wide, 1, 1)).astype(dtype))

    def project(self, x: Array, table: Any) -> Array:
        return dot("qd,rd->qr", x, table[self.table_rows, :].astype(x.dtype))

    def mix(self, mass: Array, table: Any, dtype: Any) -> Array:
        return dot("qr,rd->qd", mass, table[self.table_rows, :].astype(dtype))

    def bias(self, bias: Any, rows: int) -> Array:
        return jnp.broadcast_to(bias[:, self.table_rows], (rows, 2 * self.size))

    def add_to_table(self, table: Any, mass: Array, x: Array) -> None:
        table[self.table_rows, :] += dot("qr,qd->rd", mass, x)

    def add_to_bias(self, bias: Any, mass: Array) -> None:
        bias[:, self.table_rows] += mass.sum(0, keepdims=True)


class Constant:
    """One label for the whole tile: the same operations, on one row of a table."""

    def __init__(self, start: Array, size: int) -> None:
        self.size = size
        self.table_rows = pl.ds(start, 1)
        # The bias lies along the last axis, which is addressed in whole tiles.
        self.strip = pl.ds(pl.multiple_of(start, size), size)

    def lookup(self, by_label: Array) -> Array:
        return by_label

    def pool(self, weights: Array, dtype: Any) -> Array:
        return weights.sum(1, keepdims=True)

    def project(self, x: Array, table: Any) -> Array:
        return (x.astype(jnp.float32) * self._row(table, x.dtype)).sum(1, keepdims=True)

    def mix(self, mass: Array, table: Any, dtype: Any) -> Array:
        return mass * self._row(table, dtype)

    def bias(self, bias: Any, rows: int) -> Array:
        return jnp.broadcast_to(bias[:, self.strip][:, :1], (rows, 1))

    def add_to_table(self, table: Any, mass: Array, x: Array) -> None:
        table[self.table_rows, :] += (mass * x.astype(jnp.float32)).sum(0, keepdims=True)

    def add_to_bias(self, bias: Any, mass: Array) -> None:
        # The whole strip copies one label's bias, so any share-out has the same sum.
        bias[:, self.strip] += mass.sum() / self.size

    def _row(self, table: Any, dtype: Any) -> Array:
        # Rounded as in the band, so that a label means the same in every tile.
        return table[self.table_rows, :].astype(dtype).astype(jnp.float32)
