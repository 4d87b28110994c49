"""The search for errors in long sums, against the model's own pass over the whole sum."""

import json
from random import Random

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax import config, models, training
from relpos_jax.data.words import Words
from relpos_jax.errors import InputError
from relpos_jax.studies.long_sums import margins, search
from relpos_jax.tasks.algorithmic import coupled, examples, outputs
from tests.training.with_files import command

pytestmark = pytest.mark.slow

WORDS = Words(["<unk>", *examples.MARKS, "add", "+", *"0123456789"])
TINY = {
    "model.features": "8",
    "model.mlp_features": "8",
    "train.steps": "2",
    "optimizer.warmup_steps": "1",
    "data.train_examples": "100",
    "data.valid_examples": "10",
    "data.test_examples": "10",
    "data.test_lengths": "12",
    "data.buckets": "1",
    # These differ from the config's, and the search must not mind.
    "model.dropout": "0.1",
    "model.attention_dropout": "0.1",
    "model.remat": "True",
    "model.implementation": "blockwise",
    "position.shaw.initializer": "normal",
}


def found_and_whole(digits, count, extra, **options):
    """Returns what `suspects` does, and the margin of every token by its index."""
    scheme = rp.Shaw(2, per_head=True, initializer="normal") + extra
    sizes = dict(features=16, num_heads=2, num_layers=2, mlp_features=16, **options)
    model = models.Decoder(models.Architecture(len(WORDS), scheme, norm="pre", **sizes))
    example = coupled.coupled_addition(Random(0), digits)
    ids = np.array(WORDS.encode(examples.spell(example, "").split()), np.int32)
    positions = np.array(example.positions, np.int32)
    tokens = models.Tokens(ids[None, :-1], positions=positions[None])
    logits, variables = jax.jit(model.init_with_output)(jax.random.key(0), tokens)
    logits, right = np.array(logits[0]), (np.arange(len(positions)), ids[1:])
    whole = logits[right]
    logits[right] = -np.inf
    found = margins.suspects(model, variables["params"], ids, positions, count)
    return *map(np.asarray, found), np.r_[np.nan, whole - logits.max(1)]


OF_TRAINING = dict(dropout=0.5, attention_dropout=0.5, remat=True, implementation="blockwise")


@pytest.mark.parametrize(
    ("digits", "extra", "options"), [(1, rp.Crowding(2), {}), (40, rp.LogScale(4), OF_TRAINING)]
)
def test_a_short_sums_margins_are_the_models_own_and_in_order(digits, extra, options):
    """The estimate's sample is every key here, so it must order the digits rightly."""
    indices, found, whole = found_and_whole(digits, 64, extra, **options)
    assert sorted(indices) == list(range(2 * digits + 3, 3 * digits + 5))
    np.testing.assert_allclose(found, whole[indices], atol=1e-4)
    assert (np.diff(found) > -1e-4).all()


def test_the_worst_digit_of_a_long_sum_is_found_with_its_exact_margin():
    indices, found, whole = found_and_whole(600, 32, rp.Crowding(2))
    np.testing.assert_allclose(found, whole[indices], atol=1e-4)
    assert indices[found.argmin()] == 1203 + whole[1203:].argmin()


def test_the_command_finds_real_errors_in_the_test_sums_and_stops_there(tmp_path, capsys):
    training.train(config.load("addition", TINY), workdir := tmp_path / "run")
    command("long_sums", f"--workdir={workdir}", f"--output={tmp_path}/long.json", "--digits=50,12")
    assert "0 of 10" in capsys.readouterr().out
    stored = json.loads((tmp_path / "long.json").read_text())
    assert (stored["workdir"], stored["data_seed"]) == (str(workdir), 0)
    found = stored["worst_by_length"]
    assert list(found) == ["12"]
    for worst, decoded in zip(found["12"], outputs.read(workdir, "unseen"), strict=True):
        assert len(decoded.output.split()) <= worst["position"] <= 14


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("addition", {"model.num_layers": "3"}),
        ("addition", {"position.shaw.values": "False"}),
        ("addition", {"position.scheme": "shaw+rope"}),
        ("addition", {"data.problem": "coupled_copy"}),
        ("multi30k", {}),
    ],
)
def test_other_models_are_refused(name, changes, tmp_path):
    run = training.Run(config.load(name, changes), None, {}, None, {})
    with pytest.raises(InputError, match=f"run's {next(iter(changes), 'task')} is .*evaluate"):
        search.write(run, [20], 10, tmp_path / "long.json")
