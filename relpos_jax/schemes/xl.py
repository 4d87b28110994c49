"""Transformer-XL's relative attention (Dai et al. 2019)."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes import angles, initializers
from relpos_jax.schemes.base import Params, Positions, Scheme
from relpos_jax.schemes.terms import Tables, Terms


@dataclasses.dataclass(frozen=True)
class TransformerXL(Scheme):
    """logit = ((q + u) . k + (q + v) . p(i - j)) / sqrt(d), with p a projected sinusoid.

    The sinusoid has all sines, then all cosines, and is `features` wide: by default
    heads * head_dim, rounded up to even. Distances beyond `clamp`, on either side, count as
    `clamp`. The parameters are `projection` [features, heads, head_dim], and `content_bias` (u)
    and `position_bias` (v), both [heads, head_dim].

    >>> sorted(TransformerXL(clamp=400).init(jax.random.key(0), num_heads=8, head_dim=64))
    ['content_bias', 'position_bias', 'projection']
    """

    name = "xl"
    shift_invariant = True

    clamp: int | None = None
    _: dataclasses.KW_ONLY
    features: int | None = None
    share_layers: bool = False
    initializer: initializers.Initializer = "glorot"

    def __post_init__(self) -> None:
        if self.clamp is not None:
            checks.integer("clamp", self.clamp, 1)
        if self.features is not None:
            checks.integer("features", self.features, 2)
        checks.flags(self, "share_layers")
        initializers.resolve(self.initializer)

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        features = self.features or num_heads * head_dim
        shape = (features + features % 2, num_heads, head_dim)
        return {
            "projection": initializers.resolve(self.initializer)(key, shape),
            "content_bias": jnp.zeros(shape[1:], jnp.float32),
            "position_bias": jnp.zeros(shape[1:], jnp.float32),
        }

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        projection, u = params["projection"], params["content_bias"]
        v = scale * params["position_bias"]
        if self.clamp is None:
            return Terms(query_bias=u, scores=(jax.tree_util.Partial(_unclamped, projection, v),))
        distances = -jnp.arange(-self.clamp, self.clamp + 1)
        sinusoid = jnp.hstack(angles.sin_cos(distances, angles.frequencies(len(projection))))
        p = jnp.einsum("rf,fhd->rhd", sinusoid, projection)
        tables = Tables((self.clamp, self.clamp), keys=p, bias=jnp.einsum("hd,rhd->rh", v, p))
        return Terms(query_bias=u, tables=(tables,))


def _unclamped(
    projection: jax.Array,
    v: jax.Array,
    q: jax.Array,
    q_positions: Positions,
    k_positions: Positions,
) -> jax.Array:
    """(q + v) . p(i - j) with no table: sin(i - j) and cos(i - j) split into factors of i and j."""
    frequencies = angles.frequencies(len(projection))
    sin_i, cos_i = angles.sin_cos(q_positions[:, None], frequencies)
    of_sin, of_cos = jnp.split(jnp.einsum("bhqd,fhd->bhqf", q + v[:, None], projection), 2, -1)
    of_i = jnp.concatenate([of_cos * sin_i - of_sin * cos_i, of_sin * sin_i + of_cos * cos_i], -1)
    of_j = jnp.concatenate(angles.sin_cos(k_positions, frequencies), -1)
    return jnp.einsum("bhqf,bkf->bhqk", of_i, of_j)
