"""Whether a scheme's settings suit the lengths that it was trained and scored at."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from relpos_jax.schemes import Scheme, Side, Terms
from relpos_jax.schemes.base import overrides
from relpos_jax.schemes.per_layer import turns


def caveats(scheme: Scheme, sizes: tuple[int, int, int], trained: int, scored: int) -> list[str]:
    """`sizes` are the model's width, heads and head width. The lengths are the longest ones."""
    scheme = scheme.for_width(sizes[0])
    if not all(part.keeps_offsets for part in scheme.parts):
        return []  # Then a length says nothing of the distances.
    found = (line for layer in turns(scheme) for line in _of_layer(layer, sizes, trained, scored))
    return list(dict.fromkeys(found))


def _of_layer(
    layer: Scheme, sizes: tuple[int, int, int], trained: int, scored: int
) -> Iterator[str]:
    terms = {part: jax.eval_shape(lambda part=part: _terms(part, *sizes)) for part in layer.parts}
    seen = min([scored, *(max(x._sides) for x in terms.values() if x._sides)])
    for part, found in terms.items():
        tables = (*found.tables, *found.query_tables, *found.key_tables)
        last = min(max((max(x.clip) for x in tables if x.clip), default=0), seen - 1)
        if last >= trained:
            yield (
                f"{part.name} has rows for the distances from {trained} to {last}, which are "
                "scored but were never trained."
            )
        if part.num_positions and scored > trained and not overrides(layer, "reposition"):
            yield f"{part.name} has rows from position {trained} on, which were never trained."
        if not _acts(part, found._sides, sizes, trained):
            when = "in training" if _acts(part, found._sides, sizes, scored) else "at all"
            yield f"{part.name} never acted {when}: the inputs were too short for its settings."


def _acts(
    part: Scheme, window: tuple[int, ...] | None, sizes: tuple[int, int, int], length: int
) -> bool:
    if window:
        return min(window) < length
    if not overrides(part, "query_factor") or part.init(jax.random.key(0), *sizes[1:]):
        return True
    factor = part.query_factor({}, jnp.array([1, length]).reshape(1, 2, 1))
    return factor is None or not jnp.allclose(factor, 1)


def _terms(part: Scheme, features: int, heads: int, head_dim: int) -> Terms:
    """Returns the terms for one token, of which only the clips and the window are read."""
    params, first = part.init(jax.random.key(0), heads, head_dim), jnp.zeros((1, 1), jnp.int32)
    vectors, inputs = jnp.zeros((1, 1, heads, head_dim)), jnp.zeros((1, 1, features))
    derived = part.derive(params, vectors, inputs)
    token = Side(vectors, first, first[0], first + 1, content=vectors, derived=derived)
    return part.token_terms(params, token, token, 1.0)
