"""Dense attention over many rows, arranged for a CPU. The maths is that of `dense`.

Over short rows it is a long chain of small products and copies, each too brief to keep two cores
busy. Two halves of the batch give XLA two chains to run side by side.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from relpos_jax.core import meshes
from relpos_jax.core.backends import dense
from relpos_jax.core.backends.spans import Span
from relpos_jax.core.inputs import Attended, AttentionInputs

LONGEST = 64
"""Longer rows are not halved."""

WIDEST = 32
"""Longer rows gain only if their heads are no wider than this."""

LEAST_LOGITS = 2**17
"""With fewer, all this costs more to compile than it saves."""


def suits(inputs: AttentionInputs) -> bool:
    (batch, queries, heads, width), keys = inputs.q.shape, inputs.k.shape[1]
    many = batch * heads * queries * keys >= LEAST_LOGITS and queries > 1 and batch > 3
    gains = _is_short(inputs) or width <= WIDEST
    # Halving a batch that is split over devices would send rows between them.
    return many and gains and all(mesh.size <= 1 for mesh in meshes.around(inputs.q))


def _is_short(inputs: AttentionInputs) -> bool:
    return max(inputs.q.shape[1], inputs.k.shape[1]) <= LONGEST


def attend(inputs: AttentionInputs) -> Attended:
    inputs = inputs.with_product_as_score()  # Scores can be halved.
    if not _is_short(inputs):
        return dense.attend(_OnCpu(**vars(inputs)))
    starts, results = sorted({0, len(inputs.q) // 2}), []
    arrays = {name: getattr(inputs, name) for name in ("q", "plain_q", "k", "v")}
    halves = {name: jnp.split(x, starts[1:]) for name, x in arrays.items() if x is not None}
    for i, start in enumerate(starts):
        half: dict[str, Any] = {name: parts[i] for name, parts in halves.items()}
        rows = Span(start, len(half["q"]))
        half["pairs"], half["extras"] = rows.take((inputs.pairs, inputs.extras), 0)
        results.append(dense.attend(_OnCpu(**vars(inputs) | half)))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)


class _OnCpu(AttentionInputs):
    def product(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """The same product, whose gradient for `b` transposes `a` or the cotangent by a copy.

        XLA would fold that transpose into the product, and then use a slower kernel for it.
        """
        product = super().product
        of_a, of_b, result = spec.replace("->", ",").split(",")
        shared = tuple(i for i, axis in enumerate(of_b) if b.shape[i] == 1 and axis in of_a)
        of_b = "".join(axis for i, axis in enumerate(of_b) if i not in shared)

        def order(axes: str, first: str, then: str) -> str:
            return "".join(sorted(axes, key=lambda axis: (axis not in first, axis not in then)))

        def copied(x: jax.Array, old: str, new: str) -> jax.Array:
            return jax.lax.optimization_barrier(jnp.einsum(f"{old}->{new}", x))

        def by_b(tangent: jax.Array, out: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
            tangent = tangent.squeeze(shared)
            if not _is_short(self) and a.size < out.size:
                left, right = order(of_a, of_b, result), order(of_b, of_a, result)
                a, tangent = copied(a, of_a, left), copied(tangent, of_b, right)
                return product(f"{left},{right}->{result}", a, tangent)
            swapped = order(result, of_b, of_a)
            out = jax.lax.optimization_barrier(product(f"{of_b},{of_a}->{swapped}", tangent, a))
            return jnp.einsum(f"{swapped}->{result}", out)

        function = jax.custom_jvp(functools.partial(product, spec))
        function.defjvps(lambda tangent, out, a, b: product(spec, tangent, b), by_b)
        return function(a, b)
