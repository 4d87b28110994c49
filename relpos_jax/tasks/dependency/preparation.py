"""From a config to checked, encoded trees, and the vocabularies that stay with the run."""

import collections
import dataclasses
import logging
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from relpos_jax.data import batching, conllu, layouts, splits
from relpos_jax.data.conllu import Sentence
from relpos_jax.data.corpora import SPLITS
from relpos_jax.data.ragged import Ragged
from relpos_jax.data.words import UNKNOWN, Words
from relpos_jax.errors import InputError
from relpos_jax.tasks.sources import Source

logger = logging.getLogger(__name__)

WORDS_FILE = "vocabulary.json"
RELATIONS_FILE = "relations.json"
_NAMED = {"ud_ewt": [f"en_ewt-ud-{split}.conllu" for split in ("train", "dev", "test")]}
_EVALUATION_BUCKETS = 2


@dataclasses.dataclass(frozen=True)
class Split:
    """Validation or test data, with the baseline's relation for each word."""

    sentences: list[Sentence]
    examples: layouts.Examples
    buckets: list[layouts.Bucket]
    baseline: list[list[str]]


@dataclasses.dataclass(frozen=True)
class Prepared:
    """All that training and scoring read."""

    batches: batching.ShuffledBatches
    valid: Split
    test: Split
    counts: dict[str, int]
    sources: dict[str, Source]


def prepare(
    config: ConfigDict, folder: epath.Path, length_limit: int | None, *, scoring: bool = False
) -> Prepared:
    """Reads and checks the trees. Writes into the folder only once all of them have passed."""
    data = config.data
    paths = splits.locate(data, _NAMED, scoring=scoring)
    if unset := [f"--config.data.{s}" for s, path in zip(SPLITS, paths, strict=True) if not path]:
        raise InputError(f"Set {', '.join(unset)}, each to a CoNLL-U file.")
    train, valid, test = read = [_read(path, data.encoding, length_limit) for path in paths]
    if learns := not (folder / RELATIONS_FILE).exists():
        words = Words.count((w for s in train for w in _forms(s)), min_count=data.min_count)
        relations = Words.count(relation for s in train for relation in s.relations)
    else:
        words, relations = Words.load(folder / WORDS_FILE), Words.load(folder / RELATIONS_FILE)
    usual = _usual_relations(train)

    def encode(sentences: Sequence[Sentence]) -> layouts.Examples:
        return {
            "words": Ragged.of(words.encode(_forms(s)) for s in sentences),
            "heads": Ragged.of(s.heads for s in sentences),
            "relations": Ragged.of(relations.encode(s.relations) for s in sentences),
        }

    def split(sentences: list[Sentence]) -> Split:
        examples = encode(sentences)
        count = min(data.buckets, _EVALUATION_BUCKETS)
        buckets = layouts.by_length(examples, data.batch_tokens, count)
        commonest = relations.words[1]
        baseline = [[usual.get(form, commonest) for form in _forms(s)] for s in sentences]
        return Split(sentences, examples, buckets, baseline)

    examples = encode(train)
    buckets = layouts.by_length(examples, data.batch_tokens, data.buckets)
    counts = {
        "train_sentences": len(train),
        "vocab_size": len(words),
        "relations": len(relations) - 1,
    }
    if unknown := int((examples["relations"].values == UNKNOWN).sum()):
        logger.warning(
            "warning: %d words of %s have a relation that the run of train.init_from lacks. The "
            "model cannot learn those.",
            *(unknown, paths[0]),
        )
    sources = dict(zip(SPLITS, map(_source, paths, read), strict=True))
    batches = batching.ShuffledBatches(examples, buckets, config.seed)
    prepared = Prepared(batches, split(valid), split(test), counts, sources)
    if not prepared.valid.examples["relations"].values.any():
        raise InputError(
            f"No relation in {paths[1]} occurs in {paths[0]}. Use files with one set of relations."
        )
    logger.info("%d training sentences; a vocabulary of %d words; %d relations", *counts.values())
    if learns:
        words.save(folder / WORDS_FILE)
        relations.save(folder / RELATIONS_FILE)
    return prepared


def _read(path: str, encoding: str, length_limit: int | None) -> list[Sentence]:
    sentences = conllu.read(path, encoding)
    longest = max(sentences, key=lambda sentence: len(sentence.words))
    if length_limit is not None and len(longest.words) > length_limit:
        raise InputError(
            f"{path}, line {longest.line}: this sentence has {len(longest.words)} words, but the "
            f"position scheme has room for {length_limit}. Raise the scheme's max_length."
        )
    return sentences


def _source(path: str, sentences: Sequence[Sentence]) -> Source:
    contents = (repr((s.words, s.heads, s.relations)) for s in sentences)
    source = Source.of(path, contents, (" ".join(s.words) for s in sentences))
    return source.reading(max(len(s.words) for s in sentences))


def _forms(sentence: Sentence) -> list[str]:
    return [word.lower() for word in sentence.words]


def _usual_relations(sentences: Sequence[Sentence]) -> dict[str, str]:
    """Returns each word's most frequent relation; of equals, the one that it had first."""
    counts = collections.Counter(
        pair for s in sentences for pair in zip(_forms(s), s.relations, strict=True)
    )
    return dict(pair for pair, _ in reversed(counts.most_common()))
