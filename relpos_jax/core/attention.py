"""The entry point of the core: check the arguments, and then attend in four steps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.core import arguments, backends, eviction, folding, meshes, products, ring, sides
from relpos_jax.core.backends import report
from relpos_jax.core.cache import Cache
from relpos_jax.core.dropout import DropoutSeeds
from relpos_jax.core.hooks import Hooks
from relpos_jax.core.inputs import Attended, AttentionInputs, Pairs
from relpos_jax.core.positions import Consecutive, Counted
from relpos_jax.core.visibility import Visibility
from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.nope import NoPE
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms


def attention(
    q: Float[Array, "b q h d"],
    k: Float[Array, "b k kv_heads d"],
    v: Float[Array, "b k kv_heads d"],
    scheme: Scheme = NoPE(),  # noqa: B008
    params: Params | None = None,
    *,
    causal: bool = False,
    q_positions: Int[Array, "#b q"] | None = None,
    kv_positions: Int[Array, "#b k"] | Counted | None = None,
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
        scheme, params: a scheme and what its `init` returned. Absolute schemes are refused,
            since they act on a model's input.
        causal: a query sees no key that comes later in the array. Given positions play no part in
            this. With fewer queries than keys, the queries are the last ones.
        q_positions, kv_positions: by default the keys of each segment are at 0, 1, ..., without
            padding, and the queries are the last keys. They and their offsets must fit 32 bits.
            Some schemes also read real ones, or [batch, length, axes]. Positions that are
            consecutive in each segment keep the fast paths.
        q_segment_ids, kv_segment_ids: equal ids attend to each other. 0 is padding, which may hold
            anything, even NaN. In self-attention the keys' ids are enough. Give both in
            cross-attention, and for fewer queries than keys unless attention is causal.
        mask: True where a query sees a key. A query that sees none gives zeros.
        edges: the label of each pair, for `Graph`.
        scale: multiplies the products with q; by default head_dim ** -0.5.
        dropout_rate, dropout_key: drop attention weights, given one key or one per row. A key
            also tells a scheme that draws random numbers that this is training.
        broadcast_dropout: drops the same pairs in all rows and heads.
        cache: k and v are appended to it, and the queries attend to all that it holds. Positions
            carry on from the cached ones. `mask`, `bias` and `edges` span its capacity.
            Without those three, it never fills under a `Window` or `Chunks`.
        return_weights: also returns the weights [batch, heads, q, k], before dropout.
        precision: of the matrix products, the scheme's included.
        implementation: "auto", "dense", "dense_cpu", "blockwise", the flash kernels "cudnn" and
            "splash", or our own TPU kernel, "pallas" (also called "pallas_tpu").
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
    checks.flag("causal", causal)
    checks.flag("broadcast_dropout", broadcast_dropout)
    checks.flag("return_weights", return_weights)
    checks.choice("implementation", implementation, backends.IMPLEMENTATIONS)
    (batch, length, heads, head_dim), new = q.shape, k.shape[1]
    scheme = arguments.scheme(scheme, causal, cached=cache is not None)
    arguments.check_params(scheme, params, heads, head_dim)

    queries, q_fit = arguments.side("q", q, new, q_positions, q_segment_ids, scheme)
    keys, kv_fit = arguments.side("kv", k, new, kv_positions, kv_segment_ids, scheme)
    q_inputs, kv_inputs = arguments.layer_inputs(q_inputs, kv_inputs, q, k, scheme)
    seeds = arguments.dropout_seeds(dropout_rate, dropout_key, batch, broadcast_dropout)
    random_keys = arguments.random_keys(dropout_key, batch, scheme)
    queries = queries.replace(inputs=q_inputs, random_keys=random_keys)
    keys = keys.replace(inputs=kv_inputs, random_keys=random_keys)
    shape = (batch, heads, length, new if cache is None else cache.capacity)
    by_pair = {
        "mask": arguments.mask(mask, shape),
        "edges": arguments.edges(edges, scheme, batch, *shape[2:]),
        "bias": arguments.bias(bias, shape),
    }
    if sequence_axis is not None:
        others = {"cache": cache, "return_weights": return_weights or None}
        arguments.check_sequence_axis(sequence_axis, q, k, by_pair | others)
    by_pair["seeds"] = None if seeds is None else seeds.by_head(1 if broadcast_dropout else heads)
    attend = functools.partial(
        _attend,
        scheme=scheme,
        scale=arguments.scale(scale, head_dim),
        causal=bool(causal),
        promised=isinstance(kv_positions, Consecutive) and q_positions is None,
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

    arrays = params, queries, keys, v, cache, by_pair, q_fit + kv_fit
    with products.by_default(precision):
        out, *extras = meshes.with_auto_axes(attend, arrays, out_specs)
    extras = [x for x in extras if x is not None]
    return (out, *extras) if extras else out


def _attend(
    params: Params,
    queries: Side,
    keys: Side,
    v: jax.Array,
    cache: Cache | None,
    by_pair: dict[str, Any],
    valid: list[jax.Array],
    *,
    scheme: Scheme,
    scale: float,
    causal: bool,
    promised: bool,
    dropout_rate: float,
    return_weights: bool,
    precision: jax.lax.PrecisionLike,
    implementation: str,
    sequence_axis: str | None,
) -> tuple[jax.Array, jax.Array | None, Cache | None]:
    """Under `jit` a bad value cannot raise. So `valid` gathers which queries [#b, #q] have none."""
    hooks, mask = Hooks(scheme, params, queries.vectors.shape[2], scale), by_pair["mask"]
    dtype = jnp.result_type(queries.vectors, keys.vectors, v)
    is_given = not promised and any(x.positions is not None for x in (queries, keys))

    # 1. Prepare each side's tokens.
    queries = queries.replace(vectors=jnp.asarray(queries.vectors, products.wide(dtype)))
    keys = keys.replace(vectors=jnp.asarray(keys.vectors, dtype))
    queries, keys, consecutive = sides.with_defaults(
        queries, keys, cache, causal, promised, hooks.goes_by_offsets
    )
    queries, keys, v = sides.without_unused(queries, keys, v, mask, cached=cache is not None)
    q, queries, keys = hooks.prepare(queries, keys, cached=cache is not None)

    # 2. Cache the keys.
    if cache is not None:
        valid = valid + ([] if causal else eviction.starts_chunks(cache, keys, scheme))
        sight = eviction.sight_of(scheme, keys.coordinates, by_pair)
        cache, queries, complete = eviction.append(cache, queries, keys, v, *sight)
        keys, v = cache.side().replace(random_keys=keys.random_keys), cache.values
        keys, v = sides.without_hidden(keys, v, mask)
        valid = [*valid, complete]

    # 3. Get the terms.
    by_part = hooks.terms(queries, keys)
    terms = sum(by_part.values(), Terms())
    valid = valid + arguments.check_terms(terms, by_pair["edges"], queries.vectors, v)
    if is_given or cache is not None:
        valid.append(arguments.check_offsets(queries.positions, keys.positions)[:, None])
    pairs = _pairs(queries, keys, terms, by_pair, causal, dropout_rate)
    if (factor := hooks.query_factor(pairs)) is not None:
        # The factor goes by who is seen, which the terms say. They in turn may read the queries.
        q, queries = hooks.multiply(q, factor, queries)
        terms = sum(hooks.terms(queries, keys).values(), Terms())
    if by_pair["bias"] is not None:
        terms += Terms(pair_scores=(PairScore(jnp.positive, (by_pair["bias"],)),))

    # 4. Call a back end.
    inputs = AttentionInputs(
        (scale * q).astype(dtype),
        None if q is queries.vectors else (scale * queries.vectors).astype(dtype),
        keys.vectors.astype(dtype),
        v.astype(dtype),
        terms,
        pairs.replace(shards=jax.sharding.get_abstract_mesh().shape.get(sequence_axis, 0)),
        precision,
        return_weights,
    )
    inputs = folding.fold(inputs, factor)
    if cache is None:
        inputs = _by_slots_if_right(inputs, consecutive)
    backends.check(implementation, inputs, by_part, keys.segment_ids)
    report.note(implementation, scheme, inputs, sequence_axis)
    if sequence_axis is None:
        result = backends.attend(implementation, meshes.vary_alike(inputs))
    else:
        result = ring.attend(implementation, inputs, sequence_axis)
    out, _, weights = _normalised(result, terms)

    for per_query in valid:
        out = checks.poison(out, per_query[:, :, None, None])
        if weights is not None:
            weights = checks.poison(weights, per_query[:, None, :, None])
    return out.astype(dtype), weights, cache


def _pairs(
    queries: Side, keys: Side, terms: Terms, by_pair: dict[str, Any], causal: bool, rate: float
) -> Pairs:
    def spread(of_queries: Any, of_keys: Any) -> tuple[Any, Any]:
        """Gives arrays [b, n] the axes of the logits."""
        if of_keys is None:
            return None, None
        return jnp.asarray(of_queries)[:, None, :, None], jnp.asarray(of_keys)[:, None, None, :]

    ids, edges = spread(queries.segment_ids, keys.segment_ids), by_pair["edges"]
    rules = jax.lax.stop_gradient(terms.sees)
    return Pairs(
        *spread(queries.slots[None], keys.slots[None]),
        Visibility(causal, *ids, by_pair["mask"], terms._sides, rules),
        spread(queries.positions, keys.positions),
        edges=None if edges is None else jnp.asarray(edges, jnp.int32)[:, None],
        dropout_seeds=by_pair["seeds"],
        dropout_rate=rate,
    )


def _by_slots_if_right(inputs: AttentionInputs, consecutive: Any) -> AttentionInputs:
    """The fast paths take offsets from slots. If `jit` hides whether they may, both paths stay."""
    pairs = inputs.pairs
    reads_offsets = inputs.terms._reads_offsets or pairs.visibility.window is not None
    rows = consecutive if reads_offsets else True
    if isinstance(rows, jax.core.Tracer):
        return inputs.replace(pairs=pairs.replace(consecutive_rows=rows.reshape(-1, 1, 1, 1)))
    return inputs.with_slot_offsets() if np.all(rows) else inputs


def _normalised(result: Attended, terms: Terms) -> Attended:
    """Every back end takes a plain softmax. Its log-sum-exp turns that into the other two kinds."""
    if terms.sink is not None:
        return result.times(jax.nn.sigmoid(result.log_sum_exp - terms.sink[:, None]))
    if not all(scan.softmax for scan in terms.scans):
        return result.times(jnp.exp(result.log_sum_exp))
    return result
