"""Sweeps and reports when the data or the code changes between runs."""

import csv
import shutil
import sys
from pathlib import Path

import pytest

from relpos_jax import schemes
from relpos_jax.errors import InputError, RunError
from relpos_jax.runs import provenance
from relpos_jax.studies import report
from relpos_jax.sweeps import launch
from relpos_jax.training import train
from tests.sweeps.stand_in import keep_only_the_scores
from tests.tables import unpadded
from tests.training import with_files
from tests.training.with_files import command, configure

RUN = launch.run
SWEEP = """
import dataclasses
from relpos_jax import schemes
from tests.training import with_files

@schemes.register
@dataclasses.dataclass(frozen=True)
class Mine(schemes.Scheme):
    name = "mine"
    factor: int = 7
    def reposition(self, positions, segment_ids, keys):
        return self.factor * positions

def get_config():
    return with_files.configure({"position.scheme": "shaw+mine"})
def sweep(add):
    add({}, name="fast")
    add({"data.words": "other"}, name="slow")
"""


def in_this_process(todo, slots, then):
    for job in todo:
        command("train", *job.flags)
    return []


def sweep(*flags):
    try:
        command("sweep", "--config=mine.py", "--workdir=w", *flags)
    finally:
        del schemes.SCHEMES["mine"]  # The report has not run the sweep file.


def reported(*flags):
    command("report", "--workdir=w", "--output=out", *flags)
    return unpadded(Path("out/report.md").read_text())


def rows():
    return list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "run", in_this_process)
        patch.setattr(sys, "path", sys.path.copy())
        patch.chdir(folder := tmp_path_factory.mktemp("half"))
        with_files.write_files()
        Path("mine.py").write_text(SWEEP)
        sweep("--shard=0/2")
    return folder


@pytest.fixture(autouse=True)
def copied(half, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(half, tmp_path / "copy"))
    monkeypatch.setattr(launch, "run", in_this_process)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(report, "_figures", lambda *_: {})


@pytest.mark.parametrize("split", ["train", "valid"])
def test_a_sweep_refuses_other_training_data_and_a_report_states_it(split, capsys):
    Path(f"{split}.txt").write_text("3")
    with pytest.raises(InputError, match=rf"\({split}\.txt\) has changed:\n  fast, seed 0"):
        sweep("--seeds=1")
    # As when the shards were trained on two machines.
    shutil.move("w", "first")
    sweep("--shard=1/2")
    shutil.copytree("first", "w", dirs_exist_ok=True)
    assert f"differ in the {split}" in reported()
    assert f"(fast, seed 0) against {split}.txt with hash" in capsys.readouterr().out


def test_a_run_whose_weights_are_gone_still_counts_and_still_goes_stale(capsys):
    [run] = Path("w").glob("runs/*/")
    keep_only_the_scores(run)
    sweep()
    assert len(list(run.iterdir())) == 2 and "| fast | 1 of 1 |" in reported()
    Path("test.txt").write_text("3")
    sweep()
    assert "(test.txt) has changed:\n  fast, seed 0" in capsys.readouterr().err
    Path("train.txt").write_text("3")
    with pytest.raises(InputError, match=r"\(train\.txt\) has changed:\n  fast, seed 0"):
        sweep()


def test_a_trial_that_diverged_on_other_data_has_not_lost_on_this():
    tuned = '    add({}, name="tuned", tune={"optimizer.learning_rate": [1e38]})\n'
    Path("mine.py").write_text(SWEEP + tuned)
    with pytest.raises(RunError, match="non-finite"):
        sweep("--shard=0/3")
    Path("valid.txt").write_text("3")
    with pytest.raises(InputError, match=r"tuned, trial of optimizer.learning_rate=1e\+38"):
        sweep()


def test_trials_must_share_their_validation_data():
    Path("other.txt").write_text("3")
    tuned = '    add({}, name="tuned", tune={"data.valid": ["valid.txt", "other.txt"]})\n'
    Path("mine.py").write_text(SWEEP + tuned)
    with pytest.raises(InputError, match="trials differ in their validation"):
        sweep("--dry_run")


