"""The translation task: its model, loss and evaluation."""

import functools
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax import models
from relpos_jax.data import corpora
from relpos_jax.data.corpora import CORPORA, Corpus
from relpos_jax.data.parallel import Pairs
from relpos_jax.data.splits import refuse_files
from relpos_jax.data.vocabulary import BOS, EOS, PAD, UNKNOWN, Vocabulary
from relpos_jax.errors import checks
from relpos_jax.metrics import translation as scores
from relpos_jax.storage import atomic
from relpos_jax.tasks.base import Batch, Carry, Parallel, Params, Probe, Task
from relpos_jax.tasks.translation import decoding, outputs, preparation, settings

if TYPE_CHECKING:
    from relpos_jax.pretrained import Tokenizer

logger = logging.getLogger(__name__)

_VOCABULARY_FILE = "vocabulary.model"
_SAMPLES = 3
_LABELS = ("source", "reference", "output")


class Translation(Task):
    """An encoder-decoder over one vocabulary for both languages.

    Results:
        bleu, chrf: sacreBLEU's scores, from 0 to 100. References are scored as they were read,
            never through the vocabulary.
        exact_match: The share of sentences that equal their reference but for spacing.
        sentences, hypothesis_length, reference_length: The size of the test set, and BLEU's counts
            of tokens.
        hit_length_limit: How many translations were unfinished.
        valid_...: The same on the validation data. Choose settings by these.
        signature, chrf_signature, direction: Quote these with a score.
        train_pairs, dropped_empty, dropped_long, vocab_size: What was trained on.
    """

    _sections = settings.SECTIONS
    vocabulary_files = (_VOCABULARY_FILE,)
    scoring_fields = settings.SCORING_FIELDS

    def prepare(self) -> None:
        self._check()
        self._require_moses()
        data, given = self.config.data, None if self._is_new else self.vocabulary
        train, valid, test = self._corpus.read(data)
        self._training = preparation.Training(train, self.config, self._limits, given)
        self.vocabulary, self._counts = self._training.vocabulary, self._training.counts
        self._take({"valid": valid, "test": test})
        self._valid = preparation.validation_batches(valid, self.vocabulary, data, self._limits)
        self.sources = {"train": self._training.source, **self.sources}
        if not given:  # Only now, when all the data has passed.
            atomic.write(self.folder / _VOCABULARY_FILE, self.vocabulary.model)

    def prepare_scoring(self, splits: Collection[str]) -> None:
        settings.check(self.config)
        scores.bleu_metric(self._bleu_tokenizer)
        self._require_moses()
        self._counts = {}
        self._take(preparation.read_again(self.config.data, self.folder, splits))

    def _require_moses(self) -> None:
        if self._corpus.compound_split:
            checks.installed("WMT14", "wmt", "sacremoses")

    def _take(self, scored: dict[str, Pairs]) -> None:
        self._scored, held = scored, corpora.held_out(self.config.data)
        self.sources = {
            split: preparation.scored_source(pairs, self.vocabulary, self._limits, split in held)
            for split, pairs in scored.items()
        }
        for note in self._held_out():
            logger.info("%s", note)
        for note in self._doubts():
            logger.warning("warning: %s", note)

    def sketch(self) -> list[Batch] | None:
        self._check()
        if not self._corpus.stream:
            return None  # The lengths of the pairs decide the shapes.
        self.model = models.EncoderDecoder(self._architecture(self.config.data.vocab_size))
        return [preparation.streamed_shape(self.config.data, self._limits).fill({}, [])]

    def _check(self) -> None:
        settings.check(self.config)
        refuse_files(self.config.data, CORPORA.keys() - {"files"})
        self._refuse_edges()
        scores.bleu_metric(self._bleu_tokenizer)
        if self._corpus.stream:
            preparation.streamed_shape(self.config.data, self._limits)

    def init(self, key: jax.Array) -> Params:
        tokens = models.Tokens(jnp.full((1, 1), BOS))
        return self.model.init(key, tokens, tokens)["params"]

    def batches(self, start: int) -> Iterator[Batch]:
        return self._training.batches.starting_at(start)

    def loss(
        self, params: Params, batch: Batch, carry: Carry, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array, Carry]:
        losses, weights = self._row_losses(params, batch, keys, self.config.train.label_smoothing)
        return losses.sum(), weights.sum(), carry

    def validate(self, params: Params, parallel: Parallel) -> dict[str, float]:
        row_losses = parallel(self._row_losses)
        sums = [np.sum(row_losses(params, b), 1, float) for b in self._valid]
        total, weight = np.sum(sums, 0)
        return {"loss": float(total / weight)}

    def test(self, params: Params, parallel: Parallel) -> dict[str, Any]:
        by_split = {x: self._score(params, parallel, x, y) for x, y in self._scored.items()}
        valid = by_split.get("valid", {})
        return {
            **by_split["test"],
            **{f"valid_{name}": value for name, value in valid.items() if "signature" not in name},
            "direction": f"{self.config.data.source}-{self.config.data.target}",
            **self._counts,
            "notes": [*self._held_out(), *self._doubts()],
        }

    def summary(self, results: dict[str, Any]) -> str:
        samples = (outputs.read(self.folder, "test", kind)[:_SAMPLES] for kind in outputs.KINDS)
        lines = []
        for row in zip(*samples, strict=True):
            for name, sentence in zip(_LABELS, row, strict=True):
                lines.append(f"{name:>9}: {' '.join(sentence.split())}")
            lines.append("")
        for split, prefix in [("validation", "valid_"), ("test", "")]:
            lines.append(
                f"{results['direction']} {split}, {results[f'{prefix}sentences']} sentences: "
                f"BLEU {results[f'{prefix}bleu']:.2f}, chrF {results[f'{prefix}chrf']:.2f}, "
                f"exact match {results[f'{prefix}exact_match']:.1%}"
            )
        lines.append(f"sacreBLEU signature: {results['signature']}")
        if "compound_split_bleu" in results:
            lines.append(
                "Compound-split BLEU, as in tensor2tensor and not comparable with sacreBLEU: "
                f"validation {results['valid_compound_split_bleu']:.2f}, "
                f"test {results['compound_split_bleu']:.2f}"
            )
        return "\n".join([*lines, *results.get("notes", [])])

    def scored_on(self, results: dict[str, Any], metric: str) -> dict[str, Any]:
        facts = super().scored_on(results, metric)
        if outputs.are_kept(self.folder, "test"):
            facts["references"] = tuple(outputs.read(self.folder, "test", "references"))
        return facts

    def probes(self, unseen: bool) -> list[Probe]:
        self._refuse_unseen(unseen)
        sources, targets = (
            self.vocabulary.encode(outputs.read(self.folder, "test", x)) for x in outputs.KINDS[:2]
        )
        rows = range(len(sources))
        return [Probe((sources[i].tolist(), [BOS, *targets[i][:-1].tolist()])) for i in rows]

    def _held_out(self) -> list[str]:
        data, scored = self.config.data, self._scored
        return [
            f"The {len(scored[split].sources):,} {split} pairs are held out of "
            f"{scored[split].name}, chosen with data.split_seed={data.split_seed}."
            for split in corpora.held_out(data)
            if split in scored
        ]

    def _doubts(self) -> list[str]:
        """What a reader of the scores has to know."""
        notes = []
        for split, pairs in self._scored.items():
            if count := len(pairs.normalised_lines):
                notes.append(
                    f"{count} of {len(pairs.targets)} {split} references were "
                    f"normalised to Unicode's NFC, like all text. The scores are against "
                    f"{split}.references.txt; sacreBLEU may give others for {pairs.target_name}."
                )
            if scores.needs_spaces(self._bleu_tokenizer, pairs.targets):
                notes.append(
                    f"The {split} references have next to no spaces, so BLEU with the tokeniser "
                    f"{self._bleu_tokenizer} means little. Read chrF, or set "
                    "decode.bleu_tokenizer to char, zh or ja-mecab."
                )
        return notes

    def translate(
        self,
        params: Params,
        parallel: Parallel,
        lines: Sequence[str],
        name: str = "the input",
        first_line: int = 1,
    ) -> list[str]:
        """Returns one translation for each line, in order. Needs the folder but not the corpus.

        Messages call the lines `name`, and number them from `first_line`.
        """
        settings.check(self.config)
        return self._translator(params, parallel, lines, name, first_line)[0]

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder / _VOCABULARY_FILE)

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        """Its `frame` ends each text with the end mark, as the model expects."""
        from relpos_jax.pretrained.tokenizer import PieceCodec, Tokenizer  # Training needs neither.

        special: dict[str, Any] = {"bos": BOS, "eos": EOS, "pad": PAD, "unknown": UNKNOWN}
        special |= {"decoder_start": BOS, "template": "text eos | text eos"}
        return Tokenizer(PieceCodec(self.vocabulary), len(self.vocabulary), **special)

    @functools.cached_property
    def model(self) -> models.EncoderDecoder:
        return models.EncoderDecoder(self._architecture(len(self.vocabulary)))

    @property
    def _limits(self) -> decoding.Limits:
        limits = [x.length_limit for x in (self._scheme, self._decoder_scheme) if x is not None]
        return decoding.Limits(self.config.decode, min(filter(None, limits), default=None))

    @property
    def _corpus(self) -> Corpus:
        return CORPORA[self.config.data.corpus]

    @property
    def _bleu_tokenizer(self) -> str:
        name = self.config.decode.bleu_tokenizer
        usual = self._corpus.bleu_tokenizer or scores.tokenizer_for(self.config.data.target)
        return usual if name == "auto" else name

    # Cached because compilations are found again by the function's identity.
    @functools.cached_property
    def _translator(self) -> decoding.Translator:
        return decoding.Translator(self.model, self.vocabulary, self._limits)

    def _row_losses(
        self, params: Params, batch: Batch, keys: jax.Array | None = None, smoothing: float = 0.0
    ) -> tuple[jax.Array, jax.Array]:
        arrays = {name: jnp.asarray(array) for name, array in batch.items()}
        labels, segments = arrays["target"], arrays["target_segment_ids"]
        # Every packed sentence begins with BOS, not with the end of the one before it.
        continues = segments == _shift_right(segments)
        inputs = jnp.where(continues, _shift_right(labels), BOS)
        logits: Any = self.model.apply(
            {"params": params},
            models.Tokens(arrays["source"], arrays["source_segment_ids"]),
            models.Tokens(inputs, segments),
            key=keys,
        )
        losses = models.cross_entropy(logits, labels, smoothing)
        is_real = segments != 0
        return losses.sum(1, where=is_real), is_real.sum(1, jnp.float32)

    def _score(
        self, params: Params, parallel: Parallel, split: str, pairs: Pairs
    ) -> dict[str, Any]:
        name = f"{split}.sources.txt"
        hypotheses, unfinished = self._translator(params, parallel, pairs.sources, name)
        outputs.write(self.folder, split, pairs.sources, pairs.targets, hypotheses)
        results = scores.score(hypotheses, pairs.targets, tokenizer=self._bleu_tokenizer)
        if self._corpus.compound_split:
            results["compound_split_bleu"] = scores.compound_split_bleu(
                hypotheses, pairs.targets, self.config.data.target
            )
        return {**results, "hit_length_limit": unfinished}


def _shift_right(array: jax.Array) -> jax.Array:
    return jnp.pad(array[:, :-1], ((0, 0), (1, 0)))
