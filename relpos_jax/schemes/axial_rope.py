"""RoPE with several axes, as in the vision encoder of Qwen2-VL (Wang et al. 2024)."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.errors import InputError, checks
from relpos_jax.schemes import angles, cells
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.side import Side


@dataclasses.dataclass(frozen=True)
class AxialRoPE(Scheme):
    """Each axis of the positions [batch, n, axes] turns an equal share of a head. No parameters.

    Without such positions, tokens fill a grid of `width` columns row by row. The two halves of a
    head are paired. The first `prefix` tokens, such as a class token, are not turned.

    `base` is as in `RoPE`. This is the scheme of Qwen2-VL's vision encoder.

    >>> x = jnp.array([1.0, 1, 0, 0]).reshape(1, 1, 1, 4)
    >>> [round(float(c), 2) for c in AxialRoPE().rotate(x, jnp.array([[[0, 1]]])).ravel()]
    [1.0, 0.54, 0.0, 0.84]
    """

    name = "axial_rope"
    pairwise = True
    reads = ("axes", "real axes")

    width: int = 32
    base: float = 10000.0
    _: dataclasses.KW_ONLY
    prefix: int = 0

    def __post_init__(self) -> None:
        checks.integer("width", self.width, 1)
        checks.above("base", self.base, 1)
        checks.integer("prefix", self.prefix, 0)

    def prepare(self, params: Params, queries: Side, keys: Side) -> tuple[jax.Array, jax.Array]:
        cells.check_fills(keys, self.width, self.prefix)
        queries, keys = (
            side.replace(positions=cells.of(side, self.width, self.prefix)[0])
            for side in (queries, keys)
        )
        return super().prepare(params, queries, keys)

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        if len(positions.shape) == 2:
            positions = cells.row_by_row(positions, self.width, self.prefix)
        axes, head_dim = positions.shape[2], x.shape[3]
        if head_dim % (2 * axes):
            raise InputError(f"head_dim is {head_dim}; {axes} axes need a multiple of {2 * axes}.")
        waves = angles.sin_cos(positions, angles.frequencies(head_dim // axes, self.base))
        sin, cos = (wave.reshape(*positions.shape[:2], 1, -1) for wave in waves)
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)
