"""Where a layer puts its tokens when a call gives no positions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp

# FIRE reads each query's own position, and the others read offsets.
SCHEME = rp.RoPE() + rp.Shaw(3) + rp.FIRE(threshold=2.0)
REAL = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1], [1, 1, 1, 1, 0, 0]], bool)


def unpadded(x):
    return x[REAL].reshape(3, 4, -1)


def test_padding_that_a_mask_shows_takes_no_position(build, normal, close):
    x, mask = normal(3, 6, 8), REAL[:, None, None]
    layer = build(x, position=SCHEME)

    @jax.jit
    def run(params, cache, mask):
        def step(cache, tokens):
            return layer.step(params, cache, tokens, mask=mask)[::-1]

        steps = jax.lax.scan(step, cache, x.reshape(3, 2, 3, 8).swapaxes(0, 1))[1]
        whole = layer(params, x, mask=mask * nn.make_causal_mask(REAL))
        alone = layer(params, unpadded(x), causal=True)
        return unpadded(jnp.hstack(steps)), unpadded(whole), alone

    *padded, alone = run(layer.params(), layer.cache(), mask)
    close(padded, [alone, alone])


def test_a_mask_without_the_diagonal_moves_no_token(build, normal, close):
    x, mask = normal(1, 5, 8), np.tri(5, k=-1, dtype=bool)
    layer = build(x, position=rp.RoPE())
    run = jax.jit(lambda p, at: layer(p, x, mask=mask, positions=at))
    close(run(layer.params(), None), run(layer.params(), np.arange(5)))


def test_two_sequences_of_one_length_count_apart(build, normal, close):
    x, y, ids = normal(3, 6, 8), normal(3, 6, 8), REAL.astype(int)
    layer = build(x, position=SCHEME)

    @jax.jit
    def run(params):
        padded = layer(params, x, y[::-1], segment_ids=ids, kv_segment_ids=ids[::-1])
        return unpadded(padded), layer(params, unpadded(x), unpadded(y)[::-1])

    close(*run(layer.params()))


def test_two_sequences_that_cannot_be_placed_are_refused(build, normal):
    x, y, mask = normal(3, 6, 8), normal(3, 6, 8), REAL[:, None, None]
    layer = build(x, position=rp.RoPE())
    params = layer.params()
    for options in ({}, {"mask": mask}):
        with pytest.raises(rp.InputError, match=r"4 queries and 6 keys.*positions"):
            jax.eval_shape(lambda p, options=options: layer(p, x[:, :4], y, **options), params)
    with pytest.raises(rp.InputError, match=r"mask shows padding.*kv_positions"):
        jax.eval_shape(lambda p: layer(p, x, y, mask=mask), params)
    out = jax.jit(lambda y, mask: layer(params, x, y, mask=mask))(y, mask)
    assert np.isnan(out).any((1, 2)).tolist() == [True, True, False]


def test_causal_queries_are_the_last_keys(build, normal, close):
    x = normal(1, 6, 8)
    layer = build(x, position=rp.RoPE())
    run = jax.jit(lambda p: (layer(p, x[:, 4:], x, causal=True), layer(p, x, causal=True)[:, 4:]))
    close(*run(layer.params()))


def test_an_input_given_twice_is_one_sequence_under_jit_and_remat(build, normal, close):
    x, ids = normal(1, 5, 8), np.array([[1, 1, 2, 2, 0]])
    x[0, -1] = np.nan
    layer = build(x, position=rp.Shaw(2))
    params, given = layer.params(), {"segment_ids": ids, "positions": ids * 3}
    run = jax.jit(jax.checkpoint(lambda q, k: layer(params, q, k, **given)))
    close(run(x, x), jax.jit(lambda: layer(params, x, **given))())
    assert np.isnan(run(x, x + 1)[:, :4]).all()
    with pytest.raises(rp.InputError, match="Only one of positions and kv_positions"):
        layer(params, x, x + 1, **given)


def test_decoding_is_not_causal_if_told_so(build, normal, close):
    x = normal(1, 4, 8)
    layer = build(normal(1, 6, 8), position=rp.Shaw(2))
    run = jax.jit(lambda p, cache: (layer.step(p, cache, x, causal=False)[0], layer(p, x)))
    close(*run(layer.params(), layer.cache()))


def test_decoding_takes_no_real_token_for_padding(build, normal, close):
    x, mask = normal(1, 4, 8), np.tri(4, k=-1, dtype=bool)
    layer = build(x, position=rp.RoPE())

    @jax.jit
    def run(params, cache):
        first, cache = layer.step(params, cache, x[:, :3], mask=mask[:3])
        whole = layer(params, x, mask=mask, positions=np.arange(4))
        return first, whole[:, :3], layer.step(params, cache, x[:, 3:], mask=mask[3:])[0]

    first, wanted, last = run(layer.params(), layer.cache())
    close(first, wanted)
    assert np.isnan(last).all()


def test_a_layer_streams_under_a_window(build, normal, close):
    x = normal(2, 12, 8)
    layer = build(x[:, :5], position=rp.Shaw(2) + rp.Window(3, first=1))

    @jax.jit
    def run(params, cache):
        step = lambda cache, tokens: layer.step(params, cache, tokens)[::-1]  # noqa: E731
        steps = jax.lax.scan(step, cache, x.reshape(2, 6, 2, 8).swapaxes(0, 1))[1]
        return jnp.hstack(steps), layer(params, x, causal=True)

    close(*run(layer.params(), layer.cache()))


@pytest.mark.parametrize(
    ("scheme", "mask", "message"),
    [
        (rp.AxialRoPE(2), np.ones((5, 5), bool), "5 tokens do not fill a grid"),
        (rp.Window(2, first=1), np.arange(5) > 0, "hides some of the first 1 tokens"),
    ],
)
def test_a_mask_bypasses_no_refusal(build, normal, scheme, mask, message):
    x = normal(1, 5, 8)
    layer = build(x[:, :4], position=scheme)
    with pytest.raises(rp.InputError, match=message):
        jax.eval_shape(lambda p: layer(p, x, mask=mask), layer.params())


def test_cross_attention_needs_no_positions_if_the_scheme_reads_none(build, normal):
    x, y = normal(1, 4, 8), normal(1, 6, 8)
    layer = build(x, position=rp.Sink() + rp.SoftCap())
    assert jax.eval_shape(lambda p: layer(p, x, y), layer.params()).shape == x.shape
    layer = build(x, position=rp.Sink() + rp.PoPE())
    with pytest.raises(rp.InputError, match="4 queries and 6 keys"):
        jax.eval_shape(lambda p: layer(p, x, y), layer.params())
