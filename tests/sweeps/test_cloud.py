"""`relpos tpu`, with stand-ins for gcloud, the VM's Python and the bucket."""

import functools
import itertools
import json
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from relpos_jax.errors import InputError, RunError
from relpos_jax.storage import bundled, versioned
from relpos_jax.sweeps import cloud, plan
from tests.training import toy
from tests.training.stand_in import empty_bucket

TEXT = 'it\'s $(touch x) `touch x`; "é"\n& touch x #'
SWEEP = f"""
from tests.training.toy import get_config
def sweep(add):
    add({{"data.words": {TEXT!r}}}, name="text")
    add({{"data.words": "fails"}})
"""
TRAIN = """
import json, os, sys, time
print("started", flush=True)
while os.path.exists(os.environ["CLOUD"] + "/connected"):
    time.sleep(0.01)
print("trained", flush=True)
with open(os.environ["CLOUD"] + "/trained", "a") as file:
    print(json.dumps([os.environ["RELPOS_DATA_DIR"], *sys.argv[1:]]), file=file)
sys.exit("--config.data.words=fails" in sys.argv)
"""
# Like Ubuntu 24.04's, this pip installs only into a folder that it is given.
PYTHON3 = """
case "$*" in "-m pip install "*"--target "*" uv") ;; *) exit 1 ;; esac
while [ "$1" != --target ]; do shift; done
mkdir -p "$2/bin" && ln -s "$CLOUD/bin/stand-in-uv" "$2/bin/uv"
"""


@pytest.fixture
def place(tmp_path, monkeypatch):
    """A clone with a sweep file, and a PATH on which no real gcloud or pip can be found."""
    clone, programs = tmp_path / "a clone", tmp_path / "bin"
    (clone / "experiments").mkdir(parents=True)
    (clone / "experiments/train.py").write_text(TRAIN)
    (clone / "my sweep.py").write_text(SWEEP)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Add a sweep"]):
        subprocess.run(["git", *words], cwd=clone, check=True, capture_output=True)
    programs.mkdir()
    for name in ("git", "sh", "env", "flock", "mkdir", "ln", "rm", "nohup", "tail", "cat"):
        (programs / name).symlink_to(shutil.which(name))
    scripts = {
        "gcloud": f"exec '{sys.executable}' -IS '{Path(__file__).with_name('gcloud.py')}' \"$@\"",
        "python3": PYTHON3,
        "stand-in-uv": f"mkdir -p .venv/bin && ln -sf '{sys.executable}' .venv/bin/python",
    }
    for name, line in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{line}\n")
        (programs / name).chmod(0o755)
    (tmp_path / "faults").touch()
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("CLOUD", str(tmp_path))
    # No pause takes time, but an hour passes between two looks at the clock.
    clock = types.SimpleNamespace(sleep=lambda _: None, monotonic=itertools.count(0, 3600).__next__)
    monkeypatch.setattr(cloud, "time", clock)
    monkeypatch.setattr(cloud.tempfile, "tempdir", str(tmp_path))
    bucket = empty_bucket()

    def launch(*flags):
        words = ["--name=mine", "--zone=z", "--accelerator=v5litepod-16", "--runtime=r"]
        words += [f"--config={clone / 'my sweep.py'}", f"--workdir={bucket}/{TEXT[:12]}"]
        monkeypatch.setattr(sys, "argv", ["tpu", *words, "--data_dir=gs://$HOME", *flags])
        runpy.run_path(str(bundled.files("experiments")["tpu"]))["main"]()

    return types.SimpleNamespace(
        launch=launch, folder=tmp_path, clone=clone, workdir=bucket / TEXT[:12]
    )


def calls(place):
    return (place.folder / "calls").read_text().strip()


def assert_first_run_arrived_as_text(place, name):
    first = json.loads((place.folder / "trained").read_text().split("\n")[0])
    assert first == [
        "gs://$HOME",
        "--distributed",
        "--config=my sweep.py",
        f"--workdir={place.workdir}/runs/{name}",
        f"--hash={name}",
        f"--config.data.words={TEXT}",
        "--config.seed=0",
    ]


def first_run(place):
    return plan.expand(str(place.clone / "my sweep.py"), {}, None).variants[0].runs["0"]


