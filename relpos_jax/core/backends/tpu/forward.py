"""The forward kernel: an online softmax over the key blocks of each query block."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from relpos_jax.core.backends.tpu import grid
from relpos_jax.core.backends.tpu.labels import dot
from relpos_jax.core.backends.tpu.tiles import Operands, Plan, Tile, for_each_tile, logits


def forward(plan: Plan, operands: Operands) -> tuple[Array, Array]:
    """Returns the output [b, h, q, d], and the log-sum-exp [b, h, 1, q]."""
    length, width = operands.q.shape[2], operands.v.shape[3]
    results = grid.launch(
        _forward,
        plan,
        operands,
        inputs={},
        outputs={
            "out": ((length, width), operands.v.dtype, grid.QUERIES),
            "log_sum_exp": ((1, length), jnp.float32, grid.PER_QUERY),
        },
        scratch={"peak": 1, "total": 1, "mixed": width},
    )
    return results["out"], results["log_sum_exp"]


def _forward(plan: Plan, refs: Operands, is_seen: Array, others: dict[str, Any]) -> None:
    out, peak, total, mixed = (others[name] for name in ("out", "peak", "total", "mixed"))

    @grid.on_first_step
    def _start() -> None:
        # Finite, so that a hidden key's weight is exp(-inf) = 0 even before any key is seen.
        peak[...] = jnp.full(peak.shape, jnp.finfo(jnp.float32).min, jnp.float32)
        total[...] = jnp.zeros_like(total)
        mixed[...] = jnp.zeros_like(mixed)

    def step(tile: Tile) -> None:
        rows = tile.rows
        scores = logits(plan, refs, tile)
        new_peak = jnp.maximum(peak[rows, :], scores.max(1, keepdims=True))
        decay = jnp.exp(peak[rows, :] - new_peak)
        weights = jnp.exp(scores - new_peak)
        update = dot("qk,kd->qd", weights, refs.v[tile.columns, :])
        if refs.value_table is not None:
            mass = tile.labels.pool(weights, refs.v.dtype)
            update += tile.labels.mix(mass, refs.value_table, refs.v.dtype)
        peak[rows, :] = new_peak
        total[rows, :] = decay * total[rows, :] + weights.sum(1, keepdims=True)
        mixed[rows, :] = decay * mixed[rows, :] + update

    for_each_tile(plan, is_seen, pl.program_id(2), pl.program_id(3), step)

    @grid.on_last_step
    def _finish() -> None:
        divisor = jnp.where(total[...] == 0, 1, total[...])  # A query that saw no key gives zeros.
        out[...] = (mixed[...] / divisor).astype(out.dtype)
        others["log_sum_exp"][...] = (peak[...] + jnp.log(divisor)).T
