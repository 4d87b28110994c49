"""One training step, as a pure function that knows nothing of devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from relpos_jax.errors import InputError
from relpos_jax.storage.trees import name
from relpos_jax.tasks.base import Batch, Carry, Params, Task
from relpos_jax.training.optimizer import optimizer, schedule


class State(NamedTuple):
    """All that a step hands to the next, except the task's carry, which has rows."""

    step: jax.Array
    key: jax.Array  # as raw words, so that the state converts to NumPy
    params: Params
    optimizer: optax.OptState


class Metrics(NamedTuple):
    """What a step measured. `loss` is summed over the global batch, not yet divided by `weight`."""

    loss: Any
    weight: Any
    gradient_norm: Any
    learning_rate: Any


def initial_state(task: Task, config: ConfigDict, key: jax.Array) -> State:
    """Returns the state before the first step."""
    init_key, step_key = jax.random.split(key)
    params = task.init(init_key)
    trained = _trained(task, params)
    if not jax.tree.leaves(trained):
        raise InputError(f"{type(task).__name__} trains none of its parameters. Choose some.")
    step = jnp.zeros((), jnp.int32)
    return State(step, jax.random.key_data(step_key), params, optimizer(config).init(trained))


def train_step(
    task: Task,
    config: ConfigDict,
    sum_over_devices: Callable[[Any], Any],
    state: State,
    carry: Carry,
    batch: Batch,
    rows: jax.Array,
    peak: jax.Array | None = None,
) -> tuple[State, Carry, Metrics]:
    """Takes one step on some rows of the global batch, whose indices there are `rows`.

    Given the config's `peak_rate` as `peak`, one compiled program serves every learning rate.
    """
    step_key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, rows)
    trained = _trained(task, state.params)

    def sums(part: tuple[Batch, Carry, jax.Array]) -> tuple[Any, Carry]:
        def loss(trained: Params) -> tuple[jax.Array, tuple[jax.Array, Carry]]:
            total, weight, carry = task.loss(_completed(trained, state.params), *part)
            return total.astype(jnp.float32), (jnp.asarray(weight, jnp.float32), carry)

        (total, (weight, carry)), gradient = jax.value_and_grad(loss, has_aux=True)(trained)
        return (total, weight, gradient), carry

    totals, carry = _accumulate(sums, (batch, carry, keys), config.train.accumulate)
    # Divide only now: a mean of means would overweight the parts that have few tokens.
    loss, weight, gradient = sum_over_devices(totals)
    gradient = jax.tree.map(lambda x: (x / weight).astype(x.dtype), gradient)
    updates, moments = optimizer(config, peak).update(gradient, state.optimizer, trained)
    metrics = Metrics(loss, weight, optax.tree.norm(gradient), schedule(config, peak)(state.step))
    updates = _by_factor(lambda factor, x: x if factor == 1 else factor * x, task, updates)
    params = _completed(optax.apply_updates(trained, updates), state.params)
    return State(state.step + 1, state.key, params, moments), carry, metrics


def _by_factor(function: Callable[[float, jax.Array], Any], task: Task, params: Params) -> Params:
    """Maps `function` over each parameter's rate factor and array."""
    return jax.tree.map_with_path(lambda at, x: function(task.rate_factor(name(at)), x), params)


def _trained(task: Task, params: Params) -> Params:
    """Returns `params` with None in place of the frozen ones."""
    return _by_factor(lambda factor, x: x if factor else None, task, params)


def _completed(trained: Params, params: Params) -> Params:
    """Undoes `_trained`, taking the frozen parameters from `params`."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, trained)


def _accumulate(
    function: Callable[[Any], tuple[Any, Carry]], inputs: Any, parts: int
) -> tuple[Any, Carry]:
    """Calls `function` on each part of the rows in turn. Adds up its sums and joins its carries."""
    if parts == 1:
        return function(inputs)

    def add(totals: Any, part: Any) -> tuple[Any, Carry]:
        sums, carry = function(part)
        return optax.tree.add(totals, sums), carry

    # Part p takes rows p, p + parts, ..., so that every row stays on its device.
    split = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), inputs)
    shapes, _ = jax.eval_shape(function, jax.tree.map(lambda x: x[0], split))
    totals, carries = jax.lax.scan(add, optax.tree.zeros_like(shapes), split)
    return totals, jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), carries)
