"""Searches ever longer sums for errors, until a model gets all of them wrong."""

import copy
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from relpos_jax import config
from relpos_jax.errors import InputError, RunError, checks
from relpos_jax.metrics import tables
from relpos_jax.runs import software
from relpos_jax.storage import versioned
from relpos_jax.studies.long_sums import margins
from relpos_jax.tasks.algorithmic import examples, problems
from relpos_jax.training import Run

logger = logging.getLogger(__name__)

_FIXED = ("task", "data.problem", "data.use_positions", "model.", "position.shaw")
_FREE = (
    "model.features",
    "model.num_heads",
    "model.mlp_features",
    "model.dropout",
    "model.attention_dropout",
    "model.remat",
    "model.implementation",
    "position.shaw.initializer",
)


def write(run: Run, lengths: Sequence[int], count: int, output: Path, workdir: str = "") -> str:
    """Searches `count` sums of each length, saves after each length, and returns a table."""
    _check(run)
    checks.integer("--examples", count, 1)
    checks.integer("Each of --digits", min(lengths), 1)
    found: dict[str, Any] = {}
    about = {
        "workdir": workdir,
        "seed": run.config.seed,
        "data_seed": run.config.data.seed,
        "code": software.label(software.describe()),
    }
    rows = []
    for digits in sorted(set(lengths)):
        found[str(digits)] = worst = list(_worst_digits(run, digits, count))
        versioned.write(output, about | {"worst_by_length": found})
        wrong = sum(x["margin"] < 0 for x in worst)
        logger.info("%d digits: %d of %d sums have an error.", digits, wrong, count)
        least = min(x["margin"] for x in worst)
        rows.append(
            {
                "digits": str(digits),
                "sums with no error found": f"{count - wrong} of {count}",
                "least margin": f"{least:.2f}",
            }
        )
        if wrong == count:
            break
    return tables.markdown(rows)


def _worst_digits(run: Run, digits: int, count: int) -> Iterator[dict[str, Any]]:
    """For each of the sums that `relpos evaluate` would score, the digit with the least margin."""
    data = copy.deepcopy(run.config.data).unlock()
    data.update(test_lengths=(digits,), test_examples=count)
    task: Any = run.task
    example: Any
    for _, example in problems.draw(data, "unseen"):
        words = task.words.encode(examples.spell(example, "").split())
        ids, positions = np.array(words, np.int32), np.array(example.positions, np.int32)
        indices, found = map(np.asarray, margins.suspects(run.model, run.params, ids, positions))
        if not np.isfinite(found).all():
            raise RunError(f"The logits are not finite at {digits} digits. Give shorter --digits.")
        yield {"position": indices[found.argmin()] - 2 * digits - 2, "margin": found.min()}


def _check(run: Run) -> None:
    """Refuses a model that `margins` would compute wrongly."""
    wanted, given = (config.flatten(x.to_dict()) for x in (config.load("addition"), run.config))
    for name in sorted(wanted, key=lambda name: name != "task"):
        if name.startswith(_FIXED) and name not in _FREE and given[name] != wanted[name]:
            raise InputError(
                f"The run's {name} is {given[name]!r}, but this search needs {wanted[name]!r}, as "
                "in the config `addition`. Score the run with `relpos evaluate`."
            )
    scheme = run.config.position.scheme
    if {name.strip() for name in scheme.split("+")} - {"crowding", "log_scale"} != {"shaw"}:
        raise InputError(
            f"The run's position.scheme is {scheme!r}, but this search needs shaw, with at most "
            "crowding and log_scale. Score the run with `relpos evaluate`."
        )
