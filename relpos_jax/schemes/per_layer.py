"""A scheme that varies from layer to layer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from relpos_jax.errors import InputError
from relpos_jax.schemes.base import Params, Positions, Scheme, Sum, overrides


@dataclasses.dataclass(frozen=True)
class PerLayer(Scheme):
    """A model's layers take these schemes in turn. A scheme that is added to it joins each.

    What acts on the model's input does so once, whichever of them it is part of.

    >>> from relpos_jax import NoPE, RoPE, Window
    >>> PerLayer([RoPE() + Window(128), NoPE()]).for_layer(3)
    NoPE()
    """

    schemes: Sequence[Scheme]

    def __post_init__(self) -> None:
        schemes = tuple(self.schemes) if isinstance(self.schemes, list | tuple) else ()
        if not schemes or not all(map(_is_plain, schemes)):
            raise InputError(f"schemes is {self.schemes!r}; give a list of schemes or of sums.")
        object.__setattr__(self, "schemes", schemes)
        self._of_stack()  # Raises if what the layers have in common differs among them.

    @property
    def parts(self) -> tuple[Scheme, ...]:
        return tuple(dict.fromkeys(part for scheme in self.schemes for part in scheme.parts))

    def for_layer(self, index: int) -> Scheme:
        return self.schemes[index % len(self.schemes)]

    def for_decoder(self) -> "PerLayer":
        return PerLayer([scheme.for_decoder() for scheme in self.schemes])

    def for_width(self, features: int) -> "PerLayer":
        return PerLayer([scheme.for_width(features) for scheme in self.schemes])

    def select(self, wanted: Callable[[Scheme], bool] = lambda part: True) -> Scheme:
        return PerLayer([scheme.select(wanted) for scheme in self.schemes])

    def __add__(self, other: Scheme) -> Scheme:
        if isinstance(other, PerLayer):
            raise InputError("Two PerLayer schemes cannot be added; give one, of sums.")
        return PerLayer([scheme + other for scheme in self.schemes])

    def __radd__(self, other: Scheme) -> Scheme:
        return PerLayer([other + scheme for scheme in self.schemes])

    def _of_stack(self) -> Sum:
        """The parts that act on the input, or whose parameters the layers share."""
        shared = (x for x in self.parts if x.share_layers or overrides(x, "embed", "reposition"))
        return Sum(tuple(shared))

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, Any]:
        return self._of_stack().init(key, num_heads, head_dim)

    def init_embedding(self, key: jax.Array, features: int) -> dict[str, Any]:
        return self._of_stack().init_embedding(key, features)

    def embed(self, params: Params, positions: Positions, features: int) -> jax.Array | None:
        return self._of_stack().embed(params, positions, features)

    def reposition(
        self, positions: Positions, segment_ids: Positions, keys: jax.Array | None
    ) -> Positions:
        return self._of_stack().reposition(positions, segment_ids, keys)


def _is_plain(scheme: Any) -> bool:
    return isinstance(scheme, Scheme) and not isinstance(scheme, PerLayer)


def turns(scheme: Scheme) -> Sequence[Scheme]:
    """Returns the schemes that a stack's layers take in turn."""
    return scheme.schemes if isinstance(scheme, PerLayer) else (scheme,)
