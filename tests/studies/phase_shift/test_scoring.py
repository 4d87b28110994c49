"""Packed, shared and gathered scoring against the literal definitions, on tiny models."""

import functools
import random

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax import pretrained
from relpos_jax.errors import InputError, RunError
from relpos_jax.studies.phase_shift import acceptability, globality, prompting, scoring
from relpos_jax.studies.phase_shift.prompts import Question
from relpos_jax.studies.phase_shift.readings import Framing, Text
from tests.pretrained import tiny
from tests.studies.phase_shift import literal

SHIFTS = [0, 30]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return functools.cache(
        lambda f: pretrained.load(str(tiny.write(tmp_path_factory.mktemp(f), f)))
    )


def sentences(count, longest=20):
    draw = random.Random(0)
    words = ("".join(draw.choices("abc d", k=draw.randint(2, longest))) for _ in range(count))
    return [Text(word, f"line {i + 1}") for i, word in enumerate(words)]


def scorer(model, shifts=SHIFTS, all_tokens=False, **framing):
    return scoring.Scorer(model, shifts, all_tokens, Framing(**framing))


def expected(model, texts, all_tokens=False, front=("bos",), score_end=False):
    own, scores = model.tokenizer, []
    for text in texts:
        context, scored = own.encode([text.context, text.scored])
        before = [getattr(own, name) for name in front] + context
        slots = range(len(before) or model.kind == "causal", len(before) + len(scored) + score_end)
        ids = [*before, *scored, own.eos]
        scores.append([literal.log_likelihood(model, ids, slots, k, all_tokens) for k in SHIFTS])
    return np.transpose(scores)


@pytest.mark.parametrize("family", ["gpt2", slow("roberta"), slow("t5")])
def test_scores_are_the_literal_ones(load, family):
    model, texts = load(family), sentences(30)
    texts += [texts[0], Text(" yes", "", "a b"), Text(" no", "", "a b")]
    front = () if family == "t5" else ("bos",)
    for all_tokens in (False, True):
        scores = scorer(model, all_tokens=all_tokens).score(texts)
        literally = expected(model, texts, all_tokens, front)
        np.testing.assert_allclose(scores.log_probability, literally, atol=2e-4)
        assert scores.tokens.tolist() == [len(text.scored) for text in texts]
        # T5 alone has relative positions.
        assert np.allclose(*literally, atol=1e-3) == (family == "t5" and all_tokens)


@pytest.mark.parametrize(
    ("family", "prefix", "front", "score_end"),
    [
        ("gpt2", "none", (), False),
        ("gpt2", "start+end", ("bos", "eos"), True),
        slow("roberta", "start+end", ("bos", "eos"), True),
    ],
)
def test_the_special_tokens_are_options(load, family, prefix, front, score_end):
    model, texts = load(family), sentences(3)
    scores = scorer(model, prefix=prefix, score_end=score_end).score(texts)
    literally = expected(model, texts, False, front, score_end)
    np.testing.assert_allclose(scores.log_probability, literally, atol=2e-4)
    assert scores.unknown_tokens == 0


@pytest.mark.parametrize("per_token", [False, True])
def test_pairs_are_judged_by_their_literal_scores(load, per_token):
    model, texts = load("gpt2"), sentences(22)
    texts += [texts[0], texts[0]]
    pairs = [acceptability.Pair(*texts[i : i + 2], "ab"[i < 8]) for i in range(0, 24, 2)]
    rows = acceptability.judge(scorer(model), pairs, per_token)["rows"]
    sums, lengths = expected(model, texts), np.array([len(text.scored) for text in texts])
    ranks = sums / lengths if per_token else sums
    right = ranks[:, ::2] > ranks[:, 1::2]
    for i, row in enumerate(rows):
        assert (row["shift"], row["accuracy"], row["ties"]) == (SHIFTS[i], right[i].mean(), 1)
        assert row["phenomena"]["b"]["accuracy"] == right[i, :4].mean()
        assert row["change"] == pytest.approx(right[i].mean() - right[0].mean())
        assert np.log(row["perplexity"]) == pytest.approx(-sums[i, ::2].sum() / lengths[::2].sum())
        assert row["best_shift_share"] == pytest.approx(np.mean(sums[:, ::2].argmax(0) == i))
    assert rows[0]["accuracy_summed"] != rows[0]["accuracy_per_token"]


