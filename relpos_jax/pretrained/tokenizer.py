"""Text to ids and back, with a published vocabulary or with one that a run has learned."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers
from etils import epath

from relpos_jax.data import vocabulary, words
from relpos_jax.errors import InputError
from relpos_jax.storage import atomic

END_OF_LINE = "<eos>"
_LINE_BREAK = re.compile(r"[^\S\n]*\n[^\S\n]*")


@dataclasses.dataclass(eq=False)
class WordCodec:
    """Words between white space."""

    file = "vocabulary.json"
    table: words.Words

    @classmethod
    def load(cls, path: epath.Path) -> "WordCodec":
        return cls(words.Words.load(path))

    def save(self, path: epath.Path) -> None:
        self.table.save(path)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.table.encode(text.split()) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return " ".join(self.table.words[i] for i in ids)


@dataclasses.dataclass(eq=False)
class PieceCodec:
    """sentencepiece's subwords or characters."""

    file = "vocabulary.model"
    table: vocabulary.Vocabulary

    @classmethod
    def load(cls, path: epath.Path) -> "PieceCodec":
        return cls(vocabulary.Vocabulary.load(path))

    def save(self, path: epath.Path) -> None:
        atomic.write(path, self.table.model)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        ended = self.table.encode(texts)
        return [ended[i][:-1].tolist() for i in range(len(ended))]

    def decode(self, ids: list[int]) -> str:
        return self.table.decode(i for i in ids if i != vocabulary.EOS)


class HubCodec:
    """A tokenizer of Hugging Face's `tokenizers`."""

    file = "tokenizer.json"

    def __init__(self, table: tokenizers.Tokenizer) -> None:
        # A file may have kept these from the last use of its tokenizer.
        table.no_truncation()
        table.no_padding()
        self.table = table

    @classmethod
    def load(cls, path: epath.Path) -> "HubCodec":
        try:
            return cls(tokenizers.Tokenizer.from_buffer(path.read_bytes()))
        except (OSError, ValueError) as error:
            raise InputError(f"The tokenizer {path} is missing or damaged: {error}") from None

    def save(self, path: epath.Path) -> None:
        atomic.write(path, self.table.to_str().encode())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [x.ids for x in self.table.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return self.table.decode(ids, skip_special_tokens=False)


Codec = WordCodec | PieceCodec | HubCodec
CODECS: dict[str, type[Codec]] = {codec.file: codec for codec in (WordCodec, PieceCodec, HubCodec)}


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """A model's vocabulary, and the ids of those special tokens that it has.

    Each of `bos`, `eos`, `pad`, `mask`, `unknown` and `decoder_start` is an id or None. BERT's
    `bos` and `eos` are `[CLS]` and `[SEP]`, T5's `mask` is `<extra_id_0>`, and a run's `bos` is its
    end of line. A published model has those that its tokenizer's files name.
    """

    codec: Codec
    vocab_size: int
    _: dataclasses.KW_ONLY
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    mask: int | None = None
    unknown: int | None = None
    decoder_start: int | None = None
    by_line: bool = False
    """Whether a line break, with the white space around it, is `eos`, as it was in training."""
    template: str = "text | text"
    """What `frame` makes of a text, and after the bar, what it appends for the second of a pair."""
    second_type: int = 0
    ends: Sequence[int] = ()
    """The ids at which generation stops, if the model's files name any. Otherwise `eos` does."""
    chat_template: str | None = None
    """Jinja that turns a conversation into a prompt."""

    @property
    def special_ids(self) -> dict[str, int]:
        """The special tokens that it has, by transformers' names for them."""
        ids = dict(bos=self.bos, eos=self.eos, pad=self.pad, mask=self.mask, unk=self.unknown)
        return {f"{role}_token": i for role, i in ids.items() if i is not None}

    @property
    def opening(self) -> list[int]:
        """The start token, if the model expects one before every text."""
        return [self.bos] if self.bos is not None and self.template.startswith("bos") else []

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's ids, with no special token added, and never cut or padded."""
        if isinstance(texts, str):
            raise InputError("texts is one string; give a list of them.")
        encoded = self._encode_lines(texts) if self.by_line else self.codec.encode(texts)
        if (largest := max(map(max, filter(None, encoded)), default=0)) >= self.vocab_size:
            raise InputError(
                f"The text has the token {self.decode([largest])!r}, with id {largest}, but the "
                f"model knows only {self.vocab_size} ids. Is this the model's own tokenizer?"
            )
        return encoded

    def frame(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Returns the ids and type ids of texts or pairs, with the model's special tokens."""
        first, second = self.template.split("|")
        firsts = [self._fill(first, ids) for ids in self.encode(texts)]
        if pairs is None:
            return firsts, [[0] * len(ids) for ids in firsts]
        if len(pairs) != len(texts):
            raise InputError(f"There are {len(texts)} texts and {len(pairs)} pairs; give one each.")
        both = list(zip(firsts, (self._fill(second, x) for x in self.encode(pairs)), strict=True))
        return [a + b for a, b in both], [
            [0] * len(a) + [self.second_type] * len(b) for a, b in both
        ]

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of these ids, with any special tokens."""
        runs = itertools.groupby(map(int, ids), lambda i: self.by_line and i == self.eos)
        return "".join("\n" * len([*x]) if ends else self.codec.decode([*x]) for ends, x in runs)

    def _encode_lines(self, texts: Sequence[str]) -> list[list[Any]]:
        split = list(map(_LINE_BREAK.split, texts))
        lines = iter(self.codec.encode(list(itertools.chain.from_iterable(split))))
        return [[i for _ in text for i in (*next(lines), self.eos)][:-1] for text in split]

    def _fill(self, template: str, ids: list[int]) -> list[int]:
        return [i for x in template.split() for i in (ids if x == "text" else [getattr(self, x)])]


def learned(codec: WordCodec | PieceCodec) -> Tokenizer:
    """Returns the tokenizer of a vocabulary that a run has learned from its text."""
    end, unknown = vocabulary.EOS, vocabulary.UNKNOWN
    if isinstance(codec, WordCodec):
        end, unknown = codec.table.encode([END_OF_LINE])[0], codec.table.unknown  # type: ignore[assignment]
    # In training, what comes before a line is the end of another.
    return Tokenizer(codec, len(codec.table), bos=end, eos=end, unknown=unknown, by_line=True)
