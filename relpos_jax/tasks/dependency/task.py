"""The dependency task: its model, loss and accuracies."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from relpos_jax import graphs, models
from relpos_jax.data import batching
from relpos_jax.data.words import UNKNOWN, Words
from relpos_jax.pretrained.tokenizer import Tokenizer, WordCodec
from relpos_jax.storage import atomic
from relpos_jax.tasks.base import Batch, Carry, Parallel, Params, Task
from relpos_jax.tasks.dependency import preparation, settings
from relpos_jax.tasks.dependency.preparation import Split


class Labeller(nn.Module):
    """An encoder, and a linear map from each word's vector to the logits of its relation."""

    arch: models.Architecture
    num_relations: int

    @nn.compact
    def __call__(self, tokens: models.Tokens, key: jax.Array | None = None) -> jax.Array:
        hidden = models.Encoder(self.arch, name="body")(tokens, key)
        return nn.Dense(self.num_relations, name="head")(hidden)


class _LowerCased(WordCodec):
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return super().encode([text.lower() for text in texts])


class Dependency(Task):
    """The model sees a sentence's words and, if its scheme takes edges, the shape of its tree.

    Results:
        accuracy: The share of test words, punctuation included, whose whole relation is right.
        universal_accuracy: The same without subtypes, so that `nmod:poss` counts as `nmod`.
        baseline_accuracy: That of giving each lower-cased word its commonest relation in training,
            and a new word the commonest of all.
        sentences, words: The size of the test set.
        unseen_relations: Words whose relation never occurs in training. They are errors in
            `accuracy`, and are left out of the validation loss.
        valid_...: The same on the validation data. Choose settings by these.
        sees_tree, train_sentences, vocab_size, relations: What was trained on.
    """

    _sections = settings.SECTIONS
    vocabulary_files = (preparation.WORDS_FILE, preparation.RELATIONS_FILE)
    scoring_fields = ("data.train", "data.valid", "data.test", "data.encoding")

    def prepare(self) -> None:
        settings.check(self.config, self._scheme)
        self._data = preparation.prepare(self.config, self.folder, self._scheme.length_limit)
        self.sources = self._data.sources

    def prepare_scoring(self, splits: Collection[str]) -> None:
        """The baseline needs the training data too."""
        limit = self._scheme.length_limit
        self._data = preparation.prepare(self.config, self.folder, limit, scoring=True)
        self.sources = self._data.sources

    def init(self, key: jax.Array) -> Params:
        edges = jnp.zeros((1, 1, 1), jnp.int32) if self._sees_tree else None
        tokens = models.Tokens(jnp.zeros((1, 1), jnp.int32), edges=edges)
        return self.model.init(key, tokens)["params"]

    def batches(self, start: int) -> Iterator[Batch]:
        return map(self._with_edges, self._data.batches.starting_at(start))

    def loss(
        self, params: Params, batch: Batch, carry: Carry, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array, Carry]:
        losses, weights, _ = self._label(params, batch, keys, self.config.train.label_smoothing)
        return losses.sum(), weights.sum(), carry

    def validate(self, params: Params, parallel: Parallel) -> dict[str, float]:
        loss, predicted = self._predict(params, parallel, self._data.valid)
        return {"loss": loss, "accuracy": _accuracy(self._data.valid, predicted)}

    def test(self, params: Params, parallel: Parallel) -> dict[str, Any]:
        valid = self._score(params, parallel, "valid", self._data.valid)
        return {
            **self._score(params, parallel, "test", self._data.test),
            **{f"valid_{name}": value for name, value in valid.items()},
            "sees_tree": self._sees_tree,
            **self._data.counts,
        }

    def summary(self, results: dict[str, Any]) -> str:
        lines = [
            f"{split}, {results[f'{prefix}words']:,} words: accuracy "
            f"{results[f'{prefix}accuracy']:.2%} ({results[f'{prefix}universal_accuracy']:.2%} "
            f"without subtypes), baseline {results[f'{prefix}baseline_accuracy']:.2%}"
            for split, prefix in [("validation", "valid_"), ("test", "")]
        ]
        if not results["sees_tree"]:
            lines.append("This model was not shown the tree: add graph to position.scheme.")
        return "\n".join(lines)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Takes words with spaces between them."""
        words = Words.load(self.folder / preparation.WORDS_FILE)
        return Tokenizer(_LowerCased(words), len(words), unknown=UNKNOWN)

    @functools.cached_property
    def model(self) -> Labeller:
        return Labeller(self._architecture(self.tokenizer.vocab_size), len(self.labels))

    @functools.cached_property
    def labels(self) -> list[str]:
        """The classes. Class c has the id c + 1, since id 0 is for padding and unseen relations."""
        return Words.load(self.folder / preparation.RELATIONS_FILE).words[1:]

    @property
    def _sees_tree(self) -> bool:
        return any(part.needs_edges for part in self._scheme.parts)

    def _with_edges(self, batch: Batch) -> Batch:
        if not self._sees_tree:
            return batch
        # From the heads alone, so that no relation can leak. Padding, with head 0, becomes roots.
        labels = graphs.from_tree(batch["heads"] - 1, self.config.data.tree_clip)
        return {**batch, "edges": labels.edges}

    def _label(
        self, params: Params, batch: Any, keys: jax.Array | None = None, smoothing: float = 0.0
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each row's summed loss and its weight, and each word's likeliest class."""
        tokens = models.Tokens(batch["words"], batch["words_segment_ids"], None, batch.get("edges"))
        logits: Any = self.model.apply({"params": params}, tokens, keys)
        has_class = jnp.asarray(batch["relations"] != UNKNOWN)
        classes = jnp.where(has_class, batch["relations"] - 1, 0)
        losses = models.cross_entropy(logits, classes, smoothing)
        return losses.sum(1, where=has_class), has_class.sum(1, jnp.float32), logits.argmax(-1)

    def _predict(
        self, params: Params, parallel: Parallel, split: Split
    ) -> tuple[float, list[list[str]]]:
        """Returns the mean loss, and the relations of each sentence's words."""
        total = weight = 0.0
        predicted: list[list[str]] = [[] for _ in split.sentences]
        for indices, batch in batching.once_through(split.examples, split.buckets):
            losses, weights, classes = parallel(self._label)(params, self._with_edges(batch))
            total, weight = total + losses.sum(dtype=float), weight + weights.sum(dtype=float)
            for row, index in enumerate(indices):
                length = len(split.sentences[index].words)
                predicted[index] = [self.labels[c] for c in classes[row, :length]]
        # With no weight, no relation was seen in training: the test data may be like that.
        return float(total / weight) if weight else float("nan"), predicted

    def _score(self, params: Params, parallel: Parallel, name: str, split: Split) -> dict[str, Any]:
        _, predicted = self._predict(params, parallel, split)
        trees = (
            s.relabelled(guesses) for s, guesses in zip(split.sentences, predicted, strict=True)
        )
        atomic.write(self.folder / f"{name}.predictions.conllu", "".join(trees).encode())
        return {
            "accuracy": _accuracy(split, predicted),
            "universal_accuracy": _accuracy(split, predicted, lambda r: r.partition(":")[0]),
            "baseline_accuracy": _accuracy(split, split.baseline),
            "sentences": len(split.sentences),
            "words": sum(map(len, predicted)),
            "unseen_relations": int((split.examples["relations"].values == UNKNOWN).sum()),
        }


def _accuracy(
    split: Split, predicted: Sequence[Sequence[str]], kind: Callable[[str], str] = str
) -> float:
    """Compares with the relations as read, so one that training never saw counts as an error."""
    right = [
        kind(guess) == kind(gold)
        for sentence, guesses in zip(split.sentences, predicted, strict=True)
        for gold, guess in zip(sentence.relations, guesses, strict=True)
    ]
    return sum(right) / len(right)
