"""The calls of `attention` that are checked, and what the literal formula gives for them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.core.attention import attention
from relpos_jax.diagnostics.check import formulas
from relpos_jax.schemes import ALiBi, Graph, NoPE, RoPE, Scheme, Shaw, T5Bias, TransformerXL

# More than two of the kernels' tiles, and heads as wide as a real model's.
ROWS, LENGTH, HEADS, WIDTH = 2, 320, 2, 64
_DIRECTIONS, _STEP = 3, 1e-7


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    title: str
    scheme: Scheme
    dtypes: tuple[str, ...]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    queries: int = LENGTH
    keys: int = LENGTH
    kv_heads: int = HEADS
    split: str | None = None
    """Spreads the "rows" or the "length" over several devices."""

    @functools.cached_property
    def operands(self) -> dict[str, Any]:
        """The arguments that have a gradient. Every number type holds their values exactly."""
        rng = np.random.default_rng(0)
        q, kv = (
            np.empty((ROWS, self.queries, HEADS, WIDTH)),
            np.empty((ROWS, self.keys, self.kv_heads, WIDTH)),
        )
        params = jax.eval_shape(lambda: self.scheme.init(jax.random.key(0), HEADS, WIDTH))
        shapes = {"q": q, "k": kv, "v": kv, "params": params}
        return jax.tree.map(lambda x: rng.integers(-64, 65, x.shape).astype("f") / 64, shapes)

    @functools.cached_property
    def d_out(self) -> np.ndarray:
        return np.random.default_rng(1).integers(-64, 65, self.operands["q"].shape).astype("f") / 64

    def errors(self, out: jax.Array, gradients: Any) -> dict[str, float]:
        """The largest error of the output, and each gradient's error, relative to their sizes.

        A gradient is compared with the formula's slopes along random directions. For a direction of
        standard normal numbers, the difference is on average the norm of the gradient's error.
        """
        expected, slopes = self._expected
        errors = {"output": np.abs(formulas.float64(out) - expected).max() / np.abs(expected).max()}
        for (path, found), (directions, wanted) in zip(
            jax.tree.leaves_with_path(formulas.float64(gradients)), slopes, strict=True
        ):
            difference = np.tensordot(directions, found, found.ndim) - wanted
            size = max(np.linalg.norm(found), 1.0)
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            errors[f"gradient of {name}"] = np.sqrt(np.mean(difference**2)) / size
        return {name: float(error) for name, error in errors.items()}

    @functools.cached_property
    def _expected(self) -> tuple[np.ndarray, list[tuple[np.ndarray, list[float]]]]:
        options = {name: x for name, x in self.options.items() if "dropout" not in name}
        literal = functools.partial(
            formulas.attention, scheme=self.scheme, dropout=self._dropout(), **options
        )
        leaves, structure = jax.tree.flatten(formulas.float64(self.operands))
        out = literal(**jax.tree.unflatten(structure, leaves))

        def slope(index: int, direction: np.ndarray) -> float:
            moved = [x + _STEP * direction if i == index else x for i, x in enumerate(leaves)]
            return (
                np.vdot(literal(**jax.tree.unflatten(structure, moved)) - out, self.d_out) / _STEP
            )

        rng = np.random.default_rng(2)
        directions = [rng.standard_normal((_DIRECTIONS, *x.shape)) for x in leaves]
        return out, [(xs, [slope(i, x) for x in xs]) for i, xs in enumerate(directions)]

    def _dropout(self) -> Any:
        """The factor on each weight. Attention to values that are one-hot shows which are kept."""
        options = {name: x for name, x in self.options.items() if "dropout" in name}
        if not options:
            return 1.0
        q, k = (jnp.zeros((ROWS, n, HEADS, 1)) for n in (self.queries, self.keys))
        weights = jax.jit(functools.partial(attention, implementation="dense", **options))(
            q, k, k + jnp.eye(self.keys)[:, None]
        )
        return (np.asarray(weights).swapaxes(1, 2) > 0) / (1 - options["dropout_rate"])


def calls() -> list[Call]:
    rng, slots = np.random.default_rng(3), np.arange(LENGTH, dtype=np.int32)
    segments = np.stack([1 + (slots >= 70) + (slots >= 270), (slots < 300) * (1 + (slots >= 9))])
    counted = np.stack([slots - np.argmax(row[:, None] == row, axis=1) for row in segments])
    causal = {"causal": True}
    packed = {**causal, "kv_segment_ids": segments, "kv_positions": counted}
    dropout = {"dropout_rate": 0.25, "dropout_key": jax.random.key(0)}
    graph = {
        "edges": rng.integers(0, 5, (ROWS, 96, 96)),
        "mask": rng.random((ROWS, 1, 96, 96)) < 0.7,
        "kv_positions": rng.integers(1, 4, (ROWS, 96)).cumsum(1),
    }
    full, half, shaw = ("float32",), ("bfloat16",), Shaw(16)
    rows = "rows" if jax.device_count() > 1 else None
    short = {**causal, "kv_segment_ids": segments[:, 160:]}
    padded = {"kv_segment_ids": np.stack([slots >= 9, slots < 131])[:, :160].astype(np.int32)}
    found = [
        Call("Shaw", shaw, full + half, split=rows),
        Call("Shaw, packed, dropout", Shaw((20, 3), per_head=True), full, packed | dropout),
        Call("no positions", NoPE(), ("float16",)),
        Call("RoPE, causal, grouped heads", RoPE(), half, causal, kv_heads=1, split=rows),
        Call("T5 + ALiBi, 131 of 299 queries", T5Bias() + ALiBi(), full, causal, 131, 299),
        Call("Transformer-XL, segments", TransformerXL(24, features=8), full, short, 160, 160),
        Call("T5, padding", T5Bias(max_distance=32), half, padded, 160, 160),
        Call("graph + Shaw, mask, gaps", Graph(5) + shaw, full, graph, 96, 96),
    ]
    if jax.device_count() > 1:
        found.append(Call("Shaw, length split", shaw, full, causal, split="length"))
    return found
