"""`implementation="cudnn"` and `"splash"`: attention on the vendors' flash kernels.

`stretches` cuts up the offsets, and `near_far` gives each stretch to a `band` or to a `kernel`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from relpos_jax.core import meshes
from relpos_jax.core.backends.flash import cudnn, near_far, splash, stretches
from relpos_jax.core.backends.flash.kernel import Ids, Kernel
from relpos_jax.core.backends.table_terms import tables_of
from relpos_jax.core.inputs import Attended, AttentionInputs
from relpos_jax.core.visibility import FLOOR
from relpos_jax.schemes.far_keys import FarKeys

SHORTEST = 256
"""From here on, Shaw attention moves at most half the bytes that it does when dense."""

BAND_BYTES = 2 << 30
"""What the float32 logits of a wide band may take of each device."""


def on_cudnn(inputs: AttentionInputs) -> Attended:
    return _attend(cudnn.KERNEL, inputs)


def on_splash(inputs: AttentionInputs) -> Attended:
    asked = inputs.precision or jax.config.values["jax_default_matmul_precision"]
    is_quick = asked in (None, "default", "bfloat16", jax.lax.Precision.DEFAULT)
    precision = "default" if is_quick or inputs.q.dtype != "float32" else "highest"
    return _attend(splash.kernel(inputs.platform == "cpu", precision), inputs)


def why_not_worthwhile(inputs: AttentionInputs) -> str | None:
    """These rules count bytes and products. None has been timed on an accelerator."""
    shorter, longer = sorted((inputs.q.shape[1], inputs.k.shape[1]))
    if inputs.platform == "tpu" and longer > splash.LONGEST:
        return f"its table of blocks may not fit the chip beyond {splash.LONGEST:,} tokens"
    plans = set(_stretches(inputs).values())
    columns = max(sum(len(s.labels) for s in plan) for plan in plans)
    if longer > 4 * shorter and any((s.low, s.high) != (None, None) for x in plans for s in x):
        return f"its square of {longer} tokens would be mostly padding for {shorter}"
    if columns > 1 and longer < (least := max(SHORTEST, 4 * columns)):
        return f"with this scheme it pays only from {least} tokens"
    size = 4 * meshes.rows_and_heads_per_device(inputs.q) * inputs.q.shape[1] * columns
    if columns > 2 * inputs.v.shape[3] and size > BAND_BYTES:
        return f"its band of {columns} offsets would take {size / 2**30:.1f} GiB"
    return None


def _stretches(inputs: AttentionInputs) -> dict[int, tuple[stretches.Stretch, ...]]:
    """For each value that `Pairs.first_query` can have. Only in a ring are there several."""
    queries, keys, seen = inputs.q.shape[1], inputs.k.shape[1], inputs.pairs.visibility
    low, high = (1 - seen.window[0], seen.window[1] - 1) if seen.window else (None, None)
    high = seen.last_key(0, high)
    clip, far = tables_of(inputs.terms).clip, inputs.terms.product
    assert clip is not None
    far_clip = far.clip if isinstance(far, FarKeys) else None
    shards = range(max(inputs.pairs.shards, 1))
    firsts = {
        (keys - queries) * len(shards) + i * queries - j * keys for i in shards for j in shards
    }
    return {x: stretches.cut(queries, keys, x, (low, high), clip, far_clip) for x in sorted(firsts)}


def _attend(kernel: Kernel, inputs: AttentionInputs) -> Attended:
    q, seen, tables = inputs.q, inputs.pairs.visibility, tables_of(inputs.terms)
    by_side = {0: (q, inputs.k)}
    if isinstance(far := inputs.terms.product, FarKeys):
        to_left, to_right, keys = (x.astype(q.dtype) for x in (far.to_left, far.to_right, far.keys))
        by_side |= {-1: (to_left, keys), 1: (to_right, keys)}
    operands = near_far.Operands(
        by_side, inputs.v, inputs.table_q, tables.keys, tables.values, tables.bias
    )
    ids = None
    if seen.q_segment_ids is not None and seen.kv_segment_ids is not None:
        given = seen.q_segment_ids[:, 0, :, 0], seen.kv_segment_ids[:, 0, 0]
        ids = Ids(*(jnp.broadcast_to(x, (len(q), x.shape[1])).astype(jnp.int32) for x in given))

    def attend(cut: tuple[stretches.Stretch, ...], *arrays: Any) -> tuple[jax.Array, jax.Array]:
        if cut:
            return near_far.attend(near_far.Plan(kernel, cut, inputs.precision), *arrays)
        nothing = jnp.full(q.shape[:3], FLOOR, jnp.float32)
        return jnp.zeros((*q.shape[:3], inputs.v.shape[3]), q.dtype), nothing

    by_first = _stretches(inputs)
    cuts = list(dict.fromkeys(by_first.values()))
    branches = [functools.partial(attend, cut) for cut in cuts]
    arrays = meshes.vary_alike((operands, ids), jnp.number)
    if len(branches) == 1:
        out, log_sum_exp = branches[0](*arrays)
    else:
        is_here = jnp.array(list(by_first)) == inputs.pairs.first_query
        index = (is_here * jnp.array([cuts.index(cut) for cut in by_first.values()])).sum()
        out, log_sum_exp = jax.lax.switch(index, branches, *arrays)
    return Attended(out.astype(jnp.float32), log_sum_exp.swapaxes(1, 2))
