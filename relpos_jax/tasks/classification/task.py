"""The classification task: its head, its loss, and its scores at each shift."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax import models, pretrained
from relpos_jax.data import batching
from relpos_jax.data.words import Words
from relpos_jax.errors import RunError
from relpos_jax.metrics import by_shift, measures
from relpos_jax.pretrained import shifting
from relpos_jax.pretrained.model import KINDS
from relpos_jax.pretrained.runs import ORIGINAL
from relpos_jax.storage import versioned
from relpos_jax.tasks.base import Batch, Carry, Parallel, Params, Task
from relpos_jax.tasks.classification import preparation, settings
from relpos_jax.tasks.classification.preparation import Split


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
    vocabulary_files = (preparation.LABELS_FILE, ORIGINAL)
    scoring_fields = settings.SCORING_FIELDS

    def prepare(self) -> None:
        settings.check(self.config)
        self._tuning.prepare()
        self._data = preparation.prepare(self.config, self.folder, self._tuning)
        self.sources = self._data.sources
        self._tuning.store()

    def prepare_scoring(self, splits: Collection[str]) -> None:
        """The baseline needs the training data too."""
        settings.check(self.config)
        self._data = preparation.prepare(self.config, self.folder, self._tuning, scoring=True)
        self.sources = self._data.sources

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
        for step, batch in enumerate(self._data.batches.starting_at(start), start):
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
        split = self._data.valid
        losses, predicted = self._predict(params, parallel, split, self.config.shift.train)
        return {"loss": float(losses.mean()), "accuracy": float(np.mean(predicted == split.gold))}

    def test(self, params: Params, parallel: Parallel) -> dict[str, Any]:
        trained, split, labels = self.config.shift.train, self._data.test, self.labels
        shifts = sorted({trained, *self.config.shift.test})
        predicted = {shift: self._predict(params, parallel, split, shift)[1] for shift in shifts}
        rows = [
            {
                "shift": shift,
                **measures.accuracy(guesses == split.gold),
                **measures.change(guesses == split.gold, predicted[trained] == split.gold),
                **measures.agreement(split.gold, guesses, labels),
            }
            for shift, guesses in predicted.items()
        ]
        named = {shift: [labels[c] for c in guesses] for shift, guesses in predicted.items()}
        versioned.write(self.folder / "test.predictions.json", {"predictions": named})
        valid = self._data.valid
        _, on_valid = self._predict(params, parallel, valid, trained)
        return {
            **{name: rows[shifts.index(trained)][name] for name in ("accuracy", "matthews")},
            "valid_accuracy": float(np.mean(on_valid == valid.gold)),
            "valid_matthews": measures.agreement(valid.gold, on_valid, labels)["matthews"],
            "metric": "matthews" if self.config.data.corpus == "cola" else "accuracy",
            "train_shift": trained,
            "rows": rows,
            **self._data.facts,
        }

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
        return Words.load(self.folder / preparation.LABELS_FILE).words

    def _at_shift(self, batch: Batch, shift: int) -> Batch:
        return shifting.at_shift(batch, shift, self.config.shift.all_tokens)

    def _evaluate(self, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
        model = self._tuning.for_evaluation(params["model"])
        return _classify(model, params["head"], batch, None, 0.0)

    def _predict(
        self, params: Params, parallel: Parallel, split: Split, shift: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each example's loss and likeliest class, in the order of the file."""
        losses, predicted = np.zeros(len(split.gold)), np.zeros(len(split.gold), int)
        for indices, batch in batching.once_through(split.examples, split.buckets):
            outputs = parallel(self._evaluate)(params, self._at_shift(batch, shift))
            losses[indices], predicted[indices] = (x[batch["classes"] > 0] for x in outputs)
        if not np.isfinite(losses).all():
            raise RunError(f"At shift {shift} the model gives NaN. Lower the learning rate.")
        return losses, predicted


def _classify(
    model: pretrained.Model, head: Params, batch: Any, keys: jax.Array | None, smoothing: float
) -> tuple[jax.Array, jax.Array]:
    """Returns a loss and the likeliest class at every slot of the packed rows."""
    hidden = model.hidden(*shifting.inputs(batch), keys)
    logits = hidden.astype(jnp.float32) @ head["kernel"] + head["bias"]
    losses = models.cross_entropy(logits, jnp.maximum(batch["classes"] - 1, 0), smoothing)
    return losses, logits.argmax(-1)
