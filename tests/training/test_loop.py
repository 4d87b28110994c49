import contextlib
import json
import os
import resource
import signal

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from relpos_jax.errors import RunError
from relpos_jax.storage import trees
from relpos_jax.training import open_run, train
from relpos_jax.training.loop import Loop
from tests.training import toy
from tests.training.toy import assert_same, configure, logged


def demanding():
    """Rows span checkpoints, and the run has a carry and an average to get right."""
    return configure({"data.carry": True}, steps=14, log_every=3, average_last=3)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, train(demanding(), folder)


def assert_equals_unbroken(folder, unbroken):
    run = train(demanding(), folder)
    assert logged(folder) == logged(unbroken[0])
    assert run.results["selected"] == unbroken[1].results["selected"]
    assert_same(run.params, unbroken[1].params)


@contextlib.contextmanager
def before_reading(step, action):
    """Calls `action` just before the loop reads the metrics of `step`."""
    read = Loop._read

    def hooked(loop, metrics):
        if loop.progress.step + 1 == step:
            loop.checkpoints.writer.wait()
            action()
        return read(loop, metrics)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "_read", hooked)
        yield


def crash(folder, step):
    with before_reading(step, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        train(demanding(), folder)


def test_it_learns_and_logs_means_over_tokens(unbroken, tmp_path):
    config = demanding()
    config.train.log_every = 1
    run = train(config, tmp_path)
    each, rows = toy.losses(tmp_path), logged(unbroken[0])
    assert each[-1] < 0.8 * each[0]
    assert [row["step"] for row in rows] == [3, 5, 6, 9, 10, 12, 14]
    assert [row["step"] for row in rows if "valid_loss" in row] == [5, 10, 14]
    batches = run.task.batches(0)
    tokens = [np.count_nonzero(next(batches)["ids"][:, 1:]) for _ in each]
    assert rows[3]["loss"] == pytest.approx(np.average(each[6:9], weights=tokens[6:9]))
    assert rows[3]["learning_rate"] == pytest.approx(0.05 * (2 / 9) ** 0.5)
    results = run.results
    assert results["tokens_per_second"] * results["training_seconds"] == pytest.approx(sum(tokens))
    assert results["parameters"] == 2 * 7 * 8 + 7


@pytest.mark.parametrize(
    ("number", "exit"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_and_exits(unbroken, tmp_path, number, exit):
    usual = signal.getsignal(number)
    with before_reading(6, lambda: os.kill(os.getpid(), number)), pytest.raises(exit):
        train(demanding(), tmp_path)
    assert trees.saved_steps(tmp_path / "checkpoints")[-1] == 7
    assert signal.getsignal(number) == usual
    assert_equals_unbroken(tmp_path, unbroken)


def test_a_crash_repeats_no_row_in_either_log(unbroken, tmp_path):
    crash(tmp_path, 10)
    assert logged(tmp_path)[-1]["step"] == 9  # past the checkpoint of step 8
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    (tmp_path / "checkpoints/10.orbax-checkpoint-tmp").mkdir()
    assert_equals_unbroken(tmp_path, unbroken)

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    curve = [(event.step, event.value) for event in events.Scalars("loss")]
    assert curve == [(row["step"], np.float32(row["loss"])) for row in logged(tmp_path)]


def truncate_all(checkpoint):
    for file in checkpoint.rglob("*"):
        if file.is_file():
            os.truncate(file, file.stat().st_size // 2)


def change_checksum(checkpoint):
    file = checkpoint / "_CHECKPOINT_METADATA"
    metadata = json.loads(file.read_text())
    metadata["custom_metadata"]["checksum"] += 1
    file.write_text(json.dumps(metadata))


def change_step(checkpoint):
    file = checkpoint / "_CHECKPOINT_METADATA"
    file.write_text(file.read_text().replace('"step": 12', '"step": 13'))


@pytest.mark.parametrize("damage", [truncate_all, change_checksum, change_step])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(unbroken, tmp_path, caplog, damage):
    crash(tmp_path, 13)
    damage(tmp_path / "checkpoints/12")
    with caplog.at_level("INFO", "relpos_jax"):
        assert_equals_unbroken(tmp_path, unbroken)
    assert "damaged checkpoint of step 12" in caplog.text
    assert "Resuming from step 10" in caplog.text


def test_unreadable_checkpoints_are_never_trained_over(tmp_path):
    crash(tmp_path, 5)
    truncate_all(tmp_path / "checkpoints")
    with pytest.raises(RunError, match="No checkpoint"):
        train(demanding(), tmp_path)
    assert trees.saved_steps(tmp_path / "checkpoints") == [4]


@pytest.mark.parametrize("step", [8, 9], ids=["at a checkpoint", "at a log row"])
def test_a_full_disk_stops_the_run_and_loses_nothing(unbroken, tmp_path, step):
    # With this limit on file size, writes fail as they do on a full disk.
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with (
            before_reading(
                step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (600, usual[1]))
            ),
            pytest.raises(RunError, match="Is the disk full"),
        ):
            train(demanding(), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert trees.saved_steps(tmp_path / "checkpoints")[-1] == {8: 5, 9: 8}[step]
    assert_equals_unbroken(tmp_path, unbroken)


class Poisoned(toy.Toy):
    """Its seventh batch holds an id outside the vocabulary, which makes the loss NaN."""

    def batches(self, start):
        for step, batch in enumerate(super().batches(start), start + 1):
            yield {"ids": batch["ids"] + 100 * (step == 7)}


def test_a_non_finite_loss_stops_the_run(tmp_path):
    with pytest.raises(RunError, match=r"Step 7 has a non-finite loss.*step 5 is whole"):
        train(configure({"task": f"{__name__}:Poisoned"}, log_every=4), tmp_path)
    assert [row["step"] for row in logged(tmp_path)] == [4, 5]


def test_non_finite_parameters_are_never_saved(tmp_path):
    overflow = {"optimizer.learning_rate": 1e38, "optimizer.weight_decay": 1e38}
    with pytest.raises(RunError, match=r"non-finite parameters.*Nothing was saved"):
        train(configure(overflow, checkpoint_every=1), tmp_path)


@pytest.mark.parametrize("parallel", ["jit", "fsdp", "pmap"])
def test_each_shape_compiles_once_also_after_a_resume(tmp_path, caplog, parallel):
    for steps in (20, 30):
        caplog.clear()
        toy.traces.clear()
        jax.clear_caches()
        with jax.log_compiles():
            train(configure({"data.carry": True}, steps=steps, parallel=parallel), tmp_path)
        signatures = [m.split("Argument mapping")[0] for m in caplog.messages if "Compiling" in m]
        assert len(signatures) == len(set(signatures)) >= 3
        assert toy.traces == {"loss": 2, "score": 1}


@pytest.mark.parametrize("name", ["adam", "adamw", "adafactor"])
def test_each_optimiser_continues_exactly_when_steps_are_raised(tmp_path, name):
    whole = train(configure({"optimizer.name": name}), tmp_path / "whole")
    for steps in (5, 10):
        train(configure({"optimizer.name": name}, steps=steps), tmp_path / "parts")
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")
    assert_same(open_run(tmp_path / "parts").params, whole.params)
