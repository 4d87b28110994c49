"""What a run is made from, with the runs that it descends from, and what they have trained on."""

import json

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax.errors import InputError
from relpos_jax.pretrained import files, loading
from relpos_jax.runs import examples, finished, provenance
from relpos_jax.runs.folder import Folder
from relpos_jax.schemes.table import all_parts
from relpos_jax.storage import trees
from relpos_jax.tasks.base import Task

_STARTS = ("init_from", "pretrained")
_DESCRIBING = ("config.json", "model.json", "tokenizer.json", "tokenizer_config.json")


def made_from(task: Task) -> provenance.MadeFrom:
    """Returns what a prepared task has read, and the code that it runs."""
    parts = all_parts(task.config.position.to_dict())
    kinds = {"task": type(task), **{f"scheme {part.name}": type(part) for part in parts}}
    own = {name: found for name, kind in kinds.items() if (found := provenance.of_code(kind))}
    return {**task.fingerprints(), **own, "package": provenance.package()}


def starting_weights(config: ConfigDict) -> provenance.MadeFrom:
    """Returns the record of the weights that a new run starts from, and of their ancestors."""
    part, name = _start(config)
    if not name:
        return {}
    if (parent := _parent(config)) is None:
        found = files.Files(name)
        texts = (
            json.dumps(found.json(x), sort_keys=True) for x in _DESCRIBING if found.optional(x)
        )
        return {part: provenance.fingerprint([files.weights_sha256(name), *texts], name)}
    theirs = finished.record(parent).get(provenance.KEY, {})
    weights = provenance.fingerprint([str(trees.read_params_notes(parent)["checksum"])], name)
    ancestry = {x: theirs[x] for x in ("train", *_STARTS) if x in theirs}
    return {part: {**weights, "made_from": ancestry}}


def trained_on(task: Task) -> np.ndarray | None:
    """Returns the examples of a new run and its ancestors. Refuses to hold out any of theirs."""
    own = task.sources["train"].examples if "train" in task.sources else None
    if (parent := _parent(task.config)) is None:
        return own
    theirs = examples.read(parent)
    if theirs is None and _has_the_same_data(task, parent):
        return own
    for split, source in task.sources.items():
        if not source.is_held_out or source.examples is None or own is None:
            continue
        held_out = f"The {provenance.title(split)} is held out of {source.fingerprint['file']}"
        remedy = "Give data.valid and data.test, as files that no earlier run has trained on."
        if theirs is None:
            raise InputError(
                f"{held_out}, but the run in {parent} has no list of what it trained on. {remedy}"
            )
        # What this run trains on too recurs in its own data, and is counted beside the scores.
        seen = np.isin(source.examples, np.setdiff1d(theirs, own))
        if seen.sum() > source.recurring * len(seen):
            raise InputError(
                f"{held_out}, but the model in {parent} has trained on {seen.sum():,} of those "
                f"{len(seen):,} examples. {remedy}"
            )
    return None if own is None or theirs is None else np.concatenate([own, theirs])


def has_parent(config: ConfigDict) -> bool:
    part, name = _start(config)
    return bool(name) and (part == "init_from" or loading.is_run(name))


def _start(config: ConfigDict) -> tuple[str, str]:
    if config.train.init_from:
        return "init_from", config.train.init_from
    return "pretrained", config.get("pretrained", {}).get("model", "")


def _parent(config: ConfigDict) -> epath.Path | None:
    """Returns the folder of the run that this one starts from, if it starts from a run."""
    return finished.serving(Folder(_start(config)[1]).path) if has_parent(config) else None


def _has_the_same_data(task: Task, parent: epath.Path) -> bool:
    """Says whether a run without ancestors read the same data, and held the same out of it."""
    record, now = finished.record(parent), task.fingerprints()
    then = record.get(provenance.KEY, {})
    held = [split for split, source in task.sources.items() if source.is_held_out]
    return (
        "train" in then.keys() - {*provenance.unknown(then), *provenance.differing(then, now)}
        and not then.keys() & _STARTS
        and not any(record["data"].get(split) for split in held)
    )
