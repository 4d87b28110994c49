"""From a config to three streams of tokens, and the vocabulary that stays with the run."""

import dataclasses
import logging
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax.data import splits, text, vocabulary, words
from relpos_jax.data.corpora import SPLITS
from relpos_jax.data.ragged import Ragged, chunks
from relpos_jax.errors import InputError, checks
from relpos_jax.pretrained.tokenizer import (
    END_OF_LINE,
    PieceCodec,
    Tokenizer,
    WordCodec,
    learned,
)
from relpos_jax.tasks.language_model import wikitext
from relpos_jax.tasks.sources import Source

logger = logging.getLogger(__name__)

_NAMED = {"ptb": ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt")}
_HELD_OUT = 0.05
# sentencepiece learns from the start of a line only, and a whole book may be one line.
_LEARNING_CHARACTERS = 5000
_RECURRING_LINES = 0.01


def _learn_tokenizer(data: ConfigDict, lines: Sequence[str]) -> Tokenizer:
    if data.vocab_kind == "word":
        running = (word for line in lines for word in line.split())
        table = words.Words.count(running, size=data.vocab_size, reserved=[END_OF_LINE])
        return learned(WordCodec(table))
    step = _LEARNING_CHARACTERS
    parts = [line[i : i + step] for line in lines for i in range(0, len(line), step)]
    pieces = vocabulary.Vocabulary.train(parts, data.vocab_size, data.vocab_kind)
    return learned(PieceCodec(pieces))


def stream(tokenizer: Tokenizer, lines: Sequence[str]) -> np.ndarray:
    """Returns the ids of all the lines, each followed by `eos`."""
    if (end := tokenizer.eos) is None:
        raise InputError("The model's tokenizer has no end-of-text token to end each line with.")
    encoded = (tokenizer.encode([line.strip() for line in chunk]) for chunk in chunks(lines))
    return Ragged.of([*ids, end] for chunk in encoded for ids in chunk).values


@dataclasses.dataclass(frozen=True)
class Prepared:
    """The tokens of each split, and the counts that go into the results."""

    streams: dict[str, np.ndarray]
    counts: dict[str, int]
    sources: dict[str, Source]


class Text(NamedTuple):
    lines: list[str]
    source: Source


def prepare(data: ConfigDict, folder: epath.Path, given: Tokenizer | None) -> Prepared:
    """Reads and checks the text. Stores a new vocabulary only once all of it has passed."""
    texts = _read(data)
    tokenizer = given or _learn_tokenizer(data, texts["train"].lines)
    streams = {split: stream(tokenizer, texts[split].lines) for split in SPLITS}
    name = texts["train"].source.fingerprint["file"]

    # On a shorter ring, rows would overlap, or find their own targets in their memory.
    needed = max(data.rows * data.segment_length, data.segment_length + data.memory_length + 1)
    if len(streams["train"]) < needed:
        raise InputError(
            f"{name} has {len(streams['train'])} tokens to train on, but one step takes "
            f"{needed}. Give more text, or lower data.rows, data.segment_length or "
            "data.memory_length."
        )
    counts = {"train_tokens": len(streams["train"]), "vocab_size": tokenizer.vocab_size}
    logger.info("%d training tokens; a vocabulary of %d", *counts.values())
    if given is None:
        tokenizer.codec.save(folder / tokenizer.codec.file)
    return _prepared(streams, counts, texts, tokenizer)


def prepare_scoring(data: ConfigDict, tokenizer: Tokenizer, wanted: Collection[str]) -> Prepared:
    """Reads the `wanted` splits for a finished run. A file takes the place of the corpus's."""
    texts = {split: _whole(data[split], data.encoding) for split in wanted if data[split]}
    if len(texts) < len(wanted):
        train = data.train if data.corpus == "files" else ""
        own = _read(ConfigDict({**data, "train": train, "valid": "", "test": ""}))
        # The end of the user's file is unseen only if the rest is what was trained on.
        texts = {x: own[x] for x in [*wanted, *(["train"] if train else [])]} | texts
    streams = {split: stream(tokenizer, texts[split].lines) for split in wanted}
    return _prepared(streams, {}, texts, tokenizer)


def _prepared(
    streams: dict[str, np.ndarray],
    counts: dict[str, int],
    texts: dict[str, Text],
    tokenizer: Tokenizer,
) -> Prepared:
    for split, prefix in [("valid", "valid_"), ("test", "")]:
        if split in streams:
            counts[f"{prefix}tokens"] = len(streams[split])
            counts[f"{prefix}unknown_tokens"] = int(np.sum(streams[split] == tokenizer.unknown))
            counts[f"{prefix}words"] = sum(len(line.split()) + 1 for line in texts[split].lines)
    return Prepared(streams, counts, {split: text.source for split, text in texts.items()})


def _read(data: ConfigDict) -> dict[str, Text]:
    checks.choice("data.corpus", data.corpus, ["files", *_NAMED, wikitext.NAME])
    if data.corpus == wikitext.NAME:
        return _hold_out(wikitext.read(data), data.corpus)
    train, valid, test = names = splits.locate(data, _NAMED)
    if not train or bool(valid) != bool(test):
        raise InputError(
            "Set --config.data.train to a text file. Set both --config.data.valid and "
            "--config.data.test too, or neither to hold out the end of that file."
        )
    if not valid:
        return _hold_out(text.read_lines(train, data.encoding), train)
    return {split: _whole(name, data.encoding) for split, name in zip(SPLITS, names, strict=True)}


def _whole(name: str, encoding: str) -> Text:
    lines = text.read_lines(name, encoding)
    return Text(lines, Source.of(name, lines, lines))


def _hold_out(lines: list[str], name: str) -> dict[str, Text]:
    """Cuts at white space rather than at a line's end, since lines may be of any length."""
    whole = "\n".join(" ".join(line.split()) for line in lines).strip()
    start, spans = 0, []
    for share in (1 - 2 * _HELD_OUT, _HELD_OUT):
        gap = re.compile(r"\s+").search(whole, start + int(share * len(whole)))
        if gap is None:
            raise InputError(
                f"{name} has too few words to hold out its end. Give more text, or set "
                "--config.data.valid and --config.data.test."
            )
        spans.append((start, gap.start()))
        start = gap.end()
    logger.info("The last two parts of %.0f%% of %s are held out.", 100 * _HELD_OUT, name)

    def held_out(start: int, end: int) -> Text:
        # An earlier run would know a line that is cut here as a whole.
        first, last = whole.rfind("\n", 0, start) + 1, f"{whole}\n".index("\n", end)
        part, uncut = whole[start:end].split("\n"), whole[first:last].split("\n")
        return Text(part, Source.of(name, part, uncut, True, _RECURRING_LINES))

    train = whole[: spans[0][1]].split("\n")
    return {
        "train": Text(train, Source.of(name, train, train)),
        "valid": held_out(*spans[1]),
        "test": held_out(start, len(whole)),
    }
