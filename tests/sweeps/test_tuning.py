"""Tuned variants. Where no training is needed, a stand-in writes the runs' two JSON files."""

import dataclasses
import math
import os

import numpy as np
import pytest
from etils import epath

from relpos_jax import schemes
from relpos_jax.errors import InputError, RunError
from relpos_jax.runs import finished
from relpos_jax.studies import collection
from relpos_jax.sweeps import launch, plan, schedule, slots
from relpos_jax.training import train
from tests.sweeps.stand_in import RATE, Trainer, planned
from tests.training import toy


@pytest.fixture
def workdir(tmp_path):
    return epath.Path(tmp_path / "w")


def run(workdir, define, shard=slice(None), **options):
    sweep = planned(workdir, define, **options)
    schedule.Schedule([sweep], workdir, shard).run([])
    return sweep.settled(workdir).variants


def rates(*values, **options):
    return lambda add: add({}, tune={RATE: list(values)}, **options)


def test_the_best_on_validation_data_trains_afresh_with_every_seed(workdir, monkeypatch):
    def scores(config):
        rate, decay = config[RATE], config.optimizer.weight_decay
        return {"accuracy": rate, "valid_accuracy": decay - abs(rate - 0.2)}

    def define(add):
        add({}, tune={RATE: np.array([0.1, 0.2, 0.4]), "optimizer.weight_decay": (0.0, 0.5)})

    trainer = Trainer(monkeypatch, scores)
    [variant] = run(workdir, define)
    trials, finals = trainer.configs[:6], trainer.configs[6:]
    assert len({(x[RATE], x.optimizer.weight_decay) for x in trials}) == 6
    assert len({x.seed for x in trials} - {0, 1}) == 1
    assert [(x.seed, x[RATE], x.optimizer.weight_decay) for x in finals] == [
        (0, 0.2, 0.5),
        (1, 0.2, 0.5),
    ]
    choice = variant.tuning.choice(workdir)
    assert (choice.by, choice.best) == (["valid_accuracy"], "highest")
    assert choice.edges == {"optimizer.weight_decay": "highest"}
    assert plan.Sweep.stored(workdir)[0].settled(workdir).variants == [variant]

    run(workdir, define, seeds=[5])
    assert [x.seed for x in trainer.configs[8:]] == [5]
    assert list(collection.find([workdir], None)[0].variants[0].runs) == ["0", "1", "5"]
    [variant] = planned(workdir, define, seeds=[trials[0].seed]).variants
    assert variant.tuning.seed != trials[0].seed


def test_a_trial_is_no_seed_of_an_untuned_variant(workdir, monkeypatch):
    Trainer(monkeypatch, lambda config: {"loss": config[RATE]})
    run(workdir, lambda add: (add({RATE: 0.2}), rates(0.1, 0.2)(add)))
    assert [list(x.runs) for x in collection.find([workdir], None)[0].variants] == [["0", "1"]] * 2


@pytest.mark.parametrize(
    ("task", "names", "by", "rate"),
    [
        ("multi30k", "bleu chrf valid_bleu valid_chrf", "valid_bleu", 0.2),
        ("ptb", "perplexity valid_perplexity valid_bits_per_byte", "valid_perplexity", 0.1),
        ("ud_ewt", "accuracy valid_accuracy valid_universal_accuracy", "valid_accuracy", 0.2),
        ("length", "seen_accuracy unseen_accuracy valid_accuracy", "valid_accuracy", 0.2),
        (
            "length",
            "unseen_accuracy valid_accuracy valid_unseen_accuracy",
            "valid_unseen_accuracy",
            0.2,
        ),
        ("cola", "accuracy matthews valid_accuracy valid_matthews", "valid_matthews", 0.2),
        ("rte", "accuracy matthews valid_accuracy valid_matthews", "valid_accuracy", 0.2),
        (None, "word_error valid_word_error", "valid_word_error", 0.1),
        (None, "accuracy", "valid_loss", 0.1),
    ],
)
def test_each_task_chooses_by_its_main_score(workdir, monkeypatch, task, names, by, rate):
    Trainer(monkeypatch, lambda config: dict.fromkeys([*names.split(), "loss"], config[RATE]))
    monkeypatch.setattr(plan, "_rehearse", lambda config: {})
    options = {"source": task} if task else {}
    if task in ("cola", "rte"):
        options = {"source": "classification", "overrides": {"data.corpus": task}}
    [variant] = run(workdir, rates(0.1, 0.2), seeds=[0], **options)
    assert (variant.tuning.choice(workdir).by, variant.overrides[RATE]) == ([by], rate)


