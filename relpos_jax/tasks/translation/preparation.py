"""From pairs of sentences to a vocabulary and batches, with the checks on the way."""

import logging
from collections.abc import Collection

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax.data import batching, corpora, layouts, streaming, wmt
from relpos_jax.data.corpora import CORPORA
from relpos_jax.data.parallel import Pairs
from relpos_jax.data.vocabulary import UNKNOWN, Vocabulary
from relpos_jax.errors import InputError
from relpos_jax.tasks.sources import Source
from relpos_jax.tasks.translation import outputs
from relpos_jax.tasks.translation.decoding import Limits

logger = logging.getLogger(__name__)

_VALIDATION_BUCKETS = 2
_STREAMED_VOCABULARY_PAIRS = 500_000


class Training:
    """The batches of a corpus, and its counts. Learns a vocabulary unless it is given one."""

    def __init__(
        self, pairs: Pairs, config: ConfigDict, limits: Limits, given: Vocabulary | None
    ) -> None:
        data, corpus = config.data, CORPORA[config.data.corpus]
        stream = corpus.stream(data) if corpus.stream else None
        filled = _without_empty(pairs)
        _show_first(filled, data)
        self.vocabulary = vocabulary = given or _learn_vocabulary(filled, stream, data)
        examples = _within_length(_encode(vocabulary, filled), data, limits)
        if config.train.init_from:
            _warn_of_unknown(examples, pairs.name)
        self.counts = {
            "train_pairs": len(examples["source"]),
            "dropped_empty": len(pairs.sources) - len(filled.sources),
            "dropped_long": len(filled.sources) - len(examples["source"]),
        }
        message = "%d training pairs (dropped: %d empty, %d too long); a vocabulary of %d pieces"
        self.batches: batching.ShuffledBatches | streaming.StreamedBatches
        if stream is None:
            self.batches = _held(examples, config)
            self.source = Source.of(pairs.name, _text(filled), _text(filled))
        else:
            self.batches = _streamed(stream, vocabulary, config, limits)
            # A stream is known by its size and its sample, so that resuming need not read it all.
            self.source = Source.of(pairs.name, [str(len(stream)), *_text(filled)], None)
            sampled = {f"sample_{name}": count for name, count in self.counts.items()}
            self.counts = {"stored_pairs": len(stream), **sampled}
            message = "Streaming %d stored pairs. A sample has " + message
        self.source = self.source.reading(_longest(examples))
        self.counts["vocab_size"] = len(vocabulary)
        logger.info(message, *self.counts.values())
        logger.info(
            "Batches: %d an epoch, shapes: %d, padding: %.0f%%",
            *(self.batches.steps_per_epoch, self.batches.num_shapes, 100 * self.batches.padding),
        )


def validation_batches(
    pairs: Pairs, vocabulary: Vocabulary, data: ConfigDict, limits: Limits
) -> list[dict[str, np.ndarray]]:
    examples = _encode(vocabulary, pairs)
    limits.check(examples["target"], pairs.target_name, pairs.lines)
    too_long = examples["target"].lengths > limits.of_output(examples["source"].lengths)
    if too_long.mean() > 0.01:
        logger.warning(
            "%d of %d validation references are longer than a translation may be. "
            "Raise decode.length_ratio or decode.length_extra.",
            *(too_long.sum(), len(too_long)),
        )
    buckets = layouts.by_length(examples, data.batch_tokens, min(data.buckets, _VALIDATION_BUCKETS))
    return [batch for _, batch in batching.once_through(examples, buckets)]


def read_again(data: ConfigDict, folder: epath.Path, splits: Collection[str]) -> dict[str, Pairs]:
    """Reads the pairs of `splits` for a finished run. A file takes the place of the corpus's."""
    scored = {split: corpora.read_file(data, split) for split in splits if data[split]}
    if len(scored) < len(splits):
        of_corpus = dict(zip(corpora.SPLITS, CORPORA[data.corpus].read(data), strict=True))
        scored = {split: scored.get(split, of_corpus[split]) for split in splits}
    for split in set(splits).intersection(corpora.held_out(data)):
        if sorted(scored[split].sources) != sorted(outputs.read(folder, split, "sources")):
            raise InputError(
                f"{scored[split].name} no longer gives the {split} pairs that the run held out, so "
                f"it may have been trained on these. Restore the file, or set data.{split}."
            )
    _show_first(scored["test"], data)
    return scored


def scored_source(pairs: Pairs, vocabulary: Vocabulary, limits: Limits, is_held: bool) -> Source:
    """Checks that the pairs can be scored, and returns their record."""
    examples = _encode(vocabulary, pairs)
    limits.check(examples["source"], pairs.source_name, pairs.lines)
    sides = zip(pairs.lines, pairs.sources, pairs.targets, strict=False)
    if lines := [line for line, a, b in sides if bool(a.strip()) != bool(b.strip())]:
        logger.warning(
            "%s, line %d: only one side has text. Such pairs (%d in all) are scored like any "
            "other, so check that the sides are aligned.",
            *(pairs.source_name, lines[0], len(lines)),
        )
    return Source.of(pairs.name, _text(pairs), pairs.sources, is_held).reading(_longest(examples))


