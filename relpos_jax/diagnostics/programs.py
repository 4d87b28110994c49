"""Compiles a function for a mesh, whose devices need not exist, and says what came out."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from relpos_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled program: its bytes of main memory on each chip, and its optimised HLO."""

    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    text: str = dataclasses.field(repr=False)


def compile_lowered(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "deviceless cuDNN compilation is not enabled" not in str(error):
            raise
        raise InputError(
            f"JAX {jax.__version__} cannot compile cuDNN's attention without a GPU. Use JAX 0.10.2 "
            "for this, or name another implementation, as with model.implementation=blockwise."
        ) from error


def describe(compiled: jax.stages.Compiled) -> Program:
    memory: Any = compiled.memory_analysis()
    return Program(
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        text=compiled.as_text() or "",
    )


def compile_for(
    function: Callable[..., Any], mesh: Mesh, *, replicated: Any, batch: Any
) -> Program:
    """Compiles `function(replicated, batch)` for a mesh from `tpu_mesh` or `gpu_mesh`.

    Both arguments are trees of arrays or `jax.ShapeDtypeStruct`s, of which only the shapes and
    dtypes are read. The leaves of `batch` are split over the chips along their first axis. For a
    TPU, a program that does not fit raises the compiler's own error, with the largest buffers.
    """

    def place(tree: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    for leaf in jax.tree.leaves(batch):
        if not leaf.shape or leaf.shape[0] % mesh.size:
            raise InputError(
                f"A batch array of shape {leaf.shape} cannot be split over {mesh.size} chips. "
                f"Make its first axis a multiple of {mesh.size}."
            )
    arguments = place(replicated, PartitionSpec()), place(batch, PartitionSpec("batch"))
    # From JAX 0.11, Pallas learns the kind of chip from the abstract mesh.
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return describe(compile_lowered(jax.jit(function).lower(*arguments)))
