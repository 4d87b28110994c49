import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_every_dependency_is_pinned_within_its_range():
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.txt").read_text(), re.M))
    for wanted in map(
        Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["test"]
    ):
        assert pins[canonicalize_name(wanted.name)] in wanted.specifier, wanted


def test_every_dependency_has_a_lower_bound_for_ci_to_try():
    for wanted in map(Requirement, PROJECT["dependencies"]):
        assert any(bound.operator == ">=" for bound in wanted.specifier), wanted


def test_the_bounds_admit_colabs_packages():
    colab = {
        "filelock": "3.32",
        "huggingface-hub": "1.27",
        "numpy": "2.1",
        "scipy": "1.16",
        "tokenizers": "0.22",
    }
    ranges = {x.name: x.specifier for x in map(Requirement, PROJECT["dependencies"])}
    assert not [name for name, version in colab.items() if version not in ranges[name]]


@pytest.mark.slow
def test_the_wheel_adds_one_package_and_trains_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", site, ROOT], check=True)
    assert {path.name for path in site.iterdir() if not path.suffix} == {"relpos_jax", "bin"}
    assert (site / "relpos_jax/py.typed").exists()

    def relpos(*words, stdin=""):
        environment = os.environ | {"PYTHONPATH": str(site), "JAX_NUM_CPU_DEVICES": "1"}
        options = {"cwd": tmp_path, "env": environment, "input": stdin, "text": True}
        return subprocess.check_output([site / "bin/relpos", *words], **options)

    less = "train.steps=2 model.num_layers=1 model.features=8 data.buckets=1 decode.length_extra=2"
    flags = [f"--config.{setting}" for setting in less.split()]
    assert "BLEU" in relpos("train", "--config", "quickstart", "--workdir", "run", *flags)
    assert relpos("translate", "--workdir", "run", stdin="jump\nrun\n").count("\n") == 2
