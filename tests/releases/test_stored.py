"""The folders that each release stored open whole. store.py wrote them, with that release."""

import csv
import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from relpos_jax import config, pretrained, training
from relpos_jax.errors import InputError
from relpos_jax.models import Tokens
from tests.releases import archives
from tests.training.toy import assert_same
from tests.training.with_files import command, contents

RUNS = ["translation", "language_model", "dependency", "algorithmic", "classification", "retrofit"]
ONLY_RELEASE_2 = pytest.mark.parametrize("expected", ["release_2"], indirect=True, ids=[""])
DECIMAL = re.compile(r"\d+\.\d+")
TIMINGS = ("training_seconds", "tokens_per_second", "seconds")


@pytest.fixture(params=archives.RELEASES)
def expected(request, tmp_path, monkeypatch):
    """Unpacks a release into the current folder, and gives what that release computed."""
    archives.unpack(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def settings(name):
    return config.load(f"runs/{name}/config.json")


def assert_same_numbers(actual, stored):
    actual, stored = (config.flatten(json.loads(json.dumps(x))) for x in (actual, stored))
    for name in stored.keys() - {*TIMINGS, "format_version"}:
        if name.startswith("made_from.") and not name.endswith("sha256"):
            continue
        if isinstance(stored[name], float):
            assert actual[name] == pytest.approx(stored[name], rel=2e-3), name
        else:
            assert actual[name] == stored[name], name


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_opens_untouched(expected, name):
    before = contents(f"runs/{name}")
    run = training.train(settings(name), f"runs/{name}", devices=jax.devices()[:1])
    old, new = expected["summaries"][name], run.task.summary(run.results)
    assert set(DECIMAL.findall(old)) <= set(DECIMAL.findall(new))
    assert contents(f"runs/{name}") == before


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS[1:])  # The next test has the translation.
def test_a_finished_run_is_scored_again_alike_from_its_checkpoint(expected, name):
    run = training.open_run(f"runs/{name}", devices=jax.devices()[:1])
    results = Path(f"runs/{name}/results.json")
    stored = json.loads(results.read_text())
    results.unlink()
    again = training.train(settings(name), f"runs/{name}", devices=jax.devices()[:1])
    assert_same_numbers(again.results, stored)
    losses = again.results["selected"]["valid_losses"]
    assert losses == pytest.approx(stored["selected"]["valid_losses"], rel=1e-5)
    assert_same(again.params, run.params)


@pytest.mark.slow
def test_the_interrupted_run_ends_as_the_unbroken_one_did(expected):
    begun = rows("runs/interrupted/metrics.jsonl")
    training.train(settings("translation"), "runs/interrupted", devices=jax.devices()[:1])
    resumed, unbroken = (rows(f"runs/{x}/metrics.jsonl") for x in ("interrupted", "translation"))
    assert 0 < len(begun) < len(resumed) and resumed[: len(begun)] == begun
    for actual, stored in zip(resumed, unbroken, strict=True):
        assert_same_numbers(actual, stored)
    ours, theirs = (Path(f"runs/{x}/results.json") for x in ("interrupted", "translation"))
    assert_same_numbers(json.loads(ours.read_text()), json.loads(theirs.read_text()))


def test_the_retrofit_loads_without_its_original(expected):
    Path("models").rename("gone")
    logits = jax.jit(pretrained.Model.logits)(
        pretrained.load("runs/retrofit"), Tokens(np.arange(5, 80)[None])
    )
    np.testing.assert_allclose(logits[0, -1, :16], expected["retrofit_logits"], atol=1e-4)


def test_the_sweep_is_finished_and_reports_the_same(expected, capsys):
    before = contents("sweep/runs")
    command("sweep", "--config=tables.py", "--workdir=sweep")
    assert capsys.readouterr().out.count("finished ") == 4
    command("report", "--workdir=sweep", "--output=again")
    assert contents("sweep/runs") == before
    old, new = (
        list(csv.DictReader(Path(folder, "results.csv").read_text().splitlines()))
        for folder in ("report", "again")
    )
    # A migration fills in what a release left unset.
    kept = {name for name, x in old[0].items() if x or not name.startswith("model.")}
    kept -= {"format_version", "position.t5.bidirectional"}
    for before, after in zip(old, new, strict=True):
        assert {name: after[name] for name in kept} == {name: before[name] for name in kept}


@pytest.mark.slow
def test_a_config_that_has_changed_since_is_refused_with_a_remedy_that_works(expected):
    with pytest.raises(InputError, match=r"give --config \S*runs/retrofit/config.json"):
        training.train(config.load("retrofit"), "runs/retrofit")
    longer = config.load("runs/retrofit/config.json", {"train.steps": 5})
    run = training.train(longer, "runs/retrofit", devices=jax.devices()[:1])
    assert (run.results["steps"], run.config.position.scheme) == (5, longer.position.scheme)


@pytest.mark.slow
@ONLY_RELEASE_2
@pytest.mark.parametrize("name", ["warm_start", "own_scheme"])
def test_a_run_that_built_on_other_weights_or_code_reports_and_goes_on(expected, name, monkeypatch):
    command("report", f"--workdir=runs/{name}", "--output=again")
    assert "1 of 1" in Path("again/report.md").read_text()
    monkeypatch.syspath_prepend(".")  # The file of the scheme has moved.
    monkeypatch.delitem(sys.modules, "own", raising=False)
    run = training.open_run(f"runs/{name}", devices=jax.devices()[:1], trust_code=True)
    run.task.prepare()
    loss = run.task.validate(run.params, run.parallel)["loss"]
    assert loss == pytest.approx(run.results["selected"]["valid_losses"]["last"], rel=1e-5)
    Path("runs/translation").rename("gone")
    run.config.train.steps += 1
    assert (
        training.train(run.config, f"runs/{name}", devices=jax.devices()[:1]).results["steps"] == 5
    )


@pytest.mark.slow
@ONLY_RELEASE_2
@pytest.mark.parametrize("name", ["translation", "classification"])
def test_a_run_opens_in_64_bit_mode(expected, name):
    def opened():
        run = training.open_run(f"runs/{name}", devices=jax.devices()[:1])
        lines = name == "translation" and run.task.translate(run.params, run.parallel, ["a b c"])
        return [(x.dtype, x.tobytes()) for x in jax.tree.leaves(run.params)], lines

    usual = opened()
    with jax.enable_x64():
        assert opened() == usual