@pytest.mark.parametrize("per_token", [False, True])
def test_the_answer_is_the_literal_best_candidate(load, per_token):
    model, draw, words = load("gpt2"), random.Random(1), iter(sentences(80, longest=5))
    questions = []
    for size in [2, 3, 4] * 5:
        context = next(words).scored
        candidates = [next(words)._replace(context=context) for _ in range(size)]
        questions.append(Question(candidates, draw.randrange(size)))
    right, loss, tokens = [], 0, 0
    for candidates, gold in questions:
        sums, lengths = expected(model, candidates), [len(text.scored) for text in candidates]
        right.append((sums / lengths if per_token else sums).argmax(1) == gold)
        loss, tokens = loss - sums[:, gold], tokens + lengths[gold]
    results = prompting.answer(scorer(model), questions, (), per_token)
    assert [row["accuracy"] for row in results["rows"]] == np.mean(right, 0).tolist()
    assert np.log([row["perplexity"] for row in results["rows"]]) == pytest.approx(loss / tokens)
    assert results["baseline_accuracy"] == pytest.approx((1 / 2 + 1 / 3 + 1 / 4) / 3)


@pytest.mark.parametrize("family", ["gpt2", slow("bart")])
def test_globality_is_the_literal_sum(load, family):
    model, texts = load(family), sentences(12)
    own, end = model.tokenizer, [model.tokenizer.eos] * (family == "bart")
    framed = [[own.bos, *ids, *end] for ids in own.encode([text.scored for text in texts])]
    for row in globality.measure(scorer(model), texts)["rows"]:
        heads = np.mean([literal.globality(model, ids, row["shift"]) for ids in framed], 0)
        np.testing.assert_allclose([layer["heads"] for layer in row["layers"]], heads, atol=1e-6)
        assert row["globality"] == pytest.approx(heads.mean(), abs=1e-6)
        assert row["layers"][-1]["stack"] == "decoder"


def test_all_shifts_and_batches_share_one_compilation(tmp_path, caplog):
    # No other test has compiled a model with this table.
    model = pretrained.load(tiny.write(tmp_path, "gpt2", n_positions=77))
    own, texts = scorer(model), sentences(700)
    with jax.log_compiles():
        scores = own.score(texts)
    assert caplog.text.count("Compiling ") == 2  # the stack, and the logits that are read
    literally = expected(model, texts[::70])
    np.testing.assert_allclose(scores.log_probability[:, ::70], literally, atol=2e-4)


def test_what_cannot_be_scored_is_refused(load):
    model, texts = load("gpt2"), [Text("a", "line 1"), Text("abc", "line 2")]
    assert np.isfinite(scorer(model, [60]).score(texts).log_probability).all()
    with pytest.raises(InputError, match=r"61 is past.*64 positions.*line 2.*shifts up to 60"):
        scorer(model, [0, 61]).score(texts)
    with pytest.raises(InputError, match="line 1: there is no token to score"):
        scorer(model, prefix="none").score(texts)
    with pytest.raises(InputError, match="line 3: there are 3,001 tokens, over the limit"):
        scorer(load("t5")).score([Text("a" * 3000, "line 3")])


@pytest.mark.parametrize("row", ["a", "z"], ids=["in the stack", "in the logits alone"])
def test_nan_is_never_scored_as_a_wrong_answer(load, row):
    model = jax.tree.map(np.array, load("gpt2"))
    model.params["embedding"]["table"][model.tokenizer.encode([row])] = np.nan
    with pytest.raises(RunError, match="At shift 0 the model gives NaN"):
        scorer(model).score([Text("abc", "line 1")])


def test_rows_kept_spare_for_random_offsets_can_be_shifted_into(load):
    model, texts = load("gpt2"), sentences(3)
    scores = scorer(pretrained.retrofit(model, rp.SHAPE(40))).score(texts)
    np.testing.assert_allclose(scores.log_probability, expected(model, texts), atol=2e-4)
