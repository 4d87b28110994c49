import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from relpos_jax import testing, training
from relpos_jax.errors import InputError
from relpos_jax.runs import finished
from relpos_jax.storage import bundled
from relpos_jax.studies import collection
from relpos_jax.studies.arena import contest, costs, entrants, events, page
from relpos_jax.studies.arena.standings import Standings
from tests.sweeps.stand_in import Trainer

SCHEME = """
import dataclasses
import jax
import relpos_jax as rp
from relpos_jax.schemes import Tables, Terms

@rp.schemes.register
@dataclasses.dataclass(frozen=True)
class Sides(rp.Scheme):
    name = "sides"
    std: float = 0.1
    reach: int = 1

    def init(self, key, num_heads, head_dim):
        return {"keys": self.std * jax.random.normal(key, (2 * self.reach + 1, 1, head_dim))}

    def terms(self, params, num_heads, scale):
        return Terms(tables=(Tables(clip=(self.reach,) * 2, keys=params["keys"]),))
"""
TINY_EVENT = """
'''Two steps.'''
from relpos_jax.config import load

def get_config():
    config = load("arena/counting", {"train.steps": 2, "optimizer.warmup_steps": 1})
    config.data.update(train_length=2, valid_length=3, test_lengths=(4,), train_examples=99)
    config.data.update(valid_examples=20, test_examples=20)
    config.model.update(features=8, num_heads=2, num_layers=1, mlp_features=8)
    return config
"""


@pytest.fixture
def arena(tmp_path, monkeypatch):
    """The command, in a folder where a tiny file stands in for the event `recall`."""
    monkeypatch.chdir(tmp_path)
    Path("arena").mkdir()
    Path("arena/recall").write_text(TINY_EVENT)
    Path("mine.py").write_text(SCHEME)
    main = runpy.run_path(str(bundled.files("experiments")["arena"]))["main"]

    def run(flags):
        words = f"arena --workdir out --events recall --jobs 1 {flags}".split()
        monkeypatch.setattr(sys, "argv", words)
        main()

    return run


def scores(config):
    """Validation prefers the rate 0.0087 and reach=2, and the test prefers the opposite."""
    scheme, rate = config.position.scheme, config.optimizer.learning_rate
    if "reach=3" in scheme or "std=9" in scheme or (config.seed == 2 and "std=5" in scheme):
        return "diverged"
    valid = 0.5 - abs(rate - 0.0087) + 0.25 * ("reach=2" in scheme)
    test = 1 - valid + config.seed % 10 / 100 + 0.5 * ("sides" in scheme)
    names = [*events.ACCURACY.validation, "seen_accuracy", "unseen_accuracy", "baseline_accuracy"]
    return dict(zip(names, [0.25, valid, test, test / 2, 0.125], strict=True))


@pytest.fixture
def trainer(arena, monkeypatch):
    """Makes up `scores`. With those, `alibi` has been stored as the only entrant."""
    trainer = Trainer(monkeypatch, scores)
    monkeypatch.setattr(contest, "ENTRANTS", {"alibi": entrants.ENTRANTS["alibi"]})
    monkeypatch.setattr(testing, "check_scheme", lambda scheme: None)
    monkeypatch.setattr(costs, "measure", lambda _, of: [{"time": 1.5, "mib": 2.0} for _ in of])
    monkeypatch.setattr(page, "_picture", lambda *_: Figure((0.1, 0.1)))
    arena("--afresh --workdir stored")
    read = Standings.stored
    monkeypatch.setattr(Standings, "stored", lambda folder=Path("stored"): read(folder))
    trainer.configs.clear()
    return trainer


