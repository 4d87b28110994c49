"""The one table reader: TSV, CSV and JSON Lines as rows of cells."""

import collections
import csv
import dataclasses
import itertools
import logging
import os
import re

from etils import epath

from relpos_jax.data import jsonl, text
from relpos_jax.errors import InputError

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 200
"""How many rows tell what a table is like."""

# How databases, R, pandas and spreadsheets write a missing value.
_GAPS = {"\\N", "<NA>", "#N/A", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#DIV/0!"}
_GAPS_UNLESS_QUOTED = {"NA", "N/A", "NaN", "nan", "NULL"}
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "a spreadsheet"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z"), "an archive"),
    **dict.fromkeys((".xlf", ".xliff", ".tmx", ".xml", ".sgm"), "markup (TMX, XLIFF or the like)"),
    **dict.fromkeys((".parquet", ".arrow"), "a Parquet or Arrow file"),
    ".po": "a gettext file",
}
_SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon"}
_DOUBLED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_ESCAPED = re.compile(r'"[^"]*(?:(?<=\\)"[^"]*)*"')
_NEVER_QUOTED = re.compile(r"[-+]?[\d.,]*|NA|NaN|NULL|TRUE|FALSE", re.IGNORECASE)


class _BareGap(str):
    """One of `_GAPS_UNLESS_QUOTED` that was not quoted."""


@dataclasses.dataclass(frozen=True)
class Table:
    """A file's rows, blank ones too and not yet in NFC, and the line that each starts on."""

    name: str
    rows: list[list[str]]
    lines: list[int]
    separator: str | None
    """Its name, such as "comma". None for JSON Lines, whose first row is always the header."""

    def place(self, row: int) -> str:
        return f"{self.name}, line {self.lines[row]}"

    def show(self, row: int) -> str:
        """Returns the place and the start of a row, for a message."""
        start = "\t".join(self.rows[row])[:80]
        return f"{self.place(row)}: {start!r}"


def is_gap(cell: str) -> bool:
    """Says whether a cell, or a line of text, stands for a missing value."""
    return isinstance(cell, _BareGap) or cell.strip() in _GAPS


def suffix(path: epath.PathLike) -> str:
    """Returns the ending that tells a file's format."""
    return os.path.splitext(re.sub(r"\.(gz|bz2|xz|zst)$", "", os.fspath(path).lower()))[1]


def read(
    path: epath.PathLike,
    encoding: str = "utf-8",
    *,
    option: str = "--config.data.encoding",
    keep_doubtful_quotes: bool = False,
) -> Table:
    """Reads JSON Lines if the name says so, and otherwise TSV or CSV.

    In TSV, marks that only ever enclose a few whole cells may be text or quoting. With
    `keep_doubtful_quotes` they stay.
    """
    name = os.fspath(path)
    if kind := _UNREAD.get(suffix(path)):
        raise InputError(f"{name} is {kind}, which is not read. Save it as CSV, TSV or JSON Lines.")
    if suffix(path) in (".jsonl", ".ndjson", ".json"):
        return Table(name, *jsonl.as_table(path, encoding, option=option), None)
    lines = text.read_lines(path, encoding, option=option, nfc=False)
    declared = re.fullmatch(r'"?sep=([\t,;])"?', lines[0])  # a hint that Excel knows
    separator = declared[1] if declared else _separator(lines, name)
    if declared:
        lines[0] = ""
    if separator == "\t":
        rows = _unquoted([line.split("\t") for line in lines], name, keep_doubtful_quotes)
        starts = list(range(1, len(lines) + 1))
    else:
        rows, starts = _from_csv(lines, separator, name)
    for row, start in zip(rows, starts, strict=True):
        for column, cell in enumerate(map(str.strip, row)):
            if cell in _GAPS_UNLESS_QUOTED and f'"{cell}"' not in lines[start - 1]:
                row[column] = _BareGap(cell)
    skip = bool(declared)
    if not any(cell.strip() for row in rows[skip:] for cell in row):
        raise InputError(f"{name} has only empty cells. Give at least one row.")
    return Table(name, rows[skip:], starts[skip:], _SEPARATORS[separator])


