import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from relpos_jax import config as configs
from relpos_jax import schemes
from relpos_jax.errors import InputError
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import trees
from relpos_jax.training import check_config, open_run, train
from relpos_jax.training.optimizer import rescheduled
from tests.training import toy
from tests.training.toy import assert_same, configure

PAIR = {"position.shaw.clip": (3, 1)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, train(configure(PAIR), folder)


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "a moved café")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def edit_record(folder, change):
    record = json.loads((folder / "config.json").read_text())
    change(record)
    (folder / "config.json").write_text(json.dumps(record))


def test_a_moved_run_opens_with_the_parameters_that_were_scored(original, finished, monkeypatch):
    monkeypatch.delattr(toy.Toy, "prepare")
    run = open_run(finished, devices=jax.devices()[:2])
    assert run.config.to_dict() == configure(PAIR).to_dict()
    assert_same(run.params, original[1].params)
    scores = run.task.test(run.params, run.parallel)
    assert scores["test_loss"] == pytest.approx(run.results["test_loss"])


def test_the_record_names_the_software(finished):
    record = json.loads((finished / "config.json").read_text())
    assert record["versions"]["jax"] == jax.__version__
    assert record["format_version"] == 2 and "commit" in record
    assert record["position"]["shaw"]["clip"] == [3, 1]


def test_a_finished_run_is_left_alone(original, finished):
    before = contents(finished)
    assert train(configure(PAIR), finished).results == original[1].results
    assert contents(finished) == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 3}, r"position.shaw.clip: \(3, 1\) -> 16\n  seed: 0 -> 3"),
        (PAIR | {"train.steps": 9}, "has reached step 10"),
    ],
)
def test_another_config_is_refused(finished, overrides, message):
    before = contents(finished)
    with pytest.raises(InputError, match=message):
        train(configure(overrides), finished)
    assert contents(finished) == before


def test_raising_steps_continues_and_is_recorded(finished):
    assert train(configure(PAIR, steps=12), finished).results["steps"] == 12
    record = json.loads((finished / "config.json").read_text())
    assert record["train"]["steps"] == 12
    [entry] = record["history"]
    assert (entry["step"], entry["changes"]) == (10, {"train.steps": "10 -> 12"})


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"), [("linear", 2, [3]), ("cosine", 2, [3]), ("linear", 3, [])]
)
def test_a_change_of_steps_counts_once_a_decay_has_begun(schedule, warmup, expected):
    config = configure({"optimizer.schedule": schedule, "optimizer.warmup_steps": warmup})
    history = [{"step": 3, "changes": {"train.steps": "3 -> 10"}}, {"step": 5, "changes": {}}]
    assert rescheduled(config, history) == expected
    assert rescheduled(configure(), history) == []


def test_a_run_from_before_a_field_or_scheme_existed_opens_and_continues(finished):
    def age(record):
        del record["optimizer"]["clip_norm"], record["position"]["rope"], record["data"]["carry"]

    edit_record(finished, age)
    assert open_run(finished).config.to_dict() == configure(PAIR).to_dict()
    with pytest.raises(InputError, match=r"clip_norm: 0\.0 -> 1\.0"):
        train(configure(PAIR | {"optimizer.clip_norm": 1.0}), finished)
    assert train(configure(PAIR, steps=11), finished).results["steps"] == 11


def test_a_later_format_is_refused(finished):
    edit_record(finished, lambda record: record.update(format_version=3))
    for attempt in (lambda: open_run(finished), lambda: train(configure(PAIR), finished)):
        with pytest.raises(InputError, match="format version 3"):
            attempt()


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("config.json", "not a run's folder"),
        ("results.json", "has not finished"),
        ("params/manifest.ocdbt", "train again to rebuild"),
    ],
)
def test_what_cannot_be_opened_says_why(finished, missing, message):
    (finished / missing).unlink()
    with pytest.raises(InputError, match=message):
        open_run(finished)


def test_a_run_that_died_while_scoring_finishes_without_training(original, finished):
    (finished / "results.json").unlink()
    assert train(configure(PAIR), finished).results == original[1].results


def test_a_failed_start_leaves_nothing_to_the_corrected_config(tmp_path):
    corpus = tmp_path / "corpus.txt"
    with pytest.raises(InputError, match="no corpus"):
        train(configure({"data.corpus": "misspelt.txt"}), tmp_path)
    corpus.write_text("the user's own")
    train(configure({"data.corpus": str(corpus), "data.words": "new"}), tmp_path)
    assert (tmp_path / "vocabulary").read_text() == "new"
    assert corpus.read_text() == "the user's own"


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
def test_another_programs_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=name):
        train(configure(), tmp_path)
    assert (tmp_path / name).read_text() == "{}"


