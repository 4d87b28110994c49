"""The entry point of the core."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.core import arguments, backends, far_keys, meshes, ring, token_terms
from relpos_jax.core.cache import Cache
from relpos_jax.core.dropout import DropoutSeeds
from relpos_jax.core.inputs import Attended, AttentionInputs, Pairs
from relpos_jax.core.places import Places, consecutive_rows, with_defaults
from relpos_jax.core.positions import Consecutive
from relpos_jax.core.products import wide
from relpos_jax.core.visibility import Visibility, blank
from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Scheme, overrides
from relpos_jax.schemes.nope import NoPE
from relpos_jax.schemes.terms import PairScore, Terms


def attention(
    q: Float[Array, "b q h d"],
    k: Float[Array, "b k kv_heads d"],
    v: Float[Array, "b k kv_heads d"],
    scheme: Scheme = NoPE(),  # noqa: B008
    params: Params | None = None,
    *,
    causal: bool = False,
    q_positions: Int[Array, "#b q"] | None = None,
    kv_positions: Int[Array, "#b k"] | Consecutive | None = None,
    q_segment_ids: Int[Array, "#b q"] | None = None,
    kv_segment_ids: Int[Array, "#b k"] | None = None,
    mask: Bool[Array, "#b #h #q #k"] | None = None,
    edges: Int[Array, "#b q k"] | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | DropoutSeeds | None = None,
    broadcast_dropout: bool = False,
    cache: Cache | None = None,
    return_weights: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: str = "auto",
    sequence_axis: str | None = None,
    bias: Float[Array, "#b #h #q #k"] | None = None,
    q_inputs: Float[Array, "b q features"] | None = None,
    kv_inputs: Float[Array, "b k features"] | None = None,
) -> Any:
    """Attention under any position scheme, with a softmax in at least float32.

    Args:
        q, k, v: [batch, length, heads, head_dim]. Groups of query heads may share one key head.
        scheme, params: a scheme and what its `init` returned. Absolute schemes have no effect
            here, since they act on a model's input.
        causal: a query sees no key that comes later in the array. Given positions play no part in
            this. With fewer queries than keys, the queries are the last ones.
        q_positions, kv_positions: by default the keys of each segment are at 0, 1, ..., and the
            queries are the last keys. They and their offsets must fit 32 bits. Some schemes also
            read real ones, or [batch, length, axes]. Positions that are consecutive in each segment
            keep the fast paths.
        q_segment_ids, kv_segment_ids: equal ids attend to each other. 0 is padding, which may hold
            anything, even NaN. By default the queries have the last of the keys' ids, so give both
            in cross-attention.
        mask: True where a query sees a key. A query that sees none gives zeros.
        edges: the label of each pair, for `Graph`.
        scale: multiplies the products with q; by default head_dim ** -0.5.
        dropout_rate, dropout_key: drop attention weights, given one key or one per row.
        broadcast_dropout: drops the same pairs in all rows and heads.
        cache: k and v are appended to it, and the queries attend to all that it holds. Positions
            carry on from the cached ones. `mask`, `bias` and `edges` span its capacity.
        return_weights: also returns the weights [batch, heads, q, k], before dropout.
        precision: of the matrix products, except those that make Transformer-XL's sinusoid terms.
        implementation: "auto", "dense", "dense_cpu", "blockwise", "cudnn", or a fused kernel:
            "pallas" (also called "pallas_tpu"), which is for TPUs.
        sequence_axis: splits both lengths over this axis of the mesh given to `jax.set_mesh`, so
            that no device holds all the keys. The arguments are still the whole arrays.
        bias: is added to the logits.
        q_inputs, kv_inputs: the layer's input, for a scheme that reads it, such as `Forgetting`.
            By default the queries have the last of the keys' inputs.

    Returns:
        The output [batch, q, heads, head_dim]. If asked for weights or given a cache, a tuple of
        the output, the weights and the new cache, in that order, without what does not apply.

    >>> from relpos_jax import ALiBi
    >>> q = k = v = jnp.ones((1, 2, 8, 4))
    >>> out, weights = attention(q, k, v, ALiBi(), causal=True, return_weights=True)
    >>> [round(float(w), 3) for w in weights[0, 0, 1]]
    [0.378, 0.622]
    """
    params = {} if params is None else params
    arguments.check_qkv(q, k, v, cache)
    batch, length, heads, head_dim = q.shape
    arguments.check_params(scheme, params, heads, head_dim)
    checks.flag("causal", causal)
    checks.flag("broadcast_dropout", broadcast_dropout)
    checks.flag("return_weights", return_weights)
    checks.choice("implementation", implementation, backends.IMPLEMENTATIONS)
    seeds = arguments.dropout_seeds(dropout_rate, dropout_key, batch, broadcast_dropout)
    slots = functools.partial(jnp.arange, stop=k.shape[1], dtype=jnp.int32)
    seen = k.shape[1] if cache is None else cache.capacity
    given = _Given(
        arguments.places(
            "q", slots(k.shape[1] - length), q_positions, q_segment_ids, batch, scheme
        ),
        arguments.places("kv", slots(0), kv_positions, kv_segment_ids, batch, scheme),
        arguments.mask(mask, (batch, heads, length, seen)),
        arguments.edges(edges, scheme, batch, length, seen),
        None if seeds is None else seeds.by_head(1 if broadcast_dropout else heads),
        arguments.bias(bias, (batch, heads, length, seen)),
        arguments.layer_inputs(q_inputs, kv_inputs, q, k, scheme),
    )
    if sequence_axis is not None:
        needing_all_keys = {"mask": given.mask, "edges": given.edges, "cache": cache}
        needing_all_keys["bias"] = given.bias
        needing_all_keys["return_weights"] = return_weights or None
        arguments.check_sequence_axis(sequence_axis, q, k, needing_all_keys)
    attend = functools.partial(
        _attend,
        scheme=scheme,
        scale=arguments.scale(scale, head_dim),
        causal=bool(causal),
        dropout_rate=dropout_rate,
        return_weights=bool(return_weights),
        precision=precision,
        implementation=implementation,
        sequence_axis=sequence_axis,
    )

    def out_specs() -> tuple[Any, ...]:
        b, n, h, _ = meshes.spec(q)
        weights = PartitionSpec(b, h, n, None) if return_weights else None
        # The cache keeps its sharding, so that a loop can carry it.
        of_cache = jax.tree.map(meshes.spec, cache)
        if cache is not None and not cache.kept:
            of_cache = of_cache.replace(kept=PartitionSpec(b))
        return meshes.spec(q), weights, of_cache

    out, *extras = meshes.with_auto_axes(attend, (q, k, v, params, given, cache), out_specs)
    extras = [x for x in extras if x is not None]
    return (out, *extras) if extras else out


class _Given(NamedTuple):
    """The caller's arrays about pairs: without defaults, and without the cached keys."""

    queries: Places
    keys: Places
    mask: jax.Array | None
    edges: Any
    dropout_seeds: jax.Array | None
    bias: jax.Array | None
    inputs: tuple[Any, Any]
    """Of the layer, for the queries and for the keys."""


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    params: Params,
    given: _Given,
    cache: Cache | None,
    *,
    scheme: Scheme,
    scale: float,
    causal: bool,
    dropout_rate: float,
    return_weights: bool,
    precision: jax.lax.PrecisionLike,
    implementation: str,
    sequence_axis: str | None,
) -> tuple[jax.Array, jax.Array | None, Cache | None]:
    dtype = jnp.result_type(q, k, v)
    terms = scheme.terms(params, q.shape[2], scale)
    # Under `jit` a bad value cannot raise. Each of these says which queries [#b, #q] have none.
    valid = [*given.queries.valid, *given.keys.valid]

    shift_invariant = all(part.shift_invariant for part in scheme.parts)
    queries, keys = with_defaults(given.queries, given.keys, cache, shift_invariant)
    ordered = queries, keys
    queries, keys = jax.tree.map(jnp.asarray, (queries, keys))
    q, k = jnp.asarray(q, wide(dtype)), jnp.asarray(k, dtype)
    q_inputs, kv_inputs = given.inputs
    if queries.segment_ids is not None and keys.segment_ids is not None:
        q, q_inputs = blank((q, q_inputs), queries.segment_ids != 0)
        k, v, kv_inputs = blank((k, v, kv_inputs), keys.segment_ids != 0)
    queries = queries.replace(derived=token_terms.derive(scheme, params, q, q_inputs))
    keys = keys.replace(derived=token_terms.derive(scheme, params, k, kv_inputs))
    k = token_terms.rotate(scheme, k, keys)
    if cache is not None:
        assert keys.segment_ids is not None
        queries = queries.replace(slots=queries.slots + cache.index)
        kept = {"coordinates": keys.coordinates, "derived": keys.derived}
        cache = cache.append(k, v, keys.positions, keys.segment_ids, **kept)
        k, v, keys = cache.keys, cache.values, Places.of_cache(cache)
        valid.append((cache.index <= cache.capacity).reshape(1, 1))
    if given.mask is not None:
        q = blank(q, given.mask.any((1, 3)))
        k, v = blank((k, v), given.mask.any((1, 2)))

    pairs = Pairs(
        *_spread(queries.slots[None], keys.slots[None]),
        *_spread(queries.positions, keys.positions),
        Visibility(causal, *_spread(queries.segment_ids, keys.segment_ids), given.mask),
        None if given.edges is None else jnp.asarray(given.edges, jnp.int32)[:, None],
        given.dropout_seeds,
        dropout_rate,
        consecutive=False,
        in_shards=sequence_axis is not None,
        window=terms.window,
    )
    if not (queries.consecutive and keys.consecutive):
        valid.append(arguments.check_offsets(queries.positions, keys.positions)[:, None])
    factor = token_terms.query_factor(scheme, params, pairs)
    q = q if factor is None else q * factor
    by_part = token_terms.gather(scheme, params, terms, (q, k), (queries, keys), scale)
    terms = sum(by_part.values(), Terms())
    valid += arguments.check_terms(terms, given.edges, q, v)
    if given.bias is not None:
        terms += Terms(pair_scores=(PairScore(jnp.positive, (given.bias,)),))
    inputs = AttentionInputs(
        *_scaled_queries(q, queries, scheme, terms, scale, dtype),
        k.astype(dtype),
        v.astype(dtype),
        terms,
        pairs,
        precision,
        return_weights,
    )

    def by_backend(inputs: AttentionInputs) -> Attended:
        inputs = token_terms.fold(far_keys.as_score(inputs), factor)
        consecutive = cache is None and _slots_serve(inputs, *ordered)
        if isinstance(consecutive, jax.core.Tracer):
            rows = consecutive.reshape(-1, 1, 1, 1)
            inputs = inputs.replace(pairs=inputs.pairs.replace(consecutive_rows=rows))
        elif np.all(consecutive):
            inputs = inputs.with_slot_offsets()
        backends.check(implementation, inputs, by_part)
        if sequence_axis is not None:
            return ring.attend(implementation, inputs, sequence_axis)
        return backends.attend(implementation, meshes.vary_alike(inputs))

    def split(inputs: AttentionInputs) -> Attended:
        return far_keys.attend(meshes.vary_alike(inputs))

    splits = cache is None and far_keys.can_split(implementation, inputs) and _consecutive(*ordered)
    if isinstance(splits, jax.core.Tracer):
        out, _, weights = jax.lax.cond(splits.all(), split, by_backend, inputs)
    else:
        out, _, weights = (split if np.all(splits) else by_backend)(inputs)
    for per_query in valid:
        out = checks.poison(out, per_query[:, :, None, None])
        if weights is not None:
            weights = checks.poison(weights, per_query[:, None, :, None])
    return out.astype(dtype), weights, cache


