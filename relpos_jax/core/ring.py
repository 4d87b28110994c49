"""Attention over a length that is split between devices (ring attention; Liu et al. 2023).

Each device keeps its queries, while the shards of the keys travel round a ring. At every stop a
back end attends to one shard, and the results merge by their log-sum-exps. The backward pass sends
the shards round again with their gradients, since autodiff would keep every shard on every device.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from relpos_jax.core import backends
from relpos_jax.core.inputs import Attended, AttentionInputs
from relpos_jax.core.meshes import vary_alike
from relpos_jax.core.products import wide
from relpos_jax.core.visibility import FLOOR
from relpos_jax.errors import InputError
from relpos_jax.schemes.terms import Terms


class Keys(NamedTuple):
    """The part of the inputs that travels."""

    k: Any
    v: Any
    slots: Any
    positions: Any
    segment_ids: Any
    far: Any
    """The keys of a `FarKeys` product, and their positions."""
    functions: Any
    """The extras, their integers and the rules. Of these, only the arrays that go by key travel."""

    @classmethod
    def of(cls, inputs: AttentionInputs) -> "Keys":
        pairs, seen = inputs.pairs, inputs.pairs.visibility
        places = pairs.kv_slots, pairs.positions and pairs.positions.kv, seen.kv_segment_ids
        product: Any = inputs.terms.product
        far = product and (product.keys, product.positions[1])
        return cls(inputs.k, inputs.v, *places, far, (inputs.extras, pairs.integers, seen.rules))

    def into(self, inputs: AttentionInputs) -> AttentionInputs:
        pairs, (extras, integers, rules) = inputs.pairs, self.functions
        pairs = pairs.replace(
            kv_slots=self.slots,
            positions=pairs.positions and pairs.positions._replace(kv=self.positions),
            integers=integers,
            visibility=pairs.visibility.replace(kv_segment_ids=self.segment_ids, rules=rules),
        )
        if self.far is not None:
            keys, at = self.far
            positions = _positions(inputs.terms)[0], at
            inputs = inputs.replace(terms=_with_far(inputs.terms, keys=keys, positions=positions))
        return inputs.replace(k=self.k, v=self.v, pairs=pairs, extras=extras)

    def passed_on(self, axis: str) -> "Keys":
        moved = _pass_on(self._replace(functions=None), axis)
        return moved._replace(functions=_pass_on_by_key(self.functions, axis))


def _with_far(terms: Any, **arrays: Any) -> Terms:
    return terms.replace(product=terms.product and terms.product.replace(**arrays))


def _positions(terms: Any) -> Any:
    return terms.product and terms.product.positions


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def attend(implementation: str, inputs: AttentionInputs, axis: str) -> Attended:
    """Splits both lengths over `axis` of the mesh in force, and leaves its other axes alone."""
    if inputs.extras.scans:
        raise InputError(
            "sequence_axis cannot be used with a scan along the keys, as in CoPE or StickBreaking, "
            "which needs them all on one device; leave out one of the two."
        )
    devices = jax.sharding.get_abstract_mesh().shape[axis]
    keys = Keys.of(inputs)
    if jax.tree.leaves((keys.functions, keys.far)) and inputs.k.shape[1] == devices:
        raise InputError("This scheme needs at least two keys on each device; use fewer devices.")

    def along(index: int) -> PartitionSpec:
        return PartitionSpec(*[None] * index, axis)

    def split_pairs(x: jax.Array) -> PartitionSpec:
        return PartitionSpec(None, None, *(axis if n > 1 else None for n in x.shape[2:4]))

    tokens: dict[str, Any] = dict.fromkeys(("q", "plain_q", "k", "v"), along(1))
    specs = inputs.replace(
        terms=jax.tree.map(lambda _: PartitionSpec(), inputs.terms).replace(
            product=jax.tree.map(lambda _: along(1), inputs.terms.product)
        ),
        pairs=jax.tree.map(split_pairs, inputs.pairs),
        extras=jax.tree.map(split_pairs, inputs.extras),
        **tokens,
    )
    on_each_device = jax.shard_map(
        functools.partial(_ring, implementation, axis),
        in_specs=(specs,),
        out_specs=Attended._make((along(1), along(2), None)),
        axis_names={axis},
        check_vma=False,
    )
    return on_each_device(vary_alike(inputs, jnp.number))


def _pass_on(tree: Any, axis: str) -> Any:
    size = jax.lax.axis_size(axis)
    return jax.lax.ppermute(tree, axis, [(i, (i + 1) % size) for i in range(size)])


def _pass_on_by_key(tree: Any, axis: str) -> Any:
    return jax.tree.map(lambda x: _pass_on(x, axis) if x.shape[3] > 1 else x, tree)


def _share(part: Attended, log_sum_exp: jax.Array) -> jax.Array:
    """The share [b, q, h, 1] of each query's weight that lies in one part of the keys."""
    return jnp.exp(part.log_sum_exp - log_sum_exp).swapaxes(1, 2)[..., None]


