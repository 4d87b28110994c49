"""Scoring, continuing and using a finished run of each task. Release 1's tiny runs serve."""

import csv
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import sacrebleu

from relpos_jax import config as configs
from relpos_jax import models, pretrained, training
from relpos_jax.errors import InputError
from relpos_jax.models import Tokens
from tests.releases import archives
from tests.tables import unpadded
from tests.training.toy import assert_same
from tests.training.with_files import command, contents

pytestmark = pytest.mark.slow

slow = pytest.mark.slow
ENDINGS = {
    "language_model": ".en",
    "retrofit": ".en",
    "dependency": ".conllu",
    "classification": ".tsv",
}
TASKS = ["translation", *(pytest.param(name, marks=slow) for name in [*ENDINGS, "algorithmic"])]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    archives.unpack("release_1", tmp_path)
    monkeypatch.chdir(tmp_path)


def one():
    return {"devices": jax.devices()[:1]}


def opened(name):
    return training.open_run(f"runs/{name}", **one())


def numbers(results):
    flat = configs.flatten(json.loads(json.dumps(results)))
    return {name: x for name, x in flat.items() if isinstance(x, int | float)}


def files(name, **splits):
    return {f"data.{field}": f"data/{x}{ENDINGS.get(name, '')}" for field, x in splits.items()}


@pytest.mark.parametrize("name", TASKS)
def test_evaluating_gives_the_runs_scores_and_on_other_data_those_of_that_data(name):
    before, own = contents("runs"), opened(name).results
    again = training.evaluate(f"runs/{name}", **one())
    assert again.results.keys() >= own.keys()
    found, recorded = numbers(again.results), numbers(own)
    assert {x: found[x] for x in recorded} == pytest.approx(recorded, rel=1e-4)
    # Release 1 did not record these for every task.
    unrecorded = ("test_in_training", "train_longest", "bytes", "per_byte", "baseline_accuracy")
    assert all(x.endswith(unrecorded) for x in found.keys() - recorded.keys())
    if name == "algorithmic":
        other = training.evaluate("runs/algorithmic", {"data.test_examples": 3}, **one())
        assert list(other.results["examples_by_length"].values()) == [1, 1, 1, 2, 1]
        with pytest.raises(InputError, match="tokens that the trained model's vocabulary lacks"):
            training.evaluate("runs/algorithmic", {"data.test_examples": 99}, **one())
    else:
        other = training.evaluate(f"runs/{name}", files(name, test="valid"), **one())
        scores = [x for x in numbers(own) if f"valid_{x}" in own]
        assert [other.results[x] for x in scores] == pytest.approx(
            [own[f"valid_{x}"] for x in scores], rel=1e-4
        )
        assert scores and other.results.keys() >= own.keys()
    new, old = (run.results["made_from"] for run in (other, again))
    assert new["test"]["sha256"] != old["test"]["sha256"]
    assert name == "algorithmic" or new["test"] == old["valid"]
    assert other.summary() and contents("runs") == before


def test_the_command_needs_only_the_run_and_the_new_pairs():
    Path("other.csv").write_text("de;en\nA B C D;a b c d\nD D A B;d d a b\n")
    shutil.rmtree("data")
    flags = ["--workdir=runs/translation", "--config.data.test=other.csv"]
    command("evaluate", *flags, "--output=new/other.json")
    results = json.loads(Path("new/other.json").read_text())
    hypotheses = Path("new/other.outputs/test.hypotheses.txt").read_text().splitlines()
    expected = sacrebleu.corpus_chrf(hypotheses, [["A B C D", "D D A B"]]).score
    assert (results["chrf"], results["sentences"]) == (pytest.approx(expected), 2) and expected
    assert len(list(Path("new/other.outputs").iterdir())) == 3
    for flag, message in {
        "--output=runs/translation/results.json": "left as it is",
        "--output=other.csv/a.json": "cannot be written",
        "--config.model.features=4": "no say in scoring",
        "--config.data.vocab_size=4": r"You can set .*decode\.\*",
    }.items():
        with pytest.raises(InputError, match=message):
            command("evaluate", *flags, "--output=a.json", flag)


