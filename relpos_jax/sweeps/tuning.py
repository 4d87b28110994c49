"""A tuned variant's grid of trials, and the choice among them by validation scores.

The choice is never stored. It follows from the trials' folders, whichever machine filled them.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from relpos_jax import config as configs
from relpos_jax import tasks
from relpos_jax.config import fields
from relpos_jax.errors import InputError, checks
from relpos_jax.runs import finished
from relpos_jax.storage import paths

SEEDS = range(2_000_000_000, 2_000_001_000)
"""Trials take the first of these that is not a final seed."""

_BEST = {
    "lowest": {"loss", "perplexity", "bits", "error"},
    "highest": {"accuracy", "bleu", "chrf", "matthews", "f1"},
}
"""The words in a score's name that tell its direction."""


@dataclasses.dataclass(frozen=True)
class Point:
    """One combination of a grid's values."""

    settings: dict[str, Any]
    trial: str
    """The name of its trial's folder under `runs/`."""
    runs: dict[str, str]
    """The same for each final seed. They are trained only if this point is chosen."""


class Trial(NamedTuple):
    settings: dict[str, Any]
    state: str
    score: float | None
    """On validation data. None unless the state is "finished"."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """What a grid's trials have shown so far."""

    trials: list[Trial]
    by: list[str]
    """A score is the mean of these entries of results.json."""
    best: str
    """Whether the "lowest" or the "highest" score wins. Empty until a trial has finished."""
    chosen: Point | None
    """None until every trial has finished or diverged, and if all have diverged."""

    @property
    def all_diverged(self) -> bool:
        return all(trial.state == "diverged" for trial in self.trials)

    @property
    def edges(self) -> dict[str, str]:
        """The fields whose chosen value is the "lowest" or the "highest" of several numbers."""
        found = {}
        for name, value in self.chosen.settings.items() if self.chosen else ():
            tried = [x.settings[name] for x in self.trials if is_number(x.settings[name])]
            if is_number(value) and min(tried) < max(tried) and value in (min(tried), max(tried)):
                found[name] = "lowest" if value == min(tried) else "highest"
        return found


@dataclasses.dataclass(frozen=True)
class Tuning:
    seed: int
    points: list[Point]
    choose_by: list[str]
    """If empty, the counterpart of the task's main score."""
    best: str | None

    @classmethod
    def of_record(cls, values: Mapping[str, Any]) -> "Tuning":
        points = [Point(**fields.with_tuples(point)) for point in values["points"]]
        return cls(**{**values, "points": points})

    def choice(self, workdir: epath.PathLike) -> Choice:
        """Reads the trials. Of equal scores the lower validation loss wins, then the earlier."""
        folders = [paths.locate(workdir) / "runs" / point.trial for point in self.points]
        states = list(map(finished.state, folders))
        done = {i: _results(x) for i, x in enumerate(folders) if states[i] == "finished"}
        by, best, scores = self.choose_by, "", {}
        if done:
            by = by or [_counterpart(folders[min(done)], list(done.values()))]
            best = self.best or direction(by)
        for index, results in done.items():
            if math.isfinite(score := _score(results, by, folders[index])):
                scores[index] = score
            else:
                states[index] = "diverged"
        chosen, sign = None, 1 if best == "lowest" else -1
        if scores and {*states} <= {"finished", "diverged"}:
            chosen = self.points[min(scores, key=lambda i: (sign * scores[i], _loss(done[i])))]
        trials = [Trial(x.settings, states[i], scores.get(i)) for i, x in enumerate(self.points)]
        return Choice(trials, by, best, chosen)


def grid(tune: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns every combination of the values.

    >>> grid({"a": [1, 2], "b": ["x"]})
    [{'a': 1, 'b': 'x'}, {'a': 2, 'b': 'x'}]
    """
    lists = {name: x.tolist() if isinstance(x, np.ndarray) else x for name, x in tune.items()}
    for name, values in lists.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"tune has {values!r} for {name}. Give a list of the values to try.")
    combinations = itertools.product(*fields.with_tuples(list(map(list, lists.values()))))
    return [dict(zip(lists, values, strict=True)) for values in combinations]


def checked_names(choose_by: str | Sequence[str], best: str | None) -> list[str]:
    """Returns `choose_by` as a list, if it names validation scores of a known direction."""
    names = [choose_by] if isinstance(choose_by, str) else list(choose_by)
    for name in names:
        if not str(name).startswith("valid_"):
            raise InputError(
                f"choose_by has {name!r}, but settings are chosen on validation data alone. Give "
                "entries of results.json that start with valid_."
            )
    if best is not None:
        checks.choice("best", best, _BEST)
    elif names:
        direction(names)
    return names


def direction(names: Sequence[str]) -> str:
    """Says whether the "lowest" or the "highest" mean of these scores is the best."""
    told = [[best for best, words in _BEST.items() if words & {*x.split("_")}] for x in names]
    if any(len(found) != 1 or found != told[0] for found in told):
        raise InputError(
            f"It is not clear whether a lower or a higher {' + '.join(names)} is better. Give add "
            'best="lowest" or best="highest", or another choose_by.'
        )
    return told[0][0]


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def label(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _results(folder: epath.Path) -> dict[str, Any]:
    fields.refuse_changed_by_hand(finished.record(folder), folder)
    results = finished.results(folder)
    return {"valid_loss": _loss(results), **results}


def _loss(results: Mapping[str, Any]) -> float:
    """The validation loss of the parameters that were scored."""
    return results["selected"]["valid_losses"][results["selected"]["name"]]


def _counterpart(folder: epath.Path, trials: Sequence[Mapping[str, Any]]) -> str:
    """The task's main score on validation data or, if it has none, the validation loss."""
    first = trials[0]
    numbers = [name for name, value in first.items() if is_number(value)]
    if "compared_by" in first:  # A task of the user's, which need not be imported.
        main = first["compared_by"]["metric"] or "loss"
    else:
        config = configs.of_record(finished.record(folder))
        main = tasks.find(config.task)(config, folder).main_metric(numbers) or "loss"
    if main == "perplexity" and len({(x.get("tokens"), x.get("vocab_size")) for x in trials}) > 1:
        main = "bits_per_byte"  # Perplexities compare only under one vocabulary.
    bare = main.removeprefix("test_").removeprefix("unseen_").removeprefix("valid_")
    return next(x for x in (f"valid_{main}", f"valid_{bare}", "valid_loss") if x in numbers)


def _score(results: Mapping[str, Any], names: Sequence[str], folder: epath.Path) -> float:
    known = [name for name, x in results.items() if name.startswith("valid_") and is_number(x)]
    if missing := [name for name in names if name not in known]:
        raise InputError(
            f"The trial in {folder} has no number {missing[0]}. Set choose_by to some of "
            f"{', '.join(known)}, and run the sweep again."
        )
    # Means that are equal must tie, however their terms were rounded.
    return float(f"{statistics.mean(results[name] for name in names):.12g}")
