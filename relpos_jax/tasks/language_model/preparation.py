"""From a config to the text of each split, and from text to a stream of tokens."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from relpos_jax.data import downloads, text, vocabulary, words
from relpos_jax.data.corpora import SPLITS
from relpos_jax.data.ragged import Ragged, chunks
from relpos_jax.errors import InputError
from relpos_jax.pretrained.tokenizer import END_OF_LINE, PieceCodec, Tokenizer, WordCodec, learned
from relpos_jax.tasks.language_model import wikitext
from relpos_jax.tasks.sources import Source

logger = logging.getLogger(__name__)

_HELD_OUT = 0.05
# sentencepiece learns from the start of a line only, and a whole book may be one line.
_LEARNING_CHARACTERS = 5000
_RECURRING_LINES = 0.01


def learn_tokenizer(data: ConfigDict, lines: Sequence[str]) -> Tokenizer:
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


class Text(NamedTuple):
    lines: list[str]
    source: Source


def read(data: ConfigDict, wanted: Collection[str]) -> dict[str, Text]:
    """Reads the `wanted` splits. A file takes the place of the corpus's."""
    if all(data[split] for split in wanted):
        return {split: _whole(data[split], data.encoding) for split in wanted}
    texts = _of_corpus(data)
    # The end of the user's file is unseen only if the rest is what was trained on, so that stays.
    if "train" not in wanted and data.corpus != "files":
        del texts["train"]
    return texts | {x: _whole(data[x], data.encoding) for x in SPLITS[1:] if data[x]}


def _of_corpus(data: ConfigDict) -> dict[str, Text]:
    if data.corpus == "ptb":
        paths = downloads.locate("ptb", [f"ptb.{split}.txt" for split in SPLITS])
        return {x: _whole(str(path), data.encoding) for x, path in zip(SPLITS, paths, strict=True)}
    if data.corpus == wikitext.NAME:
        return _hold_out(wikitext.read(), data.corpus)
    if not data.train:
        raise InputError("Set --config.data.train to a text file.")
    return _hold_out(text.read_lines(data.train, data.encoding), data.train)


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
