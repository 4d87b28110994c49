import csv
import os
import signal
import subprocess
import sys
import time

import pytest

from relpos_jax.errors import RunError
from relpos_jax.storage import trees
from relpos_jax.sweeps import plan, schedule
from relpos_jax.training import train
from tests.tables import unpadded
from tests.training import toy
from tests.training.stand_in import empty_bucket
from tests.training.with_files import command

pytestmark = pytest.mark.slow

SWEEP = """
from tests.training.toy import get_config
def sweep(add):
    add({"optimizer.learning_rate": 1e38}, name="=diverges")
    add({}, name="a | b")
    add({"data.carry": True})
"""


@pytest.fixture
def sweep(tmp_path, capsys):
    """Runs the command in this process, and returns the states that it lists."""
    (tmp_path / "mine.py").write_text(SWEEP)

    def run(*flags):
        capsys.readouterr()
        command("sweep", *place(tmp_path), *flags)
        return [line.split()[0] for line in capsys.readouterr().out.splitlines() if "seed" in line]

    return run


def place(folder):
    return f"--config={folder / 'mine.py'}", f"--workdir={folder / 'w'}"


def test_a_sweep_goes_on_past_a_failure_and_reports_what_it_has(sweep, tmp_path):
    assert sweep("--dry_run", "--shard=1/2") == ["new"]
    assert not (tmp_path / "w").exists()

    with pytest.raises(RunError, match=r"(?s)1 of 2 runs failed.*non-finite"):
        sweep("--shard=0/2", f"--jobs={min(2, len(os.sched_getaffinity(0)))}")

    command("report", f"--workdir={tmp_path / 'w'}", "--metric=test_loss")
    with (tmp_path / "w/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["state"] for row in rows] == ["diverged", "new", "finished"]
    assert rows[0]["variant"] == "'=diverges"
    alone = train(toy.configure({"data.carry": True}), tmp_path / "alone").results["test_loss"]
    assert float(rows[2]["test_loss"]) == pytest.approx(alone)
    assert r"| a \| b | 0 of 1 |" in unpadded((tmp_path / "w/report.md").read_text())

    logs = {log: log.read_bytes() for log in tmp_path.glob("w/runs/*.log")}
    assert sweep("--shard=2/3") == ["finished"]
    assert logs and all(log.read_bytes() == before for log, before in logs.items())


def test_a_stopped_sweep_saves_its_run_and_starts_no_other(tmp_path):
    (tmp_path / "mine.py").write_text(SWEEP.replace("1e38", "0.01"))
    flags = ["--config.train.steps=1000000", "--config.train.checkpoint_every=1000000"]
    line = [sys.executable, "-m", "experiments.sweep", *place(tmp_path), *flags]
    with subprocess.Popen(line) as process:
        try:
            while not any(f.stat().st_size for f in tmp_path.glob("w/runs/*/metrics.jsonl")):
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    [folder] = tmp_path.glob("w/runs/*/")
    last = trees.saved_steps(folder / "checkpoints")[-1]
    assert f"Saved step {last}." in folder.with_suffix(".log").read_text()


def test_a_sweep_keeps_its_runs_and_logs_in_a_bucket(sweep, tmp_path):
    bucket = empty_bucket()
    sweep(f"--workdir={bucket}", "--shard=1/3")
    source = str(tmp_path / "mine.py")
    jobs = schedule.Schedule([plan.expand(source, {}, None, workdir=bucket)], bucket).jobs
    assert len(plan.Sweep.stored(bucket)) == 1
    assert [job.state for job in jobs] == ["new", "finished", "new"]
    assert "step 10/10" in jobs[1].log.read_text()
