"""The ways in which `RoPE` changes its frequencies for longer inputs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relpos_jax.errors import InputError, checks


def _ntk(rope: Any, plain: np.ndarray) -> np.ndarray:
    """The same as raising the base to base * factor^(width / (width - 2))."""
    return plain / rope.factor ** np.linspace(0, 1, len(plain))


def _yarn(rope: Any, plain: np.ndarray) -> np.ndarray:
    """Keeps the pairs that turn often within the training length, and slows those that don't."""
    fast, slow = (
        len(plain) * math.log(rope.train_length / (2 * math.pi * turns), rope.base)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    low, high = max(fast, 0), min(slow, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    return plain * (1 - slowed + slowed / rope.factor)


def _llama3(rope: Any, plain: np.ndarray) -> np.ndarray:
    turns = rope.train_length * plain / (2 * np.pi)
    slowed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1, 0])
    return plain * (1 - slowed + slowed / rope.factor)


SCALINGS: dict[str, Callable[[Any, np.ndarray], np.ndarray]] = {
    "none": lambda rope, plain: plain,
    "linear": lambda rope, plain: plain / rope.factor,
    "ntk": _ntk,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": lambda rope, plain: plain / (rope.long_factor if rope.long else rope.short_factor),
    "hope": lambda rope, plain: plain * (plain * rope.train_length >= 2 * np.pi),
}


def gain(rope: Any) -> float:
    """What multiplies the channels that turn."""
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.scaling == "longrope":
        return math.sqrt(1 + math.log(rope.factor, rope.train_length))
    return 0.1 * math.log(rope.factor) + 1 if rope.scaling == "yarn" else 1.0


def check(rope: Any) -> None:
    checks.choice("scaling", rope.scaling, SCALINGS)
    for name in ("factor", "beta_slow", "low_freq_factor"):
        checks.above(name, getattr(rope, name), 0)
    checks.above("beta_fast", rope.beta_fast, rope.beta_slow)
    checks.above("high_freq_factor", rope.high_freq_factor, rope.low_freq_factor)
    if rope.factor < 1:
        raise InputError(f"factor is {rope.factor!r}; give a number of at least 1.")
    if rope.scaling not in ("none", "linear", "ntk"):
        checks.integer("train_length", rope.train_length, 1 + (rope.scaling == "longrope"))
    if rope.attention_factor is not None:
        checks.above("attention_factor", rope.attention_factor, 0)
    if rope.scaling == "longrope" and not (rope.short_factor and rope.long_factor):
        raise InputError("scaling is 'longrope'; give a short_factor and a long_factor.")
    for divisor in rope.short_factor + rope.long_factor:
        checks.above("an entry of short_factor or long_factor", divisor, 0)
    for name, readers in {
        "factor": ("linear", "ntk", "yarn", "llama3", "longrope"),
        "attention_factor": ("yarn", "longrope"),
        "truncate": ("yarn",),
        **dict.fromkeys(("short_factor", "long_factor", "long"), ("longrope",)),
        "pair_frequencies": ("none", "linear"),
    }.items():
        if getattr(rope, name) != getattr(type(rope), name) and rope.scaling not in readers:
            raise InputError(
                f"{name} is {getattr(rope, name)!r}, but scaling is {rope.scaling!r}; choose a "
                f"scaling that reads it: {', '.join(readers)}."
            )
