"""Lets the core ignore how its arrays are spread over devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def explicit_mesh(arrays: Any) -> AbstractMesh | None:
    """The mesh in force, or else that of the arrays, if it has Explicit axes."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [
        jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)
    ]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def spec(x: jax.Array) -> PartitionSpec:
    """The Explicit axes that split each axis of `x`."""
    return jax.typeof(x).sharding.spec


def rows_and_heads_per_device(q: jax.Array) -> int:
    """Of q [b, n, h, d], if the devices of the mesh share them out as far as they divide."""
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(q).sharding.mesh
    mesh, count = next((x for x in meshes if not x.empty), meshes[0]), q.shape[0] * q.shape[2]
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
    mesh = explicit_mesh(arrays)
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
