"""The tokenizer of a new language model: learned from its corpus, or a published one."""

import dataclasses
import itertools
import json
from collections.abc import Iterable
from typing import Any

import tokenizers
from etils import epath
from tokenizers import decoders, models, pre_tokenizers, trainers

from relpos_jax.data import vocabulary, words
from relpos_jax.errors import InputError
from relpos_jax.pretrained import tokenizer_files
from relpos_jax.pretrained.families import FAMILIES
from relpos_jax.pretrained.files import Files
from relpos_jax.pretrained.tokenizer import (
    END_OF_LINE,
    HubCodec,
    PieceCodec,
    Tokenizer,
    WordCodec,
    learned,
)
from relpos_jax.storage import versioned

_SPECIAL = "special_tokens.json"
FILES = (WordCodec.file, PieceCodec.file, HubCodec.file, _SPECIAL)

_END, _UNKNOWN = "<|endoftext|>", "<|unknown|>"
# sentencepiece learns from the start of a line only, and a whole book may be one line.
_LEARNING_CHARACTERS = 5000


def learn(texts: Iterable[str], size: int, kind: str, by_line: bool) -> Tokenizer:
    """Returns a vocabulary that keeps all white space, unless it is of words or `by_line`."""
    if kind == "word":
        running = (word for text in texts for word in text.split())
        return learned(WordCodec(words.Words.count(running, size=size, reserved=[END_OF_LINE])))
    if by_line:
        lines, step = (line for text in texts for line in text.split("\n")), _LEARNING_CHARACTERS
        parts = [line[i : i + step] for line in lines for i in range(0, len(line), step)]
        return learned(PieceCodec(vocabulary.Vocabulary.train(parts, size, kind)))
    table = _of_characters(texts) if kind == "char" else _of_bytes(texts, size, kind)
    if (needed := table.get_vocab_size()) > size:
        raise InputError(
            f"No vocabulary of data.vocab_size={size} fits the training text. Its characters alone "
            f"need {needed}."
        )
    return Tokenizer(HubCodec(table), needed, bos=1, eos=1, unknown=0)


def _of_characters(texts: Iterable[str]) -> tokenizers.Tokenizer:
    symbols = [_UNKNOWN, _END, *sorted(set(itertools.chain.from_iterable(map(set, texts))))]
    ids = {symbol: i for i, symbol in enumerate(symbols)}
    table = tokenizers.Tokenizer(models.BPE(ids, [], unk_token=_UNKNOWN))
    table.decoder = decoders.Fuse()
    table.add_special_tokens(symbols[:2])
    return table


def _of_bytes(texts: Iterable[str], size: int, kind: str) -> tokenizers.Tokenizer:
    table = tokenizers.Tokenizer(models.BPE(unk_token=_UNKNOWN))
    table.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    table.decoder = decoders.ByteLevel()
    every_byte = sorted(pre_tokenizers.ByteLevel.alphabet())
    # With room for every byte, no text is ever unknown.
    alphabet = every_byte if size >= len(every_byte) + 2 else []
    special = [_UNKNOWN, _END]
    options: Any = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    if kind == "bpe":
        table.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, **options))
        return table
    table.model = models.Unigram()
    try:
        table.train_from_iterator(texts, trainers.UnigramTrainer(vocab_size=size, **options))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"No vocabulary of data.vocab_size={size} fits: {error}.") from None
    # The trainer lists equally likely pieces in another order each time.
    pieces = list(map(tuple, json.loads(table.to_str())["model"]["vocab"]))
    table.model = models.Unigram(pieces[:2] + sorted(pieces[2:]), 0)
    return table


def of_ids(count: int) -> Tokenizer:
    """Ids stand for themselves, and one more ends a document."""
    return learned(WordCodec(words.Words([*map(str, range(count)), END_OF_LINE])))


def published(name: str, by_line: bool) -> Tokenizer:
    """Returns the tokenizer in a folder, or else that of the hub's model of this name."""
    files = Files(name)
    config = files.json("config.json") or {}
    family = FAMILIES.get(config.get("model_type", ""), FAMILIES["llama"])
    if (found := tokenizer_files.read_codec(files, family)) is None:
        raise InputError(f"data.tokenizer is {name}, which has no {HubCodec.file}. Give another.")
    codec, settings = found

    def special(role: str, usual: str) -> int | None:
        token = tokenizer_files.added_token(settings.get(f"{role}_token") or usual)
        return codec.table.token_to_id(token.content)

    if (end := special("eos", family.tokens.get("eos", _END))) is None:
        end = special("sep", _END)
    if end is None:
        raise InputError(
            f"{name} has no end token. Name one as eos_token in tokenizer_config.json."
        )
    probe = "A b\n  c"
    if not by_line and (back := codec.decode(codec.encode([probe])[0])).strip() != probe:
        raise InputError(
            f"The tokenizer of {name} turns {probe!r} into {back!r}. Give one that keeps the text, "
            "or set --config.data.by_line=true to do without its white space."
        )
    unknown, size = special("unk", _UNKNOWN), max(codec.table.get_vocab().values()) + 1
    if unknown == end:
        unknown = None  # Vocabularies of bytes name one, and never use it.
    return Tokenizer(codec, size, bos=end, eos=end, unknown=unknown, by_line=by_line)


def save(tokenizer: Tokenizer, folder: epath.Path) -> None:
    if isinstance(tokenizer.codec, HubCodec):
        names = ("vocab_size", "bos", "eos", "unknown", "by_line")
        versioned.write(folder / _SPECIAL, {"ids": {x: getattr(tokenizer, x) for x in names}})
    tokenizer.codec.save(folder / tokenizer.codec.file)


def load(folder: epath.Path) -> Tokenizer:
    """Returns what `save` wrote."""
    for kind in (WordCodec, PieceCodec):
        if (folder / kind.file).exists():
            return learned(kind.load(folder / kind.file))
    bare = Tokenizer(HubCodec.load(folder / HubCodec.file), 0)
    return versioned.read(folder / _SPECIAL, lambda x: dataclasses.replace(bare, **x["ids"]))
