"""Dense attention over many short rows, arranged for a CPU. The maths is that of `dense`.

Such attention is a long chain of small products and copies, each too brief to keep two cores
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
LEAST_LOGITS = 2**17
"""With fewer, the second chain costs more to compile than it saves."""


def suits(inputs: AttentionInputs) -> bool:
    (batch, queries, heads, _), keys = inputs.q.shape, inputs.k.shape[1]
    many = batch * heads * queries * keys >= LEAST_LOGITS
    short = 1 < queries <= LONGEST and keys <= LONGEST
    # Halving a batch that is split over devices would send rows between them.
    return many and short and batch > 3 and all(mesh.size <= 1 for mesh in meshes.around(inputs.q))


def attend(inputs: AttentionInputs) -> Attended:
    starts, results = sorted({0, len(inputs.q) // 2}), []
    arrays = {name: getattr(inputs, name) for name in ("q", "plain_q", "k", "v")}
    halves = {name: jnp.split(x, starts[1:]) for name, x in arrays.items() if x is not None}
    for i, start in enumerate(starts):
        half: dict[str, Any] = {name: parts[i] for name, parts in halves.items()}
        rows = Span(start, len(half["q"]))
        half["pairs"], half["extras"] = rows.take((inputs.pairs, inputs.extras), 0)
        results.append(dense.attend(_Half(**vars(inputs) | half)))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)


class _Half(AttentionInputs):
    def product(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """The same product, whose gradient for `b` transposes the cotangent by a copy.

        XLA would fold that transpose into the product, and then use a slower kernel for it.
        """
        product = super().product
        of_a, of_b, result = spec.replace("->", ",").split(",")
        shared = tuple(i for i, axis in enumerate(of_b) if b.shape[i] == 1 and axis in of_a)
        of_b = "".join(axis for i, axis in enumerate(of_b) if i not in shared)
        swapped = "".join(sorted(result, key=lambda axis: (axis not in of_b, axis not in of_a)))

        def by_b(tangent: jax.Array, out: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
            out = product(f"{of_b},{of_a}->{swapped}", tangent.squeeze(shared), a)
            return jnp.einsum(f"{swapped}->{result}", jax.lax.optimization_barrier(out))

        function = jax.custom_jvp(functools.partial(product, spec))
        function.defjvps(lambda tangent, out, a, b: product(spec, tangent, b), by_b)
        return function(a, b)
