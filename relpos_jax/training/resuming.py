"""Which config a run's folder admits, and what its config.json records each time that it starts."""

import logging
from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax import tasks
from relpos_jax.config import fields
from relpos_jax.errors import InputError
from relpos_jax.runs import code, examples, finished, provenance, software
from relpos_jax.runs.folder import Folder
from relpos_jax.schemes.table import all_parts
from relpos_jax.storage import trees, versioned
from relpos_jax.tasks.base import Task
from relpos_jax.training import lineage

logger = logging.getLogger(__name__)


def admit(folder: Folder, config: ConfigDict) -> None:
    """Raises unless `config` may train here. Clears away an attempt that saved nothing."""
    if not folder.record.exists():
        for path in folder.outputs:
            if path.exists():
                raise InputError(f"{path} belongs to no known run. Use another workdir.")
        return
    prepared = versioned.read(folder.record)["prepared"]
    steps, is_finished = trees.saved_steps(folder.checkpoints), folder.results.exists()
    if not steps and not is_finished and folder.has_weights():
        raise InputError(
            f"{folder.params} holds a trained model, but the run's checkpoints and "
            f"{folder.results.name} are gone, so training here would overwrite it. Restore "
            "them, or train in another workdir. There, train.init_from can start from it."
        )
    if not steps and not is_finished and prepared is not None:
        return folder.clear(prepared)  # A vocabulary for the old config must not serve the new one.
    changes = _changes(folder, config)
    if refused := [name for name in changes if name not in fields.CHANGEABLE]:
        lines = "".join(f"  {name}: {changes[name]}\n" for name in refused)
        raise InputError(
            f"{folder.path} holds a run with a different config:\n{lines}To go on as it began, "
            f"give --config {folder.record}. Else use another workdir, or delete this one."
        )
    done = finished.results(folder.path)["steps"] if is_finished else max(steps, default=0)
    if config.train.steps < done:
        raise InputError(
            f"train.steps is {config.train.steps}, but {folder.path} has reached step {done}. "
            "Raise train.steps, or use another workdir."
        )
    if done < config.train.steps and is_finished and not steps:
        raise InputError(
            f"Cannot continue the run: {folder.checkpoints} has no checkpoint. In another "
            "workdir, train.init_from can start from its final parameters."
        )


def prepare(folder: Folder, task: Task, begin: Callable[[Task], None]) -> None:
    """Calls `task.prepare`. For a new run, records the config and the files that this made."""
    if folder.record.exists():
        folder.download(task.folder)
        if folder.has_weights():
            _check_prepared(folder, task)
        else:
            begin(task)
        return task.prepare()
    record = {**task.config.to_dict(), **software.describe()}
    record[code.KEY] = code.of(all_parts(task.config.position.to_dict()))
    # A remote folder gets no file before the record names it.
    record.update(prepared=[] if folder.is_remote else None, history=[])
    versioned.write(folder.record, record)
    before = set(task.folder.iterdir())
    try:
        begin(task)
        task.prepare()
    finally:
        folder.check_claim()
        record["prepared"] = sorted(path.name for path in set(task.folder.iterdir()) - before)
        versioned.write(folder.record, record)
    folder.upload(task.folder)


def reopen(folder: Folder, task: Task, step: int) -> None:
    """Marks the run as unfinished, and records what differs from `step` on."""
    folder.check_claim()
    config, record, now = task.config, versioned.read(folder.record), software.describe()
    made_from = lineage.made_from(task)
    if step:  # It no longer needs the run that it started from.
        made_from = provenance.carried_on(record[provenance.KEY], made_from, folder.path)
    else:
        made_from |= lineage.starting_weights(config)
        examples.write(folder.path, lineage.trained_on(task))
    record[provenance.KEY] = made_from
    record.pop(finished.DIVERGED, None)
    record[code.KEY] = code.of(all_parts(config.position.to_dict()))
    record["vocabulary_sha256"] = finished.digests(task.folder, task.vocabulary_files)
    folder.unfinish()
    changes, latest = _changes(folder, config), [record, *record["history"]][-1]
    if changes or any(latest[name] != value for name, value in now.items()):
        for name, change in changes.items():
            logger.info("From step %d on, %s: %s", step, name, change)
        record["history"].append({"step": step, "changes": changes, **now})
    versioned.write(folder.record, {**record, **config.to_dict()})


def _check_prepared(folder: Folder, task: Task) -> None:
    """A task that misses its files would make them anew, for weights that need the old ones."""
    record = versioned.read(folder.record)
    finished.check_vocabulary(folder.path, record)
    for name in set(task.vocabulary_files).intersection(record["prepared"] or ()):
        if not (task.folder / name).exists():
            raise InputError(
                f"{folder.path / name} is missing, and the run's weights mean nothing without it. "
                "Restore it, or train in another workdir."
            )


def _changes(folder: Folder, config: ConfigDict) -> dict[str, str]:
    stored = tasks.completed(configs.of_record(versioned.read(folder.record)))
    old, new = fields.read_by(stored), fields.read_by(config)
    return {
        name: " -> ".join(repr(side[name]) if name in side else "absent" for side in (old, new))
        for name in fields.differing(old, new)
    }
