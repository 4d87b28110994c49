"""From a config to three streams of tokens, and the vocabulary that stays with the run."""

import dataclasses
import logging
import re
from collections.abc import Collection, Sequence

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax.data import record, splits, text, vocabulary, words
from relpos_jax.data.corpora import SPLITS
from relpos_jax.data.ragged import Ragged, chunks
from relpos_jax.errors import InputError, checks
from relpos_jax.pretrained.tokenizer import (
    END_OF_LINE,
    PieceCodec,
    Tokenizer,
    WordCodec,
    learned,
    load_learned,
)
from relpos_jax.tasks.language_model import wikitext

logger = logging.getLogger(__name__)

_NAMED = {"ptb": ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt")}
_HELD_OUT = 0.05
# sentencepiece learns from the start of a line only, and a whole book may be one line.
_LEARNING_CHARACTERS = 5000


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
    fingerprints: dict[str, record.Fingerprint]


def prepare(data: ConfigDict, folder: epath.Path, imported: Tokenizer | None = None) -> Prepared:
    """Reads and checks the text. Writes into the folder only once all of it has passed."""
    names, lines = _read(data)
    name = names["train"]
    trained = record.Record(folder, lines["train"], name)
    learns = trained.is_new and imported is None
    tokenizer = imported or (
        _learn_tokenizer(data, lines["train"]) if learns else load_learned(folder, data.vocab_kind)
    )
    streams = {split: stream(tokenizer, lines[split]) for split in SPLITS}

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
    scored = _scored({split: streams[split] for split in SPLITS[1:]}, names, lines, tokenizer)
    counts |= scored.counts
    if learns:
        tokenizer.codec.save(folder / tokenizer.codec.file)
    if trained.is_new:
        trained.write(counts)
    return Prepared(streams, counts, {"train": trained.fingerprint, **scored.fingerprints})


def prepare_scoring(
    data: ConfigDict, folder: epath.Path, tokenizer: Tokenizer, wanted: Collection[str]
) -> Prepared:
    """Reads the `wanted` splits for a finished run. A file takes the place of the corpus's."""
    names = {split: data[split] for split in wanted if data[split]}
    lines = {split: text.read_lines(name, data.encoding) for split, name in names.items()}
    if len(names) < len(wanted):
        train = data.train if data.corpus == "files" else ""
        run_names, run_lines = _read(ConfigDict({**data, "train": train, "valid": "", "test": ""}))
        if train:
            record.Record(
                folder, run_lines["train"], train
            )  # Or the end may be what was trained on.
        names, lines = run_names | names, run_lines | lines
    streams = {split: stream(tokenizer, lines[split]) for split in wanted}
    scored = _scored(streams, names, lines, tokenizer)
    return dataclasses.replace(scored, counts=record.counts(folder) | scored.counts)


def _scored(
    streams: dict[str, np.ndarray],
    names: dict[str, str],
    lines: dict[str, list[str]],
    tokenizer: Tokenizer,
) -> Prepared:
    counts = {}
    for split, ids in streams.items():
        prefix = "valid_" if split == "valid" else ""
        counts[f"{prefix}tokens"] = len(ids)
        counts[f"{prefix}unknown_tokens"] = int(np.sum(ids == tokenizer.unknown))
        counts[f"{prefix}words"] = sum(len(line.split()) + 1 for line in lines[split])
    return Prepared(streams, counts, {x: record.fingerprint(lines[x], names[x]) for x in streams})


def _read(data: ConfigDict) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Returns the name and the lines of each split."""
    checks.choice("data.corpus", data.corpus, ["files", *_NAMED, wikitext.NAME])
    if data.corpus == wikitext.NAME:
        names, texts = [data.corpus] * 3, _hold_out(wikitext.read(data), data.corpus)
    else:
        train, valid, test = names = splits.locate(data, _NAMED)
        if not train or bool(valid) != bool(test):
            raise InputError(
                "Set --config.data.train to a text file. Set both --config.data.valid and "
                "--config.data.test too, or neither to hold out the end of that file."
            )
        if valid:
            texts = [text.read_lines(path, data.encoding) for path in names]
        else:
            names, texts = [train] * 3, _hold_out(text.read_lines(train, data.encoding), train)
    return dict(zip(SPLITS, names, strict=True)), dict(zip(SPLITS, texts, strict=True))


def _hold_out(lines: list[str], name: str) -> list[list[str]]:
    """Cuts at white space rather than at a line's end, since lines may be of any length."""
    rest = "\n".join(" ".join(line.split()) for line in lines).strip()
    size, parts = len(rest), []
    for share in (1 - 2 * _HELD_OUT, _HELD_OUT):
        gap = re.compile(r"\s+").search(rest, int(share * size))
        if gap is None:
            raise InputError(
                f"{name} has too few words to hold out its end. Give more text, or set "
                "--config.data.valid and --config.data.test."
            )
        parts.append(rest[: gap.start()])
        rest = rest[gap.end() :]
    logger.info("The last two parts of %.0f%% of %s are held out.", 100 * _HELD_OUT, name)
    return [part.split("\n") for part in [*parts, rest]]
