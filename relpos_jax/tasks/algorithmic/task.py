"""The algorithmic task: its model, its loss on the target alone, and exact match by length."""

import collections
import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import FrozenConfigDict

from relpos_jax import models
from relpos_jax.data import batching
from relpos_jax.data.words import Words
from relpos_jax.errors import InputError
from relpos_jax.metrics import tables
from relpos_jax.pretrained.tokenizer import Tokenizer, WordCodec
from relpos_jax.tasks.algorithmic import decoding, outputs, preparation, problems, settings
from relpos_jax.tasks.algorithmic.preparation import ANSWER, END, PAD, SEPARATOR
from relpos_jax.tasks.base import Batch, Carry, Parallel, Params, Probe, Task

LEARNT = 0.95
"""The accuracy at seen lengths below which a run says little about longer ones."""


class Algorithmic(Task):
    """A decoder that is trained on short examples of a problem, and tested on longer ones too.

    Results:
        seen_accuracy, unseen_accuracy, valid_accuracy: Exact match of the answer. Choose settings
            by the last.
        valid_unseen_accuracy: The same at `data.valid_length`, if that is set.
        baseline_accuracy: The most that one and the same answer could score at the unseen lengths.
        accuracy_by_length, examples_by_length: Of the test examples, seen and unseen.
        extra_tests: The accuracy by length of each problem in `data.extra_tests`. It does not count
            in the entries above.
        seen_in_training: The share of the test examples at seen lengths that occur in training.
        test_sha256: Of the test prompts and answers. A report refuses a group whose runs differ in
            it.
    """

    _sections = settings.SECTIONS
    vocabulary_files = (preparation.VOCABULARY_FILE,)
    scoring_fields = (
        "data.valid_length",
        "data.test_length",
        "data.test_lengths",
        "data.extra_tests",
        "data.test_examples",
        "data.valid_examples",
        "evaluation.",
    )

    def prepare(self) -> None:
        self._refuse_edges()
        self._generate(() if self._is_new else tuple(self.words.words))

    def prepare_scoring(self, splits: Collection[str]) -> None:
        self._generate(tuple(self.words.words))
        self.sources = {"test": self.sources["test"]}  # The other record covers the old test data.

    def _generate(self, given: tuple[str, ...]) -> None:
        settings.check(self.config)
        data = self.config.data
        self._data = prepared = preparation.generate(FrozenConfigDict(data), given)
        self.sources = prepared.sources(data.problem, data.scratchpad)
        if not given:
            prepared.words.save(self.folder / preparation.VOCABULARY_FILE)
        if prepared.has_positions and not self._keeps_offsets:
            raise InputError(
                f"position.scheme={self.config.position.scheme} spreads the positions out, which "
                f"would undo those that {data.problem} gives. Use another scheme, or "
                "set data.use_positions to False."
            )
        self._scheme.check_length(prepared.splits["train"].positions_needed)
        self._decoders = decoding.decoders(self.model, prepared, self.config)

    @property
    def _keeps_offsets(self) -> bool:
        return all(part.keeps_offsets for part in self._scheme.parts)

    def init(self, key: jax.Array) -> Params:
        return self.model.init(key, models.Tokens(jnp.zeros((1, 1), jnp.int32)))["params"]

    def batches(self, start: int) -> Iterator[Batch]:
        train = self._data.splits["train"]
        buckets = train.buckets(self.config.data.rows, self.config.data.buckets)
        shuffled = batching.ShuffledBatches(train.fields, buckets, self.config.seed)
        return shuffled.starting_at(start)

    def loss(
        self, params: Params, batch: Batch, carry: Carry, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array, Carry]:
        losses, weights, _ = self._force(params, batch, keys, self.config.train.label_smoothing)
        return losses.sum(), weights.sum(), carry

    def validate(self, params: Params, parallel: Parallel) -> dict[str, float]:
        """At seen lengths only, so that no choice of checkpoint has seen a longer example."""
        valid, sums = self._data.splits["valid"], np.zeros(3)
        buckets = valid.buckets(self.config.evaluation.rows, 1)
        for members, batch in batching.once_through(valid.fields, buckets):
            sums += np.array(parallel(self._force)(params, batch), float)[:, : len(members)].sum(1)
        loss, weight, exact = sums.tolist()
        return {"loss": loss / weight, "whole_target": exact / len(valid.lines)}

    def test(self, params: Params, parallel: Parallel) -> dict[str, Any]:
        written = collections.defaultdict(list)
        for decoder in self._decoders:
            for split, output in decoder(params, parallel):
                written[split].append(output)
        for split, group in written.items():
            outputs.write(self.folder, split, group, self._data.has_positions)
        tested, known = written["seen"] + written["unseen"], set(self._data.splits["train"].lines)
        extras = {
            problem: outputs.accuracy_by_length(written[split])
            for split, problem in problems.extra_tests(self.config.data).items()
        }
        scored = [x for x in ("valid", problems.VALID_UNSEEN, "seen", "unseen") if x in written]
        return {
            **{f"{x}_accuracy": outputs.accuracy(written[x]) for x in scored},
            "baseline_accuracy": outputs.of_commonest(written["unseen"]),
            "accuracy_by_length": outputs.accuracy_by_length(tested),
            "examples_by_length": dict(collections.Counter(str(x.length) for x in tested)),
            **({"extra_tests": extras} if extras else {}),
            "seen_in_training": np.mean([x in known for x in self._data.splits["seen"].lines]),
            "test_sha256": self.sources["test"].fingerprint["sha256"],
        }

    def summary(self, results: dict[str, Any]) -> str:
        data = self.config.data
        extras = results.get("extra_tests", {})
        rows = [
            {"length": length, "examples": str(results["examples_by_length"][length])}
            | {"exact match": f"{accuracy:.1%}"}
            | {
                name: f"{scores[length]:.1%}" if length in scores else ""
                for name, scores in extras.items()
            }
            | {"": "seen" * (int(length) <= data.train_length)}
            for length, accuracy in results["accuracy_by_length"].items()
        ]
        lines = [tables.markdown(rows)]
        lines.append(
            f"{data.problem}: {results['seen_accuracy']:.1%} at seen lengths "
            f"({results['seen_in_training']:.0%} of those examples occur in training), "
            f"{results['unseen_accuracy']:.1%} at unseen lengths."
        )
        if results["seen_accuracy"] < LEARNT:
            lines.append(f"Under {LEARNT:.0%} at seen lengths: the model has not learnt the task.")
        return "\n".join(lines)

    def probes(self, unseen: bool) -> list[Probe]:
        if outputs.had_positions(self.folder):
            raise InputError(
                f"{self.config.data.problem} gives its tokens their positions, but these analyses "
                "count them 0, 1, 2, ... Give runs of a problem that does not."
            )
        mark = ANSWER if self.config.data.scratchpad else SEPARATOR
        splits = ("unseen",) if unseen else ("seen", "unseen")
        rows = (row for split in splits for row in outputs.read(self.folder, split))
        sequences = (self.words.encode(f"{row.prompt} {row.target}".split())[:-1] for row in rows)
        return [Probe((ids,), ids.index(mark)) for ids in sequences]

    @functools.cached_property
    def words(self) -> Words:
        return Words.load(self.folder / preparation.VOCABULARY_FILE)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(WordCodec(self.words), len(self.words), eos=END, pad=PAD)

    @functools.cached_property
    def model(self) -> models.Decoder:
        size = self.config.data.vocab_size or len(self.words)
        return models.Decoder(self._architecture(size))

    def _force(
        self, params: Params, batch: Any, keys: jax.Array | None = None, smoothing: float = 0.0
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each row's summed loss, its weight, and whether all its target is the argmax."""
        inputs, labels = batch["ids"][:, :-1], batch["ids"][:, 1:]
        # The causal mask hides the padding. Only a scheme that spreads positions must know of it.
        segment_ids = None if self._keeps_offsets else batch["ids_segment_ids"][:, 1:]
        positions = batch["positions"][:, :-1] if "positions" in batch else None
        tokens = models.Tokens(inputs, segment_ids, positions)
        logits: Any = self.model.apply({"params": params}, tokens, keys)
        in_target = (jnp.cumsum(inputs == SEPARATOR, axis=1) > 0) & (labels != PAD)
        losses = models.cross_entropy(logits, labels, smoothing)
        exact = jnp.all(logits.argmax(-1) == labels, axis=1, where=in_target)
        return losses.sum(1, where=in_target), in_target.sum(1, jnp.float32), exact
