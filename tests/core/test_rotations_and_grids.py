"""What the conformance matrix leaves out: several axes, a prefix, and very far positions."""

import functools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests import oracle
from tests.conformance import assert_close, check, operands

LONGROPE = dict(scaling="longrope", factor=4, train_length=12)
LONGROPE |= dict(short_factor=(1, 1.5, 2, 3), long_factor=(1, 3, 5, 9))
RNG = np.random.default_rng(0)
CELLS, REAL = RNG.integers(0, 4, (2, 12, 2)), RNG.normal(0, 9, (2, 12, 2))
PACKED = np.array([[0, *[1] * 5, *[2] * 6], [*[1] * 10, 0, 0]])
BY_PAIR = rp.RoPE(pair_axes=(1, 0, 0, 1), pair_frequencies=(0.9, -0.4, 0, 0.1))
PREFIXED = rp.GridBias(4, 4, 2) + rp.GridShaw(4, 4, prefix=2) + rp.AxialRoPE(4, prefix=2)


@pytest.mark.parametrize(
    ("scheme", "positions"),
    [
        (PREFIXED, CELLS),
        (rp.RoPE.multimodal((3, 1), cycle=True, **LONGROPE), CELLS),
        (BY_PAIR, REAL),
        (rp.AxialRoPE(prefix=1), REAL),
    ],
    ids=["prefix", "multimodal", "by pair", "axial"],
)
def test_several_axes_are_the_formula_packed_and_through_a_cache(scheme, positions):
    arrays, options = operands(scheme, 2, 12, 12, 2, 8), dict(scheme=scheme, causal=True)
    expected = oracle.attention(**arrays, **options, kv_positions=positions, kv_segment_ids=PACKED)
    attend = jax.jit(functools.partial(rp.attention, **options))
    given = rp.Times.of(positions) if positions.dtype == float else positions
    tokens = dict(arrays, kv_positions=given, kv_segment_ids=PACKED)
    params, cache = tokens.pop("params"), rp.Cache.empty(2, 12, 2, 8)
    assert_close(attend(params=params, **tokens), expected)
    for part in (slice(0, 6), slice(6, 12)):
        step = jax.tree.map(lambda x, part=part: x[:, part], tokens)
        out, cache = attend(params=params, cache=cache, **step)
        assert_close(out, expected[:, part])


@pytest.mark.slow
def test_a_layer_and_a_model_read_real_positions_on_several_axes():
    x, times = RNG.normal(size=(2, 12, 16)).astype(np.float32), rp.Times.of(REAL + 1e9)
    layer = rp.linen.MultiHeadAttention(num_heads=2, position=BY_PAIR)
    model = rp.models.Encoder(
        rp.models.Architecture(1, BY_PAIR, features=16, num_heads=2, num_layers=1)
    )

    @jax.jit
    def both(at):
        tokens, key = rp.models.Tokens.of_vectors(x).replace(positions=at), jax.random.key(0)
        out, _ = layer.init_with_output(key, x, positions=at)
        return out, model.init_with_output(key, tokens)[0]

    assert_close(both(times), both(rp.Times.of(REAL)))
    for found, other in zip(both(times), both(rp.Times.of(REAL[..., ::-1])), strict=True):
        assert abs(found - other).max() > 0.01


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "implementation", ["dense", pytest.param("blockwise", marks=pytest.mark.slow)]
)
def test_xpos_is_its_formula_with_a_million_positions_between_its_tokens(implementation):
    positions = np.concatenate([700 * np.arange(9), 50_000 + np.arange(4), 10**6 + np.arange(8)])
    arrays = operands(rp.XPos(), 1, 21, 21, 2, 8)
    check(rp.XPos(), arrays, implementation, causal=True, kv_positions=positions[None])


@pytest.mark.slow
def test_xpos_reads_a_million_keys():
    arrays = operands(rp.XPos(), 1, 1, 10**6, 1, 4)
    out = jax.jit(functools.partial(rp.attention, scheme=rp.XPos(), causal=True))(**arrays)
    q, k = (arrays[x][0, :, 0].astype(float).view(complex) for x in "qk")
    t, share = np.arange(10**6)[::-1, None], np.array([0, 0.5])
    turned = q * k.conj() * np.exp(1j * t * 1e4**-share) * ((share + 0.4) / 1.4) ** (t / 512)
    weights = np.exp(turned.real.sum(1) / 2)
    np.testing.assert_allclose(out.ravel(), weights @ arrays["v"][0, :, 0] / weights.sum(), 0, 1e-7)


def test_longropes_short_factors_refuse_a_long_input():
    scheme, x = rp.RoPE(**LONGROPE), np.ones((1, 13, 1, 8), np.float32)
    assert (scheme.length_limit, rp.RoPE(**LONGROPE, long=True).length_limit) == (12, None)
    with pytest.raises(rp.InputError, match=r"holds 12, .*long=True"):
        scheme.rotate(x, np.arange(13)[None])
    out = jax.jit(lambda x: rp.attention(x, x, x, scheme, causal=True))(x)
    assert np.isnan(out[0, 12]).all()


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        (rp.GridBias(3, 4, prefix=1), {}, "12 tokens do not fill .* prefix of 1"),
        (rp.GridBias(2, 4), {}, "holds 2, outside 0 to 1"),
        (rp.RoPE.multimodal((2, 1, 1)), {"kv_positions": CELLS}, "2 axes, but pair_axes has 3"),
        (rp.RoPE(), {"kv_positions": CELLS}, "several axes"),
    ],
)
def test_tokens_that_do_not_fit_are_refused(scheme, options, message):
    with pytest.raises(rp.InputError, match=message):
        rp.attention(scheme=scheme, **operands(scheme, 2, 12, 12, 1, 8), **options)


def test_a_token_outside_the_grid_gives_nan_under_jit():
    attend = jax.jit(functools.partial(rp.attention, scheme=rp.GridBias(2, 4)))
    assert np.isnan(attend(**operands(rp.GridBias(2, 4), 1, 12, 12, 1, 8))).all()
