"""A finished run without the training."""

from relpos_jax.runs.folder import Folder
from relpos_jax.storage import trees, versioned


def store(task, params):
    """Makes a prepared task's folder that of a finished run."""
    folder, writer = Folder(task.folder), trees.Writer()
    versioned.write(folder.record, task.config.to_dict())
    versioned.write(folder.results, {})
    writer.start(folder.params, params, {})
    writer.wait()
