"""What a back end is given, and what it returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from relpos_jax.core import dropout, products
from relpos_jax.core.visibility import Visibility
from relpos_jax.schemes.far_keys import FarKeys
from relpos_jax.schemes.pair_score import PairScore, Scan
from relpos_jax.schemes.terms import Tables, Terms

Logits = Float[Array, "b h q k"]

_COUNTED_AT_ONCE = 256
_SUMMED_AT_ONCE = 16


class Extras(NamedTuple):
    """The terms that are cut into tiles. The first four axes of their arrays are as in `Pairs`."""

    table_k: Float[Array, "b h 1 k f"] | None = None
    """What `Tables.queries` meets."""
    scores: tuple[PairScore, ...] = ()
    scans: tuple[Scan, ...] = ()
    maps: tuple[PairScore, ...] = ()


class Pairs(struct.PyTreeNode):
    """Everything about pairs of queries and keys that has no gradient.

    Every array broadcasts against the logits, so cutting all alike gives the pairs of a tile.
    """

    q_slots: Int[Array, "1 1 q 1"]
    kv_slots: Int[Array, "1 1 1 k"]
    visibility: Visibility
    positions: tuple[Int[Array, "#b 1 q 1"], Int[Array, "#b 1 1 k"]] | None = None
    """None if every visible pair is known to have the offset of its slots."""
    consecutive_rows: Bool[Array, "#b 1 1 1"] | None = None
    """The rows in which that is so, if it is known only when running."""
    edges: Int[Array, "#b 1 q k"] | None = None
    dropout_seeds: UInt32[Array, "#b #h 1 1"] | None = None
    dropout_rate: float = struct.field(pytree_node=False, default=0.0)
    shards: int = struct.field(pytree_node=False, default=0)
    """How many devices form a ring, if these are one shard of the queries and one of the keys."""
    integers: Extras = Extras()
    """The arrays of the extras that are not of floats."""

    @property
    def in_shards(self) -> bool:
        return self.shards > 0

    @property
    def consecutive(self) -> bool:
        return self.positions is None

    def by_slots(self) -> "Pairs":
        return self.replace(positions=None, consecutive_rows=None)

    @property
    def has_params(self) -> bool:
        """Whether any of the scheme's functions takes parameters."""
        _, scores, scans, maps = self.integers
        functions = (*scores, *(scan.finish for scan in scans), *maps, *self.visibility.rules)
        return any(function.params for function in functions)

    @property
    def first_query(self) -> Any:
        """How many slots the first query lies after the first key. Only a ring's is traced."""
        if self.in_shards:
            return self.q_slots[0, 0, 0, 0] - self.kv_slots[0, 0, 0, 0]
        return self.kv_slots.size - self.q_slots.size

    @property
    def offsets(self) -> Int[Array, "#b 1 q k"]:
        of_queries, of_keys = self.positions or (self.q_slots, self.kv_slots)
        return of_keys - of_queries

    def labels(self, tables: Tables) -> Int[Array, "#b q k"]:
        if tables.clip is None:
            assert self.edges is not None
            return self.edges[:, 0]
        left, right = tables.clip
        return jnp.clip(self.offsets[:, 0], -left, right) + left

    def reachable(self, terms: Terms) -> Terms:
        """Drops the rows of the tables that no visible pair is known to reach."""

        def cut(tables: Tables) -> Tables:
            if tables.clip is None or not self.consecutive:
                return tables
            left, right = map(min, tables.clip, self.visibility.window or tables.clip)
            if not self.in_shards:
                left, right = min(left, self.kv_slots.size - 1), min(right, self.q_slots.size - 1)
            return tables.reclip(left, self.visibility.last_key(0, right))

        return terms.replace(tables=tuple(map(cut, terms.tables)))

    def hide(self, logits: Logits, **options: float) -> Logits:
        offsets = None if self.visibility.window is None else self.offsets
        return self.visibility.hide(logits, self.q_slots, self.kv_slots, offsets=offsets, **options)

    def count_seen(self) -> Int[Array, "#b q #h"]:
        """How many keys each query sees. It asks for a few at a time, so that memory is linear."""

        def count(index: jax.Array) -> jax.Array:
            row = jax.tree.map(lambda x: x[:, :, index, None] if x.shape[2] > 1 else x, self)
            seen = row.hide(jnp.zeros(self.kv_slots.shape, jnp.float32)) == 0
            return seen.sum((2, 3), dtype=jnp.int32)

        queries = jnp.arange(self.q_slots.size)
        return jax.lax.map(count, queries, batch_size=_COUNTED_AT_ONCE).swapaxes(0, 1)

    def drop(self, weights: Logits) -> Logits:
        if (seeds := self.dropout_seeds) is None:
            return weights
        return dropout.drop(weights, self.dropout_rate, seeds, self.q_slots, self.kv_slots)

    def finish(self, logits: Logits, terms: Terms, extras: Extras, precision: Any) -> Logits:
        """Applies the terms that need no table. A scan needs all the keys that a query sees."""
        dtype, extras = logits.dtype, self.with_integers(extras)
        if terms.slopes is not None:
            logits -= terms.slopes[:, None, None].astype(dtype) * jnp.abs(self.offsets)

        def scanned(logits: Logits, softmax: bool) -> Logits:
            for scan in (x for x in extras.scans if x.softmax == softmax):
                totals = _sums_from_the_right(self.hide(scan.step(logits), hidden=0))
                logits = scan.finish(logits, totals).astype(dtype)
            return logits

        with products.by_default(precision):
            for score in extras.scores:
                logits += score().astype(dtype)
            logits = scanned(logits, softmax=True)
            for function in extras.maps:
                logits = function(logits).astype(dtype)
            return scanned(logits, softmax=False)

    def with_integers(self, extras: Extras) -> Extras:
        return jax.tree.map(
            lambda x, y: y if x is None else x, extras, self.integers, is_leaf=lambda x: x is None
        )


