"""All that a scheme may say about itself. `Scheme` adds what follows from that."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
from jaxtyping import Array, Float, Int

from relpos_jax.schemes.side import Side
from relpos_jax.schemes.sight import Sight
from relpos_jax.schemes.terms import Terms

Params = Mapping[str, Any]
Positions = Int[Array, "#b n"]

IN_ATTENTION = ("prepare", "rotate", "terms", "token_terms")
_PROMISES = {
    "keeps_offsets": ("reposition",),
    "shift_invariant": IN_ATTENTION,
    "reads": IN_ATTENTION,
    "_sight": IN_ATTENTION,
    "pairwise": ("prepare", "token_terms"),
}


class Interface:
    """What a scheme overrides. The defaults do nothing."""

    name: ClassVar[str]
    """Its name in configs, and the key of its parameters in a sum."""

    needs_edges: ClassVar[bool] = False
    """Whether its tables go by the `edges` of a call."""

    needs_inputs: ClassVar[bool] = False
    """Whether `derive` or `prepare` reads the layer's input."""

    needs_causal: ClassVar[bool] = False
    """Whether it has a meaning only where no query sees a later key."""

    needs_key: ClassVar[bool] = False
    """Whether it draws random numbers in training, from `Side.random_keys`."""

    reads: ClassVar[tuple[str, ...] | None] = ()
    """The positions that it takes besides integers: "real" ones, several "axes", or "real axes"."""

    zeroed: ClassVar[tuple[str, ...] | None] = None
    """The parameters that a retrofit sets to zero, so that it adds nothing; None for all."""

    keeps_offsets: ClassVar[bool | None] = True
    """True promises that `reposition` only shifts each sequence, which allows faster attention.

    False says that it spreads them out, in a way that no memory can follow. None says nothing.
    """

    shift_invariant: ClassVar[bool | None] = True
    """True promises that `prepare` and its terms together depend on offsets alone.

    They may then be given a packed sequence's slots in place of its positions.
    """

    pairwise: ClassVar[bool | None] = True
    """True promises that a hidden key changes nothing, nor does a slot but by its order.

    A cache may then drop the keys that a window hides. False says that a pair also depends on the
    keys between the two, but on no others. None says nothing.
    """

    share_layers: bool = False
    """Whether the layers of a stack use one set of parameters."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A class that replaces a method does not inherit the promises made about it."""
        super().__init_subclass__(**options)

        def depth(name: str) -> int:
            return next(i for i, owner in enumerate(cls.__mro__) if name in vars(owner))

        for promise, methods in _PROMISES.items():
            if min(map(depth, methods)) < depth(promise):
                setattr(cls, promise, None)

    @property
    def _sight(self) -> Sight | None:
        """How far back it lets a query see, if a cache may drop the rest."""
        return None

    # In attention.

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, Any]:
        """Returns the parameters for one attention layer."""
        return {}

    def prepare(self, params: Params, queries: Side, keys: Side) -> tuple[jax.Array, jax.Array]:
        """Returns the q and k [b, n, heads, width] whose product is taken. A cache keeps that k.

        It works token by token, and may widen both alike.
        """
        q, k = (self.rotate(side.vectors, side.positions) for side in (queries, keys))
        return q, k

    def rotate(self, x: Float[Array, "b n h d"], positions: Positions) -> Float[Array, "b n h d"]:
        """A short form of `prepare`, for a scheme that treats queries and keys alike."""
        return x

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        """A short form of `token_terms`, for a scheme that need not know the tokens."""
        return Terms()

    def derive(self, params: Params, vectors: Float[Array, "b n h d"], inputs: Any) -> Any:
        """Returns arrays [b, n, ...] for `token_terms`, which a cache keeps for its keys.

        It works token by token, on the queries or the keys before `prepare`. `inputs` is the
        layer's input [b, n, features] if the scheme `needs_inputs`.
        """
        return None

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        """Returns what the scheme does to each pair of a query and a key."""
        return self.terms(params, queries.vectors.shape[2], scale)

    def query_factor(
        self, params: Params, keys_seen: Int[Array, "#b q #h"]
    ) -> Float[Array, "#b q #h"] | None:
        """Returns what multiplies each query, given how many keys it sees."""
        return None

    def for_decoder(self) -> Self:
        """Returns the form that causal attention uses."""
        return self

    def for_width(self, features: int) -> Self:
        """Returns the form for a layer whose input is `features` wide."""
        return self

    # At the model's input.

    def init_embedding(self, key: jax.Array, features: int) -> dict[str, Any]:
        """Returns the parameters for `embed`."""
        return {}

    def embed(
        self, params: Params, positions: Positions, features: int
    ) -> Float[Array, "#b n features"] | None:
        """Returns what is added to the token embeddings."""
        return None

    def reposition(
        self, positions: Positions, segment_ids: Positions, keys: jax.Array | None
    ) -> Positions:
        """Changes the positions. `keys` has a random key per row, or is None in evaluation."""
        return positions

    @property
    def num_positions(self) -> int | None:
        """How many positions it has room for, if not all."""
        return None

    def longest_input(self, num_positions: int | None) -> int | None:
        """The most tokens that `reposition` keeps within `num_positions`."""
        return num_positions
