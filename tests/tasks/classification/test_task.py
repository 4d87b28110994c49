import json
import random
import shutil

import jax
import numpy as np
import pytest
from etils import epath
from scipy.special import log_softmax

from relpos_jax import config as configs
from relpos_jax import pretrained, training
from relpos_jax.errors import InputError
from relpos_jax.pretrained import shifting
from relpos_jax.storage import versioned
from relpos_jax.studies.phase_shift import matrix, report
from relpos_jax.sweeps import plan
from relpos_jax.tasks.classification import Classification
from relpos_jax.training.devices import RowParallel
from tests.conformance import random_like
from tests.pretrained import tiny
from tests.studies.phase_shift import literal
from tests.tables import unpadded

slow = pytest.mark.slow


def rows(count, seed):
    """The label tells which letters the first text has."""
    draw, letters = random.Random(seed), {"low": "abc", "high": "xyz"}
    return [
        (*("".join(draw.choices(own, k=draw.randint(2, 7))) for own in (letters[y], "abxy")), y)
        for y in draw.choices(list(letters), k=count)
    ]


def settings(folder, family="bert"):
    own = {"pretrained.model": str(tiny.write(folder / "model", family)), "data.corpus": "files"}
    for seed, (split, count) in enumerate([("train", 100), ("valid", 9), ("test", 21)]):
        lines = [("sentence", "other", "label"), *rows(count, seed)]
        (folder / split).write_text("\n".join(map("\t".join, lines)))
        own[f"data.{split}"] = str(folder / split)
    return {**own, "data.pair_column": "other", "data.batch_tokens": 128}


def prepared(folder, family="bert", **changes):
    own = {**settings(folder, family), "shift.test": (0, 40), **changes}
    task = Classification(configs.load("classification", own), epath.Path(folder / "run"))
    task.prepare()
    return task


@pytest.mark.parametrize(
    "family", ["bert", pytest.param("gpt2", marks=slow), pytest.param("bart", marks=slow)]
)
def test_predictions_and_loss_are_the_literal_ones(tmp_path, family):
    task = prepared(tmp_path, family, **{"shift.train": 20})
    model = pretrained.load(str(tmp_path / "model"))
    head = random_like({"kernel": np.empty((16, 2)), "bias": np.empty(2)})
    own, hidden = model.tokenizer, jax.jit(lambda model, *inputs: model.hidden(*inputs))

    def vectors(examples, shift):
        for *texts, _ in examples:
            a, b = own.encode(texts)
            ids = [own.bos, *a, *[own.eos] * (1 + (family == "bart")), *b, own.eos]
            inputs = [literal.placed(ids, shift)]
            if family == "bert":
                types = np.arange(literal.WIDTH)[None] >= len(a) + 2
                inputs = [inputs[0].replace(type_ids=types.astype(np.int32))]
            if family == "bart":
                inputs.append(literal.placed([own.eos, *ids[:-1]], shift))
            yield np.asarray(hidden(model, *inputs))[0, 0 if family == "bert" else len(ids) - 1]

    def logits(examples, shift):
        return np.array(list(vectors(examples, shift))) @ head["kernel"] + head["bias"]

    head["bias"] -= logits(rows(21, 2), 0).mean(0)  # So that both labels are predicted.
    params, parallel = {"model": model.params, "head": head}, RowParallel(jax.devices()[:1])
    results = task.test(params, parallel)
    stored = json.loads((tmp_path / "run/test.predictions.json").read_text())["predictions"]
    for row in results["rows"]:
        said = np.array(["high", "low"])[logits(rows(21, 2), row["shift"]).argmax(1)]
        assert stored[str(row["shift"])] == said.tolist()
        assert row["accuracy"] == np.mean(said == [label for *_, label in rows(21, 2)])
    assert list(stored) == ["0", "20", "40"] and stored["0"] != stored["40"]
    assert results["accuracy"] == results["rows"][1]["accuracy"]
    gold = [int(label == "low") for *_, label in rows(9, 1)]
    loss = -log_softmax(logits(rows(9, 1), 20), 1)[range(9), gold].mean()
    assert task.validate(params, parallel)["loss"] == pytest.approx(loss, abs=1e-5)
    batch = next(task.batches(0))
    assert set(batch["shift"]) == {20} and set(batch["first_shift"]) == {0}


def test_a_fade_reaches_the_model_and_frees_the_test_from_the_table(tmp_path):
    changes = {"position.scheme": "shaw", "pretrained.fade_steps": 4, "shift.test": (5000,)}
    tokens, _ = jax.jit(shifting.inputs)(next(prepared(tmp_path, **changes).batches(1)))
    assert set(tokens.gate.tolist()) == {0.75}


