"""Relative attention as flash attention over the far keys, and einsums over the near ones.

A stretch of offsets with one label is plain attention, which a kernel sums up as one column: its
logit is the log-sum-exp, and its value the output. Where the label changes, each diagonal is a
column. A softmax over these few columns, with a row of each table added to each, gives the whole.

No vendor's kernel differentiates its log-sum-exp, so autodiff would get this merge wrong. But its
backward pass knows of other keys only through the output and the log-sum-exp that it is handed.
Given those of the whole, less the tables' share, it returns its own keys' part of the gradient.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float

from relpos_jax.core.backends.dense import softmax
from relpos_jax.core.backends.flash.band import Band, as_tokens, in_blocks
from relpos_jax.core.backends.flash.kernel import Ids, Kernel
from relpos_jax.core.backends.flash.stretches import Stretch
from relpos_jax.core.products import Einsum, grouped, product
from relpos_jax.core.visibility import FLOOR, HIDDEN

_TINY = jnp.finfo(jnp.float32).tiny


class Operands(NamedTuple):
    by_side: dict[int, tuple[Float[Array, "b q h d"], Float[Array, "b k kv_heads d"]]]
    """The scaled queries and the keys, for each `Stretch.side`."""
    v: Float[Array, "b k kv_heads dv"]
    table_q: Float[Array, "b q h f"]
    keys: Float[Array, "r #h f"] | None
    values: Float[Array, "r #h dv"] | None
    bias: Float[Array, "r h"] | None


@dataclasses.dataclass(frozen=True)
class Plan:
    kernel: Kernel
    stretches: tuple[Stretch, ...]
    precision: Any

    def columns(self) -> Iterator[tuple[Stretch, slice]]:
        edges = itertools.accumulate((len(s.labels) for s in self.stretches), initial=0)
        return zip(self.stretches, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)

    @property
    def block(self) -> int:
        widest = max(len(s.labels) for s in self.stretches)
        return max(self.kernel.least_block, min(1 << (widest - 2).bit_length(), 128))

    def band(self, stretch: Stretch, einsum: Einsum) -> Band:
        assert stretch.low is not None
        return Band(stretch.low, len(stretch.labels), self.block, einsum)

    def rows(self, table: Array) -> Array:
        """The row of a table for each column."""
        return jnp.concatenate([table[s.labels.start : s.labels.stop] for s in self.stretches])


Far = dict[Stretch, tuple[Float[Array, "b q h dv"], Float[Array, "b q h"]]]
"""The output and the log-sum-exp of each call of the kernel."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(
    plan: Plan, x: Operands, ids: Ids | None
) -> tuple[Float[Array, "b q h dv"], Float[Array, "b q h"]]:
    """The output and the log-sum-exp, whose cotangent must be 0 wherever the output's is."""
    return _forward(plan, x, ids)[0]


def _forward(plan: Plan, x: Operands, ids: Ids | None) -> tuple[Any, Any]:
    far: Any = {}
    for s in plan.stretches:
        if s.is_plain:
            q, k = x.by_side[s.side]
            far[s], _ = plan.kernel.over(s.low, s.high, ids, (q,), (k, x.v))
    if _is_one_call(plan, x):
        ((out, log_sum_exp),), merge = far.values(), None
        out = out if ids is None else jnp.where(log_sum_exp[..., None] > FLOOR, out, 0)
        results = out, jnp.maximum(log_sum_exp, FLOOR)
    else:
        results, merge = _merge(plan, x, ids, far)
        if merge.weights.shape[3] > 2 * x.v.shape[3]:  # Kept, it would outweigh q, k and v.
            merge = None
    return results, (x, ids, list(far.values()), results, merge)


def _is_one_call(plan: Plan, x: Operands) -> bool:
    return [s.is_plain for s in plan.stretches] == [True] and x.keys is x.values is x.bias is None


class _Merge(NamedTuple):
    """What the backward pass needs of the softmax over the columns."""

    weights: Float[Array, "b q h r"]
    pull_logits: Any
    pull_output: Any


def _merge(plan: Plan, x: Operands, ids: Ids | None, far: Far) -> tuple[Any, _Merge]:
    """Only the logits are wide. The barriers keep the compiler from writing more in float32."""
    dtype = x.v.dtype
    wide = functools.partial(product, dtype=dtype, precision=plan.precision)

    def narrow(spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), precision=plan.precision)

    logits = functools.partial(_logits, plan, ids, far)
    weights, log_sum_exp = softmax(logits(functools.partial(grouped, wide), x))
    weights = jax.lax.optimization_barrier(weights.astype(dtype))
    einsum = functools.partial(grouped, narrow)
    _, pull_logits = jax.vjp(functools.partial(logits, einsum), x)
    out, pull_output = jax.vjp(functools.partial(_output, plan, far, einsum), weights, x)
    results = jax.lax.optimization_barrier(out), log_sum_exp
    return results, _Merge(weights, pull_logits, pull_output)


