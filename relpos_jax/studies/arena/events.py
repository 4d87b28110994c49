"""The events, whose configs are in configs/arena/, and how each is scored."""

import dataclasses
import functools
import runpy
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax import tasks
from relpos_jax.config import fields
from relpos_jax.errors import InputError
from relpos_jax.sweeps import plan
from relpos_jax.tasks.sources import Source

_LARGE: dict[str, Any] = {"model.features": 256, "model.num_heads": 8, "model.num_layers": 4}
_LARGE |= {"model.mlp_features": 1024, "data.rows": 32, "train.steps": 10_000}
_LARGE |= {"optimizer.learning_rate": 1e-3, "optimizer.warmup_steps": 500}
"""What the large size changes in every event. Each config's own `LARGE` comes on top."""


@dataclasses.dataclass(frozen=True)
class Measure:
    """The entries of results.json that are an event's scores, and how to compare them."""

    unit: str
    as_trained: str
    longer: str
    baseline: str
    validation: tuple[str, str]
    """As trained, and a little longer. Their mean chooses the settings."""

    @property
    def is_accuracy(self) -> bool:
        return self is ACCURACY

    def merit(self, scores: np.ndarray) -> np.ndarray:
        """Rescales scores so that more is better, and a gap of at most 1 counts as a tie.

        That is 2 points of accuracy, or half a percent of perplexity. Not to be finite is worst.
        """
        scaled = scores / 0.02 if self.is_accuracy else -np.log(scores) / 0.005
        return np.nan_to_num(scaled, nan=-1e9, neginf=-1e9)


ACCURACY = Measure(
    "percent wholly right",
    *("seen_accuracy", "unseen_accuracy", "baseline_accuracy"),
    ("valid_accuracy", "valid_unseen_accuracy"),
)
PERPLEXITY = Measure(
    "perplexity",
    *("perplexity", "whole_perplexity", "sliding_perplexity"),
    ("valid_perplexity", "valid_whole_perplexity"),
)

MEASURES = {
    "flip_flop": ACCURACY,
    "selective_copy": ACCURACY,
    "counting": ACCURACY,
    "recall": ACCURACY,
    "novels": PERPLEXITY,
    "chorales": PERPLEXITY,
}


@dataclasses.dataclass(frozen=True)
class Event:
    name: str
    size: str = "small"
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.overrides:
            if name == "seed" or name.startswith("position."):
                raise InputError(
                    f"The arena sets each run's {name} itself, so leave --config.{name} out. Give "
                    'your scheme its options in brackets, as in --scheme "shaw(values=False)".'
                )

    @property
    def measure(self) -> Measure:
        return MEASURES[self.name]

    @property
    def source(self) -> str:
        return f"arena/{self.name}"

    @property
    def description(self) -> str:
        return " ".join(self._definitions["__doc__"].split())

    @property
    def changes(self) -> dict[str, Any]:
        """To the config of `source`."""
        sized = _LARGE | self._definitions["LARGE"] if self.size == "large" else {}
        return sized | dict(self.overrides)

    @functools.cached_property
    def config(self) -> ConfigDict:
        return configs.load(self.source, self.changes)

    @property
    def length(self) -> int:
        """The most tokens that a model reads at once in training."""
        return self._sources["train"].longest or 0

    @property
    def fingerprint(self) -> str:
        """Of the data, and of the settings that are not the task's defaults."""
        own = tasks.find(self.config.task).defaults()
        usual = fields.read_by(configs.for_task(self.config.task, own))
        settings = {k: x for k, x in fields.experiment(self.config).items() if usual.get(k) != x}
        return fields.hashed(
            settings | {split: x.fingerprint["sha256"] for split, x in self._sources.items()}
        )

    @functools.cached_property
    def _definitions(self) -> dict[str, Any]:
        return runpy.run_path(str(configs.find(self.source)))

    @functools.cached_property
    def _sources(self) -> Mapping[str, Source]:
        with plan.quiet_task(self.config) as task:
            task.prepare()
            return task.sources
