import runpy
import sys
from pathlib import Path

import pytest

from relpos_jax import training
from relpos_jax.errors import InputError
from relpos_jax.runs import finished
from relpos_jax.schemes.table import SCHEMES
from relpos_jax.storage import bundled
from relpos_jax.studies.arena import contest, entrants, events
from relpos_jax.studies.arena.standings import Standings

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
        monkeypatch.setattr(sys, "argv", f"arena --workdir out --events recall {flags}".split())
        main()

    yield run
    SCHEMES.pop("sides", None)


@pytest.mark.slow
def test_a_newcomer_is_tuned_alone_and_ranked_beside_a_control(arena, monkeypatch, capsys):
    monkeypatch.setattr(contest, "ENTRANTS", {"alibi": entrants.ENTRANTS["alibi"]})
    monkeypatch.setattr(contest, "SEEDS", (0, 1))
    monkeypatch.setattr(entrants, "TRIALS", 2)
    arena("--afresh --jobs 1")
    stored = Standings.stored(Path("out"))
    monkeypatch.setattr(Standings, "stored", lambda: stored)
    arena(flags := "--scheme sides --config mine.py --option reach=1,2")
    printed = capsys.readouterr().out
    assert "There are 6 runs" in printed and "`sides` takes place" in printed
    assert "agrees with its stored scores" in printed
    runs = {run: finished.record(run) for run in Path("out/runs").iterdir() if run.is_dir()}
    finals = {x["seed"]: run for run, x in runs.items() if "sides" in x["position"]["scheme"]}
    with open("out/results.csv") as file:
        *_, last = (line.split(",") for line in file)
    scores = finished.results(finals[1])
    assert len(runs) == 8 and last[:3] == ["sides", "recall", runs[finals[1]]["position"]["scheme"]]
    assert list(map(float, last[4:7])) == [1, scores["seen_accuracy"], scores["unseen_accuracy"]]
    assert Path("out/costs.csv").read_text().count("recall") == 2

    Path("mine.py").write_text(SCHEME.replace("self.std *", "2 * self.std *"))
    with pytest.raises(InputError, match=r"mine\.py.* has changed\. Use another --workdir"):
        arena(flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scheme sides", "unknown scheme 'sides'"),
        ("--scheme sides --config mine", "Give the Python file"),
        ("--scheme sides --config mine.py --option width=1,2", "Choose from std, reach"),
        ("--scheme shaw --option clip=1,2,3", "a name and two values"),
        ("--scheme shaw --option clip=0,-1", "clip"),
        ("--scheme shaw --events sums", "flip_flop"),
        ("--scheme learned(max_length=9)", "positions|max_length"),
    ],
)
def test_a_mistake_is_refused_before_any_run(arena, monkeypatch, flags, message):
    monkeypatch.setattr(contest, "ENTRANTS", {})
    with pytest.raises(InputError, match=message):
        arena(f"--afresh {flags}")
    assert not Path("out/runs").exists()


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
    assert not Path("out/runs").exists()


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

    small, large = (events.Event(name, size).config for size in events.SIZES)
    training.check_config(large)
    assert all(x < y for x, y in zip(lengths(small), lengths(large), strict=True))
    assert all(a < b < c for a, b, c in map(lengths, (small, large)))
