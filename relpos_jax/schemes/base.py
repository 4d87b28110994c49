"""A position scheme, the sum of several, and what can be asked of either."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from relpos_jax.errors import InputError
from relpos_jax.schemes.interface import IN_ATTENTION, Interface, Params, Positions
from relpos_jax.schemes.sight import Sight
from relpos_jax.schemes.terms import Terms, total


class Scheme(Interface):
    """A way to tell a Transformer where its tokens are. Frozen and hashable; holds no arrays.

    A subclass is a frozen dataclass with a `name`. It overrides the methods for the places where
    it acts; the defaults do nothing. The members from `parts` on follow from the others, and are
    not for overriding.

    Two options recur. `share_layers` gives all layers of a stack one set of parameters.
    `initializer` draws the tables: "glorot", "normal" (with variance 1 / the last axis), "unit",
    "zeros", or a function of a key and a shape.
    """

    @property
    def parts(self) -> tuple[Scheme, ...]:
        """The schemes of a sum; or this one alone."""
        return (self,)

    @property
    def in_attention(self) -> bool:
        """False for a scheme that acts on the model's input alone."""
        acts = overrides(self, *IN_ATTENTION, "query_factor")
        return acts or not overrides(self, "embed", "reposition")

    @property
    def stands_alone(self) -> bool:
        """False for a scheme that only changes the positions that another one reads."""
        return overrides(self, *IN_ATTENTION, "embed") or not overrides(self, "reposition")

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


def sights(scheme: Scheme) -> dict[Scheme, Sight]:
    """How far back each part lets a query see, if not all the way."""
    return {part: part._sight for part in scheme.parts if part._sight is not None}


def chunk_sizes(scheme: Scheme) -> list[int]:
    """Of the parts that attend in chunks."""
    return [sight.chunk for sight in sights(scheme).values() if sight.chunk > 1]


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
