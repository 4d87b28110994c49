"""Attention in which the keys beyond a clip have other vectors than those within it.

With consecutive positions and no other term, that is up to three plain attentions, merged by their
log-sum-exps: one through a window, and a causal one for the far keys on each side. In any other
case it is a score for each pair, which computes all three products for all pairs.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from relpos_jax.core import backends
from relpos_jax.core.inputs import Attended, AttentionInputs
from relpos_jax.core.visibility import FLOOR, Visibility
from relpos_jax.schemes.terms import FarKeys, PairScore, Terms
from relpos_jax.schemes.times import Times


def as_score(inputs: AttentionInputs) -> AttentionInputs:
    """Gives far pairs a score that takes the usual product back and adds the other."""
    if (far := inputs.terms.far_keys) is None:
        return inputs
    i, j = jax.tree.map(lambda x: x[..., None], far.positions)
    keys = [x.repeat(inputs.q.shape[2] // x.shape[2], axis=2) for x in (inputs.k, far.keys)]
    queries = [x.astype(far.to_left.dtype) for x in (inputs.q, far.to_left, far.to_right)]
    score = PairScore.of(_correction(far.clip), (i, *queries), (j, *keys))
    return inputs.replace(terms=inputs.terms.replace(far_keys=None) + Terms(pair_scores=(score,)))


@functools.cache  # Compilations are found again by the function's identity.
def _correction(clip: int) -> Any:
    def correction(of_query: Any, of_key: Any) -> jax.Array:
        (i, usual, to_left, to_right), (j, near_key, far_key) = of_query, of_key
        offsets = j.since(i) if isinstance(j, Times) else j - i

        def dot(q: jax.Array, k: jax.Array) -> jax.Array:
            return jnp.einsum("bhqd,bhkd->bhqk", q[:, :, :, 0], k[:, :, 0].astype(q.dtype))

        far = jnp.where(offsets < 0, dot(to_left, far_key), dot(to_right, far_key))
        return jnp.where(abs(offsets) > clip, far - dot(usual, near_key), 0)

    return correction


def can_split(implementation: str, inputs: AttentionInputs) -> bool:
    """Whether `attend` serves this call, if its positions are consecutive."""
    far, pairs = inputs.terms.far_keys, inputs.pairs
    if far is None or isinstance(far.positions[0], Times) or pairs.in_shards:
        return False
    queries, keys = inputs.q.shape[1], inputs.k.shape[1]
    is_long = queries * keys > backends.ALWAYS_DENSE**2 and not inputs.return_weights
    # A score without parameters has no leaves, so the structure is what tells.
    others = inputs.terms.replace(far_keys=None, query_bias=None, window=None)
    return (
        (implementation == "blockwise" or (implementation == "auto" and is_long))
        and queries <= keys
        and jax.tree.structure(others) == jax.tree.structure(Terms())  # type: ignore[operator]
        and pairs.visibility.mask is None
        and pairs.dropout_seeds is None
    )


def attend(inputs: AttentionInputs) -> Attended:
    far = inputs.terms.far_keys
    assert far is not None
    inputs = inputs.replace(terms=Terms(), plain_q=None).with_slot_offsets()
    seen, queries, keys = inputs.pairs.visibility, inputs.q.shape[1], inputs.k.shape[1]
    gap = far.clip + 1  # The least distance of a far key.
    if gap >= min(seen.window or keys, keys):
        return backends.attend("blockwise", inputs)
    near = inputs.replace(pairs=inputs.pairs.replace(visibility=seen.replace(window=gap)))
    whole = backends.attend("blockwise", near)

    count = min(queries, keys - gap)
    left = _far_side(inputs, far, far.to_left, slice(-count, None), slice(keys - gap))
    whole = whole.merge(_padded(left, queries - count, 0))
    if not seen.causal and (count := queries - gap) > 0:
        # Read backwards, the keys far to the right lie before their queries too.
        cuts = slice(count - 1, None, -1), slice(None, -count - 1, -1)
        right = _far_side(inputs, far, far.to_right, *cuts)
        right = Attended(right.out[:, ::-1], right.log_sum_exp[..., ::-1])
        whole = whole.merge(_padded(right, 0, gap))
    return whole


def _far_side(
    inputs: AttentionInputs, far: FarKeys, q: jax.Array, queries: slice, keys: slice
) -> Attended:
    """Causal attention between cuts that put each query level with its nearest far key."""
    q, k, v = q[:, queries], far.keys[:, keys], inputs.v[:, keys]
    seen, kv_slots = inputs.pairs.visibility, jnp.arange(k.shape[1], dtype=jnp.int32)
    visibility = Visibility(causal=True, window=seen.window and seen.window - far.clip - 1)
    if seen.q_segment_ids is not None and seen.kv_segment_ids is not None:
        ids = seen.q_segment_ids[:, :, queries], seen.kv_segment_ids[..., keys]
        visibility = visibility.with_segments(*ids)
    i, j = kv_slots[-q.shape[1] :].reshape(1, 1, -1, 1), kv_slots.reshape(1, 1, 1, -1)
    pairs = inputs.pairs.replace(
        q_slots=i, kv_slots=j, q_positions=i, kv_positions=j, visibility=visibility
    )
    q, k = q.astype(v.dtype), k.astype(v.dtype)
    return backends.attend("blockwise", inputs.replace(q=q, k=k, v=v, pairs=pairs))


def _padded(part: Attended, before: int, after: int) -> Attended:
    """Adds queries that see no key."""
    out = jnp.pad(part.out, [(0, 0), (before, after), (0, 0), (0, 0)])
    widths = [(0, 0), (0, 0), (before, after)]
    return Attended(out, jnp.pad(part.log_sum_exp, widths, constant_values=FLOOR))
