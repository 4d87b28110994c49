"""The classification task: its head, its loss, and its scores at each shift."""

import functools
import logging
from collections.abc import Collection, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax import models, pretrained
from relpos_jax.data import batching, glue, layouts
from relpos_jax.data.splits import refuse_files
from relpos_jax.data.words import Words
from relpos_jax.errors import DivergenceError, InputError
from relpos_jax.metrics import by_shift, measures
from relpos_jax.pretrained import shifting
from relpos_jax.pretrained.model import KINDS
from relpos_jax.pretrained.runs import ORIGINAL
from relpos_jax.storage import versioned
from relpos_jax.tasks.base import Batch, Carry, Parallel, Params, Task
from relpos_jax.tasks.classification import preparation, settings

logger = logging.getLogger(__name__)

_LABELS_FILE = "labels.json"
_MOST_LABELS = 1000
_ROW = 64


class Classifier(nn.Module):
    """Gives the labels' logits at every slot.

    A text's are those at its first slot for a masked model, and at its last for the others.
    """

    kind: str
    arch: models.Architecture
    num_labels: int

    @nn.compact
    def __call__(self, *tokens: models.Tokens) -> jax.Array:
        """An encoder-decoder takes the decoder's input too."""
        hidden = KINDS[self.kind](self.arch, name="model").hidden(*tokens)  # type: ignore[arg-type]
        return nn.Dense(self.num_labels, name="head")(hidden.astype(jnp.float32))


