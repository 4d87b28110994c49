"""What a sweep's processes are given. A script stands in for the train command where it can."""

import json
import os
import platform
import runpy
import signal
import subprocess
import sys
import time

import pytest

from relpos_jax.errors import InputError
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import bundled
from relpos_jax.studies import outcomes
from relpos_jax.sweeps import launch, plan, schedule, slots
from relpos_jax.training import train
from tests.training import toy

SWEEP = """
from tests.training import toy
def get_config():
    return toy.configure(steps=1)
def sweep(add):
    add({})
"""
TWO_CHIPS = """
import types
def default_backend(): return "tpu"
def local_devices(): return [types.SimpleNamespace(id=i, coords=(i, 0, 0)) for i in range(2)]
"""
# No job ends before both have begun, so they cannot have had the same slot in turn.
MEET = """
import json, os, pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
folder.mkdir()
while len(list(folder.parent.glob("*/"))) < 2:
    time.sleep(0.01)
print(json.dumps([os.environ["TPU_VISIBLE_CHIPS"], sorted(os.sched_getaffinity(0))]))
"""
# XLA asks for its buffers from threads, any of which may be given an arena that existed earlier.
PAGE_FAULTS = """
import resource, threading
from relpos_jax import cli

def count():
    bytearray(2**27)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    bytearray(2**27)
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

def main():
    for _ in range(4):
        thread = threading.Thread(target=count)
        thread.start()
        thread.join()

cli.run(main)
"""


def jobs_that_run(script, folder, monkeypatch, count):
    (folder / "train.py").write_text(script)
    monkeypatch.setattr(bundled, "files", lambda kind: {"train": folder / "train.py"})
    folders = [folder / "runs" / str(index) for index in range(count)]
    return [launch.Job("a job", own, (str(own),)) for own in folders]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux assigns cores")
def test_jobs_side_by_side_see_only_their_own_chip_and_cores(tmp_path, monkeypatch):
    (tmp_path / "jax.py").write_text(TWO_CHIPS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "2,3")
    cores, jobs = sorted(os.sched_getaffinity(0)), jobs_that_run(MEET, tmp_path, monkeypatch, 2)
    assert launch.run(jobs, slots.of_this_machine(2)) == []
    first, second = sorted(json.loads(job.log.read_text()) for job in jobs)
    assert (first[0], second[0]) == ("2", "3")
    assert first[1] + second[1] == cores or len(cores) == 1
    assert sorted(os.sched_getaffinity(0)) == cores


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_every_thread_of_a_job_reuses_freed_memory(tmp_path, monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    jobs = jobs_that_run(PAGE_FAULTS, tmp_path, monkeypatch, 1)
    assert launch.run(jobs, [slots.Slot()]) == []
    assert max(map(int, jobs[0].log.read_text().split())) < 100


def test_a_killed_job_is_reported_with_its_signal(tmp_path, monkeypatch):
    script = "import os; print('step 1', flush=True); os.kill(os.getpid(), 9)"
    jobs = jobs_that_run(script, tmp_path, monkeypatch, 1)
    assert launch.run(jobs, [slots.Slot()]) == jobs
    assert jobs[0].failure.startswith("Killed by signal 9")


def test_a_run_that_is_not_the_planned_one_is_neither_trained_nor_reported(tmp_path, monkeypatch):
    (file := tmp_path / "mine.py").write_text(SWEEP)
    sweep = plan.expand(str(file), {}, None)
    [job] = schedule.Schedule([sweep], tmp_path).jobs
    monkeypatch.setattr(sys, "argv", ["train", *job.flags])
    command = runpy.run_path(str(bundled.files("experiments")["train"]))["main"]

    def reported_steps():
        [arm] = outcomes.groups(sweep, tmp_path)[""]
        return arm.values("steps")

    file.write_text(SWEEP.replace("steps=1", "steps=2"))
    with pytest.raises(InputError, match="no longer gives the config"):
        command()
    assert job.state == "new"

    file.write_text(SWEEP)
    command()
    (job.folder / "results.json").unlink()
    train(toy.configure(steps=1, log_every=7), job.folder)
    assert reported_steps() == [1]

    train(toy.configure(steps=2), job.folder)
    with pytest.raises(InputError, match=r"continued with train\.steps 1 -> 2"):
        reported_steps()


STAYS = """
import pathlib, signal, sys, time
folder = pathlib.Path(sys.argv[1])
signal.signal(signal.SIGTERM, lambda *_: sys.exit((folder / "saved").touch()))
folder.mkdir()
time.sleep(120)
"""
LAUNCHES = """
import pathlib, sys
from relpos_jax.storage import bundled
from relpos_jax.sweeps import launch, slots
bundled.files = lambda kind: {"train": "train.py"}
folders = [pathlib.Path("runs", name) for name in "ab"]
launch.run([launch.Job("", x, (str(x),)) for x in folders], [slots.Slot()] * 2)
"""


def test_the_trainers_of_a_killed_sweep_save_and_stop(tmp_path):
    def wait_for(pattern):
        deadline = time.monotonic() + 100
        while len(list(tmp_path.glob(pattern))) < 2:
            assert time.monotonic() < deadline and (sweep.poll() is None or "saved" in pattern)
            time.sleep(0.05)

    (tmp_path / "train.py").write_text(STAYS)
    with subprocess.Popen([sys.executable, "-c", LAUNCHES], cwd=tmp_path) as sweep:
        try:
            wait_for("runs/*/")
        finally:
            sweep.kill()
    wait_for("runs/*/saved")
    assert sweep.returncode == -signal.SIGKILL


def test_a_trainer_that_is_still_there_is_named(tmp_path, monkeypatch):
    [job] = jobs_that_run("", tmp_path, monkeypatch, 1)
    with (folder := Folder(job.folder)).lock():
        folder.claim()
        assert launch.run([job], [slots.Slot()], patience=0.01) == [job]
    assert job.failure.startswith(f"Another process ({os.getpid()} on ")
    assert launch.run([job], [slots.Slot()]) == []


def test_a_failure_is_this_starts_whole_error(tmp_path, monkeypatch):
    [job] = jobs_that_run(
        "print('step 1'); exit('error: bad\\nMend it.')", tmp_path, monkeypatch, 1
    )
    launch.run([job], [slots.Slot()])
    assert job.failure.startswith("bad\nMend it.")
    (tmp_path / "train.py").write_text("1 / 0")
    launch.run([job], [slots.Slot()])
    assert job.failure.startswith("ZeroDivisionError")
