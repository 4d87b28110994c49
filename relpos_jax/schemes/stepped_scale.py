"""The temperature of Llama 4 and Ministral 3, which changes in steps with the query's position."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.side import Side


@dataclasses.dataclass(frozen=True)
class SteppedScale(Scheme):
    """Multiplies the query at position i by 1 + slope * ln(1 + (i + start) // step).

    `start` is 1 in Llama 4 and 0 in Ministral 3. The factor is 1 at all positions before the first
    step. Unlike `LogScale`, it ignores how many keys are seen, and scales no table's term.

    >>> from relpos_jax import attention
    >>> x, at = jnp.arange(2.0).reshape(1, 2, 1, 1), jnp.array([[0, 8191]])
    >>> round(attention(x, x, x, SteppedScale(), kv_positions=at)[0, 1].item(), 3)
    0.744
    """

    name = "stepped_scale"
    pairwise = True

    step: int = 8192
    _: dataclasses.KW_ONLY
    slope: float = 0.1
    start: int = 1

    def __post_init__(self) -> None:
        checks.integer("step", self.step, 1)
        checks.above("slope", self.slope, 0)
        checks.integer("start", self.start, 0)

    def prepare(self, params: Params, queries: Side, keys: Side) -> tuple[jax.Array, jax.Array]:
        steps = jnp.maximum(queries.positions + self.start, 0) // self.step
        factor = 1 + self.slope * jnp.log1p(steps.astype(jnp.float32))
        return queries.vectors * factor[..., None, None], keys.vectors
