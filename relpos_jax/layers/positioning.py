"""One layer's scheme: which of its tables the layer owns or borrows, and attention under it.

The Linen layer, the NNX layer and the models' blocks all attend through this.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from relpos_jax.core.arguments import check_is_of_attention
from relpos_jax.core.attention import attention
from relpos_jax.core.backends import IMPLEMENTATIONS
from relpos_jax.core.cache import Cache
from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Params, Scheme


class Result(NamedTuple):
    """What `attention` returns, with None for what was not asked for."""

    out: Float[Array, "b q h d"]
    weights: Float[Array, "b h q k"] | None
    cache: Cache | None


@dataclasses.dataclass(frozen=True)
class Positioning:
    """With `borrow`, the parts of `scheme` that have `share_layers` are lent their parameters."""

    scheme: Scheme
    borrow: bool
    implementation: str
    sequence_axis: str | None

    def __post_init__(self) -> None:
        check_is_of_attention("position", self.scheme)
        if self.borrow and not self.borrowed:
            raise InputError(
                f"borrow_position is True, but {self.scheme!r} has nothing to borrow; "
                "give the scheme share_layers=True."
            )
        checks.choice("implementation", self.implementation, IMPLEMENTATIONS)

    @property
    def borrowed(self) -> set[str]:
        return {part.name for part in self.scheme.parts if self.borrow and part.share_layers}

    @property
    def draws(self) -> bool:
        """Whether the scheme needs random numbers in training, even without dropout."""
        return any(part.needs_key for part in self.scheme.parts)

    @property
    def _owned(self) -> Scheme:
        return self.scheme.select(lambda part: part.name not in self.borrowed)

    def init(self, key: jax.Array, num_heads: int, head_dim: int, dtype: Any) -> dict[str, Any]:
        """Returns the layer's own parameters, under the name of each scheme."""
        return jax.tree.map(lambda x: x.astype(dtype), self._owned.init(key, num_heads, head_dim))

    def has_params(self, num_heads: int, head_dim: int) -> bool:
        return bool(
            jax.eval_shape(lambda: self._owned.init(jax.random.key(0), num_heads, head_dim))
        )

    def join(self, owned: Params, lent: Params | None) -> Params:
        if lent is not None and not self.borrow:
            raise InputError(
                "position_params is given to a layer that has its own; "
                "construct it with borrow_position=True."
            )
        if set(lent or {}) != self.borrowed:
            raise InputError(
                f"position_params has the keys {sorted(lent or {})}, but this layer borrows "
                f"{sorted(self.borrowed)}; give {{scheme.name: scheme.init(...)}}."
            )
        return {**owned, **(lent or {})}

    def attend(
        self,
        params: Params,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        *,
        return_weights: bool,
        cache: Cache | None = None,
        **options: Any,
    ) -> Result:
        """`params` are from `join`, and `options` are keywords of `attention`."""
        result = attention(
            *(q, k, v, self.scheme.select(), params),
            return_weights=return_weights,
            cache=cache,
            implementation=self.implementation,
            sequence_axis=self.sequence_axis,
            **options,
        )
        parts = result if isinstance(result, tuple) else (result,)
        weights = parts[1] if return_weights else None
        return Result(parts[0], weights, None if cache is None else parts[-1])


def kv_heads(num_heads: int, num_kv_heads: int | None) -> int:
    """Checks both counts, and returns how many heads the keys and values have."""
    checks.integer("num_heads", num_heads, 1)
    if num_kv_heads is None:
        return num_heads
    checks.integer("num_kv_heads", num_kv_heads, 1)
    divisors = [n for n in range(1, num_heads + 1) if num_heads % n == 0]
    checks.choice("num_kv_heads", num_kv_heads, divisors)
    return num_kv_heads


def head_dim(name: str, features: int, num_heads: int) -> int:
    """Returns the width of a head. `name` is the argument that gave `features`."""
    if features % num_heads:
        raise InputError(f"{name} is {features}; give a multiple of num_heads, {num_heads}.")
    return features // num_heads
