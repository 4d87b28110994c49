"""Pretraining on a corpus of documents."""

import json
import math
import random

import jax
import numpy as np
import pytest
from etils import epath
from scipy.special import log_softmax

from relpos_jax import config as configs
from relpos_jax import models, pretrained
from relpos_jax.core.backends.report import recording
from relpos_jax.errors import InputError
from relpos_jax.runs import examples
from relpos_jax.studies import report
from relpos_jax.sweeps.plan import Sweep, Variant
from relpos_jax.tasks.language_model import LanguageModel, preparation
from relpos_jax.training import caveats
from relpos_jax.training.devices import RowParallel
from tests import emulated_cudnn, finished
from tests.conformance import random_like
from tests.data.test_documents import json_lines, parquet
from tests.pretrained import tiny
from tests.tables import unpadded

WORDS = ["ab", "ba", "été", "\n", "\n    ", "\t", "c,"]
TEXTS = [f"{i} {' '.join(random.Random(i).choices(WORDS, k=3 + i % 9))} end" for i in range(60)]


def prepared(folder, content=None, name="a.jsonl", run="run", **overrides):
    if not (folder / name).exists():
        (folder / name).write_bytes(content or json_lines(TEXTS))
    config = configs.load("pretrain", {"data.corpus": "files", "data.train": str(folder / name)})
    config.data.update(rows=2, segment_length=4, vocab_size=270)
    config.model.update(features=8, num_heads=2, head_features=6, num_layers=1, mlp_features=8)
    config.evaluation.update(rows=2, stretch_length=9, stretches=3)
    configs.override(config, overrides)
    task = LanguageModel(config, epath.Path(folder / run))
    task.prepare()
    return task


def ids_of(task, split):
    corpus = preparation.read(task.config.data, task.sources)[split]
    found = preparation.tokens(corpus, task.tokenizer, False)
    return [found[i].tolist() for i in range(len(found))]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
def test_text_survives_and_a_prompt_is_encoded_as_in_training(tmp_path, kind):
    task = prepared(tmp_path, **{"data.vocab_kind": kind})
    tokenizer = LanguageModel(task.config, task.folder).tokenizer
    found = [x for split in task.sources for x in ids_of(task, split)]
    assert sorted(tokenizer.decode(x[:-1]) for x in found) == sorted(TEXTS)
    assert sorted(found) == sorted([*x, tokenizer.eos] for x in tokenizer.encode(TEXTS))


def test_the_same_documents_in_any_form_give_the_same_batches_and_record(tmp_path):
    (tmp_path / "folder").mkdir()
    for i, text in enumerate(TEXTS):
        (tmp_path / f"folder/{i:02}.txt").write_text(text, encoding="utf-8")
    forms = {"a.jsonl": None, "a.parquet": parquet(TEXTS), "folder": None}
    first, *others = (prepared(tmp_path, x, name, f"run_{name}") for name, x in forms.items())
    for task in others:
        np.testing.assert_equal(next(task.batches(3)), next(first.batches(3)))
        for split, found in task.fingerprints().items():
            assert found["sha256"] == first.fingerprints()[split]["sha256"]

    held = {"data.valid": str(tmp_path / "a.parquet"), "data.test": str(tmp_path / "b.jsonl")}
    (tmp_path / "b.jsonl").write_bytes(json_lines([*TEXTS[:5], "ab ab"]))
    task = prepared(tmp_path, **held)
    assert {*task.sources["train"].examples} == {*examples.hashes(TEXTS)}
    assert caveats.of(task, task.folder, {})["test_in_training"] == 5


def test_a_published_tokenizer_on_a_long_document_and_on_its_own_ids(tmp_path):
    source = tiny.write(tmp_path / "gpt2", "gpt2")
    theirs, texts = pretrained.load(source).tokenizer, [" ".join(TEXTS * 50), *TEXTS[:2]]
    wanted = [[*x, theirs.eos] for x in theirs.encode(texts)]
    for name, values in {"a.parquet": texts, "b.parquet": theirs.encode(texts)}.items():
        files = {f"data.{split}": str(tmp_path / name) for split in ("valid", "test")}
        task = prepared(tmp_path, parquet(values), name, **files, **{"data.tokenizer": str(source)})
        assert ids_of(task, "train") == wanted
        corpus = preparation.read(task.config.data, ["test"])["test"]
        counts = preparation.counts(corpus, theirs, preparation.tokens(corpus, theirs, False))
        assert counts["bytes"] == len("\n".join(texts).encode()) + 1
    bad = parquet([[i, 10**6] for i in range(99)])
    with pytest.raises(InputError, match="has the token id 1000000"):
        prepared(tmp_path, bad, "c.parquet", "c", **{"data.tokenizer": str(source)})
    with pytest.raises(InputError, match=r"raise data\.vocab_size to 1000002"):
        prepared(tmp_path, bad, "c.parquet", "d")


