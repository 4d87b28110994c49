"""The one record of a side's tokens: the queries, or the keys."""

from typing import Any

import jax
from flax import struct
from jaxtyping import Array, Bool, Float, Int


class Side(struct.PyTreeNode):
    """The queries or the keys of a call. In self-attention, the queries are the last keys.

    `prepare` gets the call's new tokens. `token_terms` gets all the keys, a cache's included.
    """

    vectors: Float[Array, "b n h d"]
    """In `prepare`, q or k. In `token_terms`, scale * q, and k as the scheme alone prepares it."""
    positions: Any
    """Integers [#b, n]. Or, for a scheme that `reads` them, `Times` or integers [#b, n, axes]."""
    slots: Int[Array, " n"]
    """Each token's index along the keys' axis."""
    segment_ids: Any
    """Integers [#b, n]: equal within a sequence, and 0 for padding."""
    counts: Any = None
    """Integers [#b, n]: `positions`, or if those are of another kind, the tokens counted from 0."""
    content: Any = None
    """In `token_terms`, `vectors` with any `Terms.query_bias` added to the queries."""
    inputs: Any = None
    """In `prepare`, the layer's input [b, n, features], if the scheme `needs_inputs`."""
    derived: Any = None
    """What the scheme's `derive` returned."""
    random_keys: jax.Array | None = None
    """In training, a random key for each row, if the scheme `needs_key`. Otherwise None."""
    whole: bool = struct.field(pytree_node=False, default=False)
    """Whether each row is known to be one whole sequence, whose positions only count its tokens."""

    # The core's own. It hands each part of a sum a copy with that part's share.

    coordinates: Any = None
    """Real positions, or those with several axes. `positions` then count the tokens."""
    alone: dict[str, jax.Array] = struct.field(default_factory=dict)
    """The keys as each part that reads them prepares them, if others change them too."""

    @property
    def real(self) -> Bool[Array, "#b n"]:
        """False for padding."""
        return self.segment_ids != 0
