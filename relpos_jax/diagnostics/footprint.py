"""What a config's training step needs of each device, according to the TPU or GPU compiler."""

import functools
import itertools
import logging
import math
import os
import re
import tempfile
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import tasks
from relpos_jax.core.backends.report import recording
from relpos_jax.diagnostics import gpu_compiler, programs, tpu_compiler
from relpos_jax.errors import InputError
from relpos_jax.tasks.base import Batch, Task
from relpos_jax.training.devices import PLACEMENTS, count_rows
from relpos_jax.training.step import initial_state, train_step

logger = logging.getLogger(__name__)

_SAMPLED_STEPS = 1000
_REMEDY = (
    "Raise train.accumulate or train.sequence_shards, set model.remat=true or "
    "train.parallel=fsdp, or add devices."
)
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def report(config: ConfigDict, topology: str) -> str:
    """Compiles the step for each shape of batch, and describes its memory. Raises if too large."""
    if config.train.parallel == "pmap":
        raise InputError("--compile_for cannot compile pmap. Set train.parallel to jit or fsdp.")
    is_tpu = re.match(r"(tpu|v)\d(?!\d)", topology.lower())
    card = None if is_tpu else gpu_compiler.parse(topology)[0]
    mesh = gpu_compiler.gpu_mesh(topology) if card else tpu_compiler.tpu_mesh(topology)
    placement = PLACEMENTS[config.train.parallel](list(mesh.devices), config.train.sequence_shards)
    with tempfile.TemporaryDirectory() as folder:
        task = tasks.find(config.task)(config, epath.Path(folder))
        batches = _one_of_each_shape(task)
        state = jax.eval_shape(functools.partial(initial_state, task, config), jax.random.key(0))
        state = jax.tree.map(_outline, state, placement.shardings(state))
        step: Any = placement.compile(functools.partial(train_step, task, config))
        lines = [
            f"{sum(x.size for x in jax.tree.leaves(state.params)):,} parameters on {topology} "
            f"({len(placement.devices)} x {placement.devices[0].device_kind}), "
            f"train.parallel={config.train.parallel}. GiB on each device:",
            _line("parameters", _bytes(state.params)),
            _line("optimiser state", _bytes(state.optimizer)),
        ]
        for batch in batches:
            shapes = " and ".join(dict.fromkeys(str(x.shape) for x in batch.values()))
            logger.info("Compiling the step for batches of %s.", shapes)
            rows = np.zeros(count_rows(batch), np.int32)
            inputs = jax.tree.map(
                lambda x: _outline(
                    x, placement.by_rows, placement.groups * config.train.accumulate
                ),
                (task.initial_carry(), batch, rows),
            )
            with (
                jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh),
                recording("cuda" if card else "tpu") as calls,
            ):
                memory = _compile(step.lower(state, *inputs), topology).memory_analysis()
            # The outputs that are aliases take the place of the donated state.
            total = memory.argument_size_in_bytes + memory.output_size_in_bytes
            total += memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
            total -= memory.alias_size_in_bytes
            if card:
                _check_room(total, card, topology)
            lines += [
                f"With batches of {shapes}:",
                _line("temporaries", memory.temp_size_in_bytes),
                _line("in all", total),
                *(f"  Attention with {call}" for call in calls),
            ]
    return "\n".join([*lines, "The training step fits. It was compiled, and not run."])


def _one_of_each_shape(task: Task) -> list[Batch]:
    batches: Iterable[Batch] | None = task.sketch()
    if batches is None:
        steps = min(task.config.train.steps, _SAMPLED_STEPS)
        logger.info("Reading the data, to learn the shapes of the first %d batches.", steps)
        task.prepare()
        batches = itertools.islice(task.batches(0), steps)
    return list({tuple(x.shape for x in batch.values()): batch for batch in batches}.values())


def _outline(x: Any, sharding: Any, multiple: int = 1) -> jax.ShapeDtypeStruct:
    """Returns the shape of `x` on the devices, with filler rows up to a `multiple`."""
    shape = (x.shape[0] + -x.shape[0] % multiple, *x.shape[1:]) if x.shape else ()
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=sharding)


def _compile(lowered: Any, topology: str) -> Any:
    try:
        return programs.compile_lowered(lowered)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        said = re.sub(r"^RESOURCE_EXHAUSTED: ", "", str(error).strip().partition("\n")[0])
        raise InputError(
            f"The training step does not fit on {topology}. The compiler says: {said}\n{_REMEDY}"
        ) from error


def _check_room(needed: int, card: gpu_compiler.Card, topology: str) -> None:
    """Unlike the TPU compiler, the GPU compiler accepts a program that is too large to run."""
    share = float(next(filter(None, map(os.environ.get, _SHARE_VARIABLES)), 0.75))
    if needed > share * card.memory:
        raise InputError(
            f"The training step does not fit on {topology}. It needs {needed / 2**30:.2f} GiB on "
            f"each GPU, and JAX takes {share * card.memory / 2**30:.2f} GiB, which is {share:.0%} "
            f"of the card ({_SHARE_VARIABLES[0]} sets that share).\n{_REMEDY}"
        )


def _bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _line(name: str, size: int) -> str:
    return f"  {name:<16}{size / 2**30:6.2f}"
