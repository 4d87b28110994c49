"""What the Linen and NNX layers share: everything between their projections.

The layers follow Flax, whose arrays have any number of batch axes, whose masks may be numbers and
whose cache is a few named variables. This module translates all that for `attention`.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from relpos_jax.core import arguments, meshes
from relpos_jax.core.cache import Cache
from relpos_jax.core.positions import kind_of
from relpos_jax.errors import InputError
from relpos_jax.layers import masks, places
from relpos_jax.layers.positioning import Positioning
from relpos_jax.schemes.base import Params, overrides
from relpos_jax.schemes.times import Times

Heads = Float[Array, "*batch n h d"]

CACHE = (
    *("cached_key", "cached_value", "cached_positions", "cached_segment_ids"),
    *("cache_index", "cached_dropped"),
)
"""The variables that hold the fields of a `Cache`, in order. Three of the names are Flax's."""

KEPT = "cached_for_scheme"
"""The variable for `Cache.kept`, which the first step adds if the scheme needs it."""


class Call(NamedTuple):
    """The checked arguments of a call that concern its tokens."""

    inputs: tuple[Any, Any, Any]
    """Of the queries, the keys and the values."""
    mask: Any
    per_token: dict[str, Any]
    """Keywords of `attention`."""
    same: Any
    """Whether the keys are the queries' own tokens."""


def refuse_hooks(**is_set: bool) -> None:
    for name in filter(is_set.get, is_set):
        raise InputError(
            f"{name} is set, but this layer computes attention itself and cannot call it; "
            "leave it out, and choose a kernel with `implementation`."
        )


def read_call(
    q: Any, k: Any, v: Any, mask: Any, decode: bool, **per_token: tuple[Any, Any]
) -> Call:
    """`per_token` has `positions` and `segment_ids`, each for the queries and for the keys."""
    if k is None and v is not None:
        raise InputError("inputs_v is given without inputs_k; give both, or inputs_k alone.")
    k = q if k is None else k
    v = k if v is None else v
    for name, x in (("inputs_q", q), ("inputs_k", k), ("inputs_v", v)):
        if x.ndim < 2 or x.shape[:-2] != q.shape[:-2]:
            raise InputError(
                f"{name} has shape {x.shape}; it must be [batch..., length, features], with the "
                f"batch axes of inputs_q, {q.shape[:-2]}."
            )
    same = places.same_tokens(q, k)
    keywords: dict[str, Any] = {}
    for name, (of_q, of_kv) in per_token.items():
        if (of_q is None) != (of_kv is None):
            q = places.require(
                of_kv is None and same,
                q,
                f"Only one of {name} and kv_{name} is given. Give {name} for the queries and, "
                f"unless inputs_k is inputs_q, kv_{name} for the keys.",
            )
            of_q, of_kv = None, of_q  # In `attention`, the queries then have those of the keys.
        keywords |= {f"q_{name}": of_q, f"kv_{name}": of_kv}
    if mask is not None:
        mask, q = masks.as_booleans(mask, q)
    q = masks.blank(q, per_token["segment_ids"][0], mask, -2)
    # A later step may see the keys that this one's mask hides.
    k, v = (
        masks.blank(x, keywords["kv_segment_ids"], None if decode else mask, -1) for x in (k, v)
    )
    return Call((q, k, v), mask, keywords | {"q_inputs": q, "kv_inputs": k}, same)


def empty_cache(keys: Heads) -> dict[str, jax.Array]:
    """The variables of a cache with room for `keys`."""
    vectors = (jnp.zeros_like(keys) for _ in range(2))
    shapes = keys.shape[:-2], keys.shape[:-2], (), (*keys.shape[:-3], 2)
    integers = (jnp.zeros(shape, jnp.int32) for shape in shapes)
    return dict(zip(CACHE, (*vectors, *integers), strict=True))