def _logits(plan: Plan, ids: Ids | None, far: Far, einsum: Einsum, x: Operands) -> Array:
    """Equation 5 of Shaw et al. 2018, for each column."""

    def of(s: Stretch) -> Array:
        if s.is_plain:
            return far[s][1][..., None]
        band, (q, k) = plan.band(s, einsum), x.by_side[s.side]
        seen = band.seen(ids, q.shape[1], k.shape[1])
        return jnp.where(seen, band.logits(q, k).astype(jnp.float32), HIDDEN)

    logits = jnp.concatenate([of(s) for s in plan.stretches], -1)
    if x.keys is not None:
        blocks = in_blocks(x.table_q, plan.block)  # Usually the band has made these already.
        logits += as_tokens(einsum("bmhqd,rhd->bmhqr", blocks, plan.rows(x.keys)), logits.shape[1])
    return logits if x.bias is None else logits + plan.rows(x.bias).T.astype(jnp.float32)


def _output(plan: Plan, far: Far, einsum: Einsum, weights: Array, x: Operands) -> Array:
    """Equation 3."""

    def of(s: Stretch, weights: Array) -> Array:
        if s.is_plain:
            return weights.astype(jnp.float32) * far[s][0]
        return plan.band(s, einsum).mix(weights, x.v)

    parts = [of(s, weights[..., columns]) for s, columns in plan.columns()]
    if x.values is not None:
        parts.append(einsum("bqhr,rhd->bqhd", weights, plan.rows(x.values)))
    return jnp.asarray(sum(part.astype(jnp.float32) for part in parts), x.v.dtype)


def _backward(plan: Plan, saved: Any, cotangents: Any) -> tuple[Operands, None]:
    (x, ids, far, (out, log_sum_exp), merge), (d_out, g) = saved, cotangents
    if isinstance(d_out, SymbolicZero):
        raise NotImplementedError("Flash attention's log-sum-exp has a gradient only in a merge.")
    dtype, out = out.dtype, out.astype(jnp.float32)
    if not (is_zero := isinstance(g, SymbolicZero)):
        out = _absorbing(g, out, d_out)

    if _is_one_call(plan, x):
        dx, weights = jax.tree.map(jnp.zeros_like, x), (log_sum_exp > FLOOR)[..., None]
    else:
        if merge is None:  # Without the barrier, the compiler would keep the first one after all.
            x, d_out = jax.lax.optimization_barrier((x, d_out))
            plain = (s for s in plan.stretches if s.is_plain)
            _, merge = _merge(plan, x, ids, dict(zip(plain, far, strict=True)))
        weights, (d_weights, dx) = merge.weights.astype(jnp.float32), merge.pull_output(d_out)
        d_weights = jax.lax.optimization_barrier(d_weights)
        # Taken from the same rounded numbers, the mean cancels them where one weight is near 1.
        mean = (weights * d_weights).sum(-1) / jnp.maximum(weights.sum(-1), 0.5)
        d_logits = weights * (d_weights - (mean if is_zero else mean - g)[..., None])
        d_logits = jax.lax.optimization_barrier(d_logits.astype(dtype))
        dx = jax.tree.map(jnp.add, dx, *merge.pull_logits(d_logits.astype(jnp.float32)))

    calls = ((s, columns.start) for s, columns in plan.columns() if s.is_plain)
    for (s, column), (_, own) in zip(calls, far, strict=True):
        (q, k), share = x.by_side[s.side], weights[..., column].astype(jnp.float32)
        # As this stretch's keys see the whole, to which the tables add nothing.
        whole = jnp.where(share > _TINY, own - jnp.log(share), -HIDDEN)
        rest = out if x.values is None else out - _by_head(x.values[s.labels[0]], out.shape[2])
        of_queries = q, rest.astype(dtype), whole, d_out
        (dq,), (dk, dv) = plan.kernel.over(s.low, s.high, ids, of_queries, (k, x.v))
        sums = jax.tree.map(jnp.add, dx.by_side[s.side], (dq, dk))
        dx = dx._replace(by_side=dx.by_side | {s.side: sums}, v=dx.v + dv)
    return dx, None


def _absorbing(g: Array, out: Array, d_out: Array) -> Array:
    """An output that stands for the cotangent g of the log-sum-exp too.

    The backward pass of a softmax uses the output only in the sum of `out * d_out`, from which g
    is to be subtracted.
    """
    size = abs(d_out).sum(-1, jnp.float32)
    return out - (g / jnp.where(size > _TINY, size, jnp.inf))[..., None] * jnp.sign(d_out)


def _by_head(row: Float[Array, "#h d"], heads: int) -> Float[Array, "h d"]:
    return row.repeat(heads // len(row), axis=0)


attend.defvjp(
    lambda plan, *arrays: _forward(plan, *custom_vjp_primal_tree_values(arrays)),
    _backward,
    symbolic_zeros=True,
)
