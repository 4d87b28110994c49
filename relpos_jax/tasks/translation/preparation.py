"""From a config to checked, encoded pairs, and the vocabulary that stays with the run."""

import dataclasses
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
from relpos_jax.storage import atomic
from relpos_jax.tasks.sources import Source
from relpos_jax.tasks.translation import outputs
from relpos_jax.tasks.translation.decoding import Limits

logger = logging.getLogger(__name__)

VOCABULARY_FILE = "vocabulary.model"
_VALIDATION_BUCKETS = 2
_STREAMED_VOCABULARY_PAIRS = 500_000


@dataclasses.dataclass(frozen=True)
class Scored:
    """The pairs of "valid" and "test", and what the results say about the data."""

    pairs: dict[str, Pairs]
    counts: dict[str, int]
    sources: dict[str, Source]


@dataclasses.dataclass(frozen=True)
class Prepared(Scored):
    """All that training and scoring read."""

    batches: batching.ShuffledBatches | streaming.StreamedBatches
    valid_batches: list[dict[str, np.ndarray]]


def prepare(config: ConfigDict, folder: epath.Path, limits: Limits, learns: bool) -> Prepared:
    """Reads and checks the corpus. Writes into the folder only once all of it has passed."""
    data, corpus = config.data, CORPORA[config.data.corpus]
    train, valid, test = corpus.read(data)
    stream = corpus.stream(data) if corpus.stream else None
    filled = _without_empty(train)
    _show_first(filled, data)
    if learns:
        vocabulary = _learn_vocabulary(filled, stream, data)
    else:
        vocabulary = Vocabulary.load(folder / VOCABULARY_FILE)

    examples = _within_length(_encode(vocabulary, filled), data, limits)
    valid_examples = _encode(vocabulary, valid)
    scored = {"valid": valid, "test": test}
    _check_scored(scored, vocabulary, limits)
    limits.check(valid_examples["target"], valid.target_name, valid.lines)
    _warn_of_tight_limits(valid_examples, limits)
    if config.train.init_from:
        _warn_of_unknown(examples, train.name)

    batches = (
        _held(examples, config) if stream is None else _streamed(stream, vocabulary, config, limits)
    )
    valid_buckets = layouts.by_length(
        valid_examples, data.batch_tokens, min(data.buckets, _VALIDATION_BUCKETS)
    )
    valid_batches = [batch for _, batch in batching.once_through(valid_examples, valid_buckets)]

    counts = {
        "train_pairs": len(examples["source"]),
        "dropped_empty": len(train.sources) - len(filled.sources),
        "dropped_long": len(filled.sources) - len(examples["source"]),
        "vocab_size": len(vocabulary),
    }
    message = "%d training pairs (dropped: %d empty, %d too long); a vocabulary of %d pieces"
    if stream is not None:
        message = "Streaming %d stored pairs. A sample has " + message
        counts = {"stored_pairs": len(stream)} | {
            name if name == "vocab_size" else f"sample_{name}": n for name, n in counts.items()
        }
    logger.info(message, *counts.values())
    logger.info(
        "Batches: %d an epoch, shapes: %d, padding: %.0f%%",
        batches.steps_per_epoch,
        batches.num_shapes,
        100 * batches.padding,
    )
    if learns:
        atomic.write(folder / VOCABULARY_FILE, vocabulary.model)
    # A stream is known by its size and its sample, so that resuming need not read it all.
    text = _text(filled)
    known_by, inputs = (text, text) if stream is None else ([str(len(stream)), *text], None)
    trained = Source.of(train.name, known_by, inputs).reading(_longest(examples))
    sources = {"train": trained, **_sources(scored, data, vocabulary)}
    return Prepared(scored, counts, sources, batches, valid_batches)


def prepare_scoring(
    data: ConfigDict, folder: epath.Path, limits: Limits, splits: Collection[str]
) -> Scored:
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
    _check_scored(scored, vocabulary := Vocabulary.load(folder / VOCABULARY_FILE), limits)
    return Scored(scored, {}, _sources(scored, data, vocabulary))


def _sources(
    scored: dict[str, Pairs], data: ConfigDict, vocabulary: Vocabulary
) -> dict[str, Source]:
    sources = {}
    for split, pairs in scored.items():
        source = Source.of(pairs.name, _text(pairs), pairs.sources, split in corpora.held_out(data))
        sources[split] = source.reading(_longest(_encode(vocabulary, pairs)))
    return sources


def _longest(examples: layouts.Examples) -> int:
    return max(side.lengths.max() for side in examples.values())


def _show_first(pairs: Pairs, data: ConfigDict) -> None:
    logger.info(
        "The first pair of %s is on line %d:\n  %s: %.200s\n  %s: %.200s",
        *(pairs.name, pairs.lines[0], data.source, pairs.sources[0], data.target, pairs.targets[0]),
    )
    if data.source == data.target and pairs.sources == pairs.targets:
        logger.warning(
            "warning: data.source and data.target are both %s, so each sentence is its own "
            "translation, and the model learns to copy.",
            data.source,
        )
    elif data.source == data.target:
        logger.warning(
            "warning: data.source and data.target are both %s. Check that the pair above has its "
            "sides the right way round.",
            data.source,
        )


def _check_scored(scored: dict[str, Pairs], vocabulary: Vocabulary, limits: Limits) -> None:
    for pairs in scored.values():
        limits.check(vocabulary.encode(pairs.sources), pairs.source_name, pairs.lines)
        _warn_of_empty_sides(pairs)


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


def _warn_of_empty_sides(scored: Pairs) -> None:
    sides = zip(scored.lines, scored.sources, scored.targets, strict=False)
    if lines := [line for line, a, b in sides if bool(a.strip()) != bool(b.strip())]:
        logger.warning(
            "%s, line %d: only one side has text. Such pairs (%d in all) are scored like any "
            "other, so check that the sides are aligned.",
            scored.source_name,
            lines[0],
            len(lines),
        )


def _warn_of_tight_limits(valid: layouts.Examples, limits: Limits) -> None:
    too_long = valid["target"].lengths > limits.of_output(valid["source"].lengths)
    if too_long.mean() > 0.01:
        logger.warning(
            "%d of %d validation references are longer than a translation may be. "
            "Raise decode.length_ratio or decode.length_extra.",
            too_long.sum(),
            len(too_long),
        )
