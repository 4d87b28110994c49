"""Lays arrays out for the kernels, and joins the kernels in one differentiable function."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from relpos_jax.core import meshes
from relpos_jax.core.backends.table_terms import tables_of
from relpos_jax.core.backends.tpu.backward import backward
from relpos_jax.core.backends.tpu.forward import forward
from relpos_jax.core.backends.tpu.grid import room_for_tables, table_bytes
from relpos_jax.core.backends.tpu.tiles import Operands, Plan
from relpos_jax.core.visibility import FLOOR, Visibility
from relpos_jax.errors import InputError
from relpos_jax.schemes.terms import Terms


@functools.partial(jax.jit, static_argnames=("tile", "block"))
def fused_attention(
    q: Float[Array, "b q h d"],
    k: Float[Array, "b k kv_heads d"],
    v: Float[Array, "b k kv_heads d"],
    table_q: Float[Array, "b q h d"] | None,
    terms: Terms,
    visibility: Visibility,
    tile: int = 128,
    block: int | None = None,
) -> tuple[Float[Array, "b q h d"], Float[Array, "b h q"]]:
    """The output and the log-sum-exp, with r = clip(j - i, -left, right) + left:

        logit[i,j] = q[i].k[j] + table_q[i].key_table[r] + bias[r] - slope * |j - i|
        out[i]     = sum_j softmax(logit)[i,j] * (v[j] + value_table[r])

    The queries are the last slots, and come already scaled; `table_q` defaults to `q`. `tile`
    divides `block`, and on a TPU is a multiple of 128.
    """
    tables = tables_of(terms)
    assert tables.clip is not None
    (left, right), q_length, k_length = tables.clip, q.shape[1], k.shape[1]
    block = block or _block_size(q_length, k_length, tile)
    if not jax.tree.leaves(tables):
        tile = block  # Nothing to look up, so nothing to gain from cutting a block.
    q_padded, k_padded = _round_up(q_length, block), _round_up(k_length, block)
    plan = Plan(
        block=block,
        tile=tile,
        # The band need not reach offsets that no pair has, or that causality hides.
        left=min(_round_up(left, tile), k_padded - tile),
        right=visibility.last_key(0, min(_round_up(right, tile), q_padded - tile)),
        first_query=k_padded - q_padded,
        visibility=visibility.with_segments(None, None),
    )
    q_ids, kv_ids = visibility.q_segment_ids, visibility.kv_segment_ids
    if kv_ids is None and k_padded > k_length:  # Padding needs ids, to hide it.
        q_ids, kv_ids = (jnp.ones((1, n), jnp.int32) for n in (q_length, k_length))

    def tokens(x: Array) -> Array:
        # Padding goes in front: the last slots stay aligned, so the diagonal meets tile corners.
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (-x.shape[1] % block, 0), (0, 0)))

    def ids(x: Array) -> Array:
        return tokens(x.astype(jnp.int32).reshape(len(x), -1, 1, 1)).swapaxes(2, 3)

    # As [1, h, plan.width, ...], with the end rows repeated for the clipped offsets.
    rows = jax.tree.map(lambda x: x.astype(jnp.float32), tables)
    rows = rows.reclip(plan.left + tile, plan.right + tile - 1)
    rows = jax.tree.map(lambda x: x.swapaxes(0, 1)[None], rows)
    operands = Operands(
        q=tokens(q),
        k=tokens(k),
        v=tokens(v),
        table_q=None if rows.keys is None else tokens(q if table_q is None else table_q),
        key_table=rows.keys,
        value_table=rows.values,
        bias=None if rows.bias is None else rows.bias[:, :, None],
        slopes=None if terms.slopes is None else jnp.float32(terms.slopes)[None, :, None, None],
        q_segments=None if q_ids is None else ids(q_ids),
        kv_segments=None if kv_ids is None else ids(kv_ids),
    )
    if table_bytes(plan, operands) > room_for_tables(max(k.shape[3], v.shape[3])):
        raise InputError(
            f"The TPU kernel keeps the tables on the chip, and offsets from {-left} to "
            f"{right} do not fit. Clip them closer, or use implementation='blockwise'."
        )

    def attend(local: Operands) -> tuple[Array, Array]:
        # With a copy of the tables for each batch row, the kernels never sum across rows.
        def copies(x: Array) -> Array:
            return jnp.broadcast_to(x, (len(local.q), *x.shape[1:]))

        return _attend(plan, jax.tree.map(copies, local))

    out, log_sum_exp = meshes.on_each_device(attend, operands)
    real = slice(q_padded - q_length, None)
    return out[:, :, real].swapaxes(1, 2), jnp.maximum(log_sum_exp[:, :, 0, real], FLOOR)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _block_size(q_length: int, k_length: int, tile: int) -> int:
    """The largest block that adds at most a quarter to the work: a grid step has a fixed cost."""

    def area(block: int) -> int:
        return _round_up(q_length, block) * _round_up(k_length, block)

    return max(n * tile for n in (1, 2, 3, 4) if area(n * tile) <= 1.25 * area(tile))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: Plan, operands: Operands) -> tuple[Array, Array]:
    return forward(plan, operands)


def _attend_forward(plan: Plan, operands: Operands) -> tuple[tuple, tuple]:
    results = forward(plan, operands)
    return results, (operands, *results)


def _attend_backward(plan: Plan, saved: tuple, cotangents: tuple) -> tuple[Operands]:
    return (backward(plan, *saved, *cotangents),)


_attend.defvjp(_attend_forward, _attend_backward)
