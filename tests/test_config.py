import copy
import sys

import pytest

from relpos_jax import config, training
from relpos_jax.errors import InputError
from relpos_jax.runs import neighbours
from relpos_jax.storage import bundled

FILE = """\
from relpos_jax.config import defaults
def get_config():
    config = defaults()
    config.data = dict(name="x", sizes=(1, 2), limit=None)
    {}
    return config
"""


@pytest.fixture
def load(tmp_path):
    def load(overrides=None, line=""):
        (tmp_path / "my config.py").write_text(FILE.format(line))
        return config.load(str(tmp_path / "my config.py"), overrides)

    return load


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("seed", "7", 7),
        ("optimizer.learning_rate", "1", 1.0),
        ("optimizer.learning_rate", "3e-4", 3e-4),
        ("position.scheme", "none", "none"),
        ("position.shaw.keys", "false", False),
        ("position.shaw.per_head", "True", True),
        ("position.shaw.clip", "0", 0),
        ("position.shaw.clip", "(8, 4)", (8, 4)),
        ("position.shaw.clip", "[8,4]", [8, 4]),
        ("data.name", "007", "007"),
        ("data.sizes", "[3,4]", (3, 4)),
        ("data.sizes", "3", (3,)),
        ("data.limit", "12", 12),
        ("data.limit", "some/path", "some/path"),
    ],
)
def test_text_takes_the_type_of_its_field(load, name, text, value):
    actual = load({name: text})[name]
    assert (actual, type(actual)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.stpes", "1", r"no field train\.stpes\. Did you mean train\.steps"),
        ("position.shaw", "1", r"Did you mean position\.shaw\.clip"),
        ("seed.x", "1", "no field seed.x"),
        ("train.steps", "0.5", "train.steps takes a value of type int"),
        ("train.steps", "None", "type int"),
        ("position.shaw.keys", "no", "type bool"),
        ("position.shaw.keys", "None", "type bool"),
        ("data.sizes", "abc", "type tuple"),
    ],
)
def test_a_bad_override_is_named(load, name, text, message):
    with pytest.raises(InputError, match=message):
        load({name: text})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.train.stpes = 1", "line 5: .*stpes"),
        ("config.trian.steps = 1", "line 5: .*trian"),
        ("config.position.shaw.update(clpi=1)", "line 5: .*clpi"),
        ("config.train.steps = 'many'", "line 5: .*steps"),
        ("config = (", "not valid Python"),
        ("return None", "get_config.* must return a ConfigDict"),
    ],
)
def test_a_mistake_in_a_file_is_named(load, line, message):
    with pytest.raises(InputError, match=message):
        load(line=line)


def test_a_loaded_config_is_locked_and_shares_nothing(load):
    loaded = load({"position.shaw.clip": "2"})
    with pytest.raises(AttributeError):
        loaded.data.nmae = "y"
    assert config.defaults().position.shaw.clip == 16


def test_a_missing_file_lists_the_bundled_configs():
    with pytest.raises(InputError, match=r"no config file absent\.py.*quickstart"):
        config.load("absent.py")


@pytest.mark.parametrize("name", bundled.files("configs"))
def test_bundled_configs_load_by_name_and_are_valid(name):
    loaded = config.load(name, {"seed": "5"})
    training.check_config(loaded)
    assert loaded.seed == 5


def test_an_option_of_a_scheme_that_is_not_used_is_refused(tmp_path):
    base = "from relpos_jax.config import load\ndef get_config():\n    config = load('ud_ewt')\n"
    (tmp_path / "idle.py").write_text(base + "    config.position.rope.base = 9\n    return config")
    by_hand = config.load("quickstart")
    by_hand.position.rope.factor = 4
    config.load("quickstart", {"position.scheme": "rope", "position.rope.factor": "4"})
    fresh = config.defaults()
    fresh.position.rope.factor = 4.0
    for idle in (
        by_hand,
        copy.deepcopy(by_hand),
        fresh,
        config.load("quickstart", {"position.scheme": "rope(base=8)", "position.rope.base": "9"}),
        config.load("quickstart", {"position.rope.factor": "4"}),
        config.load("ud_ewt", {"position.scheme": "t5", "position.shaw.clip": "3"}),
        config.load(str(tmp_path / "idle.py")),
    ):
        with pytest.raises(InputError, match=r"position\.(rope|shaw)\.\w+ is .* does not use"):
            training.check_config(idle)
    # What a file has set for its own scheme may stay behind.
    copied = copy.deepcopy(config.load("ud_ewt"))
    copied.position.scheme = "t5"
    training.check_config(copied)
    (tmp_path / "swapped.py").write_text(
        base + "    config.position.scheme = 't5'\n    return config"
    )
    training.check_config(config.load(str(tmp_path / "swapped.py"), {"position.scheme": "rope"}))


def test_a_config_imports_its_own_neighbour(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(neighbours, "_folders", [])
    script = "from relpos_jax import config\nimport next_door\n"
    script += "def get_config(): return config.load('quickstart', {'seed': next_door.SEED})"
    for seed in (3, 4):
        (folder := tmp_path / str(seed)).mkdir()
        (folder / "next_door.py").write_text(f"SEED = {seed}")
        (folder / "mine.py").write_text(script)
    assert config.load(str(tmp_path / "3/mine.py")).seed == 3
    with pytest.raises(InputError, match=r"3/next_door\.py, which would stand in for"):
        config.load(str(tmp_path / "4/mine.py"))
    del sys.modules["next_door"]
    (tmp_path / "lost.py").write_text("import no_such_neighbour")
    with pytest.raises(InputError, match=r"no_such_neighbour.*put it beside"):
        config.load(str(tmp_path / "lost.py"))
