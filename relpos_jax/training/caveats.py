"""What a reader of any task's scores has to know, for results.json, the summary and the report."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from etils import epath

from relpos_jax.runs import examples, provenance
from relpos_jax.schemes.table import from_config, of_decoder
from relpos_jax.tasks.base import Task
from relpos_jax.training import lineage, reach


def of(task: Task, folder: epath.Path, scores: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of results.json, for a task that has read its test data."""
    train, test = task.sources.get("train"), task.sources.get("test")
    trained_on = examples.read(folder)
    is_unlisted = trained_on is None and test and lineage.has_parent(task.config)
    if trained_on is None and train:
        trained_on = train.examples
    count = None
    if trained_on is not None and test and test.examples is not None:
        count = int(np.isin(test.examples, trained_on).sum())
    found: dict[str, Any] = {"test_in_training": count, "caveats": []}
    if is_unlisted:
        found["caveats"].append(
            "The run that this one started from may have trained on the test examples: there is "
            "no list to tell by."
        )
    # Scoring again need not read the training data, so the results keep its length.
    found["train_longest"] = trained = scores.get("train_longest") or (train and train.longest)
    if trained and test and test.longest:
        arch, position = task.model.arch, task.config.position.to_dict()  # type: ignore[attr-defined]
        sizes = arch.features, arch.num_heads, arch.head_dim
        for scheme in filter(None, [from_config(position), of_decoder(position)]):
            found["caveats"] += reach.caveats(scheme, sizes, trained, test.longest)
    if ":" in task.config.task:  # So that a report need not import it.
        numbers = [name for name, x in scores.items() if isinstance(x, Real)]
        metric = task.main_metric(numbers)
        facts = repr(task.scored_on(scores, metric or ""))
        found["compared_by"] = {"metric": metric, **provenance.fingerprint([facts], "scored_on")}
    return found


def sentences(results: Mapping[str, Any]) -> list[str]:
    """Returns all that the results say against their own scores."""
    lines, made_from = list(results.get("caveats", [])), results.get(provenance.KEY, {})
    if count := results.get("test_in_training"):
        lines.append(f"Test examples that also occur in training: {count:,}.")
    if steps := results.get("rescheduled_at"):
        lines.append(
            f"Not the scores of one unbroken run: train.steps changed at step {steps[-1]}, "
            "while the rate was decaying. For those, use another --workdir."
        )
    if parts := provenance.mixed(made_from):
        lines.append(f"Made with several versions of {provenance.describe(parts, made_from)}.")
    return lines
