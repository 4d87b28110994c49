"""Models whose layers keep only what they can still see."""

import functools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.models import Decoder, Encoder, EncoderDecoder, Tokens, beam_search, generate
from tests.conformance import assert_close
from tests.models import literal

LAYERS = rp.PerLayer([rp.RoPE() + rp.Window(3, first=1), rp.Shaw(2) + rp.Chunks(4, left=1)])


def test_each_layer_has_the_room_that_it_needs():
    model, _ = literal.tiny(Decoder, rp.PerLayer([*LAYERS.schemes, rp.NoPE()]), num_layers=3)
    assert [x.capacity for x in model.start(1, 100, per_step=2).caches] == [6, 10, 100]
    assert [x.capacity for x in model.start(1, 100).caches] == [100] * 3


@pytest.mark.slow
def test_generate_goes_on_beyond_its_caches():
    model, variables = literal.tiny(Decoder, LAYERS + rp.Sinusoidal())
    variables["params"]["decoder"]["final_norm"]["scale"][::2] *= -1
    prompt = Tokens(
        np.array([[5, 6, 7], [2, 9, 3], [4, 1, 8]]), np.array([[1, 1, 1], [0, 1, 1], [2, 1, 0]])
    )
    ids = jax.jit(functools.partial(generate, model, max_length=30))(variables, prompt)
    for start, new in zip([[5, 6, 7], [9, 3], [1]], ids.tolist(), strict=True):
        logits = literal.logits(model, variables, start + new[:-1])
        assert logits[-30:].argmax(-1).tolist() == new


@pytest.mark.slow
def test_ten_times_the_tokens_take_the_same_memory():
    model, variables = literal.tiny(Decoder, LAYERS)

    def memory(count):
        write = jax.jit(functools.partial(generate, model, max_length=count))
        sizes = write.lower(variables, Tokens(np.ones((1, 2), int))).compile().memory_analysis()
        return sizes.temp_size_in_bytes

    assert memory(10_000) <= memory(1_000) + 4 * 9_000  # The ids take 4 bytes each.


@pytest.mark.slow
def test_beams_go_on_beyond_their_caches():
    model, variables = literal.tiny(EncoderDecoder, LAYERS)
    options = dict(bos=1, eos=2, max_length=16, alpha=0, banned=(2,), beam_size=3)
    search = jax.jit(functools.partial(beam_search, model, **options))
    sources = [[5, 6, 7], [9, 3, 4]]
    ids, scores = search(variables, Tokens(np.array(sources)))
    for source, found, score in zip(sources, ids.tolist(), scores, strict=True):
        encoded = literal.encode(model, variables, source)
        logits = literal.logits(model, variables, [1, *found[:-1]], encoded=encoded)
        assert_close(score, literal.log_softmax(logits)[range(16), found].sum())


def test_an_encoder_is_fed_chunk_by_chunk():
    model, variables = literal.tiny(Encoder, rp.Shaw(3) + rp.Chunks(2, left=1), num_layers=1)
    ids = np.arange(12)[None] % 7

    def step(state, chunk):
        return model.apply(variables, Tokens(chunk), state, method="step")[::-1]

    hidden = jax.lax.scan(step, model.start(1, 4), ids.reshape(6, 1, 2))[1]
    assert_close(hidden.reshape(12, -1), literal.encode(model, variables, ids[0]))
    with pytest.raises(rp.InputError, match="give every layer Chunks"):
        literal.tiny(Encoder, rp.Window(3), num_layers=1)[0].start(1, 4)
