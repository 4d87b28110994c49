"""The blockwise maths, forward and backward, for some rows and heads. Arrays are [b, h, n, x].

An online softmax carries, beside the weighted values, each query's weight per label (its "mass"),
which the value tables multiply at the end. The backward pass recomputes each tile's weights.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from relpos_jax.core.backends.blockwise.tiles import Block, Tile, Tiling
from relpos_jax.core.backends.table_terms import label_logits, meeting_keys
from relpos_jax.core.inputs import Extras, Pairs
from relpos_jax.core.products import grouped, product, wide
from relpos_jax.core.visibility import FLOOR
from relpos_jax.schemes.terms import Terms

ByLabel = tuple[jax.Array | None, ...]
"""For each table, an array [b, h, q, r] or nothing."""


class Queries(NamedTuple):
    q: jax.Array
    plain_q: jax.Array | None

    @property
    def table_q(self) -> jax.Array:
        return self.q if self.plain_q is None else self.plain_q


class Operands(NamedTuple):
    queries: Queries
    k: jax.Array
    v: jax.Array
    terms: Terms
    extras: Extras

    @property
    def group(self) -> int:
        """How many query heads read each key head."""
        return self.queries.q.shape[1] // self.k.shape[1]


class Results(NamedTuple):
    out: jax.Array
    masses: ByLabel
    log_sum_exp: jax.Array

    @classmethod
    def zeros(cls, q: jax.Array, v: jax.Array, terms: Terms) -> "Results":
        def zeros(width: int) -> jax.Array:
            return jnp.zeros_like(q, wide(q.dtype), (*q.shape[:-1], width))

        masses = tuple(None if t.values is None else zeros(t.num_labels) for t in terms.tables)
        return cls(zeros(v.shape[-1]), masses, zeros(1))


@dataclasses.dataclass(frozen=True)
class OnlineSoftmax:
    operands: Operands
    pairs: Pairs
    tiling: Tiling
    precision: Any
    platform: str

    def forward(self) -> Results:
        queries, k, v, terms, extras = self.operands

        def one_block(results: Results, block: Block, is_new: jax.Array) -> Results:
            block_q, of_block = block.take((queries, extras), 2)
            by_label = self._label_logits(block_q, terms)

            def step(state: Any, tile: Tile) -> Any:
                old_top, old = state
                logits = self._products(tile, block_q.q, k, by_label)
                logits = self._finish(tile, logits, terms, tile.keys.take(of_block, 3))
                logits = tile.pairs.hide(logits)
                top = jnp.maximum(old_top, logits.max(-1, keepdims=True))
                weights, decay = jnp.exp(logits - top), jnp.exp(old_top - top)
                kept = tile.pairs.drop(weights)
                new = (*self._sums(tile, kept, v, results.masses), weights.sum(-1, keepdims=True))
                return top, jax.tree.map(lambda old, new: old * decay + new, old, new)

            zeros = Results.zeros(block_q.q, v, terms)
            top, (*sums, weight) = self._tiles(block, step, (zeros[2] + FLOOR, tuple(zeros)))
            weight = jnp.where(weight == 0, 1, weight)
            values, masses = jax.tree.map(lambda x: x * (1 / weight), sums)
            out = self._add_label_values(values, masses, terms)
            return block.put(results, Results(out, masses, top + jnp.log(weight)), 2)

        return self.tiling.fold_blocks(one_block, Results.zeros(queries.q, v, terms))

    def backward(
        self, d_out: jax.Array, means: jax.Array, all_masses: ByLabel, log_sum_exps: jax.Array
    ) -> Operands:
        """`means` is each query's weighted mean of `d_kept`, less its log-sum-exp's gradient."""
        queries, k, v, terms, extras = self.operands
        # They have room for the rows that `Pairs.reachable` has dropped.
        all_masses = tuple(
            None if mass is None else mass[..., : tables.num_labels]
            for mass, tables in zip(all_masses, terms.tables, strict=True)
        )

        def one_block(gradients: Operands, block: Block, is_new: jax.Array) -> Operands:
            block_q, masses, log_sum_exp = block.take((queries, all_masses, log_sum_exps), 2)
            d_z, mean = (jnp.where(is_new, block.take(x, 2), 0) for x in (d_out, means))
            of_block = block.take(extras, 2)
            by_label, pull_logits = jax.vjp(self._label_logits, block_q, terms)
            d_masses, d_terms = self._pull_label_values(d_z, masses, terms)

            def step(state: tuple[Operands, ByLabel], tile: Tile) -> tuple[Operands, ByLabel]:
                logits, pull_finish = jax.vjp(
                    functools.partial(self._finish, tile),
                    self._products(tile, block_q.q, k, by_label),
                    terms,
                    tile.keys.take(of_block, 3),
                )
                weights = jnp.exp(tile.pairs.hide(logits) - log_sum_exp)
                kept = tile.pairs.drop(weights)
                d_kept = self._products(tile, d_z, v, d_masses)
                d_logits = weights * (tile.pairs.drop(d_kept) - mean)
                d_logits, d_terms, d_extras = pull_finish(d_logits)

                d_q, d_by_label = self._sums(tile, d_logits, k, by_label)
                d_k = self._sum_over_queries(block_q.q, d_logits, k.shape[1])
                d_v = self._sum_over_queries(d_z, kept, k.shape[1])
                old, old_by_label = state
                new = Operands(
                    old.queries._replace(q=old.queries.q + d_q),
                    *tile.keys.add((old.k, old.v), (d_k, d_v), 3),
                    add(old.terms, d_terms),
                    tile.keys.add(old.extras, d_extras, 3),
                )
                return new, add(old_by_label, d_by_label)

            start = Operands(
                _zeros(block_q),
                gradients.k,
                gradients.v,
                add(gradients.terms, d_terms),
                _zeros(of_block),
            )
            new, d_by_label = self._tiles(block, step, (start, _zeros(by_label)))
            d_block_q, d_terms = add((new.queries, new.terms), pull_logits(d_by_label))
            return Operands(
                block.add(gradients.queries, d_block_q, 2),
                new.k,
                new.v,
                d_terms,
                block.add(gradients.extras, new.extras, 2),
            )

        # Sums over queries are up to twice as fast on a CPU with the keys as their last axis.
        zeros = _zeros(_transpose_keys(self.operands))
        return _transpose_keys(self.tiling.fold_blocks(one_block, zeros))

    def _einsum(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        einsum = functools.partial(product, dtype=self.operands.k.dtype, precision=self.precision)
        return grouped(einsum, spec, a, b)

    def _sum_over_queries(self, x: jax.Array, y: jax.Array, heads: int) -> jax.Array:
        """The transpose of `x` times `y`. It sums adjacent heads too, until `heads` are left."""
        x, y = (z.reshape(len(z), heads, -1, z.shape[3]) for z in (x, y))
        # On a CPU, XLA would fold the transposes on both sides into a much slower product.
        apart = jax.lax.optimization_barrier if self.platform == "cpu" else lambda x: x
        return apart(self._einsum("bhdq,bhqk->bhdk", apart(x.swapaxes(2, 3)), y))

    def _tiles(self, block: Block, step: Callable[[Any, Tile], Any], state: Any) -> Any:
        return self.tiling.fold_tiles(block, self.pairs, self.operands.terms.tables, step, state)

    def _finish(self, tile: Tile, logits: jax.Array, terms: Terms, extras: Extras) -> jax.Array:
        """Applies the terms whose gradients are left to autodiff."""
        for labels, tables in zip(tile.labels, terms.tables, strict=True):
            if tables.queries is not None:
                logits += meeting_keys(self._einsum, logits, labels, extras, tables)
        return tile.pairs.finish(logits, terms, extras, self.precision)

    def _label_logits(self, queries: Queries, terms: Terms) -> ByLabel:
        return tuple(label_logits(self._einsum, queries.table_q, t) for t in terms.tables)

    def _add_label_values(self, out: jax.Array, masses: ByLabel, terms: Terms) -> jax.Array:
        for tables, mass in zip(terms.tables, masses, strict=True):
            if mass is not None and tables.values is not None:
                out += self._einsum("bhqr,rhd->bhqd", mass, tables.values)
        return out

    def _pull_label_values(
        self, d_out: jax.Array, masses: ByLabel, terms: Terms
    ) -> tuple[ByLabel, Terms]:
        """The gradients of `_add_label_values`."""
        d_terms, d_masses, d_tables = _zeros(terms), [], []
        for tables, zeros, mass in zip(terms.tables, d_terms.tables, masses, strict=True):
            d_mass = d_values = None
            if mass is not None and tables.values is not None:
                d_mass = self._einsum("bhqd,rhd->bhqr", d_out, tables.values)
                each = self._sum_over_queries(mass, d_out, mass.shape[1])
                each = each.reshape(len(each), tables.values.shape[1], -1, *each.shape[2:])
                d_values = each.sum((0, 2)).swapaxes(0, 1)
            d_masses.append(d_mass)
            d_tables.append(zeros.replace(values=d_values))
        return tuple(d_masses), d_terms.replace(tables=tuple(d_tables))

    def _products(self, tile: Tile, x: jax.Array, y: jax.Array, by_label: ByLabel) -> jax.Array:
        """x[i] . y[j] + by_label[i, r]: the logits forward, and the weights' gradient backward."""
        result = self._einsum("bhqd,bhkd->bhqk", x, tile.keys.take(y, 2))
        for labels, numbers in zip(tile.labels, by_label, strict=True):
            if numbers is not None:
                result = labels.add(result, numbers)
        return result

    def _sums(
        self, tile: Tile, weights: jax.Array, y: jax.Array, like: ByLabel
    ) -> tuple[jax.Array, ByLabel]:
        """The transpose of `_products`."""
        masses = tuple(
            None if wanted is None else labels.pool(weights)
            for labels, wanted in zip(tile.labels, like, strict=True)
        )
        return self._einsum("bhqk,bhkd->bhqd", weights, tile.keys.take(y, 2)), masses


def add(a: Any, b: Any) -> Any:
    """Adds two trees, keeping the types of the first."""
    return jax.tree.map(lambda a, b: a + b.astype(a.dtype), a, b)


def _transpose_keys(x: Operands) -> Operands:
    return x._replace(k=x.k.swapaxes(2, 3), v=x.v.swapaxes(2, 3))


def _zeros(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros_like(x, wide(x.dtype)), tree)