def test_ends_within_a_row_of_ids_part_documents_and_are_one_byte_each(tmp_path):
    source = tiny.write(tmp_path / "gpt2", "gpt2")
    theirs, texts = pretrained.load(source).tokenizer, list("abcabcabcabc")
    row = [i for x in theirs.encode(texts) for i in (*x, theirs.eos)]
    files = {f"data.{split}": str(tmp_path / "a.parquet") for split in ("valid", "test")}
    task = prepared(
        tmp_path, parquet([row]), "a.parquet", **files, **{"data.tokenizer": str(source)}
    )
    # Any losses will do, so no model is run.
    results = task.test(None, lambda _: lambda _, batch: np.ones(batch["targets"].shape))
    assert results["bytes"] == 24 and results["by_position"] is None
    with pytest.raises(InputError, match="have no lines"):
        prepared(tmp_path, name="a.parquet", **{"data.by_line": True})


def test_a_vocabulary_of_words_gets_no_credit_for_white_space_and_knows_no_documents(tmp_path):
    content, words = json_lines(["a   b\n    a"] * 9), {"data.vocab_kind": "word"}
    files = {f"data.{split}": str(tmp_path / "a.jsonl") for split in ("valid", "test")}
    task = prepared(tmp_path, content, **files, **words)
    corpus = preparation.read(task.config.data, ["test"])["test"]
    ids = preparation.tokens(corpus, task.tokenizer, False)
    assert preparation.counts(corpus, task.tokenizer, ids)["bytes"] == 9 * len("a b\na\n")
    with pytest.raises(InputError, match="within each line"):
        prepared(tmp_path, **files, **words, **{"data.attend_across": False})


@pytest.mark.parametrize(("scheme", "length"), [("rope", 7), ("sinusoidal", 4), ("learned", 4)])
def test_a_memory_does_not_lengthen_what_absolute_positions_were_trained_on(
    tmp_path, scheme, length
):
    task = prepared(tmp_path, **{"position.scheme": scheme, "data.memory_length": 3})
    finished.store(task, random_like(jax.eval_shape(task.init, jax.random.key(0))))
    assert pretrained.load(task.folder).train_length == length


def test_the_named_corpora_have_their_published_parts(data_dir, tmp_path):
    task = LanguageModel(configs.load("pretrain", {"data.corpus": "jsb"}), epath.Path(tmp_path))
    task.prepare()
    assert [len(ids_of(task, split)) for split in task.sources] == [229, 76, 77]
    assert (ids_of(task, "train")[0][:4], task.tokenizer.eos) == ([74, 70, 65, 58], 129)
    books = preparation.read(configs.load("pretrain").data, ["train", "valid", "test"])
    sizes = [(len(x.spans), round(x.size / 1e6, 1)) for x in books.values()]
    assert sizes == [(38, pytest.approx(27, abs=0.4)), (4, 1.3), (6, 2.6)]
    short = preparation.read(configs.load("arena/novels").data, ["train", "valid", "test"])
    assert short["train"].size == books["train"].size
    assert [(len(short[x].spans), round(short[x].size, -4)) for x in ("valid", "test")] == [
        (4, 100_000),
        (6, 120_000),
    ]


def literal(task, params, seen):
    """Returns the loss of the last id of each list, given the others alone."""
    ids = np.array([[*x[:-1], *[0] * (13 - len(x))] for x in seen])
    logits = np.asarray(jax.jit(task.model.apply)({"params": params}, models.Tokens(ids)), float)
    return [-log_softmax(row[len(x) - 2])[x[-1]] for row, x in zip(logits, seen, strict=True)]


