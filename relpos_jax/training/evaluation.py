"""Scoring a finished run again, on other data or with other settings."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from etils import epath

from relpos_jax import config as configs
from relpos_jax import tasks
from relpos_jax.errors import InputError
from relpos_jax.runs import code, provenance
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import remote, trees
from relpos_jax.storage.outputs import replacing
from relpos_jax.training import caveats, lineage, runs, workspace

# How the entries of results.json begin that scoring cannot change.
_OF_TRAINING = (
    *("format_version", "selected", "steps", "parameters", "rescheduled_at", "tokens_per_second"),
    *("train", "dropped_", "sample_", "stored_pairs", "vocab_size"),
)
_OF_READING = {"data.test", "data.encoding"}


def evaluate(
    workdir: epath.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    outputs: epath.PathLike | None = None,
    devices: Sequence[jax.Device] | None = None,
    trust_code: bool = False,
) -> runs.Run:
    """Returns the run with new `results`, and writes nothing into its folder.

    `overrides` are config fields by dotted name, such as `data.test` or `decode.beam_size`. The
    files behind the scores, such as the hypotheses, are copied into the folder `outputs`.
    `trust_code` lets the run's own scheme, task or problem be imported.
    """
    overrides, parallel = dict(overrides or {}), runs.parallel_over(devices)
    path, record, stored = runs.read_finished(Folder(workdir))
    with code.trusting(trust_code):
        code.load(record, with_data=True)
        config = tasks.completed(configs.of_record(record))
    _check(overrides, tasks.find(config.task))
    if "data.corpus" in overrides:
        overrides = {"data.train": "", "data.valid": "", "data.test": "", **overrides}
    configs.override(config, overrides)
    # With only other test data, the stored validation scores stand, and need no file.
    others = {name for name in overrides if not name.endswith("_column")} - _OF_READING
    splits = ("valid", "test") if others or "data.test" not in overrides else ("test",)

    task = workspace.private_copy(config, Folder(path))
    for file in remote.files(task.folder):
        os.utime(file, (0, 0))  # So that what the task writes can be told from the run's files.
    task.prepare_scoring(splits)
    made_from = _made_from(record.get(provenance.KEY, {}), task, epath.Path(path))
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    params = parallel.placement.replicate(trees.read_params(epath.Path(path), shapes)[0])
    scores = task.test(params, parallel.for_task(task))
    kept = {
        name: value
        for name, value in stored.items()
        if name.startswith(_OF_TRAINING) or ("valid" not in splits and name.startswith("valid_"))
    }
    if outputs is not None:
        with replacing(outputs, ["outputs"]) as drafts:
            for file in filter(os.path.getmtime, remote.files(task.folder)):
                remote.copy(file, epath.Path(drafts / file.relative_to(task.folder)))
    results = {**kept, **scores, provenance.KEY: made_from}
    results |= caveats.of(task, epath.Path(path), results)
    return runs.Run(config, task, params, parallel, results)


def _made_from(
    before: provenance.MadeFrom, task: tasks.Task, path: epath.Path
) -> provenance.MadeFrom:
    """Training data gives a baseline or a held-out split here, so it must be the run's own."""
    now = lineage.made_from(task)
    scored = {part: now.pop(part) for part in ("valid", "test") if part in now}
    if "train" not in task.sources:
        now.pop("train", None)
    return provenance.carried_on(before, now, path) | scored


def _check(overrides: Mapping[str, Any], kind: type[tasks.Task]) -> None:
    sections = [f"{name}." for name in kind.defaults()] or ["data."]
    free = tuple(sections if kind.scoring_fields is None else kind.scoring_fields)
    for name, value in overrides.items():
        if not any(name == x or (x.endswith(".") and name.startswith(x)) for x in free):
            listed = ", ".join(f"{x}*" if x.endswith(".") else x for x in free)
            raise InputError(f"{name} has no say in scoring a trained model. You can set {listed}.")
        if value == "" and name in ("data.valid", "data.test"):
            raise InputError(f"{name} is empty. Give a file, or leave it as the run had it.")
