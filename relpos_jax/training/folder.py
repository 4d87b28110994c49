"""A run's folder: who may write to it, and which config it belongs to."""

import contextlib
import glob
import json
import logging
import os
import uuid
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import tasks
from relpos_jax.config import defaults, flatten
from relpos_jax.errors import InputError, RunError
from relpos_jax.tasks.base import Task
from relpos_jax.training import buckets, software
from relpos_jax.training.checkpoints import saved_steps

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

INCIDENTAL = frozenset({"train.parallel", "train.accumulate", "train.log_every", "model.remat"})
"""The fields that change neither what a run learns nor which checkpoint it ends with."""

CHANGEABLE = INCIDENTAL | {"train.steps", "train.eval_every", "train.checkpoint_every"}
"""The fields that may differ when a run resumes."""

RECORD_FIELDS = ("format_version", "versions", "commit", "prepared", "history")
"""What config.json holds beside the config."""


class Folder:
    """The files of one run."""

    def __init__(self, workdir: epath.PathLike) -> None:
        self.path = locate(workdir)
        self.in_bucket = buckets.holds(self.path)
        if not self.in_bucket:
            self.path = self.path.resolve()  # orbax needs absolute paths
        self.record = self.path / "config.json"
        self.results = self.path / "results.json"
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.params = self.path / "params"
        self._outputs = (self.results, self.metrics, self.events, self.checkpoints, self.params)
        self._lock, self._token = self.path / ".lock", uuid.uuid4().hex.encode()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Creates the folder and keeps other trainers out. The system frees a dead one's lock."""
        if glob.has_magic(os.fspath(self.path)):
            # orbax would take the path for a pattern, and write checkpoints that it cannot read.
            raise InputError(
                f"The workdir {self.path} contains [, * or ?. Use a path without them."
            )
        if self.in_bucket:
            buckets.connect(self.path)
            yield  # See `claim`.
            return
        lock = filelock.FileLock(self._lock, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Wait for it, or use another workdir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path} as a workdir: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def claim(self) -> None:
        """Takes a bucket's folder over. A lock there would outlive a preempted trainer."""
        if self.in_bucket:
            buckets.write(self._lock, self._token)

    def check_claim(self) -> None:
        """Raises if a later trainer has claimed the folder. Call it before writing there."""
        if self.in_bucket and not (self._lock.exists() and self._lock.read_bytes() == self._token):
            raise RunError(
                f"Another process has begun to train in {self.path}, so this one has stopped. "
                "Give each run its own workdir."
            )

    def task_paths(self) -> list[epath.Path]:
        """Returns what the folder holds beside the trainer's own files."""
        own = {self.path, self.record, *self._outputs}
        paths = (path for path in self.path.iterdir() if path not in own)
        return [p for p in paths if not p.name.startswith((".", f"{self.params.name}.orbax"))]

    def download(self, task: Task) -> None:
        """Copies the task's files from a bucket to the local folder that it works in."""
        for path in self.task_paths() if self.in_bucket else []:
            buckets.download(path, task.folder / path.name)

    def upload(self, task: Task) -> None:
        """Undoes `download`, and adds what the task has written since."""
        for path in Folder(task.folder).task_paths() if self.in_bucket else []:
            buckets.upload(path, self.path / path.name)

    def stored_config(self) -> ConfigDict:
        """Returns the config that the run has recorded."""
        return config_of(read_json(self.record))

    def admit(self, config: ConfigDict) -> None:
        """Raises unless `config` may train here. Clears away an attempt that saved nothing."""
        if not self.record.exists():
            for path in self._outputs:
                if path.exists():
                    raise InputError(f"{path} belongs to no known run. Use another workdir.")
            return
        prepared = read_json(self.record)["prepared"]
        steps = saved_steps(self.checkpoints)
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
        done = read_json(self.results)["steps"] if self.results.exists() else max(steps, default=0)
        if config.train.steps < done:
            raise InputError(
                f"train.steps is {config.train.steps}, but {self.path} has reached step {done}. "
                "Raise train.steps, or use another workdir."
            )
        if done < config.train.steps and self.results.exists() and not steps:
            raise InputError(f"Cannot continue the run: {self.checkpoints} has no checkpoint.")

    def prepare(self, task: Task) -> None:
        """Calls `task.prepare`. For a new run, records the config and the files that this made."""
        if self.record.exists():
            self.download(task)
            task.prepare()
            return
        record = {"format_version": FORMAT_VERSION, **task.config.to_dict(), **software.describe()}
        # A bucket gets no file before the record names it.
        record.update(prepared=[] if self.in_bucket else None, history=[])
        write_json(self.record, record)
        before = set(task.folder.iterdir())
        try:
            task.prepare()
        finally:
            self.check_claim()
            record["prepared"] = sorted(path.name for path in set(task.folder.iterdir()) - before)
            write_json(self.record, record)
        self.upload(task)

    def reopen(self, config: ConfigDict, step: int) -> None:
        """Marks the run as unfinished, and records what differs from `step` on."""
        self.check_claim()
        self.results.unlink(missing_ok=True)
        record, changes, now = read_json(self.record), self._changes(config), software.describe()
        latest = [record, *record["history"]][-1]
        if changes or any(latest[name] != value for name, value in now.items()):
            for name, change in changes.items():
                logger.info("From step %d on, %s: %s", step, name, change)
            record["history"].append({"step": step, "changes": changes, **now})
            write_json(self.record, {**record, **config.to_dict()})

    def _changes(self, config: ConfigDict) -> dict[str, str]:
        old, new = (
            flatten(_with_defaults(side.to_dict())) for side in (self.stored_config(), config)
        )
        return {
            name: " -> ".join(repr(side[name]) if name in side else "absent" for side in (old, new))
            for name in sorted(old | new)
            if old.get(name, ...) != new.get(name, ...)
        }


def locate(workdir: epath.PathLike) -> epath.Path:
    """Returns the path of a local folder, or of one in a Google Cloud Storage bucket."""
    text = os.fspath(workdir)
    if not buckets.holds(text) and ("://" in text or text.startswith("gs:")):
        raise InputError(
            f"The workdir {text} is a URL that cannot be used. Give a local folder, or "
            "gs://BUCKET/FOLDER."
        )
    return epath.Path(text).expanduser()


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


def read_json(path: epath.Path) -> dict[str, Any]:
    """Returns a run's config.json or results.json, if this release knows its format."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Is this a run's folder?") from error
    if not isinstance(values, dict) or "format_version" not in values:
        raise InputError(f"{path} was not written by relpos_jax. Use another workdir.")
    if values["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {values['format_version']}, but this release reads "
            f"version {FORMAT_VERSION}. Upgrade relpos-jax."
        )
    return values


def write_json(path: epath.Path, values: dict[str, Any]) -> None:
    """Writes `values`, which may hold NumPy numbers, in one atomic move."""
    text = json.dumps(values, indent=2, default=lambda x: x.tolist())
    buckets.write(path, f"{text}\n".encode())


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    def merge(base: Any, value: Any) -> Any:
        if isinstance(value, dict):
            base = base if isinstance(base, dict) else {}
            return base | {name: merge(base.get(name), item) for name, item in value.items()}
        # JSON has turned tuples into lists.
        return tuple(merge(None, x) for x in value) if isinstance(value, list | tuple) else value

    base = merge(defaults().to_dict(), tasks.find(config["task"]).defaults())
    return merge(merge(None, base), config)