def test_perplexities_under_two_vocabularies_are_not_compared(workdir, monkeypatch):
    table = {0.1: (21.0, 100, 20.0, 1.5), 0.2: (81.0, 900, 80.0, 1.2)}
    names = ("perplexity", "vocab_size", "valid_perplexity", "valid_bits_per_byte")
    Trainer(monkeypatch, lambda c: dict(zip(names, table[c[RATE]], strict=True)))
    assert run(workdir, rates(*table))[0].overrides[RATE] == 0.2


def test_named_scores_are_averaged_and_ties_go_to_the_lower_loss(workdir, monkeypatch):
    table = {0.1: (1, 0, 1), 0.2: (0.5, 0.75, 3), 0.3: (0.75, 0.5, 2), 0.4: (0, 1, 0.5)}
    names = ("valid_a", "valid_b", "loss")
    trainer = Trainer(monkeypatch, lambda c: dict(zip(names, table[c[RATE]], strict=True)))
    with pytest.raises(InputError, match=r"not clear whether .* valid_a"):
        run(workdir, rates(*table))
    with pytest.raises(InputError, match=r"no number valid_c.* valid_a, valid_b"):
        run(workdir, rates(*table, choose_by="valid_c", best="lowest"))
    assert len(trainer.configs) == 1
    for best, rate in [("highest", 0.3), ("lowest", 0.4)]:
        [variant] = run(workdir, rates(*table, choose_by=names[:2], best=best))
        assert variant.overrides[RATE] == rate


def test_divergence_loses_once_but_another_failure_blocks_the_choice(workdir, monkeypatch):
    table = {0.1: {"loss": 2.0}, 0.2: "failed", 0.3: "diverged", 0.4: {"loss": math.nan}}
    trainer = Trainer(monkeypatch, lambda config: table[config[RATE]])
    with pytest.raises(RunError, match=r"(?s)1 of 6 runs failed.*=0\.2.*No settings were chosen"):
        run(workdir, rates(*table))
    table[0.2] = {"loss": 1.0}
    [variant] = run(workdir, rates(*table))
    assert [x[RATE] for x in trainer.configs] == [0.1, 0.2, 0.3, 0.4, 0.2, 0.2, 0.2]
    assert [x.score for x in variant.tuning.choice(workdir).trials] == [2, 1, None, None]
    with pytest.raises(RunError, match="all its trials diverged"):
        run(workdir, rates(0.3, 0.4))


def test_runs_are_stale_once_their_scheme_s_name_has_changed_hands(tmp_path, monkeypatch):
    def stale(folder):
        work = schedule.Schedule([planned(epath.Path(folder), rates(0.1))], folder)
        work.run([])
        return work.warnings()

    Trainer(monkeypatch, lambda config: {"loss": 1.0})
    assert not stale(tmp_path / "ours")

    @schemes.register
    @dataclasses.dataclass(frozen=True)
    class Mine(schemes.Shaw):
        name = "shaw"

    assert not stale(tmp_path / "mine")
    assert "scheme shaw (tests/sweeps/test_tuning.py) has changed" in stale(tmp_path / "ours")
    schemes.SCHEMES["shaw"] = schemes.Shaw
    assert "scheme shaw (relpos_jax) has changed" in stale(tmp_path / "mine")


