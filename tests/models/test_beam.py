"""Beam search against exhaustive search with the literal Transformer."""

import functools
import itertools

import jax
import numpy as np
import pytest

from relpos_jax.models import EncoderDecoder, Tokens, beam_search
from relpos_jax.models.beam import _best
from tests.conformance import assert_close, small
from tests.models import literal

PAD, BOS, EOS, VOCAB, LONGEST = 0, 1, 2, 5, 4
WORDS = (3, 4)
SOURCES = [[3, 4, 4], [4, 3], [4], [0, 3, 1]]
SOURCE = Tokens(
    np.array([[3, 4, 4], [1, 4, 3], [4, 2, 2], [0, 3, 1], [3, 3, 3]]),
    np.array([[1, 1, 1], [0, 2, 2], [1, 0, 0], [1, 1, 1], [0, 0, 0]]),
)
SEEDS = range(6)


@functools.cache
def model_of(seed):
    return literal.tiny(EncoderDecoder, small("sinusoidal+shaw"), seed, VOCAB, num_layers=1)


@functools.cache
def next_log_probs(seed, row, prefix):
    encoded = literal.encode(*model_of(seed), SOURCES[row])
    return literal.log_softmax(literal.logits(*model_of(seed), [BOS, *prefix], encoded=encoded)[-1])


def score(seed, row, ids, alpha):
    log_prob = sum(next_log_probs(seed, row, ids[:i])[token] for i, token in enumerate(ids))
    return log_prob / ((5 + len(ids)) / 6) ** alpha


@functools.cache
def searcher(beam_size, alpha, banned=(PAD, BOS)):
    options = dict(bos=BOS, eos=EOS, max_length=LONGEST, beam_size=beam_size, alpha=alpha)
    return jax.jit(functools.partial(beam_search, model_of(0)[0], banned=banned, **options))


def assert_finds(search, wanted, alpha, limits=(LONGEST,) * 5):
    """`wanted` maps a seed, a row and its limit to the ids. Returns all that were found."""
    found = set()
    for seed in SEEDS:
        ids, scores = jax.device_get(search(model_of(seed)[1], SOURCE, limits=np.array(limits)))
        for row in range(len(SOURCES)):
            best = wanted(seed, row, limits[row])
            assert ids[row].tolist() == [*best, *[EOS] * (LONGEST - len(best))]
            assert_close(scores[row], score(seed, row, best, alpha))
            found.add(best)
        assert (ids[-1] == EOS).all() and scores[-1] == 0, "the row of padding"
    return found


@pytest.mark.parametrize("alpha", [2, *(pytest.param(x, marks=pytest.mark.slow) for x in (0, 0.6))])
def test_a_wide_beam_is_exhaustive_search(alpha):
    def exhaustive(seed, row, limit):
        ended = [(*ids, EOS) for n in range(limit) for ids in itertools.product(WORDS, repeat=n)]
        return max(ended, key=lambda ids: score(seed, row, ids, alpha))

    found = assert_finds(searcher(24, alpha), exhaustive, alpha)
    found |= assert_finds(searcher(24, alpha), exhaustive, alpha, limits=(2, 1, 3, 3, 4))
    assert len(set(map(len, found))) > 1, "the test needs best translations of several lengths"


@pytest.mark.parametrize("beam_size", [1, 2])
def test_a_narrow_beam_is_a_plain_loop_that_never_stops_early(beam_size):
    """With one beam, that loop is greedy search."""

    def plain(seed, row, limit):
        beams, ended = [()], []
        for _ in range(limit):
            longer = [(*ids, token) for ids in beams for token in (EOS, *WORDS)]
            kept = sorted(longer, key=lambda ids: -score(seed, row, ids, 0))[:beam_size]
            ended += [ids for ids in kept if ids[-1] == EOS]
            beams = [ids for ids in kept if ids[-1] != EOS]
        return max(ended or beams, key=lambda ids: score(seed, row, ids, 2))

    found = assert_finds(searcher(beam_size, 2), plain, 2)
    assert {ids[-1] == EOS for ids in found} == {True, False}


