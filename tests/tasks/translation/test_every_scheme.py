"""Every scheme trains, saves, and translates in a new process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from relpos_jax import training
from relpos_jax.errors import InputError
from relpos_jax.schemes import SCHEMES
from tests.tasks.translation.toy import PAIRS, configure

# A model's cost is in tracing and compiling it, so the schemes share a few, as sums.
SHARED = [
    "inkling+window+log_scale+deberta+fire+forgetting",
    "grid+axial_rope+sink+soft_cap+chunks+crowding+grid_bias+stepped_scale",
    "learned+shape+shaw+t5+alibi+pope",
    "sinusoidal+random+xl+rope",
]
NAMES = SHARED + [
    name if scheme().stands_alone else f"sinusoidal+{name}"
    for name, scheme in SCHEMES.items()
    if not (scheme.needs_edges or scheme.needs_causal) and name not in "+".join(SHARED).split("+")
]
CAUSAL = "+".join(name for name, scheme in SCHEMES.items() if scheme.needs_causal)
"""These suit no encoder, so they go into the decoder of the model that has no other."""


def in_new_process(function, folders):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", __name__, function.__name__, *folders]
    return subprocess.check_output(command, env=environment)


def train(folder):
    config = configure(folder.parent, folder.name)
    if folder.name == "none":
        config.position.decoder_scheme = CAUSAL
    training.train(config, folder)


def translate(folder):
    for beam in (1, 4):
        run = training.open_run(folder)
        run.config.decode.beam_size = beam
        print(json.dumps(run.task.translate(run.params, run.parallel, [*PAIRS])))


@pytest.mark.slow
@pytest.mark.first
def test_a_new_process_translates_as_the_trainer_did(tmp_path):
    folders = [tmp_path / name for name in NAMES]
    in_new_process(train, folders)
    outputs = [json.loads(line) for line in in_new_process(translate, folders).splitlines()]
    for folder, greedy, beam in zip(folders, outputs[::2], outputs[1::2], strict=True):
        assert beam == (folder / "test.hypotheses.txt").read_text().splitlines(), folder.name
        # Every scheme can learn the last pair, which has no order to see.
        assert len(greedy) == 3 and greedy[2] == beam[2] == "z", folder.name


def test_a_graph_is_refused_since_sentences_have_no_edges(tmp_path):
    with pytest.raises(InputError, match=r"position\.scheme.*needs edges"):
        training.train(configure(tmp_path, "shaw+graph"), tmp_path / "run")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        {"train": train, "translate": translate}[sys.argv[1]](Path(name))
