"""The phase shift of Sinha et al. 2022: an offset on the positions, and no token in the gap."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from relpos_jax.core.positions import count_positions
from relpos_jax.errors import InputError, checks
from relpos_jax.models import Tokens

# Positions are 32-bit, and a sequence must fit after the shift.
_MOST = 2**30


def inputs(batch: Any) -> tuple[Tokens, Tokens | None]:
    """Returns the model's input, and its decoder's if the batch has a `target`.

    Each row has a `shift`, and a `first_shift` for the first token of each of its sequences. Both
    are arrays, so one compilation serves all shifts. A fading model's batch also has a `gate`.

    >>> ids, segments = jnp.array([[7, 8, 9, 7, 8]]), jnp.array([[1, 1, 1, 2, 2]])
    >>> batch = at_shift({"ids": ids, "ids_segment_ids": segments}, 100, all_tokens=False)
    >>> inputs(batch)[0].positions.tolist()
    [[0, 101, 102, 0, 101]]
    """

    def shifted(name: str) -> Tokens:
        segments = batch[f"{name}_segment_ids"]
        counted = count_positions(segments)
        shift = jnp.where(counted == 0, batch["first_shift"][:, None], batch["shift"][:, None])
        return Tokens(batch[name], segments, counted + shift, gate=batch.get("gate"))

    tokens = shifted("ids").replace(type_ids=batch.get("type_ids"))
    return tokens, shifted("target") if "target" in batch else None


def at_shift(batch: dict[str, Any], shift: int, all_tokens: bool) -> dict[str, Any]:
    """Returns the batch with the two fields that `inputs` reads the shift from."""
    shifts = np.full(len(batch["ids"]), shift, np.int32)
    return {**batch, "shift": shifts, "first_shift": shifts * all_tokens}


def check_shifts(name: str, shifts: Sequence[int]) -> None:
    if not shifts or len(set(shifts)) < len(shifts):
        raise InputError(f"{name} is {tuple(shifts)}; give at least one shift, and none twice.")
    for shift in shifts:
        checks.integer(f"A shift in {name}", shift, 0)
        if shift > _MOST:
            raise InputError(f"A shift in {name} is {shift}; give at most {_MOST}.")


def check_room(limit: int | None, shift: int, length: int, place: str) -> None:
    """Refuses a shift that takes the longest input, found at `place`, past a table of `limit`."""
    if limit is None or shift + length <= limit:
        return
    remedy = f"Give shifts up to {limit - length}" if length <= limit else "Shorten the input"
    raise InputError(
        f"A shift of {shift} is past the model's table of {limit} positions: the longest input "
        f"({place}) has {length} tokens. {remedy}, or use a model with relative positions."
    )
