"""Giving a scheme's terms the few forms that the back ends know."""

import jax
import jax.numpy as jnp

from relpos_jax.core.inputs import AttentionInputs, Extras
from relpos_jax.schemes.far_keys import FarKeys
from relpos_jax.schemes.terms import Tables, Terms, TokenTable
from relpos_jax.schemes.times import Times


def fold(inputs: AttentionInputs, factor: jax.Array | None) -> AttentionInputs:
    """Leaves tables, slopes, a sink and far keys in `terms`, and the rest in wider operands.

    Products of several pairs of vectors add up to one product of the vectors joined end to end.
    """
    given, dtype = inputs.terms, inputs.q.dtype

    def join(like: tuple[int, ...], arrays: list[jax.Array]) -> jax.Array:
        by_head = [x.repeat(like[2] // x.shape[2], axis=2) for x in arrays]
        whole = [jnp.broadcast_to(x, (*like[:3], x.shape[3])).astype(dtype) for x in by_head]
        return jnp.concatenate(whole, axis=-1)

    terms = Terms(given.tables, slopes=given.slopes, product=given.product, sink=given.sink)
    has_keys = any(t.keys is not None for t in terms.tables)
    plain_q, table_k = inputs.table_q if has_keys else None, None
    if given.query_tables:
        narrow = [t.vectors if factor is None else t.vectors * factor for t in given.query_tables]
        plain_q = join(inputs.q.shape, [inputs.table_q] * has_keys + narrow)
        width = plain_q.shape[3]
        tables = [t.replace(keys=_at(t.keys, 0, width)) for t in terms.tables]
        terms = terms.replace(tables=tuple(tables))
        terms += _side_by_side(given.query_tables, "keys", width)
    if given.key_tables:
        like = (*inputs.k.shape[:2], inputs.q.shape[2])
        vectors = join(like, [t.vectors for t in given.key_tables])
        terms += _side_by_side(given.key_tables, "queries", vectors.shape[3])
        table_k = vectors.swapaxes(1, 2)[:, :, None]

    inputs = inputs.replace(terms=terms, plain_q=plain_q)
    inputs = inputs.with_extras(Extras(table_k, given.pair_scores, given.scans, given.maps))
    # A back end may split far keys off, unless q and k have to carry more.
    far = given.product if isinstance(given.product, FarKeys) else None
    if not far or given.channels or isinstance(far.positions[0], Times):
        inputs = inputs.with_product_as_score()
    if given.channels:
        q = join(inputs.q.shape, [inputs.q, *(x for x, _ in given.channels)])
        k = join(inputs.k.shape, [inputs.k, *(x for _, x in given.channels)])
        inputs = inputs.replace(q=q, k=k)
    return inputs.replace(plain_q=None) if inputs.plain_q is inputs.q else inputs


def _side_by_side(tables: tuple[TokenTable, ...], field: str, width: int) -> Terms:
    """Each table meets its own channels, and together they take the last of `width`."""
    start, terms = width - sum(t.table.shape[2] for t in tables), Terms()
    for t in tables:
        terms += Terms(tables=(Tables(t.clip, **{field: _at(t.table, start, width)}),))
        start += t.table.shape[2]
    return terms


def _at(table: jax.Array | None, start: int, width: int) -> jax.Array | None:
    if table is None:
        return None
    return jnp.pad(table, [(0, 0), (0, 0), (start, width - start - table.shape[2])])