def test_other_decoding_settings_score_both_splits_again():
    short = {"decode.length_ratio": 0.0, "decode.length_extra": 1}
    results = training.evaluate("runs/translation", short, **one()).results
    assert max(results["hypothesis_length"], results["valid_hypothesis_length"]) <= 6
    assert opened("translation").results["valid_hypothesis_length"] > 6


@pytest.mark.parametrize("name", ["translation", "dependency", "classification", "language_model"])
def test_a_named_corpus_gives_way_to_a_test_file(name, monkeypatch):
    run, ending = opened(name), ENDINGS.get(name, "")
    corpus = {"translation": "multi30k", "dependency": "ud_ewt", "classification": "cola"}
    found = [f"data/{split}{ending}" for split in ("train", "valid", "test")]
    if name == "classification":
        rows = [line.split("\t") for line in Path(found[0]).read_text().splitlines()[1:]]
        Path("cola").write_text("".join(f"x\t{label}\t\t{text}\n" for text, label in rows))
        found = ["cola", "cola"]
    monkeypatch.setattr("relpos_jax.data.downloads.locate", lambda *_: found)
    run.config.data.update(
        corpus=corpus.get(name, "ptb"), train="", valid="", test=f"data/valid{ending}"
    )
    run.task.prepare_scoring(["test"])
    assert run.task.fingerprints()["test"]["file"].startswith("data/valid")


def test_the_report_takes_a_sweeps_new_scores(capsys):
    before = contents("sweep")
    command("evaluate", "--workdir=sweep", "--config.data.test=data/valid", "--output=valid.json")
    command("report", "--workdir=sweep", "--scores=valid.json", "--output=new")
    assert contents("sweep") == before and "keys, seed 1" in capsys.readouterr().out
    text = unpadded(Path("new/report.md").read_text())
    assert "with data.test=data/valid" in text and "| bootstrap p |" in text
    scored = json.loads(Path("valid.json").read_text())["runs"]
    rows = list(csv.DictReader(Path("new/results.csv").read_text().splitlines()))
    for run, results in scored.items():
        own = json.loads(Path(f"sweep/runs/{run}/results.json").read_text())
        expected = own["valid_reference_length"]
        assert results["reference_length"] == expected != own["reference_length"]
        assert [row["reference_length"] for row in rows if row["run"] == run] == [str(expected)]
    assert len(scored) == 4


def started_from(name, changes=()):
    fields = {"train.init_from": f"runs/{name}", "train.steps": 1, "optimizer.learning_rate": 0}
    return configs.load(f"runs/{name}/config.json", fields | dict(changes))


@pytest.mark.parametrize("name", [x for x in TASKS if getattr(x, "values", "") != ("retrofit",)])
def test_a_new_run_starts_from_the_weights_and_vocabulary_with_a_scheme_added(name):
    old = opened(name)
    added = "shaw" if name == "algorithmic" else "t5"
    changes = {"position.scheme": f"{old.config.position.scheme}+{added}".removeprefix("none+")}
    # These give another vocabulary, if one is learnt.
    changes |= {"data.train_examples": 3} if name == "algorithmic" else files(name, train="test")
    new = training.train(started_from(name, changes), "new", **one())
    for file in old.task.vocabulary_files:
        if (old.task.folder / file).is_file():
            assert (new.task.folder / file).read_bytes() == (old.task.folder / file).read_bytes()
    theirs, ours = (dict(jax.tree.leaves_with_path(run.params)) for run in (old, new))
    assert_same([ours.pop(path) for path in theirs], list(theirs.values()))
    assert ours and not any(np.any(table) for table in ours.values())
    loss = min(old.results["selected"]["valid_losses"].values())
    if name != "algorithmic":
        assert new.results["selected"]["valid_losses"]["last"] == pytest.approx(loss, rel=1e-4)
    assert new.results["made_from"]["init_from"]["file"] == f"runs/{name}"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("translation", {"model.num_heads": 1}, r"Set --config\.model\.num_heads=2"),
        ("translation", {"position.shaw.clip": 3}, r"shaw/keys has the shape \(7, 1, 4\)"),
        ("translation", {"train.init_from": "runs/interrupted"}, "holds no finished run"),
        ("translation", {"train.init_from": "runs/dependency"}, "task is 'translation', but"),
        ("retrofit", {}, "has faded its absolute embedding"),
    ],
)
def test_weights_that_would_mean_something_else_are_refused(name, changes, message):
    with pytest.raises(InputError, match=message):
        training.train(started_from(name, changes), "new", **one())


