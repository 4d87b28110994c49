"""A run with a user's scheme opens in another process, and runs code only with consent."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import relpos_jax as rp
from relpos_jax import config as configs
from relpos_jax import pretrained, training
from relpos_jax.runs import code, neighbours
from relpos_jax.schemes import SCHEMES
from relpos_jax.tasks import TASKS, find
from relpos_jax.training import evaluation
from tests.releases import archives
from tests.training import with_files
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
        lambda **trust: training.open_run("run", **trust).model.arch.position,
        lambda **trust: pretrained.load("run", **trust).arch.position,
        lambda **trust: evaluation.evaluate("run", **trust).model.arch.position,
        lambda **trust: rp.schemes.from_config(configs.load("run/config.json", **trust).position),
    ):
        forget()
        with pytest.raises(rp.InputError, match=r"stretching\.py.*--trust_code"):
            way()
        assert repr(way(trust_code=True)) == repr(position) and position.parts[1].factor == 2
    forget()
    command("evaluate", "--workdir=run", "--config=code/mine.py", "--output=scores.json")
    forget()
    command("export", "--model=run", "--config=code/stretching.py", "--output=exported")
    assert Path("exported/relpos.safetensors").exists()
    forget()
    flags = ("--config.train.init_from=run", "--config.position.scheme=shaw", "--trust_code")
    command("train", "--config=run/config.json", "--workdir=second", *flags)
    assert json.loads(Path("second/config.json").read_text())[code.KEY] == {}


def record_of(config):
    configs.load(config)
    sources = code.of([SCHEMES["stretch"](), rp.Shaw()])
    forget()
    return sources


def load(sources):
    with code.trusting(True):
        code.load_schemes({"scheme": "shaw+stretch"}, sources)


def test_a_config_file_that_has_moved_is_asked_for_and_found_on_the_path(monkeypatch):
    Path("code/stretching.py").write_text(SCHEME + CONFIG)
    record = record_of("code/stretching.py")
    load(record)
    assert SCHEMES["stretch"]().factor == 7
    other = {"stretch": {"module": None, "file": "other.py"}}
    with pytest.raises(rp.InputError, match="another run has brought that name"):
        load(other)
    forget()
    shutil.move("code", "moved")
    with pytest.raises(rp.InputError, match=r"code/stretching\.py.*put its folder on PYTHONPATH"):
        load(record)
    monkeypatch.syspath_prepend("moved")
    load(record)
    assert SCHEMES["stretch"]().factor == 7


def test_a_main_script_is_never_run_again():
    Path("script.py").write_text("raise SystemExit('ran')")
    script = {"__name__": "__main__", "__file__": "script.py"}
    exec(SCHEME, script)
    record = code.of([script["Stretch"]()])
    load(record)
    forget()
    with pytest.raises(rp.InputError, match=r"from a main script.*Register it before"):
        load(record)


@pytest.mark.parametrize(
    ("run", "changes", "opens"),
    [
        ("language_model", {}, True),
        ("language_model", {"position": {"scheme": "stretch"}}, False),
        ("language_model", {"task": "theirs:Task"}, False),
        ("algorithmic", {"data": {"extra_tests": "copy, theirs:problem"}}, False),
        ("algorithmic", {"task": TASKS["algorithmic"], "data": {"problem": "theirs:f"}}, False),
    ],
)
def test_a_strangers_run_executes_nothing(run, changes, opens, monkeypatch):
    archives.unpack("release_2")
    Path("theirs.py").write_text("open('executed', 'w')")
    monkeypatch.syspath_prepend(".")
    find(run)  # Its module may be imported, as by an earlier run of a sweep.
    file = Path(f"runs/{run}/config.json")
    record = json.loads(file.read_text())
    record |= {name: record[name] | x if name != "task" else x for name, x in changes.items()}
    record[code.KEY] = {"stretch": {"module": None, "file": "theirs.py"}}
    file.write_text(json.dumps(record))
    ways = [lambda: configs.load(str(file))]
    ways += [lambda: pretrained.load(file.parent)] * (run == "language_model")
    for way in ways if opens else [*ways, lambda: evaluation.evaluate(file.parent)]:
        with (
            contextlib.nullcontext() if opens else pytest.raises(rp.InputError, match="trust_code")
        ):
            way()
    command("report", f"--workdir={file.parent}", "--output=out", "--metric=steps")
    is_unasked = changes.get("task") == "theirs:Task"
    assert ("was not asked" in Path("out/report.md").read_text()) == is_unasked
    assert not Path("executed").exists()


def test_a_report_needs_no_task_of_the_users(monkeypatch):
    with_files.write_files()
    loss = training.train(with_files.configure(steps=1), "run").results["test_loss"]
    monkeypatch.delitem(sys.modules, with_files.__name__)
    command("report", "--workdir=run", "--output=out")
    assert f"{loss:.2f}" in Path("out/report.md").read_text()
    assert with_files.__name__ not in sys.modules