def test_a_folder_takes_one_trainer_at_a_time(tmp_path):
    with Folder(tmp_path).lock(), pytest.raises(InputError, match="Another process"):
        train(configure(), tmp_path)


def test_no_run_is_trained_inside_another(finished):
    with pytest.raises(InputError, match="is a run's folder, which is left as it is"):
        train(configure(), finished / "inner")


def test_unusable_workdirs_are_refused(tmp_path):
    cases = {__file__: "as a workdir", tmp_path / "k=[1]": "contains"}
    cases |= {"ftp://bucket/run": "URL", "gs:/bucket/run": "URL"}
    for workdir, message in cases.items():
        with pytest.raises(InputError, match=message):
            train(configure(), workdir)


@pytest.mark.parametrize(
    ("name", "losses", "steps"),
    [
        # At steps 3, 6, 9 and 12, then for the average. Nothing is validated twice.
        ("last", [4, 1, 3, 1, 2], [12]),
        ("best", [4, 1, 3, 2, 1.5], [6]),
        ("average", [4, 1, 3, 2, 0.5], [8, 10, 12]),
    ],
)
def test_validation_chooses_the_final_parameters(tmp_path, monkeypatch, name, losses, steps):
    scores = iter(losses)
    monkeypatch.setattr(toy.Toy, "validate", lambda *_: {"loss": next(scores)})
    run = train(configure(steps=12, eval_every=3, checkpoint_every=2, average_last=3), tmp_path)
    valid_losses = {"last": losses[3], "best": losses[1], "average": losses[4]}
    assert run.results["selected"] == {"name": name, "steps": steps, "valid_losses": valid_losses}
    assert trees.saved_steps(tmp_path / "checkpoints") == [6, 8, 10, 12]
    with ocp.StandardCheckpointer() as plain:
        stored = [plain.restore(tmp_path / f"checkpoints/{step}") for step in steps]
    mean = np.mean([tree["state"]["params"]["embedding"] for tree in stored], axis=0)
    np.testing.assert_allclose(run.params["embedding"], mean, atol=1e-6)


def test_the_config_may_choose_the_final_parameters(tmp_path, monkeypatch):
    scores = iter([1, 2, 3])  # At steps 5 and 10, then for the average.
    monkeypatch.setattr(toy.Toy, "validate", lambda *_: {"loss": next(scores)})
    selected = train(configure(average_last=2, select="average"), tmp_path).results["selected"]
    assert selected == {"name": "average", "steps": [8, 10], "valid_losses": {"average": 3}}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("position.scheme", "shwa", "shwa"),
        ("task", "tarnslation", "Unknown task 'tarnslation'"),
        ("task", "no_such_module:Task", "Cannot import"),
        ("task", "json:loads", "must be a subclass"),
        ("optimizer.name", "sgd", "sgd"),
        ("optimizer.schedule", "noam", "noam"),
        ("optimizer.learning_rate", "nan", "optimizer.learning_rate must be"),
        ("train.parallel", "vmap", "vmap"),
        ("train.select", "first", "first"),
        ("train.log_every", 0, "train.log_every must be at least 1, but is 0"),
        ("seed", 2**32, "seed must be"),
    ],
)
def test_a_bad_value_is_named_before_anything_is_written(tmp_path, name, value, message):
    with pytest.raises(InputError, match=message):
        train(configure({name: value}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_settings_that_would_be_ignored_or_lost_are_refused():
    with pytest.raises(InputError, match="adam has none"):
        check_config(configure({"optimizer.name": "adam", "optimizer.weight_decay": 0.1}))
    config = configs.defaults()
    config.steps = 100
    with pytest.raises(InputError, match="Unknown config field steps"):
        check_config(config)
    config = configs.defaults()
    config.data = {"scheme": schemes.SCHEMES["shaw"]}
    with pytest.raises(InputError, match=r"data\.scheme"):
        check_config(config)


@pytest.mark.parametrize(("stored", "wanted"), [("float64", "float32"), ("float32", "float64")])
def test_a_checkpoint_opens_whichever_mode_chose_its_types(tmp_path, stored, wanted):
    path, writer = epath.Path(tmp_path / "params"), trees.Writer()
    writer.start(path, {"x": np.array([0.1, 2], stored)}, {})
    writer.wait()
    tree, _ = trees.read(path, {"x": np.zeros(2, wanted)})
    assert tree["x"].dtype == wanted and tree["x"] == pytest.approx([0.1, 2])
