"""Writes the tiny folders that a release is held to, from generated data.

With the release's checkout as the current folder:

    python -c "import runpy; runpy.run_path('PATH/store.py')['main']('PATH/release_N.tar.xz')"

All paths inside the archive are relative, so it works wherever it is unpacked.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from relpos_jax import config, pretrained, training
from relpos_jax.models import Tokens
from relpos_jax.tasks.translation import Translation
from tests.pretrained import tiny

SPLITS = {"train": 40, "valid": 6, "test": 6}
STEPS = {"train.steps": 4, "train.log_every": 1, "optimizer.warmup_steps": 1}
SMALL = {"model.features": 8, "model.num_heads": 2, "model.num_layers": 1, "model.mlp_features": 8}
SWEEP = '''"""Does the value table matter?"""

from relpos_jax import config

SEEDS = (0, 1)


def get_config():
    return config.load("parallel_text", {settings!r})


def sweep(add):
    add({{}}, name="keys and values", published=1.5)
    add({{"position.shaw.values": False}}, name="keys")
'''
OWN = '''"""A config with a scheme of its own."""

import dataclasses

import jax

import relpos_jax as rp
from relpos_jax import config
from relpos_jax.schemes import Tables, Terms


@rp.schemes.register
@dataclasses.dataclass(frozen=True)
class Sides(rp.Scheme):
    name = "sides"
    shift_invariant = True

    std: float = 0.1

    def init(self, key, num_heads, head_dim):
        return dict(keys=self.std * jax.random.normal(key, (3, num_heads, head_dim)))

    def terms(self, params, num_heads, scale):
        return Terms(tables=(Tables(clip=(1, 1), keys=params["keys"]),))


def get_config():
    return config.load("text", {settings!r})
'''


def files(pattern):
    return {f"data.{split}": f"data/{pattern.format(split)}" for split in SPLITS}


TRANSLATION = (
    STEPS
    | SMALL
    | files("{}")
    | {"data.source": "en", "data.target": "de", "data.vocab_kind": "word", "data.vocab_size": 12}
    | {"data.batch_tokens": 40, "data.buckets": 1, "position.shaw.clip": 2}
    | {"decode.width": 8, "decode.batch_tokens": 48, "decode.length_extra": 2}
)
LONGER = {"train.steps": 30, "train.eval_every": 10, "train.checkpoint_every": 10}
TEXT = STEPS | files("{}.en") | {"data.corpus": "files", "data.rows": 2, "data.segment_length": 6}
RUNS = {
    "translation": ("parallel_text", TRANSLATION | LONGER | {"optimizer.learning_rate": 0.05}),
    "language_model": (
        "text",
        TEXT
        | SMALL
        | {"data.vocab_kind": "word", "data.memory_length": 6, "evaluation.contexts": (1, 2)}
        | {"position.scheme": "xl+rope"},
    ),
    "dependency": (
        "ud_ewt",
        STEPS
        | SMALL
        | files("{}.conllu")
        | {"data.corpus": "files", "data.batch_tokens": 40, "data.buckets": 1},
    ),
    "algorithmic": (
        "length",
        STEPS
        | SMALL
        | {"data.train_length": 3, "data.test_length": 5, "data.rows": 4, "data.buckets": 1}
        | {f"data.{split}_examples": count for split, count in SPLITS.items()}
        | {"evaluation.rows": 6, "position.scheme": "learned+t5+alibi"}
        | {"position.learned.max_length": 32},
    ),
    "classification": (
        "classification",
        STEPS
        | files("{}.tsv")
        | {"data.corpus": "files", "data.batch_tokens": 64, "shift.test": (0, 20)}
        | {"pretrained.model": "models/bert"},
    ),
    "retrofit": (
        "retrofit",
        TEXT
        | {"pretrained.model": "models/gpt2", "pretrained.fade_steps": 2}
        | {"evaluation.contexts": (1,)},
    ),
    "warm_start": (
        "parallel_text",
        TRANSLATION | {"train.init_from": "runs/translation", "position.scheme": "shaw+t5"},
    ),
}
SIDES = TEXT | SMALL | {"data.vocab_kind": "word", "evaluation.contexts": (1,)}
SIDES |= {"position.scheme": "sides", "position.sides.std": 0.5}


def write_data():
    Path("data").mkdir()
    draw = random.Random(0)
    for split, count in SPLITS.items():
        rows = [draw.choices("abcd", k=draw.randint(2, 5)) for _ in range(count)]
        trees = (
            "".join(
                f"{i + 1}\t{word}\t_\t_\t_\t_\t{i}\t{'dep' + word if i else 'root'}\t_\t_\n"
                for i, word in enumerate(row)
            )
            for row in rows
        )
        contents = {
            "en": map(" ".join, rows),
            "de": (" ".join(row).upper() for row in rows),
            "tsv": ["sentence\tlabel", *(f"{' '.join(row)}\t{int('a' in row)}" for row in rows)],
            "conllu": trees,
        }
        for suffix, lines in contents.items():
            Path(f"data/{split}.{suffix}").write_text("".join(f"{line}\n" for line in lines))
    tiny.write("models/gpt2", "gpt2", n_embd=8, n_layer=1)
    tiny.write("models/bert", "bert", hidden_size=8, num_hidden_layers=1, intermediate_size=8)


def interrupt(settings, folder):
    """Presses Ctrl-C during the first validation."""
    validate = Translation.validate

    def pressing(*args):
        signal.raise_signal(signal.SIGINT)
        return validate(*args)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        mock.patch.object(Translation, "validate", pressing),
        contextlib.suppress(KeyboardInterrupt),
    ):
        training.train(settings, folder)


def main(archive):
    archive, root = os.path.abspath(archive), os.getcwd()

    def relpos(command, *flags):
        words = [sys.executable, "-m", f"experiments.{command}", *flags]
        subprocess.run(words, check=True, env=os.environ | {"PYTHONPATH": root})

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_data()
        runs = {name: training.train(config.load(*RUNS[name]), f"runs/{name}") for name in RUNS}
        interrupt(config.load(*RUNS["translation"]), "runs/interrupted")
        Path("tables.py").write_text(SWEEP.format(settings=TRANSLATION))
        Path("own.py").write_text(OWN.format(settings=SIDES))
        relpos("train", "--config=own.py", "--workdir=runs/own_scheme")
        relpos("sweep", "--config=tables.py", "--workdir=sweep")
        relpos("report", "--workdir=sweep", "--output=report")
        for figure in Path("report").glob("*.png"):
            figure.unlink()
        model, ids = pretrained.load("runs/retrofit"), np.arange(5, 80)[None]
        expected = {
            "settings": RUNS,
            "summaries": {name: run.task.summary(run.results) for name, run in runs.items()},
            "retrofit_logits": jax.device_get(model.logits(Tokens(ids))[0, -1, :16]).tolist(),
        }
        Path("expected.json").write_text(json.dumps(expected, indent=1))
        for log in Path("sweep").glob("runs/*.log"):
            log.write_text(log.read_text().replace(root, "."))
        with tarfile.open(archive, "w:xz") as tar:
            for path in sorted(Path().iterdir()):
                tar.add(path)
