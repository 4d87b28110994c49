"""Shifted absolute position embedding (Kiyono et al. 2021)."""

import dataclasses

import jax

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Positions, Scheme


@dataclasses.dataclass(frozen=True)
class SHAPE(Scheme):
    """Starts each training sequence at a random position from 0 to `max_offset`, inclusive.

    Evaluation starts at `eval_offset`. Add it to an absolute scheme: `Sinusoidal() + SHAPE(100)`.

    The authors' code with a maximum of K has `max_offset` K - 1 and `eval_offset` K.

    >>> positions = jax.numpy.array([[0, 1, 2]])
    >>> SHAPE(100, eval_offset=7).reposition(positions, positions * 0 + 1, None).tolist()
    [[7, 8, 9]]
    """

    name = "shape"
    keeps_offsets = True

    max_offset: int = 100
    _: dataclasses.KW_ONLY
    eval_offset: int = 0

    def __post_init__(self) -> None:
        checks.integer("max_offset", self.max_offset, 0)
        checks.integer("eval_offset", self.eval_offset, 0)

    def reposition(
        self, positions: Positions, segment_ids: Positions, keys: jax.Array | None
    ) -> Positions:
        if keys is None:
            return positions + self.eval_offset

        def draw(key: jax.Array, segment_id: jax.Array) -> jax.Array:
            return jax.random.randint(
                jax.random.fold_in(key, segment_id), (), 0, self.max_offset + 1
            )

        return positions + jax.vmap(jax.vmap(draw, (None, 0)))(keys, segment_ids)

    def longest_input(self, num_positions: int | None) -> int | None:
        if num_positions is None:
            return None
        return num_positions - max(self.max_offset, self.eval_offset)