def test_a_newcomer_is_tuned_alone_and_ranked_beside_a_control(arena, trainer, capsys):
    arena(flags := "--scheme sides --config mine.py --option reach=1,2")
    printed = capsys.readouterr().out
    assert "There are 14 runs" in printed and "`sides` takes place 1 of 2" in printed
    assert "agrees with its stored scores, seed by seed" in printed
    assert Counter(x.position.scheme for x in trainer.configs) == {
        "sides": 4,
        "sides(reach=2)": 4 + 3,
        "alibi": 3,
    }
    found = Standings.stored(Path("out"))
    own, columns = found.of("sides", "recall"), "spelled rate seed as_trained longer baseline edge"
    assert [[row[x] for x in columns.split()] for row in own.results] == [
        ["sides(reach=2)", 0.0087, seed, x, x / 2, 0.125, ""]
        for seed, x in enumerate([0.75, 0.76, 0.77])
    ]
    assert [len(x) for x in vars(found).values()] == [6, 16, 2]
    assert max(row["valid_longer"] for row in own.trials) == 0.75

    arena(flags)
    assert len(trainer.configs) == 14 and Standings.stored(Path("out")) == found
    with pytest.raises(InputError, match="No sweep"):  # Its report would replace the page.
        collection.find(["out"], None)
    with pytest.raises(InputError, match="is a sweep's folder"):
        arena(f"{flags} --workdir out/training")


def test_the_rate_of_a_scheme_s_own_parameters_can_be_its_option(arena, trainer):
    def factor(config):
        return config.optimizer.position_rate_factor

    trainer.scores = lambda config: scores(config) | {"valid_accuracy": factor(config) / 10}
    arena("--scheme sides --config mine.py --option rate_factor=1,5")
    own = [factor(x) for x in trainer.configs if x.position.scheme == "sides"]
    assert Counter(own) == {1: 4, 5: 4 + 3}
    assert "`sides`, at 5 times the rate" in Path("out/report.md").read_text()


def test_to_diverge_is_to_lose(arena, trainer):
    arena("--scheme sides(std=5) --config mine.py --option reach=3,1")
    text = Path("out/report.md").read_text()
    assert "1 of 3 diverged" in text and "| `sides(std=5)` |" in text
    arena("--scheme sides(std=9) --config mine.py")
    text = Path("out/report.md").read_text()
    assert "all 8 trials diverged" in text and "takes place 2 of 2" in text


def test_scores_of_an_edited_scheme_are_refused_even_if_it_was_edited_meanwhile(arena, trainer):
    def editing(config):
        Path("mine.py").write_text(SCHEME.replace("self.std *", "2 * self.std *"))
        return scores(config)

    trainer.scores = editing
    with pytest.raises(InputError, match=r"(?s)mine\.py.* has changed.*sides, seed 0.*--workdir"):
        arena(flags := "--scheme sides --config mine.py")
    assert not Path("out/report.md").exists()
    Path("mine.py").write_text(SCHEME.replace("self.std *", "3 * self.std *"))
    with pytest.raises(InputError, match=r"mine\.py.* has changed"):
        arena(f"{flags} --dry_run")


def test_a_second_command_leaves_the_first_one_s_runs_alone(arena, trainer):
    def meddling(config):
        if len(trainer.configs) == 1:
            with pytest.raises(InputError, match="Another command"):
                arena("--scheme none --config.train.steps=3")
        return scores(config)

    trainer.scores = meddling
    arena("--scheme none")
    assert {config.train.steps for config in trainer.configs} == {2}


