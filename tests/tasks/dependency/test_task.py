import random

import jax
import numpy as np
import pytest
from etils import epath
from scipy.special import log_softmax

from relpos_jax import config as configs
from relpos_jax import graphs, models, training
from relpos_jax.data import conllu, downloads
from relpos_jax.data.words import Words
from relpos_jax.errors import DivergenceError, InputError
from relpos_jax.tasks import dependency
from relpos_jax.training.devices import RowParallel


def write(path, sentences):
    """A sentence is a list of (word, head, relation)."""
    blocks = (
        "".join(f"{i}\t{w}\t_\t_\t_\t_\t{h}\t{r}\t{h}:{r}\t_\n" for i, (w, h, r) in enumerate(s, 1))
        for s in sentences
    )
    path.write_text("\n".join(blocks))


def random_tree(generator):
    """Relations that the tree and the word order decide together, and the words not at all."""
    n = generator.randint(2, 5)
    order = generator.sample(range(1, n + 1), n)
    heads = {word: generator.choice(order[:i] or [0]) for i, word in enumerate(order)}

    def relation(word):
        if not heads[word]:
            return "root"
        return "inner" if word in heads.values() else f"leaf:{'ab'[heads[word] < word]}"

    return [(generator.choice("xyZ"), heads[word], relation(word)) for word in range(1, n + 1)]


def make_task(folder, **overrides):
    generator, config = random.Random(0), configs.load("ud_ewt")
    for split, count in [("train", 200), ("valid", 19), ("test", 21)]:
        write(folder / split, [random_tree(generator) for _ in range(count)])
        config.data[split] = str(folder / split)
    config.data.update(corpus="files", batch_tokens=80, buckets=1)
    config.model.update(features=16, num_heads=2, num_layers=1, mlp_features=32, dropout=0.0)
    configs.override(config, overrides)
    return dependency.Dependency(config, epath.Path(folder / "run"))


def random_params(task):
    generator, shapes = np.random.default_rng(0), jax.eval_shape(task.init, jax.random.key(0))
    return jax.tree.map(lambda x: generator.normal(0, 0.7, x.shape).astype("f"), shapes)


def test_nan_is_not_scored_as_the_first_class(tmp_path):
    (task := make_task(tmp_path)).prepare()
    params = random_params(task)
    params["head"]["bias"][1] = np.nan
    with pytest.raises(DivergenceError, match="gives NaN on a valid sentence"):
        task.test(params, RowParallel(jax.devices()))


def test_scores_are_those_of_each_sentence_alone_without_its_relations(tmp_path):
    task = make_task(tmp_path)
    valid = tmp_path / "valid"
    valid.write_text(valid.read_text().replace("\tleaf:a\t", "\tleaf:new\t", 2))
    task.prepare()
    params, parallel = random_params(task), RowParallel(jax.devices())
    results = task.test(params, parallel)
    words, relations = (Words.load(task.folder / f"{x}.json") for x in ("vocabulary", "relations"))
    apply, classes = jax.jit(task.model.apply), relations.words[1:]

    gold, guesses, losses = [], [], []
    for sentence in conllu.read(valid):
        n = len(sentence.words)
        # Padded on the left and without the task's batching, which pads on the right.
        ids, segments = np.zeros((2, 1, 6), np.int32)
        edges = np.zeros((1, 6, 6), np.int32)
        ids[0, -n:], segments[0, -n:] = words.encode(map(str.lower, sentence.words)), 1
        edges[0, -n:, -n:] = graphs.from_tree(np.array(sentence.heads) - 1).edges
        logits = np.asarray(apply({"params": params}, models.Tokens(ids, segments, None, edges)))
        for relation, scores in zip(sentence.relations, logits[0, -n:], strict=True):
            gold.append(relation)
            guesses.append(classes[scores.argmax()])
            if relation in classes:
                losses.append(-log_softmax(scores)[classes.index(relation)])

    written = conllu.read(task.folder / "valid.predictions.conllu")
    assert [relation for s in written for relation in s.relations] == guesses
    assert [s.heads for s in written] == [s.heads for s in conllu.read(valid)]
    pairs = list(zip(gold, guesses, strict=True))
    assert results["valid_accuracy"] == np.mean([a == b for a, b in pairs])
    assert results["valid_universal_accuracy"] == np.mean([a[:4] == b[:4] for a, b in pairs])
    assert results["valid_accuracy"] < results["valid_universal_accuracy"]
    assert (results["valid_words"], results["valid_unseen_relations"]) == (len(gold), 2)
    assert task.validate(params, parallel)["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_other_relations_change_nothing_that_the_model_is_shown(tmp_path):
    batches = []
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        task, train = make_task(tmp_path / name), tmp_path / name / "train"
        if batches:
            train.write_text(train.read_text().replace("leaf:a", "root"))
        task.prepare()
        batches.append(next(task.batches(3)))
    first, second = batches
    assert "edges" in first
    assert [name for name in first if (first[name] != second[name]).any()] == ["relations"]


def test_the_baseline_is_each_words_commonest_relation(tmp_path):
    task = make_task(tmp_path, **{"position.scheme": "shaw"})
    seen = [("a", "one"), ("A", "two"), ("a", "two"), ("b", "one"), ("c", "one"), ("b", "three")]
    asked = [("A", "two"), ("b", "one"), ("new", "one"), ("c", "two")]
    for split, words in [("train", seen), ("valid", seen), ("test", asked)]:
        write(tmp_path / split, [[(word, 0, relation)] for word, relation in words])
    task.prepare()
    results = task.test(random_params(task), RowParallel(jax.devices()[:1]))
    assert (results["baseline_accuracy"], results["valid_baseline_accuracy"]) == (3 / 4, 4 / 6)
    assert "edges" not in next(task.batches(0))
    assert "was not shown the tree" in task.summary(results)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.valid": ""}, "Set --config.data.valid, each"),
        ({"data.corpus": "ud_ewt"}, "has its own splits"),
        ({"data.tree_clip": 3}, "makes 17 labels"),
        ({"data.buckets": 0}, "data.buckets is 0"),
        (
            {"position.scheme": "learned", "position.learned.max_length": 4},
            r"train, line \d+: this sentence has 5 words",
        ),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        make_task(tmp_path, **overrides).prepare()
    assert not (tmp_path / "run").exists()


def test_the_named_treebank_is_left_to_the_downloader(tmp_path, monkeypatch):
    asked, files = [], [tmp_path / split for split in ("train", "valid", "test")]
    monkeypatch.setattr(downloads, "locate", lambda *args: asked.append(args) or files)
    task = make_task(tmp_path)
    task.config.data.update(corpus="ud_ewt", train="", valid="", test="")
    task.prepare()
    assert asked == [("ud_ewt", [f"en_ewt-ud-{x}.conllu" for x in ("train", "dev", "test")])]


@pytest.mark.slow
@pytest.mark.optimised
def test_it_learns_relations_that_need_both_the_tree_and_the_order(tmp_path):
    config = make_task(tmp_path, **{"train.steps": 500, "optimizer.learning_rate": 0.02}).config
    results = training.train(config, tmp_path / "run", devices=jax.devices()[:1]).results
    assert results["accuracy"] > 0.95 and results["baseline_accuracy"] < 0.5
    (tmp_path / "train").unlink()
    assert training.open_run(tmp_path / "run").results == results
