"""The parts of the manual that are not plain pages. Both need docs/site/requirements.txt."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import ROOT

pytestmark = pytest.mark.slow


def test_the_reference_is_that_of_todays_docstrings():
    pytest.importorskip("griffe")
    # In a process of its own, since other tests register schemes.
    code = "from docs.site.reference import *\nfor path, text in pages().items():\n"
    code += "    assert (ROOT / path).read_text() == text, f'{path} is old: run `make reference`'"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_tutorial_runs_and_draws_its_pictures(tmp_path, monkeypatch):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    stored = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    fresh, steps = copy.deepcopy(stored), '"train.steps": 1500'
    # The notebook asserts nothing of its sweep's scores, so those runs need not learn.
    (sweep,) = (cell for cell in fresh.cells if steps in cell.source)
    less = '"train.steps": 2, "optimizer.warmup_steps": 1, "data.train_examples": 100'
    less += ', "data.valid_examples": 30, "data.test_examples": 30, "model.num_layers": 1'
    sweep.source = sweep.source.replace(steps, less)
    fresh = nbclient.execute(fresh, cwd=str(tmp_path))
    for notebook in (stored, fresh):
        outputs = [x for cell in notebook.cells for x in cell.get("outputs", [])]
        assert sum("image/png" in x.get("data", {}) for x in outputs) == 3
