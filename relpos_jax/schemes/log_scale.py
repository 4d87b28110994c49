"""Queries scaled by the logarithm of the number of keys (Chiang and Cholak 2022)."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Params, Scheme


@dataclasses.dataclass(frozen=True)
class LogScale(Scheme):
    """Multiplies a query that sees n keys by 1 + slope * ln(n / train_length). No parameters.

    That keeps a softmax as sharp over many keys as it was over few. The default slope makes the
    factor ln(n) / ln(train_length). It stays 1 up to `train_length`, unless `shrink` is set.

    The factor also scales the query's products with tables, but no bias.

    >>> LogScale(16).query_factor({}, jnp.array([4, 16, 256])).round(3).tolist()
    [1.0, 1.0, 2.0]
    """

    name = "log_scale"

    train_length: int = 512
    _: dataclasses.KW_ONLY
    slope: float | None = None
    shrink: bool = False

    def __post_init__(self) -> None:
        checks.integer("train_length", self.train_length, 2)
        if self.slope is not None:
            checks.above("slope", self.slope, 0)
        checks.flags(self, "shrink")
        if self.shrink and (self.slope or 0) > (most := 1 / math.log(self.train_length)):
            raise InputError(
                f"slope is {self.slope}, so shrink would turn queries with few keys around; give "
                f"at most {most:.3f}."
            )

    def query_factor(self, params: Params, keys_seen: jax.Array) -> jax.Array:
        counted = jnp.maximum(keys_seen, 1 if self.shrink else self.train_length)
        slope = self.slope or 1 / math.log(self.train_length)
        return 1 + slope * jnp.log(counted.astype(jnp.float32) / self.train_length)