def _sums_from_the_right(x: Logits, strict: bool = False) -> Logits:
    """A reversed `cumsum`, as matrix products within blocks, which a CPU does much faster."""
    keys, size = x.shape[3], _SUMMED_AT_ONCE
    ones = jnp.tri(min(keys, size), k=-strict, dtype=x.dtype)
    if keys <= size:
        return jnp.matmul(x, ones, precision="highest")
    blocks = jnp.pad(x, [(0, 0)] * 3 + [(0, -keys % size)]).reshape(*x.shape[:3], -1, size)
    later = _sums_from_the_right(blocks.sum(-1), strict=True)
    sums = jnp.matmul(blocks, ones, precision="highest") + later[..., None]
    return sums.reshape(*x.shape[:3], -1)[..., :keys]


class AttentionInputs(struct.PyTreeNode):
    """The checked operands of one call. Each key head serves a group of adjacent query heads."""

    q: Float[Array, "b q h d"]
    """Scaled and prepared, with the query bias."""
    plain_q: Float[Array, "b q h f"] | None
    """What the key tables meet, if that is not `q`."""
    k: Float[Array, "b k kv_heads d"]
    v: Float[Array, "b k kv_heads dv"]
    terms: Terms
    """Only tables, slopes, a `FarKeys` product, and a sink, which the caller applies."""
    pairs: Pairs
    precision: Any = struct.field(pytree_node=False)
    return_weights: bool = struct.field(pytree_node=False)
    extras: Extras = Extras()
    """With None for each array that is not of floats, since that has no gradient."""
    platform: str = struct.field(pytree_node=False, default="default")
    """What this branch of the program is compiled for: "cpu", "cuda" or "default"."""

    @property
    def table_q(self) -> Float[Array, "b q h f"]:
        """What the tables meet. Rotated, it would make RoPE + Shaw depend on absolute position."""
        return self.q if self.plain_q is None else self.plain_q

    def product(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return products.product(spec, a, b, self.q.dtype, self.precision)

    def einsum(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return products.grouped(self.product, spec, a, b)

    def with_slot_offsets(self) -> "AttentionInputs":
        pairs = self.pairs.by_slots()
        return self.replace(pairs=pairs, terms=pairs.reachable(self.terms))

    def with_extras(self, extras: Extras) -> "AttentionInputs":
        def only(floats: bool) -> Extras:
            return jax.tree.map(
                lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) == floats else None, extras
            )

        return self.replace(extras=only(True), pairs=self.pairs.replace(integers=only(False)))

    def with_product_as_score(self) -> "AttentionInputs":
        """Hands q and k to the scheme's own product, and leaves one channel of zeros in each."""
        if (product := self.terms.product) is None:
            return self
        product = product.by_pair() if isinstance(product, FarKeys) else product
        q, k = (x.astype(products.wide(x.dtype)) for x in (self.q, self.k))
        own = PairScore.of(product.function, q, k.repeat(q.shape[2] // k.shape[2], axis=2))
        score = product.replace(arrays=own.arrays + product.arrays)
        extras = self.pairs.with_integers(self.extras)
        return self.replace(
            q=jnp.zeros_like(self.q[..., :1]),
            plain_q=self.table_q if any(t.keys is not None for t in self.terms.tables) else None,
            k=jnp.zeros_like(self.k[..., :1]),
            terms=self.terms.replace(product=None),
        ).with_extras(extras._replace(scores=(score, *extras.scores)))


class Attended(NamedTuple):
    """Two results for disjoint keys merge exactly by their `log_sum_exp`, which has a gradient."""

    out: Float[Array, "b q h dv"]
    log_sum_exp: Float[Array, "b h q"]
    """Of each query's logits; `FLOOR` if it sees no key."""
    weights: Logits | None = None
    """Before dropout, if asked for."""

    def merge(self, other: "Attended") -> "Attended":
        # Unlike differences from the merged log-sum-exp, these add up to 1 however large it is.
        lead = (self.log_sum_exp - other.log_sum_exp).swapaxes(1, 2)[..., None]
        out = jax.nn.sigmoid(lead) * self.out + jax.nn.sigmoid(-lead) * other.out
        return Attended(out, jnp.logaddexp(self.log_sum_exp, other.log_sum_exp))

    def times(self, factor: Float[Array, "#b #h #q"]) -> "Attended":
        """Multiplies each query's weights, and so its output."""
        weights = None if self.weights is None else self.weights * factor[..., None]
        return self._replace(out=self.out * factor.swapaxes(1, 2)[..., None], weights=weights)
