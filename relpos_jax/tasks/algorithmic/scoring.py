"""Exact match on the validation and test data: which examples are decoded together, and how."""

import collections
from collections.abc import Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from relpos_jax import models
from relpos_jax.tasks.algorithmic import decoding, outputs, problems
from relpos_jax.tasks.algorithmic.outputs import Output
from relpos_jax.tasks.algorithmic.preparation import Prepared
from relpos_jax.tasks.base import Parallel, Params

_ANY_LENGTH = 0


class Scoring:
    """Refuses at once a model whose positions do not reach as far as the test data."""

    def __init__(self, model: models.Decoder, data: Prepared, config: ConfigDict) -> None:
        self._config, self._has_positions = config, data.has_positions
        # Chosen lengths lie far apart, so each gets a shape of its own. The others share one.
        self._by_shape: dict[int, dict[str, Any]] = collections.defaultdict(dict)
        for name, split in data.splits.items():
            if config.data.test_lengths and name not in problems.AT_SEEN_LENGTHS:
                for length in config.data.test_lengths:
                    self._by_shape[length][name] = split.at(length)
            elif name != "train":
                self._by_shape[_ANY_LENGTH][name] = split
        kind = decoding.AtGivenPositions if data.has_positions else decoding.Greedy
        if config.evaluation.stop_at_error:
            kind = decoding.UntilFirstError
        self._decoders = {
            key: kind(model, data.words, list(splits.values()), bool(config.data.scratchpad))
            for key, splits in self._by_shape.items()
        }

    def __call__(self, params: Params, parallel: Parallel, folder: epath.Path) -> dict[str, Any]:
        """Returns the scores, and writes the outputs behind them into `folder`."""
        written: dict[str, list[Output]] = collections.defaultdict(list)
        for key, splits in self._by_shape.items():
            rows = min(self._config.evaluation.rows, max(len(x.lines) for x in splits.values()))
            for name, split in splits.items():
                written[name] += self._decoders[key](params, parallel, split, rows)
        for name, group in written.items():
            outputs.write(folder, name, group, self._has_positions)
        tested = written["seen"] + written["unseen"]
        scores = {
            **{f"{x}_accuracy": _accuracy(written[x]) for x in ("valid", "seen", "unseen")},
            "accuracy_by_length": _accuracy_by_length(tested),
            "examples_by_length": {x: len(group) for x, group in _by_length(tested).items()},
        }
        if extras := problems.extra_tests(self._config.data):
            scores["extra_tests"] = {
                problem: _accuracy_by_length(written[name]) for name, problem in extras.items()
            }
        return scores


def _by_length(written: Sequence[Output]) -> dict[str, list[Output]]:
    found = collections.defaultdict(list)
    for output in written:
        found[str(output.length)].append(output)
    return found


def _accuracy_by_length(written: Sequence[Output]) -> dict[str, float]:
    return {length: _accuracy(group) for length, group in _by_length(written).items()}


def _accuracy(written: Sequence[Output]) -> float:
    return sum(output.correct for output in written) / len(written)
