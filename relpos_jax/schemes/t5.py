"""T5's bucketed bias (Raffel et al. 2020)."""

import bisect
import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.errors import checks
from relpos_jax.schemes import initializers
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.terms import Tables, Terms


@dataclasses.dataclass(frozen=True)
class T5Bias(Scheme):
    """A learned scalar per head and bucket of offsets, added to the logit.

    Half of a side's buckets hold one distance each, and the rest widen logarithmically up to
    `max_distance`. The parameter `bias` has shape [num_buckets, heads]. As in T5, the layers of a
    stack share it, and causal attention spends all the buckets on the left side, unless
    `bidirectional` says otherwise. T5's own weights need `scale=1`.

    >>> T5Bias().buckets(np.array([0, -1, 1, -46, 1000])).tolist()
    [0, 1, 17, 13, 31]
    """

    name = "t5"
    shift_invariant = True

    num_buckets: int = 32
    max_distance: int = 128
    bidirectional: bool | None = None
    _: dataclasses.KW_ONLY
    share_layers: bool = True
    initializer: initializers.Initializer = "normal"

    def __post_init__(self) -> None:
        checks.integer("num_buckets", self.num_buckets, 4 if self._two_sided else 2)
        checks.integer("max_distance", self.max_distance, self._per_side // 2 + 1)
        checks.flags(self, "share_layers")
        if self.bidirectional is not None:
            checks.flag("bidirectional", self.bidirectional)
        initializers.resolve(self.initializer)

    @property
    def _two_sided(self) -> bool:
        return self.bidirectional is None or self.bidirectional

    @property
    def _per_side(self) -> int:
        return self.num_buckets // 2 if self._two_sided else self.num_buckets

    def buckets(self, offsets: np.ndarray) -> np.ndarray:
        """Returns the bucket of each offset."""
        starts = _bucket_starts(self._per_side, self.max_distance)
        distances = np.abs(offsets) if self._two_sided else np.maximum(-offsets, 0)
        side = self._per_side * (offsets > 0) * self._two_sided
        return side + np.searchsorted(starts, distances, side="right") - 1

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        return {"bias": initializers.resolve(self.initializer)(key, (self.num_buckets, num_heads))}

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        # From the start of the last bucket on, the bias is constant: a clip, like Shaw's.
        left = _bucket_starts(self._per_side, self.max_distance)[-1]
        right = left if self._two_sided else 0
        # A product, since a GPU would sum the gradient of a look-up in no fixed order.
        one_hot = np.eye(self.num_buckets, dtype=bool)[self.buckets(np.arange(-left, right + 1))]
        bias = jnp.matmul(one_hot, params["bias"], precision="highest")
        return Terms(tables=(Tables((left, right), bias=bias),))

    def for_decoder(self) -> Self:
        return dataclasses.replace(self, bidirectional=bool(self.bidirectional))


@functools.cache
def _bucket_starts(count: int, max_distance: int) -> tuple[int, ...]:
    """The least distance in each bucket, in integers, so that no logarithm can round it."""
    exact = count // 2
    wide = count - exact
    # Distance t reaches bucket exact + i when (t / exact)^wide >= (max_distance / exact)^i.
    bounds = (max_distance**i * exact ** (wide - i) for i in range(wide))
    distances = range(max_distance + 1)
    starts = (bisect.bisect_left(distances, bound, key=lambda t: t**wide) for bound in bounds)
    return (*range(exact), *starts)
