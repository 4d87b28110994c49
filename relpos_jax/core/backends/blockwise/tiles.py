"""Which tiles the blockwise back end visits, and what it knows of their labels.

With consecutive positions, a block of queries needs look-ups only in a band of keys around
itself. Every key to the left of the band has the first label and every key to the right the last,
so those tiles cost what plain attention costs. Under a narrow window, or a scan along the keys, one
tile holds all that a block sees.

Nothing is padded: a tile that would overhang the end moves back, and ignores what it then repeats.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from relpos_jax.core.backends.labels import AnyLabels, Band, Labels, OneLabel
from relpos_jax.core.backends.spans import Index, Span
from relpos_jax.core.inputs import Pairs
from relpos_jax.core.visibility import extent
from relpos_jax.schemes.terms import Tables

State = TypeVar("State")

STAGES = 4
"""Loops of fixed counts follow the causal triangle in this many steps, each compiled apart."""


@dataclasses.dataclass(frozen=True)
class Tile:
    keys: Span
    pairs: Pairs
    labels: tuple[Labels, ...]


LEAST_HEIGHT = 128
"""Under a narrow window, blocks are about as high as it is wide, but not lower than this."""

LEAST_SCANNED = 64
"""Under a scan, a tile has all the keys, and so few queries, but not fewer than this."""


class Stage(NamedTuple):
    """Some blocks of queries that share one loop."""

    blocks: range
    turns: int | None = None
    """How many tiles beside any band each visits, if that must be known when compiling."""
    reach: tuple[int, int] | None = None
    """How far a query sees to either side, if one tile serves each block."""


@dataclasses.dataclass(frozen=True)
class Block(Span):
    stage: Stage


@dataclasses.dataclass(frozen=True)
class Tiling:
    num_queries: int
    num_keys: int
    first_query: Index
    height: int
    width: int
    band: tuple[int, int] | None
    """The clip, if there is a band."""
    stages: tuple[Stage, ...]

    @classmethod
    def plan(
        cls, pairs: Pairs, tables: tuple[Tables, ...], size: int, fixed_counts: bool
    ) -> "Tiling":
        """Cuts both lengths into nearly equal parts of at most `size`."""
        queries, keys, seen = pairs.q_slots.size, pairs.kv_slots.size, pairs.visibility
        reach = None
        if seen.window is not None and pairs.consecutive:
            reach = seen.window[0] - 1, seen.last_key(0, seen.window[1] - 1)
        scans, is_narrow = bool(pairs.integers.scans), reach is not None and max(reach) < size
        if reach is not None and is_narrow:
            size = min(size, max(max(reach) + 1, LEAST_HEIGHT))
        elif scans:
            size = min(size, max(size**2 // keys, LEAST_SCANNED))
        height, width = (
            min(n, 8 * _ceil_div(_ceil_div(n, _ceil_div(n, size)), 8)) for n in (queries, keys)
        )
        width = keys if scans and not is_narrow else width
        band = tables[0].clip if pairs.consecutive and len(tables) == 1 else None
        banded = band is not None
        blocks = range(_ceil_div(queries, height))
        triangular = seen.causal and not pairs.in_shards

        def stage(blocks: range) -> Stage:
            if is_narrow or (scans and reach):
                return Stage(blocks, reach=reach)
            if scans and not (triangular and pairs.consecutive):
                return Stage(blocks, reach=(keys + queries, keys + queries))
            if not scans and not fixed_counts:
                return Stage(blocks)
            if reach is not None:
                return Stage(
                    blocks, min(_ceil_div(keys, width), (height + sum(reach)) // width) + 4
                )
            if not triangular:
                # A band may lie inside one tile, which is then visited from both sides.
                return Stage(blocks, _ceil_div(keys, width) + (banded and height < width))
            stop = pairs.first_query + min(blocks.stop * height, queries)
            if scans:
                return Stage(blocks, reach=(max(stop - height, 0), 0))
            return Stage(blocks, max(_ceil_div(stop - banded * height, width), 0))

        staged = triangular and not reach and (fixed_counts or (scans and pairs.consecutive))
        each = _ceil_div(len(blocks), STAGES if staged else 1)
        stages = tuple(stage(blocks[i : i + each]) for i in blocks[::each])
        return cls(queries, keys, pairs.first_query, height, width, band, stages)

    def fold_blocks(self, step: Callable[[State, Block, jax.Array], State], state: State) -> State:
        """Folds `step` over blocks of queries, each with a mask [q, 1] of those that are new."""

        def block(stage: Stage, i: Index, state: State) -> State:
            start = (stage.blocks.start + i) * self.height
            queries = Span.within(start, self.height, self.num_queries)
            is_new = queries.indices[:, None] >= start
            return step(state, Block(queries.start, queries.size, stage), is_new)

        for stage in self.stages:
            state = _loop(len(stage.blocks), functools.partial(block, stage), state)
        return state

    def fold_tiles(
        self,
        queries: Block,
        pairs: Pairs,
        tables: tuple[Tables, ...],
        step: Callable[[State, Tile], State],
        state: State,
    ) -> State:
        """Folds `step` over tiles that hold, just once, each key that these queries may see."""
        pairs, (_, turns, reach) = queries.take(pairs, 2), queries.stage
        if reach is not None:
            return step(state, self._band(queries, pairs, tables, reach))
        by_slots = pairs.visibility if pairs.consecutive else pairs.visibility.replace(window=None)
        seen = by_slots.tiles_seen(pairs.q_slots, pairs.kv_slots, self.height, 1)
        first, stop = extent(seen.any((0, 1)))

        def cut(i: Index, low: Index, high: Index) -> tuple[Span, Pairs]:
            """The i-th of the regular tiles that hold the keys from `low` to `high`, if any."""
            index = low // self.width + i
            keys = Span.within(index * self.width, self.width, self.num_keys)
            tile = keys.take(pairs, 3)
            seen = tile.visibility
            counts = (keys.indices >= jnp.maximum(low, index * self.width)) & (keys.indices < high)
            mask = counts if seen.mask is None else seen.mask & counts
            return keys, tile.replace(visibility=seen.replace(mask=mask))

        if self.band is None:

            def any_tile(i: Index, state: State) -> State:
                keys, tile = cut(i, first, stop)
                labels = tuple(AnyLabels(tile.labels(t), t.num_labels) for t in tables)
                return step(state, Tile(keys, tile, labels))

            turns = 1 if self.width == self.num_keys else turns
            return _loop(self._count(first, stop) if turns is None else turns, any_tile, state)

        count = sum(self.band) + 1
        near = self._band(queries, pairs, tables, self.band)
        state, band = step(state, near), near.keys
        if band.size == self.num_keys:
            return state

        left = first, jnp.minimum(band.start, stop)
        right = jnp.maximum(band.start + band.size, first), stop
        on_left = self._count(*left)

        def far_tile(i: Index, state: State) -> State:
            i, low, high, label = jnp.where(
                i < on_left, jnp.array([i, *left, 0]), jnp.array([i - on_left, *right, count - 1])
            )
            return step(state, Tile(*cut(i, low, high), (OneLabel(label, count),)))

        return _loop(on_left + self._count(*right) if turns is None else turns, far_tile, state)

    def _band(
        self, queries: Span, pairs: Pairs, tables: tuple[Tables, ...], reach: tuple[int, int]
    ) -> Tile:
        """The tile of all keys within `reach` of these queries."""
        first = self.first_query + queries.start
        size = min(self.height + sum(reach), self.num_keys)
        keys = Span.within(first - reach[0], size, self.num_keys)
        pairs = keys.take(pairs, 3)
        if self.band is None:
            return Tile(
                keys, pairs, tuple(AnyLabels(pairs.labels(t), t.num_labels) for t in tables)
            )
        count = sum(self.band) + 1
        labels = Band(keys.start - first + self.band[0], count) if count > 1 else OneLabel(0, 1)
        return Tile(keys, pairs, (labels,))

    def _count(self, low: Index, high: Index) -> jax.Array:
        """How many regular tiles hold the keys from `low` to `high`."""
        return jnp.where(low < high, _ceil_div(high, self.width) - low // self.width, 0)


def _ceil_div(a: Any, b: int) -> Any:
    return -(-a // b)


def _loop(times: Index, body: Callable[[Index, State], State], state: State) -> State:
    if isinstance(times, int) and times <= 1:
        return body(0, state) if times else state
    return jax.lax.fori_loop(0, times, body, state)
