"""The dependency task: its trees, model, loss and accuracies."""

import collections
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax import graphs, models
from relpos_jax.data import batching, conllu, layouts
from relpos_jax.data.conllu import Sentence
from relpos_jax.data.ragged import Ragged
from relpos_jax.data.splits import locate
from relpos_jax.data.words import UNKNOWN, Words
from relpos_jax.errors import DivergenceError, InputError
from relpos_jax.pretrained.tokenizer import Tokenizer, WordCodec
from relpos_jax.storage import atomic
from relpos_jax.tasks.base import Batch, Carry, Parallel, Params, Task
from relpos_jax.tasks.dependency import settings
from relpos_jax.tasks.sources import Source

logger = logging.getLogger(__name__)

_WORDS_FILE, _RELATIONS_FILE = "vocabulary.json", "relations.json"
_EVALUATION_BUCKETS = 2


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
    vocabulary_files = (_WORDS_FILE, _RELATIONS_FILE)
    scoring_fields = ("data.train", "data.valid", "data.test", "data.encoding")

    def prepare(self) -> None:
        settings.check(self.config, self._scheme)
        self.prepare_scoring(())

    def prepare_scoring(self, splits: Collection[str]) -> None:
        """Reads every split, since the baseline needs the training data too."""
        paths = locate(self.config.data, settings.NAMED)
        if unset := [f"--config.data.{split}" for split, path in paths.items() if not path]:
            raise InputError(f"Set {', '.join(unset)}, each to a CoNLL-U file.")
        self._trees = {split: self._read(path) for split, path in paths.items()}
        self.sources = {split: _source(path, self._trees[split]) for split, path in paths.items()}
        train = self._trees["train"]
        if learns := not (self.folder / _RELATIONS_FILE).exists():
            self._words = Words.count(_forms(train), min_count=self.config.data.min_count)
            self._relations = Words.count(_gold(train))
        if unknown := self._unseen_relations("train"):
            logger.warning(
                "warning: %d words of %s have a relation that the run of train.init_from lacks. "
                "The model cannot learn those.",
                *(unknown, paths["train"]),
            )
        if self._unseen_relations("valid") == len(_gold(self._trees["valid"])):
            raise InputError(
                f"No relation in {paths['valid']} occurs in {paths['train']}. Use files with one "
                "set of relations."
            )
        message = "%d training sentences; a vocabulary of %d words; %d relations"
        logger.info(message, len(train), len(self._words), len(self.labels))
        if learns:
            self._words.save(self.folder / _WORDS_FILE)
            self._relations.save(self.folder / _RELATIONS_FILE)

    def init(self, key: jax.Array) -> Params:
        edges = jnp.zeros((1, 1, 1), jnp.int32) if self._sees_tree else None
        tokens = models.Tokens(jnp.zeros((1, 1), jnp.int32), edges=edges)
        return self.model.init(key, tokens)["params"]

    def batches(self, start: int) -> Iterator[Batch]:
        examples, buckets = self._laid_out("train", self.config.data.buckets)
        shuffled = batching.ShuffledBatches(examples, buckets, self.config.seed)
        return map(self._with_edges, shuffled.starting_at(start))

    def loss(
        self, params: Params, batch: Batch, carry: Carry, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array, Carry]:
        losses, weights, _ = self._label(params, batch, keys, self.config.train.label_smoothing)
        return losses.sum(), weights.sum(), carry

    def validate(self, params: Params, parallel: Parallel) -> dict[str, float]:
        loss, predicted = self._predict(params, parallel, "valid")
        return {"loss": loss, "accuracy": _accuracy(self._trees["valid"], predicted)}

    def test(self, params: Params, parallel: Parallel) -> dict[str, Any]:
        valid = self._score(params, parallel, "valid")
        return {
            **self._score(params, parallel, "test"),
            **{f"valid_{name}": value for name, value in valid.items()},
            "sees_tree": self._sees_tree,
            "train_sentences": len(self._trees["train"]),
            "vocab_size": len(self._words),
            "relations": len(self.labels),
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
        return Tokenizer(_LowerCased(self._words), len(self._words), unknown=UNKNOWN)

    @functools.cached_property
    def model(self) -> Labeller:
        return Labeller(self._architecture(self.tokenizer.vocab_size), len(self.labels))

    @functools.cached_property
    def labels(self) -> list[str]:
        """The classes. Class c has the id c + 1, since id 0 is for padding and unseen relations."""
        return self._relations.words[1:]

    @functools.cached_property
    def _words(self) -> Words:
        return Words.load(self.folder / _WORDS_FILE)

    @functools.cached_property
    def _relations(self) -> Words:
        return Words.load(self.folder / _RELATIONS_FILE)

    @property
    def _sees_tree(self) -> bool:
        return any(part.needs_edges for part in self._scheme.parts)

    def _read(self, path: str) -> list[Sentence]:
        sentences, limit = conllu.read(path, self.config.data.encoding), self._scheme.length_limit
        longest = max(sentences, key=lambda sentence: len(sentence.words))
        if limit is not None and len(longest.words) > limit:
            raise InputError(
                f"{path}, line {longest.line}: this sentence has {len(longest.words)} words, but "
                f"the position scheme has room for {limit}. Raise the scheme's max_length."
            )
        return sentences

    def _unseen_relations(self, split: str) -> int:
        return self._relations.encode(_gold(self._trees[split])).count(UNKNOWN)

    def _laid_out(self, split: str, shapes: int) -> tuple[layouts.Examples, list[layouts.Bucket]]:
        trees = self._trees[split]
        examples = {
            "words": Ragged.of(self._words.encode(_forms([tree])) for tree in trees),
            "heads": Ragged.of(tree.heads for tree in trees),
            "relations": Ragged.of(self._relations.encode(tree.relations) for tree in trees),
        }
        return examples, layouts.by_length(examples, self.config.data.batch_tokens, shapes)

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

    def _predict(self, params: Params, parallel: Parallel, split: str) -> tuple[float, list[str]]:
        """Returns the mean loss, and the relation of each word of the split."""
        total = weight = 0.0
        found: dict[int, Any] = {}
        shapes = min(self.config.data.buckets, _EVALUATION_BUCKETS)
        for indices, batch in batching.once_through(*self._laid_out(split, shapes)):
            losses, weights, classes = parallel(self._label)(params, self._with_edges(batch))
            total, weight = total + losses.sum(dtype=float), weight + weights.sum(dtype=float)
            found.update(zip(indices, classes, strict=False))
        trees = enumerate(self._trees[split])
        predicted = [self.labels[c] for i, tree in trees for c in found[i][: len(tree.words)]]
        # With no weight, no relation was seen in training: the test data may be like that.
        return float(total / max(weight, 1)), predicted

    def _score(self, params: Params, parallel: Parallel, split: str) -> dict[str, Any]:
        trees, (loss, predicted) = self._trees[split], self._predict(params, parallel, split)
        if np.isnan(loss):
            raise DivergenceError(
                f"The model gives NaN on a {split} sentence, so it cannot be scored. Check its "
                "weights, and its scheme at this length."
            )
        guesses = iter(predicted)
        text = "".join(tree.relabelled([next(guesses) for _ in tree.words]) for tree in trees)
        atomic.write(self.folder / f"{split}.predictions.conllu", text.encode())
        usual, commonest = _usual_relations(self._trees["train"]), self.labels[0]
        return {
            "accuracy": _accuracy(trees, predicted),
            "universal_accuracy": _accuracy(trees, predicted, lambda r: r.partition(":")[0]),
            "baseline_accuracy": _accuracy(trees, [usual.get(x, commonest) for x in _forms(trees)]),
            "sentences": len(trees),
            "words": len(predicted),
            "unseen_relations": self._unseen_relations(split),
        }


def _source(path: str, trees: Sequence[Sentence]) -> Source:
    contents = (repr((tree.words, tree.heads, tree.relations)) for tree in trees)
    source = Source.of(path, contents, (" ".join(tree.words) for tree in trees))
    return source.reading(max(len(tree.words) for tree in trees))


def _forms(trees: Sequence[Sentence]) -> list[str]:
    return [word.lower() for tree in trees for word in tree.words]


def _gold(trees: Sequence[Sentence]) -> list[str]:
    return [relation for tree in trees for relation in tree.relations]


def _usual_relations(trees: Sequence[Sentence]) -> dict[str, str]:
    """Returns each word's most frequent relation; of equals, the one that it had first."""
    counts = collections.Counter(zip(_forms(trees), _gold(trees), strict=True))
    return dict(pair for pair, _ in reversed(counts.most_common()))


def _accuracy(
    trees: Sequence[Sentence], predicted: Sequence[str], kind: Callable[[str], str] = str
) -> float:
    """Compares with the relations as read, so one that training never saw counts as an error."""
    pairs = zip(_gold(trees), predicted, strict=True)
    return sum(kind(gold) == kind(guess) for gold, guess in pairs) / len(predicted)
