"""Runs whose folder or data is a `gs://` path, against the stand-in."""

import os
import signal

import numpy as np
import pytest
from etils import epath

from relpos_jax.data import downloads, parallel
from relpos_jax.errors import InputError, RunError
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import remote, trees
from relpos_jax.training import evaluate, open_run, train
from tests.training import stand_in, toy
from tests.training.stand_in import bucket  # noqa: F401
from tests.training.test_loop import before_reading

# ruff: noqa: F811


class Filing(toy.Toy):
    """Uses plain local files, as tasks may."""

    def prepare(self):
        super().prepare()
        with open(self.folder / "vocabulary") as file:
            self.words = file.read()

    def test(self, params, parallel):
        (self.folder / "outputs").mkdir(exist_ok=True)
        with open(self.folder / "outputs" / "test é.txt", "w") as file:
            file.write(self.words)
        return super().test(params, parallel)


def configure(**train):
    return toy.configure({"task": f"{__name__}:Filing"}, average_last=2, **train)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    return folder, train(configure(), folder)


def fail(patch, failing, part):
    patch.setattr(stand_in, "refuses", lambda action, name: action == failing and part in name)


def test_a_run_survives_failed_transfers_and_equals_a_local_one(bucket, local, monkeypatch):
    folder = bucket / "a run"
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"Cannot write to gs://"):
        fail(patch, "write", "/8/manifest.ocdbt")
        train(configure(), folder)
    assert (folder / "checkpoints/8").exists()
    assert trees.saved_steps(folder / "checkpoints") == [4, 5]

    # A checkpoint that cannot be fetched just now is not damaged.
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"Cannot read gs://"):
        fail(patch, "read", "/5/")
        train(configure(), folder)
    assert trees.saved_steps(folder / "checkpoints") == [4, 5]

    (folder / "checkpoints/5/manifest.ocdbt").write_bytes(b"damaged")
    (folder / "vocabulary").write_text("stored")
    train(configure(), str(folder))
    assert (folder / "checkpoints/5.damaged/manifest.ocdbt").exists()
    assert toy.logged(folder) == toy.logged(local[0])
    saved = trees.saved_steps(folder / "checkpoints")
    assert saved == trees.saved_steps(local[0] / "checkpoints")
    assert len(list((folder / "tensorboard").iterdir())) == 1

    run = open_run(folder)
    toy.assert_same(run.params, local[1].params)
    assert run.results["selected"] == local[1].results["selected"]
    assert (run.task.folder / "outputs/test é.txt").read_text() == "stored"


def test_a_run_copied_out_of_a_bucket_and_back_continues(bucket, local, tmp_path):
    remote.copy(Folder(local[0]).path, bucket / "run")
    with pytest.raises(InputError, match="different config"):
        train(configure(label_smoothing=0.1), bucket / "run")
    assert train(configure(steps=11), bucket / "run").results["steps"] == 11
    remote.copy(bucket / "run", Folder(tmp_path).path)
    assert open_run(tmp_path).results["steps"] == 11
    assert toy.logged(tmp_path)[:10] == toy.logged(local[0])


def test_a_trainer_stops_before_it_writes_over_a_later_one(bucket):
    def take_over():
        list(bucket.iterdir())  # gcsfs would remember this listing for ever.
        stand_in.put(".lock", b"another trainer's")

    with before_reading(5, take_over), pytest.raises(RunError, match="Another process"):
        train(configure(), bucket)
    assert trees.saved_steps(bucket / "checkpoints") == [4]
    assert toy.logged(bucket)[-1]["step"] == 4


def test_a_signal_during_an_upload_leaves_no_short_object(bucket, tmp_path, monkeypatch):
    content = np.random.default_rng(0).bytes(12 * 2**20)
    (tmp_path / "large").write_bytes(content)
    # The server learns of the upload when its first 5 MiB are ready.
    monkeypatch.setattr(stand_in, "refuses", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        remote.copy(epath.Path(tmp_path / "large"), bucket / "large")
    assert stand_in.objects["large"][1] == content


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(RunError, match=r"(?s)gs://misspelt/run.*place exists"):
        train(configure(), "gs://misspelt/run")
    with pytest.raises(InputError, match="not a run's folder"):
        open_run(bucket / "run")


def test_corpora_and_named_data_sets_are_read_from_a_bucket(bucket, monkeypatch):
    (bucket / "corpus.en").write_bytes("\ufeffa café\r\nyes\r\n".encode())
    (bucket / "corpus.de").write_bytes(b"ein Cafe\nja\n")
    pairs = parallel.read_pairs(f"{bucket}/corpus", "en", "de")
    assert (pairs.sources, pairs.targets) == (["a café", "yes"], ["ein Cafe", "ja"])
    monkeypatch.setenv("RELPOS_DATA_DIR", str(bucket))
    monkeypatch.delattr(downloads, "_download")
    (bucket / "ptb/ptb.test.txt").write_text("some words")
    assert downloads.locate("ptb", ["ptb.test.txt"]) == [bucket / "ptb/ptb.test.txt"]


def test_a_run_in_a_bucket_is_scored_again_and_started_from(bucket, local, tmp_path):
    remote.copy(Folder(local[0]).path, bucket / "run")
    scored = evaluate(bucket / "run", outputs=bucket / "new").results
    assert scored["test_loss"] == pytest.approx(local[1].results["test_loss"])
    assert (bucket / "new/outputs/test é.txt").read_text() == "old"
    still = configure(init_from=str(bucket / "run"))
    still.optimizer.learning_rate, still.data.words = 0, "new"
    toy.assert_same(train(still, tmp_path).params, local[1].params)
    assert (tmp_path / "vocabulary").read_text() == "old"
