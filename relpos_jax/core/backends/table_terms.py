"""What the tables add to the logits and to the output.

There are two orders. The paper's gives each pair its vector, and then multiplies. The other
multiplies each query by the few rows of the table, and gives each pair its number.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.core import meshes
from relpos_jax.core.backends.labels import AnyLabels, Band, Labels, OneLabel, rows_of
from relpos_jax.core.inputs import AttentionInputs, Extras, Logits, Pairs
from relpos_jax.core.products import Einsum, wide
from relpos_jax.schemes.terms import Tables, Terms, total


def tables_of(terms: Terms) -> Tables:
    """The tables that go by offset, which arrive merged; or else one label with no table."""
    (tables,) = terms.tables or (Tables(clip=(0, 0)),)
    return tables


def label_logits(
    einsum: Einsum, table_q: jax.Array, tables: Tables, axes: str = "bhq"
) -> jax.Array | None:
    """What each query [*axes, d] adds to the logit of a key with each label: [*axes, r]."""
    keys = None if tables.keys is None else einsum(f"{axes}d,rhd->{axes}r", table_q, tables.keys)
    others = axes.index("b"), axes.index("q")
    logits = total([keys, None if tables.bias is None else jnp.expand_dims(tables.bias.T, others)])
    if logits is None:
        return None
    shape = (*table_q.shape[:3], tables.num_labels)
    return jnp.broadcast_to(logits, shape).astype(wide(table_q.dtype))


def add_key_term(logits: Logits, inputs: AttentionInputs, tables: Tables) -> Logits:
    def term(table_q: jax.Array, labels: AnyLabels | Band) -> Logits:
        found, others = jnp.zeros_like(logits), tables
        if (keys := _per_pair(tables.keys, inputs, labels)) is not None:
            found = inputs.einsum("bhqd,qkhd->bhqk", table_q, keys)
            others = tables.replace(keys=None)
        if (bias := _per_pair(as_vectors, inputs, labels)) is not None:
            found += _in_every_row(bias[..., 0].transpose(2, 0, 1), len(found))
            others = others.replace(bias=None)
        by_label = label_logits(inputs.einsum, table_q, others)
        return found if by_label is None else labels.add(found, by_label)

    if tables.keys is None and tables.bias is None:
        return logits
    as_vectors = None if tables.bias is None else tables.bias[..., None]
    return logits + _with_labels(term, inputs.table_q.swapaxes(1, 2), inputs, tables, tables.keys)


def _in_every_row(x: Float[Array, "h q k"], rows: int) -> Logits:
    """A CPU sums the gradient over the rows much faster as a product than as a reduction."""

    def by_product(x: jax.Array) -> Logits:
        ones = jnp.ones((rows, 1), x.dtype)
        return jnp.matmul(ones, x.reshape(1, -1), precision="highest").reshape(rows, *x.shape)

    return jax.lax.platform_dependent(x, cpu=by_product, default=lambda x: x[None].repeat(rows, 0))


def meeting_keys(
    einsum: Einsum, like: Logits, labels: Labels, extras: Extras, tables: Tables
) -> Logits:
    """k[j] . queries[r]: the key term, with the roles of the queries and the keys swapped."""
    assert tables.queries is not None and extras.table_k is not None
    table, vectors = tables.queries, extras.table_k[:, :, 0]
    if isinstance(labels, OneLabel):
        row = jax.lax.dynamic_slice_in_dim(table, labels.label, 1)
        return einsum("bhkd,rhd->bhkr", vectors, row).swapaxes(2, 3)
    by_label = einsum("bhkd,rhd->bhkr", vectors, table)
    if isinstance(labels, Band):
        return labels.of_keys(like, by_label)
    swapped = AnyLabels(labels.labels.swapaxes(1, 2), labels.count)
    return swapped.add(jnp.zeros_like(like.swapaxes(2, 3)), by_label).swapaxes(2, 3)


def value_term(weights: Logits, inputs: AttentionInputs, tables: Tables) -> jax.Array:
    def term(weights: Logits, labels: AnyLabels | Band) -> jax.Array:
        assert tables.values is not None
        if (values := _per_pair(tables.values, inputs, labels)) is not None:
            return inputs.einsum("bhqk,qkhd->bhqd", weights, values)
        return inputs.einsum("bhqr,rhd->bhqd", labels.pool(weights), tables.values)

    return _with_labels(term, weights, inputs, tables, tables.values).swapaxes(1, 2)


def _with_labels(
    term: Callable[[jax.Array, AnyLabels | Band], jax.Array],
    x: Float[Array, "b h q _"],
    inputs: AttentionInputs,
    tables: Tables,
    table: jax.Array | None,
) -> Float[Array, "b h q _"]:
    """`term(x, labels)`, with the labels of the slots if those are right and suit `table`."""

    def labels(pairs: Pairs) -> AnyLabels | Band:
        count = tables.num_labels
        if inputs.platform == "cuda" and pairs.consecutive and tables.clip and count > 1:
            # A band needs no scatter, whose additions a GPU takes in turn and in no fixed order.
            return Band(tables.clip[0] - pairs.first_query, count)
        return AnyLabels(pairs.labels(tables), count)

    given = labels(inputs.pairs)
    if (rows := inputs.pairs.consecutive_rows) is not None and tables.clip:
        of_slots = labels(inputs.pairs.by_slots())
        if isinstance(of_slots, Band) or _per_pair(table, inputs, of_slots) is not None:
            # Without the checkpoint, the fast branch would fill in zeros for all the other saves.
            general = jax.checkpoint(lambda x: term(x, given))
            return meshes.if_all(rows, lambda x: term(x, of_slots), general, x)
    return term(x, given)


def _per_pair(
    table: jax.Array | None, inputs: AttentionInputs, labels: AnyLabels | Band
) -> jax.Array | None:
    """The paper's [q, k, h, d] array of vectors, if it is no larger than the logits."""
    batch, _, heads, _ = inputs.q.shape
    if table is None or isinstance(labels, Band):
        return None
    if len(labels.labels) > 1 or table[0].size > batch * heads:
        return None
    return rows_of(table, labels.labels[0])
