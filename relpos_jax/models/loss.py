"""The training loss."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from relpos_jax.errors import checks


def cross_entropy(
    logits: Float[Array, "*n vocab"], labels: Int[Array, "*n"], label_smoothing: float = 0.0
) -> Float[Array, "*n"]:
    """Cross-entropy per token, with `label_smoothing` spread evenly over all classes.

    It equals optax's, but never stores the smoothed targets, which are as large as the logits.

    >>> round(float(cross_entropy(jnp.zeros(4), jnp.array(2))), 4)
    1.3863
    """
    checks.rate("label_smoothing", label_smoothing)
    remedy = "use the model's own vocabulary, or raise vocab_size"
    valid = checks.indices("labels", labels, logits.shape[-1], remedy)
    labels = jnp.asarray(labels, jnp.int32)
    return checks.poison(_cross_entropy(logits.astype(jnp.float32), labels, label_smoothing), valid)


def _loss_and_normaliser(
    logits: jax.Array, labels: jax.Array, smoothing: float
) -> tuple[jax.Array, jax.Array]:
    normaliser = jax.nn.logsumexp(logits, axis=-1)
    expected = jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")[..., 0]
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * logits.mean(-1)
    return normaliser - expected, normaliser


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
    return _loss_and_normaliser(logits, labels, smoothing)[0]


@_cross_entropy.defjvp
def _jvp(
    smoothing: float, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    logits, labels = primals
    loss, normaliser = _loss_and_normaliser(logits, labels, smoothing)
    classes = logits.shape[-1]
    targets = (1 - smoothing) * jax.nn.one_hot(labels, classes, dtype=logits.dtype)
    targets += smoothing / classes
    return loss, ((jnp.exp(logits - normaliser[..., None]) - targets) * tangents[0]).sum(-1)
