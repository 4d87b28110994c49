"""Fixed sinusoids added to the input (Vaswani et al. 2017)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.errors import checks
from relpos_jax.schemes import angles
from relpos_jax.schemes.base import Params, Positions, Scheme


@dataclasses.dataclass(frozen=True)
class Sinusoidal(Scheme):
    """Adds sines and cosines of the position to each token's embedding. No parameters.

    `convention` is "interleaved" (sin, cos, sin, ...: the paper), "concatenated" (all sines, then
    all cosines) or "tensor2tensor" (concatenated, with the last frequency exactly 1/10000). An odd
    last channel stays zero.

    DistilBERT, Marian and M2M100 use these three, in that order.

    >>> Sinusoidal().embed({}, jnp.array([[0]]), features=4).tolist()
    [[[0.0, 1.0, 0.0, 1.0]]]
    """

    name = "sinusoidal"

    convention: str = "interleaved"

    def __post_init__(self) -> None:
        conventions = ("interleaved", "concatenated", "tensor2tensor")
        checks.choice("convention", self.convention, conventions)

    def embed(self, params: Params, positions: Positions, features: int) -> jax.Array:
        pairs = features // 2
        if self.convention == "tensor2tensor":
            frequencies = 10000.0 ** -np.linspace(0, 1, pairs)
        else:
            frequencies = angles.frequencies(features)[:pairs]
        pair_axis = -1 if self.convention == "interleaved" else -2
        waves = jnp.stack(angles.sin_cos(positions, frequencies), axis=pair_axis)
        return jnp.pad(waves.reshape(*positions.shape, -1), [(0, 0), (0, 0), (0, features % 2)])