def counts(task):
    """The results of a model that says nothing, which need no compilation."""

    def silent(params, batch):
        return np.zeros(batch["ids"].shape), np.zeros(batch["ids"].shape, int)

    return task.test(None, lambda function: silent)


def test_validation_is_held_out_and_long_examples_are_counted(tmp_path):
    facts = counts(prepared(tmp_path, **{"data.valid": "", "data.max_length": 14}))
    assert facts["valid_examples"] == 10 and facts["dropped_examples"] > 0
    assert facts["train_examples"] + facts["dropped_examples"] == 90


def test_one_file_is_enough(tmp_path):
    task = prepared(tmp_path, **{"data.valid": "", "data.test": ""})
    sizes = [counts(task)[f"{name}examples"] for name in ("train_", "valid_", "")]
    assert sizes == [80, 10, 10]
    held = task.fingerprints()["test"]
    task.config.data.valid = task.config.data.train
    task.prepare_scoring(["valid", "test"])
    assert task.fingerprints()["test"] == held


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shift.train": 60}, r"60 is past the model's table of 64.*train, line \d+"),
        ({"shift.test": (0, 50)}, r"50 is past.*test, line \d+"),
        ({"shift.test": (0, -1)}, "at least 0"),
        ({"data.train": ""}, "Set --config.data.train"),
        ({"data.label_column": "other"}, "give distinct ones"),
        ({"data.label_column": "other", "data.pair_column": ""}, r"valid, line \d+: the label is"),
        ({"data.max_length": 3}, "No example"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, **changes)
    assert not (tmp_path / "run").exists()


@slow
def test_a_sweep_learns_and_gives_the_matrix(tmp_path):
    own = {**settings(tmp_path), "train.steps": 60, "model.dropout": 0.0}
    own |= {"optimizer.learning_rate": 1e-2, "optimizer.warmup_steps": 5}
    tiny.write(tmp_path / "model", "bert", max_position_embeddings=320)
    source, workdir = "sweeps/phase_shift", tmp_path / "sweep"
    sweep = plan.expand(source, own, [0, 1])
    sweep.save(workdir)
    config = configs.load(source, sweep.variants[1].overrides)
    folder = workdir / "runs" / sweep.variants[1].runs["0"]
    trained = training.train(config, folder, devices=jax.devices()[:1]).results
    assert trained["accuracy"] > 0.9
    # Copies stand in for two seeds at shift 0.
    for name, accuracy in zip(sweep.variants[0].runs.values(), (0.5, 0.7), strict=True):
        made_up = json.loads((folder / "results.json").read_text()) | {"train_shift": 0}
        made_up["rows"][1]["accuracy"] = accuracy
        copy = shutil.copytree(folder, workdir / "runs" / name)
        (copy / "results.json").write_text(json.dumps(made_up))

    # A sweep of another task shares the folder, and only its second seed has run.
    variant = plan.Variant("a", "", None, {}, {"0": "x", "1": "y"})
    plan.Sweep("other", "", [variant], {}).save(workdir)
    stored = {**configs.load("text").to_dict()}
    for name in ("config.json", "results.json"):
        versioned.write(epath.Path(workdir / "runs/y" / name), stored)

    results = {"task": "matrix", "model": "", **matrix.gather(str(workdir), None)}
    cells = {(row["train_shift"], row["shift"]): row for row in results["rows"]}
    seeds = {(at, k): count for at, count in [(0, 2), (100, 1)] for k in (0, 100, 200, 300)}
    assert {key: row["seeds"] for key, row in cells.items()} == seeds
    # Student's t with one degree of freedom is 12.706.
    assert cells[0, 100]["accuracy_interval"] == pytest.approx([-0.6706, 1.8706], abs=1e-4)
    assert cells[100, 0]["accuracy_interval"] == trained["rows"][0]["accuracy_interval"]
    table = report.write(results, {}, tmp_path / "matrix.json")
    assert "| phase_shift: trained at 100 (seeds: 1) |" in unpadded(table)
    assert "data.corpus=files, train.steps=60" in table
    with pytest.raises(InputError, match="not scored at shift 7"):
        matrix.gather(str(folder), [7])

    shutil.rmtree(tmp_path / "model")
    reopened = training.open_run(folder)
    assert "Trained at shift 100" in reopened.task.summary(reopened.results)
