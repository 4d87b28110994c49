"""No run is tested on what it, or a run that it descends from, has trained on without a word."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from etils import epath
from safetensors import numpy as safetensors

from relpos_jax import config as configs
from relpos_jax import training
from relpos_jax.errors import InputError
from relpos_jax.runs import examples
from relpos_jax.runs.folder import Folder
from relpos_jax.sweeps import launch
from relpos_jax.tasks.sources import Source
from relpos_jax.training import caveats, lineage, warm_start, workspace
from tests.releases import archives
from tests.training import toy
from tests.training.with_files import command


class Lines(toy.Toy):
    """Without a test file, it holds out the last two lines of the training file."""

    @classmethod
    def defaults(cls):
        return {"data": toy.Toy.defaults()["data"] | {"train": "", "test": ""}}

    def prepare(self):
        super().prepare()
        data = self.config.data
        train = Path(data.train).read_text().split()
        train, test = (
            (train, Path(data.test).read_text().split()) if data.test else (train[:-2], train[-2:])
        )
        self.sources = {
            "train": Source.of(data.train, train, train),
            "test": Source.of(data.test or data.train, test, test, not data.test),
        }

    def main_metric(self, names):
        return "test_loss"


def trained(name, train, test="", parent=""):
    config = toy.configure(steps=1, init_from=parent).unlock()
    config.task = f"{__name__}:Lines"
    config.data.update(train=train, test=test)
    return training.train(config, name)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stored():
    archives.unpack("release_2")


def test_what_a_grandparent_trained_on_is_counted_and_never_held_out():
    for name, text in {"a": "p q r s t", "b": "u v w x", "c": "y z Q v"}.items():
        Path(name).write_text(text)
    assert trained("first", "a", "c").results["test_in_training"] == 1
    assert trained("second", "b", parent="first").results["test_in_training"] == 0
    with pytest.raises(
        InputError, match=r"held out of a, but .*second has trained on 2 of those 2"
    ):
        trained("third", "a", parent="second")
    third = trained("third", "b", "c", parent="second")
    assert "also occur in training: 2." in third.summary()
    ancestry = third.results["made_from"]["init_from"]["made_from"]
    assert (ancestry["train"]["file"], ancestry["init_from"]["made_from"]["train"]["file"]) == (
        "b",
        "a",
    )
    assert training.evaluate("third", {"data.test": "a"}).results["test_in_training"] == 5
    command("report", "--workdir=third", "--output=out")
    assert (
        "All runs: Test examples that also occur in training: 2."
        in Path("out/report.md").read_text()
    )


def test_an_ancestor_without_a_list_is_not_taken_to_have_seen_nothing():
    for name, text in {"a": "p q r s", "b": "u v w x", "c": "p q"}.items():
        Path(name).write_text(text)
    trained("first", "a", "c")
    Path("first", examples.FILE).unlink()
    assert not training.evaluate("first").results["caveats"]
    assert "may have trained on" in trained("second", "b", "c", parent="first").summary()
    assert "may have trained on" in training.evaluate("second").summary()


def prepared(name, changes):
    task = workspace.private_task(configs.load(f"runs/{name}/config.json", changes))
    warm_start.borrow_vocabulary(task)
    task.prepare()
    return task


HELD_OUT = {"data.valid": "", "data.test": ""}


def write_distinct(ending):
    words = [" ".join("abcd"[int(x)] for x in np.base_repr(i, 4).zfill(4)) for i in range(200)]
    text = {
        ".tsv": "sentence\tlabel\n" + "".join(f"{x}\t{i % 2}\n" for i, x in enumerate(words)),
        ".csv": "en,de\n" + "".join(f"{x},{x} a\n" for x in words),
        ".txt": "\n".join(words),
        ".line": " ".join(words),
    }[ending]
    Path(f"all{ending}").write_text(text)
    return {"data.train": f"all{ending}"}


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("classification", ".tsv"),
        ("translation", ".csv"),
        ("language_model", ".txt"),
        ("language_model", ".line"),
    ],
)
def test_each_task_says_what_it_holds_out(stored, name, ending):
    file, parent = write_distinct(ending), Folder(f"runs/{name}").path
    child = prepared(name, file | HELD_OUT | {"train.init_from": f"runs/{name}"})
    with pytest.raises(InputError, match="has no list of what it trained on"):
        lineage.trained_on(child)
    examples.write(parent, prepared(name, file).sources["train"].examples)
    with pytest.raises(InputError, match=r"has trained on (\d+) of those \1 examples"):
        lineage.trained_on(child)
    examples.write(parent, child.sources["train"].examples)
    assert set(lineage.trained_on(child)) == set(child.sources["train"].examples)


def test_a_run_that_is_given_as_the_pretrained_model_is_an_ancestor_too(stored):
    file = write_distinct(".txt")
    examples.write(
        Folder("runs/language_model").path,
        prepared("language_model", file).sources["train"].examples,
    )
    tuned = {
        "pretrained.model": "runs/language_model",
        "pretrained.fade_steps": 0,
        "position.scheme": "t5",
    }
    with pytest.raises(InputError, match="language_model has trained on"):
        lineage.trained_on(prepared("retrofit", file | HELD_OUT | tuned))


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("translation", [".en", ".de"]),
        ("language_model", [".en"]),
        ("classification", [".tsv"]),
        ("dependency", [".conllu"]),
    ],
)
def test_test_examples_from_the_training_file_are_counted(stored, name, endings):
    for ending in endings:
        end = "\n\n" if ending == ".conllu" else "\n"
        first = Path(f"data/train{ending}").read_text().split(end)[: 5 + (ending == ".tsv")]
        Path(f"data/test{ending}").write_text(end.join(first) + end)
    assert caveats.of(prepared(name, {}), epath.Path("new"), {})["test_in_training"] == 5


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json"])
def test_a_pretrained_model_is_more_than_its_weights(stored, file):
    config, path = configs.load("runs/retrofit/config.json"), Path("models/gpt2", file)
    before, values = lineage.starting_weights(config), json.loads(path.read_text())
    path.write_text(json.dumps(values, indent=7, sort_keys=True))
    assert lineage.starting_weights(config) == before
    path.write_text(json.dumps(values | {"edited": True}))
    assert lineage.starting_weights(config) != before


def test_a_sweep_notices_that_its_pretrained_weights_have_changed(stored):
    Path("mine.py").write_text(
        "from relpos_jax import config\n"
        "def get_config(): return config.load('runs/retrofit/config.json')\n"
        "def sweep(add): add({})\n"
    )
    shutil.copytree("runs/retrofit", "w/runs/begun")
    record = json.loads(Path("w/runs/begun/config.json").read_text())
    config = configs.load("mine.py")
    record |= config.to_dict() | {
        "format_version": 2,
        "made_from": lineage.starting_weights(config),
    }
    Path("w/runs/begun/config.json").write_text(json.dumps(record))
    with mock.patch.object(launch, "run", lambda todo, slots, then: []):
        command("sweep", "--config=mine.py", "--workdir=w")
        weights = safetensors.load_file("models/gpt2/model.safetensors")
        safetensors.save_file(
            {x: w + 1 for x, w in weights.items()}, "models/gpt2/model.safetensors"
        )
        with pytest.raises(InputError, match=r"pretrained weights \(models/gpt2\) has changed"):
            command("sweep", "--config=mine.py", "--workdir=w", "--seeds=1")
