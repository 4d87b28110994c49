"""The toy task with a file for each split, and the commands run in this process."""

import runpy
import sys
from pathlib import Path
from unittest import mock

from relpos_jax.runs.provenance import fingerprint
from relpos_jax.storage import bundled
from tests.training import toy

SPLITS = ("train", "valid", "test")


class WithFiles(toy.Toy):
    """The test file holds the seed of the test examples."""

    vocabulary_files = ("vocabulary",)

    @classmethod
    def defaults(cls):
        return {"data": toy.Toy.defaults()["data"] | {split: f"{split}.txt" for split in SPLITS}}

    def prepare(self):
        super().prepare()
        self.texts = {split: Path(self.config.data[split]).read_text() for split in SPLITS}

    def fingerprints(self):
        return {x: fingerprint([text], self.config.data[x]) for x, text in self.texts.items()}

    def test(self, params, parallel):
        ids = toy.examples(11, int(self.texts["test"]))
        (self.folder / "outputs.txt").write_text(self.texts["test"])
        return {"test_loss": self.mean_loss(params, parallel, ids)}

    def main_metric(self, names):
        return "test_loss"


def write_files():
    for split in SPLITS:
        Path(f"{split}.txt").write_text("2")


def configure(overrides=None, **train):
    config = toy.configure(overrides, **train).unlock()
    config.task = f"{__name__}:WithFiles"
    config.data.update({split: f"{split}.txt" for split in SPLITS})
    return config.lock()


def command(name, *flags):
    with mock.patch.object(sys, "argv", [name, *flags]):
        runpy.run_path(str(bundled.files("experiments")[name]))["main"]()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}
