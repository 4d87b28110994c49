"""What the Linen and NNX layers share: everything between their projections.

The layers follow Flax, whose arrays have any number of batch axes, whose masks may be numbers and
whose cache is a few named variables. This module translates all that for `attention`.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from relpos_jax.core import meshes
from relpos_jax.core.attention import attention
from relpos_jax.core.backends import IMPLEMENTATIONS
from relpos_jax.core.cache import Cache
from relpos_jax.core.positions import kind_of
from relpos_jax.errors import InputError, checks
from relpos_jax.layers import masks
from relpos_jax.schemes.base import Params, Scheme, overrides
from relpos_jax.schemes.per_layer import PerLayer
from relpos_jax.schemes.times import Times

Heads = Float[Array, "*batch n h d"]

CACHE = ("cached_key", "cached_value", "cached_positions", "cached_segment_ids", "cache_index")
"""The variables that hold the fields of a `Cache`, in order. Three of the names are Flax's."""

KEPT = "cached_for_scheme"
"""The variable for `Cache.kept`, which the first step adds if the scheme needs it."""


@dataclasses.dataclass(frozen=True)
class Positioning:
    """The constructor arguments that the layers add to Flax's."""

    scheme: Scheme
    borrow: bool
    implementation: str
    sequence_axis: str | None

    def __post_init__(self) -> None:
        if not isinstance(self.scheme, Scheme):
            raise InputError(f"position is {self.scheme!r}; give a scheme, such as rp.Shaw(16).")
        if isinstance(self.scheme, PerLayer):
            raise InputError("position is a PerLayer; give each layer its for_layer(i).")
        if (outside := self.scheme.select(lambda part: not part.in_attention)).parts:
            raise InputError(
                f"position has {outside!r}, which acts on a model's input and would do nothing in "
                "an attention layer. Leave it out here, and either use a model of rp.models or "
                "call its `embed` or `reposition` where you embed the tokens."
            )
        if self.borrow and not self.borrowed:
            raise InputError(
                f"borrow_position is True, but {self.scheme!r} has nothing to borrow; "
                "give the scheme share_layers=True."
            )
        checks.choice("implementation", self.implementation, IMPLEMENTATIONS)

    @property
    def borrowed(self) -> set[str]:
        return {part.name for part in self.scheme.parts if self.borrow and part.share_layers}

    @property
    def _owned(self) -> Scheme:
        return self.scheme.select(lambda part: part.name not in self.borrowed)

    def init(self, key: jax.Array, num_heads: int, head_dim: int, dtype: Any) -> dict[str, Any]:
        """Returns the layer's own parameters, under the name of each scheme."""
        return jax.tree.map(lambda x: x.astype(dtype), self._owned.init(key, num_heads, head_dim))

    def has_params(self, num_heads: int, head_dim: int) -> bool:
        return bool(
            jax.eval_shape(lambda: self._owned.init(jax.random.key(0), num_heads, head_dim))
        )

    def join(self, owned: Params, lent: Params | None) -> Params:
        if lent is not None and not self.borrow:
            raise InputError(
                "position_params is given to a layer that has its own; "
                "construct it with borrow_position=True."
            )
        if set(lent or {}) != self.borrowed:
            raise InputError(
                f"position_params has the keys {sorted(lent or {})}, but this layer borrows "
                f"{sorted(self.borrowed)}; give {{scheme.name: scheme.init(...)}}."
            )
        return {**owned, **(lent or {})}


def refuse_hooks(**is_set: bool) -> None:
    for name in filter(is_set.get, is_set):
        raise InputError(
            f"{name} is set, but this layer computes attention itself and cannot call it; "
            "leave it out, and choose a kernel with `implementation`."
        )


def head_sizes(qkv_features: int, num_heads: int, num_kv_heads: int | None) -> tuple[int, int]:
    """Returns the number of key heads and the width of a head."""
    checks.integer("num_heads", num_heads, 1)
    if qkv_features % num_heads:
        raise InputError(
            f"qkv_features is {qkv_features}; give a multiple of num_heads, {num_heads}."
        )
    if num_kv_heads is not None:
        divisors = [n for n in range(1, num_heads + 1) if num_heads % n == 0]
        checks.choice("num_kv_heads", num_kv_heads, divisors)
    return num_kv_heads or num_heads, qkv_features // num_heads