@pytest.mark.parametrize("name", ["translation", "language_model", "dependency", "classification"])
def test_weights_meet_neither_other_training_data_nor_a_new_vocabulary(name):
    longer = configs.load(f"runs/{name}/config.json", {"train.steps": 40})
    file = Path(f"data/train{ENDINGS.get(name, '.en')}")
    file.write_text(re.sub(r"\ba\b", "b", file.read_text(), count=1))
    before = contents("runs")
    with pytest.raises(InputError, match=rf"training data \({file}.*has changed"):
        training.train(longer, f"runs/{name}", **one())
    assert contents("runs") == before
    next(Path("runs", name).glob("[vl][oa][cb]*")).unlink()
    with pytest.raises(InputError, match="mean nothing without it"):
        training.train(longer, f"runs/{name}", **one())


def test_a_language_model_that_is_being_continued_still_loads():
    expected = pretrained.load("runs/language_model").params
    shutil.copytree("runs/language_model", "copy")
    shutil.move("copy", "runs/language_model/previous_model")
    Path("runs/language_model/results.json").unlink()
    shutil.rmtree("runs/language_model/params")
    assert_same(pretrained.load("runs/language_model").params, expected)


@pytest.mark.parametrize("content", [None, "one line\n"])
def test_lost_hypotheses_come_with_a_remedy(content):
    for path in Path("sweep").glob("runs/*/test.hypotheses.txt"):
        path.write_text(content) if content else path.unlink()
    with pytest.raises(InputError, match=r"hypotheses\.txt is missing or damaged.*To rebuild"):
        command("report", "--workdir=sweep")


@pytest.mark.parametrize(
    ("name", "old", "new"), [("dependency", "depa", "depb"), ("classification", "\t1\n", "\t0\n")]
)
def test_another_label_is_other_test_data(name, old, new):
    def hashes():
        task.prepare()
        return task.fingerprints()

    task, path = opened(name).task, Path(f"data/test{ENDINGS[name]}")
    before = hashes()
    path.write_text(path.read_text().replace(old, new, 1))
    assert [split for split, found in hashes().items() if found != before[split]] == ["test"]


def applied(run, *inputs):
    return jax.jit(run.model.apply)({"params": run.params}, *(Tokens(np.array(x)) for x in inputs))


def test_a_translation_run_gives_its_model_and_tokenizer():
    run = opened("translation")
    (sources, _), (targets, _) = (
        run.tokenizer.frame(Path(f"data/valid.{side}").read_text().splitlines())
        for side in ("en", "de")
    )
    sources, targets = (
        np.array([x + [0] * (6 - len(x)) for x in side]) for side in (sources, targets)
    )
    inputs = np.insert(targets[:, :-1], 0, run.tokenizer.decoder_start, axis=1)
    source = Tokens(sources, (sources > 0).astype(np.int32))
    logits = jax.jit(run.model.apply)({"params": run.params}, source, Tokens(inputs))
    loss = np.mean(models.cross_entropy(logits, targets), where=targets > 0)
    assert loss == pytest.approx(min(run.results["selected"]["valid_losses"].values()), rel=1e-4)


def test_the_other_runs_give_theirs():
    for name in ("language_model", "retrofit", "algorithmic", "dependency"):
        run = opened(name)
        text = run.task.words.words[-1] if name == "algorithmic" else "a b"
        [ids] = run.tokenizer.encode([text])
        assert run.tokenizer.decode(ids) == text
        edges = np.zeros((1, 2, 2), int) if name == "dependency" else None
        logits = jax.jit(run.model.apply)(
            {"params": run.params}, Tokens(np.array([ids]), edges=edges)
        )
        classes = len(run.task.labels) if name == "dependency" else run.model.arch.vocab_size
        assert logits.shape == (1, len(ids), classes)

    run = opened("classification")
    rows = [line.split("\t") for line in Path("data/valid.tsv").read_text().splitlines()[1:]]
    losses = [
        -jax.nn.log_softmax(applied(run, run.tokenizer.frame([text])[0])[0, 0])[
            run.task.labels.index(label)
        ]
        for text, label in rows
    ]
    assert np.mean(losses) == pytest.approx(
        run.results["selected"]["valid_losses"]["last"], rel=1e-5
    )
