"""Runs a kernel over the grid (batch, head, outer block, inner block)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from relpos_jax.core.backends.tpu.tiles import Operands, Plan
from relpos_jax.core.visibility import extent

# How the last two axes of an array are cut: by query block, by key block, or not at all.
QUERIES, KEYS, PER_QUERY, PER_KEY, WHOLE = "q.", "k.", ".q", ".k", ".."
_CUTS = Operands(QUERIES, KEYS, KEYS, QUERIES, WHOLE, WHOLE, WHOLE, WHOLE, PER_QUERY, PER_KEY)
_TILE_BYTES = 16 << 20  # On-chip memory for all but the tables, per 128 of head width.


def table_bytes(plan: Plan, refs: Operands) -> int:
    """On-chip memory for a head's float32 tables and their gradients, double-buffered."""
    tables = [x for x in (refs.key_table, refs.value_table) if x is not None]
    lanes = sum(pl.cdiv(x.shape[-1], 128) * 128 for x in tables)
    return 16 * plan.width * (lanes + 8 * (refs.bias is not None))


def room_for_tables(head_width: int) -> int:
    """What the tiles and the compiler leave of the chip's memory."""
    # Where the chip is not known, this takes the smallest one that can look tables up.
    capacity = pltpu.get_tpu_info().vmem_capacity_bytes if pltpu.is_tpu_device() else 64 << 20
    return max(capacity * 3 // 4 - _TILE_BYTES * pl.cdiv(head_width, 128), 0)


def launch(
    kernel: Callable[..., None],
    plan: Plan,
    operands: Operands,
    *,
    inputs: dict[str, tuple[Array, str]],
    outputs: dict[str, tuple[tuple[int, int], Any, str]],
    scratch: dict[str, int],
    keys_outer: bool = False,
) -> dict[str, Array]:
    """Calls `kernel(plan, operands, is_seen, inputs | outputs | scratch)` on each block.

    Args:
      kernel: compiled on a TPU, and interpreted on a CPU. It gets references to the block, and
        whether anything in the block may be seen.
      plan: the geometry.
      operands: the inputs that all kernels share.
      inputs: further arrays, each with its cut.
      outputs: the last two axes, dtype and cut of each result; the first two are batch and heads.
      scratch: the widths of float32 [block, width] accumulators.
      keys_outer: whether the inner loop runs over query blocks, and not over key blocks.
    """
    batch, heads, q_length, _ = operands.q.shape
    q_blocks, k_blocks = q_length // plan.block, operands.k.shape[2] // plan.block
    head_width = max(operands.k.shape[3], operands.v.shape[3])
    outers, inners = (k_blocks, q_blocks) if keys_outer else (q_blocks, k_blocks)
    extents = _extents(plan, operands, keys_outer)

    @jax.jit  # In a shard_map, the interpreter trips over varying axes unless this is one call.
    def extent_of(b: Array, outer: Array, extents: Any) -> tuple[Array, Array]:
        return extents[2 * (b * outers + outer)], extents[2 * (b * outers + outer) + 1]

    def spec(shape: tuple[int, ...], cut: str) -> pl.BlockSpec:
        def index(b: Array, h: Array, outer: Array, inner: Array, extents: Any) -> tuple[Any, ...]:
            # A skipped block names its visible neighbour, so that nothing is fetched for it.
            start, stop = extent_of(b, outer, extents)
            inner = jnp.maximum(jnp.minimum(inner, stop - 1), start)
            q, k = (inner, outer) if keys_outer else (outer, inner)
            if 1 < shape[1] < heads:
                h = lax.div(h, jnp.int32(heads // shape[1]))
            return b, (h if shape[1] > 1 else 0), *({"q": q, "k": k, ".": 0}[c] for c in cut)

        sizes = (n if c == "." else plan.block for n, c in zip(shape[2:], cut, strict=True))
        return pl.BlockSpec((None, None, *sizes), index)

    def body(extents: Any, refs: Operands, ins: dict, outs: dict, *accumulators: Any) -> None:
        start, stop = extent_of(pl.program_id(0), pl.program_id(2), extents)
        is_seen = (start <= pl.program_id(3)) & (pl.program_id(3) < stop)
        kernel(plan, refs, is_seen, ins | outs | dict(zip(scratch, accumulators, strict=True)))

    shapes = {
        name: jax.ShapeDtypeStruct(
            (batch, heads, *shape), dtype, manual_axis_type=jax.typeof(operands.q).manual_axis_type
        )
        for name, (shape, dtype, _) in outputs.items()
    }
    shared = (x if x is None else spec(x.shape, c) for x, c in zip(operands, _CUTS, strict=True))
    sums_over_outer = any(cut == WHOLE for *_, cut in outputs.values())
    outer: Any = "arbitrary" if sums_over_outer else "parallel"
    call = functools.partial(
        pl.pallas_call,
        body,
        shapes,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, heads, outers, inners),
            in_specs=[Operands(*shared), {n: spec(x.shape, cut) for n, (x, cut) in inputs.items()}],
            out_specs={name: spec(shapes[name].shape, cut) for name, (*_, cut) in outputs.items()},
            scratch_shapes=[pltpu.VMEM((plan.block, n), jnp.float32) for n in scratch.values()],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", outer, "arbitrary"),
            vmem_limit_bytes=_TILE_BYTES * pl.cdiv(head_width, 128) + table_bytes(plan, operands),
        ),
        name=f"relpos{kernel.__name__}",
    )
    # Chosen when lowering, so that a CPU that compiles for a TPU gets the real kernel.
    arrays = {name: x for name, (x, _) in inputs.items()}
    return lax.platform_dependent(
        extents, operands, arrays, tpu=call(), default=call(interpret=True)
    )


def _extents(plan: Plan, operands: Operands, keys_outer: bool) -> Array:
    """For each row and outer block in turn, where the inner blocks to visit start and stop."""
    q_slots, kv_slots = (jnp.arange(x.shape[2]) for x in (operands.q, operands.k))
    visibility = plan.visibility.with_segments(operands.q_segments, operands.kv_segments)
    seen = visibility.tiles_seen(q_slots + plan.first_query, kv_slots, plan.block, plan.block)
    extents = jnp.stack(extent(seen.swapaxes(1, 2) if keys_outer else seen), -1)
    return jnp.full_like(
        operands.q, extents, jnp.int32, (len(operands.q), *extents.shape[1:])
    ).ravel()


def on_first_step(action: Callable[[], None]) -> None:
    pl.when(pl.program_id(3) == 0)(action)


def on_last_step(action: Callable[[], None]) -> None:
    pl.when(pl.program_id(3) == pl.num_programs(3) - 1)(action)
