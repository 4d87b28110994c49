"""What a back end is given, and what it returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from relpos_jax.core import dropout
from relpos_jax.core.products import grouped, product
from relpos_jax.core.visibility import Visibility
from relpos_jax.schemes.terms import PairScore, Tables, Terms

Logits = Float[Array, "b h q k"]


def _is_none(x: Any) -> bool:
    return x is None


class Extras(NamedTuple):
    """Arrays with a gradient that some schemes add. Their first four axes are as in `Pairs`."""

    table_k: Float[Array, "b h 1 k f"] | None = None
    """What `Tables.queries` meets."""
    scores: tuple[PairScore, ...] = ()
    """With None for each array that is not of floats."""


class Pairs(struct.PyTreeNode):
    """Everything about pairs of queries and keys that has no gradient.

    Every array broadcasts against the logits, so cutting all alike gives the pairs of a tile.
    """

    q_slots: Int[Array, "1 1 q 1"]
    kv_slots: Int[Array, "1 1 1 k"]
    q_positions: Int[Array, "#b 1 q 1"]
    kv_positions: Int[Array, "#b 1 1 k"]
    visibility: Visibility
    edges: Int[Array, "#b 1 q k"] | None
    dropout_seeds: UInt32[Array, "#b #h 1 1"] | None
    dropout_rate: float = struct.field(pytree_node=False)
    consecutive: bool = struct.field(pytree_node=False)
    """Whether it is known when compiling that a visible pair may take the offset of its slots."""
    consecutive_rows: Bool[Array, "#b 1 1 1"] | None = None
    """The rows in which that holds, if it is known only when running."""
    in_shards: bool = struct.field(pytree_node=False, default=False)
    """Whether these are one shard of the queries and one of the keys, in a ring of devices."""
    window: int | None = struct.field(pytree_node=False, default=None)
    """A window by positions. One by slots is in `visibility`, where it can spare tiles."""
    score_integers: tuple[PairScore, ...] = ()
    """The arrays that `Extras.scores` lacks."""

    @property
    def first_query(self) -> Any:
        """How many slots the first query lies after the first key. Only a ring's is traced."""
        if self.in_shards:
            return self.q_slots[0, 0, 0, 0] - self.kv_slots[0, 0, 0, 0]
        return self.kv_slots.size - self.q_slots.size

    @property
    def offsets(self) -> Int[Array, "#b 1 q k"]:
        if self.consecutive:
            return self.kv_slots - self.q_slots
        return self.kv_positions - self.q_positions

    def labels(self, tables: Tables) -> Int[Array, "#b q k"]:
        if tables.clip is None:
            assert self.edges is not None
            return self.edges[:, 0]
        left, right = tables.clip
        return jnp.clip(self.offsets[:, 0], -left, right) + left

    def hide(self, logits: Logits) -> Logits:
        if self.window is not None:
            logits = Visibility(window=self.window).hide(logits, 0, self.offsets)
        return self.visibility.hide(logits, self.q_slots, self.kv_slots)

    def drop(self, weights: Logits) -> Logits:
        if (seeds := self.dropout_seeds) is None:
            return weights
        return dropout.drop(weights, self.dropout_rate, seeds, self.q_slots, self.kv_slots)

    def add_scores(
        self, logits: Logits, terms: Terms, table_q: Float[Array, "b h q d"], extras: Extras
    ) -> Logits:
        """Adds the terms that need no table."""
        if terms.slopes is not None:
            logits -= terms.slopes[:, None, None].astype(logits.dtype) * jnp.abs(self.offsets)
        positions = self.q_positions[:, 0, :, 0], self.kv_positions[:, 0, 0]
        for score in terms.scores:
            logits += score(table_q, *positions).astype(logits.dtype)
        halves = extras.scores, self.score_integers
        for whole in jax.tree.map(lambda x, y: y if x is None else x, *halves, is_leaf=_is_none):
            logits += whole.function(*whole.arrays).astype(logits.dtype)
        return logits


class AttentionInputs(struct.PyTreeNode):
    """The checked operands of one call. Each key head serves a group of adjacent query heads."""

    q: Float[Array, "b q h d"]
    """Scaled and rotated, with the query bias."""
    plain_q: Float[Array, "b q h d"] | None
    """Only scaled; None under a scheme that neither rotates nor has a query bias."""
    k: Float[Array, "b k kv_heads d"]
    v: Float[Array, "b k kv_heads dv"]
    terms: Terms
    pairs: Pairs
    precision: Any = struct.field(pytree_node=False)
    return_weights: bool = struct.field(pytree_node=False)
    extras: Extras = Extras()
    platform: str = struct.field(pytree_node=False, default="default")
    """What this branch of the program is compiled for: "cpu", "cuda" or "default"."""

    def with_slot_offsets(self) -> "AttentionInputs":
        """The same with consecutive positions, less the rows that no visible pair can reach."""
        seen = self.pairs.visibility.replace(window=self.pairs.window)
        pairs = self.pairs.replace(
            consecutive=True, consecutive_rows=None, visibility=seen, window=None
        )

        def reachable(tables: Tables) -> Tables:
            if tables.clip is None:
                return tables
            left, right = (min(side, seen.window or side) for side in tables.clip)
            if not pairs.in_shards:
                left, right = min(left, self.k.shape[1] - 1), min(right, self.q.shape[1] - 1)
            return tables.reclip(left, pairs.visibility.last_key(0, right))

        terms = self.terms.replace(tables=tuple(map(reachable, self.terms.tables)))
        return self.replace(pairs=pairs, terms=terms)

    @property
    def table_q(self) -> Float[Array, "b q h d"]:
        """What the tables meet. Rotated, it would make RoPE + Shaw depend on absolute position."""
        return self.q if self.plain_q is None else self.plain_q

    def product(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return product(spec, a, b, self.q.dtype, self.precision)

    def einsum(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return grouped(self.product, spec, a, b)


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
