import contextlib
import json
import os
import pty
import random
import re
import signal
import subprocess
import sys
import termios
import time

import pytest

from relpos_jax.storage import trees
from relpos_jax.training import open_run, train
from tests.tasks.translation.toy import PAIRS, configure
from tests.training import toy
from tests.training.with_files import command

COMMAND = [sys.executable, "-m", "experiments.train", "--config", toy.__file__]
KILLS = int(os.environ.get("RELPOS_TEST_KILLS", "3"))


def run(*flags, cwd=None):
    return subprocess.run([*COMMAND, *flags], cwd=cwd, capture_output=True, text=True)


def test_it_trains_in_a_folder_that_it_names_and_prints_the_scores(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('Training must not wait for PyTorch.')")
    done = run("--config.train.steps", "3", "--config.seed=4", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    [folder] = tmp_path.glob("runs/toy-*")
    assert done.stderr.startswith(f"Run folder: runs/{folder.name}\n")
    assert "step 3/3: loss" in done.stderr and "tokens/s" in done.stderr
    results = json.loads((folder / "results.json").read_text())
    assert f"test_loss: {results['test_loss']}" in done.stdout
    assert open_run(folder).config.seed == 4


def test_a_run_whose_decay_was_stretched_says_so_beside_its_scores(tmp_path, capsys):
    train(toy.configure({"optimizer.schedule": "linear"}, steps=4), tmp_path)
    flags = [f"--workdir={tmp_path}", "--config.optimizer.schedule=linear"]
    command("train", f"--config={toy.__file__}", *flags)
    assert "one unbroken run: train.steps changed at step 4" in capsys.readouterr().out
    assert open_run(tmp_path).results["rescheduled_at"] == [4]


def test_a_mistake_gives_one_line_and_no_folder(tmp_path):
    done = run("--config.train.stpes=3", cwd=tmp_path)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert line.startswith("error: The config has no field train.stpes.")
    assert not list(tmp_path.iterdir())


def on_a_terminal(*flags):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    shown = b""
    with subprocess.Popen([*COMMAND, *flags], stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how Linux reports that the other side has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0, shown
    return shown.decode()


@pytest.mark.slow
def test_a_terminal_shows_a_bar_and_damage_shows_no_traceback(tmp_path):
    shown = on_a_terminal("--workdir", tmp_path)
    assert re.search(r"10/10 \[\S+<00:00, .*loss \d\.\d+, [\d,]+ tokens/s", shown)
    for file in tmp_path.glob("checkpoints/10/**/d/*"):
        os.truncate(file, 100)
    shown = on_a_terminal("--workdir", tmp_path, "--config.train.steps=12")
    assert "damaged checkpoint of step 10" in shown and "Traceback" not in shown


@pytest.mark.slow
def test_a_run_with_factored_moments_under_pmap_opens_and_translates(tmp_path):
    settings = configure(tmp_path, "shaw")
    settings.optimizer.update(name="adafactor", weight_decay=0.0)
    settings.train.update(steps=2, parallel="pmap")
    settings.model.features = 128  # From this size on, Adafactor factors a matrix.
    train(settings, tmp_path / "run")
    opened = open_run(tmp_path / "run")
    lines = opened.task.translate(opened.params, opened.parallel, [*PAIRS])
    assert lines == (tmp_path / "run/test.hypotheses.txt").read_text().splitlines()


def interrupt(flags, folder, number, delay):
    """Starts the command, and signals it `delay` seconds after it has saved a new checkpoint."""
    saved = max(trees.saved_steps(folder / "checkpoints"), default=0)
    with subprocess.Popen([*COMMAND, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            while max(trees.saved_steps(folder / "checkpoints"), default=0) <= saved:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            time.sleep(delay)
            process.send_signal(number)
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert "Traceback" not in errors and "damaged" not in errors
    return process.returncode, errors


@pytest.mark.slow
@pytest.mark.optimised
def test_kills_at_random_moments_lose_nothing(tmp_path):
    # With checkpoints this close together, most kills land inside one.
    steps = 50 * (KILLS + 2)
    settings = f"steps={steps} checkpoint_every=3 log_every=2 eval_every=7 average_last=3"
    flags = [f"--config.train.{setting}" for setting in settings.split()]
    flags += ["--config.data.carry=true", "--workdir"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    delays = random.Random(0)
    for _ in range(KILLS):
        status, _ = interrupt([*flags, broken], broken, signal.SIGKILL, delays.uniform(0, 0.3))
        assert status == -signal.SIGKILL
    for number in (signal.SIGTERM, signal.SIGINT):
        status, errors = interrupt([*flags, broken], broken, number, 0)
        assert status == 128 + number
        assert f"Saved step {trees.saved_steps(broken / 'checkpoints')[-1]}." in errors
    for folder in (whole, broken):
        assert run(*flags, folder).returncode == 0
    assert toy.logged(broken) == toy.logged(whole)
    assert open_run(broken).results["selected"] == open_run(whole).results["selected"]
    toy.assert_same(open_run(broken).params, open_run(whole).params)


def work_for(seconds, config, folder):
    """Runs the command, and kills it `seconds` after its imports. Says whether it was killed."""
    words = [*COMMAND[:-1], config, "--workdir", folder]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        process.stderr.readline()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        process.kill()
        errors = process.stderr.read()
    assert process.returncode in (0, -signal.SIGKILL) and "damaged" not in errors, errors
    return process.returncode != 0


@pytest.mark.slow
def test_kills_while_a_translation_prepares_resumes_or_scores_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    settings, config = configure(tmp_path, "shaw"), tmp_path / "pairs.py"
    settings.model.dropout = 0.1
    settings.train.update(steps=8, checkpoint_every=2, log_every=1)
    header = "from ml_collections import ConfigDict\n"
    config.write_text(f"{header}get_config = lambda: ConfigDict({settings.to_dict()})")
    whole, broken = tmp_path / "whole", [tmp_path / "0"]
    start = time.monotonic()
    work_for(None, config, whole)
    duration, moments, kills = time.monotonic() - start, random.Random(1), 0
    while kills < KILLS:
        if (broken[-1] / "results.json").exists():
            broken.append(tmp_path / str(len(broken)))
        # Later runs are quicker than the first, which compiled for them.
        kills += work_for(duration * moments.random() ** 2 / 2, config, broken[-1])
    work_for(None, config, broken[-1])
    for folder in broken:
        assert toy.logged(folder) == toy.logged(whole)
        for name in ("test.hypotheses.txt", "vocabulary.model"):
            assert (folder / name).read_bytes() == (whole / name).read_bytes()
