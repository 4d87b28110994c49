"""Data and sequence parallelism. Every move between the host and the devices happens here.

Outside this module, arrays have no device axis and no filler rows, and every host holds the whole
of each NumPy array.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import jax_utils
from jax.experimental import multihost_utils
from jax.extend.core import Jaxpr, subjaxprs
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from relpos_jax.errors import InputError
from relpos_jax.models import SEQUENCE_AXIS
from relpos_jax.tasks.base import Params, Task

AXIS = "data"


class Jit:
    """One program for the global batch, which the compiler spreads over the devices.

    Each group of `sequence_shards` neighbouring devices has the same rows, and shares their length.
    """

    def __init__(self, devices: Sequence[jax.Device], sequence_shards: int = 1) -> None:
        self.devices = list(devices)
        self.groups, spare = divmod(len(self.devices), sequence_shards)
        if spare:
            raise InputError(
                f"train.sequence_shards is {sequence_shards}, but there are {len(self.devices)} "
                "devices. Give a divisor of their number."
            )
        self.mesh = Mesh(np.array(self.devices), (AXIS,))
        if sequence_shards > 1:
            self.mesh = Mesh(self.mesh.devices.reshape(self.groups, -1), (AXIS, SEQUENCE_AXIS))
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        self.by_rows = NamedSharding(self.mesh, PartitionSpec(AXIS))

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `step(sum_over_devices, state, carry, ...)`, and donates state and carry."""
        return jax.jit(
            functools.partial(self._on_mesh, step),
            out_shardings=(self.whole, self.by_rows, self.whole),
            donate_argnums=(0, 1),
        )

    def _on_mesh(self, step: Callable[..., Any], *args: Any) -> Any:
        whole_step = functools.partial(step, lambda sums: sums)
        if SEQUENCE_AXIS not in self.mesh.shape:
            return whole_step(*args)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            jitted = jax.jit(whole_step, inline=True)
            if not _communicates_along_length(jitted.trace(*args).jaxpr.jaxpr):
                raise InputError(
                    "train.sequence_shards is above 1, but this task's loss splits no length, so "
                    "devices would repeat each other's work. Set it to 1, or use a model of "
                    "rp.models, or give attention sequence_axis=rp.models.SEQUENCE_AXIS."
                )
            return jitted(*args)

    def shardings(self, state: Any) -> Any:
        """Returns where each array of the training state lives."""
        return jax.tree.map(lambda _: self.whole, state)

    def create(self, init: Any, key: jax.Array) -> Any:
        """Returns the state that the jitted `init` makes, not yet placed."""
        return init(key)

    def place(self, state: Any) -> Any:
        """Puts the training state on the devices."""
        return self.replicate(state)

    def replicate(self, tree: Any) -> Any:
        """Places a copy of `tree` on every device."""
        return _put(tree, self.whole)

    def unreplicate(self, tree: Any) -> Any:
        """Undoes `place` and `replicate`, leaving the arrays on the devices."""
        return tree

    def split(self, tree: Any, parts: int = 1) -> Any:
        """Spreads the rows over the devices, with zero rows added to give each `parts` parts."""
        return _put(_pad(tree, self.groups * parts), self.by_rows)

    def join(self, tree: Any, rows: int) -> Any:
        """Undoes `split`, giving NumPy arrays."""
        return jax.tree.map(lambda x: x[:rows], to_host(tree))


class Fsdp(Jit):
    """As `Jit`, but each device keeps only a slice of the parameters and the optimiser's state."""

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def sliced_step(*args: Any) -> Any:
            state, *others = self._on_mesh(step, *args)
            return jax.lax.with_sharding_constraint(state, self.shardings(state)), *others

        return jax.jit(
            sliced_step, out_shardings=(None, self.by_rows, self.whole), donate_argnums=(0, 1)
        )

    def shardings(self, state: Any) -> Any:
        """Cuts each array along its longest axis that divides evenly. Vectors are not worth it."""

        def sharding(x: Any) -> NamedSharding:
            even = [size for size in x.shape if size % len(self.devices) == 0]
            if x.ndim < 2 or not even:
                return self.whole
            spec = PartitionSpec(*[None] * x.shape.index(max(even)), self.mesh.axis_names)
            return NamedSharding(self.mesh, spec)

        return jax.tree.map(sharding, state)

    def create(self, init: Any, key: jax.Array) -> Any:
        # No device ever holds the whole state.
        return jax.jit(init, out_shardings=self.shardings(init.eval_shape(key)))(key)

    def place(self, state: Any) -> Any:
        return jax.tree.map(_put, state, self.shardings(state))