def _separator(lines: list[str], name: str) -> str:
    """Returns a tab if there are any, or else the one that gives the most rows equal widths."""
    sample = list(itertools.islice(filter(str.strip, lines), SAMPLE_ROWS))
    tabbed = sum("\t" in line for line in sample)
    if tabbed > (len(sample) / 2 if suffix(name) == ".csv" else 0):
        return "\t"
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in sample]
    commas, semicolons = (
        max(collections.Counter(x.count(mark) for x in unquoted if mark in x).values(), default=0)
        for mark in ",;"
    )
    if commas == semicolons > 0:
        raise InputError(
            f"{name}: both commas and semicolons could separate the columns. Put a line 'sep=;' or "
            "'sep=,' at the top."
        )
    return ";" if semicolons > commas else "," if commas else "\t"


def _from_csv(lines: list[str], separator: str, name: str) -> tuple[list[list[str]], list[int]]:
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True)
    rows, starts = [], [1]
    try:
        for row in reader:
            rows.append([cell.replace("\n", " ") for cell in row])
            starts.append(reader.line_num + 1)
    except csv.Error as error:
        if '\\"' in lines[starts[-1] - 1]:  # as R's write.table has it
            return _from_csv([line.replace('\\"', '""') for line in lines], separator, name)
        raise InputError(
            f"{name}, line {starts[-1]}: {lines[starts[-1] - 1][:60]!r} is not valid CSV "
            f"({error}). Enclose each cell that holds a quotation mark or a line break in "
            "quotation marks, and double those inside it."
        ) from None
    if len(rows) < len(lines):
        logger.warning(
            "%s, line %d: a quoted cell goes on in the next line. All such line breaks are read "
            "as spaces. If the lines are separate rows, close the quotation mark.",
            *(name, next(a for a, b in itertools.pairwise(starts) if b > a + 1)),
        )
    return rows, starts[:-1]


def _unquoted(rows: list[list[str]], name: str, keep_doubtful: bool) -> list[list[str]]:
    """Undoes the quoting of a TSV file, if the whole file shows that it is quoted.

    `csv` cannot tell: it would strip the marks from dialogue, and join the lines after an open one.
    """
    cells = [cell.strip() for row in rows for cell in row]
    enclosed = list(filter(_is_enclosed, cells))
    if not enclosed:
        return rows
    bare = list(filter(_is_bare_text, cells))
    under_header = itertools.chain.from_iterable(rows[len(rows) > 2 :])
    style = next((x for x in (_DOUBLED, _ESCAPED) if all(map(x.fullmatch, enclosed))), None)
    is_regular = style is not None and not any('"' in cell for cell in bare)
    # Excel quotes the cells that hold a mark or a comma, and no others.
    is_excel = all("," in cell for cell in enclosed) and not any("," in cell for cell in bare)
    is_certain = not keep_doubtful or is_excel or any('"' in cell[1:-1] for cell in enclosed)
    if not any(map(_is_bare_text, under_header)) or (is_regular and is_certain):
        logger.info("%s is quoted as a spreadsheet does it, so the quoting is undone.", name)
        inner = '\\"' if style is _ESCAPED else '""'
        return [
            [x.strip()[1:-1].replace(inner, '"') if _is_enclosed(x) else x for x in row]
            for row in rows
        ]
    if len(enclosed) > 2 * len(bare):
        raise InputError(
            f"{name}: most cells are in quotation marks, but {bare[0][:60]!r} is not. Quote every "
            "cell, and double the marks that are text."
        )
    if len(enclosed) >= sum('"' in cell for cell in bare):
        logger.warning(
            "%s: quotation marks enclose %d cells, such as %.60s, and are kept as text. If a "
            "spreadsheet added them, save the file with all cells quoted, or none.",
            *(name, len(enclosed), enclosed[0]),
        )
    return rows


def _is_bare_text(cell: str) -> bool:
    return not (_is_enclosed(cell) or _NEVER_QUOTED.fullmatch(cell.strip()))


def _is_enclosed(cell: str) -> bool:
    cell = cell.strip()
    return len(cell) > 1 and cell[0] == cell[-1] == '"'
