"""A model's input."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.core.positions import kind_of
from relpos_jax.errors import InputError, checks


class Tokens(struct.PyTreeNode):
    """Token ids, and what places them.

    `segment_ids` mark packed sequences, each in one piece, and padding, with 0. `positions` restart
    at 0 in each segment by default, which is also the fast path. `edges` are `Graph`'s labels.
    `type_ids` tell BERT the two texts of a pair apart. `gate` multiplies each row's absolute
    position embeddings, also those of the tokens that `generate` and `beam_search` write for it.
    Positions may also be real or have several axes, for a scheme that reads those.

    >>> Tokens(jnp.array([[5, 6, 7]])).segments.tolist()
    [[1, 1, 1]]
    """

    ids: Int[Array, "b n"]
    segment_ids: Int[Array, "b n"] | None = None
    positions: Int[Array, "b n"] | None = None
    edges: Int[Array, "b n n"] | None = None
    type_ids: Int[Array, "b n"] | None = None
    gate: Float[Array, " b"] | None = None
    vectors: Float[Array, "b n width"] | None = None

    @classmethod
    def of_vectors(cls, vectors: Float[Array, "b n width"], **others: Any) -> "Tokens":
        """Vectors, such as an image's patches, in place of ids. A model learns to project them."""
        checks.array("vectors", vectors, jnp.floating, batch=None, length=None, width=None)
        return cls(jnp.zeros(vectors.shape[:2], jnp.int32), vectors=vectors, **others)

    @property
    def segments(self) -> Int[Array, "b n"]:
        """The segment ids, with the default filled in."""
        if self.segment_ids is None:
            return jnp.ones_like(self.ids, jnp.int32)
        return checks.int32("segment_ids", self.segment_ids)[0]

    def check_unbroken(self, before: Int[Array, "b m"] | None = None) -> Bool[Array, " b"]:
        """Refuses a segment in several pieces. Under `jit`, returns the rows that have none.

        `before` are the segment ids of a memory, which these tokens follow.
        """
        own = np.ones(self.ids.shape, np.int32) if self.segment_ids is None else self.segment_ids
        parts = [own] if before is None else [before, own]
        known = not any(isinstance(part, jax.core.Tracer) for part in parts)
        xp: Any = np if known else jnp
        ids = xp.pad(xp.hstack(parts), [(0, 0), (1, 0)])

        def pieces(ids: Any) -> Any:
            return ((ids[:, 1:] != ids[:, :-1]) & (ids[:, 1:] != 0)).sum(1)

        # Sorting joins each segment's pieces.
        unbroken = pieces(ids) == pieces(xp.pad(xp.sort(ids, axis=1), [(0, 0), (1, 0)]))
        if known and not unbroken.all():
            remedy = (
                "; move the padding to its ends, or give positions too"
                if before is None
                else ", counting the memory's; give new documents new ids, and pad only at the end"
            )
            raise InputError(
                f"Row {unbroken.argmin()} of segment_ids has a segment in several pieces{remedy}."
            )
        return unbroken

    def check(self) -> None:
        """Raises `InputError` unless the arrays fit together."""
        if getattr(self.ids, "ndim", 2) == 3:
            raise InputError("ids has three axes; give vectors as Tokens.of_vectors(vectors).")
        checks.array("ids", self.ids, jnp.integer, batch=None, length=None)
        batch, length = self.ids.shape
        if not batch * length:
            raise InputError(f"ids has shape {self.ids.shape}; no axis may be empty.")
        for name in ("segment_ids", "positions", "type_ids"):
            value = getattr(self, name)
            if value is not None and not (name == "positions" and kind_of(value)):
                checks.array(name, value, jnp.integer, batch=batch, length=length)
        if self.vectors is not None:
            checks.array(
                "vectors", self.vectors, jnp.floating, batch=batch, length=length, width=None
            )
        if self.gate is not None:
            checks.array("gate", self.gate, jnp.floating, batch=batch)


def check_tokens(name: str, value: object) -> None:
    if not isinstance(value, Tokens):
        raise InputError(f"{name} is a {type(value).__name__}; give rp.models.Tokens(ids).")
    value.check()


def check_unpacked(source: Tokens) -> jax.Array:
    """Raises if a row holds several segments or, under `jit`, returns which rows do not."""
    ids: Any = source.segments if source.segment_ids is None else source.segment_ids
    known = not isinstance(ids, jax.core.Tracer)
    ids = np.asarray(ids) if known else ids
    unpacked = ((ids == 0) | (ids == ids.max(1, keepdims=True))).all(1)
    if known and not unpacked.all():
        raise InputError(
            f"Row {unpacked.argmin()} of source holds several segments; give each its own row."
        )
    return unpacked
