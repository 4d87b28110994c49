"""Schemes that are made for one kind of input: long causal texts, packed rows and grids."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from relpos_jax import schemes
from relpos_jax.diagnostics.benchmark import attention
from relpos_jax.diagnostics.benchmark.attention import Shape
from relpos_jax.diagnostics.benchmark.race import Contender, Row, Rules, race
from relpos_jax.schemes import Scheme

WINDOW = 128


def causal(shape: Shape, dtype: str, rules: Rules) -> list[Row]:
    shaw = schemes.Shaw(attention.CLIP)
    names = ("inkling", "deberta", "fire", "forgetting", "log_scale")
    raced = {
        "none": schemes.NoPE(),
        "shaw": shaw,
        f"shaw, window of {WINDOW}": shaw + schemes.Window(WINDOW),
        **{name: schemes.from_config({"scheme": name}) for name in names},
    }
    return race(_ours(raced, shape, dtype, causal=True), rules)


def clipped(shape: Shape, dtype: str, rules: Rules) -> list[Row]:
    raced = {f"rope, clip of {clip}": schemes.RoPE(clip=clip) for clip in (128, 1024, 4096)}
    return race(_ours({"rope": schemes.RoPE(), **raced}, shape, dtype, causal=True), rules)


def given_positions(shape: Shape, dtype: str, rules: Rules) -> list[Row]:
    """Rows packed with two sequences, whose positions restart and are hidden by `jit`."""
    scheme, (batch, length) = schemes.Shaw(attention.CLIP), shape[:2]
    ids, positions = np.divmod(np.tile(np.arange(length, dtype=np.int32), (batch, 1)), length // 2)
    arrays = [jnp.asarray(x, dtype) for x in attention.operands(shape)]

    def step(places: dict[str, Any], *operands: Any) -> Any:
        return attention.both_ways(attention.with_scheme(scheme, "auto", **places))(*operands)

    packed = {"kv_segment_ids": ids + 1}
    calls = {"default positions": packed, "given positions": packed | {"kv_positions": positions}}
    params = attention.parameters(scheme, shape)
    return race({x: Contender.compile(step, y, *arrays, params) for x, y in calls.items()}, rules)


def disentangled(shape: Shape, dtype: str, rules: Rules) -> list[Row]:
    scheme = schemes.DeBERTa()
    contenders = _ours({"none": schemes.NoPE(), "deberta": scheme}, shape, dtype)
    if all(map(importlib.util.find_spec, ["torch", "transformers"])):
        # The module imports PyTorch, which is optional.
        from relpos_jax.diagnostics.benchmark import pytorch

        tables = attention.parameters(scheme, shape)
        peer = pytorch.deberta(attention.operands(shape), scheme, tables, dtype)
        contenders["transformers, DeBERTa-v2, on the CPU"] = peer
    return race(contenders, rules)


def grid(shape: Shape, dtype: str, rules: Rules) -> list[Row]:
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
    return race(_ours(raced, shape, dtype) | _ours(graph, shape, dtype, edges=edges), rules)


def _ours(
    raced: Mapping[str, Scheme], shape: Shape, dtype: str, **options: Any
) -> dict[str, Contender]:
    arrays = [jnp.asarray(x, dtype) for x in attention.operands(shape)]
    return {
        name: Contender.compile(
            attention.both_ways(attention.with_scheme(scheme, "auto", **options)),
            *arrays,
            attention.parameters(scheme, shape),
        )
        for name, scheme in raced.items()
    }
