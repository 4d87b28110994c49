import os
import select
import shutil
import subprocess
import sys

import pytest
from etils import epath

from relpos_jax import config as configs
from relpos_jax import training
from relpos_jax.data import downloads, scan
from relpos_jax.tasks.translation import Translation

pytestmark = pytest.mark.slow

PAIRS = {"café": "Café", "street": "Straße", "green street": "grüne Straße", "two": "zwei"}


def translate(workdir, data, *flags):
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "experiments.translate", "--workdir", workdir, *flags]
    return subprocess.run(command, input=data, capture_output=True, env=os.environ | ascii_locale)


@pytest.fixture(scope="module")
def moved_run(tmp_path_factory):
    """A run on all four devices, whose corpus has since been deleted."""
    folder = tmp_path_factory.mktemp("first")
    table = folder / "pairs.tsv"
    table.write_bytes("".join(f"{en}\t{de}\n" for en, de in PAIRS.items()).encode())
    config = configs.load("parallel_text")
    config.data.update(train=str(table), valid=str(table), test=str(table))
    config.data.update(source="en", target="de", buckets=1)
    config.model.update(features=16, num_heads=2, num_layers=1, mlp_features=16, dropout=0.0)
    config.train.steps = 100
    config.optimizer.update(learning_rate=0.02, warmup_steps=10)
    config.decode.update(width=8, batch_tokens=64)
    assert training.train(config, folder / "run").results["exact_match"] == 1
    table.unlink()
    return shutil.move(folder / "run", tmp_path_factory.mktemp("second") / "moved run")


def test_line_for_line_in_an_ascii_locale(moved_run):
    # 11 lines, in batches of 8 on 4 devices.
    lines = ["cafe\u0301", "", "green\u2028street", *PAIRS, "two", "street", "two", ""]
    done = translate(moved_run, "".join(f"{line}\r\n" for line in lines).encode("utf-16"))
    expected = ["Café", "", "grüne Straße", *PAIRS.values(), "zwei", "Straße", "zwei", ""]
    assert done.stdout.decode() == "".join(f"{line}\n" for line in expected), done.stderr


def test_only_decoding_can_be_changed(tmp_path):
    done = translate(tmp_path, b"", "--config.model.features=8")
    assert done.returncode == 2 and b"model.features was fixed by training" in done.stderr


def test_quickstart_needs_no_files(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(downloads, "locate", lambda *args: pytest.fail("looked for a data set"))
    config = configs.load("quickstart")
    training.check_config(config)
    task = Translation(config, epath.Path(tmp_path))
    task.prepare()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    batch = next(task.batches(0))
    command, actions = (task.vocabulary.decode(batch[side][0]) for side in ("source", "target"))
    assert scan.commands()[command] == actions


def test_a_pipe_gets_each_answer_before_it_sends_more_and_bad_input_ends_it(moved_run):
    command = [sys.executable, "-m", "experiments.translate", "--workdir", moved_run]
    command.append("--config.decode.beam_size=1")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        answers = []
        for source in ("two", "street", "日本 語"):
            os.write(process.stdin.fileno(), f"{source}\n".encode())
            assert select.select([process.stdout], [], [], 200)[0]
            answers.append(process.stdout.readline().decode())
        rest, said = process.communicate(b"two\ncaf\xe9\n")
    assert answers[:2] == ["zwei\n", "Straße\n"] and (process.returncode, rest) == (1, b"")
    assert b"standard input, line 3: the vocabulary has none of its pieces" in said
    assert b"error: standard input, line 5" in said and b"--encoding=cp1252" in said
