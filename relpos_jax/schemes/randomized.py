"""Randomised positions (Ruoss et al. 2023)."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Positions, Scheme


@dataclasses.dataclass(frozen=True)
class RandomPositions(Scheme):
    """Gives each training sequence increasing random positions below `max_position`.

    Evaluation draws nothing, so that scores repeat and a cache works: it spaces the tokens so that
    `eval_length` of them span the range. Add it to the scheme that reads the positions:
    `RoPE() + RandomPositions(2048)`.

    Set `eval_length` to the longest test input, or later tokens fall beyond the trained range.

    >>> positions = jnp.array([[0, 1, 2]])
    >>> RandomPositions(2048).reposition(positions, positions * 0 + 1, keys=None).tolist()
    [[0, 32, 64]]
    """

    name = "random"
    keeps_offsets = False

    max_position: int = 2048
    _: dataclasses.KW_ONLY
    eval_length: int = 64

    def __post_init__(self) -> None:
        checks.integer("eval_length", self.eval_length, 1)
        checks.integer("max_position", self.max_position, self.eval_length)

    @property
    def _stride(self) -> int:
        return self.max_position // self.eval_length

    def reposition(
        self, positions: Positions, segment_ids: Positions, keys: jax.Array | None
    ) -> Positions:
        if keys is None:
            return positions * self._stride
        return positions + jax.vmap(self._skips)(keys, segment_ids)

    def _skips(self, key: jax.Array, segment_ids: jax.Array) -> jax.Array:
        """How many positions are skipped before each token, so that all subsets are equally likely.

        Sorted independent draws would make neighbouring positions too rare. A Polya urn is exact:
        each token draws one of the possible values, or else the value of an earlier token.
        """
        order = jnp.argsort(segment_ids, stable=True)
        ids, slots = segment_ids[order], jnp.arange(len(order))
        start, end = (jnp.searchsorted(ids, ids, side) for side in ("left", "right"))
        choices = jnp.maximum(self.max_position - (end - start), 0) + 1
        draws = jax.random.randint(key, ids.shape, 0, choices + slots - start)
        copied = jnp.where(draws < choices, slots, start + draws - choices)
        for _ in range(len(order).bit_length()):
            copied = copied[copied]
        _, skips = jax.lax.sort((ids, draws[copied]), num_keys=2)
        return jnp.zeros_like(skips).at[order].set(skips)

    def longest_input(self, num_positions: int | None) -> int:
        if num_positions is None:
            return self.max_position
        if num_positions < self.max_position:
            return 0
        return min(self.max_position, (num_positions - 1) // self._stride + 1)
