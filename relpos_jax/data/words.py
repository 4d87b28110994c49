"""A vocabulary of whole words, or of any other symbols."""

import collections
from collections.abc import Iterable, Sequence

from etils import epath

from relpos_jax.storage import versioned

UNKNOWN = 0
_UNKNOWN_WORD = "<unk>"


class Words:
    """One id for each word. Id 0 is `<unk>`, which also stands for every word that is not listed.

    Unlike sentencepiece, this adds no other symbol and never merges a run of unknown words. So
    Penn Treebank has the 10,000 classes and the token counts of published perplexities.

    >>> Words.count("b a b <unk>".split()).encode(["a", "b", "c", "<unk>"])
    [2, 1, 0, 0]
    """

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._ids = {word: index for index, word in enumerate(words)}

    @classmethod
    def count(
        cls,
        text: Iterable[str],
        *,
        size: int | None = None,
        min_count: int = 1,
        reserved: Sequence[str] = (),
    ) -> "Words":
        """Lists `<unk>`, then `reserved`, then the commonest words: at most `size` in all."""
        first = [_UNKNOWN_WORD, *reserved]
        counts = collections.Counter(text).most_common()
        common = [word for word, count in counts if count >= min_count and word not in first]
        return cls((first + common)[:size])

    def save(self, path: epath.Path) -> None:
        versioned.write(path, {"words": self.words})

    @classmethod
    def load(cls, path: epath.Path) -> "Words":
        return versioned.read(path, lambda stored: cls(stored["words"]))

    @property
    def unknown(self) -> int | None:
        """None for a list that was given whole, without `<unk>`."""
        return self._ids.get(_UNKNOWN_WORD)

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, words: Iterable[str]) -> list[int]:
        return [self._ids.get(word, UNKNOWN) for word in words]