def test_a_changed_scheme_is_stated_by_both(capsys):
    Path("mine.py").write_text(SWEEP.replace("self.factor *", "self.factor +"))
    sweep()
    assert "the code of the scheme mine (mine.py) has changed:\n  fast" in capsys.readouterr().err
    assert "differ in the code of the scheme mine: mine.py with hash" in reported()


def test_a_changed_package_is_stated_beside_the_numbers(capsys, monkeypatch):
    monkeypatch.setattr(provenance, "package", lambda: {"file": "relpos_jax", "sha256": "edited"})
    sweep()
    assert "the package's source (relpos_jax) has changed:\n  fast" in capsys.readouterr().err
    reported()
    assert "These runs differ in the package's source" in capsys.readouterr().out


def test_a_run_is_found_by_its_whole_config(capsys):
    next(Path("w").glob("runs/*/")).rename("w/runs/renamed")
    sweep("--dry_run", "--config.train.log_every=2")
    assert "finished renamed  fast" in capsys.readouterr().out
    sweep("--dry_run", "--config.optimizer.beta2=0.9")
    assert "finished" not in capsys.readouterr().out


def test_earlier_seeds_still_count(capsys):
    Path("mine.py").write_text(SWEEP + "    # A comment changes nothing.\n")
    sweep("--seeds=1", "--shard=0/2")
    text = reported()
    assert "| fast | 2 of 2 |" in text and "| slow | 0 of 1 |" in text
    assert [row["seed"] for row in rows()] == ["0", "1", "1"]
    assert "differ in" not in text and "changed" not in capsys.readouterr().err


def test_other_test_data_is_stale_until_all_runs_are_scored_on_it(capsys):
    Path("test.txt").write_text("3")
    sweep()
    sweep()
    said = capsys.readouterr()
    assert "(test.txt) has changed:\n  fast, seed 0" in said.err and "  slow" not in said.err
    assert "relpos evaluate --workdir w" in said.err and "some scores are stale" in said.out
    with pytest.raises(InputError, match=r"different test data.*test\.txt"):
        reported()
    command("evaluate", "--workdir=w", "--output=scores.json", "--config=mine.py")
    del schemes.SCHEMES["mine"]
    # The two variants learn alike, so on one test set they tie.
    assert "| +0.00 |" in reported("--scores=scores.json")
    assert len({row["test_loss"] for row in rows()}) == 1
    assert [x.read_text() for x in Path("scores.outputs").glob("*/*")] == ["3", "3"]


def test_damaged_results_are_not_finished(monkeypatch, capsys):
    monkeypatch.setattr(launch, "run", RUN)
    next(Path("w").glob("runs/*/results.json")).write_text("")
    with pytest.raises(RunError, match="Delete it and train again"):
        sweep("--shard=0/2")
    assert capsys.readouterr().out.startswith("damaged")
    with pytest.raises(InputError, match="Delete it and train again"):
        reported()


@pytest.mark.slow
def test_plain_runs_are_reported_with_their_seeds_together():
    changes = {"a": {}, "a1": {"seed": 1}, "b": {"seed": 1, "data.words": "other"}}
    losses = [
        train(configure(x), f"runs/{name}").results["test_loss"] for name, x in changes.items()
    ]
    text = reported("--workdir=runs")
    assert (
        f"| a | 2 of 2 | {(losses[0] + losses[1]) / 2:.2f} ±" in text and "| b | 1 of 1 |" in text
    )
    train(configure(changes["b"], steps=11), "runs/b")
    reported("--workdir", "runs/b", "runs/a")
    assert [(row["variant"], row["steps"]) for row in rows()] == [("b", "11"), ("a", "10")]

    command("evaluate", "--workdir=runs/a", "--output=a.json")
    reported("--workdir=runs", "--scores=a.json")
    assert [row["state"] for row in rows()] == ["finished", "not scored", "not scored"]
    train(configure(steps=11), "runs/a")
    with pytest.raises(InputError, match="scores of another model"):
        reported("--workdir=runs/a", "--scores=a.json")
