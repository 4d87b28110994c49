"""Running a model over one long input at a time, and keeping what has been measured."""

import hashlib
import uuid
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from relpos_jax import pretrained
from relpos_jax.errors import RunError
from relpos_jax.pretrained import passes
from relpos_jax.runs import provenance, software
from relpos_jax.storage import atomic


class Job(NamedTuple):
    """The model reads all of `ids` but the last, and the last `scored` of them are predicted."""

    model: pretrained.Model
    ids: np.ndarray
    scored: int


class Scores(NamedTuple):
    """For each scored token, its loss in nats, and whether it was the likeliest."""

    losses: np.ndarray
    is_top: np.ndarray


class Reader:
    """Stores each pass in `folder`, under a hash of all that decides its scores."""

    def __init__(self, model: pretrained.Model, folder: Path) -> None:
        self._folder, self._hash = folder, hashlib.sha256(_code(model).encode())
        for name, weights in jax.tree.leaves_with_path(model.params):
            self._hash.update(repr((name, weights.shape, weights.dtype)).encode())
            self._hash.update(np.ravel(weights).view(np.uint8).data)

    def path(self, job: Job) -> Path:
        digest = self._hash.copy()
        digest.update(repr((job.model.arch, job.ids.tolist(), job.scored)).encode())
        return self._folder / f"{digest.hexdigest()[:32]}.npz"

    def score(self, job: Job) -> Scores:
        if not (path := self.path(job)).exists():
            atomic.write_arrays(epath.Path(path), **_measure(job)._asdict())
        with np.load(path) as stored:
            return Scores(**stored)


def _code(model: pretrained.Model) -> str:
    """Identifies what computes a pass. A scheme whose source is unknown matches no other call's."""
    own = (provenance.of_code(type(part)) for part in model.arch.position.parts)
    sources = [x["sha256"] or uuid.uuid4().hex for x in (provenance.package(), *own) if x]
    return repr([sources, software.describe()["versions"], jax.devices()[0].device_kind])


def _measure(job: Job) -> Scores:
    hidden = passes.hidden(job.model, job.ids[None, :-1])[0, -job.scored :]
    scores = Scores(*map(np.asarray, passes.predict(job.model, hidden, job.ids[-job.scored :])))
    if not np.isfinite(scores.losses).all():
        raise RunError(f"On {len(job.ids) - 1:,} tokens the model gives NaN. Check its weights.")
    return scores
