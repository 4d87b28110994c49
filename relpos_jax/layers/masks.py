"""Flax's masks, which may be numbers, and the inputs that masks and segments leave unused."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.errors import InputError, checks


def as_booleans(mask: Any, inputs_q: jax.Array) -> tuple[Any, jax.Array]:
    """Returns the mask, and `inputs_q`: made NaN if `jit` hides that the mask is additive."""
    known = not isinstance(mask, jax.core.Tracer)
    mask = np.asarray(mask) if known else mask
    if mask.dtype == bool:
        return mask, inputs_q
    is_usual = (mask >= 0).all()
    if known and not is_usual:
        raise InputError(
            f"mask holds {mask.min()}, like a mask that is added to the logits, but here any "
            "number other than 0 means that a key is seen; give `mask == 0`."
        )
    return mask != 0, inputs_q if known else checks.poison(inputs_q, is_usual)


def blank(x: jax.Array, segment_ids: Any, mask: Any, axis: int) -> jax.Array:
    """Zeroes unused tokens, since a NaN in them would reach the gradients of the projections.

    `axis` is that of these tokens in the mask: -2 for queries, -1 for keys.
    """
    rules = [] if segment_ids is None else [jnp.asarray(segment_ids) != 0]
    if mask is not None:
        mask = mask.reshape((1,) * (3 - mask.ndim) + mask.shape)
        rules.append(mask.any((-3, -3 - axis)))
    for used in rules:
        # What does not fit is left for `attention` to name.
        sizes = zip(used.shape[::-1], x.shape[-2::-1], strict=False)
        if used.ndim < x.ndim and all(n in (1, full) for n, full in sizes):
            x = jnp.where(used[..., None], x, 0)
    return x


def is_partly_causal(mask: Any) -> Any:
    """Which rows of a square mask show some later keys, and hide pairs only in that direction."""
    slots = (jnp if isinstance(mask, jax.Array) else np).arange(mask.shape[-1])
    real, later = mask.diagonal(0, -2, -1), slots[:, None] < slots
    hidden = ~mask & mask.swapaxes(-2, -1) & real[..., None] & real[..., None, :]
    shows, hides = ((x & later).any((1, 2, 3)) for x in (mask & real[..., None], hidden))
    return shows & hides & ~(hidden & ~later).any((1, 2, 3))


def align_first_slots(
    queries: int, keys: int, mask: Any, per_token: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """NNX's `is_causal`, whose queries are the first slots, whereas ours are the last."""
    if per_token["q_positions"] is None:
        per_token = per_token | {"q_positions": np.arange(queries)}
    earlier = jnp.tri(queries, keys, dtype=bool)
    return earlier if mask is None else mask & earlier, per_token
