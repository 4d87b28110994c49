"""A task's own files, which are local wherever the run's folder is and whichever host this is."""

import shutil
import tempfile
import weakref
from collections.abc import Callable

import jax
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import tasks
from relpos_jax.errors import InputError
from relpos_jax.runs import provenance
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import atomic, remote
from relpos_jax.tasks.base import Task
from relpos_jax.training import hosts, resuming


def create_task(config: ConfigDict, folder: Folder) -> Task:
    """Returns the config's task, in the run's folder if it may write there, else in its own."""
    if hosts.is_first() and not folder.is_remote:
        return tasks.find(config.task)(config, folder.path)
    return private_task(config)


def private_task(config: ConfigDict) -> Task:
    """Returns the config's task in an empty folder, which lasts as long as the task."""
    kind, private = tasks.find(config.task), tempfile.mkdtemp(prefix="relpos-")
    task = kind(config, epath.Path(private))
    weakref.finalize(task, shutil.rmtree, private, ignore_errors=True)
    return task


def private_copy(config: ConfigDict, folder: Folder) -> Task:
    """Returns `private_task` with a copy of the files that the task of a run has stored."""
    task = private_task(config)
    for path in folder.task_paths():
        remote.copy(path, task.folder / path.name)
    return task


def share(task: Task) -> None:
    """Gives the other hosts' tasks the files of the first's."""
    if jax.process_count() == 1:
        return

    def read() -> dict[str, bytes]:
        found = (file for path in Folder(task.folder).task_paths() for file in remote.files(path))
        return {str(file.relative_to(task.folder)): file.read_bytes() for file in found}

    for name, content in hosts.on_first(read).items():
        if not hosts.is_first():
            atomic.write(task.folder / name, content)


def prepare(task: Task, folder: Folder, begin: Callable[[Task], None]) -> None:
    """Prepares the first host's task, and then the others, as if they resumed its run.

    So all have one vocabulary. `begin` comes first in a run that has no weights yet.
    """
    hosts.on_first(resuming.prepare, folder, task, begin)
    share(task)
    hosts.on_each(lambda: None if hosts.is_first() else task.prepare())
    first, *others = hosts.on_each(task.fingerprints)
    for index, other in enumerate(others, 1):
        if parts := provenance.differing(first, other):
            raise InputError(
                f"On host {index}, {provenance.describe(parts, other)} is not that of host 0. Give "
                "every host the same files."
            )
