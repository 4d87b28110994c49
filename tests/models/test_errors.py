"""Bad input is named, where JAX alone would clamp, wrap or broadcast it."""

import functools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.models import (
    Architecture,
    Decoder,
    EncoderDecoder,
    Memory,
    Tokens,
    beam_search,
    generate,
)
from tests.models.literal import VOCAB, tiny

IDS = np.ones((2, 3), int)


@functools.cache
def model_of(kind):
    return tiny(kind, rp.Learned(8), num_layers=1)


def raises(message, kind, call):
    """Traces `call(model, variables)`; what it closes over keeps its values."""
    model, variables = model_of(kind)
    with pytest.raises(rp.InputError, match=message):
        jax.eval_shape(functools.partial(call, model), variables)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(position="shaw"), "position is 'shaw'"),
        (dict(position=rp.SHAPE()), r"nothing reads.*'sinusoidal\+shape'"),
        (dict(position=rp.RandomPositions()), "nothing reads"),
        (dict(features=10, num_heads=4), "features is 10"),
        (dict(num_layers=0), "num_layers is 0"),
        (dict(num_kv_heads=3), "num_kv_heads is 3; choose from 1, 2, 4, 8"),
        (dict(num_kv_heads=2.0), "num_kv_heads is 2.0"),
        (dict(norm="both"), "norm is 'both'"),
        (dict(dropout=1), "dropout is 1"),
        (dict(attention_dropout="0.1"), "attention_dropout is '0.1'"),
        (dict(remat="no"), "remat is 'no'"),
        (dict(dtype="float16"), "dtype is 'float16'"),
    ],
)
def test_architecture(options, message):
    with pytest.raises(rp.InputError, match=message):
        Architecture(**dict(vocab_size=5, position=rp.NoPE()) | options)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (IDS, "Tokens"),
        (Tokens([[1, 2]]), "ids is a list"),
        (Tokens(IDS[0]), r"ids has shape \(3,\)"),
        (Tokens(IDS[:, :0]), "empty"),
        (Tokens(IDS * 1.0), "ids has dtype float64"),
        (Tokens(IDS * VOCAB), f"ids holds {VOCAB}, outside 0 to {VOCAB - 1}"),
        (Tokens(-IDS), "ids holds -1"),
        (Tokens(IDS, IDS[:, :2]), r"segment_ids has shape \(2, 2\)"),
        (Tokens(IDS, positions=IDS / 2), "positions has real numbers, which Learned"),
        (Tokens(np.ones((1, 9), int)), "positions for 8 tokens, but 9 are needed"),
    ],
)
def test_tokens(tokens, message):
    raises(message, Decoder, lambda model, variables: model.apply(variables, tokens))


def test_state_and_memory():
    def step(batch, capacity):
        return lambda m, v: m.apply(v, Tokens(IDS), m.start(batch, capacity), method="step")

    def remember(tokens, batch):
        return lambda m, v: m.apply(v, tokens, Memory.empty(m.arch, batch, 2), method="with_memory")

    raises("room for 2 tokens, but 3", Decoder, step(2, 2))
    raises("state.*batch=2", Decoder, step(1, 8))
    raises("memory.*batch=2", Decoder, remember(Tokens(IDS), 1))
    raises("memory needs consecutive positions", Decoder, remember(Tokens(IDS, positions=IDS), 2))


