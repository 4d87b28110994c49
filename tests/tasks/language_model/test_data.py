import itertools

import numpy as np
import pytest
from etils import epath

from relpos_jax import config as configs
from relpos_jax.data import downloads
from relpos_jax.data.ragged import Ragged
from relpos_jax.errors import InputError
from relpos_jax.pretrained import vocabularies
from relpos_jax.tasks.language_model import LanguageModel, contexts, preparation, streams
from tests.tasks.language_model.toy import make_task


@pytest.mark.parametrize("size", [1, 5, 24, 25, 100])
def test_evaluation_holds_every_token_once_after_the_one_before(size):
    stream = np.arange(1, size + 1)
    for rows, length, room in itertools.product([1, 3, 8], [1, 4, 200], [size, 150]):
        batch = streams.evaluation_batch(stream, rows, length, room)
        inputs, targets = (batch[x][:, : batch["used"][0]].ravel() for x in ("inputs", "targets"))
        assert targets[:size].tolist() == stream.tolist()
        assert inputs[:size].tolist() == [size, *range(1, size)]
        assert np.count_nonzero(batch["targets"]) == size


def batches(documents, start, count, seed=0):
    found = list(itertools.islice(streams.training_batches(documents, start, 4, 5, seed), count))
    return [np.hstack([batch[side] for batch in found]) for side in ("inputs", "targets")]


def test_training_rows_run_on_and_cover_the_text():
    text = Ragged.of([range(103)])
    inputs, targets = batches(text, 0, 50)
    assert (targets == (inputs + 1) % 103).all() and (inputs[:, 1:] == targets[:, :-1]).all()
    assert set(targets[:, :26].flat) == set(range(103))
    assert (batches(text, 103 * 10**9, 1)[1] == targets[:, :5]).all()
    assert (batches(text, 0, 1, seed=1)[1] != targets[:, :5]).all()


def test_each_epoch_has_every_document_whole_in_another_order():
    documents = Ragged.of([[*range(10 * i + 1, 10 * i + 2 + i % 7), 0] for i in range(21)][1:])
    assert len(documents.values) == 103
    inputs, targets = batches(documents, 0, 12)
    assert ((targets == inputs + 1) | (targets == 0) | (inputs == 0)).all()
    epochs = np.split(targets, 2, axis=1)
    assert all({*x.flat} == {*documents.values} for x in epochs)
    assert (inputs[:, 30] == 0).all() and (inputs[:, 1:30] == targets[:, :29]).all()
    follows = [{(a, b) for row in x for a, b in zip(row, row[2:], strict=False)} for x in epochs]
    assert len(follows[0] - follows[1]) > 10
    assert (batches(documents, 5, 3)[1] == targets[:, 25:40]).all()


def test_contexts_are_multiples_of_the_training_one():
    config = configs.load("ptb", {"data.memory_length": 16, "evaluation.contexts": "1,8"})
    assert contexts.of_evaluation(config) == {
        "no_memory_1x": (32, 0),
        "no_memory_8x": (256, 0),
        "memory_1x": (32, 16),
        "memory_8x": (32, 8 * 48 - 32),
    }


def encoded(task):
    corpora = preparation.read(task.config.data, ("train", "valid", "test"))
    return {
        split: preparation.tokens(x, task.tokenizer, True).values for split, x in corpora.items()
    }


def test_penn_treebank_has_the_tokens_of_published_perplexities(data_dir, tmp_path):
    assert (data_dir / "ptb").is_dir()
    task = LanguageModel(configs.load("ptb"), epath.Path(tmp_path))
    task.prepare()
    sizes = [len(ids) for ids in encoded(task).values()]
    assert (task.tokenizer.vocab_size, sizes) == (10_000, [929_589, 73_760, 82_430])


def test_a_named_corpus_is_left_to_the_downloader(tmp_path, monkeypatch):
    asked, files = [], [tmp_path / split for split in ("train", "valid", "test")]
    monkeypatch.setattr(downloads, "locate", lambda *args: asked.append(args) or files)
    unset = {"data.train": "", "data.valid": "", "data.test": ""}
    make_task(tmp_path, **{"data.corpus": "ptb"}, **unset).prepare()
    assert asked == [("ptb", ["ptb.train.txt", "ptb.valid.txt", "ptb.test.txt"])]


def test_every_unknown_word_and_every_line_end_is_a_token(tmp_path):
    task = make_task(tmp_path, **{"evaluation.contexts": "1", "data.memory_length": 0})
    (tmp_path / "test").write_text("a x y <unk>\n\nb\n")
    task.prepare()
    results = task.test(None, lambda score: lambda params, batch: np.zeros(batch["targets"].shape))
    decoded = task.tokenizer.decode(np.load(task.folder / "test.losses.npz")["tokens"])
    assert decoded == "a <unk> <unk> <unk>\n\nb\n"
    assert results["bits_per_byte"] is None
    assert [results[x] for x in ("tokens", "words", "unknown_tokens")] == [8, 8, 3]


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_one_file_is_split_into_subwords_without_loss(tmp_path, separator):
    task = make_task(tmp_path, **{"data.vocab_kind": "bpe", "data.vocab_size": 40})
    task.config.data.update(valid="", test="")
    # The letter z first occurs far into what may be a single line.
    words = [f"{'w' if i < 3000 else 'z'}{i:04}" for i in range(4000)]
    (tmp_path / "train").write_text(separator.join(words))
    task.prepare()
    tokenizer = vocabularies.load(task.folder)
    parts = [tokenizer.decode(ids).split() for ids in encoded(task).values()]
    assert list(itertools.chain(*parts)) == words
    assert [len(part) for part in parts] == pytest.approx([3600, 200, 200], abs=1)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
def test_subwords_spell_out_a_literal_unk(tmp_path, kind):
    task = make_task(tmp_path, **{"data.vocab_kind": kind})
    for split in ("train", "test"):
        (tmp_path / split).write_text("a <unk> b\n" * 20)
    task.prepare()
    assert task.tokenizer.unknown not in encoded(task)["test"]


def test_a_run_keeps_to_its_vocabulary(tmp_path):
    task = make_task(tmp_path)
    task.prepare()
    task.prepare()
    (tmp_path / "run/vocabulary.json").write_text("[]")
    with pytest.raises(InputError, match=r"vocabulary\.json is missing or damaged"):
        make_task(tmp_path).prepare()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train": ""}, "Set --config.data.train"),
        ({"data.valid": ""}, "Set both"),
        ({"data.corpus": "ptb"}, "has its own splits"),
        ({"data.corpus": "wsj"}, "choose from files, ptb"),
        ({"data.vocab_kind": "byte"}, "data.vocab_kind is 'byte'"),
        ({"data.rows": 100}, "one step takes 300"),
        ({"data.memory_length": 500}, "one step takes 504"),
        ({"data.memory_length": -1}, "data.memory_length is -1"),
        ({"evaluation.contexts": "1,0.5"}, "evaluation.contexts is 0.5"),
        ({"position.scheme": "graph"}, "running text has none"),
        ({"position.scheme": "rope+random"}, "a memory needs consecutive positions"),
        ({"position.scheme": "learned", "position.learned.max_length": 2}, "positions for 2"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        make_task(tmp_path, **overrides).prepare()
    assert not (tmp_path / "run").exists()
