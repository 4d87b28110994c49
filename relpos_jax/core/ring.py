"""Attention over a length that is split between devices (ring attention; Liu et al. 2023).

Each device keeps its queries, while the shards of the keys travel round a ring. At every stop a
back end attends to one shard, and the results merge by their log-sum-exps. The backward pass sends
the shards round again with their gradients, since autodiff would keep every shard on every device.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from relpos_jax.core import backends
from relpos_jax.core.inputs import Attended, AttentionInputs
from relpos_jax.core.meshes import vary_alike
from relpos_jax.core.products import wide
from relpos_jax.core.visibility import FLOOR
from relpos_jax.errors import InputError

Arrays = dict[int, jax.Array]
"""Some of the arrays of the inputs, by their place among all."""

Attend = Callable[[Arrays], Attended]


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def attend(implementation: str, inputs: AttentionInputs, axis: str) -> Attended:
    """Splits both lengths over `axis` of the mesh in force, and leaves its other axes alone."""
    if inputs.extras.scans:
        raise InputError(
            "sequence_axis cannot be used with a scan along the keys, as in CoPE or StickBreaking, "
            "which needs them all on one device; leave out one of the two."
        )
    cuts, tree = jax.tree.flatten(_cuts(inputs))

    def at_one_stop(arrays: Arrays) -> Attended:
        leaves = [arrays[i] for i in sorted(arrays)]
        return backends.attend(implementation, jax.tree.unflatten(tree, leaves))

    def on_each_device(inputs: AttentionInputs) -> Attended:
        arrays = jax.tree.leaves(inputs)
        staying = {i: x for i, x in enumerate(arrays) if "k" not in cuts[i]}
        moving = {i: x for i, x in enumerate(arrays) if "k" in cuts[i]}
        (batch, length, heads, _), dtype = inputs.q.shape, wide(inputs.q.dtype)
        empty = Attended(
            jnp.zeros((batch, length, heads, inputs.v.shape[3]), dtype),
            jnp.full((batch, heads, length), FLOOR, dtype),
        )
        return _ring(at_one_stop, axis, empty, staying, moving)

    def spec(cut: str) -> PartitionSpec:
        return PartitionSpec(*(None if letter == "." else axis for letter in cut))

    return jax.shard_map(
        on_each_device,
        in_specs=(jax.tree.unflatten(tree, map(spec, cuts)),),
        out_specs=Attended._make((spec(".q"), spec("..q"), None)),
        axis_names={axis},
        check_vma=False,
    )(vary_alike(inputs, jnp.number))


def _cuts(inputs: AttentionInputs) -> Any:
    """Says of each array which axis is that of the queries (q) or of the keys (k), if any."""

    def of_pairs(x: jax.Array) -> str:
        return ".." + ("q" if x.shape[2] > 1 else ".") + ("k" if x.shape[3] > 1 else ".")

    cuts = jax.tree.map(lambda _: ".q", inputs)
    far = cuts.terms.product and cuts.terms.product.replace(keys=".k", positions=(".q", ".k"))
    pairs, extras = jax.tree.map(of_pairs, (inputs.pairs, inputs.extras))
    terms = jax.tree.map(lambda _: "", inputs.terms).replace(product=far)
    return cuts.replace(k=".k", v=".k", terms=terms, pairs=pairs, extras=extras)


def _pass_on(arrays: Arrays, axis: str) -> Arrays:
    size = jax.lax.axis_size(axis)
    return jax.lax.ppermute(arrays, axis, [(i, (i + 1) % size) for i in range(size)])


def _floats(arrays: Arrays) -> Arrays:
    return {i: x for i, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}


def _forward(
    attend: Attend, axis: str, empty: Attended, staying: Arrays, moving: Arrays
) -> tuple[Attended, Any]:
    def stop(_: Any, state: tuple[Attended, Arrays]) -> tuple[Attended, Arrays]:
        earlier, here = state
        return earlier.merge(attend(staying | here)), _pass_on(here, axis)

    whole, _ = jax.lax.fori_loop(0, jax.lax.axis_size(axis), stop, (empty, moving))
    return whole, (staying, moving, whole)


def _backward(attend: Attend, axis: str, saved: Any, d_whole: Attended) -> tuple[Any, ...]:
    staying, moving, whole = saved

    def stop(_: Any, state: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        sums, here = state
        part, pull = jax.vjp(lambda x: attend(staying | here | x), _floats(staying | here))
        # The gradient of out = the sum over parts of share * part.out.
        share = jnp.exp(part.log_sum_exp - whole.log_sum_exp)
        gain = ((part.out - whole.out) * d_whole.out).sum(-1).swapaxes(1, 2) + d_whole.log_sum_exp
        d_out = (share.swapaxes(1, 2)[..., None] * d_whole.out).astype(part.out.dtype)
        sums = jax.tree.map(jnp.add, sums, *pull(Attended(d_out, share * gain)))
        # After the last stop, this brings each shard's gradient home.
        return sums | _pass_on({i: sums[i] for i in _floats(here)}, axis), _pass_on(here, axis)

    zeros = {i: jnp.zeros_like(x, wide(x.dtype)) for i, x in _floats(staying | moving).items()}
    sums, _ = jax.lax.fori_loop(0, jax.lax.axis_size(axis), stop, (zeros, moving))

    def gradients(arrays: Arrays) -> dict[int, jax.Array | None]:
        return {i: sums[i].astype(x.dtype) if i in sums else None for i, x in arrays.items()}

    return None, gradients(staying), gradients(moving)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _ring(attend: Attend, axis: str, empty: Attended, staying: Arrays, moving: Arrays) -> Attended:
    return _forward(attend, axis, empty, staying, moving)[0]


_ring.defvjp(_forward, _backward)
