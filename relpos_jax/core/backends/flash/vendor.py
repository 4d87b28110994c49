"""Takes a vendor's kernel apart into its two passes, which JAX offers only as one function.

A flash kernel saves its output and its log-sum-exp for the backward pass. So both are among the
leaves of the pullback that `jax.vjp` returns, where they can be read, and replaced.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from relpos_jax.errors import RunError

Arrays = tuple[Array, ...]


def run_pass(
    attend: Callable[..., Array], of_queries: Arrays, of_keys: Arrays, integers: Arrays
) -> tuple[Arrays, Arrays]:
    """One pass of `attend(q, k, v, *integers)`, as `Kernel.run` has it, in the kernel's layout."""
    qkv = of_queries[0], *of_keys
    out, pullback = jax.vjp(lambda *qkv: attend(*qkv, *integers), *qkv)
    leaves, tree = jax.tree.flatten(pullback)
    at_out, at_log_sum_exp = _places(leaves, qkv, out)
    if len(of_queries) == 1:
        return (out, leaves[at_log_sum_exp]), ()
    # Now nothing reads the results of the forward pass above, and the compiler drops it.
    _, leaves[at_out], leaves[at_log_sum_exp], d_out = of_queries
    dq, dk, dv = jax.tree.unflatten(tree, leaves)(d_out)
    return (dq,), (dk, dv)


def _places(leaves: list[Array], qkv: Arrays, out: Array) -> tuple[int, int]:
    """Finds the output and the log-sum-exp, and makes sure that nothing else was computed."""
    saved = {
        place: x
        for place, x in enumerate(leaves)
        if jnp.issubdtype(x.dtype, jnp.floating) and x.size and not any(x is y for y in qkv)
    }
    outputs = [place for place, x in saved.items() if x is out]
    sums = [
        place
        for place, x in saved.items()
        if x.dtype == jnp.float32 and sorted(x.shape) == sorted(out.shape[:3])
    ]
    if (len(saved), len(outputs), len(sums)) != (2, 1, 1):
        raise RunError(
            f"In JAX {jax.__version__}, the flash kernel saves "
            f"{[jax.typeof(x) for x in saved.values()]} for its backward pass, and not just its "
            "output and log-sum-exp. Its gradients could be wrong. Use an earlier JAX, or "
            "implementation='blockwise'."
        )
    return outputs[0], sums[0]


def folding_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, the new axis joins the batch. JAX's rule for cuDNN needs all arrays mapped."""
    folding = jax.custom_batching.custom_vmap(function)

    @folding.def_vmap
    def rule(size: int, is_mapped: Any, *arrays: Any) -> tuple[Any, Any]:
        def fold(x: Array, is_mapped: bool) -> Array:
            return jax.lax.collapse(x if is_mapped else jax.lax.broadcast(x, [size]), 0, 2)

        results = folding(*jax.tree.map(fold, arrays, tuple(is_mapped)))
        unfolded = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)
        return unfolded, jax.tree.map(lambda _: True, results)

    return folding
