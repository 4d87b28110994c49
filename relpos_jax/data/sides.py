"""Which two columns of a table are the source and the target, and which rows come before them."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence

from relpos_jax.data import text
from relpos_jax.data.table import TITLE_ROWS, Table
from relpos_jax.errors import InputError
from relpos_jax.metrics import languages

OPTIONS = "data.source_column and data.target_column"

_ROLES = (
    {"source", "src", "input", "original"},
    {"target", "tgt", "trg", "output", "translation", "reference"},
)
_FILLERS = {"text", "texts", "sentence", "sentences", "word", "words", "phrase", "phrases"}
_PLACEHOLDER = re.compile(r"(v|x|col|column|field|lang|language|sentence|text)[ _]?[0-2ab]")
_LONGEST_CODE, _LONGEST_HEADING, _MOST_WORDS = 3, 40, 3


@dataclasses.dataclass(frozen=True)
class Columns:
    sides: Sequence[int]
    head: list[str]
    """The header, or for a table without one as many empty cells as a row has."""
    skip: int = 0


class Sides:
    """The languages of a corpus, and the columns that the user has named, if any."""

    def __init__(self, source: str, target: str, columns: Sequence[str] = ("", "")) -> None:
        if bool(columns[0]) != bool(columns[1]) or (any(columns) and columns[0] == columns[1]):
            raise InputError(f"{OPTIONS} are {tuple(columns)}. Give two columns, or neither.")
        self.names, self._columns = (source, target), tuple(map(_folded, filter(None, columns)))
        self._codes = languages.code(source), languages.code(target)
        self._language = functools.lru_cache(self._language_of)

    def find(self, table: Table) -> Columns:
        """Finds the header, and refuses a first row that may be one but does not say the sides."""
        top = range(min(len(table.rows), TITLE_ROWS if table.separator else 1))
        for row in top:
            if columns := self._named_in(head := table.header(row), table.place(row)):
                table.check_title(row)
                return Columns(self._numbered(table, row, head) or columns, head, row + 1)
        first = next((row for row in top if sum(map(bool, table.rows[row])) > 1), 0)
        cells = table.rows[first]
        if table.separator and _are_pandas_numbers(table, first):
            columns = [i for i, cell in enumerate(cells) if cell]
            if self._columns and set(self._columns) <= set(cells):
                return Columns(list(map(cells.index, self._columns)), cells, first + 1)
            if columns := self._numbered(table, first, cells) or columns * (len(columns) == 2):
                return Columns(columns, cells, first + 1)
        if table.separator and (columns := self._numbered(table, first, cells)):
            return Columns(columns, [""] * len(cells))
        if self._columns or not table.separator or self._may_be_header(table, first):
            wanted = " and ".join(self._columns or self.names)
            raise InputError(
                f"{table.place(first)}: {table.show(first)} looks like a header, but does not name "
                f"both {wanted}. Set {OPTIONS} to two of its names or, if this is a pair, to "
                "numbers from 1."
            )
        return self._of_tatoeba(table) or Columns([0, 1], ["", ""])

    def _named_in(self, row: Sequence[str], place: str) -> list[int] | None:
        """Returns the sides' columns if the row is a header that names them."""
        cells = [_folded(cell) if len(cell) <= _LONGEST_HEADING else "" for cell in row]
        if self._columns and not all(map(str.isdecimal, self._columns)):
            cells = list(map(_folded, row))
            readings: list[Callable[[str, int], bool]] = [
                lambda cell, side: cell == self._columns[side],
                lambda cell, side: cell.rpartition(".")[2] == self._columns[side],
            ]
        elif sum(map(bool, cells)) < 2:
            return None
        else:
            readings = [
                lambda cell, side: cell.rpartition(".")[2] == _folded(self.names[side]),
                lambda cell, side: cell == ("source", "target")[side],
                lambda cell, side: self._language(cell) == (self._codes[side] or ""),
                lambda cell, side: "_".join(_words(cell, _FILLERS)) in _ROLES[side],
            ]
        for names in readings:
            found = [[i for i, x in enumerate(cells) if x and names(x, side)] for side in (0, 1)]
            if all(found) and found[0] != found[1]:
                if len(found[0] + found[1]) > 2 and not self._columns:
                    raise InputError(
                        f"{place}: the header {list(row)!r:.120} has several columns for one "
                        f"side. Choose with {OPTIONS}."
                    )
                return [found[0][0], found[1][0]]
        return None

    def names_languages(self, pair: Sequence[str]) -> bool:
        """Says whether two cells are the two languages, which no translation would be."""
        if max(map(len, pair)) > _LONGEST_HEADING or None in self._codes:
            return False
        named = {self._language(_folded(cell)) for cell in pair}
        return len(named) == 2 and named == set(self._codes)

    def _numbered(self, table: Table, row: int, cells: list[str]) -> list[int]:
        if not (self._columns and all(map(str.isdecimal, self._columns))):
            return []
        if not all(1 <= int(column) <= len(cells) for column in self._columns):
            raise InputError(
                f"{table.place(row)}: there are {len(cells)} columns, but {OPTIONS} are "
                f"{' and '.join(self._columns)}. Count from 1."
            )
        return [int(column) - 1 for column in self._columns]

    def _language_of(self, cell: str) -> str | None:
        """Reads headings such as `de_DE`, `German (formal)` and `text_de`."""
        spoken = tuple(filter(None, self._codes))
        bare = re.sub(r"\s*\(.*\)$", "", cell)
        if len(words := _words(bare, _FILLERS.union(*_ROLES))) == 1:
            bare = words[0]
        return languages.code(bare.removeprefix("translation."), spoken)

    def _may_be_header(self, table: Table, row: int) -> bool:
        cells = [cell for cell in map(_folded, table.rows[row]) if cell]
        # In a list of words, "it" and "es" are not Italian and Spanish.
        is_list = any(len(x) <= _LONGEST_CODE and x.isalpha() for x in _below(table, row))
        named = {self._language(x) for x in cells if len(x) > _LONGEST_CODE or not is_list} - {None}
        generic = sum(
            not _words(cell, _FILLERS.union(*_ROLES)) or bool(_PLACEHOLDER.fullmatch(cell))
            for cell in set(cells)
        )
        names_a_side = bool(set(cells) & set(map(_folded, self.names)))
        # "German, Deutsch" and "No, Nein" are pairs.
        hints = {self._hints(cell, is_list) for cell in table.rows[row]} - {frozenset()}
        return names_a_side or len(named) + generic > 1 or len(hints) > 1

    def _hints(self, cell: str, is_list: bool) -> frozenset[str]:
        """Returns the sides' languages and roles that a heading such as `tgt_sent` mentions."""
        words = re.findall(r"[^\W\d_]+", _folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell)))
        if len(words) > _MOST_WORDS or cell.rstrip().endswith((".", "?", "!")):
            return frozenset()
        names = (word for word in words if len(word) > _LONGEST_CODE or not is_list)
        spoken = {self._language(word) or "" for word in names} & set(self._codes)
        roles = (min(x) for x in _ROLES if x & {word.removesuffix("s") for word in words})
        return frozenset({*spoken, *roles})

    def _of_tatoeba(self, table: Table) -> Columns | None:
        """Tatoeba's files have no header, but their form and name tell the sides."""
        first, file = table.rows[0], os.path.basename(table.name)
        width = text.count_filled(first)
        order: tuple[str | None, ...]
        if width == 4 and first[0].isdecimal() and first[2].isdecimal():
            title = re.match(r"Sentence pairs in (.+?)-(.+?)( - |\.tsv)", file)
            order = tuple(map(languages.code, title.group(1, 2))) if title else (None, None)
            columns = [1, 3]
        else:
            stem = re.fullmatch(r"([a-z]{3})\.txt(\.gz)?", file)
            order, columns = ("en", languages.code(stem[1]) if stem else None), [0, 1]
            is_credited = width > 2 and first[2].startswith(("CC-BY", "CC0"))
            if not (is_credited or (width == 2 and set(order) == set(self._codes) - {None})):
                return None

        def suits(codes: Sequence[str | None]) -> bool:
            return all(
                None in pair or pair[0] == pair[1] for pair in zip(order, codes, strict=True)
            )

        for step in (1, -1):
            if suits(self._codes[::step]):
                return Columns(columns[::step], [""] * width)
        raise InputError(
            f"{table.name} looks like Tatoeba's file for {' and '.join(filter(None, order))}, but "
            f"the sides are {' and '.join(self.names)}. Change data.source and data.target, or "
            f"number the columns from 1 with {OPTIONS}."
        )


def _folded(cell: str) -> str:
    return text.normalise(cell).strip().casefold()


def _words(cell: str, without: set[str]) -> list[str]:
    return [word for word in re.split(r"[\s_/]+|\.(?=\w)", cell) if word not in without]


def _below(table: Table, row: int) -> list[str]:
    return [cell for other in table.rows[row + 1 : row + TITLE_ROWS] for cell in other]


def _are_pandas_numbers(table: Table, row: int) -> bool:
    """pandas numbers the columns that have no name, from 0."""
    cells = [cell for cell in table.rows[row] if cell]
    is_counted = len(cells) > 1 and cells == list(map(str, range(len(cells))))
    return is_counted and any(re.search(r"[^\W\d]", cell) for cell in _below(table, row))
