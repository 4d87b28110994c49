"""Lets the core ignore how its arrays are spread over devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def around(arrays: Any) -> list[AbstractMesh]:
    """The mesh in force, if any, and then those of the arrays."""
    types = [jax.typeof(x) for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in types)]
    return [mesh for mesh in meshes if not mesh.empty]


def spec(x: jax.Array) -> PartitionSpec:
    """The Explicit axes that split each axis of `x`."""
    return jax.typeof(x).sharding.spec


def rows_and_heads_per_device(q: jax.Array) -> int:
    """Of q [b, n, h, d], if the devices of the mesh share them out as far as they divide."""
    mesh, count = next(iter(around(q)), jax.sharding.get_abstract_mesh()), q.shape[0] * q.shape[2]
    # The shapes inside a `shard_map` are a device's already.
    devices = math.prod(n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
    return count // math.gcd(count, devices)


def if_all(
    rows: jax.Array, then: Callable[[Any], Any], otherwise: Callable[[Any], Any], x: Any
) -> Any:
    """`lax.cond` on all the rows. For a GPU, the compiler would gather that one's results."""
    return jax.lax.switch((~rows).sum(dtype=jnp.int32), [then, otherwise], x)


def with_auto_axes(
    function: Callable[..., Any], arrays: Sequence[Any], out_specs: Callable[[], Any]
) -> Any:
    """Calls `function(*arrays)` with any Explicit axes left to the compiler.

    Gathers, tiles and repeated heads would otherwise each have to name their result's sharding.
    """
    mesh = next((mesh for mesh in around(arrays) if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arrays)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), out_specs())
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(
        *arrays
    )


def vary_alike(tree: Tree, kind: Any = jnp.floating) -> Tree:
    """In a `shard_map`, marks arrays of a kind as differing between devices wherever any does.

    Loops need that of their carries, and it sums a shared table's gradient over the devices.
    """

    def varying(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))

    def vary(x: jax.Array) -> jax.Array:
        if not jnp.issubdtype(jnp.result_type(x), kind):
            return x
        return jax.lax.pcast(x, tuple(axes - varying(x)), to="varying")

    return jax.tree.map(vary, tree) if axes else tree


def on_each_device(function: Callable[[Tree], Any], operands: Tree, mesh: Any = None) -> Any:
    """Calls `function` on each device's batch rows, on whatever mesh the operands live.

    The compiler cannot partition a kernel by itself. The first operand has all the rows. One
    whose batch axis has size 1 is shared by all rows, and goes to every device.
    """
    first, mesh = jax.tree.leaves(operands)[0], next(iter(around(operands)), mesh)
    operands = vary_alike(operands, jnp.number)
    if mesh is None or mesh.are_all_axes_manual:
        return function(operands)

    # An explicit axis says whether it splits the batch. An automatic one is used if it can be.
    named = spec(first)[0] or ()
    axes = [named] if isinstance(named, str) else list(named)
    rows = len(first)
    for axis in (*axes, *mesh.auto_axes):
        if rows % mesh.shape[axis] == 0:
            rows //= mesh.shape[axis]
            axes += [axis] * (axis not in axes)

    def split(x: jax.Array, over: Any) -> PartitionSpec:
        return PartitionSpec(over if over and len(x) > 1 else None)

    if mesh.explicit_axes:
        operands = jax.tree.map(
            lambda x: jax.sharding.reshard(x, NamedSharding(mesh, split(x, named))), operands
        )
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(jax.tree.map(lambda x: split(x, tuple(axes)), operands),),
        out_specs=split(first, tuple(axes)),
        axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
        check_vma=False,
    )(operands)
