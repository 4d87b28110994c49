"""Integers of every width give the result of int32, or are refused. So does 64-bit mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax import models
from relpos_jax.models import Tokens
from tests.conformance import assert_close, operands, random_like

pytestmark = pytest.mark.slow

QKV = operands(rp.NoPE(), 1, 3, 3, 2, 4)
IDS = np.array([[3, 97, 120]], np.int32)
HUGE = np.array([[1, 2, 2**32 + 1]])


def build(kind, scheme=None):
    sizes = dict(features=8, num_heads=2, num_layers=1, mlp_features=8)
    model = kind(models.Architecture(300, scheme or rp.Shaw(2) + rp.RoPE(), **sizes))
    inputs = [Tokens(IDS, edges=np.zeros((1, 3, 3), int))] * (1 + (kind is models.EncoderDecoder))
    return model, random_like(jax.eval_shape(model.init, jax.random.key(0), *inputs))


@pytest.mark.parametrize("name", ["kv_positions", "kv_segment_ids"])
def test_integers_beyond_32_bits_are_refused_or_under_jit_give_nan(name):
    attend = functools.partial(rp.attention, scheme=rp.ALiBi(), **QKV)
    with pytest.raises(rp.InputError, match=f"^{name} holds 4294967297"):
        attend(**{name: HUGE})
    assert np.isnan(jax.jit(attend)(**{name: np.uint32([[1, 2, 2**31]])})).all()
    with jax.enable_x64():
        assert np.isnan(jax.jit(attend)(**{name: HUGE})).all()
        assert np.isfinite(jax.jit(attend)(**{name: HUGE % 2**31})).all()


def test_offsets_beyond_32_bits_are_refused_or_under_jit_give_nan():
    attend = functools.partial(rp.attention, scheme=rp.ALiBi(), **QKV)
    positions = np.int32([[-(2**30), 0, 2**30]])
    with pytest.raises(rp.InputError, match=r"an offset must be under 2\*\*31"):
        attend(kv_positions=positions)
    assert np.isnan(jax.jit(attend)(kv_positions=positions)).all()


@pytest.mark.parametrize("name", ["positions", "segment_ids"])
def test_models_and_schemes_refuse_them_too(name):
    model, variables = build(models.Encoder)
    with pytest.raises(rp.InputError, match=f"^{name} holds 4294967297"):
        jax.eval_shape(lambda: model.apply(variables, Tokens(IDS, **{name: HUGE})))
    beyond = Tokens(IDS, **{name: np.uint32([[1, 2, 2**31]])})
    assert np.isnan(jax.jit(model.apply)(variables, beyond)).all()
    with pytest.raises(rp.InputError, match="holds 4294967297"):
        rp.Sinusoidal().embed({}, HUGE, 4)


@pytest.mark.parametrize(("dtype", "last"), [("uint8", 255), ("int8", 127)])
def test_narrow_labels_and_ids_equal_wide_ones(dtype, last):
    logits, labels = random_like(np.empty((4, 256))), np.array([3, 97, 100, last])
    loss = jax.jit(jax.value_and_grad(lambda *args: models.cross_entropy(*args).sum()))
    assert_close(loss(logits, labels.astype(dtype)), loss(logits, labels))
    model, variables = build(models.Encoder, rp.Learned(256) + rp.Graph(256))
    tokens = Tokens(IDS, IDS, IDS + 7, np.tile(IDS, (1, 3, 1)))
    narrow = jax.tree.map(lambda x: x.astype(dtype), tokens)
    assert_close(*(jax.jit(model.apply)(variables, x) for x in (narrow, tokens)))


def generated():
    model, variables = build(models.Decoder)
    return jax.jit(lambda x: models.generate(model, x, Tokens(IDS), max_length=4))(variables)


def searched():
    model, variables = build(models.EncoderDecoder)
    options = dict(bos=1, eos=2, max_length=3, limits=np.uint8([255]))
    return jax.jit(lambda x: models.beam_search(model, x, Tokens(IDS), **options))(variables)


def initialised():
    model, _ = build(models.EncoderDecoder, rp.Learned(4) + rp.TransformerXL() + rp.T5Bias())
    return jax.jit(model.init)(jax.random.key(0), Tokens(IDS), Tokens(IDS))


def differentiated(implementation):
    scheme = rp.Shaw(2) + rp.ALiBi() + rp.RoPE()
    options = dict(causal=True, kv_segment_ids=np.ones((2, 20), int), implementation=implementation)
    loss = jax.grad(lambda x: jnp.sin(rp.attention(scheme=scheme, **x, **options)).sum())
    return jax.jit(loss)(operands(scheme, 2, 20, 20, 4, 4, kv_heads=2))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "compute",
    [generated, searched, initialised]
    + [
        pytest.param(functools.partial(differentiated, name), id=name, marks=pytest.mark.slow)
        for name in ("dense", "blockwise", "pallas_tpu")
    ],
)
def test_64_bit_mode_changes_no_value_and_no_type(compute):
    usual = compute()
    with jax.enable_x64():
        wide = compute()
    assert_close(wide, usual)
    assert [x.dtype for x in jax.tree.leaves(wide)] == [x.dtype for x in jax.tree.leaves(usual)]
