"""A run's folder: who may write to it, and which config it belongs to."""

import contextlib
import glob
import logging
import os
import socket
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import filelock
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import tasks
from relpos_jax.config import RECORD_FIELDS, defaults, flatten
from relpos_jax.data import record as data_record
from relpos_jax.errors import InputError, RunError
from relpos_jax.runs import provenance, software
from relpos_jax.schemes import modules
from relpos_jax.schemes.table import all_parts
from relpos_jax.storage import atomic, finished, paths, remote, trees, versioned
from relpos_jax.tasks.base import Task

logger = logging.getLogger(__name__)

INCIDENTAL = frozenset(
    {
        "train.parallel",
        "train.accumulate",
        "train.sequence_shards",
        "train.log_every",
        "model.remat",
    }
)
"""The fields that change neither what a run learns nor which checkpoint it ends with."""

CHANGEABLE = INCIDENTAL | {"train.steps", "train.eval_every", "train.checkpoint_every"}
"""The fields that may differ when a run resumes."""


class Folder:
    """The files of one run."""

    def __init__(self, workdir: epath.PathLike) -> None:
        self.path = paths.locate(workdir)
        self.is_remote = paths.is_remote(self.path)
        if not self.is_remote:
            self.path = self.path.resolve()  # orbax needs absolute paths
        self.record = self.path / finished.RECORD
        self.results = self.path / finished.RESULTS
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.params = self.path / "params"
        self.previous = self.path / finished.PREVIOUS
        self._outputs = (
            self.results,
            self.metrics,
            self.events,
            self.checkpoints,
            self.params,
            self.previous,
        )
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
        trainers = {self.path, self.record, *self._outputs}
        others = (path for path in self.path.iterdir() if path not in trainers)
        return [p for p in others if not p.name.startswith((".", f"{self.params.name}.orbax"))]

    def download(self, task: Task) -> None:
        """Copies the task's files from a remote folder to the local one that it works in."""
        for path in self.task_paths() if self.is_remote else []:
            remote.copy(path, task.folder / path.name)

    def upload(self, task: Task) -> None:
        """Undoes `download`, and adds what the task has written since."""
        for path in Folder(task.folder).task_paths() if self.is_remote else []:
            remote.copy(path, self.path / path.name)

    def stored_config(self) -> ConfigDict:
        """Returns the config that the run has recorded."""
        return config_of(versioned.read(self.record))

    def admit(self, config: ConfigDict) -> None:
        """Raises unless `config` may train here. Clears away an attempt that saved nothing."""
        if not self.record.exists():
            for path in self._outputs:
                if path.exists():
                    raise InputError(f"{path} belongs to no known run. Use another workdir.")
            return
        prepared = versioned.read(self.record)["prepared"]
        steps = trees.saved_steps(self.checkpoints)
        if not steps and not self.results.exists() and self.has_weights():
            raise InputError(
                f"{self.params} holds a trained model, but the run's checkpoints and "
                f"{self.results.name} are gone, so training here would overwrite it. Restore "
                "them, or train in another workdir. There, train.init_from can start from it."
            )
        if not steps and not self.results.exists() and prepared is not None:
            # A vocabulary made for the old config must not serve the new one.
            stale = {*prepared, self.metrics.name, self.events.name, self.checkpoints.name}
            for path in list(self.path.iterdir()):
                if path.name in stale:
                    path.rmtree() if path.is_dir() else path.unlink()
            self.record.unlink()
            return
        changes = self._changes(config)
        if refused := [name for name in changes if name not in CHANGEABLE]:
            lines = "".join(f"  {name}: {changes[name]}\n" for name in refused)
            raise InputError(
                f"{self.path} holds a run with a different config:\n{lines}"
                "Use another workdir, or delete this one to start again."
            )
        done = (
            finished.results(self.path)["steps"] if self.results.exists() else max(steps, default=0)
        )
        if config.train.steps < done:
            raise InputError(
                f"train.steps is {config.train.steps}, but {self.path} has reached step {done}. "
                "Raise train.steps, or use another workdir."
            )
        if done < config.train.steps and self.results.exists() and not steps:
            raise InputError(
                f"Cannot continue the run: {self.checkpoints} has no checkpoint. In another "
                "workdir, train.init_from can start from its final parameters."
            )

    def has_weights(self) -> bool:
        """Says whether anything that was learnt is stored here."""
        saved = trees.saved_steps(self.checkpoints)
        return bool(saved) or self.params.exists() or self.previous.exists()

    def prepare(self, task: Task, begin: Callable[[Task], None]) -> None:
        """Calls `task.prepare`. For a new run, records the config and the files that this made."""
        if self.record.exists():
            self.download(task)
            if self.has_weights():
                self._check_prepared(task)
            else:
                begin(task)
            task.prepare()
            return
        record = {**task.config.to_dict(), **software.describe()}
        # A remote folder gets no file before the record names it.
        record.update(prepared=[] if self.is_remote else None, history=[])
        versioned.write(self.record, record)
        before = set(task.folder.iterdir())
        try:
            begin(task)
            task.prepare()
        finally:
            self.check_claim()
            record["prepared"] = sorted(path.name for path in set(task.folder.iterdir()) - before)
            versioned.write(self.record, record)
        self.upload(task)

    def _check_prepared(self, task: Task) -> None:
        """A task that misses its files would make them anew, for weights that need the old ones."""
        record = versioned.read(self.record)
        finished.check_vocabulary(self.path, record)
        made = record["prepared"] or ([data_record.FILE] if task.vocabulary_files else [])
        for name in {data_record.FILE, *task.vocabulary_files}.intersection(made):
            if not (task.folder / name).exists():
                raise InputError(
                    f"{self.path / name} is missing, so the run's weights cannot be tied to their "
                    "data and vocabulary. Restore it, or train in another workdir."
                )

    def reopen(self, task: Task, step: int, made_from: provenance.MadeFrom) -> None:
        """Marks the run as unfinished, and records what differs from `step` on."""
        self.check_claim()
        config, record, now = task.config, versioned.read(self.record), software.describe()
        known = record.get(provenance.KEY, {}) if step else {}
        record[provenance.KEY] = provenance.carried_on(known, made_from, self.path)
        record[modules.KEY] = modules.of(all_parts(config.position.to_dict()))
        record["vocabulary_sha256"] = finished.digests(task.folder, task.vocabulary_files)
        if self.results.exists():
            self._keep_model()
            self.results.unlink()
        changes = self._changes(config)
        latest = [record, *record["history"]][-1]
        if changes or any(latest[name] != value for name, value in now.items()):
            for name, change in changes.items():
                logger.info("From step %d on, %s: %s", step, name, change)
            record["history"].append({"step": step, "changes": changes, **now})
        versioned.write(self.record, {**record, **config.to_dict()})

    def _keep_model(self) -> None:
        self._drop_previous()
        # The results come last, since they mark the copy as whole.
        for path in (*self.task_paths(), self.params, self.metrics, self.record):
            remote.copy(path, self.previous / path.name)
        atomic.write(self.previous / finished.RESULTS, self.results.read_bytes())

    def _drop_previous(self) -> None:
        (self.previous / finished.RESULTS).unlink(missing_ok=True)
        self.previous.rmtree(missing_ok=True)

    def finish(self, results: dict[str, Any]) -> None:
        """Marks the run as finished, by writing its results. Only then does an earlier model go."""
        versioned.write(self.record, {**versioned.read(self.record), "scores": list(results)})
        versioned.write(self.results, results)
        self._drop_previous()

    def _changes(self, config: ConfigDict) -> dict[str, str]:
        old, new = (
            flatten(_with_defaults(side.to_dict())) for side in (self.stored_config(), config)
        )
        return {
            name: " -> ".join(repr(side[name]) if name in side else "absent" for side in (old, new))
            for name in sorted(old | new)
            if old.get(name, ...) != new.get(name, ...)
        }


def config_of(record: dict[str, Any]) -> ConfigDict:
    """Returns a config.json's locked config, with defaults for the fields that it predates."""
    stored = {name: value for name, value in record.items() if name not in RECORD_FIELDS}
    return ConfigDict(_with_defaults(stored)).lock()


def departures(config: ConfigDict) -> dict[str, Any]:
    """Returns the fields that differ from their defaults, which no later release will change."""
    values = flatten(_with_defaults(config.to_dict()))
    usual = flatten(_with_defaults({"task": config.task}))
    changed = {name: value for name, value in values.items() if usual.get(name, ...) != value}
    return {"task": config.task, **changed}


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    def merge(base: Any, value: Any) -> Any:
        if isinstance(value, dict):
            base = base if isinstance(base, dict) else {}
            return base | {name: merge(base.get(name), item) for name, item in value.items()}
        # JSON has turned tuples into lists.
        return tuple(merge(None, x) for x in value) if isinstance(value, list | tuple) else value

    base = merge(defaults().to_dict(), tasks.find(config["task"]).defaults())
    return merge(merge(None, base), config)
