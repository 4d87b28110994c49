"""The folders that each release stored open whole. store.py wrote them, with that release."""

import csv
import json
import re
import runpy
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath

from relpos_jax import config, pretrained, training
from relpos_jax.errors import InputError
from relpos_jax.models import Tokens
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import bundled
from relpos_jax.sweeps import plan
from relpos_jax.sweeps.plan import identity
from relpos_jax.training import former_retrofit
from tests.releases import store

RUNS = ["translation", "language_model", "dependency", "algorithmic", "classification", "retrofit"]
DECIMAL = re.compile(r"\d+\.\d+")
TIMINGS = ("training_seconds", "tokens_per_second", "seconds")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda x: x.name[:-7])
def expected(request, tmp_path, monkeypatch):
    """Unpacks a release into the current folder, and gives what that release computed."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def settings(expected, name):
    source, changes = expected["settings"][name]
    return config.load(source, {k: tuple(x) if type(x) is list else x for k, x in changes.items()})


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_numbers(actual, stored):
    actual, stored = (config.flatten(json.loads(json.dumps(x))) for x in (actual, stored))
    for name in stored.keys() - TIMINGS:
        if isinstance(stored[name], float):
            assert actual[name] == pytest.approx(stored[name], rel=2e-3), name
        else:
            assert actual[name] == stored[name], name


def command(name, *flags):
    with mock.patch.object(sys, "argv", [name, *flags]):
        runpy.run_path(str(bundled.files("experiments")[name]))["main"]()


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_opens_untouched_and_has_its_validation_loss(expected, name):
    before = contents(f"runs/{name}")
    run = training.train(settings(expected, name), f"runs/{name}", devices=jax.devices()[:1])
    old, new = expected["summaries"][name], run.task.summary(run.results)
    assert set(DECIMAL.findall(old)) <= set(DECIMAL.findall(new))
    run.task.prepare()
    selected = run.results["selected"]
    loss = run.task.validate(run.params, run.parallel)["loss"]
    assert loss == pytest.approx(selected["valid_losses"][selected["name"]], rel=1e-5)
    after = contents(f"runs/{name}")
    assert {path: x for path, x in after.items() if path.name != ".lock"} == {
        path: x for path, x in before.items() if path.name != ".lock"
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS[1:])
def test_a_finished_run_is_scored_again_alike_from_its_checkpoint(expected, name):
    results = Path(f"runs/{name}/results.json")
    stored = json.loads(results.read_text())
    results.unlink()
    run = training.train(settings(expected, name), f"runs/{name}", devices=jax.devices()[:1])
    assert_same_numbers(run.results, stored)


def test_the_interrupted_run_ends_as_the_unbroken_one_did(expected):
    begun = rows("runs/interrupted/metrics.jsonl")
    training.train(settings(expected, "translation"), "runs/interrupted", devices=jax.devices()[:1])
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
    assert [{name: row[name] for name in old[0]} for row in new] == old


def test_the_bundled_configs_keep_their_hashes(expected):
    """So a stored sweep finds its runs. A sweep may gain variants."""
    for name, hashes in expected["hashes"].items():
        if name != "retrofit":
            assert set(hashes) <= set(store.hashes(name)), name


def test_the_retrofit_config_has_changed_only_in_what_its_former_runs_keep(expected):
    former = {name: values[0] for name, values in former_retrofit._CHANGES.items()}
    assert [identity(config.load("retrofit", former))] == expected["hashes"]["retrofit"]


def test_a_former_retrofit_continues_as_it_began_and_says_so(expected, caplog):
    today = settings(expected, "retrofit")
    assert today.position.scheme == "shaw+t5+window"
    today.train.steps += 1
    for _ in range(2):
        caplog.clear()
        run = training.train(today, "runs/retrofit", devices=jax.devices()[:1])
        assert (run.config.position.scheme, run.results["steps"]) == ("shaw+t5", today.train.steps)
        assert "keeps position.scheme=shaw+t5" in caplog.text
    today.position.window.size = 64
    with pytest.raises(InputError, match="different config"):
        training.train(today, "runs/retrofit", devices=jax.devices()[:1])


@pytest.mark.slow
def test_a_sweep_over_the_former_retrofit_finds_its_runs_and_plans_the_rest_alike(expected, caplog):
    Path("mine.py").write_text(
        "from relpos_jax import config\n"
        f"def get_config(): return config.load(*{store.RUNS['retrofit']})\n"
        "def sweep(add): add({}), add({'position.shaw.values': False})\n"
    )
    begun = identity(Folder("runs/retrofit").stored_config())
    workdir = epath.Path("mine")
    plan.Sweep("mine", "", [plan.Variant("base", "", None, {}, {"0": begun})], {}).save(workdir)
    assert plan.expand("mine.py", {}, [0], workdir=workdir).variants[0].runs != {"0": begun}
    shutil.copytree("runs/retrofit", workdir / "runs" / begun)
    first, second = plan.expand("mine.py", {}, [0], workdir=workdir).variants
    assert first.runs == {"0": begun}
    assert second.overrides == first.overrides | {"position.shaw.values": False}
    assert "keeps position.scheme=shaw+t5" in caplog.text
    command("sweep", "--config=mine.py", "--workdir=mine")
    assert Folder(workdir / "runs" / second.runs["0"]).stored_config().position.scheme == "shaw+t5"


def test_a_window_that_is_asked_of_another_config_is_not_taken_back(expected):
    asked = settings(expected, "retrofit")
    asked.pretrained.update(fade_power=1.0, new_rate_factor=1.0)
    assert former_retrofit.kept(asked, [Folder("runs/retrofit")]) == {}


@pytest.mark.parametrize("name", ["translation", "classification"])
def test_a_run_opens_in_64_bit_mode(expected, name):
    def opened():
        run = training.open_run(f"runs/{name}", devices=jax.devices()[:1])
        lines = name == "translation" and run.task.translate(run.params, run.parallel, ["a b c"])
        return [(x.dtype, x.tobytes()) for x in jax.tree.leaves(run.params)], lines

    usual = opened()
    with jax.enable_x64():
        assert opened() == usual
