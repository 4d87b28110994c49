"""Training on short inputs as if they had many more far keys."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class Crowding(Scheme):
    """In training alone, keys at or beyond `clip` weigh up to `most` times as much. No parameters.

    Under a clip, a longer input differs only in how many far keys it has, and adding ln m to a
    logit makes its key count m times. Each row draws ln m uniformly up to ln `most`, and gives it
    to a random half of its keys. Add it to a scheme with the same clip: `Shaw(2) + Crowding(2)`.

    `attention` draws if it is given a `dropout_key`, a layer unless it is `deterministic`, and a
    model whenever it would drop out. Where far keys must be found, as in recall, it may do harm.

    >>> from relpos_jax import attention
    >>> x = jnp.ones((1, 4, 1, 2))
    >>> attention(x, x, x, Crowding(2), return_weights=True)[1][0, 0, 0].tolist()
    [0.25, 0.25, 0.25, 0.25]
    """

    name = "crowding"
    pairwise = True
    shift_invariant = True
    needs_key = True

    clip: int = 16
    most: float = 1e6

    def __post_init__(self) -> None:
        checks.integer("clip", self.clip, 1)
        checks.above("most", self.most, 1)

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        if keys.random_keys is None:
            return Terms()

        def draw(key: jax.Array) -> jax.Array:
            of_size, of_half = jax.random.split(key)
            log_m = jax.random.uniform(of_size, (), jnp.float32, 0, math.log(self.most))
            return log_m * jax.random.bernoulli(of_half, shape=keys.slots.shape)

        i, j = queries.positions[..., None], keys.positions[..., None]
        gains = jax.vmap(draw)(keys.random_keys)[..., None]
        return Terms(pair_scores=(PairScore.of(self._gain, i, (j, gains)),))

    def _gain(self, i: jax.Array, of_key: tuple[jax.Array, jax.Array]) -> jax.Array:
        j, gains = of_key
        return jnp.where(abs(j - i) >= self.clip, gains, 0)
