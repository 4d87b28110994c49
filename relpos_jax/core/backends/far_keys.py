"""Attention in which the keys beyond a clip have other vectors than those within it.

With consecutive positions and no other term, that is up to three plain attentions, merged by their
log-sum-exps: one through a window, and a causal one for the far keys on each side.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from relpos_jax.core import meshes
from relpos_jax.core.inputs import Attended, AttentionInputs, Extras, Pairs
from relpos_jax.core.visibility import FLOOR, Visibility
from relpos_jax.schemes.far_keys import FarKeys
from relpos_jax.schemes.terms import Terms

Attend = Callable[[AttentionInputs], Attended]


def in_parts(attend: Attend) -> Attend:
    """Lets a back end that takes scores serve far keys, split off where they can be."""

    def serve(inputs: AttentionInputs) -> Attended:
        rows = inputs.pairs.consecutive_rows
        if can_split(inputs):
            return split(attend, inputs)
        if rows is None or not can_split(inputs.with_slot_offsets()):
            return attend(inputs.with_product_as_score())
        inputs = inputs.replace(pairs=inputs.pairs.replace(consecutive_rows=None))
        return meshes.if_all(rows, lambda x: serve(x.with_slot_offsets()), serve, inputs)

    return serve


def can_split(inputs: AttentionInputs) -> bool:
    terms, pairs = inputs.terms, inputs.pairs
    return (
        isinstance(terms.product, FarKeys)
        and pairs.consecutive
        and not pairs.in_shards
        and inputs.q.shape[1] <= inputs.k.shape[1]
        and not (terms.tables or pairs.visibility.rules or any(inputs.extras[1:]))
        and all(x is None for x in (terms.slopes, pairs.visibility.mask, pairs.dropout_seeds))
    )


def split(attend: Attend, inputs: AttentionInputs) -> Attended:
    far = inputs.terms.product
    assert isinstance(far, FarKeys)
    inputs = inputs.replace(terms=Terms(), plain_q=None).with_extras(Extras())
    seen, queries, keys = inputs.pairs.visibility, inputs.q.shape[1], inputs.k.shape[1]
    gap = far.clip + 1  # The least distance of a far key.
    left, right = map(min, seen.window or (keys, queries), (keys, seen.last_key(0, queries)))
    if gap >= max(left, right):
        return attend(inputs)
    near = seen.replace(window=(min(left, gap), max(min(right, gap), 1)))
    whole = attend(inputs.replace(pairs=inputs.pairs.replace(visibility=near)))

    def far_side(q: jax.Array, queries: slice, keys: slice, side: int) -> Attended:
        """Causal attention between cuts that put each query level with its nearest far key."""
        q, k, v = q[:, queries], far.keys[:, keys], inputs.v[:, keys]
        visibility = Visibility(causal=True, window=seen.window and (side - gap, 1))
        if seen.q_segment_ids is not None and seen.kv_segment_ids is not None:
            ids = seen.q_segment_ids[:, :, queries], seen.kv_segment_ids[..., keys]
            visibility = visibility.with_segments(*ids)
        slots = jnp.arange(k.shape[1], dtype=jnp.int32)
        pairs = Pairs(
            slots[-q.shape[1] :].reshape(1, 1, -1, 1), slots[None, None, None], visibility
        )
        return attend(inputs.replace(q=q.astype(v.dtype), k=k.astype(v.dtype), v=v, pairs=pairs))

    if gap < left:
        count = min(queries, keys - gap)
        part = far_side(far.to_left, slice(-count, None), slice(keys - gap), left)
        whole = whole.merge(_padded(part, queries - count, 0))
    if gap < right:
        # Read backwards, the keys far to the right lie before their queries too.
        count = queries - gap
        part = far_side(
            far.to_right, slice(count - 1, None, -1), slice(None, -count - 1, -1), right
        )
        part = Attended(part.out[:, ::-1], part.log_sum_exp[..., ::-1])
        whole = whole.merge(_padded(part, 0, gap))
    return whole


def _padded(part: Attended, before: int, after: int) -> Attended:
    """Adds queries that see no key."""
    out = jnp.pad(part.out, [(0, 0), (before, after), (0, 0), (0, 0)])
    widths = [(0, 0), (0, 0), (before, after)]
    return Attended(out, jnp.pad(part.log_sum_exp, widths, constant_values=FLOOR))