def test_a_preempted_slice_is_replaced_a_failed_run_reported_and_the_slice_deleted(place):
    (place.folder / "faults").write_text("ssh experiments.train\ncreate --spot\nssh clone")
    with pytest.raises(RunError, match=r"(?s)1 of 2 runs failed.*data.words=fails"):
        place.launch("--spot")
    lost_in_training, no_capacity, lost_in_setup = "ssh delete", "create", "create scp ssh delete"
    rent = "create scp ssh"
    assert calls(place) == (
        f"{rent} {lost_in_training} {no_capacity} {lost_in_setup} {rent} ssh ssh delete"
    )
    [sweep] = plan.Sweep.stored(place.workdir)
    assert_first_run_arrived_as_text(place, sweep.variants[0].runs["0"])


def test_a_tuned_sweep_rents_nothing(place, monkeypatch):
    def define(add):
        add({}, tune={"optimizer.learning_rate": [0.1, 0.2]})

    monkeypatch.setattr(plan, "expand", functools.partial(plan.expand, define=define))
    with pytest.raises(InputError, match="'base' has tune"):
        place.launch()
    assert not (place.folder / "calls").exists()


def test_a_dropped_connection_neither_stops_a_run_nor_starts_it_again(place, capfd):
    (place.folder / "faults").write_text("ssh experiments.train: drop\nssh words=fails: drop")
    with pytest.raises(RunError, match=r"(?s)1 of 2 runs failed.*data.words=fails"):
        place.launch()
    assert not (place.folder / "faults").read_text()
    assert len((place.folder / "trained").read_text().splitlines()) == 2
    assert capfd.readouterr().out.count("trained") == 2


def test_a_maintenance_is_waited_out_and_one_that_lasts_ends_the_slice(place):
    faults = ["ssh clone: maintenance 1", "ssh experiments.train: maintenance 2"]
    (place.folder / "faults").write_text("\n".join([*faults, "ssh words=fails: maintenance 9"]))
    with pytest.raises(RunError, match="mine is UNHEALTHY_MAINTENANCE"):
        place.launch()
    assert calls(place) == "create scp ssh scp ssh ssh ssh ssh delete"
    assert_first_run_arrived_as_text(place, first_run(place))


def test_a_dry_run_touches_nothing_and_prints_a_script_that_works(place, capsys):
    place.launch("--dry_run", "--shard=0/2")
    assert not (place.folder / "calls").exists() and not place.workdir.exists()
    subprocess.run(["sh", "-e"], input=capsys.readouterr().out.encode(), check=True)
    assert calls(place) == "create scp ssh ssh delete"
    assert_first_run_arrived_as_text(place, first_run(place))


def test_nothing_is_rented_for_finished_runs(place, capsys):
    folder = place.workdir / "runs" / first_run(place)
    versioned.write(folder / "config.json", toy.configure({"data.words": TEXT}).to_dict())
    versioned.write(folder / "results.json", {})
    place.launch("--shard=0/2")
    assert "All 1 runs" in capsys.readouterr().out and not (place.folder / "calls").exists()


def test_a_lost_slice_that_is_not_spot_is_deleted_and_not_replaced(place):
    (place.folder / "faults").write_text("ssh clone")
    with pytest.raises(RunError, match="mine is PREEMPTED"):
        place.launch()
    assert calls(place) == "create scp ssh delete"


def test_mistakes_are_refused_before_anything_is_rented_or_deleted(place):
    (place.folder / "state").write_text("READY")
    for flag, message in [
        ("--spot", "A TPU named mine exists"),
        ("--name=--all", "--name is '--all'"),
        ("--workdir=runs", "starts with gs://"),
        ("--config.model.featurs=8", "no field model.featurs"),
    ]:
        with pytest.raises(InputError, match=message):
            place.launch(flag)
    (place.clone / "new.py").touch()
    with pytest.raises(InputError, match=r"(?s)Only commits.*new\.py"):
        place.launch()
    shallow = place.folder / "shallow"
    subprocess.run(["git", "clone", "-q", "--depth=1", place.clone.as_uri(), shallow], check=True)
    with pytest.raises(InputError, match="git fetch --unshallow"):
        place.launch(f"--config={shallow / 'my sweep.py'}")
    assert not (place.folder / "calls").exists()
