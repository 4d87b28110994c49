"""What the trainer and the reports ask of a task, and what it inherits."""

import abc
import copy
import functools
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import models, schemes
from relpos_jax.errors import InputError
from relpos_jax.schemes.table import all_parts, of_decoder
from relpos_jax.tasks.sources import Source

Params = Any
"""A tree of arrays."""

Batch = dict[str, np.ndarray]
"""Arrays that share their first axis, the rows.

The trainer appends all-zero rows to fill its devices, so such a row must have no weight.
"""

Carry = Any
"""A tree of arrays with one entry per row, handed from each step to the next; or None."""


class Parallel(Protocol):
    """Compiles `function(params, batch)` to run with the rows spread over all devices.

    Every array that `function` returns has one entry per row. The compiled function takes any
    number of rows and returns NumPy arrays with just those rows, in order. Passing the same
    `function` object again reuses its compilations.
    """

    def __call__(self, function: Callable[[Params, Any], Any]) -> Callable[[Params, Any], Any]: ...


class Probe(NamedTuple):
    """A test sequence for the analyses of attention."""

    inputs: tuple[list[int], ...]
    """The ids of each argument of the task's `model`. The decoder's are the last."""
    answer_from: int = 0
    """The first query that predicts a token of the answer."""


class Task(abc.ABC):
    """A model, its data and its scores. The trainer never asks which task it has.

    A task need not know where it runs. Every host makes the same calls and gets the same answers,
    and `folder` is always local: the trainer copies its files to other hosts and to the cloud.
    """

    _sections: ClassVar[dict[str, Any]] = {}

    vocabulary_files: ClassVar[tuple[str, ...]] = ()
    """What `prepare` may store that gives the weights their meaning.

    A run refuses other contents later on, and `train.init_from` copies them before `prepare`.
    """

    scoring_fields: ClassVar[tuple[str, ...] | None] = None
    """What `relpos evaluate` may set; `"decode."` is a whole section. None is all of `defaults`."""

    scores_in_shards: ClassVar[bool] = False
    """Whether `train.sequence_shards` also splits the lengths in `validate` and `test`."""

    sources: Mapping[str, Source] = types.MappingProxyType({})
    """What `prepare` has read for "train", "valid" and "test". It must not depend on the seed."""

    def __init__(self, config: ConfigDict, folder: epath.Path) -> None:
        """Reads no file, so that a finished run opens without its corpus."""
        self.config = config
        self.folder = folder

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Returns the task's own config sections, for stored runs that predate a field."""
        return copy.deepcopy(cls._sections)

    @abc.abstractmethod
    def prepare(self) -> None:
        """Reads and checks all the data, and stores in the folder what inference will need."""

    def prepare_scoring(self, splits: Collection[str]) -> None:
        """In place of `prepare`, readies `test` in a copy of a finished run's folder.

        Of "valid" and "test", only `splits` need be scored.
        """
        self.prepare()

    def fingerprints(self) -> dict[str, dict[str, Any]]:
        """Returns the `"file"` and `"sha256"` of the "train", "valid" and "test" that were read.

        Resuming, sweeps and reports compare them, so they must not depend on the seed.
        """
        return {split: source.fingerprint for split, source in self.sources.items()}

    def sketch(self) -> list[Batch] | None:
        """In place of `prepare`, readies `init` and `loss` from the config alone, to be traced.

        Returns a batch of each training shape, whose values do not matter; or None if only the
        data can tell.
        """
        return None

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Params:
        """Returns fresh parameters. Works under `jit` and `eval_shape`."""

    def start_from(self, params: Params) -> Params:
        """Returns what a new run starts from, in the shapes and types of `init`'s `params`.

        It is not compiled, so this is the place to put imported weights in. For another run's
        weights, which need its vocabulary too, set `train.init_from` instead.
        """
        return params

    def rate_factor(self, name: str) -> float:
        """Returns the factor on the learning rate of a parameter such as `"output/kernel"`.

        0 freezes it: it never changes, and has no gradient or optimiser state.
        """
        return 1.0

    @abc.abstractmethod
    def batches(self, start: int) -> Iterator[Batch]:
        """Yields the global batches of steps `start`, `start + 1`, ... without end.

        A batch depends on the config and the step alone, and has one of a few fixed shapes.
        """

    def initial_carry(self) -> Carry:
        """Returns what the first step receives in place of an earlier step's carry."""
        return None

    @abc.abstractmethod
    def loss(
        self, params: Params, batch: Batch, carry: Carry, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array, Carry]:
        """Returns the training loss summed over the rows, its weight, and the next carry.

        `keys` holds one random key per row. A row's randomness comes from its own key, so the
        loss does not depend on how the rows are split over devices and accumulation steps.
        """

    @abc.abstractmethod
    def validate(self, params: Params, parallel: Parallel) -> dict[str, float]:
        """Scores the validation data cheaply. The best checkpoint has the lowest `"loss"`."""

    @abc.abstractmethod
    def test(self, params: Params, parallel: Parallel) -> dict[str, Any]:
        """Returns the final scores, and writes the outputs behind them into the folder."""

    def summary(self, results: dict[str, Any]) -> str:
        """Returns what the command prints at the end, given the contents of results.json."""
        records = ("made_from", "compared_by", "caveats", "test_in_training", "train_longest")
        return "\n".join(f"{name}: {x}" for name, x in results.items() if name not in records)

    # What reports ask. They call these on a finished run, without `prepare`.

    def main_metric(self, names: Collection[str]) -> str | None:
        """Returns the one of these numbers in results.json that a report compares by default."""
        usual = ("bleu", "unseen_accuracy", "accuracy", "perplexity")
        return next((name for name in usual if name in names), None)

    def scored_on(self, results: dict[str, Any], metric: str) -> dict[str, Any]:
        """Returns the facts, such as the test data's hash, that runs must share to be compared."""
        names = ["signature", "sentences", "words", "test_sha256"]
        names += ["tokens", "vocab_size"] if "perplexity" in metric else []
        return {name: results.get(name) for name in names}

    def probes(self, unseen: bool) -> list[Probe]:
        """Returns the test sequences; if `unseen`, only those longer than any in training.

        A task that has them also has a `model`, a `Decoder` or an `EncoderDecoder`.
        """
        raise InputError(
            f"{self.folder} holds a {self.config.task} run, but these analyses are of a causal "
            "decoder. Give runs of a task that has `probes`, such as algorithmic or translation."
        )

    # For subclasses.

    @functools.cached_property
    def _scheme(self) -> schemes.Scheme:
        return schemes.from_config(self.config.position.to_dict())

    @property
    def _decoder_scheme(self) -> schemes.Scheme | None:
        return of_decoder(self.config.position.to_dict())

    @property
    def _is_new(self) -> bool:
        """Whether the folder still lacks a vocabulary, of this run or of `train.init_from`."""
        return not any((self.folder / name).exists() for name in self.vocabulary_files)

    def _architecture(self, vocab_size: int) -> models.Architecture:
        return models.Architecture(
            vocab_size, self._scheme, decoder_position=self._decoder_scheme, **self.config.model
        )

    def _refuse_edges(self) -> None:
        if any(part.needs_edges for part in all_parts(self.config.position.to_dict())):
            raise InputError(
                f"position.scheme={self.config.position.scheme} needs edges, and the task "
                f"{self.config.task} has none. Use another scheme, or give edges in your own task."
            )

    def _refuse_unseen(self, unseen: bool) -> None:
        if unseen:
            raise InputError(f"--unseen needs algorithmic runs, but {self.folder} is not one.")
