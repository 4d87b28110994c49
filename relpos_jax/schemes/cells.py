"""Where tokens lie on a grid, after a prefix of class and register tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.side import Side


def row_by_row(counts: Int[Array, "#b n"], width: int, prefix: int) -> Int[Array, "#b n 2"]:
    """Returns each token's row and column. Those of the prefix are 0."""
    return jnp.stack(jnp.divmod(counts - jnp.clip(counts, 0, prefix), width), axis=-1)


def of(side: Side, width: int, prefix: int) -> tuple[Any, Bool[Array, "#b n"]]:
    """Returns the cells [#b, n, axes], which are 0 in the prefix, and which tokens are in that."""
    is_counted = len(side.positions.shape) == 2
    counts = side.positions if is_counted else side.counts
    in_prefix = (counts >= 0) & (counts < prefix)
    if is_counted:
        return row_by_row(side.positions, width, prefix), in_prefix
    return jax.tree.map(lambda x: jnp.where(in_prefix[..., None], 0, x), side.positions), in_prefix


def within(side: Side, height: int, width: int, prefix: int) -> tuple[jax.Array, ...]:
    """`of`, for a grid with edges. It also returns which tokens are known to lie within them."""
    cells, in_prefix = of(side, width, prefix)
    checks.array("positions", cells, jnp.integer, batch=None, n=None, axes=2)
    cells, remedy = jnp.where(side.real[..., None], cells, 0), "raise the grid's height or width"
    valid = checks.indices("positions", cells[..., 0], height, remedy)
    return cells, in_prefix, valid & checks.indices("positions", cells[..., 1], width, remedy)


def check_fills(tokens: Side, width: int, prefix: int) -> None:
    """One more token, such as a class token, would move every patch by a cell."""
    length = len(tokens.slots)  # A model's `init` often gets just one token.
    if tokens.whole and length > 1 and (length - prefix) % width:
        raise InputError(
            f"{length} tokens do not fill a grid of width {width} after a prefix of {prefix}; "
            "correct the width, count class and register tokens in prefix, or give each token's "
            "cell as positions [batch, length, 2]."
        )
