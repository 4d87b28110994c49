"""What a scheme hands to the attention core."""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.far_keys import FarKeys
from relpos_jax.schemes.pair_score import PairScore, Scan


def total(arrays: Iterable[jax.Array | None]) -> jax.Array | None:
    """Adds up the arrays that are there."""
    present = [x for x in arrays if x is not None]
    return functools.reduce(operator.add, present) if present else None


def left_and_right(name: str, value: Any, least: int) -> tuple[int, int]:
    """Checks a distance for both sides, or one for each."""
    sides = value if isinstance(value, list | tuple) else (value, value)
    if len(sides) != 2:
        raise InputError(f"{name} is {value!r}; give one distance or a pair (left, right).")
    for side in sides:
        checks.integer(name, side, least)
    return sides[0], sides[1]


class Tables(struct.PyTreeNode):
    """One row per label. With `clip=(left, right)`, the label is the clipped offset + left.

    With `clip=None`, the labels are the `edges` given to `attention`.
    """

    clip: tuple[int, int] | None = struct.field(pytree_node=False)
    keys: Float[Array, "r #h d"] | None = None
    """Row r is added to the key."""
    values: Float[Array, "r #h d"] | None = None
    """Row r is added to the value."""
    bias: Float[Array, "r h"] | None = None
    """Row r is added to the logit."""
    queries: Float[Array, "r #h f"] | None = None
    """For the core, which puts `Terms.key_tables` here."""

    @property
    def num_labels(self) -> int:
        return jax.tree.leaves(self)[0].shape[0]

    def reclip(self, left: int, right: int) -> "Tables":
        """Drops the rows beyond a smaller clip, or repeats the outermost up to a larger one."""
        assert self.clip is not None
        if self.clip == (left, right):
            return self
        old_left, old_right = self.clip

        def resize(table: jax.Array) -> jax.Array:
            kept = table[max(old_left - left, 0) : old_left + right + 1]
            repeats = (max(left - old_left, 0), max(right - old_right, 0))
            return jnp.pad(kept, [repeats] + [(0, 0)] * (table.ndim - 1), mode="edge")

        return jax.tree.map(resize, self).replace(clip=(left, right))


class TokenTable(struct.PyTreeNode):
    """Adds vectors[token] . table[r] to the logit, where r is the clipped offset + left."""

    clip: tuple[int, int] = struct.field(pytree_node=False)
    table: Float[Array, "r #h f"]
    vectors: Float[Array, "b n #h f"]


class Terms(struct.PyTreeNode):
    """What a scheme does to attention. For a query i and a key j, whose pair has the label r:

    logit[i,j] = scale * ((q[i] + query_bias) . k[j] + q[i] . keys[r]) + bias[r]
                 - slopes * |offset| + pair_scores(i, j)
    weight[i]  = the softmax of maps(scans(logit[i])) over the keys that i sees, and the sink
    out[i]     = sum over j of weight[i,j] * (v[j] + values[r])
    """

    tables: tuple[Tables, ...] = ()
    """They hold `keys`, `values` and `bias`, and say how a pair gets its label."""
    query_bias: Float[Array, "h d"] | None = None
    """Is added to each query before `prepare`, so `terms` must return it."""
    slopes: Float[Array, " h"] | None = None
    """For each head, what a logit loses with each step of distance."""
    scores: tuple[jax.tree_util.Partial, ...] = ()
    """Pair scores that map (scale * q [b, h, q, d], q_positions, k_positions) to logits."""
    window: int | tuple[int, int] | None = struct.field(pytree_node=False, default=None)
    """Only the keys whose offset is under this, either way or (left, right), are seen."""
    query_tables: tuple[TokenTable, ...] = ()
    """Tables that meet vectors of the queries' own."""
    key_tables: tuple[TokenTable, ...] = ()
    """Tables that meet vectors of the keys' own."""
    channels: tuple[tuple[Float[Array, "#b q #h c"], Float[Array, "#b k 1 c"]], ...] = ()
    """Pairs of further channels for the queries and the keys. Their products are added."""
    pair_scores: tuple[PairScore, ...] = ()
    """Are added to the logits."""
    product: PairScore | FarKeys | None = None
    """Replaces scale * q . k. It first gets the prepared scale * q and k, laid out as by `of`."""
    sees: tuple[PairScore, ...] = ()
    """Each is False where a query does not see a key. Unlike a window, it spares no work."""
    scans: tuple[Scan, ...] = ()
    """Change the logits by a sum along each query's keys, after all that is added to them."""
    maps: tuple[PairScore, ...] = ()
    """Each first gets the logits, after the scans, and returns new ones, pair by pair."""
    sink: Float[Array, " h"] | None = None
    """A logit for each head that joins the softmax, with a value of zero."""

    @property
    def _sides(self) -> tuple[int, int] | None:
        return None if self.window is None else left_and_right("window", self.window, 1)

    @property
    def _reads_offsets(self) -> bool:
        """Whether the core must know the offsets to apply them."""
        by_offset = [*(t.clip for t in self.tables), self.slopes, self.window]
        return any(x is not None for x in by_offset) or isinstance(self.product, FarKeys)

    def __add__(self, other: "Terms") -> "Terms":
        if self.product is not None and other.product is not None:
            raise InputError("Two schemes of a sum replace the product q . k; leave one out.")
        windows = [x for x in (self._sides, other._sides) if x is not None]
        sinks = [x for x in (self.sink, other.sink) if x is not None]
        tuples = (field.name for field in dataclasses.fields(Terms) if field.default == ())
        joined = {name: getattr(self, name) + getattr(other, name) for name in tuples}
        return Terms(
            tables=_merge(joined.pop("tables")),
            query_bias=total([self.query_bias, other.query_bias]),
            slopes=total([self.slopes, other.slopes]),
            window=(min(x[0] for x in windows), min(x[1] for x in windows)) if windows else None,
            product=other.product if self.product is None else self.product,
            sink=functools.reduce(jnp.logaddexp, sinks) if sinks else None,
            **joined,
        )


def _merge(tables: tuple[Tables, ...]) -> tuple[Tables, ...]:
    """Adds the tables that go by offset into one, so that they share one look-up."""
    clips = [t.clip for t in tables if t.clip is not None]
    if len(clips) < 2:
        return tables
    left, right = map(max, zip(*clips, strict=True))
    wide = [t.reclip(left, right) for t in tables if t.clip is not None]
    merged = Tables(
        (left, right),
        keys=total(t.keys for t in wide),
        values=total(t.values for t in wide),
        bias=total(t.bias for t in wide),
        queries=total(t.queries for t in wide),
    )
    return (merged, *(t for t in tables if t.clip is None))
