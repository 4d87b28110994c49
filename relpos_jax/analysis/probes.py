"""A finished run's test sequences, and its decoder's attention when it is made to read them."""

import dataclasses
import functools
import io
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from relpos_jax import models
from relpos_jax.data import text, vocabulary
from relpos_jax.errors import InputError
from relpos_jax.tasks.algorithmic import Algorithmic, outputs, preparation
from relpos_jax.tasks.language_model import LanguageModel
from relpos_jax.tasks.language_model.task import LOSSES_FORMAT
from relpos_jax.tasks.translation import Translation
from relpos_jax.training import Run


@dataclasses.dataclass(frozen=True)
class Probe:
    """The ids of each argument of the model. The decoder's are the last."""

    inputs: tuple[list[int], ...]
    answer_from: int = 0
    """The first query that predicts a token of the answer."""


def of_run(run: Run, count: int, unseen: bool) -> list[Probe]:
    """Returns up to `count` test sequences, evenly spaced. Needs the run's folder alone."""
    task = run.task
    if isinstance(task, Algorithmic):
        found = _problems(task, ["unseen"] if unseen else ["seen", "unseen"])
    elif unseen:
        raise InputError(f"--unseen needs algorithmic runs, but {task.folder} is not one.")
    elif isinstance(task, LanguageModel):
        found = _segments(task)
    elif isinstance(task, Translation):
        found = _sentences(task)
    else:
        raise InputError(
            f"{task.folder} holds a {run.config.task} run, but these analyses are of a causal "
            "decoder. Give algorithmic, language_model or translation runs."
        )
    return [found[i] for i in np.linspace(0, len(found) - 1, min(count, len(found)), dtype=int)]


def num_layers(run: Run) -> int:
    return int(_model(run).arch.num_layers)


def weights(run: Run, probe: Probe, widths: Sequence[int]) -> np.ndarray:
    """Returns [layers, heads, q, k]. Padding each input to its width spares compilations."""
    arguments = []
    for ids, width in zip(probe.inputs, widths, strict=True):
        padded = np.pad(np.array([ids], np.int32), [(0, 0), (0, width - len(ids))])
        segments = (np.arange(width) < len(ids)).astype(np.int32)[None]
        arguments.append(models.Tokens(padded, segments))  # type: ignore[arg-type]
    layers = _decoder_weights(_model(run), run.params, arguments)
    length = len(probe.inputs[-1])
    return np.stack([np.asarray(layer)[0, :, :length, :length] for layer in layers], dtype=float)


def _model(run: Run) -> Any:
    return run.task.model  # type: ignore[attr-defined]


@functools.partial(jax.jit, static_argnums=0)
def _decoder_weights(model: Any, params: Any, arguments: list[models.Tokens]) -> list[jax.Array]:
    _, sown = model.apply({"params": params}, *arguments, mutable="intermediates")
    layers = sown["intermediates"]["decoder"]
    return [
        layers[f"layer_{index}"]["self_attention"]["attention_weights"][0]
        for index in range(model.arch.num_layers)
    ]


def _problems(task: Algorithmic, splits: list[str]) -> list[Probe]:
    mark = preparation.ANSWER if task.config.data.scratchpad else preparation.SEPARATOR
    rows = (row for split in splits for row in outputs.read(task.folder, split))
    sequences = (task.words.encode(f"{row.prompt} {row.target}".split())[:-1] for row in rows)
    return [Probe((ids,), ids.index(mark)) for ids in sequences]


def _segments(task: LanguageModel) -> list[Probe]:
    path = task.folder / "test.losses.npz"
    with np.load(io.BytesIO(path.read_bytes())) as stored:
        if stored["format"] != LOSSES_FORMAT:
            raise InputError(f"{path} is not in format {LOSSES_FORMAT}. Upgrade relpos-jax.")
        ids, length = stored["tokens"].tolist(), task.config.data.segment_length
    return [Probe((ids[start : start + length],)) for start in range(0, len(ids), length)]


def _sentences(task: Translation) -> list[Probe]:
    sources, targets = (
        task.vocabulary.encode(text.read_lines(task.folder / name, keep_blank_end=True))
        for name in ("test.sources.txt", "test.references.txt")
    )
    return [
        Probe((sources[i].tolist(), [vocabulary.BOS, *targets[i][:-1].tolist()]))
        for i in range(len(sources))
    ]
