"""Matrix products with a wide result.

Letters in shapes: b batch, h head, q query, k key, d head width, r label.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Einsum = Callable[[str, jax.Array, jax.Array], jax.Array]


def wide(dtype: Any) -> jnp.dtype:
    """The type of logits, softmax and sums: never narrower than float32."""
    return jnp.promote_types(dtype, jnp.float32)


def by_default(precision: Any) -> contextlib.AbstractContextManager[Any]:
    """Gives `precision` to the products that name none, such as those in a scheme's own code."""
    if precision is None:
        return contextlib.nullcontext()
    if isinstance(precision, jax.lax.DotAlgorithmPreset):
        return jax.default_matmul_precision(precision.name)
    # A precision for each operand, or an algorithm, has no such name, and gets the highest.
    level = jax.lax.Precision("highest" if isinstance(precision, tuple) else precision)
    return jax.default_matmul_precision(level.name.lower())


def product(spec: str, a: jax.Array, b: jax.Array, dtype: Any, precision: Any) -> jax.Array:
    """An einsum whose operands are cast to `dtype` and whose result is wide.

    `b` may broadcast. The rows of the matrix product always come from `a`: `jnp.einsum` may swap
    the operands, and a CPU then spends more on transposing than on multiplying.
    """
    of_a, of_b, result = spec.replace("->", ",").split(",")
    sizes = dict(zip(of_a, a.shape, strict=True))
    unit = [i for i, axis in enumerate(of_b) if b.shape[i] == 1 < sizes.get(axis, 1)]
    of_b = "".join(axis for i, axis in enumerate(of_b) if i not in unit)
    order = [axis for axis in result if axis in of_a and axis in of_b]
    order += [axis for axis in of_a + of_b if axis in result and axis not in order]
    einsum = functools.partial(
        jnp.einsum,
        f"{of_a},{of_b}->{''.join(order)}",
        precision=precision,
        preferred_element_type=wide(dtype),
    )
    a, b = a.astype(dtype), b.astype(dtype).squeeze(tuple(unit))
    if a.dtype == wide(dtype):
        out = einsum(a, b)
    else:
        # XLA's CPU backend fails on some products that widen, so there the operands widen first.
        out = jax.lax.platform_dependent(
            a, b, cpu=lambda *xs: einsum(*(x.astype(wide(dtype)) for x in xs)), default=einsum
        )
    return out.transpose([order.index(axis) for axis in result])


def grouped(einsum: Einsum, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """`einsum`, where each head of `b` may serve a group of adjacent heads of `a`."""
    of_a, of_b, result = spec.replace("->", ",").split(",")
    axis, groups = of_a.index("h"), b.shape[of_b.index("h")]
    if groups in (1, a.shape[axis]):
        return einsum(spec, a, b)
    a = a.reshape(*a.shape[:axis], groups, -1, *a.shape[axis + 1 :])
    out = einsum(f"{of_a.replace('h', 'hg')},{of_b}->{result.replace('h', 'hg')}", a, b)
    return jax.lax.collapse(out, result.index("h"), result.index("h") + 2)