def read_call(
    q: Any, k: Any, v: Any, mask: Any, decode: bool, **per_token: tuple[Any, Any]
) -> tuple[tuple[Any, Any, Any], Any, dict[str, Any]]:
    """Returns a layer's three inputs, its mask, and its keywords for `attention`.

    `per_token` has `positions` and `segment_ids`, each for the queries and for the keys.
    """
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
    keywords: dict[str, Any] = {}
    for name, (of_q, of_kv) in per_token.items():
        if of_kv is None and k is q:
            of_kv = of_q
        # That the queries are the last keys would be silently wrong between two sequences.
        if (of_q is None) != (of_kv is None):
            raise InputError(
                f"Only one of {name} and kv_{name} is given. Give {name} for the queries and, if "
                f"inputs_k is given, kv_{name} for the keys."
            )
        keywords |= {f"q_{name}": of_q, f"kv_{name}": of_kv}
    if mask is not None:
        mask, q = masks.as_booleans(mask, q)
    q = masks.blank(q, keywords["q_segment_ids"], mask, -2)
    # A later step may see the keys that this one's mask hides.
    k, v = (
        masks.blank(x, keywords["kv_segment_ids"], None if decode else mask, -1) for x in (k, v)
    )
    return (q, k, v), mask, keywords | {"q_inputs": q, "kv_inputs": k}


def empty_cache(keys: Heads) -> dict[str, jax.Array]:
    """The variables of a cache with room for `keys`."""
    vectors = (jnp.zeros_like(keys) for _ in range(2))
    integers = (jnp.zeros(shape, jnp.int32) for shape in (keys.shape[:-2], keys.shape[:-2], ()))
    return dict(zip(CACHE, (*vectors, *integers), strict=True))


def attend(
    positioning: Positioning,
    params: Params,
    q: Heads,
    k: Heads,
    v: Heads,
    *,
    per_token: Mapping[str, Any],
    mask: Any,
    edges: Any,
    causal: bool,
    cache: Mapping[str, jax.Array] | None,
    return_weights: bool,
    **options: Any,
) -> tuple[Heads, jax.Array | None, dict[str, jax.Array]]:
    """Returns the output, the weights if asked for, and the cache variables that have changed."""
    batch = q.shape[:-3]

    def flatten(x: jax.Array) -> jax.Array:
        return x.reshape(math.prod(batch), *x.shape[len(batch) :]) if x.ndim else x

    def unflatten(x: jax.Array) -> jax.Array:
        return x.reshape(*batch, *x.shape[1:]) if x.ndim else x

    if per_token["q_positions"] is None and overrides(positioning.scheme, "reposition"):
        raise InputError(
            f"{positioning.scheme!r} changes the positions, which only a model of rp.models does "
            "for it; call its `reposition`, and give the result as `positions`."
        )
    if cache is not None:
        _check_step(cache["cached_key"], q, k)
        kept: Any = cache.get(KEPT, {})
        stored = [*(cache[name] for name in CACHE), flax.core.unfreeze(kept)]
    result = attention(
        flatten(q),
        flatten(k),
        flatten(v),
        positioning.scheme.select(),
        params,
        causal=causal or cache is not None,
        mask=_rows("mask", mask, batch, 3),
        edges=_rows("edges", edges, batch, 2),
        cache=None if cache is None else Cache(*jax.tree.map(flatten, stored)),
        return_weights=return_weights,
        implementation=positioning.implementation,
        sequence_axis=positioning.sequence_axis,
        **{name: _per_token(name, x, batch) for name, x in per_token.items()},
        **options,
    )
    out, *extras = jax.tree.map(unflatten, result if isinstance(result, tuple) else (result,))
    weights = extras.pop(0) if return_weights else None
    updates = dict(zip((*CACHE, KEPT), vars(extras[0]).values(), strict=True)) if extras else {}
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
    if name.endswith("positions") and kind_of(x) == "real":
        times = x if isinstance(x, Times) else Times.of(x)
        return jax.tree.map(lambda part: _rows(name, part, batch, 1), times)
    is_vector = not name.endswith("ids") and getattr(x, "ndim", 0) == len(batch) + 2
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
