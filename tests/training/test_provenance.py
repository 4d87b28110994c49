"""A run knows what it was made from, and never loses a finished model."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from relpos_jax import config as configs
from relpos_jax.errors import InputError
from relpos_jax.runs import provenance
from relpos_jax.schemes import Shaw
from relpos_jax.training import open_run, train
from tests.training import toy, with_files
from tests.training.with_files import WithFiles, configure, contents


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("original"))
        with_files.write_files()
        return folder, train(configure(select="best"), "run")


@pytest.fixture
def first(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original[0], tmp_path / "copy"))
    return original[1]


def longer():
    return train(configure(select="best", steps=12), "run")


@pytest.mark.parametrize("split", ["train", "valid"])
def test_a_run_is_not_continued_on_other_data(first, split):
    Path(f"{split}.txt").write_text("3")
    before = contents("run")
    with pytest.raises(InputError, match=rf"data \({split}\.txt\) has changed"):
        longer()
    assert contents("run") == before


def test_other_test_data_makes_the_scores_stale_until_the_run_goes_on(first, caplog):
    assert train(first.config, "run").results == first.results and "stale" not in caplog.text
    Path("test.txt").write_text("3")
    assert train(first.config, "run").results == first.results
    assert "stale: the test data (test.txt) has changed" in caplog.text
    old, new = (run.results["made_from"] for run in (first, longer()))
    assert [part for part in new if new[part] != old[part]] == ["test"]


def test_code_that_changed_within_a_run_is_stated_beside_its_scores(first, monkeypatch):
    assert "versions" not in first.summary()
    mended = {"file": "mine.py", "sha256": "0"}
    monkeypatch.setattr(provenance, "of_code", lambda kind: mended if kind is WithFiles else None)
    monkeypatch.setattr(provenance, "package", lambda: mended)
    said = "several versions of the code of the task (mine.py) and the package's source"
    assert said in longer().summary()


def test_final_parameters_are_not_overwritten(first):
    shutil.rmtree("run/checkpoints")
    Path("run/results.json").unlink()
    before = contents("run")
    with pytest.raises(InputError, match=r"holds a trained model.*train\.init_from"):
        train(first.config, "run")
    assert contents("run") == before
    rescued = train(configure({"optimizer.learning_rate": 0}, init_from="run", steps=1), "new")
    toy.assert_same(rescued.params, first.params)


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("another")])
def test_weights_are_tied_to_their_vocabulary(first, change):
    change(Path("run/vocabulary"))
    for attempt in (
        longer,
        lambda: open_run("run"),
        lambda: train(configure(init_from="run"), "new"),
    ):
        with pytest.raises(InputError, match="not the file that the run's weights were trained"):
            attempt()


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_a_finished_model_serves_until_it_is_replaced(first, monkeypatch, stage):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(WithFiles, stage, interrupt)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                longer()
    served = open_run("run")
    assert (served.results, served.config.train.steps) == (first.results, 10)
    toy.assert_same(served.params, first.params)
    assert longer().results == open_run("run").results != first.results
    assert not Path("run/previous_model").exists()


@pytest.mark.parametrize(
    "kept", [0, 40, ["format_version"], ["format_version", "steps", "selected"]]
)
def test_damaged_results_come_with_a_remedy_that_works(first, kept):
    path = Path("run/results.json")
    whole = path.read_text()
    path.write_text(
        whole[:kept] if type(kept) is int else json.dumps({x: first.results[x] for x in kept})
    )
    for attempt in (lambda: open_run("run"), lambda: train(first.config, "run")):
        with pytest.raises(InputError, match=r"results\.json .*Delete it and train again"):
            attempt()
    path.unlink()
    assert train(first.config, "run").results == first.results


def test_a_runs_own_record_is_a_config(first):
    assert configs.load("run/config.json").to_dict() == first.config.to_dict()
    assert configs.load("run/config.json", {"position.shaw.clip": "2,1"}).position.shaw.clip == (
        2,
        1,
    )
    with_files.command("train", "--config=run/config.json", "--workdir=again")
    toy.assert_same(open_run("again").params, first.params)


def test_start_from_with_a_new_vocabulary_is_pointed_out(first, monkeypatch, caplog):
    monkeypatch.setattr(WithFiles, "start_from", lambda *_: first.params, raising=False)
    train(first.config, "new")
    assert "To keep its vocabulary, set train.init_from" in caplog.text


SCHEME = """
import dataclasses
import helping
from relpos_jax import schemes

@schemes.register
@dataclasses.dataclass(frozen=True)
class Mine(schemes.Scheme):
    name = "mine"
    def reposition(self, x, *_):
        return 2 * helping.twice(x)  # A comment.
"""


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [("2 *", "3 *", True), ("x + x", "x - x", True), ("A comment", "Another", False)],
)
def test_own_code_is_known_by_its_file_and_those_it_imports(
    tmp_path, monkeypatch, old, new, changes
):
    def digest(edit):
        (tmp_path / "further.py").write_text(edit("def twice(x): return x + x"))
        (tmp_path / "helping.py").write_text("from further import *")
        (tmp_path / "mine.py").write_text(edit(SCHEME))
        return provenance.of_code(runpy.run_path(str(tmp_path / "mine.py"))["Mine"])

    monkeypatch.syspath_prepend(tmp_path)
    before, after = digest(str), digest(lambda text: text.replace(old, new))
    del sys.modules["helping"], sys.modules["further"]
    assert before["file"] == "mine.py" and (before != after) == changes
    assert provenance.of_code(Shaw) is None


def test_a_script_that_is_run_as_a_module_is_hashed_with_its_package(tmp_path, monkeypatch):
    (tmp_path / "lab/scripts").mkdir(parents=True)
    (tmp_path / "lab/scripts/go.py").write_text(
        "from relpos_jax.runs import provenance\nfrom .. import helping\n"
        "class Mine: ...\nfound = provenance.of_code(Mine)"
    )

    def digest(text):
        (tmp_path / "lab/helping.py").write_text(text)
        return runpy.run_module("lab.scripts.go", run_name="__main__", alter_sys=True)["found"]

    monkeypatch.syspath_prepend(tmp_path)
    assert digest("x = 1") != digest("x = 2")
    del sys.modules["lab"], sys.modules["lab.scripts"], sys.modules["lab.helping"]


def test_the_package_is_known_by_its_source_wherever_it_lies(tmp_path):
    copy = shutil.copytree(
        Path(provenance.__file__).parents[1],
        tmp_path / "relpos_jax",
        ignore=shutil.ignore_patterns("__pycache__"),
    )

    def hashed():
        return runpy.run_path(str(copy / "runs/provenance.py"))["package"]()

    assert hashed() == provenance.package()
    with (copy / "schemes/alibi.py").open("a") as file:
        file.write("SLOPE = 2\n")
    assert hashed() != provenance.package()
