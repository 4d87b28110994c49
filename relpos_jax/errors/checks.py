"""Checks of arguments, with errors that name the argument, its value and the remedy."""

import importlib.util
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


def installed(user: str, extra: str, *modules: str) -> None:
    """Checks for modules that come with one of the package's extras."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(
                f"{user} needs {module}, which is not installed. Install relpos-jax with its "
                f"extra: in a checkout, pip install '.[{extra}]'."
            )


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


def within(name: str, values: Any, first: int, last: int, remedy: str) -> jax.Array:
    """Checks the range of integers, which JAX itself would clamp or wrap.

    Under `jit` the values are unknown and nothing can be raised. So this also returns where they
    are in range, and the caller passes that to `poison`.
    """
    if not isinstance(values, jax.core.Tracer):
        values = np.asarray(values)
        wrong = values[(values < first) | (values > last)]
        if wrong.size:
            raise InputError(f"{name} holds {wrong[0]}, outside {first} to {last}; {remedy}.")
        return jnp.ones(values.shape, bool)
    # A bound that the type cannot hold would wrap too.
    bounds = jnp.iinfo(values.dtype)
    return (values >= max(first, bounds.min)) & (values <= min(last, bounds.max))


def indices(name: str, values: Any, size: int, remedy: str) -> jax.Array:
    """Checks, as `within` does, that `values` index a table of `size` rows."""
    return within(name, values, 0, size - 1, remedy)


def int32(name: str, values: Any) -> tuple[jax.Array, jax.Array | None]:
    """Returns `values` as int32 and, if `jit` hides some that may not fit, where they do."""
    fits = None
    if not np.can_cast(values.dtype, np.int32) and jnp.issubdtype(values.dtype, jnp.integer):
        remedy = "subtract an origin, or count in a larger unit"
        fits = within(name, values, -(2**31), 2**31 - 1, remedy)
    return jnp.asarray(values, jnp.int32), fits if isinstance(values, jax.core.Tracer) else None


def holds(valid: Any, message: str) -> None:
    """Raises unless all of `valid` is true, or `jit` hides it: the caller must then `poison`."""
    if not isinstance(valid, jax.core.Tracer) and not np.all(valid):
        raise InputError(message)


def poison(x: jax.Array, valid: jax.Array) -> jax.Array:
    """Makes `x` and its gradient NaN where it is not valid, so that a fault under `jit` shows."""
    return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)


def rows(name: str, table: jax.Array, index: Any, remedy: str) -> jax.Array:
    """Returns `table[index]`, with an index out of range refused or, under `jit`, giving NaN."""
    index = jnp.where(indices(name, index, len(table), remedy), jnp.asarray(index, jnp.int32), -1)
    return jnp.asarray(table).at[index].get(mode="fill", wrap_negative_indices=False)
