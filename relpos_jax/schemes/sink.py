"""A learned attention sink, as in gpt-oss."""

import dataclasses

import jax
import jax.numpy as jnp

from relpos_jax.errors import checks
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class Sink(Scheme):
    """One more logit for each head joins the softmax, with a value of zero.

        weight[i,j] = exp(logit[i,j]) / (exp(sink) + sum over l of exp(logit[i,l]))

    So a query may attend to nothing. The parameter `sink` has shape [heads], and is not scaled.

    >>> Sink().init(jax.random.key(0), num_heads=2, head_dim=64)["sink"].tolist()
    [0.0, 0.0]
    """

    name = "sink"
    shift_invariant = True
    zeroed = ()

    _: dataclasses.KW_ONLY
    share_layers: bool = False

    def __post_init__(self) -> None:
        checks.flags(self, "share_layers")

    def init(self, key: jax.Array, num_heads: int, head_dim: int) -> dict[str, jax.Array]:
        return {"sink": jnp.zeros(num_heads, jnp.float32)}

    def terms(self, params: Params, num_heads: int, scale: float) -> Terms:
        return Terms(sink=params["sink"])
