"""What the fused kernels have in common."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from relpos_jax.core.meshes import vary_alike
from relpos_jax.core.visibility import Visibility
from relpos_jax.schemes.terms import Tables, Terms

Operands = TypeVar("Operands")


def dot(spec: str, x: Array, y: Array, precision: Any = "highest") -> Array:
    """An einsum of two matrices, multiplied in the dtype of `y` and summed in float32."""
    left, right = spec.split("->")[0].split(",")
    (shared,) = set(left) & set(right)
    axes = ((left.index(shared),), (right.index(shared),)), ((), ())
    precision = precision if y.dtype == jnp.float32 else "default"
    return jax.lax.dot_general(x.astype(y.dtype), y, axes, precision, jnp.float32)


def tables_of(terms: Terms) -> Tables:
    """The tables that go by offset, which arrive merged; or else one label with no table."""
    (tables,) = terms.tables or (Tables(clip=(0, 0)),)
    return tables


def segment_ids(visibility: Visibility, queries: int, keys: int, block: int) -> list[Any]:
    """The ids [#b, n] of both sides, or None. Keys that will be padded need ids, to hide that."""
    given = jax.tree.leaves((visibility.q_segment_ids, visibility.kv_segment_ids))
    if given:
        return [x.astype(jnp.int32).reshape(len(x), -1) for x in given]
    return [jnp.ones((1, n), jnp.int32) if keys % block else None for n in (queries, keys)]


def sum_groups(gradient: Array, like: Array, axis: int) -> Array:
    """Sums a gradient for each query head over the heads that share one of `like`."""
    shape = (*gradient.shape[:axis], like.shape[axis], -1, *gradient.shape[axis + 1 :])
    return gradient.reshape(shape).sum(axis + 1).astype(like.dtype)


def on_each_device(
    function: Callable[[Operands], Any], operands: Operands, mesh: Any = None
) -> Any:
    """Calls `function` on each device's batch rows, on whatever mesh the operands live.

    The compiler cannot partition a kernel by itself. The first operand has all the rows. One
    whose batch axis has size 1 is shared by all rows, and goes to every device.
    """
    types = [jax.typeof(x) for x in jax.tree.leaves(operands)]

    operands = vary_alike(operands, np.number)
    meshes = [jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in types)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), mesh)
    if mesh is None or mesh.are_all_axes_manual:
        return function(operands)

    # An explicit axis says whether it splits the batch. An automatic one is used if it can be.
    named = types[0].sharding.spec[0] or ()
    axes = [named] if isinstance(named, str) else list(named)
    rows = types[0].shape[0]
    for axis in (*axes, *mesh.auto_axes):
        if rows % mesh.shape[axis] == 0:
            rows //= mesh.shape[axis]
            axes += [axis] * (axis not in axes)

    def split(x: Array, over: Any) -> PartitionSpec:
        return PartitionSpec(over if over and len(x) > 1 else None)

    if mesh.explicit_axes:
        operands = jax.tree.map(
            lambda x: jax.sharding.reshard(x, jax.NamedSharding(mesh, split(x, named))), operands
        )
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(jax.tree.map(lambda x: split(x, tuple(axes)), operands),),
        out_specs=split(jax.tree.leaves(operands)[0], tuple(axes)),
        axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
        check_vma=False,
    )(operands)
