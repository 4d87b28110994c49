"""A run's folder: its files, and who may write to them."""

import contextlib
import glob
import logging
import os
import socket
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import filelock
from etils import epath

from relpos_jax.errors import InputError, RunError
from relpos_jax.runs import examples, finished
from relpos_jax.storage import atomic, paths, remote, trees, versioned

logger = logging.getLogger(__name__)


class Folder:
    """The files of one run."""

    def __init__(self, workdir: epath.PathLike) -> None:
        self.path = paths.resolved(paths.locate(workdir))  # orbax needs absolute paths
        self.is_remote = paths.is_remote(self.path)
        self.record = self.path / finished.RECORD
        self.results = self.path / finished.RESULTS
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.params = self.path / "params"
        self.previous = self.path / finished.PREVIOUS
        logs, weights = (self.metrics, self.events), (self.checkpoints, self.params, self.previous)
        self.outputs = (self.results, *logs, *weights)
        self._trainer = self.path / ".trainer"
        self._lock, self._token = self.path / ".lock", uuid.uuid4().hex.encode()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Creates the folder and keeps other trainers out. The system frees a dead one's lock."""
        if glob.has_magic(os.fspath(self.path)):
            # orbax would take the path for a pattern, and write checkpoints that it cannot read.
            raise InputError(
                f"The workdir {self.path} contains [, * or ?. Use a path without them."
            )
        if self.is_remote:
            remote.connect(self.path)
            yield  # See `claim`.
            return
        lock = filelock.FileLock(self._lock, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise self._taken() from None
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as a workdir: {error.strerror}. Give a folder that you "
                "may write to."
            ) from error
        try:
            yield
        finally:
            self._trainer.unlink(missing_ok=True)
            lock.release()

    def await_turn(self, seconds: float) -> None:
        """Waits for a trainer that is on its way out. Raises `InputError` if it stays."""
        if self.is_remote or not self._lock.exists():
            return
        lock = filelock.FileLock(self._lock)
        with contextlib.suppress(filelock.Timeout), lock.acquire(timeout=0):
            return
        logger.warning("Waiting for another process%s to leave %s.", self._name(), self.path)
        with contextlib.suppress(filelock.Timeout), lock.acquire(timeout=seconds):
            return
        raise self._taken()

    def _taken(self) -> InputError:
        return InputError(
            f"Another process{self._name()} is training in {self.path}. Wait for it, end it, or "
            "use another workdir."
        )

    def _name(self) -> str:
        with contextlib.suppress(OSError):
            return f" ({self._trainer.read_text()})"
        return ""

    def claim(self) -> None:
        """Takes a remote folder over. A lock there would outlive a preempted trainer."""
        if self.is_remote:
            atomic.write(self._lock, self._token)
        else:
            atomic.write(self._trainer, f"{os.getpid()} on {socket.gethostname()}".encode())

    def check_claim(self) -> None:
        """Raises if a later trainer has claimed the folder. Call it before writing there."""
        if self.is_remote and not (self._lock.exists() and self._lock.read_bytes() == self._token):
            raise RunError(
                f"Another process has begun to train in {self.path}, so this one has stopped. "
                "Give each run its own workdir."
            )

    def task_paths(self) -> list[epath.Path]:
        """Returns what the folder holds beside the trainer's own files."""
        trainers = {self.path, self.record, *self.outputs}
        others = (path for path in self.path.iterdir() if path not in trainers)
        return [p for p in others if not p.name.startswith((".", f"{self.params.name}.orbax"))]

    def download(self, local: epath.Path) -> None:
        """Copies the task's files from a remote folder to the local one that it works in."""
        for path in self.task_paths() if self.is_remote else []:
            remote.copy(path, local / path.name)

    def upload(self, local: epath.Path) -> None:
        """Undoes `download`, and adds what the task has written since."""
        for path in Folder(local).task_paths() if self.is_remote else []:
            remote.copy(path, self.path / path.name)

    def clear(self, prepared: Iterable[str]) -> None:
        """Deletes what an attempt that saved no weights has left, and none of the user's files."""
        stale = {*prepared, examples.FILE, *(path.name for path in self.outputs)}
        for path in list(self.path.iterdir()):
            if path.name in stale:
                path.rmtree() if path.is_dir() else path.unlink()
        self.record.unlink()

    def has_weights(self) -> bool:
        """Says whether anything that was learnt is stored here."""
        saved = trees.saved_steps(self.checkpoints)
        return bool(saved) or self.params.exists() or self.previous.exists()

    def unfinish(self) -> None:
        """Marks a finished run as unfinished, and keeps a copy of its model meanwhile."""
        if not self.results.exists():
            return
        self._drop_previous()
        # The results come last, since they mark the copy as whole.
        for path in (*self.task_paths(), self.params, self.metrics, self.record):
            remote.copy(path, self.previous / path.name)
        atomic.write(self.previous / finished.RESULTS, self.results.read_bytes())
        self.results.unlink()

    def _drop_previous(self) -> None:
        (self.previous / finished.RESULTS).unlink(missing_ok=True)
        self.previous.rmtree(missing_ok=True)

    def note_divergence(self, how: str) -> None:
        self.check_claim()
        versioned.write(self.record, {**versioned.read(self.record), finished.DIVERGED: how})

    def finish(self, results: dict[str, Any]) -> None:
        """Marks the run as finished, by writing its results. Only then does an earlier model go."""
        versioned.write(self.record, {**versioned.read(self.record), "scores": list(results)})
        versioned.write(self.results, results)
        self._drop_previous()
