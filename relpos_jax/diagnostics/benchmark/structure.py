"""Schemes that are made for one kind of input: long causal texts, packed rows and grids."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from relpos_jax import schemes
from relpos_jax.core.positions import Consecutive
from relpos_jax.diagnostics.benchmark import attention
from relpos_jax.diagnostics.benchmark.attention import Shape
from relpos_jax.diagnostics.benchmark.race import Contender, Contenders, pytorch_peers
from relpos_jax.schemes import Scheme

WINDOW = 128


def causal(shape: Shape, dtype: str) -> Contenders:
    raced = {name: attention.named(name) for name in ("none", "shaw")}
    raced[f"shaw, window of {WINDOW}"] = raced["shaw"] + schemes.Window(WINDOW)
    for name in ("inkling", "deberta", "fire", "forgetting", "log_scale"):
        raced[name] = attention.named(name)
    return _ours(raced, shape, dtype, causal=True)


def beyond_softmax(shape: Shape, dtype: str) -> Contenders:
    raced = {name: attention.named(name) for name in ("none", "sink", "cope", "stick_breaking")}
    return _ours(raced, shape, dtype, causal=True)


def clipped(shape: Shape, dtype: str) -> Contenders:
    raced = {f"rope, clip of {clip}": schemes.RoPE(clip=clip) for clip in (128, 1024, 4096)}
    return _ours({"rope": schemes.RoPE(), **raced}, shape, dtype, causal=True)


def given_positions(shape: Shape, dtype: str) -> Contenders:
    """Rows packed with two sequences, whose positions restart. `jit` hides all the numbers.

    The baseline is a model's call, which promises that each segment is in one piece.
    """
    scheme, (batch, length) = attention.named("shaw"), shape[:2]
    ids, positions = np.divmod(np.tile(np.arange(length, dtype=np.int32), (batch, 1)), length // 2)
    arrays = [jnp.asarray(x, dtype) for x in attention.operands(shape)]

    def step(places: dict[str, Any], *operands: Any) -> Any:
        return attention.both_ways(attention.with_scheme(scheme, **places))(*operands)

    packed = {"kv_segment_ids": ids + 1}
    calls = {
        "promised by a model": packed | {"kv_positions": Consecutive(jnp.asarray(positions))},
        "default positions": packed,
        "given positions": packed | {"kv_positions": positions},
    }
    params = attention.parameters(scheme, shape)
    return {x: Contender.compile(step, y, *arrays, params) for x, y in calls.items()}


def disentangled(shape: Shape, dtype: str) -> Contenders:
    scheme = schemes.DeBERTa()
    contenders = _ours({"none": schemes.NoPE(), "deberta": scheme}, shape, dtype)
    if pytorch := pytorch_peers("transformers"):
        tables = attention.parameters(scheme, shape)
        peer = pytorch.deberta(attention.operands(shape), scheme, tables, dtype)
        contenders["transformers, DeBERTa-v2, on the CPU"] = peer
    return contenders


def grid(shape: Shape, dtype: str) -> Contenders:
    """`Graph` gets a label for each pair of a row's and a column's offset."""
    side = round(shape[1] ** 0.5)
    cells = np.stack(np.divmod(np.arange(shape[1]), side))
    dy, dx = cells[:, None] - cells[:, :, None] + side - 1
    raced = {
        "none": schemes.NoPE(),
        "grid": schemes.GridShaw(side, side),
        "axial_rope": schemes.AxialRoPE(side),
    }
    graph = {"graph": schemes.Graph((2 * side - 1) ** 2, values=False)}
    edges = (dy * (2 * side - 1) + dx)[None]
    return _ours(raced, shape, dtype) | _ours(graph, shape, dtype, edges=edges)


def _ours(raced: Mapping[str, Scheme], shape: Shape, dtype: str, **options: Any) -> Contenders:
    arrays = [jnp.asarray(x, dtype) for x in attention.operands(shape)]
    return {name: attention.ours(scheme, arrays, **options) for name, scheme in raced.items()}