class Classification(Task):
    """A pretrained model, and a linear map from one token's vector to the logits of the labels.

    Results:
        accuracy, matthews: At the training shift. The second is Matthews' correlation.
        valid_accuracy, valid_matthews: The same on the validation data. Choose settings by these.
        baseline_accuracy: That of the commonest label.
        dropped_examples: How many training examples were too long.
        rows: The scores at each test shift, with their `change` from the training shift.
    """

    _sections = settings.SECTIONS
    vocabulary_files = (_LABELS_FILE, ORIGINAL)
    scoring_fields = settings.SCORING_FIELDS

    def prepare(self) -> None:
        settings.check(self.config)
        refuse_files(self.config.data, glue.COLUMNS)
        self._tuning.prepare()
        self._read()
        data, train = self.config.data, self._examples["train"]
        model = self._tuning.for_training(None)
        fields = preparation.encode(model, train, self.labels)
        if not len(kept := np.flatnonzero(fields["ids"].lengths <= data.max_length)):
            name = self.sources["train"].fingerprint["file"]
            raise InputError(f"No example in {name} is within data.max_length={data.max_length}.")
        fields = {name: values.select(kept) for name, values in fields.items()}
        width = _longest(model, self.config.shift.train, [train[i] for i in kept], fields)
        self._batches = batching.ShuffledBatches(
            fields, self._packed(fields, width), self.config.seed
        )
        self._counts = {"train_examples": len(kept), "dropped_examples": len(train) - len(kept)}
        logger.info("%d training examples; %d more are too long", *self._counts.values())
        self._lay_out_scored()
        if not (self.folder / _LABELS_FILE).exists():
            Words(self.labels).save(self.folder / _LABELS_FILE)
        self._tuning.store()

    def prepare_scoring(self, splits: Collection[str]) -> None:
        """Reads every split, since the baseline needs the training data too."""
        settings.check(self.config)
        self._read()
        self._counts = {}
        self._lay_out_scored()

    def _read(self) -> None:
        self._examples, self.sources = preparation.read(self.config.data)
        if not (self.folder / _LABELS_FILE).exists():
            self.labels = glue.labels(self._examples["file"])
        if not 2 <= len(self.labels) <= _MOST_LABELS:
            raise InputError(
                f"{self.sources['train'].fingerprint['file']} has {len(self.labels)} distinct "
                f"labels; give 2 to {_MOST_LABELS}. Is data.label_column right?"
            )

    def _lay_out_scored(self) -> None:
        model, shift = self._tuning.for_evaluation(None), self.config.shift
        shifts = {"valid": shift.train, "test": max(shift.train, *shift.test)}
        fields = {x: preparation.encode(model, self._examples[x], self.labels) for x in shifts}
        # With one width, validation and the test share a compilation.
        width = max(_longest(model, shifts[x], self._examples[x], fields[x]) for x in shifts)
        self._scored = {x: (fields[x], self._packed(fields[x], width)) for x in shifts}

    def _packed(self, fields: layouts.Examples, width: int) -> list[layouts.Bucket]:
        tokens = self.config.data.batch_tokens
        return layouts.packed(fields, tokens, max(width, _ROW), self.config.seed)

    def init(self, key: jax.Array) -> Params:
        features, classes = self._tuning.for_training(None).arch.features, len(self.labels)
        model_key, head_key = jax.random.split(key)
        # As in BERT. At fine-tuning's small rates, a head of zeros would pass back almost nothing.
        kernel = 0.02 * jax.random.normal(head_key, (features, classes), jnp.float32)
        head = {"kernel": kernel, "bias": jnp.zeros(classes, jnp.float32)}
        return {"model": self._tuning.init(model_key), "head": head}

    def start_from(self, params: Params) -> Params:
        return {**params, "model": self._tuning.starting_params()}

    def rate_factor(self, name: str) -> float:
        return 1.0 if name.startswith("head/") else self._tuning.rate(name)

    def batches(self, start: int) -> Iterator[Batch]:
        for step, batch in enumerate(self._batches.starting_at(start), start):
            gate = np.full(len(batch["ids"]), self._tuning.gate(step), np.float32)
            yield {**self._at_shift(batch, self.config.shift.train), "gate": gate}

    def loss(
        self, params: Params, batch: Batch, carry: Carry, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array, Carry]:
        model = self._tuning.for_training(params["model"])
        smoothing = self.config.train.label_smoothing
        losses, _ = _classify(model, params["head"], batch, keys, smoothing)
        is_read = batch["classes"] > 0
        return losses.sum(where=is_read), jnp.sum(is_read, dtype=jnp.float32), carry

    def validate(self, params: Params, parallel: Parallel) -> dict[str, float]:
        losses, predicted = self._predict(params, parallel, "valid", self.config.shift.train)
        accuracy = np.mean(predicted == self._gold("valid"))
        return {"loss": float(losses.mean()), "accuracy": float(accuracy)}

    def test(self, params: Params, parallel: Parallel) -> dict[str, Any]:
        trained, gold, labels = self.config.shift.train, self._gold("test"), self.labels
        shifts = sorted({trained, *self.config.shift.test})
        predicted = {shift: self._predict(params, parallel, "test", shift)[1] for shift in shifts}
        rows = [
            {
                "shift": shift,
                **measures.accuracy(guesses == gold),
                **measures.change(guesses == gold, predicted[trained] == gold),
                **measures.agreement(gold, guesses, labels),
            }
            for shift, guesses in predicted.items()
        ]
        named = {shift: [labels[c] for c in guesses] for shift, guesses in predicted.items()}
        versioned.write(self.folder / "test.predictions.json", {"predictions": named})
        valid, (_, on_valid) = (
            self._gold("valid"),
            self._predict(params, parallel, "valid", trained),
        )
        return {
            **{name: rows[shifts.index(trained)][name] for name in ("accuracy", "matthews")},
            "valid_accuracy": float(np.mean(on_valid == valid)),
            "valid_matthews": measures.agreement(valid, on_valid, labels)["matthews"],
            "metric": self.main_metric(()),
            "train_shift": trained,
            "rows": rows,
            "examples": len(gold),
            "valid_examples": len(valid),
            "baseline_accuracy": float(np.mean(gold == np.bincount(self._gold("train")).argmax())),
            "test_sha256": preparation.sha256(self._examples["test"]),
            **self._counts,
        }

    def main_metric(self, names: Collection[str]) -> str:
        return "matthews" if self.config.data.corpus == "cola" else "accuracy"

    def summary(self, results: dict[str, Any]) -> str:
        return (
            f"{by_shift.table(results['rows'])}\nTrained at shift {results['train_shift']}. On "
            f"these {results['examples']:,} test examples the commonest label has an accuracy of "
            f"{results['baseline_accuracy']:.4f}."
        )

    @functools.cached_property
    def tokenizer(self) -> pretrained.Tokenizer:
        return self._tuning.tokenizer

    @functools.cached_property
    def model(self) -> Classifier:
        body = self._tuning.for_evaluation(None)
        return Classifier(body.kind, body.arch, len(self.labels))

    @functools.cached_property
    def _tuning(self) -> pretrained.Tuning:
        return pretrained.Tuning(self.config, self.folder)

    @functools.cached_property
    def labels(self) -> list[str]:
        return Words.load(self.folder / _LABELS_FILE).words

    def _gold(self, split: str) -> np.ndarray:
        return np.array(glue.classes(self._examples[split], self.labels))

    def _at_shift(self, batch: Batch, shift: int) -> Batch:
        return shifting.at_shift(batch, shift, self.config.shift.all_tokens)

    def _evaluate(self, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
        model = self._tuning.for_evaluation(params["model"])
        return _classify(model, params["head"], batch, None, 0.0)

    def _predict(
        self, params: Params, parallel: Parallel, split: str, shift: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each example's loss and likeliest class, in the order of the file."""
        count = len(self._examples[split])
        losses, predicted = np.zeros(count), np.zeros(count, int)
        for indices, batch in batching.once_through(*self._scored[split]):
            outputs = parallel(self._evaluate)(params, self._at_shift(batch, shift))
            losses[indices], predicted[indices] = (x[batch["classes"] > 0] for x in outputs)
        if not np.isfinite(losses).all():
            raise DivergenceError(f"At shift {shift} the model gives NaN. Lower the learning rate.")
        return losses, predicted


def _longest(
    model: pretrained.Model, shift: int, examples: list[glue.Example], fields: layouts.Examples
) -> int:
    """Returns the length of the longest example, if the model has room for it at this shift."""
    lengths = fields["ids"].lengths
    longest = int(lengths.max())
    shifting.check_room(model.length_limit, shift, longest, examples[lengths.argmax()].place)
    return longest


def _classify(
    model: pretrained.Model, head: Params, batch: Any, keys: jax.Array | None, smoothing: float
) -> tuple[jax.Array, jax.Array]:
    """Returns a loss and the likeliest class at every slot of the packed rows."""
    hidden = model.hidden(*shifting.inputs(batch), keys)
    logits = hidden.astype(jnp.float32) @ head["kernel"] + head["bias"]
    losses = models.cross_entropy(logits, jnp.maximum(batch["classes"] - 1, 0), smoothing)
    return losses, logits.argmax(-1)
