"""A run's checkpoints: which to keep, which to resume from, and their average.

orbax's CheckpointManager cannot do the keeping. It must write where the checkpoints stay, whereas
ours go to cloud storage by way of a local folder, and it ranks them by files that they lack.
"""

import logging
import math
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax.errors import RunError
from relpos_jax.storage import trees
from relpos_jax.tasks.base import Params

logger = logging.getLogger(__name__)


class Checkpoints:
    """A run's `checkpoints/`: trees with an entry `"state"`, shaped like `template`."""

    def __init__(self, directory: epath.Path, template: Any, train: ConfigDict) -> None:
        self.directory, self.template, self.train = directory, template, train
        self.writer = trees.Writer()
        self._losses: dict[int, float] = {}

    def resume(self) -> tuple[Any, dict[str, Any]] | None:
        """Returns the newest whole checkpoint and its notes, or None if none was ever written."""
        steps = trees.tidy(self.directory)
        if not steps:
            return None
        for step in reversed(steps):
            if found := self._read(step):
                break
        else:
            # Touch nothing: the fault may lie with the disk or the code, not with the files.
            raise RunError(
                f"No checkpoint in {self.directory} can be read. Restore one from a copy, or "
                "delete that folder to train from the start."
            )
        for other in steps:
            if other > step:
                aside = self.directory / f"{other}.damaged"
                aside.rmtree(missing_ok=True)
                self._path(other).rename(aside)
            elif (loss := self._stored_loss(other)) is not None:
                self._losses[other] = loss
        return found

    def improves(self, valid_loss: float) -> bool:
        """Says whether `valid_loss` is lower than that of every checkpoint."""
        return valid_loss < min(self._losses.values(), default=math.inf)

    def save(self, step: int, tree: Any, notes: dict[str, Any], valid_loss: float | None) -> None:
        """Starts writing a checkpoint."""
        self.settle()
        self.writer.start(self._path(step), tree, {**notes, "valid_loss": valid_loss})
        if valid_loss is not None:
            self._losses[step] = valid_loss

    def settle(self) -> None:
        """Waits for the write under way, and only then deletes what it has made needless."""
        self.writer.wait()
        steps = trees.saved_steps(self.directory)
        for step in set(steps) - {*steps[-2:], *self.best(), *self.regular()}:
            trees.discard(self._path(step))
            self._losses.pop(step, None)

    def best(self) -> list[int]:
        """Returns the step with the lowest validation loss, if any has one."""
        return sorted(self._losses, key=self._losses.__getitem__)[:1]

    def regular(self) -> list[int]:
        """Returns the steps to average. An interruption's checkpoint must not change them."""
        every, last = self.train.checkpoint_every, self.train.steps
        steps = [
            step for step in trees.saved_steps(self.directory) if step % every == 0 or step == last
        ]
        return steps[-self.train.average_last :]

    def average(self, steps: list[int]) -> tuple[Params, list[int]]:
        """Returns the mean parameters of those of `steps` that can be read, and which they are."""
        shapes = self.template["state"].params
        total, used = jax.tree.map(lambda x: np.zeros(x.shape, np.float64), shapes), []
        for step in steps:
            if found := self._read(step):
                total = jax.tree.map(np.add, total, found[0]["state"].params)
                used.append(step)
        count = max(len(used), 1)
        return jax.tree.map(lambda x, like: np.asarray(x / count, like.dtype), total, shapes), used

    def _path(self, step: int) -> epath.Path:
        return self.directory / str(step)

    def _read(self, step: int) -> tuple[Any, dict[str, Any]] | None:
        try:
            return trees.read(self._path(step), self.template)
        except RunError as error:
            logger.warning("warning: skipping the damaged checkpoint of step %d. %s", step, error)
            return None

    def _stored_loss(self, step: int) -> float | None:
        try:
            return trees.read_notes(self._path(step))["valid_loss"]
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            logger.warning(
                "warning: the checkpoint of step %d is damaged: %s", step, trees.brief(error)
            )
            return None