def _longest(examples: layouts.Examples) -> int:
    return max(side.lengths.max() for side in examples.values())


def _show_first(pairs: Pairs, data: ConfigDict) -> None:
    logger.info(
        "The first pair of %s is on line %d:\n  %s: %.200s\n  %s: %.200s",
        *(pairs.name, pairs.lines[0], data.source, pairs.sources[0], data.target, pairs.targets[0]),
    )
    if data.source == data.target:
        doubt = "Check that the pair above has its sides the right way round."
        if pairs.sources == pairs.targets:
            doubt = "So each sentence is its own translation, and the model learns to copy."
        logger.warning("warning: data.source and data.target are both %s. %s", data.source, doubt)


def _warn_of_unknown(examples: layouts.Examples, name: str) -> None:
    for side, field in examples.items():
        if unknown := int(np.sum(field.values == UNKNOWN)):
            logger.warning(
                "warning: the vocabulary of train.init_from lacks %d of the %d %s pieces of %s.",
                *(unknown, len(field.values), side, name),
            )


def streamed_shape(data: ConfigDict, limits: Limits) -> layouts.Shape:
    """Returns the shape of a streamed corpus's batches, if every pair that is kept will fit."""
    if not data.max_length <= data.pack_length <= data.batch_tokens // 2:
        raise InputError(
            f"data.pack_length is {data.pack_length}, but the corpus {data.corpus} is streamed "
            f"into packed rows. Use a length from data.max_length ({data.max_length}) up to half "
            f"of data.batch_tokens ({data.batch_tokens})."
        )
    if limits.position_limit is not None and limits.position_limit < data.max_length:
        # Otherwise the first longer pair would stop the run, perhaps hours from now.
        raise InputError(
            f"data.max_length is {data.max_length}, but the position scheme's max_length is "
            f"{limits.position_limit}. Raise that, or lower data.max_length."
        )
    rows = int(layouts.rows_within(data.batch_tokens, data.pack_length))
    return layouts.Shape(rows, {"source": data.pack_length, "target": data.pack_length})


def _text(pairs: Pairs) -> list[str]:
    return pairs.sources + pairs.targets


def _learn_vocabulary(pairs: Pairs, stream: wmt.Split | None, data: ConfigDict) -> Vocabulary:
    if stream is None:
        return Vocabulary.train(_text(pairs), data.vocab_size, data.vocab_kind)
    pairs = _without_empty(stream.read(0, _STREAMED_VOCABULARY_PAIRS))
    return Vocabulary.train_once(_text(pairs), data.vocab_size, data.vocab_kind)


def _held(examples: layouts.Examples, config: ConfigDict) -> batching.ShuffledBatches:
    data = config.data
    if data.pack_length:
        buckets = layouts.packed(examples, data.batch_tokens, data.pack_length, config.seed)
    else:
        buckets = layouts.by_length(examples, data.batch_tokens, data.buckets)
    return batching.ShuffledBatches(examples, buckets, config.seed)


def _streamed(
    stream: wmt.Split, vocabulary: Vocabulary, config: ConfigDict, limits: Limits
) -> streaming.StreamedBatches:
    def read(start: int, stop: int) -> layouts.Examples:
        pairs = _without_empty(stream.read(start, stop))
        return _within_length(_encode(vocabulary, pairs), config.data, limits)

    shape = streamed_shape(config.data, limits)
    return streaming.StreamedBatches(read, len(stream), shape, config.seed)


def _without_empty(pairs: Pairs) -> Pairs:
    sides = zip(pairs.sources, pairs.targets, strict=True)
    kept = [i for i, (source, target) in enumerate(sides) if source.strip() and target.strip()]
    if not kept:
        raise InputError(
            f"The training corpus is empty: no line of {pairs.source_name} has text on both sides."
        )
    return pairs.select(kept)


def _encode(vocabulary: Vocabulary, pairs: Pairs) -> layouts.Examples:
    return {"source": vocabulary.encode(pairs.sources), "target": vocabulary.encode(pairs.targets)}


def _within_length(
    examples: layouts.Examples, data: ConfigDict, limits: Limits
) -> layouts.Examples:
    lengths = np.maximum(examples["source"].lengths, examples["target"].lengths)
    kept = lengths <= data.max_length
    if not kept.any():
        raise InputError(
            f"Every training pair is longer than data.max_length={data.max_length}; the shortest "
            f"has {lengths.min()} pieces. Raise it, or put one sentence on each line."
        )
    longest = lengths[kept].max()
    # Dropping these pairs instead would train the schemes of a comparison on different data.
    for setting, limit in [
        ("the position scheme's max_length", limits.position_limit),
        ("data.batch_tokens", data.batch_tokens),
    ]:
        if limit is not None and longest > limit:
            raise InputError(
                f"A training sentence has {longest} pieces, but {setting} is {limit}. "
                "Raise that, or lower data.max_length to drop such pairs."
            )
    return {name: field.select(kept) for name, field in examples.items()}