def test_each_shard_finishes_its_own_variants_alone(workdir, monkeypatch):
    def define(add):
        add({RATE: 0.1}, name="as the next will choose")
        add({}, name="a", tune={RATE: [0.1, 0.2]})
        add({"data.carry": True}, tune={RATE: [0.1, 0.2]})
        add({}, name="overlaps", tune={RATE: [0.2, 0.3]})
        add({RATE: 0.9})

    trainer = Trainer(monkeypatch, lambda config: {"loss": config[RATE]})
    for index in range(3):
        run(workdir / str(index), define, slice(index, None, 3))
    names = [x.name for x in workdir.glob("*/runs/*")]
    run(workdir / "whole", define)
    assert sorted(names) == sorted(x.name for x in workdir.glob("whole/runs/*"))
    assert len(trainer.configs) == 2 * len(names) == 2 * 13


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"tune": {RATE: 0.1}}, "Give a list"),
        ({}, {"tune": {RATE: []}}, "Give a list"),
        ({}, {"tune": {"optimizer.name": "adam"}}, "Give a list"),
        ({}, {"tune": {RATE: [0.1, -1]}}, "must be at least 0"),
        ({}, {"tune": {RATE: [0.1, "1e-1"]}}, "same experiment"),
        ({}, {"tune": {"position.rope.base": [10.0, 100.0]}}, "same experiment"),
        ({}, {"tune": {"seed": [1, 2]}}, "sets seed"),
        ({RATE: 0.1}, {"tune": {RATE: [0.1]}}, "both sets and tunes"),
        ({}, {"tune": {RATE: [0.1]}, "choose_by": ["valid_loss", "bleu"]}, "'bleu', but"),
        ({}, {"tune": {RATE: [0.1]}, "choose_by": ["valid_loss", "valid_bleu"]}, "not clear"),
        ({}, {"tune": {RATE: [0.1]}, "best": "max"}, "highest"),
        ({}, {"choose_by": "valid_loss"}, "nothing to choose"),
    ],
)
def test_a_bad_grid_is_refused(workdir, changes, options, message):
    with pytest.raises(InputError, match=f"In the variant .*{message}"):
        planned(workdir, lambda add: add(changes, **options))


def test_a_slot_takes_further_jobs_while_another_is_busy(tmp_path, monkeypatch):
    script = "import os, sys, time\nos.mkdir(sys.argv[1])\nfor _ in range(6000):\n"
    script += "    if os.path.exists(sys.argv[2]): exit()\n    time.sleep(0.01)\nexit(1)"
    (tmp_path / "train.py").write_text(script)
    monkeypatch.setattr(launch.bundled, "files", lambda kind: {"train": tmp_path / "train.py"})
    slow, quick, later = (
        launch.Job(name, tmp_path / name, (str(tmp_path / name), str(tmp_path / awaited)))
        for name, awaited in ["ac", "bb", "cc"]
    )
    assert not launch.run([slow, quick], [slots.Slot()] * 2, then=lambda x: [later] * (x is quick))


@pytest.mark.slow
def test_real_trials_diverge_or_compete_and_compile_once(workdir, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(cache := tmp_path / "xla"))
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    sweep, programs = planned(workdir, rates(0.05, 1e38, 1e-4), seeds=[3]), []
    work = schedule.Schedule([sweep], workdir)
    work.run([slots.Slot()], lambda job: programs.append(sorted(os.listdir(cache))))
    assert programs[0] and programs == [programs[0]] * work.total
    assert [job.state for job in work.jobs] == ["finished", "diverged", "finished", "finished"]
    alone = train(toy.configure({"seed": 3}), tmp_path / "alone").results["test_loss"]
    assert finished.results(work.jobs[-1].folder)["test_loss"] == pytest.approx(alone)