def attend(
    positioning: Positioning,
    params: Params,
    q: Heads,
    k: Heads,
    v: Heads,
    call: Call,
    *,
    edges: Any,
    causal: bool | None,
    cache: Mapping[str, jax.Array] | None,
    **options: Any,
) -> tuple[Heads, jax.Array | None, dict[str, jax.Array]]:
    """Returns the output, the weights if asked for, and the cache variables that have changed."""
    batch = q.shape[:-3]

    def flatten(x: jax.Array) -> jax.Array:
        return x.reshape(math.prod(batch), *x.shape[len(batch) :]) if x.ndim else x

    def unflatten(x: jax.Array) -> jax.Array:
        return x.reshape(*batch, *x.shape[1:]) if x.ndim else x

    placed = any(call.per_token[f"{side}_positions"] is not None for side in ("q", "kv"))
    if not placed and overrides(positioning.scheme, "reposition"):
        raise InputError(
            f"{positioning.scheme!r} changes the positions, which only a model of rp.models does "
            "for it; call its `reposition`, and give the result as `positions`."
        )
    keywords: dict[str, Any] = {
        **{name: _per_token(name, x, batch) for name, x in call.per_token.items()},
        "causal": cache is not None if causal is None else causal,
        "mask": _rows("mask", call.mask, batch, 3),
        "edges": _rows("edges", edges, batch, 2),
        "cache": None,
    }
    if cache is not None:
        _check_step(cache["cached_key"], q, k)
        kept: Any = cache.get(KEPT, {})
        stored = [*(cache[name] for name in CACHE), flax.core.unfreeze(kept)]
        keywords["cache"] = Cache(*jax.tree.map(flatten, stored))
    q, k, v = map(flatten, (q, k, v))
    q = places.check_first_tokens(q, positioning.scheme, keywords)
    if not placed and places.matter(positioning.scheme, *q.shape[2:]):
        q, keywords = places.with_positions(q, k.shape[1], keywords, call.same)

    def under(causal: bool) -> Any:
        ordered: dict[str, Any] = keywords | {"causal": causal}
        return positioning.attend(params, q, k, v, **ordered, **options)

    # Flax says "causal" by a mask in training, and by `decode` afterwards. A scheme with a causal
    # form of its own, such as T5's, must take that form in both.
    scheme, mask = positioning.scheme, keywords["mask"]
    is_square = mask is not None and mask.shape[2:] == (q.shape[1],) * 2 == (k.shape[1],) * 2
    if causal is None and cache is None and is_square and scheme.for_decoder() != scheme:
        is_causal = ~jnp.triu(mask, 1).any((1, 2, 3))
        message = f"The mask is causal in part, as a prefix-LM's. {arguments.two_forms(scheme)}"
        q = places.require(~masks.is_partly_causal(mask)[:, None], q, message)
        result = meshes.if_all(is_causal, lambda _: under(True), lambda _: under(False), None)
    else:
        result = under(keywords["causal"])
    out, weights, filled = jax.tree.map(unflatten, result)
    updates = dict(zip((*CACHE, KEPT), vars(filled).values(), strict=True)) if filled else {}
    return out, weights, {name: x for name, x in updates.items() if jax.tree.leaves(x)}


def _check_step(cached: Heads, q: Heads, k: Heads) -> None:
    if q.shape[-3] != k.shape[-3]:
        raise InputError(
            f"decode is True with {q.shape[-3]} queries and {k.shape[-3]} keys, but the cache is "
            "for self-attention; use decode=False in cross-attention."
        )
    if cached.shape[:-3] != q.shape[:-3]:
        raise InputError(
            f"The cache has the batch axes {cached.shape[:-3]}, but inputs_q has {q.shape[:-3]}; "
            "create the cache for this batch."
        )


def _per_token(name: str, x: Any, batch: tuple[int, ...]) -> Any:
    """`_rows` for what has an entry for each token, which may be a vector."""
    is_vector = not name.endswith("ids") and len(getattr(x, "shape", ())) == len(batch) + 2
    if name.endswith("positions") and "real" in (kind_of(x) or ""):
        times = x if isinstance(x, Times) else Times.of(x)
        return jax.tree.map(lambda part: _rows(name, part, batch, 1 + is_vector), times)
    return _rows(name, x, batch, 1 + is_vector)


def _rows(name: str, x: Any, batch: tuple[int, ...], last_axes: int) -> Any:
    """Broadcasts the axes before the last `last_axes` to `batch`, and makes them one axis."""
    if x is None:
        return None
    x = x if hasattr(x, "shape") else np.asarray(x)
    shape = (1,) * (len(batch) + last_axes - x.ndim) + x.shape
    leading, last = shape[:-last_axes], shape[-last_axes:]
    if len(leading) > len(batch) or any(
        n not in (1, full) for n, full in zip(leading, batch, strict=True)
    ):
        raise InputError(
            f"{name} has shape {x.shape}; all but its last {last_axes} axes must broadcast to the "
            f"batch axes of inputs_q, {batch}."
        )
    if math.prod(leading) > 1 and leading != batch:
        x = jnp.broadcast_to(x, batch + last)
    return x.reshape(math.prod(x.shape[:-last_axes]), *last)


def output_sharding(x: Heads) -> NamedSharding | None:
    """A sum over heads that an Explicit axis splits must name its result's sharding."""
    *tokens, heads, width = meshes.spec(x)
    if heads is None and width is None:
        return None
    return NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec(*tokens, None))
