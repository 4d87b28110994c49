"""What a scheme hands to the attention core."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float


def total(arrays: Iterable[jax.Array | None]) -> jax.Array | None:
    """Adds up the arrays that are there."""
    present = [x for x in arrays if x is not None]
    return functools.reduce(operator.add, present) if present else None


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


class PairScore(struct.PyTreeNode):
    """Adds `function(*arrays)` to the logits. It is called on tiles of them, of any size.

    The first four axes of each array broadcast against the logits [b, h, q, k].
    """

    function: Callable[..., jax.Array] = struct.field(pytree_node=False)
    arrays: tuple[Any, ...]

    @classmethod
    def of(cls, function: Callable[..., jax.Array], of_queries: Any, of_keys: Any) -> "PairScore":
        """Takes trees of arrays [#b, n, #h, ...], which `function` gets with a unit axis added."""
        rows = jax.tree.map(lambda x: x.swapaxes(1, 2)[:, :, :, None], of_queries)
        return cls(function, (rows, jax.tree.map(lambda x: x.swapaxes(1, 2)[:, :, None], of_keys)))


class FarKeys(struct.PyTreeNode):
    """Where the offset is over `clip`, either way, these take the place of q and k."""

    clip: int = struct.field(pytree_node=False)
    to_left: Float[Array, "b q h d"]
    """The scaled queries, for the keys that lie far before them."""
    to_right: Float[Array, "b q h d"]
    keys: Float[Array, "b k kv_heads d"]
    positions: tuple[Any, Any]
    """Of the queries and of the keys."""


class Terms(struct.PyTreeNode):
    """What a scheme adds to attention. For a query i and a key j, whose pair has the label r:

        logit[i,j] = scale * ((q[i] + query_bias) . k[j] + q[i] . keys[r]) + bias[r]
                     - slopes * |offset| + scores(i, j)
        out[i]     = sum over j of weight[i,j] * (v[j] + values[r])

    The last five fields add further logits. They need the tokens, so `token_terms` returns them.
    """

    tables: tuple[Tables, ...] = ()
    """They hold `keys`, `values` and `bias`, and say how a pair gets its label."""
    query_bias: Float[Array, "h d"] | None = None
    """Is added to each query where it meets the keys themselves."""
    slopes: Float[Array, " h"] | None = None
    """For each head, what a logit loses with each step of distance."""
    scores: tuple[jax.tree_util.Partial, ...] = ()
    """Each maps (scale * q [b, h, q, d], q_positions, k_positions) to logits [b, h, q, k]."""
    window: int | None = struct.field(pytree_node=False, default=None)
    """Only the keys whose offset is under this, either way, are seen."""
    query_tables: tuple[TokenTable, ...] = ()
    """Tables that meet vectors of the queries' own."""
    key_tables: tuple[TokenTable, ...] = ()
    """Tables that meet vectors of the keys' own."""
    channels: tuple[tuple[Float[Array, "#b q #h c"], Float[Array, "#b k 1 c"]], ...] = ()
    """Pairs of further channels for the queries and the keys. Their products are added."""
    pair_scores: tuple[PairScore, ...] = ()
    """Any function of arrays that have an entry for each token."""
    far_keys: FarKeys | None = None
    """Other queries and keys for the pairs beyond a clip, as clipped RoPE needs."""

    def __add__(self, other: "Terms") -> "Terms":
        lists = ("scores", "query_tables", "key_tables", "channels", "pair_scores")
        return Terms(
            tables=_merge(self.tables + other.tables),
            query_bias=total([self.query_bias, other.query_bias]),
            slopes=total([self.slopes, other.slopes]),
            window=min(filter(None, [self.window, other.window]), default=None),
            far_keys=self.far_keys or other.far_keys,
            **{name: getattr(self, name) + getattr(other, name) for name in lists},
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
