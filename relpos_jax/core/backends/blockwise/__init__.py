"""Attention tile by tile, in memory linear in the length, in plain XLA.

`slabs` cuts the batch and the heads, `tiles` the two lengths, and `online_softmax` has the maths.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from relpos_jax.core import meshes
from relpos_jax.core.backends.blockwise.online_softmax import (
    OnlineSoftmax,
    Operands,
    Queries,
    Results,
    add,
)
from relpos_jax.core.backends.blockwise.slabs import Slab, divisors, fold_slabs
from relpos_jax.core.backends.blockwise.tiles import Tiling
from relpos_jax.core.inputs import Attended, AttentionInputs, Pairs
from relpos_jax.core.products import wide

TILE = 640
"""A tile's longest side on a CPU, which is quickest with large tiles of few rows and heads."""

TPU_TILE = 128
"""The same on a TPU, with all rows and heads at once."""

GPU_TILE_LOGITS = 2**26
"""A GPU launches several kernels for each tile, so it gets large ones, of about so many logits."""

GPU_LEAST_TILE = 256

SLAB_LOGITS = 2**18
"""On a CPU, small tiles of several rows and heads are taken together, up to this many logits."""


class Target(NamedTuple):
    platform: str
    precision: Any
    rows_and_heads: int
    """On one device."""

    @property
    def tile(self) -> int:
        if self.platform == "cuda":
            bits = int(math.log2(GPU_TILE_LOGITS / self.rows_and_heads))
            return max(2 ** (bits // 2), GPU_LEAST_TILE)
        return TILE if self.platform == "cpu" else TPU_TILE


def attend(inputs: AttentionInputs) -> Attended:
    small = inputs.terms.replace(sink=None), inputs.extras
    terms, extras = jax.tree.map(lambda x: jnp.asarray(x, wide(x.dtype)), small)
    by_token = Queries(inputs.q, inputs.plain_q), inputs.k, inputs.v
    queries, k, v = jax.tree.map(lambda x: x.swapaxes(1, 2), by_token)
    out, log_sum_exp = _attend(
        Target(inputs.platform, inputs.precision, meshes.rows_and_heads_per_device(inputs.q)),
        Operands(queries, k, v, terms, extras),
        inputs.pairs,
    )
    return Attended(out.swapaxes(1, 2), log_sum_exp[..., 0])


def _fold(
    target: Target,
    operands: Operands,
    pairs: Pairs,
    step: Callable[[Any, Slab, OnlineSoftmax], Any],
    state: Any,
    wanted: jax.Array | None = None,
) -> Any:
    """Folds `step` over slabs, in sizes that suit the platform, unless it is not `wanted`."""
    if pairs.consecutive_rows is not None:
        # Branching only here lets both paths share the operands, the results and what is saved.
        is_fast, general = pairs.consecutive_rows.all(), pairs.replace(consecutive_rows=None)
        state = _fold(target, operands, pairs.by_slots(), step, state, is_fast)
        return _fold(target, operands, general, step, state, ~is_fast)

    queries, k, v, terms, extras = operands._replace(terms=pairs.reachable(operands.terms))
    (batch, heads, _, _), group = queries.q.shape, operands.group
    counts = [n for n in divisors(heads, heads) if n % group == 0 or group % n == 0]

    # At each turn of a loop whose count is not known when compiling, a GPU waits for the host.
    tiling = Tiling.plan(pairs, terms.tables, target.tile, target.platform == "cuda")
    in_slabs = target.platform == "cpu"
    most = SLAB_LOGITS // (tiling.height * tiling.width) if in_slabs else batch * heads

    def one_slab(state: Any, slab: Slab) -> Any:
        keys = slab.of_keys(group)
        part = Operands(
            slab.take(queries), keys.take(k), keys.take(v), slab.of_terms(terms), slab.take(extras)
        )
        softmax = OnlineSoftmax(part, slab.take(pairs), tiling, target.precision, target.platform)
        return step(state, slab, softmax)

    # A function's parameters cannot be cut by head.
    counts = [heads] if pairs.has_params else counts
    return fold_slabs(batch, counts, most, one_slab, state, wanted)


def _forward(target: Target, operands: Operands, pairs: Pairs) -> tuple[Any, Any]:
    def step(results: Results, slab: Slab, softmax: OnlineSoftmax) -> Results:
        return slab.put(results, softmax.forward())

    zeros = Results.zeros(operands.queries.q, operands.v, operands.terms)
    results = _fold(target, operands, pairs, step, zeros)
    return (results.out, results.log_sum_exp), (operands, pairs, results)


def _backward(target: Target, saved: Any, cotangents: Any) -> tuple[Operands, None]:
    (operands, pairs, (out, *others)), (d_out, d_log_sum_exp) = saved, cotangents
    means = (out * d_out).sum(-1, keepdims=True) - d_log_sum_exp

    def step(gradients: Operands, slab: Slab, softmax: OnlineSoftmax) -> Operands:
        part = softmax.backward(*slab.take((d_out, means, *others)))
        _, pull_terms = jax.vjp(lambda x: slab.of_terms(softmax.pairs.reachable(x)), operands.terms)
        (d_terms,) = pull_terms(part.terms)
        keys, d_keys = slab.of_keys(operands.group), part[1:3]
        if slab.heads.size < operands.group:  # Other slabs read this key head too.
            d_keys = add(d_keys, keys.take(gradients[1:3]))
        d_queries = slab.put(gradients.queries, part.queries)
        d_k, d_v = keys.put(gradients[1:3], d_keys)
        d_extras = slab.put(gradients.extras, add(part.extras, slab.take(gradients.extras)))
        return Operands(d_queries, d_k, d_v, add(gradients.terms, d_terms), d_extras)

    zeros = jax.tree.map(jnp.zeros_like, operands)
    return _fold(target, operands, pairs, step, zeros), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(target: Target, operands: Operands, pairs: Pairs) -> tuple[jax.Array, jax.Array]:
    return _forward(target, operands, pairs)[0]


_attend.defvjp(_forward, _backward)
