"""Crowding's random gains, read off the weights of attention whose logits are otherwise zero."""

import functools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests import oracle
from tests.conformance import assert_close, assert_gradients, operands

SCHEME, KEY, LENGTH = rp.Crowding(3, most=100.0), jax.random.key(0), 24
FAR = abs(np.arange(LENGTH) - np.arange(LENGTH)[:, None]) >= 3


@functools.cache
def gains(rows):
    """What is added to each logit, [rows, q, k]."""
    x = np.zeros((rows, LENGTH, 1, 1), np.float32)
    attend = functools.partial(rp.attention, x, x, x, SCHEME, return_weights=True)
    logs = np.log(oracle.float64(jax.jit(attend)(dropout_key=KEY)[1][:, 0]))
    return logs - logs.diagonal(0, 1, 2)[..., None]


def test_each_row_gives_one_uniform_gain_to_a_random_half_of_its_far_keys():
    found = gains(400)
    of_keys, log_m = found.max(1), found.max((1, 2))
    np.testing.assert_allclose(found, FAR * of_keys[:, None], atol=1e-5)
    chosen = of_keys > log_m[:, None] / 2
    np.testing.assert_allclose(of_keys, chosen * log_m[:, None], atol=1e-5)
    assert abs(chosen.mean() - 0.5) < 0.02 and abs(chosen.mean(0) - 0.5).max() < 0.1
    assert abs(np.sort(log_m) / np.log(100) - np.linspace(0, 1, 400)).max() < 0.08


@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_training_is_the_formula_with_those_gains(implementation):
    arrays = operands(SCHEME, 2, LENGTH, LENGTH, 2, 4)

    def loss(arrays):
        options = dict(scheme=SCHEME, dropout_key=KEY, implementation=implementation)
        return (rp.attention(**arrays, **options) ** 2).sum()

    def literal(arrays):
        return (oracle.attention(**arrays, scheme=rp.NoPE(), bias=gains(2)[:, None]) ** 2).sum()

    value, gradients = jax.jit(jax.value_and_grad(loss))(arrays)
    assert_close(value, literal(arrays))
    assert_gradients(gradients, literal, arrays)


def test_a_layer_and_a_model_draw_in_training_alone_even_without_dropout():
    x = operands(SCHEME, 2, LENGTH, LENGTH, 1, 8)["q"][:, :, 0]
    tokens = rp.models.Tokens(np.arange(LENGTH)[None])

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def outputs(scheme, training):
        layer = rp.linen.MultiHeadAttention(2, position=scheme, deterministic=not training)
        sizes = dict(features=8, num_heads=2, num_layers=1, dropout=0.0, attention_dropout=0.0)
        model = rp.models.Decoder(rp.models.Architecture(LENGTH, scheme, **sizes))
        of_model = model.init_with_output(KEY, tokens, KEY if training else None)
        return layer.init_with_output(KEY, x, dropout_rng=KEY)[0], of_model[0]

    plain = outputs(rp.NoPE(), False)
    assert_close(outputs(SCHEME, False), plain)
    assert all(abs(a - b).max() > 0.01 for a, b in zip(outputs(SCHEME, True), plain, strict=True))
