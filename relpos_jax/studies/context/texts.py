"""A user's text as samples of one length, and as the windows of a sliding context."""

import dataclasses

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import pretrained
from relpos_jax.data import text
from relpos_jax.errors import InputError
from relpos_jax.pretrained import loading
from relpos_jax.runs import finished
from relpos_jax.studies.context.reader import Job
from relpos_jax.tasks.language_model import preparation

# No text needs this many, and the rest of a large file is not worth encoding.
_CHARACTERS_PER_TOKEN = 100


def is_read_by_line(source: epath.PathLike) -> bool:
    record = finished.record(epath.Path(source).expanduser()) if loading.is_run(source) else {}
    return "by_line" in record.get("data", {}) and preparation.by_line(ConfigDict(record["data"]))


def read(
    path: str,
    encoding: str,
    tokenizer: pretrained.Tokenizer,
    by_line: bool,
    samples: int,
    length: int,
) -> np.ndarray:
    """Returns [samples, length + 1] ids: stretches of the file that follow one another.

    `by_line` ends each line with the end token, as a run was trained, and not with a line break.
    """
    start = tokenizer.opening
    needed = samples * (length + 1 - len(start))
    lines = text.read_lines(path, encoding, option="--encoding")
    whole = "\n".join(lines)[: _CHARACTERS_PER_TOKEN * needed]
    tokenizer = dataclasses.replace(tokenizer, by_line=by_line or tokenizer.by_line)
    ids = tokenizer.encode([f"{whole.strip(' ')}\n" if tokenizer.by_line else whole])[0]
    if len(ids) < needed:
        raise InputError(
            f"{path} has {len(ids):,} tokens, but {needed:,} are needed. Give a longer text, or "
            "lower --samples or --lengths."
        )
    rows = np.reshape(ids[:needed], (samples, -1))
    return np.array([[*start, *row] for row in rows], np.int32)


def windows(model: pretrained.Model, ids: np.ndarray, stride: int) -> list[Job]:
    """Passes of the training length that score each token once, `stride` further each time."""
    assert model.train_length is not None
    start, size = model.tokenizer.opening, min(model.train_length, len(ids) - 1)
    ends = [*range(size, len(ids) - 1, stride), len(ids) - 1]
    return [
        Job(
            model, np.array([*start, *ids[end - size + len(start) : end + 1]], np.int32), end - done
        )
        for done, end in zip([0, *ends], ends, strict=False)
    ]
