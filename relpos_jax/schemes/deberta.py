"""Disentangled attention (He et al. 2021)."""

import dataclasses

import jax
import numpy as np

from relpos_jax.errors import checks
from relpos_jax.schemes import initializers
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Tables, Terms, TokenTable


@dataclasses.dataclass(frozen=True)
class DeBERTa(Scheme):
    """logit = scale * (q . k + q . keys[u] + k . queries[u]), where u is the bucket of i - j.

    Each side has `num_buckets`. Half of them hold one distance each, and the rest widen
    logarithmically up to `max_distance`; if the two are equal, none widens. The parameters `keys`
    and `queries` have shape [2 * num_buckets, heads, head_dim]. DeBERTa's own weights need
    `scale=(3 * head_dim) ** -0.5`.

    >>> (DeBERTa().buckets(np.array([0, -1, 1, -256, -511])) - 256).tolist()
    [0, 1, -1, 192, 255]
    """

    name = "deberta"
    pairwise = True
    shift_invariant = True

    num_buckets: int = 256
    max_distance: int = 512
    _: dataclasses.KW_ONLY
    share_layers: bool = False
    initializer: initializers.Initializer = "glorot"

    def __post_init__(self) -> None:
        checks.integer("num_buckets", self.num_buckets, 4)
        checks.integer("max_distance", self.max_distance, self.num_buckets)
        checks.flags(self, "share_layers")
        initializers.resolve(self.initializer)

    def buckets(self, offsets: np.ndarray) -> np.ndarray:
        """Returns the row of each offset."""
        exact, distances = self.num_buckets // 2, np.abs(offsets)
        if self.max_distance > self.num_buckets:
            growth = np.log(np.maximum(distances, 1) / exact)
            steps = (exact - 1) * growth / np.log((self.max_distance - 1) / exact)
            wide = exact + np.ceil(steps.round(9)).astype(int)
            distances = np.where(distances > exact, wide, distances)
        return np.clip(self.num_buckets - np.sign(offsets) * distances, 0, 2 * self.num_buckets - 1)

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        draw, shape = initializers.resolve(self.initializer), (2 * self.num_buckets, num_heads)
        keys = dict(zip(("keys", "queries"), jax.random.split(key), strict=True))
        return {name: draw(key, (*shape, head_dim)) for name, key in keys.items()}

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        # From the start of each side's last bucket on, nothing changes: a clip, like Shaw's.
        distances = np.arange(self.max_distance + 1)
        left, right = (
            int(self.buckets(-distances).argmax()),
            int(self.buckets(distances).argmin()),
        )
        rows = self.buckets(np.arange(-left, right + 1))
        return Terms(
            tables=(Tables((left, right), keys=params["keys"][rows]),),
            key_tables=(TokenTable((left, right), scale * params["queries"][rows], keys.vectors),),
        )
