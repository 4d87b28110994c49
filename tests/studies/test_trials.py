"""The report of a tuned sweep, whose scores are made up."""

import csv

import numpy as np
import pytest
from etils import epath

from relpos_jax.errors import RunError
from relpos_jax.studies import collection, outcomes, report, trials
from relpos_jax.sweeps import schedule
from tests.sweeps.stand_in import RATE, Trainer, planned
from tests.tables import unpadded


def reported(workdir, output):
    report.write(collection.find([workdir], None), workdir, output, None)
    rows = csv.DictReader((output / "results.csv").read_text().splitlines())
    return unpadded((output / "report.md").read_text()), list(rows)


def test_a_report_has_the_final_runs_and_the_trials_validation_scores(tmp_path, monkeypatch):
    def define(add):
        add({}, name="inside", tune={RATE: [0.4, 0.1, 0.2], "data.carry": [False, True]})
        add({"data.words": "b"}, name="rim", tune={RATE: [0.05, 0.1]})
        add({"data.words": "c"}, name="plain")
        add({}, name="hopeless", tune={RATE: [0.4]})
        add({"data.words": "fails"}, name="stuck", tune={RATE: [0.1, 0.2]})

    def scores(config):
        if config[RATE] == 0.4 or config.data.words == "fails":
            return "diverged" if config[RATE] == 0.4 else "failed"
        test = config.seed + 10 * (config.data.words == "b") if config.seed < 2 else 777.0
        return {"accuracy": test, "valid_accuracy": config[RATE] + config.data.carry}

    Trainer(monkeypatch, scores)
    workdir = epath.Path(tmp_path / "w")
    with pytest.raises(RunError):
        schedule.Schedule([planned(workdir, define)], workdir).run([])
    text, rows = reported(workdir, tmp_path)
    assert [(x["variant"], x["seed"], x[RATE], x["data.carry"]) for x in rows] == [
        (name, seed, *settings)
        for name, *settings in [
            ("inside", "0.2", "True"),
            ("rim", "0.1", "False"),
            ("plain", "0.05", "False"),
        ]
        for seed in "01"
    ]
    assert "777" not in text and all("777.0" not in row.values() for row in rows)
    assert "777" not in reported(workdir / "runs", tmp_path)[0]
    for expected in [
        "| higher, but not tuned alike |",
        "| stuck | 0 of 2 | 2 |",
        "not tuned alike (6 trials: inside; 2 trials: rim, stuck; untuned: plain, hopeless)",
        "rim: the best trial lies at the edge of the grid",
        f"{RATE}=0.1 is the highest value tried",
        "hopeless: all its trials diverged",
        "stuck: some trials have not finished",
        "chosen by the highest valid_accuracy",
        f"| inside | {RATE}=0.2, data.carry=True | 1.2 | yes |",
        f"| inside | {RATE}=0.4, data.carry=True | diverged |  |",
        "(mine_1_trials.png)",
    ]:
        assert expected in text
    assert "inside: the best" not in text
    arms = outcomes.groups(collection.find([workdir], None)[0], workdir)[""]
    [line] = [x for x in trials.figure(arms).axes[0].lines if x.get_label() == "data.carry=True"]
    np.testing.assert_allclose(line.get_data(), [[0.1, 0.2, 0.4], [1.1, 1.2, np.nan]])


def test_a_mean_says_that_it_leaves_out_a_seed_that_diverged(tmp_path, monkeypatch):
    Trainer(monkeypatch, lambda config: "diverged" if config.seed == 1 else {"accuracy": 1.0})
    monkeypatch.setattr(report, "_figures", lambda *_: {})
    workdir = epath.Path(tmp_path / "w")
    sweep = planned(workdir, lambda add: add({}, tune={RATE: [0.1]}))
    with pytest.raises(RunError):
        schedule.Schedule([sweep], workdir).run([])
    text, rows = reported(workdir, tmp_path)
    assert "base: 1 of 2 seeds diverged (1)." in text
    assert [row["state"] for row in rows] == ["finished", "diverged"]


@pytest.mark.parametrize(("others", "verdict"), [(0, "| higher |"), (2, "| 0.064 | no difference")])
def test_a_verdict_allows_for_the_number_of_comparisons(tmp_path, monkeypatch, others, verdict):
    """Three seeds 3 apart with a spread of 1 give a t of 3.67, and so a p of 0.0213."""

    def define(add):
        for words in ["base", "better", *map(str, range(others))]:
            add({"data.words": words}, tune={RATE: [0.1, 0.2]})

    Trainer(monkeypatch, lambda c: {"accuracy": c.seed + 3 * (c.data.words == "better")})
    monkeypatch.setattr(report, "_figures", lambda *_: {})
    workdir = epath.Path(tmp_path / "w")
    schedule.Schedule([planned(workdir, define, seeds=[0, 1, 2])], workdir).run([])
    text, _ = reported(workdir, tmp_path)
    assert f"| +3.00 ± 2.27 {verdict}" in text and "tuned alike" not in text