@pytest.mark.slow
def test_real_runs_find_the_user_s_scheme_and_are_scored_and_measured(arena, monkeypatch):
    monkeypatch.setattr(contest, "ENTRANTS", {})
    monkeypatch.setattr(entrants, "TRIALS", 1)
    monkeypatch.setattr(contest, "SEEDS", (0, 1))
    monkeypatch.setattr(testing, "check_scheme", lambda scheme: None)
    arena("--afresh --scheme sides(reach=2) --config mine.py")
    runs = {finished.record(run)["seed"]: run for run in Path("out/training/runs").glob("*/")}
    found, results = Standings.stored(Path("out")), finished.results(runs[1])
    assert len(runs) == 3 and finished.record(runs[1])["position"]["scheme"] == "sides(reach=2)"
    assert found.results[1]["baseline"] == pytest.approx(results["baseline_accuracy"])
    assert found.costs[0]["time"] > 0 and found.costs[0]["mib"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scheme sides", "unknown scheme 'sides'"),
        ("--scheme sides --config mine", "Give the Python file"),
        ("--scheme sides --config mine.py --option width=1,2", "Choose from std, reach"),
        ("--scheme shaw --option clip=1,2,3", "a name and two different values"),
        ("--scheme shaw --option clip=2,2", "a name and two different values"),
        ("--scheme shaw --option =1,2", "a name and two different values"),
        ("--scheme shaw --option clip=0,-1", "In position.shaw: clip"),
        ("--scheme shaw --config.seed=3", "leave --config.seed out"),
        ("--scheme rope --config.position.rope.base=9", "options in brackets"),
        ("--scheme shaw --events sums", "flip_flop"),
        ("--scheme learned(max_length=9)", "positions|max_length"),
    ],
)
def test_a_mistake_is_refused_before_any_run(arena, monkeypatch, flags, message):
    monkeypatch.setattr(contest, "ENTRANTS", {})
    with pytest.raises(InputError, match=message):
        arena(f"--afresh {flags}")
    assert not Path("out/training/runs").exists()


@pytest.mark.parametrize("name", ["alibi", "none", "hope", "crowding"])
def test_the_user_s_scheme_may_not_have_a_name_that_an_entrant_has(arena, name):
    Path("mine.py").write_text(SCHEME.replace('"sides"', repr(name)))
    with pytest.raises(InputError, match=f"another `name`, such as 'my_{name}'"):
        arena(f"--scheme {name} --config mine.py")


def test_standings_of_another_event_are_refused(arena, monkeypatch):
    row = {"scheme": "alibi", "event": "recall", "fingerprint": "other"}
    monkeypatch.setattr(Standings, "stored", lambda: Standings([row]))
    with pytest.raises(InputError, match=r"other data or settings.*--afresh"):
        arena("--scheme shaw")


def test_a_scheme_that_breaks_a_promise_may_not_enter(arena, monkeypatch):
    monkeypatch.setattr(contest, "ENTRANTS", {})
    moves = "    keeps_offsets = True\n    def reposition(self, p, *a, **k): return 2 * p\n"
    Path("mine.py").write_text(SCHEME + moves)
    with pytest.raises(InputError, match=r"sides cannot enter.*keeps_offsets"):
        arena("--afresh --scheme sides --config mine.py")
    assert not Path("out/training/runs").exists()


def test_the_options_of_the_user_s_config_hold(arena):
    config = "def get_config():\n    return load('quickstart', {'position.sides.std': 0.5})"
    Path("mine.py").write_text(f"{SCHEME}from relpos_jax.config import load\n{config}")
    entrant = entrants.Entrant.parse("sides+log_scale(train_length={length})", "reach=1,2")
    assert entrant.candidates(contest.run_file("mine.py"), 7) == [
        "sides(std=0.5)+log_scale(train_length=7)",
        "sides(std=0.5, reach=2)+log_scale(train_length=7)",
    ]


@pytest.mark.parametrize("name", events.MEASURES)
def test_the_large_size_is_larger_and_validates_at_a_milder_shift(name):
    def lengths(config):
        data, scoring = config.data, config.evaluation
        if "problem" in data:
            return [data.train_length, data.valid_length, *data.test_lengths]
        return [data.segment_length, scoring.valid_stretch_length, scoring.stretch_length]

    small, large = (events.Event(name, size).config for size in ("small", "large"))
    training.check_config(large)
    assert all(x < y for x, y in zip(lengths(small), lengths(large), strict=True))
    assert all(a < b < c for a, b, c in map(lengths, (small, large)))
