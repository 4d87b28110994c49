"""A run with a user's scheme opens in a process that has not registered it."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import relpos_jax as rp
from relpos_jax import config as configs
from relpos_jax import pretrained, training
from relpos_jax.schemes import SCHEMES, modules
from relpos_jax.storage import neighbours
from relpos_jax.training import evaluation
from tests.training.with_files import command

SCHEME = """
import dataclasses
import relpos_jax as rp

@rp.schemes.register
@dataclasses.dataclass(frozen=True)
class Stretch(rp.Scheme):
    name = "stretch"
    factor: int = 7
    def reposition(self, positions, segment_ids, keys):
        return self.factor * positions
"""
CONFIG = """
from pathlib import Path
from tests.tasks.language_model import toy

def get_config():
    changes = {"position.scheme": "shaw+stretch", "position.stretch.factor": 2, "train.steps": 2}
    return toy.configure(Path.cwd(), **changes)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(neighbours, "_folders", [])
    Path("code").mkdir()
    yield
    forget()


def forget():
    SCHEMES.pop("stretch", None)
    sys.modules.pop("stretching", None)
    sys.path[:] = [x for x in sys.path if x not in neighbours._folders]


@pytest.mark.slow
def test_every_way_into_a_run_imports_its_scheme():
    Path("code/stretching.py").write_text(SCHEME)
    Path("code/mine.py").write_text("import stretching\n" + CONFIG)
    run = training.train(configs.load("code/mine.py"), "run")
    position = run.model.arch.position
    for way in (
        lambda: training.open_run("run").model.arch.position,
        lambda: pretrained.load("run").arch.position,
        lambda: evaluation.evaluate("run").model.arch.position,
        lambda: rp.schemes.from_config(configs.load("run/config.json").position.to_dict()),
    ):
        forget()
        assert repr(way()) == repr(position) and position.parts[1].factor == 2
    forget()
    flags = ("--config.train.init_from=run", "--config.position.scheme=shaw")
    command("train", "--config=run/config.json", "--workdir=second", *flags)
    assert json.loads(Path("second/config.json").read_text())[modules.KEY] == {}


def record_of(config):
    configs.load(config)
    record = {modules.KEY: modules.of([SCHEMES["stretch"](), rp.Shaw()])}
    forget()
    return record


def test_a_config_file_that_has_moved_is_asked_for_and_found_on_the_path(monkeypatch):
    Path("code/stretching.py").write_text(SCHEME + CONFIG)
    record = record_of("code/stretching.py")
    modules.load(record)
    assert SCHEMES["stretch"]().factor == 7
    other = {modules.KEY: {"stretch": {"module": None, "file": "other.py"}}}
    with pytest.raises(rp.InputError, match="another run has brought that name"):
        modules.load(other)
    forget()
    shutil.move("code", "moved")
    with pytest.raises(rp.InputError, match=r"code/stretching\.py.*put its folder on PYTHONPATH"):
        modules.load(record)
    monkeypatch.syspath_prepend("moved")
    modules.load(record)
    assert SCHEMES["stretch"]().factor == 7


def test_a_main_script_is_never_run_again():
    Path("script.py").write_text("raise SystemExit('ran')")
    script = {"__name__": "__main__", "__file__": "script.py"}
    exec(SCHEME, script)
    record = {modules.KEY: modules.of([script["Stretch"]()])}
    modules.load(record)
    forget()
    with pytest.raises(rp.InputError, match=r"defined in a main script.*move it to a module"):
        modules.load(record)
