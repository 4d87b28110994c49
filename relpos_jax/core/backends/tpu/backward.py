"""The backward kernels, which recompute each tile's weights from the saved normaliser.

One sums over keys, for the queries and the tables. The other sums over queries, for k and v.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from relpos_jax.core.backends.tpu import grid
from relpos_jax.core.backends.tpu.labels import dot
from relpos_jax.core.backends.tpu.tiles import Operands, Plan, Tile, for_each_tile, logits

_TABLES = ("key_table", "value_table", "bias", "slopes")

Refs = dict[str, Any]
"""What the forward pass saved, the gradients and their accumulators, by name."""


def backward(
    plan: Plan, operands: Operands, out: Array, log_sum_exp: Array, d_out: Array, d_log: Array
) -> Operands:
    """Returns the gradient of every floating-point operand."""
    # The softmax's correction, sum_j p[i,j] * dp[i,j]. Using the whole output covers V[r] too.
    mean = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)[:, :, None] - d_log
    inputs = {
        "d_out": (d_out, grid.QUERIES),
        "log_sum_exp": (log_sum_exp, grid.PER_QUERY),
        "mean": (mean, grid.PER_QUERY),
    }
    given = {name: x for name, x in operands._asdict().items() if x is not None}

    def run(kernel: Any, names: tuple[str, ...], cut: str) -> dict[str, Array]:
        arrays = {name: given[name] for name in names if name in given}
        cuts = {name: grid.WHOLE if name in _TABLES else cut for name in arrays}
        return grid.launch(
            kernel,
            plan,
            operands,
            inputs=inputs,
            outputs={name: (x.shape[2:], x.dtype, cuts[name]) for name, x in arrays.items()},
            scratch={f"{name}_sum": x.shape[3] for name, x in arrays.items() if cuts[name] == cut},
            keys_outer=cut == grid.KEYS,
        )

    grads = run(_query_gradients, ("q", "table_q", *_TABLES), grid.QUERIES)
    grads |= run(_key_gradients, ("k", "v"), grid.KEYS)
    return Operands(**{name: _sum_groups(x, given[name]) for name, x in grads.items()})


def _sum_groups(gradient: Array, like: Array) -> Array:
    """Sums a gradient for each query head over the heads that share one of `like`."""
    return gradient.reshape(*like.shape[:2], -1, *gradient.shape[2:]).sum(2).astype(like.dtype)


def _recompute(plan: Plan, refs: Operands, tile: Tile, saved: Refs) -> tuple[Array, Array]:
    """The tile's softmax weights, and the gradient of its logits."""
    d_out = saved["d_out"]
    weights = jnp.exp(logits(plan, refs, tile) - tile.per_query(saved["log_sum_exp"]))
    d_weights = dot("qd,kd->qk", d_out[tile.rows, :], refs.v[tile.columns, :])
    if refs.value_table is not None:
        d_weights += tile.labels.lookup(tile.labels.project(d_out[tile.rows, :], refs.value_table))
    return weights, weights * (d_weights - tile.per_query(saved["mean"]))


def _query_gradients(plan: Plan, refs: Operands, is_seen: Array, grads: Refs) -> None:
    @pl.when((pl.program_id(2) == 0) & (pl.program_id(3) == 0))
    def _start_head() -> None:
        for name in _TABLES:
            if name in grads:
                grads[name][...] = jnp.zeros_like(grads[name])

    def step(tile: Tile) -> None:
        rows, labels, dtype = tile.rows, tile.labels, refs.q.dtype
        weights, d_logits = _recompute(plan, refs, tile, grads)
        grads["q_sum"][rows, :] += dot("qk,kd->qd", d_logits, refs.k[tile.columns, :])
        if refs.key_table is not None or refs.bias is not None:
            d_by_label = labels.pool(d_logits, dtype)
        if refs.key_table is not None:
            grads["table_q_sum"][rows, :] += labels.mix(d_by_label, refs.key_table, dtype)
            labels.add_to_table(grads["key_table"], d_by_label, refs.table_q[rows, :])
        if refs.bias is not None:
            labels.add_to_bias(grads["bias"], d_by_label)
        if refs.value_table is not None:
            mass = labels.pool(weights, dtype)
            labels.add_to_table(grads["value_table"], mass, grads["d_out"][rows, :])
        if refs.slopes is not None:
            grads["slopes"][...] -= (d_logits * tile.distances()).sum()

    _accumulate(
        grads, lambda: for_each_tile(plan, is_seen, pl.program_id(2), pl.program_id(3), step)
    )


def _key_gradients(plan: Plan, refs: Operands, is_seen: Array, grads: Refs) -> None:
    def step(tile: Tile) -> None:
        weights, d_logits = _recompute(plan, refs, tile, grads)
        grads["k_sum"][tile.columns, :] += dot("qk,qd->kd", d_logits, refs.q[tile.rows, :])
        grads["v_sum"][tile.columns, :] += dot("qk,qd->kd", weights, grads["d_out"][tile.rows, :])

    _accumulate(
        grads, lambda: for_each_tile(plan, is_seen, pl.program_id(3), pl.program_id(2), step)
    )


def _accumulate(grads: Refs, add_block: Any) -> None:
    """Clears each float32 `<name>_sum` before the inner loop, and stores it as `<name>` after."""
    pairs = [(ref, grads[f"{name}_sum"]) for name, ref in grads.items() if f"{name}_sum" in grads]

    @grid.on_first_step
    def _start() -> None:
        for _, total in pairs:
            total[...] = jnp.zeros_like(total)

    add_block()

    @grid.on_last_step
    def _finish() -> None:
        for result, total in pairs:
            result[...] = total[...].astype(result.dtype)