def test_a_step_beyond_the_cache_under_jit_gives_nan():
    model, variables = tiny(Decoder, rp.ALiBi(), num_layers=1)
    step, state = jax.jit(functools.partial(model.apply, method="step")), model.start(1, 8)
    for count in range(1, 10):
        logits, state = step(variables, Tokens(IDS[:1, :1]), state)
        assert (np.isnan(logits) == (count > 8)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(beam_size=0), "beam_size is 0"),
        (dict(eos=VOCAB), f"bos, eos or banned holds {VOCAB}"),
        (dict(eos=[1, 2]), "give one id"),
        (dict(alpha=-1), "alpha is -1"),
        (dict(max_length=9), "positions for 8 tokens, but 9"),
        (dict(limits=np.ones(3, int)), r"limits has shape \(3,\)"),
        (dict(source=IDS), "Tokens"),
        (
            dict(source=Tokens(IDS, np.array([[1, 1, 0], [1, 2, 2]]))),
            "Row 1 of source holds several",
        ),
    ],
)
def test_beam_search(options, message):
    options = dict(source=Tokens(IDS), bos=1, eos=2, max_length=4) | options
    raises(message, EncoderDecoder, functools.partial(beam_search, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_length=0), "max_length is 0"),
        (dict(max_length=7), "positions for 8 tokens, but 9"),
        (dict(eos=VOCAB), f"eos holds {VOCAB}"),
        (dict(eos=[1, VOCAB]), f"eos holds {VOCAB}"),
        (dict(eos="</s>"), "eos has dtype"),
        (dict(prompt=Tokens(IDS, positions=rp.Times.of(IDS / 2))), "where the new tokens lie"),
        (dict(top_k=2), "give a random key too"),
        (dict(key=np.uint32([0, 0]), temperature=0), "temperature is 0"),
        (dict(key=np.uint32([0, 0]), top_k=0), "top_k is 0"),
        (dict(key=np.uint32([0, 0]), top_p=90), "top_p is 90"),
        (dict(prompt=IDS), "Tokens"),
    ],
)
def test_generate(options, message):
    options = dict(prompt=Tokens(IDS), max_length=2) | options
    raises(message, Decoder, functools.partial(generate, **options))


def test_a_segment_in_pieces_is_refused_or_gives_nan():
    """Slots would count the gap as distance, whereas decoding skips it."""
    model, variables = tiny(Decoder, rp.Shaw(4), num_layers=1)
    ids, segments = (
        np.ones((4, 4), int),
        np.array([[0, 2, 2, 1], [1, 0, 1, 0], [1, 2, 1, 1], [0] * 4]),
    )
    with pytest.raises(rp.InputError, match="Row 1 of segment_ids"):
        jax.eval_shape(lambda variables: model.apply(variables, Tokens(ids, segments)), variables)
    logits = jax.jit(model.apply)(variables, Tokens(ids, segments))
    assert np.isnan(logits).any((1, 2)).tolist() == [False, True, True, False]


@pytest.mark.parametrize("method", ["with_memory", "step"])
def test_new_documents_cannot_take_the_ids_of_earlier_ones(method):
    model, variables = tiny(Decoder, rp.Shaw(4), num_layers=1)
    read = jax.jit(functools.partial(model.apply, method=method))
    ids, first = np.ones((3, 4), int), np.array([[1, 1, 2, 2]] * 3)
    state = model.start(3, 8) if method == "step" else Memory.empty(model.arch, 3, 4)
    state = read(variables, Tokens(ids, first), state)[1]
    second = Tokens(ids, np.array([[2, 3, 3, 0], [1, 1, 2, 2], [3, 3, 4, 4]]))
    logits = read(variables, second, state)[0]
    assert np.isnan(logits).any((1, 2)).tolist() == [False, True, False]
    with pytest.raises(rp.InputError, match="give new documents new ids"):
        model.apply(variables, second, state, method=method)


def test_a_model_that_trains_with_the_kernel_can_decode():
    model, variables = tiny(Decoder, rp.Shaw(4), num_layers=1, implementation="pallas")
    ids = jax.eval_shape(lambda v: generate(model, v, Tokens(IDS), max_length=2), variables)
    assert ids.shape == (2, 2)


@pytest.mark.slow
def test_a_packed_source_under_jit_scores_nan():
    model, variables = tiny(EncoderDecoder, rp.Shaw(2), num_layers=1)
    search = functools.partial(beam_search, model, bos=1, eos=2, max_length=3, beam_size=1)
    _, scores = jax.jit(search)(variables, Tokens(IDS, np.array([[1, 1, 0], [1, 2, 2]])))
    assert np.isnan(scores).tolist() == [False, True]


def test_shared_dropout_takes_one_key():
    x, keys = np.ones((2, 3, 1, 4), np.float32), jax.random.split(jax.random.key(0))
    with pytest.raises(rp.InputError, match=r"every row, is .*; give one key"):
        rp.attention(x, x, x, dropout_rate=0.5, dropout_key=keys, broadcast_dropout=True)
