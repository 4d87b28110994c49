"""The language-modelling task: its data, model and loss."""

import dataclasses
import functools
import io
import logging
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax import models, pretrained
from relpos_jax.data.corpora import SPLITS
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.documents import IDS
from relpos_jax.data.ragged import Ragged
from relpos_jax.data.splits import FIELDS, PREFIXES
from relpos_jax.errors import InputError
from relpos_jax.pretrained import vocabularies
from relpos_jax.pretrained.runs import ORIGINAL
from relpos_jax.tasks.base import Batch, Carry, Parallel, Params, Probe, Task
from relpos_jax.tasks.language_model import (
    contexts,
    preparation,
    reading,
    scoring,
    settings,
    streams,
)
from relpos_jax.tasks.language_model.contexts import Context

logger = logging.getLogger(__name__)


class LanguageModel(Task):
    """A decoder, new or imported, that predicts each token of a text from those before it.

    Results:
        perplexity: On the test text, in the context of training: exp of the mean loss per token,
            without label smoothing.
        perplexity_no_memory_1x, perplexity_memory_1x, ...: The same in each context.
        bits_per_byte: The same loss in bits for each byte of the text, which compares across
            vocabularies. There is none if a token was unknown, or the corpus has no text.
        by_position: In `stretches` of single documents, the mean loss of the tokens up to each of
            the positions `ends`: when read `whole`, and through a `sliding` context.
        whole_perplexity, sliding_perplexity: Of all the tokens of those stretches.
        tokens, unknown_tokens, words, bytes: The tokens scored, those of them that are unknown,
            the words plus line ends, and the bytes in UTF-8, with one for each document's end.
        valid_...: The same on the validation data. Choose settings by these.
        contexts, notes: Each context's `segment` and `memory`, and any caveats.
        train_tokens, vocab_size: What was trained on.
    """

    _sections = settings.SECTIONS
    scores_in_shards = True
    vocabulary_files = (*vocabularies.FILES, ORIGINAL)
    scoring_fields = (*(f"data.{name}" for name in FIELDS), "data.text_column", "evaluation.")

    def prepare(self) -> None:
        settings.check(self.config)
        settings.check_files(data := self.config.data)
        scheme, tuning = self._scheme, self._tuning
        if tuning:
            tuning.prepare()
            settings.check_original(self.config, tuning)
            scheme = tuning.for_training(None).arch.position
        if obstacle := contexts.obstacle(scheme, self._context):
            raise InputError(
                f"position.scheme={self.config.position.scheme} cannot be trained with "
                f"data.segment_length={self._context.segment} and data.memory_length="
                f"{self._context.memory}: {obstacle}. Change one of these."
            )
        corpora = preparation.read(data, SPLITS)
        if learns := self._is_new and not tuning:
            self.tokenizer = preparation.new_tokenizer(data, corpora)
        ends_lines = corpora["train"].kind != IDS and self.tokenizer.by_line
        if ends_lines and not (data.attend_across or preparation.by_line(data)):
            raise InputError(
                "data.attend_across=false would keep attention within each line, since this "
                "vocabulary ends lines and documents alike. Use another, or set data.by_line=true."
            )
        self._train = self._take(corpora, SPLITS)["train"]
        # On a shorter ring, rows would overlap, or find their own targets in their memory.
        needed = max(data.rows * data.segment_length, data.segment_length + data.memory_length + 1)
        if (size := len(self._train.values)) < needed:
            raise InputError(
                f"{corpora['train'].name} has {size} tokens to train on, but "
                f"one step takes {needed}. Give more text, or lower data.rows, data.segment_length "
                "or data.memory_length."
            )
        logger.info("%d training tokens; a vocabulary of %d", size, self.tokenizer.vocab_size)
        self._counts = {"train_tokens": size, "vocab_size": self.tokenizer.vocab_size}
        if learns:
            vocabularies.save(self.tokenizer, self.folder)
        if tuning:
            tuning.store()
        for note in contexts.notes(self.model.arch, self.config):
            logger.warning("%s", note)

    def prepare_scoring(self, splits: Collection[str]) -> None:
        settings.check(self.config)
        self._take(preparation.read(self.config.data, splits), splits)
        self._counts = {}

    def sketch(self) -> list[Batch] | None:
        settings.check(self.config)
        if not (data := self.config.data).tokenizer:
            return None
        self.tokenizer = vocabularies.published(data.tokenizer, preparation.by_line(data))
        ids = np.zeros((data.rows, data.segment_length), np.int32)
        return [{"inputs": ids, "targets": ids, "weights": ids.astype(np.float32)}]

    def _take(self, corpora: dict[str, Corpus], splits: Collection[str]) -> dict[str, Ragged]:
        """Returns the ids of each of `splits`."""
        by_line = preparation.by_line(self.config.data)
        self.sources = {
            split: preparation.source(corpus, by_line).reading(self._longest(split))
            for split, corpus in corpora.items()
        }
        ids = {x: preparation.tokens(corpora[x], self.tokenizer, by_line) for x in splits}
        scored = {split: ids[split] for split in PREFIXES if split in ids}
        counts = {x: preparation.counts(corpora[x], self._as_read, ids[x]) for x in scored}
        self._scorer = scoring.Scorer(self.model, self._boundaries, self.config, scored, counts)
        return ids

    def _longest(self, split: str) -> int:
        read = [self._context] if split == "train" else contexts.possible(self._scheme, self.config)
        whole = Context(settings.stretch_length(self.config, split), 0)
        read += [whole] if split != "train" and not contexts.obstacle(self._scheme, whole) else []
        # Absolute positions restart in each segment.
        return max(x.segment if self._scheme.length_limit else sum(x) for x in read)

    def init(self, key: jax.Array) -> Params:
        return self._trained.init(key, models.Tokens(jnp.zeros((1, 1), jnp.int32)))["params"]

    def start_from(self, params: Params) -> Params:
        return self._tuning.starting_params() if self._tuning else params

    def rate_factor(self, name: str) -> float:
        return self._tuning.rate(name) if self._tuning else 1.0

    def batches(self, start: int) -> Iterator[Batch]:
        data = self.config.data
        sizes = data.rows, data.segment_length
        found = streams.training_batches(self._train, start, *sizes, self.config.seed)
        for step, batch in enumerate(found, start):
            batch["weights"] *= self._boundaries.is_scored(batch["targets"])
            if self._tuning:
                batch["gate"] = np.full(data.rows, self._tuning.gate(step), np.float32)
            yield batch

    def initial_carry(self) -> Carry:
        return reading.empty_memory(self.model, self.config.data.rows, self._context.memory)

    def loss(
        self, params: Params, batch: Batch, carry: Carry, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array, Carry]:
        tokens = self._boundaries.tokens(batch["inputs"], carry).replace(gate=batch.get("gate"))
        logits, memory = reading.read(self._trained, params, tokens, carry, keys)
        targets = jnp.asarray(batch["targets"])
        losses = models.cross_entropy(logits, targets, self.config.train.label_smoothing)
        return jnp.sum(losses * batch["weights"]), jnp.sum(batch["weights"]), memory

    def validate(self, params: Params, parallel: Parallel) -> dict[str, float]:
        return self._scorer.validate(params, parallel)

    def test(self, params: Params, parallel: Parallel) -> dict[str, Any]:
        results = {
            PREFIXES[split] + name: value
            for split in self._scorer.documents
            for name, value in self._scorer.score(params, parallel, split, self.folder).items()
        }
        named = {name: x._asdict() for name, x in contexts.of_evaluation(self.config).items()}
        notes = contexts.notes(self.model.arch, self.config)
        return {**results, "contexts": named, "notes": notes, **self._counts}

    def summary(self, results: dict[str, Any]) -> str:
        return scoring.summary(results, self.config)

    def probes(self, unseen: bool) -> list[Probe]:
        self._refuse_unseen(unseen)
        path = self.folder / "test.losses.npz"
        with np.load(io.BytesIO(path.read_bytes())) as stored:
            ids, length = stored["tokens"].tolist(), self.config.data.segment_length
        return [Probe((ids[start : start + length],)) for start in range(0, len(ids), length)]

    @functools.cached_property
    def tokenizer(self) -> pretrained.Tokenizer:
        if self._tuning:
            return self._tuning.tokenizer
        return vocabularies.load(self.folder)

    @functools.cached_property
    def model(self) -> models.Decoder:
        """The model that is scored and used. After a fade, it has no absolute embedding."""
        if self._tuning:
            return models.Decoder(self._tuning.for_evaluation(None).arch)
        return models.Decoder(self._architecture(self.tokenizer.vocab_size))

    @property
    def _trained(self) -> models.Decoder:
        return models.Decoder(self._tuning.for_training(None).arch) if self._tuning else self.model

    @functools.cached_property
    def _tuning(self) -> pretrained.Tuning | None:
        return pretrained.Tuning(self.config, self.folder) if self.config.pretrained.model else None

    @property
    def _as_read(self) -> pretrained.Tokenizer:
        """The tokenizer, which ends lines if either it or the config says so."""
        by_line = self.tokenizer.by_line or preparation.by_line(self.config.data)
        return dataclasses.replace(self.tokenizer, by_line=by_line)

    @property
    def _boundaries(self) -> reading.Boundaries:
        tokenizer, across = self._as_read, self.config.data.attend_across
        opening = preparation.opening(tokenizer)
        return reading.Boundaries(tokenizer.eos, opening, tokenizer.by_line, across)

    @property
    def _context(self) -> Context:
        return contexts.of_training(self.config)
