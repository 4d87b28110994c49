"""Learning-rate schedules and optimisers, from `config.optimizer`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from relpos_jax.errors import InputError, checks
from relpos_jax.storage import trees


def peak_rate(config: ConfigDict) -> float:
    options = config.optimizer
    if options.schedule != "paper":
        return options.learning_rate
    # The peak of d^-0.5 * min(step^-0.5, step * warmup^-1.5), from Vaswani et al. 2017.
    return options.learning_rate * (config.model.features * max(options.warmup_steps, 1)) ** -0.5


def schedule(
    config: ConfigDict, peak: jax.Array | None = None
) -> Callable[[jax.typing.ArrayLike], jax.Array]:
    """Returns the learning rate as a function of the number of steps already taken."""
    options = config.optimizer
    warmup = max(options.warmup_steps, 1)
    # A decay reaches zero one step after the last, so that no step is wasted.
    decay_steps = max(config.train.steps + 1 - warmup, 1)
    decays = {
        "constant": optax.constant_schedule(1.0),
        "linear": optax.linear_schedule(1.0, 0.0, decay_steps),
        "cosine": optax.cosine_decay_schedule(1.0, decay_steps),
        "inverse_sqrt": lambda since: jnp.sqrt(warmup / (warmup + since)),
    }
    decays["paper"] = decays["inverse_sqrt"]
    checks.choice("optimizer.schedule", options.schedule, decays)
    decay, top = decays[options.schedule], peak_rate(config) if peak is None else peak

    def rate(taken: jax.typing.ArrayLike) -> jax.Array:
        step = jnp.asarray(taken) + 1
        return top * jnp.where(step < warmup, step / warmup, decay(step - warmup))

    return rate


def rescheduled(config: ConfigDict, history: list[dict[str, Any]]) -> list[int]:
    """Returns the steps at which a resume changed the length of a decay that had begun."""
    if config.optimizer.schedule not in ("linear", "cosine"):
        return []
    steps = (resume["step"] for resume in history if "train.steps" in resume["changes"])
    return [step for step in steps if step > config.optimizer.warmup_steps]


def optimizer(config: ConfigDict, peak: jax.Array | None = None) -> optax.GradientTransformation:
    """Returns clipping, the named optimiser, weight decay and the schedule, in that order."""
    options = config.optimizer
    adam = optax.scale_by_adam(options.beta1, options.beta2, options.epsilon)
    directions = {
        "adam": adam,
        "adamw": adam,
        # The parts of optax.adafactor, whose own weight decay would ignore the schedule.
        "adafactor": optax.chain(
            optax.scale_by_factored_rms(),
            optax.clip_by_block_rms(1.0),
            optax.scale_by_param_block_rms(),
        ),
    }
    checks.choice("optimizer.name", options.name, directions)
    checks.above("optimizer.position_rate_factor", options.position_rate_factor, 0)
    own = options.position_weight_decay
    own = options.weight_decay if own is None else own
    if not 0 <= own < math.inf:
        raise InputError(f"optimizer.position_weight_decay must be at least 0, but is {own}.")
    if options.name == "adam" and (decay := options.weight_decay or own):
        raise InputError(f"The weight decay is {decay}, but adam has none. Use adamw.")

    def decayed(path: jax.tree_util.KeyPath, update: jax.Array, x: jax.Array) -> jax.Array:
        is_of_scheme = bool({"position", "absolute"} & {*trees.name(path).split("/")})
        if (decay := own if is_of_scheme else options.weight_decay) and _decays(path, x):
            update = update + decay * x
        return update * options.position_rate_factor if is_of_scheme else update

    return optax.chain(
        optax.clip_by_global_norm(options.clip_norm) if options.clip_norm else optax.identity(),
        directions[options.name],
        # The mask, though full, is part of the state that checkpoints store.
        optax.masked(optax.stateless(functools.partial(jax.tree.map_with_path, decayed)), True),
        optax.scale_by_learning_rate(schedule(config, peak)),
    )


def _decays(path: jax.tree_util.KeyPath, x: jax.Array) -> bool:
    """Biases and norms do not, though those of attention have an axis for the heads."""
    *owners, name = trees.name(path).split("/")
    is_table = "position" in owners and name == "bias"  # with a row for each label, as T5's
    return x.ndim > 1 and (is_table or not name.endswith(("bias", "scale")))
