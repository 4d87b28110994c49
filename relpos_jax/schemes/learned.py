"""A learned vector per position, added to the input."""

import dataclasses

import jax

from relpos_jax.errors import checks
from relpos_jax.schemes import initializers
from relpos_jax.schemes.base import Params, Positions, Scheme


@dataclasses.dataclass(frozen=True)
class Learned(Scheme):
    """Adds a row of the parameter `embedding` [max_length, features] to each token's embedding.

    The first token takes row 0. A position from `max_length` on raises `InputError`, or gives NaN
    where `jit` hides its value.

    >>> Learned(512).init_embedding(jax.random.key(0), features=64)["embedding"].shape
    (512, 64)
    """

    name = "learned"

    max_length: int = 512
    _: dataclasses.KW_ONLY
    initializer: initializers.Initializer = "normal"

    def __post_init__(self) -> None:
        checks.integer("max_length", self.max_length, 1)
        initializers.resolve(self.initializer)

    @property
    def num_positions(self) -> int:
        return self.max_length

    def init_embedding(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        draw = initializers.resolve(self.initializer)
        return {"embedding": draw(key, (self.max_length, features))}

    def embed(self, params: Params, positions: Positions, features: int) -> jax.Array:
        remedy = "shorten the input, raise Learned's max_length or use a relative scheme"
        return checks.rows("positions", params["embedding"], positions, remedy)
