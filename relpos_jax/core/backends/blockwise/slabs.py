"""Taking a few rows and heads at a time, so that a large tile still fits in a CPU's cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from relpos_jax.core import meshes
from relpos_jax.core.backends.spans import Index, Span
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class Slab:
    """Some of the batch's rows, and some of the heads."""

    rows: Span
    heads: Span

    def of_keys(self, group: int) -> "Slab":
        """The key heads that these query heads read, if each serves `group` of them."""
        start = self.heads.start if group == 1 else self.heads.start // group
        return Slab(self.rows, Span(start, max(self.heads.size // group, 1)))

    def take(self, tree: Any) -> Any:
        """Cuts arrays [b, h, ...]."""
        return self.heads.take(self.rows.take(tree, 0), 1)

    def put(self, whole: Any, part: Any) -> Any:
        def put(whole: jax.Array, part: jax.Array) -> jax.Array:
            start = [
                jnp.int32(x) for x in (self.rows.start, self.heads.start, *[0] * (part.ndim - 2))
            ]
            return jax.lax.dynamic_update_slice(
                whole, part.astype(whole.dtype), start, allow_negative_indices=False
            )

        return jax.tree.map(put, whole, part)

    def of_terms(self, terms: Terms) -> Terms:
        tables, slopes = self.heads.take(terms.tables, 1), self.heads.take(terms.slopes, 0)
        return terms.replace(tables=tables, slopes=slopes)


def fold_slabs(
    batch: int,
    counts: list[int],
    most: int,
    step: Callable[[Any, Slab], Any],
    state: Any,
    wanted: jax.Array | None,
) -> Any:
    """Folds `step` over slabs of `most` rows times heads, or as near as they can be cut.

    `counts` are the numbers of heads that a slab may have, in order. The last is all of them.
    If `wanted` turns out false when running, no slab is visited.
    """
    heads = max(n for n in counts if n <= most or n == counts[0])
    rows, across = max(divisors(batch, most // heads)), counts[-1] // heads

    def one_slab(i: Index, state: Any) -> Any:
        row, head = divmod(i, across)
        return step(state, Slab(Span(row * rows, rows), Span(head * heads, heads)))

    count = batch // rows * across
    if count == 1:
        only = functools.partial(one_slab, 0)
        return only(state) if wanted is None else meshes.if_all(wanted, only, lambda x: x, state)
    # XLA runs two slabs side by side, which hides the waits between small operations.
    at_once = 2 - count % 2
    if wanted is None:
        return jax.lax.fori_loop(0, count, one_slab, state, unroll=at_once)

    def turn(i: Index, state: Any) -> Any:
        return jax.lax.fori_loop(
            0, at_once, lambda j, state: one_slab(i * at_once + j, state), state, unroll=True
        )

    # A loop with no turns, since for a `cond` around the loop XLA would copy q, k and v.
    return jax.lax.fori_loop(0, wanted * (count // at_once), turn, state)


def divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, max(most, 1) + 1) if number % n == 0]
