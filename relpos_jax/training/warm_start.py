"""`train.init_from`: a new run that starts from another's vocabulary and weights."""

import logging

import jax
import numpy as np
from ml_collections import ConfigDict

from relpos_jax import tasks
from relpos_jax.config import flatten, of_record
from relpos_jax.errors import InputError
from relpos_jax.models.architecture import ADJUSTABLE
from relpos_jax.pretrained.retrofitting import is_zeroed
from relpos_jax.runs import code, finished
from relpos_jax.runs.folder import Folder
from relpos_jax.schemes.table import SOURCES, all_parts
from relpos_jax.storage import remote, trees
from relpos_jax.tasks.base import Params, Task
from relpos_jax.training import hosts, workspace

logger = logging.getLogger(__name__)

_SHARED = ("task", "data.vocab_kind", "data.tokenizer", "data.tree_clip", "pretrained.model")


def borrow_vocabulary(task: Task) -> None:
    """Gives a new run's task the files that the other run's task prepared."""
    if not task.config.train.init_from:
        return
    source, _ = _source(task.config)
    for name in task.vocabulary_files or finished.record(source.path)["prepared"] or ():
        remote.copy(source.path / name, task.folder / name)
    logger.info("The vocabulary is that of %s, whatever data.vocab_size says.", source.path)


def starting_params(task: Task, fresh: Params) -> Params:
    """Returns what a run's first step starts from. All hosts must call this."""
    if task.config.train.init_from:
        return hosts.load(lambda: (carried_over(task, fresh), {}), fresh)[0]
    params = task.start_from(fresh)
    is_imported = task.config.get("pretrained") and task.config.pretrained.model
    if params is not fresh and task.vocabulary_files and not is_imported:
        logger.warning(
            "warning: start_from gave weights, but this run has learnt a vocabulary of its own, "
            "which scrambles another run's embeddings. To keep its vocabulary, set train.init_from."
        )
    return params


def carried_over(task: Task, fresh: Params) -> Params:
    """Returns the other run's weights in the places of `fresh`, and zeros for an added scheme."""
    source, config = _source(task.config)
    theirs = workspace.private_copy(config, source)
    shapes = jax.eval_shape(theirs.init, jax.random.key(0))
    old = trees.by_name(trees.read_params(source.path, shapes)[0])
    parts = all_parts(task.config.position.to_dict())
    # Zeros leave the outputs as they were. But a user's scheme may be a network, which they kill.
    zeroed = [x for x in parts if x.zeroed or type(x) not in SOURCES]

    def carry(path: jax.tree_util.KeyPath, new: jax.Array) -> np.ndarray | jax.Array:
        name = trees.name(path)
        if name in old and old[name].shape == new.shape:
            return np.asarray(old.pop(name), new.dtype)
        if name in old or not {part.name for part in parts} & set(name.split("/")):
            raise InputError(
                f"{name} has the shape {new.shape} in this model, but "
                f"{old[name].shape if name in old else 'is missing'} in {source.path}. Give both "
                "the same sizes and options."
            )
        return np.zeros(new.shape, new.dtype) if is_zeroed(name.split("/"), zeroed) else new

    params = jax.tree.map_with_path(carry, fresh)
    if old:
        logger.warning(
            "warning: this model has no place for %d arrays of %s, such as %s. They are left out.",
            *(len(old), source.path, min(old)),
        )
    return params


def _source(config: ConfigDict) -> tuple[Folder, ConfigDict]:
    """Returns the other run and its config, if its weights would mean the same under `config`."""
    given = Folder(config.train.init_from)
    remote.connect(given.path)
    source = Folder(finished.serving(given.path))
    if not (source.record.exists() and source.params.exists()):
        raise InputError(
            f"train.init_from is {config.train.init_from}, which holds no finished run. Give the "
            "--workdir of one."
        )
    record = finished.record(source.path)
    finished.check_vocabulary(source.path, record)
    code.load(record)
    stored = tasks.completed(of_record(record))
    theirs, ours = flatten(stored.to_dict()), flatten(config.to_dict())
    sizes = (
        x for x in ours if x.startswith("model.") and x.removeprefix("model.") not in ADJUSTABLE
    )
    if differing := [name for name in (*_SHARED, *sizes) if theirs.get(name) != ours.get(name)]:
        flags = " ".join(f"--config.{name}={theirs.get(name)}" for name in differing)
        raise InputError(
            f"{differing[0]} is {ours.get(differing[0])!r}, but the run in {source.path} has "
            f"{theirs.get(differing[0])!r}. Set {flags}, or start from --config {source.record}."
        )
    if theirs.get("pretrained.fade_steps"):
        raise InputError(
            f"The run in {source.path} has faded its absolute embedding, which train.init_from "
            "would bring back. Give a language model's run as pretrained.model instead."
        )
    return source, stored
