"""The corpora that `data.corpus` may name."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from relpos_jax.data import documents, downloads, text
from relpos_jax.data.corpora import SPLITS
from relpos_jax.data.sources import DATA_SETS

Files = dict[str, list[documents.File]]
"""By split. With "train" alone, the others are held out of it."""

BY_LINE = ("ptb", "wikitext2_excerpt")

_SILENCE = 128
# By Project Gutenberg's numbers. No author is in two parts.
_BOOKS = {"valid": (84, 215, 219, 974), "test": (120, 208, 209, 345, 711, 2166)}
_EXCERPT_LINES = 400
_JOINS = {
    r" @(.)@ ": r"\1",
    r" ([.,;:!?%)\]]|'s\b|n't\b)": r"\1",
    r"([(\[$]) ": r"\1",
    r'" (.*?) "': r'"\1"',
}


def _ptb() -> Files:
    paths = downloads.locate("ptb", [f"ptb.{split}.txt" for split in SPLITS])
    return {x: documents.find(str(path)) for x, path in zip(SPLITS, paths, strict=True)}


def _wikitext() -> Files:
    """Half a million tokens of plain English, for a model that never saw spaced-out text.

    They are the paragraphs of WikiText-2's raw validation and test files (Merity et al. 2016).
    """
    paths = downloads.locate("wikitext2", ["wiki.valid.raw", "wiki.test.raw"])

    def read() -> list[str]:
        return ["\n".join(paragraphs(line for x in paths for line in text.read_lines(x)))]

    return {"train": [_derived(paths, "paragraphs", read)]}


def paragraphs(lines: Iterable[str]) -> list[str]:
    """Leaves out headings and blank lines, and closes the gaps around punctuation.

    >>> paragraphs([" = Title = ", " ", " Ann 's 1 @.@ 5 @-@ hour ( \\" long \\" ) walk . "])
    ['Ann\\'s 1.5-hour ("long") walk.']
    """
    kept = "\n".join(line for line in map(str.strip, lines) if line and not line.startswith("="))
    for pattern, joined in _JOINS.items():
        kept = re.sub(pattern, joined, kept)
    return kept.split("\n")


def _books(excerpt: bool = False) -> Files:
    """48 whole novels of LitBank (Bamman, Popat and Shen 2019).

    With `excerpt`, a novel that is held out has only its middle lines, so that scoring is quick.
    """

    def read(path: Path, cut: bool) -> list[str]:
        lines = list(text.read_lines(path))
        middle = slice((len(lines) - _EXCERPT_LINES) // 2, (len(lines) + _EXCERPT_LINES) // 2)
        return ["\n".join(lines[middle] if cut else lines)]

    names = list(DATA_SETS["books"].sha256)
    found: Files = {split: [] for split in SPLITS}
    for name, path in zip(names, downloads.locate("books", names), strict=True):
        number = int(name.partition("_")[0])
        split = next((x for x, numbers in _BOOKS.items() if number in numbers), "train")
        cut = excerpt and split != "train"
        found[split].append(_derived([path], "middle" * cut, functools.partial(read, path, cut)))
    return found


def _chorales() -> Files:
    """Bach's chorales in sixteenths (Huang et al. 2017): each step is its four MIDI pitches."""
    (path,) = downloads.locate("jsb", ["Jsb16thSeparated.json"])

    def read(split: str) -> Iterator[list[int]]:
        for piece in json.loads("".join(text.read_lines(path)))[split]:
            yield [int(pitch) if pitch >= 0 else _SILENCE for step in piece for pitch in step]

    return {x: [_derived([path], x, functools.partial(read, x))] for x in SPLITS}


def _derived(paths: Iterable[object], how: str, rows: Callable[[], Iterable]) -> documents.File:
    stamps = [documents.find(str(path))[0].stamp for path in paths]
    return documents.File(
        [stamps, how], lambda: (x for row in rows() for x in documents.of_row(row, how))
    )


CORPORA: dict[str, Callable[[], Files]] = {
    "ptb": _ptb,
    "wikitext2_excerpt": _wikitext,
    "books": _books,
    "books_excerpt": functools.partial(_books, excerpt=True),
    "jsb": _chorales,
}
