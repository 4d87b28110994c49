import functools
import random
import shutil
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from etils import epath

from relpos_jax import config as configs
from relpos_jax import models
from relpos_jax.data import layouts
from relpos_jax.data.vocabulary import BOS
from relpos_jax.errors import DivergenceError, InputError
from relpos_jax.tasks import translation
from relpos_jax.training.devices import RowParallel
from relpos_jax.training.step import initial_state, train_step

WORDS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier"}
ODD_REFERENCE = "eins… Ж  zwei"
one_device = RowParallel(jax.devices()[:1])


def write_corpus(folder):
    generator = random.Random(0)
    for split, count in [("train", 200), ("valid", 11), ("test", 11)]:
        sources = [generator.choices([*WORDS], k=generator.randint(1, 5)) for _ in range(count)]
        pairs = [(" ".join(words), " ".join(map(WORDS.get, words))) for words in sources]
        if split == "train":
            pairs[3:3] = [("", "eins"), ("two", " "), ("one " * 30, "eins"), ("one", "eins " * 30)]
        if split == "test":
            pairs[4:6] = [("", "leer"), ("one two", ODD_REFERENCE)]
        for side, lines in zip(["en", "de"], zip(*pairs, strict=True), strict=True):
            (folder / f"{split}.{side}").write_bytes("\n".join(lines).encode())


def make_task(folder, **overrides):
    config = translation.defaults()
    config.data.update({split: str(folder / split) for split in ("train", "valid", "test")})
    config.data.update(source="en", target="de", vocab_kind="word", max_length=20)
    config.data.update(batch_tokens=256, buckets=1)
    config.model.update(features=32, num_heads=2, num_layers=1, mlp_features=32, dropout=0.0)
    config.model.attention_dropout = 0.0
    config.position.scheme = "sinusoidal+shaw"
    config.decode.update(beam_size=2, width=6, batch_tokens=48, max_length=20)
    configs.override(config, overrides)
    return translation.Translation(config, epath.Path(folder / "run"))


