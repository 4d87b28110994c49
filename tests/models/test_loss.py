import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import relpos_jax as rp
from relpos_jax.models import cross_entropy
from tests.conformance import assert_close


@pytest.mark.parametrize(
    ("smoothing", "dtype"), [(0, "float32"), (0.1, "float32"), (0.1, "bfloat16")]
)
def test_loss_and_gradient_are_those_of_optax(smoothing, dtype):
    rng = np.random.default_rng(0)
    # A plain exponential of these logits would overflow.
    logits = (100 + 3 * rng.standard_normal((2, 3, 7))).astype(jnp.dtype(dtype))
    labels, weights = rng.integers(0, 7, (2, 3)), rng.random((2, 3), np.float32)

    def of_optax(logits):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 7), smoothing)
        return optax.softmax_cross_entropy(logits.astype(jnp.float32), targets)

    def with_gradient(loss):
        def run(logits):
            values, pull_back = jax.vjp(loss, logits)
            return values, pull_back(weights)

        return jax.jit(run)(logits)

    ours, theirs = map(with_gradient, (lambda x: cross_entropy(x, labels, smoothing), of_optax))
    assert_close(ours[0], theirs[0])
    assert_close(ours[1], theirs[1], 2e-5 if dtype == "float32" else 4e-3)


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_raises_or_under_jit_is_nan(label):
    logits, labels = np.zeros((2, 4), np.float32), np.array([3, label])
    with pytest.raises(rp.InputError, match=f"labels holds {label}, outside 0 to 3"):
        cross_entropy(logits, labels)
    assert np.isnan(jax.jit(cross_entropy)(logits, labels)).tolist() == [False, True]
    gradient = jax.jit(jax.grad(lambda x, labels: cross_entropy(x, labels).sum()))(logits, labels)
    assert np.isnan(gradient).all(1).tolist() == [False, True]
