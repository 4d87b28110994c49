"""The interface of a position scheme, and the sum of several."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from relpos_jax.errors import InputError
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.sight import Sight
from relpos_jax.schemes.terms import Terms, total

Params = Mapping[str, Any]
Positions = Int[Array, "#b n"]

_IN_ATTENTION = ("prepare", "rotate", "terms", "token_terms")
_PROMISES = {
    "keeps_offsets": ("reposition",),
    "shift_invariant": _IN_ATTENTION,
    "reads": _IN_ATTENTION,
    "ignores_positions": _IN_ATTENTION,
    "sight": _IN_ATTENTION,
    "pairwise": ("prepare", "token_terms"),
}


class Scheme:
    """A way to tell a Transformer where its tokens are. Frozen and hashable; holds no arrays.

    A subclass is a frozen dataclass with a `name`. It overrides the methods for the places where
    it acts; the defaults do nothing.

    Two options recur. `share_layers` gives all layers of a stack one set of parameters.
    `initializer` draws the tables: "glorot", "normal" (with variance 1 / the last axis), "unit",
    "zeros", or a function of a key and a shape.
    """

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

    ignores_positions: ClassVar[bool | None] = True
    """True promises that attention under it is the same at any positions."""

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
    def in_attention(self) -> bool:
        """False for a scheme that acts on the model's input alone."""
        acts = overrides(self, *_IN_ATTENTION, "query_factor")
        return acts or not overrides(self, "embed", "reposition")

    @property
    def stands_alone(self) -> bool:
        """False for a scheme that only changes the positions that another one reads."""
        return overrides(self, *_IN_ATTENTION, "embed") or not overrides(self, "reposition")

    @property
    def sight(self) -> Sight | None:
        """How far back it lets a query see, if not all the way."""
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

    def for_decoder(self) -> Scheme:
        """Returns the form that causal attention uses."""
        return self

    def for_width(self, features: int) -> Scheme:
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

    # Not for overriding.

    @property
    def parts(self) -> tuple[Scheme, ...]:
        """The schemes of a sum; or this one alone."""
        return (self,)

    @property
    def length_limit(self) -> int | None:
        """The most tokens that a sequence may have, if there is a limit."""
        limit = min((p.num_positions for p in self.parts if p.num_positions), default=None)
        for part in reversed(self.parts):
            limit = part.longest_input(limit)
        return limit

    def for_layer(self, index: int) -> Scheme:
        """Returns the scheme of that layer of a stack."""
        return self

    def check_length(self, length: int) -> None:
        """Raises `InputError` if a sequence of this length has no room."""
        if self.length_limit is not None and length > self.length_limit:
            raise InputError(
                f"{self!r} has positions for {self.length_limit} tokens, but {length} are needed; "
                "use shorter sequences, raise its limit or use a relative scheme."
            )

    def is_absolute(self, features: int) -> bool:
        """Whether it adds anything to the input. Asking `embed` covers users' own schemes too."""

        def embed() -> jax.Array | None:
            params = self.init_embedding(jax.random.key(0), features)
            return self.embed(params, jnp.zeros((1, 1), jnp.int32), features)

        return jax.eval_shape(embed) is not None

    def select(self, wanted: Callable[[Scheme], bool] = lambda part: True) -> Scheme:
        """Returns the wanted parts as a sum, whose parameters are keyed by name."""
        return Sum(tuple(part for part in self.parts if wanted(part)))

    def __add__(self, other: Scheme) -> Scheme:
        if not isinstance(other, Scheme) or hasattr(other, "__radd__"):
            return NotImplemented
        return Sum(self.parts + other.parts)


def overrides(scheme: Scheme, *methods: str) -> bool:
    """Whether any part of `scheme` has its own form of any of these methods."""
    kinds = [type(part) for part in scheme.parts]
    return any(getattr(kind, x) is not getattr(Scheme, x) for kind in kinds for x in methods)


@dataclasses.dataclass(frozen=True)
class Sum(Scheme):
    """Schemes acting together. Those that have parameters keep them under their name."""

    summands: tuple[Scheme, ...]

    def __post_init__(self) -> None:
        names = [part.name for part in self.parts]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"The scheme {name!r} occurs twice in a sum; give it once.")
        turning = [part for part in self.parts if overrides(part, "prepare", "rotate")]
        if len(turning) > 1 and any(getattr(part, "_undoes_rotation", False) for part in turning):
            raise InputError(f"{self!r} has a clipped rotation beside another; leave one out.")
        if self.length_limit is not None and self.length_limit < 1:
            raise InputError(
                f"{self!r} moves tokens beyond its table of positions; raise its max_length."
            )

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts)) or "NoPE()"

    @property
    def parts(self) -> tuple[Scheme, ...]:
        return self.summands

    def _init(
        self, key: jax.Array, init: Callable[[Scheme, jax.Array], dict[str, Any]]
    ) -> dict[str, Any]:
        # A part's key comes from its name, so adding a part leaves the others' draws alone.
        params = {
            part.name: init(part, jax.random.fold_in(key, zlib.crc32(part.name.encode())))
            for part in self.parts
        }
        return {name: values for name, values in params.items() if values}

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, Any]:
        return self._init(key, lambda part, key: part.init(key, num_heads, head_dim))

    def init_embedding(self, key: jax.Array, features: int) -> dict[str, Any]:
        return self._init(key, lambda part, key: part.init_embedding(key, features))

    def rotate(self, x: jax.Array, positions: Positions) -> jax.Array:
        for part in self.parts:
            x = part.rotate(x, positions)
        return x

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        return sum((p.terms(params.get(p.name, {}), num_heads, scale) for p in self.parts), Terms())

    def for_decoder(self) -> Sum:
        return Sum(tuple(part.for_decoder() for part in self.parts))

    def for_width(self, features: int) -> Sum:
        return Sum(tuple(part.for_width(features) for part in self.parts))

    def embed(self, params: Params, positions: Positions, features: int) -> jax.Array | None:
        return total(p.embed(params.get(p.name, {}), positions, features) for p in self.parts)

    def reposition(
        self, positions: Positions, segment_ids: Positions, keys: jax.Array | None
    ) -> Positions:
        for part in self.parts:
            positions = part.reposition(positions, segment_ids, keys)
        return positions
