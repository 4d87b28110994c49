import flax.linen as nn
import jax
import numpy as np
import pytest

from relpos_jax.models.linear import Linear
from tests.conformance import assert_close, random_like


@pytest.mark.parametrize(
    ("features", "axes", "use_bias"), [((2, 3), (-1,), True), ((6,), (-2, -1), False)]
)
def test_it_is_flaxs_layer(features, axes, use_bias):
    ours = Linear(features, len(axes), use_bias)
    flaxs = nn.DenseGeneral(
        features, axes, use_bias=use_bias, kernel_init=nn.initializers.glorot_uniform()
    )
    x, key = random_like(np.empty((2, 3, 4, 5))), jax.random.key(0)
    variables = jax.jit(ours.init)(key, x)
    assert_close(variables, jax.jit(flaxs.init)(key, x))
    variables = random_like(variables)
    assert_close(jax.jit(ours.apply)(variables, x), jax.jit(flaxs.apply)(variables, x))
