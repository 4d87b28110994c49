"""Checks of arguments, with errors that name the argument, its value and the remedy."""

import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.errors import InputError


def integer(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}; give an integer of at least {minimum}.")


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} is {value!r}; give True or False.")


def flags(owner: Any, *names: str) -> None:
    """Checks fields that are True or False: `Shaw(4, 8)` must not pass for a clip of (4, 8)."""
    for name in names:
        flag(name, getattr(owner, name))


def above(name: str, value: Any, bound: float) -> None:
    if not _is_number(value) or not bound < value < np.inf:
        raise InputError(f"{name} is {value!r}; give a finite number above {bound}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def rate(name: str, value: float) -> None:
    if not _is_number(value) or not 0 <= value < 1:
        raise InputError(f"{name} is {value!r}; give a rate from 0 up to, but not including, 1.")


def choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise InputError(f"{name} is {value!r}; choose from {', '.join(map(str, choices))}.")


def array(name: str, value: Any, kind: Any, **axes: int | None) -> None:
    """Checks the type and shape of an array. An axis whose size is None may have any."""
    wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        raise InputError(f"{name} is a {type(value).__name__}; give an array of shape [{wanted}].")
    if not jnp.issubdtype(value.dtype, kind):
        raise InputError(f"{name} has dtype {value.dtype}; give an array of {kind.__name__} type.")
    if len(value.shape) != len(axes) or any(
        size not in (None, actual) for size, actual in zip(axes.values(), value.shape, strict=True)
    ):
        raise InputError(f"{name} has shape {tuple(value.shape)}; it must be [{wanted}].")


def indices(name: str, values: Any, size: int, remedy: str) -> jax.Array:
    """Checks that `values` index a table of `size` rows; JAX itself would clamp or wrap them.

    Under `jit` the values are unknown and nothing can be raised. So this also returns where they
    are in range, and the caller passes that to `poison`.
    """
    if not isinstance(values, jax.core.Tracer):
        known = np.asarray(values)
        wrong = known[(known < 0) | (known >= size)]
        if wrong.size:
            raise InputError(f"{name} holds {wrong[0]}, outside 0 to {size - 1}; {remedy}.")
    return jnp.asarray((values >= 0) & (values < size))


def poison(x: jax.Array, valid: jax.Array) -> jax.Array:
    """Makes `x` and its gradient NaN where it is not valid, so that a fault under `jit` shows."""
    return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)


def rows(name: str, table: jax.Array, index: Any, remedy: str) -> jax.Array:
    """Returns `table[index]`, with an index out of range refused or, under `jit`, giving NaN."""
    indices(name, index, len(table), remedy)
    return jnp.asarray(table).at[index].get(mode="fill", wrap_negative_indices=False)