def _forward(implementation: str, axis: str, inputs: AttentionInputs) -> tuple[Attended, Any]:
    def stop(_: Any, state: tuple[Attended, Keys]) -> tuple[Attended, Keys]:
        earlier, keys = state
        part = backends.attend(implementation, keys.into(inputs))
        return earlier.merge(part), keys.passed_on(axis)

    batch, length, heads, _ = inputs.q.shape
    nothing = Attended(
        jnp.zeros((batch, length, heads, inputs.v.shape[3]), wide(inputs.q.dtype)),
        jnp.full((batch, heads, length), FLOOR, wide(inputs.q.dtype)),
    )
    whole, _ = jax.lax.fori_loop(0, jax.lax.axis_size(axis), stop, (nothing, Keys.of(inputs)))
    return whole, (inputs, whole)


def _backward(implementation: str, axis: str, saved: Any, d_whole: Attended) -> tuple[Any]:
    inputs, whole = saved

    def with_gradients(inputs: AttentionInputs) -> dict[str, Any]:
        arrays = {name: getattr(inputs, name) for name in ("q", "plain_q", "k", "v", "extras")}
        return arrays | {"terms": _with_far(inputs.terms, positions=None)}

    def stop(_: Any, state: tuple[dict[str, Any], Keys]) -> tuple[dict[str, Any], Keys]:
        sums, keys = state
        here = keys.into(inputs)

        def attend(x: dict[str, Any]) -> Attended:
            terms = _with_far(x["terms"], positions=_positions(here.terms))
            return backends.attend(implementation, here.replace(**x | {"terms": terms}))

        part, pull = jax.vjp(attend, with_gradients(here))
        # The gradient of out = the sum over parts of share * part.out.
        share = _share(part, whole.log_sum_exp)
        gain = ((part.out - whole.out) * d_whole.out).sum(-1).swapaxes(1, 2) + d_whole.log_sum_exp
        d_out = (share * d_whole.out).astype(part.out.dtype)
        (new,) = pull(Attended(d_out, share[..., 0].swapaxes(1, 2) * gain))
        sums = jax.tree.map(jnp.add, sums, new)
        # After the last stop, this brings each shard's gradient home.
        if (far := sums["terms"].product) is not None:
            sums["terms"] = _with_far(sums["terms"], keys=_pass_on(far.keys, axis))
        sums["extras"] = _pass_on_by_key(sums["extras"], axis)
        return sums | _pass_on({name: sums[name] for name in "kv"}, axis), keys.passed_on(axis)

    given = with_gradients(inputs)
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, wide(x.dtype)), given)
    sums, _ = jax.lax.fori_loop(0, jax.lax.axis_size(axis), stop, (zeros, Keys.of(inputs)))
    gradients = jax.tree.map(lambda total, x: total.astype(x.dtype), sums, given)
    return (inputs.replace(pairs=None, **gradients),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _ring(implementation: str, axis: str, inputs: AttentionInputs) -> Attended:
    return _forward(implementation, axis, inputs)[0]


_ring.defvjp(_forward, _backward)
