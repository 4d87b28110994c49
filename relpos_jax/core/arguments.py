"""Checks of the arguments of `attention`."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.core.cache import Cache
from relpos_jax.core.dropout import DropoutSeeds, row_keys
from relpos_jax.core.positions import Counted, kind_of, reads
from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Params, Scheme, chunk_sizes
from relpos_jax.schemes.counting import namespace
from relpos_jax.schemes.per_layer import PerLayer
from relpos_jax.schemes.side import Side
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
    # A scheme may change the width of the keys.
    for name, old, width in (
        ("cache.keys", cache.keys, None),
        ("cache.values", cache.values, v.shape[3]),
    ):
        axes = {"capacity": None, "heads": kv_heads, "head_dim": width}
        checks.array(name, old, jnp.floating, batch=batch, **axes)


def side(
    name: str, vectors: Any, keys: int, positions: Any, segment_ids: Any, scheme: Scheme
) -> tuple[Side, list[jax.Array]]:
    """Also returns the rows [#b, 1] whose numbers fit int32, if `jit` hides them.

    One row of positions or segment ids may serve the whole batch.
    """
    (batch, length, *_), valid = vectors.shape, []

    def integers(name: str, value: Any, **axes: None) -> Any:
        if value is None:
            return None
        rows = 1 if getattr(value, "shape", ())[:1] == (1,) else batch
        checks.array(name, value, jnp.integer, batch=rows, length=length, **axes)
        narrow, fits = checks.int32(name, value)
        valid.extend([] if fits is None else [fits.reshape(rows, -1).all(1, keepdims=True)])
        # Numbers in NumPy are known even under `jit`, for as long as they stay there.
        return value.astype(np.int32) if isinstance(value, np.ndarray) else narrow

    coordinates = None
    whole = (positions is None or isinstance(positions, Counted)) and segment_ids is None
    slots = jnp.arange(keys - length, keys, dtype=jnp.int32)
    if isinstance(positions, Counted):
        positions = positions.positions
    elif kind := kind_of(positions):
        _check_is_read(f"{name}_positions", positions, scheme)
        axes = {"axes": None} if "axes" in kind else {}
        if "real" in kind:
            coordinates = positions if isinstance(positions, Times) else Times.of(positions)
            integers(f"{name}_positions", coordinates.whole, **axes)
        else:
            coordinates = integers(f"{name}_positions", positions, **axes)
        positions = None
    positions = integers(f"{name}_positions", positions)
    segment_ids = integers(f"{name}_segment_ids", segment_ids)
    return Side(vectors, positions, slots, segment_ids, whole=whole, coordinates=coordinates), valid


def _check_is_read(name: str, coordinates: Any, scheme: Scheme) -> None:
    got, remedy = {
        "real": ("real numbers", "give integers [batch, length], or use RoPE or ALiBi"),
        "axes": ("several axes", "give integers [batch, length], or use AxialRoPE or GridShaw"),
        "real axes": ("real numbers on several axes", "give integers, or use AxialRoPE"),
    }[str(kind_of(coordinates))]
    if not reads(scheme, coordinates):
        raise InputError(f"{name} has {got}, which {scheme!r} does not read; {remedy}.")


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
    unnormalised = sum(not scan.softmax for scan in terms.scans)
    if unnormalised > 1 or (unnormalised and terms.sink is not None):
        raise InputError(
            "One scheme of the sum does without the softmax, so there can be neither a sink nor a "
            "second such scheme; leave one out."
        )
    counts = [tables.num_labels for tables in terms.tables if tables.clip is None]
    if counts and edges is None:
        raise InputError("The scheme has tables for edges; give its class `needs_edges = True`.")
    return [checks.indices("edges", edges, count, "raise num_labels").all(-1) for count in counts]


def check_offsets(*positions: Any) -> jax.Array:
    """Refuses positions whose offsets would overflow. Under `jit`, returns the rows that fit."""
    xp = namespace(*positions)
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


def random_keys(key: Any, batch: int, scheme: Scheme) -> jax.Array | None:
    """A key for each row, for a scheme that draws in training. They differ from dropout's."""
    if key is None or not any(part.needs_key for part in scheme.parts):
        return None
    if not isinstance(key, DropoutSeeds):
        key = DropoutSeeds.from_keys(row_keys(key, batch, "dropout_key"))
    return jax.vmap(jax.random.key)(jnp.broadcast_to(key.seeds, batch))


def check_is_of_attention(name: str, scheme: Any) -> None:
    if not isinstance(scheme, Scheme):
        raise InputError(f"{name} is {scheme!r}; give a scheme, such as rp.Shaw(clip=16).")
    if isinstance(scheme, PerLayer):
        raise InputError(f"{name} is a PerLayer, which only a model takes; give its for_layer(i).")
    if (outside := scheme.select(lambda part: not part.in_attention)).parts:
        raise InputError(
            f"{name} has {outside!r}, which acts on a model's input and would do nothing in "
            "attention. Leave it out here, and either use a model of rp.models or call its "
            "`embed` or `reposition` where you embed the tokens."
        )


def scheme(scheme: Scheme, causal: bool, cached: bool) -> Scheme:
    """Returns the form of the scheme for this call."""
    check_is_of_attention("scheme", scheme)
    if not causal and (ordered := scheme.select(lambda part: part.needs_causal)).parts:
        raise InputError(
            f"scheme has {ordered!r}, which has a meaning only in causal attention; give "
            "causal=True or, in a model, keep it to the decoder."
        )
    if cached and not (causal or chunk_sizes(scheme)) and scheme.for_decoder() != scheme:
        raise InputError(f"causal is False with a cache, as in a prefix-LM. {two_forms(scheme)}")
    return scheme.for_decoder() if causal else scheme


def two_forms(scheme: Scheme) -> str:
    """Why a prefix-LM, which is causal in only some calls, cannot have this scheme."""
    return (
        f"{scheme!r} takes another form in causal calls, so training and decoding would disagree; "
        "give one form for both, as in T5Bias(bidirectional=True)."
    )


def check_params(scheme: Scheme, params: Params, heads: int, head_dim: int) -> None:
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
