"""The numbers that published weights rely on."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from tests import oracle
from tests.conformance import assert_close

FAR = np.array([[0, 1, -1, 256, 257, 2**16, 2**20 + 1, 2**30 + 1, -(2**30)]])


def test_t5_buckets_at_their_boundaries():
    known = {0: 0, -1: 1, 1: 17, 8: 24, 11: 24, 12: 25, -45: 12, -46: 13, -90: 14, -91: 15, 999: 31}
    assert rp.T5Bias().buckets(np.array(list(known))).tolist() == list(known.values())
    assert set(range(32)) - set(rp.T5Bias().buckets(np.arange(-200, 200))) == {16}
    _, starts = np.unique(rp.T5Bias().for_decoder().buckets(-np.arange(200)), return_index=True)
    assert starts[16:].tolist() == [16, 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]


def test_t5_buckets_for_any_setting():
    offsets = np.arange(-1100, 1100)
    for setting in itertools.product((4, 7, 16, 32, 64), (33, 64, 128, 1000), (True, False)):
        expected = oracle.t5_bucket(offsets, *setting)
        np.testing.assert_array_equal(rp.T5Bias(*setting).buckets(offsets), expected, str(setting))


@pytest.mark.parametrize(
    "exponents", [[8], [*range(1, 9)], [*range(1, 9), 0.5, 1.5, 2.5, 3.5], [2, 4, 6, 8, 1, 3]]
)
def test_alibi_slopes(exponents):
    np.testing.assert_allclose(-np.log2(rp.ALiBi().slopes(len(exponents))), exponents)


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(True, [0.5403, 0.8415, 0, 0]), (False, [0.5403, 0, 0.8415, 0])]
)
def test_rope_pairing(interleaved, expected):
    x = np.float32([1, 0, 0, 0]).reshape(1, 1, 1, 4)
    out = jax.jit(rp.RoPE(interleaved=interleaved).rotate)(x, np.array([[1]]))
    assert_close(np.ravel(out), np.array(expected), 1e-4)


def test_rope_in_bfloat16_tells_neighbours_apart():
    x = np.array([[[[1, 0]], [[1, 0]]]], jnp.bfloat16)
    out = jax.jit(rp.RoPE().rotate)(x, np.array([[256, 257]]))
    assert out.dtype == jnp.bfloat16
    assert_close(np.asarray(out)[0, :, 0, 0], np.array([-0.040, 0.819]), 4e-3)


@pytest.mark.parametrize(
    "scheme",
    [
        rp.RoPE(),
        rp.RoPE(500000, interleaved=True, fraction=0.25),
        rp.RoPE(scaling="linear", factor=3),
        rp.RoPE(scaling="ntk", factor=8, fraction=0.5),
        rp.RoPE(scaling="yarn", factor=16, train_length=2048, beta_fast=16, beta_slow=2),
    ],
    ids=lambda scheme: scheme.scaling,
)
def test_rope_is_accurate_at_any_position(scheme):
    x = np.random.default_rng(0).standard_normal((1, FAR.size, 2, 64), np.float32)
    expected = oracle.rotate(scheme, oracle.float64(x), FAR)
    assert_close(jax.jit(scheme.rotate)(x, FAR), expected, 2e-6)


@pytest.mark.parametrize("convention", ["interleaved", "concatenated", "tensor2tensor"])
def test_sinusoids_of_even_and_odd_width_at_any_position(convention):
    scheme, widths = rp.Sinusoidal(convention), (2, 7, 64)
    out = jax.jit(lambda positions: [scheme.embed({}, positions, n) for n in widths])(FAR)
    assert_close(out, [oracle.sinusoid(FAR, n, convention) for n in widths], 2e-6)


@pytest.mark.parametrize("clamp", [None, 2])
def test_xl_has_opposite_sines_and_equal_cosines_on_the_two_sides(clamp):
    """Head 0 reads the sine of query - key, and head 1 its cosine."""
    params = {
        "projection": np.eye(2, dtype=np.float32)[..., None],
        "content_bias": np.zeros((2, 1), np.float32),
        "position_bias": np.ones((2, 1), np.float32),
    }
    x, scheme = np.zeros((1, 3, 2, 1), np.float32), rp.TransformerXL(clamp)
    _, weights = jax.jit(lambda p: rp.attention(x, x, x, scheme, p, return_weights=True))(params)
    logits = np.log(jax.device_get(weights)[0, :, 1])
    expected = np.array([[np.sin(1), 0, -np.sin(1)], [np.cos(1) - 1, 0, np.cos(1) - 1]])
    assert_close(logits - logits[:, 1:2], expected)
