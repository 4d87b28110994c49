"""Which two columns of a table are the source and the target."""

import dataclasses
import functools
import os
import re
import unicodedata
from collections.abc import Sequence

from relpos_jax.data import header, text
from relpos_jax.data.header import Columns
from relpos_jax.data.table import Table
from relpos_jax.errors import InputError
from relpos_jax.metrics import languages

_OPTIONS = "data.source_column and data.target_column"
_SIDES = ("source", "target")
_ROLES = {
    **dict.fromkeys(("source", "src", "input", "original"), "source"),
    **dict.fromkeys(("target", "tgt", "trg", "output", "translation", "reference"), "target"),
}
_FILLERS = {"text", "texts", "sentence", "sentences", "word", "words", "phrase", "phrases"}
_OTHER_HEADINGS = {"question", "answer", "prompt", "completion", "col", "column", "field", "lang"}
_SENTENCE_END = re.compile(r"[.?!\u2026\u3002\uff1f\uff01\u0964\u061f]\W*$")
_LONGEST_CODE, _LONGEST_HEADING, _MOST_WORDS = 3, 40, 4


class Sides:
    """The languages of a corpus, and the columns that the user has named, if any."""

    def __init__(self, source: str, target: str, columns: Sequence[str] = ("", "")) -> None:
        self._names, self._given = (source, target), list(filter(None, columns))
        if self._given and len(set(self._given)) != 2:
            raise InputError(f"{_OPTIONS} are {tuple(columns)}. Give two columns, or neither.")
        self._codes = [languages.code(name) or "" for name in self._names]
        self._language = functools.lru_cache(self._language_of)

    def find(self, table: Table) -> Columns:
        """Finds the header, and refuses a first row that may be one but does not say the sides."""
        usual: list[header.Naming] = [
            (header.last_part, list(map(header.folded, self._names))),
            (str, _SIDES),
            (self._language, self._codes),
            (lambda heading: _ROLES.get("_".join(_words(heading, _FILLERS))), _SIDES),
        ]
        if found := header.find(table, self._given, usual):
            return found if found.start else dataclasses.replace(found, head=[""] * len(found.head))
        first = header.first_row(table)
        if self._given or not table.separator or self._may_be_header(table, first):
            raise InputError(
                f"{table.show(first)} looks like a header, but does not name both "
                f"{' and '.join(self._given or self._names)}. Set {_OPTIONS} to two of its names. "
                "If it is a pair, put a line above it that names the columns source and target."
            )
        return self._of_tatoeba(table) or Columns([0, 1], ["", ""])

    def names_languages(self, pair: Sequence[str]) -> bool:
        """Says whether two cells are the two languages, which no translation would be."""
        if max(map(len, pair)) > _LONGEST_HEADING:
            return False
        named = {self._language(header.folded(cell)) for cell in pair}
        return len(named) == 2 and named == set(self._codes)

    def _language_of(self, heading: str) -> str | None:
        """Reads headings such as `de_DE`, `German (formal)` and `text_de`."""
        if len(heading) > _LONGEST_HEADING:
            return None
        bare = re.sub(r"\s*\(.*\)$", "", heading)
        if len(words := _words(bare, _FILLERS | set(_ROLES))) == 1:
            bare = words[0]
        return languages.code(bare.removeprefix("translation."), tuple(filter(None, self._codes)))

    def _may_be_header(self, table: Table, row: int) -> bool:
        """It may if its cells are short phrases that speak of columns or are unlike those below."""
        cells = {i: cell.strip() for i, cell in enumerate(table.rows[row]) if cell.strip()}
        if set(map(header.folded, cells.values())) & set(map(header.folded, self._names)):
            return True
        if not all(map(_is_phrase, cells.values())):
            return False
        rows = header.sample(table, row)
        return all(map(self._speaks_of_columns, cells.values())) or any(
            _is_unlike(cell, [x[i].strip() for x in rows if i < len(x) and x[i].strip()])
            for i, cell in cells.items()
        )

    def _speaks_of_columns(self, cell: str) -> bool:
        words = re.findall(r"[^\W\d_]+", header.folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell)))
        return bool(re.fullmatch(r"[VX]\d", cell)) or any(
            word.removesuffix("s") in {*_FILLERS, *_ROLES, *_OTHER_HEADINGS}
            # "it" and "es" are likelier words than Italian and Spanish.
            or (self._language(word) and (len(word) > _LONGEST_CODE or word in self._codes))
            for word in words
        )

    def _of_tatoeba(self, table: Table) -> Columns | None:
        """Tatoeba's files have no header, but their form and name tell the sides."""
        first, file = table.rows[0], os.path.basename(table.name)
        width = text.count_filled(first)
        if width == 4 and first[0].isdecimal() and first[2].isdecimal():
            title = re.match(r"Sentence pairs in (.+?)-(.+?)( - |\.tsv)", file)
            names, columns = title.group(1, 2) if title else ("", ""), [1, 3]
        else:
            stem = re.fullmatch(r"([a-z]{3})\.txt(\.gz)?", file)
            names, columns = ("en", stem[1] if stem else ""), [0, 1]
            is_credited = width > 2 and first[2].startswith(("CC-BY", "CC0"))
            is_named = width == 2 and set(map(languages.code, names)) == set(self._codes)
            if not (is_credited or is_named):
                return None
        order = list(map(languages.code, names))
        for step in (1, -1):
            if all(a == b for a, b in zip(order, self._codes[::step], strict=True) if a and b):
                return Columns(columns[::step], [""] * width)
        raise InputError(
            f"{table.name} looks like Tatoeba's file for {' and '.join(filter(None, order))}, but "
            f"the sides are {' and '.join(self._names)}. Change data.source and data.target, or "
            f"number the columns from 1 with {_OPTIONS}."
        )


def _words(heading: str, without: set[str]) -> list[str]:
    return [word for word in re.split(r"[\s_/]+|\.(?=\w)", heading) if word not in without]


def _is_phrase(cell: str, most_words: int = _MOST_WORDS) -> bool:
    is_short = len(cell) <= _LONGEST_HEADING and len(cell.split()) <= most_words
    return is_short and not _SENTENCE_END.search(cell)


def _is_unlike(cell: str, column: list[str]) -> bool:
    """Says whether a phrase has a word of its own, and a form that is rare in its column."""
    alike = sum(
        _is_phrase(other, len(cell.split()))
        and unicodedata.category(other[0]) == unicodedata.category(cell[0])
        for other in column
    )
    words = " ".join(column).split()
    return 4 * alike < len(column) and any(words.count(word) < 2 for word in cell.split())