@pytest.fixture
def corpus(tmp_path):
    write_corpus(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A task, and parameters that have learnt it."""
    folder = tmp_path_factory.mktemp("corpus")
    write_corpus(folder)
    task = make_task(folder)
    task.prepare()
    optimizer = optax.adam(optax.linear_schedule(0.01, 0, 400))

    @jax.jit
    def step(params, state, batch):
        gradients = jax.grad(lambda params: task.loss(params, batch, None, None)[0])(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state

    params = jax.jit(task.init)(jax.random.key(0))
    state = jax.jit(optimizer.init)(params)
    for _, batch in zip(range(400), task.batches(0), strict=False):
        params, state = step(params, state, batch)
    return task, params


def encode(task, sources, targets):
    return {"source": task.vocabulary.encode(sources), "target": task.vocabulary.encode(targets)}


def test_packed_pairs_give_the_loss_and_gradients_of_the_pairs_apart(trained):
    task, params = trained
    examples = encode(task, ["one two", "three"], ["vier", "drei eins eins"])
    shape = layouts.Shape(2, {"source": 6, "target": 7})
    loss = jax.jit(jax.value_and_grad(lambda p, b: task.loss(p, b, None, None)[:2], has_aux=True))
    together = loss(params, shape.fill(examples, [[0, 1]]))
    apart = loss(params, shape.fill(examples, [[0], [1]]))
    (total, weight), _ = together
    assert total > 1 and weight == 6
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-4), together, apart)


def test_validation_loss_is_per_token_whatever_the_batches(trained, corpus):
    (corpus / "valid.en").write_text("one two\n" * 10 + "four\n")
    (corpus / "valid.de").write_text("eins zwei\n" * 10 + "eins drei drei\n")
    task = make_task(corpus, **{"data.batch_tokens": 32, "train.label_smoothing": 0.3})
    task.prepare()
    params = trained[1]

    @jax.jit
    def log_likelihood(source, labels):
        inputs = jax.numpy.append(BOS, labels[:-1])
        tokens = models.Tokens(source[None]), models.Tokens(inputs[None])
        logits = task.model.apply({"params": params}, *tokens)[0]
        return jax.nn.log_softmax(logits)[np.arange(len(labels)), labels].sum()

    examples = encode(task, ["one two", "four"], ["eins zwei", "eins drei drei"])
    first, last = (log_likelihood(examples["source"][i], examples["target"][i]) for i in (0, 1))
    expected = -float(10 * first + last) / (10 * 3 + 4)
    assert task.validate(params, one_device)["loss"] == pytest.approx(expected, rel=1e-4)


def test_results_are_those_of_sacrebleu_on_the_written_files(trained):
    task, params = trained
    results = task.test(params, one_device)
    assert results["valid_exact_match"] > 0.8 and 50 < results["bleu"] < 100
    assert (results["direction"], results["sentences"]) == ("en-de", 11)
    counts = [results[name] for name in ("train_pairs", "dropped_empty", "dropped_long")]
    assert counts == [200, 2, 2]

    references, hypotheses = (task.folder / f"test.{n}.txt" for n in ("references", "hypotheses"))
    assert references.read_bytes() == (task.folder.parent / "test.de").read_bytes() + b"\n"
    assert ODD_REFERENCE.encode() in references.read_bytes()
    command = [sys.executable, "-m", "sacrebleu", references, "-i", hypotheses]
    printed = subprocess.check_output([*command, "-m", "bleu", "chrf", "-f", "text", "-w", "6"])
    assert f"BLEU|{results['signature']} = {results['bleu']:.6f}" in printed.decode()
    assert f"{results['chrf_signature']} = {results['chrf']:.6f}" in printed.decode()

    summary = task.summary(results)
    assert f"output: {hypotheses.read_text().splitlines()[0]}\n" in summary
    assert f"test, 11 sentences: BLEU {results['bleu']:.2f}" in summary


def test_lines_keep_their_order_and_ignore_their_batch_mates(trained):
    task, params = trained
    lines = ["two one four", "", "one " * 9, "three", " \t", *WORDS, "one two", "four four", "Ж"]
    together = task.translate(params, one_device, lines)
    assert together == [task.translate(params, one_device, [line])[0] for line in lines]
    assert together[:2] + together[3:9] == ["zwei eins vier", "", "drei", "", *WORDS.values()]
    assert task.translate(params, one_device, []) == []


def test_nan_is_not_an_empty_translation(trained):
    task, params = trained
    broken = jax.tree.map(lambda x: x * np.nan, params)
    with pytest.raises(DivergenceError, match="the input, line 2: the model gives NaN"):
        task.translate(broken, one_device, ["", "one two"])


def test_limits_are_reported_from_a_moved_folder(trained, tmp_path, caplog):
    shutil.copytree(trained[0].folder, tmp_path / "run")
    task = make_task(tmp_path, **{"decode.length_ratio": 0.0, "decode.length_extra": 3})
    lines = ["two one", "two one four"]
    task.config.decode.beam_size = 1
    with pytest.raises(InputError, match="the input, line 2: its 21 pieces are over the limit"):
        task.translate(trained[1], one_device, ["one", "one " * 20])
    assert task.translate(trained[1], one_device, lines) == ["zwei eins", "zwei eins vier"]
    assert "1 of 2 translations hit the length limit, the first on line 2" in caplog.text


@pytest.mark.parametrize("pack_length", [0, 16])
def test_dropped_pairs_leave_the_sides_aligned(corpus, pack_length):
    task = make_task(corpus, **{"data.pack_length": pack_length})
    task.prepare()
    for _, batch in zip(range(8), task.batches(0), strict=False):
        assert (batch["target_segment_ids"].max() > 1) == bool(pack_length)
        for row, segments in enumerate(batch["source_segment_ids"]):
            for segment in range(1, segments.max() + 1):
                source, target = (
                    task.vocabulary.decode(batch[s][row][batch[f"{s}_segment_ids"][row] == segment])
                    for s in ("source", "target")
                )
                assert [WORDS[word] for word in source.split()] == target.split() != []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.test": "absent"}, r"absent\.en does not exist"),
        ({"data.train": ""}, r"Set --config\.data\.train"),
        ({"data.corpus": "wmt"}, "'wmt'; choose from files"),
        ({"data.corpus": "scan"}, "has its own splits"),
        ({"data.vocab_kind": "pbe"}, "'pbe'"),
        ({"data.batch_tokens": 5}, "6 pieces, but data.batch_tokens is 5"),
        ({"data.pack_length": 5}, "packed length of 5"),
        ({"data.vocab_kind": "char", "data.max_length": 2}, "Every training pair is longer"),
        ({"decode.beam_size": 0}, "decode.beam_size is 0"),
        ({"decode.bleu_tokenizer": "13"}, "'13'"),
        ({"decode.max_length": 3}, r"valid\.en, line \d+: .* limit of 3"),
        ({"position.scheme": "learned", "position.learned.max_length": 5}, "max_length is 5"),
    ],
)
def test_unusable_settings_stop_prepare_before_it_writes(corpus, overrides, message):
    with pytest.raises(InputError, match=message):
        make_task(corpus, **overrides).prepare()
    assert not (corpus / "run").exists()


def test_a_scored_pair_with_one_empty_side_is_pointed_out(corpus, caplog):
    make_task(corpus).prepare()
    assert caplog.text.count("only one side") == 1
    assert "test.en, line 5: only one side has text. Such pairs (1 in all)" in caplog.text


def test_a_corpus_that_is_saved_in_another_way_is_the_same(corpus):
    def hashed():
        (task := make_task(corpus)).prepare()
        return task.fingerprints()["train"]

    before, content = hashed(), (corpus / "train.de").read_text()
    (corpus / "train.de").write_text(content, encoding="utf-16", newline="\r\n")
    assert hashed() == before
    (corpus / "train.de").write_text(content.replace("drei", "zwei", 1))
    assert hashed() != before


def test_the_training_step_lowers_for_cuda(corpus):
    task = make_task(corpus, **{"model.dtype": "bfloat16", "model.dropout": 0.1})
    task.prepare()
    state = jax.eval_shape(functools.partial(initial_state, task, task.config), jax.random.key(0))
    step = jax.jit(functools.partial(train_step, task, task.config, lambda sums: sums))
    batch = next(task.batches(0))
    traced = step.trace(state, None, batch, np.arange(len(batch["source"])))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert any("dot_general" in line and "bf16" in line for line in text.splitlines())


def test_the_first_pair_is_shown_and_equal_sides_are_pointed_out(corpus, caplog):
    caplog.set_level("INFO", "relpos_jax")
    make_task(corpus).prepare()
    source, target = ((corpus / f"train.{x}").read_text().split("\n")[0] for x in ("en", "de"))
    assert f"line 1:\n  en: {source}\n  de: {target}" in caplog.text and "both" not in caplog.text
    shutil.rmtree(corpus / "run")
    make_task(corpus, **{"data.target": "en"}).prepare()
    assert "are both en. So each sentence is its own translation" in caplog.text


def test_one_file_is_enough(trained, corpus):
    task = make_task(corpus, **{"data.valid": "", "data.test": "", "data.split_seed": 7})
    shutil.copytree(trained[0].folder, task.folder)
    task.config.train.init_from = "the run whose vocabulary this is"
    task.prepare()
    results = task.test(trained[1], one_device)
    parts = ("train_pairs", "dropped_empty", "dropped_long", "sentences", "valid_sentences")
    assert sum(map(results.get, parts)) == 204
    assert f"The {results['sentences']} test pairs are held out of" in task.summary(results)
    assert "data.split_seed=7" in results["notes"][0]

    task.prepare_scoring(["test"])
    (corpus / "train.en").write_text((corpus / "train.en").read_text().replace("one", "two"))
    with pytest.raises(InputError, match="no longer gives the test pairs that the run held out"):
        task.prepare_scoring(["test"])
