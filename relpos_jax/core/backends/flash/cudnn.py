"""NVIDIA's flash kernel. It takes half precision, and rows that hold one sequence each."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int

from relpos_jax.core import meshes
from relpos_jax.core.backends.flash import vendor
from relpos_jax.core.backends.flash.kernel import Ids, Kernel, Shape
from relpos_jax.core.backends.flash.vendor import Arrays
from relpos_jax.core.inputs import AttentionInputs
from relpos_jax.core.visibility import HIDDEN, blank
from relpos_jax.errors import InputError

_LANES = 8
"""The width of a head must be a multiple of this."""


def check(inputs: AttentionInputs) -> None:
    """Raises unless this machine's cuDNN can train such heads."""
    width = max(inputs.k.shape[3], inputs.v.shape[3])
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    generations = {str(getattr(gpu, "compute_capability", "")).split(".")[0] for gpu in gpus}
    if generations & set("567"):
        raise InputError("it needs an A100 or later")
    if width > 128 and generations - {"9"}:  # JAX would let later ones fail in the backward pass.
        raise InputError(f"heads of width {width} need a Hopper GPU, such as the H100")
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        raise InputError("it needs JAX's default partitioner, Shardy")
    x = jax.ShapeDtypeStruct((1, 2, 1, width + -width % _LANES), jnp.bfloat16)
    try:
        jax.eval_shape(lambda x: _attend(Shape(), x, x, x), x)
    except RuntimeError as error:  # JAX checks the library and the width.
        raise InputError(str(error).rstrip(".")) from None


def unpacked_rows(ids: Int[Any, "... k"]) -> Bool[Any, "... 1"]:
    """The rows whose keys are one sequence, with any padding before and after it."""
    starts = (ids[..., 1:] != ids[..., :-1]) & (ids[..., 1:] != 0)
    return starts.sum(-1, keepdims=True) + (ids[..., :1] != 0) <= 1


def _run(of_queries: Arrays, of_keys: Arrays, ids: Ids | None, shape: Shape) -> tuple[Any, Any]:
    if ids is None:
        return _run_whole(of_queries, of_keys, (), shape)
    # cuDNN hides only the end of a row, so any padding in front of the keys is rolled there.
    is_key, rows = ids.keys != 0, ids.queries.shape[1]
    start, keys = is_key.argmax(1), jnp.maximum(is_key.sum(1), 1)
    q_start = start * shape.causal
    queries = jnp.minimum(rows - q_start, keys + (shape.window or rows) - 1)
    lengths = queries.astype(jnp.int32), keys.astype(jnp.int32)
    of_queries, of_keys = _run_whole(
        _roll(of_queries, q_start), _roll(of_keys, start), lengths, shape
    )

    # Beyond those lengths its results are undefined.
    sees = (ids.queries != 0) & (ids.queries == jnp.take_along_axis(ids.keys, start[:, None], 1))
    sees &= (jnp.arange(rows) - q_start[:, None]) % rows < queries[:, None]
    of_queries = blank(_roll(of_queries, -q_start), sees)
    if of_keys:
        return of_queries, blank(_roll(of_keys, -start), is_key)
    return (of_queries[0], jnp.where(sees[..., None], of_queries[1], HIDDEN)), ()


def _roll(arrays: Arrays, start: Array) -> Arrays:
    """Makes each row begin at its `start`."""

    def roll(row: Array, start: Array) -> Array:
        return row.at[(jnp.arange(len(row)) + start) % len(row)].get(mode="promise_in_bounds")

    return tuple(jax.vmap(roll)(x, start) for x in arrays)


def _run_whole(
    of_queries: Arrays, of_keys: Arrays, lengths: Arrays, shape: Shape
) -> tuple[Any, Any]:
    """JAX wants heads of one width, and has the log-sum-exp as [b, h, n]."""
    of_k, of_v = (x.shape[3] for x in of_keys)
    width = max(of_k, of_v) + -max(of_k, of_v) % _LANES

    def fitted(x: Array, width: int) -> Array:
        if x.ndim == 3:
            return x.swapaxes(1, 2)
        return jnp.pad(x[..., :width], [(0, 0)] * 3 + [(0, max(width - x.shape[3], 0))])

    run_pass = functools.partial(vendor.run_pass, functools.partial(_attend, shape))
    arrays = jax.tree.map(lambda x: fitted(x, width), (of_queries, of_keys))
    results = vendor.folding_vmap(functools.partial(_on_devices, run_pass, shape))(*arrays, lengths)
    widths = ((of_k,), (of_k, of_v)) if results[1] else ((of_v, 0), ())
    return jax.tree.map(fitted, results, widths)


def _attend(shape: Shape, q: Array, k: Array, v: Array, *lengths: Array) -> Array:
    queries, keys = lengths or (None, None)
    return jax.nn.dot_product_attention(
        *(q, k, v),
        scale=1.0,
        is_causal=shape.causal,
        local_window_size=None if shape.window is None else (shape.window - 1, 0),
        query_seq_lengths=queries,
        key_value_seq_lengths=keys,
        implementation="cudnn",
    )


def _on_devices(function: Callable[..., Any], shape: Shape, *arrays: Any) -> Any:
    """Splits the rows and the heads as the compiler has split the queries', and gathers the rest.

    JAX's own rule raises where the length is split, or the keys are not split like the queries.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:  # There the compiler takes no such rule.
        return meshes.on_each_device(lambda arrays: function(*arrays), arrays)
    key_heads = arrays[1][0].shape[2]

    def untagged(*arrays: Any) -> Any:
        return function(*arrays[:-1])

    def partition(mesh: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        rows, _, heads, _ = getattr(operands[0][0].sharding, "spec", [None] * 4)
        if key_heads % _devices(mesh, heads):
            heads = None
        if operands[0][0].shape[0] % _devices(mesh, rows):
            rows = None
        specs = {4: (rows, None, heads), 3: (rows, heads), 1: (rows,)}

        def split(x: Any) -> Any:  # A program without a mesh splits nothing.
            return x.sharding if mesh.empty else NamedSharding(mesh, PartitionSpec(*specs[x.ndim]))

        return mesh, untagged, *jax.tree.map(split, (results, operands))

    def rule(mesh: Any, operands: Any, results: Any) -> str:
        def axes(index: int, x: Any) -> str:
            heads = "g" if x.rank == 4 and x.shape[2] == key_heads != arrays[0][0].shape[2] else "h"
            return {4: f"b n{index} {heads} d{index}", 3: f"b h n{index}", 1: "b"}[x.rank]

        named = [axes(*x) for x in enumerate([*operands, *results])]
        return f"{', '.join(named[: len(operands)])} -> {', '.join(named[len(operands) :])}"

    splitting = custom_partitioning(untagged)
    splitting.def_partition(partition, sharding_rule=rule)
    # JAX's cache of compiled programs knows `function` at most by its address. Without this tag,
    # it could hand over the program of another window.
    return splitting(*arrays, jnp.full(len(arrays[0][0]), shape.window or -shape.causal, jnp.int32))


def _devices(mesh: Any, axes: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))


KERNEL = Kernel(_run, multiple=lambda length: 2, least_block=32)