def _slots_serve(inputs: AttentionInputs, queries: Places, keys: Places) -> Any:
    """Whether the terms may take their offsets from the slots: for all rows, or for each."""
    clips = [tables.clip for tables in inputs.terms.tables]
    reads_offsets = inputs.terms.slopes is not None or any(clips) or inputs.pairs.window
    return not reads_offsets or _consecutive(queries, keys)


def _consecutive(queries: Places, keys: Places) -> Any:
    return (queries.consecutive and keys.consecutive) or consecutive_rows(queries, keys)


def _spread(of_queries: Any, of_keys: Any) -> tuple[Any, Any]:
    """Gives arrays [b, n] the axes of the logits."""
    if of_keys is None:
        return None, None
    return of_queries[:, None, :, None], of_keys[:, None, None, :]


def _scaled_queries(
    q: jax.Array, places: Places, scheme: Scheme, terms: Terms, scale: Any, dtype: Any
) -> tuple[jax.Array, jax.Array | None]:
    """Returns `AttentionInputs.q` and `.plain_q`."""
    plain = (scale * q).astype(dtype)
    if terms.query_bias is None and not overrides(scheme, "rotate"):
        return plain, None
    biased = q if terms.query_bias is None else q + terms.query_bias
    return (scale * token_terms.rotate(scheme, biased, places)).astype(dtype), plain