class Pmap(Jit):
    """One program per device, on arrays whose first axis is the device."""

    def __init__(self, devices: Sequence[jax.Device], sequence_shards: int = 1) -> None:
        if sequence_shards > 1:
            raise InputError(
                "train.parallel=pmap cannot serve train.sequence_shards. Set it to jit or fsdp."
            )
        super().__init__(devices)

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return jax.pmap(
            functools.partial(step, lambda sums: jax.lax.psum(sums, AXIS)),
            AXIS,
            devices=self.devices,
            donate_argnums=(0, 1),
        )

    def replicate(self, tree: Any) -> Any:
        count = len(self.devices)
        stacked = jax.tree.map(lambda x: np.broadcast_to(x, (count, *x.shape)), to_host(tree))
        return jax.device_put(stacked, self.by_rows)

    def unreplicate(self, tree: Any) -> Any:
        return jax_utils.unreplicate(tree)

    def split(self, tree: Any, parts: int = 1) -> Any:
        count = len(self.devices)
        padded = _pad(tree, count * parts)
        stacked = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), padded)
        return jax.device_put(stacked, self.by_rows)

    def join(self, tree: Any, rows: int) -> Any:
        return jax.tree.map(lambda x: np.concatenate(x)[:rows], to_host(tree))


PLACEMENTS = {"jit": Jit, "fsdp": Fsdp, "pmap": Pmap}


class RowParallel:
    """The `Parallel` that tasks evaluate with. It uses sharded `jit`, however the run trains."""

    def __init__(self, devices: Sequence[jax.Device], sequence_shards: int = 1) -> None:
        self.placement = Jit(devices, sequence_shards)
        self._compiled = functools.cache(self._compile)

    def for_task(self, task: Task) -> "RowParallel":
        """Splits lengths as training does, if the task's scoring and these devices allow it."""
        devices, shards = self.placement.devices, task.config.train.sequence_shards
        splits = task.scores_in_shards and shards > 1 and len(devices) % shards == 0
        return RowParallel(devices, shards) if splits else self

    def __call__(self, function: Callable[[Params, Any], Any]) -> Callable[[Params, Any], Any]:
        return self._compiled(function)

    def _compile(self, function: Callable[[Params, Any], Any]) -> Callable[[Params, Any], Any]:
        placement = self.placement

        def on_mesh(params: Params, batch: Any) -> Any:
            with jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh):
                return function(params, batch)

        jitted = jax.jit(on_mesh if SEQUENCE_AXIS in placement.mesh.shape else function)
        sizes: dict[Any, set[int]] = {}

        def call(params: Params, batch: Any) -> Any:
            rows = count_rows(batch)
            row_shape = tuple((x.shape[1:], x.dtype) for x in jax.tree.leaves(batch))
            seen = sizes.setdefault(row_shape, set())
            # Filling a short batch up to an earlier size is cheaper than compiling again.
            size = min((size for size in seen if size >= rows), default=rows)
            seen.add(size)
            outputs = jitted(placement.replicate(params), placement.split(_pad(batch, size)))
            return placement.join(outputs, rows)

        return call


def count_rows(tree: Any) -> int:
    """Returns the length of the first axis, which all arrays must share; 0 if there are none."""
    lengths = {len(x) for x in jax.tree.leaves(tree)}
    if len(lengths) > 1:
        shapes = jax.tree.map(np.shape, tree)
        raise ValueError(f"The arrays of a batch must share their first axis, but got {shapes}.")
    return max(lengths, default=0)


def to_host(tree: Any) -> Any:
    """Returns NumPy copies. On a CPU a mere view would stop the next step reusing the buffer."""

    def gather(x: Any) -> Any:
        is_here = not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated
        return x if is_here else multihost_utils.process_allgather(x, tiled=True)

    return jax.tree.map(np.array, jax.device_get(jax.tree.map(gather, tree)))


def _communicates_along_length(program: Jaxpr) -> bool:
    names = (equation.params.get("axis_name") for equation in program.eqns)
    return any(name in (SEQUENCE_AXIS, (SEQUENCE_AXIS,)) for name in names) or any(
        map(_communicates_along_length, subjaxprs(program))
    )


def _put(tree: Any, sharding: NamedSharding) -> Any:
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def put(x: Any) -> jax.Array:
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            return jax.device_put(x, sharding)
        # `device_put` would compare the hosts' values: a collective, and so unfit for a thread.
        whole = np.asarray(x)
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    return jax.tree.map(put, tree)


def _pad(tree: Any, multiple: int) -> Any:
    extra = -count_rows(tree) % multiple
    if not extra:
        return tree
    return jax.tree.map(lambda x: np.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)), tree)