def test_without_attention_across_documents_each_is_read_as_if_alone(tmp_path):
    short = json_lines(str(i) for i in range(99))
    task = prepared(tmp_path, short, **{"data.attend_across": False, "data.memory_length": 4})
    params, batches = random_like(jax.eval_shape(task.init, jax.random.key(0))), task.batches(0)
    steps, carry, loss = [next(batches) for _ in range(3)], task.initial_carry(), jax.jit(task.loss)
    for batch in steps:
        total, _, carry = loss(params, batch, carry, None)
    rows = np.hstack([*(x["inputs"] for x in steps), steps[-1]["targets"][:, -1:]]).tolist()
    begun = [(x, t) for x in rows for t in range(9, 13)]
    seen = [x[max(i for i in range(t) if x[i] == task.tokenizer.eos) : t + 1] for x, t in begun]
    assert total == pytest.approx(sum(literal(task, params, seen)), rel=1e-5)


def test_bits_per_byte_and_the_loss_by_position_are_the_literal_ones(tmp_path):
    task = prepared(tmp_path, **{"evaluation.valid_stretch_length": 6})
    params = random_like(jax.eval_shape(task.init, jax.random.key(0)))
    results, documents = task.test(params, RowParallel(jax.devices()[:1])), ids_of(task, "test")
    size = sum(len(task.tokenizer.decode(x[:-1]).encode()) + 1 for x in documents)
    bits = results["tokens"] * math.log2(results["perplexity"])
    assert results["bits_per_byte"] == pytest.approx(bits / size)

    every = [
        [task.tokenizer.eos, *x][i : i + 10] for x in documents for i in range(0, len(x) - 8, 9)
    ]
    chosen = [every[i * len(every) // 3] for i in range(3)]
    assert len(every) > 3 and results["by_position"]["ends"] == list(range(2, 10))
    for way, firsts in {"whole": [0] * 9, "sliding": [0, 0, 0, 0, 2, 2, 4, 4, 6]}.items():
        seen = [x[first : t + 2] for x in chosen for t, first in enumerate(firsts)]
        means = np.reshape(literal(task, params, seen), (3, 9)).mean(0)
        assert results["by_position"][way] == pytest.approx([means[:2].mean(), *means[2:]], 1e-4)
        assert results[f"{way}_perplexity"] == pytest.approx(math.exp(means.mean()), 1e-4)
    assert results["valid_by_position"]["ends"] == list(range(1, 7))
    summary = task.summary(results | {"vocab_size": 270})
    assert f"{results['bits_per_byte']:.4f}" in summary and f"{means[-1]:.3f}" in summary


@pytest.mark.slow
def test_a_report_compares_vocabularies_by_bits_and_shows_the_positions(tmp_path):
    variants = []
    for size in (260, 270):
        for seed in (0, 1):
            task = prepared(tmp_path, run=f"runs/{size}_{seed}", **{"data.vocab_size": size})
            finished.store(task, random_like(jax.eval_shape(task.init, jax.random.key(0))))
            scores = {"perplexity": 9.0, "tokens": size, "bits_per_byte": size / 100 + seed / 100}
            curves = {"ends": [4, 8], "whole": [3, 4 + seed / 10], "sliding": [3, 2.5]}
            file = task.folder / "results.json"
            stored = json.loads(file.read_text())
            file.write_text(json.dumps(stored | scores | {"by_position": curves}))
        variants.append(Variant(str(size), "", None, {}, {x: f"{size}_{x}" for x in "01"}))
    text = unpadded(report.write([Sweep("mine", "", variants, {})], tmp_path, tmp_path, None))
    assert "| 270 | 2 of 2 | 2.7050 ± 0.0635 | +0.1000 ± 0.0304 | higher |" in text
    assert "| 270 | whole | 3.000 ± 0.000 | 4.050 ± 0.635 |" in text
    assert (tmp_path / "mine_1_loss_by_position.png").exists()


@pytest.mark.slow
def test_the_large_recipe_has_its_size_and_gets_flash_attention(tmp_path):
    config = configs.load("pretrain_124m", {"data.tokenizer": str(tiny.write(tmp_path, "gpt2"))})
    task = LanguageModel(config, epath.Path(tmp_path))
    (batch,), shapes = task.sketch(), jax.eval_shape(task.init, jax.random.key(0))
    size = sum(x.size for x in jax.tree.leaves(shapes)) + (50_257 - task.tokenizer.vocab_size) * 768
    assert (round(size / 1e6), round(config.train.steps * batch["inputs"].size / 1e9)) == (124, 10)
    with emulated_cudnn.with_library(), recording("cuda") as calls:
        jax.eval_shape(task.loss, shapes, batch, None, jax.random.split(jax.random.key(0), 512))
    assert [call.backend for call in calls.values()] == ["cudnn"]
