"""Checks of the arguments of `attention`."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.core.cache import Cache
from relpos_jax.core.dropout import DropoutSeeds, row_keys
from relpos_jax.core.places import Places
from relpos_jax.core.positions import Consecutive, kind_of, reads
from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.per_layer import PerLayer
from relpos_jax.schemes.terms import Terms
from relpos_jax.schemes.times import Times


def check_qkv(q: Any, k: Any, v: Any, cache: Cache | None) -> None:
    checks.array("q", q, jnp.floating, batch=None, length=None, heads=None, head_dim=None)
    batch, queries, heads, head_dim = q.shape
    checks.array("k", k, jnp.floating, batch=batch, length=None, heads=None, head_dim=head_dim)
    _, keys, kv_heads, _ = k.shape
    checks.array("v", v, jnp.floating, batch=batch, length=keys, heads=kv_heads, head_dim=None)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if 0 in x.shape:
            raise InputError(f"{name} has shape {x.shape}; no axis may be empty.")
    if heads % kv_heads:
        raise InputError(f"k has {kv_heads} heads; that must divide the {heads} heads of q.")
    if cache is None:
        return
    if not isinstance(cache, Cache):
        raise InputError(f"cache is a {type(cache).__name__}; make one with rp.Cache.empty.")
    if queries > keys:
        raise InputError(
            f"q has {queries} tokens and k {keys}; a cache needs a key for each query."
        )
    for name, old, new in (("cache.keys", cache.keys, k), ("cache.values", cache.values, v)):
        axes = {"capacity": None, "heads": kv_heads, "head_dim": new.shape[-1]}
        checks.array(name, old, jnp.floating, batch=batch, **axes)


def places(
    side: str, slots: jax.Array, positions: Any, segment_ids: Any, batch: int, scheme: Scheme
) -> Places:
    """One row of positions or segment ids may serve the whole batch."""
    if kind_of(positions):
        coordinates, fits = check_coordinates(
            f"{side}_positions", positions, batch, len(slots), scheme
        )
        counted = places(side, slots, None, segment_ids, batch, scheme)
        return counted.replace(coordinates=coordinates, valid=counted.valid + fits)
    consecutive = positions is None or isinstance(positions, Consecutive)
    positions = positions.positions if isinstance(positions, Consecutive) else positions
    checked, valid = [], []
    for name, value in ((f"{side}_positions", positions), (f"{side}_segment_ids", segment_ids)):
        if value is not None:
            rows = 1 if getattr(value, "shape", ())[:1] == (1,) else batch
            checks.array(name, value, jnp.integer, batch=rows, length=len(slots))
            narrow, kept = checks.int32(name, value)
            # Numbers in NumPy are known even under `jit`, for as long as they stay there.
            value = value.astype(np.int32) if isinstance(value, np.ndarray) else narrow
            valid += [] if kept is None else [kept.all(1, keepdims=True)]
        checked.append(value)
    return Places(slots, checked[0], checked[1], consecutive, tuple(valid))


def check_coordinates(
    name: str, value: Any, batch: int, length: int, scheme: Scheme
) -> tuple[Any, tuple[jax.Array, ...]]:
    """Checks real positions, or those with several axes. Under `jit`, also returns valid rows."""
    kind, rows = kind_of(value), 1 if value.shape[:1] == (1,) else batch
    if not reads(scheme, value):
        got, readers = (
            ("real numbers", "RoPE or ALiBi")
            if kind == "real"
            else ("several axes", "AxialRoPE or GridShaw")
        )
        raise InputError(
            f"{name} has {got}, which {scheme!r} does not read; give integers [batch, length], or "
            f"use {readers}."
        )
    if kind == "axes":
        checks.array(name, value, jnp.integer, batch=rows, length=length, axes=None)
        value, fits = checks.int32(name, value)
        return jnp.asarray(value), () if fits is None else (fits.all((1, 2))[:, None],)
    value = value if isinstance(value, Times) else Times.of(value)
    checks.array(name, value.whole, jnp.integer, batch=rows, length=length)
    return value, ()


def layer_inputs(of_q: Any, of_kv: Any, q: Any, k: Any, scheme: Scheme) -> tuple[Any, Any]:
    """Returns the inputs of the queries and of the keys, if the scheme reads them."""
    if not any(part.needs_inputs for part in scheme.parts):
        return None, None
    if of_kv is None or (of_q is None and q.shape[1] > k.shape[1]):
        raise InputError(
            f"{scheme!r} needs the layer's input; give kv_inputs [batch, k, features] and, unless "
            "the queries are the last keys, q_inputs."
        )
    checks.array("kv_inputs", of_kv, jnp.floating, batch=len(k), length=k.shape[1], features=None)
    of_q = of_kv[:, -q.shape[1] :] if of_q is None else of_q
    checks.array("q_inputs", of_q, jnp.floating, batch=len(q), length=q.shape[1], features=None)
    return of_q, of_kv


def check_terms(terms: Terms, edges: Any, q: jax.Array, v: jax.Array) -> list[jax.Array]:
    """Checks what the tables ask of the other arguments. Under `jit`, returns the valid queries."""
    if v.shape[-1] != q.shape[-1] and any(t.values is not None for t in terms.tables):
        raise InputError(
            f"v has head_dim {v.shape[-1]}; a value table needs that of q, {q.shape[-1]}."
        )
    counts = [tables.num_labels for tables in terms.tables if tables.clip is None]
    if counts and edges is None:
        raise InputError("The scheme has tables for edges; give its class `needs_edges = True`.")
    return [checks.indices("edges", edges, count, "raise num_labels").all(-1) for count in counts]


def check_offsets(*positions: Any) -> jax.Array:
    """Refuses positions whose offsets would overflow. Under `jit`, returns the rows that fit."""
    xp: Any = jnp if any(isinstance(x, jax.core.Tracer) for x in positions) else np
    rows = [xp.asarray(x).astype(np.int32) for x in positions]
    highest = functools.reduce(xp.maximum, [x.max(1) for x in rows])
    lowest = functools.reduce(xp.minimum, [x.min(1) for x in rows])
    fits = highest - lowest >= 0  # The difference wraps.
    if xp is np and not fits.all():
        raise InputError(
            f"The positions run from {lowest.min()} to {highest.max()}, but an offset must be "
            "under 2**31; count in a larger unit."
        )
    return fits


def check_sequence_axis(axis: Any, q: Any, k: Any, needing_all_keys: dict[str, Any]) -> None:
    mesh = jax.sharding.get_abstract_mesh()
    if axis not in mesh.axis_names:
        found = f"the mesh has the axes {mesh.axis_names}" if mesh.axis_names else "no mesh is set"
        raise InputError(
            f"sequence_axis is {axis!r}, but {found}; give jax.set_mesh a mesh with that axis."
        )
    if axis in mesh.manual_axes:
        raise InputError(
            f"sequence_axis {axis!r} is already split by a shard_map or pmap; call attention "
            "outside that, on the whole arrays."
        )
    for name, x in (("q", q), ("k", k)):
        if x.shape[1] % mesh.shape[axis]:
            raise InputError(
                f"{name} has {x.shape[1]} tokens, which the {mesh.shape[axis]} devices of "
                f"sequence_axis {axis!r} cannot share equally; pad it, with segment id 0."
            )
    for name, value in needing_all_keys.items():
        if value is not None:
            raise InputError(
                f"sequence_axis cannot be used with {name}, which spans all the keys; leave out "
                "one of the two. Causal order and segment ids do work."
            )


def mask(value: Any, shape: tuple[int, int, int, int]) -> jax.Array | None:
    if value is None:
        return None
    try:
        value = jnp.asarray(value)
    except (TypeError, ValueError):
        raise InputError(f"mask is {value!r:.60}; give an array of booleans.") from None
    if value.dtype != bool:
        raise InputError(f"mask has dtype {value.dtype}; give booleans, True where a key is seen.")
    return _like_logits("mask", value, shape)


def bias(value: Any, shape: tuple[int, int, int, int]) -> jax.Array | None:
    if value is None:
        return None
    if not jnp.issubdtype(getattr(value, "dtype", bool), jnp.floating):
        raise InputError(f"bias is {value!r:.60}; give an array of floats, or booleans as `mask`.")
    return _like_logits("bias", jnp.asarray(value), shape)


def _like_logits(name: str, value: jax.Array, shape: tuple[int, int, int, int]) -> jax.Array:
    padded = (1,) * (4 - value.ndim) + value.shape
    if len(padded) > 4 or any(n not in (1, full) for n, full in zip(padded, shape, strict=True)):
        raise InputError(
            f"{name} has shape {value.shape}; it must broadcast to [batch, heads, q, k] = {shape}."
        )
    return value.reshape(padded)


def edges(value: Any, scheme: Scheme, batch: int, queries: int, keys: int) -> jax.Array | None:
    """Returns the edges if the scheme reads them. Others ignore them, so schemes can be swapped."""
    if not any(part.needs_edges for part in scheme.parts):
        return None
    if value is None:
        raise InputError(
            "The graph scheme needs `edges`: an integer label per pair, [batch, q, k]."
        )
    rows = 1 if getattr(value, "shape", ())[:1] == (1,) else batch
    checks.array("edges", value, jnp.integer, batch=rows, q=queries, k=keys)
    # Left as they are: labels in NumPy can be checked even under `jit`.
    return value


def scale(value: Any, head_dim: int) -> Any:
    if value is None:
        return head_dim**-0.5
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
        raise InputError(f"scale is {value!r:.60}; give one number.")
    return value


def dropout_seeds(rate: float, key: Any, batch: int, broadcast: bool) -> DropoutSeeds | None:
    checks.rate("dropout_rate", rate)
    if rate and key is None:
        raise InputError(f"dropout_rate is {rate} with no dropout_key; give a key, or a rate of 0.")
    if not rate or isinstance(key, DropoutSeeds):
        return key if rate else None
    name = (
        "dropout_key, which broadcast_dropout uses for every row," if broadcast else "dropout_key"
    )
    return DropoutSeeds.from_keys(row_keys(key, 1 if broadcast else batch, name))


def check_params(scheme: Any, params: Params, heads: int, head_dim: int) -> None:
    if not isinstance(scheme, Scheme):
        raise InputError(f"scheme is {scheme!r}; give a scheme, such as rp.Shaw(clip=16).")
    if isinstance(scheme, PerLayer):
        raise InputError("scheme is a PerLayer, which only a model takes; give its for_layer(i).")
    wanted, got = _init_shapes(scheme, heads, head_dim), _shapes(params)
    if got != wanted:
        raise InputError(
            f"params has the shapes {got}, but {scheme!r} needs {wanted}; make them with "
            f"scheme.init(key, num_heads={heads}, head_dim={head_dim})."
        )


@functools.lru_cache(maxsize=256)
def _init_shapes(scheme: Scheme, heads: int, head_dim: int) -> dict[str, tuple[int, ...]]:
    return _shapes(jax.eval_shape(lambda: scheme.init(jax.random.key(0), heads, head_dim)))


def _shapes(params: Params) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): jnp.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(params)
    }