@pytest.mark.parametrize(("length", "count"), [(20, 2), (300, 1), (300, 4)])
def test_the_best_candidates_are_those_of_a_stable_sort_with_any_nan_first(length, count):
    rng = np.random.default_rng(0)
    scores = rng.choice([-np.inf, -3, -2, -1], (60, length), p=[0.95, 0.03, 0.015, 0.005])
    scores[0, : length // 2], scores[1, length // 2 :], scores[2] = -np.nan, -np.nan, -np.inf
    best, places = jax.jit(_best, static_argnums=1)(scores.astype(np.float32), count)
    wanted = np.argsort(np.where(np.isnan(scores), -np.inf, -scores), kind="stable")[:, :count]
    np.testing.assert_array_equal(places, wanted)
    np.testing.assert_array_equal(best, np.take_along_axis(scores, wanted, 1))


@pytest.mark.parametrize("beam_size", [1, 3])
def test_a_large_vocabulary_is_searched_like_a_small_one(beam_size):
    """The last row has an id that is out of range."""
    vocab, source = 150, Tokens(np.array([[3, 4, 4], [149, 4, 3], [150, 3, 3]]))
    model, variables = literal.tiny(EncoderDecoder, small("shaw"), 0, vocab, num_layers=1)
    options = dict(bos=BOS, eos=EOS, max_length=3, beam_size=beam_size, alpha=0, banned=(EOS,))
    ids, scores = jax.jit(functools.partial(beam_search, model, **options))(variables, source)
    for row in range(2):
        encoded, beams = literal.encode(model, variables, source.ids[row].tolist()), {(): 0.0}
        for _ in range(3):
            longer = {}
            for start, before in beams.items():
                logits = literal.logits(model, variables, [BOS, *start], encoded=encoded)[-1]
                each = enumerate(literal.log_softmax(logits))
                longer |= {(*start, i): before + x for i, x in each if i != EOS}
            beams = dict(sorted(longer.items(), key=lambda x: -x[1])[:beam_size])
        best = next(iter(beams))
        assert tuple(ids[row].tolist()) == best
        assert_close(scores[row], beams[best])
    assert np.isnan(scores[2])


def test_a_model_that_never_ends_still_returns_its_likeliest_text():
    def likeliest(seed, row, limit):
        return max(itertools.product(WORDS, repeat=limit), key=lambda ids: score(seed, row, ids, 0))

    assert_finds(searcher(16, 0.6, (PAD, BOS, EOS)), likeliest, 0.6, limits=(4, 4, 2, 3, 4))


def test_the_source_s_gate_holds_for_the_target():
    """At a gate of 0 the model is the same one without its sinusoids."""
    model, variables = model_of(0)
    bare, _ = literal.tiny(EncoderDecoder, small("shaw"), 0, VOCAB, num_layers=1)
    source = SOURCE.replace(gate=np.array([0, 1, 1, 0, 0], np.float32))
    ids, scores = jax.device_get(searcher(2, 0, (PAD, BOS, EOS))(variables, source))
    for row, own in enumerate([bare, model, model, bare]):
        encoded = literal.encode(own, variables, SOURCES[row])
        logits = literal.logits(own, variables, [BOS, *ids[row, :-1]], encoded=encoded)
        assert_close(scores[row], literal.log_softmax(logits)[range(LONGEST), ids[row]].sum())


@pytest.mark.slow
def test_beams_take_along_what_a_scheme_keeps_in_the_cache():
    model, variables = literal.tiny(
        EncoderDecoder, small("forgetting+deberta"), 0, VOCAB, num_layers=1
    )
    options = dict(bos=BOS, eos=EOS, max_length=LONGEST, alpha=0, banned=(PAD, BOS, EOS))
    ids, scores = jax.jit(functools.partial(beam_search, model, **options))(variables, SOURCE)
    for row, source in enumerate(SOURCES):
        encoded, found = literal.encode(model, variables, source), ids[row].tolist()
        logits = literal.logits(model, variables, [BOS, *found[:-1]], encoded=encoded)
        assert_close(scores[row], literal.log_softmax(logits)[range(LONGEST), found].sum())


def test_an_id_out_of_range_gives_its_row_a_nan_score():
    source = SOURCE.replace(ids=np.where(np.arange(5)[:, None] == 1, VOCAB, SOURCE.ids))
    _, scores = searcher(2, 2)(model_of(0)[1], source, limits=np.full(5, LONGEST))
    assert np.isnan(scores).tolist() == [False, True, False, False, False]
