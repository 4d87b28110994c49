import functools

import jax
import numpy as np
import pytest
import scipy.stats

from relpos_jax import InputError
from relpos_jax.models import Decoder, Encoder, EncoderDecoder, Tokens, beam_search, generate
from tests import oracle
from tests.conformance import small
from tests.models import literal

PROMPTS = [[5, 6, 7, 8], [9, 3], [4, 1]]
PADDED = Tokens(
    np.array([[5, 6, 7, 8], [2, 2, 9, 3], [4, 1, 2, 2]]),
    np.array([[1, 1, 1, 1], [0, 0, 1, 1], [3, 3, 0, 0]]),
)


@functools.cache
def model_of(seed):
    model, variables = literal.tiny(Decoder, small("sinusoidal+shaw"), seed, num_layers=1)
    # With tied embeddings and positive gains, a random model only repeats its input.
    variables["params"]["decoder"]["final_norm"]["scale"][::2] *= -1
    return model, variables


@functools.cache
def generator(**options):
    return jax.jit(functools.partial(generate, model_of(0)[0], **options))


def greedy(model, variables, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(literal.logits(model, variables, ids)[-1].argmax())
    return ids[len(prompt) :]


def test_greedy_generation_ignores_padding_on_either_side():
    expected = [[greedy(*model_of(seed), prompt, 6) for prompt in PROMPTS] for seed in range(8)]
    assert max(len(set(ids)) for rows in expected for ids in rows) > 2
    out = [generator(max_length=6)(model_of(seed)[1], PADDED) for seed in range(8)]
    np.testing.assert_array_equal(out, expected)


def test_the_prompt_s_gate_holds_for_the_new_tokens():
    """At a gate of 0 the model is the same one without its sinusoids."""
    bare, _ = literal.tiny(Decoder, small("shaw"), num_layers=1)
    prompt = PADDED.replace(gate=np.array([0, 1, 0], np.float32))
    for seed in range(4):
        model, variables = model_of(seed)
        expected = map(greedy, [bare, model, bare], [variables] * 3, PROMPTS, [6] * 3)
        assert generator(max_length=6)(variables, prompt).tolist() == list(expected)


@pytest.mark.parametrize("count", [1, 2])
def test_a_row_is_filled_with_the_end_that_it_reaches_first(count):
    free = np.array([[greedy(*model_of(seed), ids, 6) for ids in PROMPTS] for seed in range(8)])
    ends = list(dict.fromkeys(free[..., :-1][free[..., :-1] != free[..., 1:]].tolist()))[:count]
    expected = free.copy()
    for row in expected.reshape(-1, 6):
        for first in np.flatnonzero(np.isin(row, ends))[:1]:
            row[first:] = row[first]
    assert set(ends) <= set(expected[expected != free].tolist())
    write = generator(max_length=6, eos=ends[0] if count == 1 else tuple(ends))
    np.testing.assert_array_equal([write(model_of(seed)[1], PADDED) for seed in range(8)], expected)


def test_an_id_out_of_range_under_jit_gives_no_real_token():
    prompt = PADDED.replace(ids=np.where(PADDED.ids == 9, literal.VOCAB, PADDED.ids))
    out = np.asarray(generator(max_length=6)(model_of(0)[1], prompt))
    assert (out[1] == -1).all() and (out[::2] >= 0).all()


def test_sampled_pairs_follow_the_tempered_top_k_and_top_p_distribution():
    draws, temperature, top_k, top_p = 4000, 1.7, 5, 0.7

    def probabilities(ids):
        logits = literal.logits(*model_of(0), ids)[-1]
        kept = np.where(logits >= np.sort(logits)[-top_k], logits, -np.inf)
        p = np.exp(literal.log_softmax(kept / temperature))
        p *= [p[p > x].sum() < top_p for x in p]
        return p / p.sum()

    first = probabilities([5, 6])
    joint = np.stack([p * probabilities([5, 6, token]) for token, p in enumerate(first)])
    sample = generator(max_length=2, temperature=temperature, top_k=top_k, top_p=top_p)
    assert 1 < np.count_nonzero(first) < top_k
    out = sample(model_of(0)[1], Tokens(np.tile([5, 6], (draws, 1))), key=jax.random.key(0))
    counts = np.zeros_like(joint)
    np.add.at(counts, tuple(np.asarray(out).T), 1)
    assert not counts[joint == 0].any()
    assert scipy.stats.chisquare(counts[joint > 0], draws * joint[joint > 0]).pvalue > 1e-3


def test_an_encoder_decoder_writes_what_the_literal_model_does():
    model, variables = literal.tiny(EncoderDecoder, small("sinusoidal+shaw"), 0, num_layers=1)
    variables["params"]["decoder"]["final_norm"]["scale"][::2] *= -1
    found = jax.jit(lambda: generate(model, variables, PADDED, max_length=5, bos=1))().tolist()
    params = oracle.float64(variables)["params"]
    for source, ids in zip(PROMPTS, found, strict=True):
        encoded = literal.stack(model.arch, params, "encoder", source)
        logits = literal.logits(model, variables, [1, *ids[:-1]], encoded=encoded)
        assert logits.argmax(-1).tolist() == ids
    assert len(set(map(tuple, found))) > 1


def test_the_wrong_kind_of_model_is_named():
    arch = model_of(0)[0].arch
    for kind, options, message in [
        (EncoderDecoder, {}, "An EncoderDecoder needs it"),
        (Decoder, {"bos": 1}, "leave it out"),
        (Encoder, {}, "model is a Encoder"),
    ]:
        with pytest.raises(InputError, match=message):
            generate(kind(arch), {}, PADDED, max_length=2, **options)
    with pytest.raises(InputError, match="model is a Decoder"):
        beam_search(Decoder(arch), {}, PADDED, bos=1, eos=2, max_length=2)


def test_a_subclass_of_the_decoder_decides_the_first_token_too():
    class Sevens(Decoder):
        def step(self, tokens, state):
            logits, state = super().step(tokens, state)
            return logits.at[..., 7].add(1e3), state

    model, variables = literal.tiny(Decoder, small("rope"), 0, num_layers=1)
    prompt = Tokens(np.array([[3, 4, 5]]))
    found = jax.jit(lambda x: generate(Sevens(model.arch), x, prompt, max_length=3))(variables)
    assert found.tolist() == [[7, 7, 7]]
