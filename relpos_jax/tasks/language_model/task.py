"""The language-modelling task: its model, loss and perplexities."""

import dataclasses
import functools
import io
import logging
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from relpos_jax import models, pretrained, schemes
from relpos_jax.data.corpora import SPLITS
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.documents import IDS
from relpos_jax.data.ragged import Ragged
from relpos_jax.data.splits import FIELDS, PREFIXES
from relpos_jax.errors import InputError
from relpos_jax.metrics import tables
from relpos_jax.pretrained import vocabularies
from relpos_jax.pretrained.runs import ORIGINAL
from relpos_jax.storage import atomic
from relpos_jax.tasks.base import Batch, Carry, Parallel, Params, Probe, Task
from relpos_jax.tasks.language_model import contexts, preparation, settings, streams, stretches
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
    _counts: dict[str, int | None]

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
        is_text = corpora["train"].kind != IDS
        if is_text and self._ends_lines and not (data.attend_across or preparation.by_line(data)):
            raise InputError(
                "data.attend_across=false would keep attention within each line, since this "
                "vocabulary ends lines and documents alike. Use another, or set data.by_line=true."
            )
        self._take(corpora, SPLITS)
        # On a shorter ring, rows would overlap, or find their own targets in their memory.
        needed = max(data.rows * data.segment_length, data.segment_length + data.memory_length + 1)
        if (size := len(self._documents["train"].values)) < needed:
            raise InputError(
                f"{corpora['train'].name} has {size} tokens to train on, but "
                f"one step takes {needed}. Give more text, or lower data.rows, data.segment_length "
                "or data.memory_length."
            )
        logger.info("%d training tokens; a vocabulary of %d", size, self.tokenizer.vocab_size)
        self._counts = {
            "train_tokens": size,
            "vocab_size": self.tokenizer.vocab_size,
        } | self._counts
        if learns:
            vocabularies.save(self.tokenizer, self.folder)
        if tuning:
            tuning.store()
        for note in self._notes():
            logger.warning("%s", note)

    def prepare_scoring(self, splits: Collection[str]) -> None:
        settings.check(self.config)
        self._take(preparation.read(self.config.data, splits), splits)

    def sketch(self) -> list[Batch] | None:
        settings.check(self.config)
        if not (data := self.config.data).tokenizer:
            return None
        self.tokenizer = vocabularies.published(data.tokenizer, preparation.by_line(data))
        ids = np.zeros((data.rows, data.segment_length), np.int32)
        return [{"inputs": ids, "targets": ids, "weights": ids.astype(np.float32)}]

    def _take(self, corpora: dict[str, Corpus], splits: Collection[str]) -> None:
        by_line = preparation.by_line(self.config.data)
        self.sources = {
            split: preparation.source(corpus, by_line).reading(self._longest(split))
            for split, corpus in corpora.items()
        }
        self._documents = {
            x: preparation.tokens(corpora[x], self.tokenizer, by_line) for x in splits
        }
        self._counts, tokenizer = {}, dataclasses.replace(self.tokenizer, by_line=self._ends_lines)
        for split in filter(PREFIXES.__contains__, splits):
            counts = preparation.counts(corpora[split], tokenizer, self._documents[split])
            self._counts |= {PREFIXES[split] + name: count for name, count in counts.items()}

    def _longest(self, split: str) -> int:
        read = [self._context] if split == "train" else self._possible(self._scheme)
        whole = Context(settings.stretch_length(self.config, split), 0)
        read += [whole] if split != "train" and not contexts.obstacle(self._scheme, whole) else []
        # Absolute positions restart in each segment.
        return max(x.segment if self._scheme.length_limit else sum(x) for x in read)

    def _possible(self, scheme: schemes.Scheme) -> list[Context]:
        """The context of training, and those of evaluation that the scheme can read in."""
        named = contexts.of_evaluation(self.config).values()
        possible = (context for context in named if not contexts.obstacle(scheme, context))
        return list(dict.fromkeys([self._context, *possible]))

    def init(self, key: jax.Array) -> Params:
        return self._trained.init(key, models.Tokens(jnp.zeros((1, 1), jnp.int32)))["params"]

    def start_from(self, params: Params) -> Params:
        return self._tuning.starting_params() if self._tuning else params

    def rate_factor(self, name: str) -> float:
        return self._tuning.rate(name) if self._tuning else 1.0

    def batches(self, start: int) -> Iterator[Batch]:
        data = self.config.data
        sizes = data.rows, data.segment_length
        found = streams.training_batches(self._documents["train"], start, *sizes, self.config.seed)
        for step, batch in enumerate(found, start):
            batch["weights"] *= self._is_scored(batch["targets"])
            if self._tuning:
                batch["gate"] = np.full(data.rows, self._tuning.gate(step), np.float32)
            yield batch

    def initial_carry(self) -> Carry:
        return self._empty_memory(self.config.data.rows, self._context.memory)

    def loss(
        self, params: Params, batch: Batch, carry: Carry, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array, Carry]:
        tokens = self._tokens(batch["inputs"], carry).replace(gate=batch.get("gate"))
        logits, memory = _read(self._trained, params, tokens, carry, keys)
        targets = jnp.asarray(batch["targets"])
        losses = models.cross_entropy(logits, targets, self.config.train.label_smoothing)
        return jnp.sum(losses * batch["weights"]), jnp.sum(batch["weights"]), memory

    def validate(self, params: Params, parallel: Parallel) -> dict[str, float]:
        losses = self._token_losses(params, parallel, "valid", self._context)
        return {"loss": float(losses.mean(dtype=float)), "perplexity": _perplexity(losses)}

    def test(self, params: Params, parallel: Parallel) -> dict[str, Any]:
        named = contexts.of_evaluation(self.config)
        possible = self._possible(self.model.arch.position)
        results: dict[str, Any] = {}
        for split in filter(self._documents.__contains__, PREFIXES):
            prefix = PREFIXES[split]
            losses = {
                context: self._token_losses(params, parallel, split, context)
                for context in tqdm.tqdm(possible, f"scoring {split}", leave=False, disable=None)
            }
            results[f"{prefix}perplexity"] = _perplexity(losses[self._context])
            results[f"{prefix}bits_per_byte"] = self._bits_per_byte(losses[self._context], prefix)
            if settings.stretch_length(self.config, split):
                results[f"{prefix}by_position"] = found = self._by_position(params, parallel, split)
                for way in ("whole", "sliding"):
                    results[f"{prefix}{way}_perplexity"] = stretches.perplexity(found, way)
            for name, context in named.items():
                score = _perplexity(losses[context]) if context in losses else None
                results[f"{prefix}perplexity_{name}"] = score
            arrays = {name: losses[c] for name, c in named.items() if c in losses}
            path = self.folder / f"{split}.losses.npz"
            tokens = self._documents[split].values.astype(np.int32)
            atomic.write_arrays(path, tokens=tokens[self._is_scored(tokens)], **arrays)
        return {
            **results,
            "contexts": {name: context._asdict() for name, context in named.items()},
            "notes": self._notes(),
            **self._counts,
        }

    def summary(self, results: dict[str, Any]) -> str:
        rows = []
        for name, context in contexts.of_evaluation(self.config).items():
            scores = [results[f"{prefix}perplexity_{name}"] for prefix in PREFIXES.values()]
            valid, test = ("-" if score is None else f"{score:.2f}" for score in scores)
            sizes = {field: str(size) for field, size in context._asdict().items()}
            rows.append({"perplexity": name, **sizes, "validation": valid, "test": test})
        lines = [tables.markdown(rows)]
        lines.append(
            f"As trained: validation {results['valid_perplexity']:.2f}, test "
            f"{results['perplexity']:.2f}, over {results['tokens']:,} test tokens "
            f"({results['unknown_tokens']:,} unknown) from a vocabulary of "
            f"{results['vocab_size']:,}."
        )
        if results.get("bits_per_byte") and results.get("valid_bits_per_byte"):
            valid, test = results["valid_bits_per_byte"], results["bits_per_byte"]
            lines.append(f"Bits per byte: validation {valid:.4f}, test {test:.4f}.")
        if "by_position" in results:
            lines.append(stretches.summary(results["by_position"]))
        return "\n".join([*lines, *results["notes"]])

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
    def _ends_lines(self) -> bool:
        return self.tokenizer.by_line or preparation.by_line(self.config.data)

    @property
    def _opening(self) -> list[int]:
        return [] if self._ends_lines else preparation.opening(self.tokenizer)

    def _is_scored(self, ids: np.ndarray) -> np.ndarray:
        return ~np.isin(ids, self._opening)

    @property
    def _context(self) -> Context:
        return contexts.of_training(self.config)

    def _notes(self) -> list[str]:
        """What a reader of the perplexities has to know."""
        arch, notes, uses_memory = self.model.arch, [], self._context.memory > 0
        for name, context in contexts.of_evaluation(self.config).items():
            if obstacle := contexts.obstacle(arch.position, context):
                notes.append(f"There is no perplexity for {name}: {obstacle}.")
            elif context.memory:
                uses_memory = True
        if uses_memory and arch.position.is_absolute(arch.features):
            notes.append(contexts.RESTARTS)
        return notes

    def _empty_memory(self, rows: int, length: int) -> models.Memory | None:
        return models.Memory.empty(self.model.arch, rows, length) if length else None

    def _tokens(self, ids: Any, memory: models.Memory | None) -> models.Tokens:
        """A document begins from its start token or, if it has none, from the last one's end."""
        if self.config.data.attend_across:
            return models.Tokens(ids)
        before = 1 if memory is None else jnp.maximum(memory.segment_ids[:, -1:], 1)
        begins = jnp.isin(ids, np.array([self.tokenizer.eos, *self._opening]))
        return models.Tokens(ids, before + jnp.cumsum(begins, 1, jnp.int32))

    def _bits_per_byte(self, losses: np.ndarray, prefix: str) -> float | None:
        size, unknown = self._counts[f"{prefix}bytes"], self._counts[f"{prefix}unknown_tokens"]
        return float(losses.sum(dtype=float)) / math.log(2) / size if size and not unknown else None

    def _by_position(self, params: Params, parallel: Parallel, split: str) -> dict[str, Any] | None:
        options, length = self.config.evaluation, settings.stretch_length(self.config, split)
        obstacle = contexts.obstacle(self.model.arch.position, Context(length, 0))

        def scorer(memory: int) -> Callable[[Batch], np.ndarray]:
            return functools.partial(parallel(self._scorers(memory)), params)

        documents = self._documents[split]
        if not self._ends_lines:  # A row of ids may hold many documents.
            ends = np.flatnonzero(documents.values == self.tokenizer.eos) + 1
            lengths = np.diff(ends, prepend=0)
            lengths -= ~self._is_scored(documents.values[ends - lengths])
            documents = Ragged(documents.values, ends - lengths, lengths)
        return stretches.by_position(
            documents, length, options, self._context, not obstacle, scorer
        )

    def _token_losses(
        self, params: Params, parallel: Parallel, split: str, context: Context
    ) -> np.ndarray:
        """Returns the loss of each scored token of the split, in order."""
        stream = self._documents[split].values
        room = max(len(x.values) for name, x in self._documents.items() if name in PREFIXES)
        batch = streams.evaluation_batch(stream, self.config.evaluation.rows, context.segment, room)
        losses = parallel(self._scorers(context.memory))(params, batch)
        # The padding comes after all the text, so no real token has attended to it.
        return losses[:, : batch["used"][0]].reshape(-1)[: len(stream)][self._is_scored(stream)]

    # Cached because compilations are found again by the function's identity.
    @functools.cached_property
    def _scorers(self) -> Callable[[int], Callable[[Params, Batch], jax.Array]]:
        return functools.cache(lambda length: functools.partial(self._score_rows, length))

    def _score_rows(self, memory_length: int, params: Params, batch: Any) -> jax.Array:
        """One program for all segments, so that the memory never leaves the devices."""

        def score(index: jax.Array, state: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
            memory, losses = state
            tokens = self._tokens(batch["inputs"][:, index], memory)
            logits, memory = _read(self.model, params, tokens, memory, None)
            new = models.cross_entropy(logits, batch["targets"][:, index])
            return memory, losses.at[:, index].set(new)

        memory = self._empty_memory(len(batch["inputs"]), memory_length)
        losses = jnp.full(batch["targets"].shape, jnp.nan, jnp.float32)
        return jax.lax.fori_loop(0, batch["used"].max(), score, (memory, losses))[1]


def _read(
    model: models.Decoder,
    params: Params,
    tokens: models.Tokens,
    memory: models.Memory | None,
    keys: jax.Array | None,
) -> Any:
    """Returns one segment's logits, and the memory for the next."""
    if memory is None:
        return model.apply({"params": params}, tokens, keys), None
    return model.apply({"params": params}, tokens, memory, keys, method="with_memory")


def _perplexity(losses: np.ndarray) -> float:
    return float(np.exp(losses.mean(dtype=float)))
