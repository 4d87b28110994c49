"""Which row of a table is its header, and the cells of the wanted columns below it."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

from relpos_jax.data import jsonl, text
from relpos_jax.data.table import SAMPLE_ROWS, Table
from relpos_jax.errors import InputError

logger = logging.getLogger(__name__)

_TITLE_ROWS = 10

Naming = tuple[Callable[[str], str | None], Sequence[str]]
"""What a heading in lower case stands for, and what the wanted columns' must stand for."""


@dataclasses.dataclass(frozen=True)
class Columns:
    wanted: Sequence[int]
    head: list[str]
    """A row of the table's width, whose cells up to the last filled one every row must have."""
    start: int = 0
    """The row after the header, or 0 if there is none."""


def find(table: Table, given: Sequence[str], usual: Sequence[Naming] = ()) -> Columns | None:
    """The header is the first of the top rows that names all the wanted columns.

    The user has `given` them as names, as numbers from 1, or not at all. Without names, one of the
    `usual` namings tells a header. Returns None if there are neither a header nor numbers.
    """
    names = list(map(folded, given))
    are_numbers = bool(names) and all(map(str.isdecimal, names))
    if names and not are_numbers:
        usual = [(str, names), (last_part, names)]
    filled = (row for row, cells in enumerate(table.rows) if any(map(str.strip, cells)))
    top = list(itertools.islice(filled, _TITLE_ROWS if table.separator else 1))
    for row, (meaning, wanted) in itertools.product(top, usual):
        head = _as_header(table, row)
        meant = [meaning(folded(cell)) for cell in head]
        if len(set(wanted) & set(meant)) < len(wanted):
            continue
        _check_title(table, row)
        if are_numbers:
            return Columns(_numbered(table, row, head, names), head, row + 1)
        if sum(map(meant.count, wanted)) > len(wanted):
            raise InputError(
                f"{table.show(row)} has several columns for {max(wanted, key=meant.count)}. "
                "Choose the columns by name or number, or rename the others."
            )
        return Columns(list(map(meant.index, wanted)), head, row + 1)

    row = first_row(table)
    head, is_counted = table.rows[row], _counts_columns(table, row)
    if is_counted and not names and sum(map(bool, head)) == 2:
        names = ["0", "1"]
    if is_counted and names and set(names) <= set(head):
        if "0" not in names:
            raise InputError(
                f"{table.show(row)} counts the columns from 0, so {' and '.join(names)} could be "
                "its names or numbers from 1. Delete this line, and count from 1."
            )
        return Columns(list(map(head.index, names)), head, row + 1)
    if not are_numbers:
        return None
    start = row + 1 if is_counted or not table.separator else 0
    return Columns(_numbered(table, row, head, names), head, start)


def below(table: Table, columns: Columns) -> Iterator[tuple[int, list[str] | None]]:
    """Yields each row's index and wanted cells, or None for a blank row, up to the last filled."""
    head, end = columns.head, text.count_filled(list(map("".join, table.rows)))
    if end <= columns.start:
        raise InputError(f"{table.name} is empty but for its header. Add at least one row.")
    fewest = max(text.count_filled(head), max(columns.wanted) + 1)
    names = {folded(head[column]) for column in columns.wanted}
    for index in range(columns.start, end):
        row = table.rows[index]
        if not any(map(str.strip, row)):
            yield index, None
            continue
        # Spreadsheets add empty columns on the right.
        if len(row) < fewest or any(map(str.strip, row[len(head) :])):
            raise InputError(
                f"{table.show(index)} has {len(row)} {table.separator}-separated columns, where "
                f"{len(head)} are due. A text that holds the separator or a line break must be "
                "in CSV, and quoted. Further columns need a header."
            )
        cells = [row[column] for column in columns.wanted]
        if jsonl.NO_TEXT in cells:
            field = head[columns.wanted[cells.index(jsonl.NO_TEXT)]]
            raise InputError(
                f"{table.place(index)}: the field {field} is missing, or is not text. Give every "
                "object the same fields, each with one text."
            )
        if columns.start and table.separator and set(map(folded, cells)) == names:
            raise InputError(
                f"{table.place(index)}: the header is repeated. Check that the columns below it "
                "are in the same order as those above, and delete this line."
            )
        yield index, cells


def first_row(table: Table) -> int:
    """Returns the first row of several cells: one that is above it can only be a title."""
    return next((i for i, row in enumerate(table.rows) if sum(map(bool, row)) > 1), 0)


def sample(table: Table, row: int) -> list[list[str]]:
    """Returns some of the filled rows that follow `row`."""
    return list(filter(any, table.rows[row + 1 : row + SAMPLE_ROWS]))


def folded(cell: str) -> str:
    return text.normalise(cell).strip().casefold()


def last_part(heading: str) -> str:
    """A nested field, such as `translation.en`, also goes by its own name."""
    return heading.rpartition(".")[2]


def _as_header(table: Table, row: int) -> list[str]:
    """R writes no heading over its column of row numbers."""
    head, rows = table.rows[row], sample(table, row)
    numbered = (len(x) == len(head) + 1 and x[0].isdecimal() and x[-1] for x in rows)
    return ["", *head] if rows and all(numbered) else head


def _counts_columns(table: Table, row: int) -> bool:
    """pandas numbers the columns that have no name, from 0."""
    cells, rest = list(filter(None, table.rows[row])), "".join(map("".join, sample(table, row)))
    return cells == list(map(str, range(len(cells)))) and any(map(str.isalpha, rest))


def _check_title(table: Table, header: int) -> None:
    """Rows above the header are left out, so refuses or points out those that may be data."""
    wide = [row for row in range(header) if sum(map(bool, table.rows[row])) > 1]
    if len(wide) > 1:
        raise InputError(
            f"{table.show(header)} looks like a header, but has rows above it. If they are data, "
            "move it to the top. If not, delete them."
        )
    if wide:
        logger.warning("%s is left out as a title, since the header is below.", table.show(wide[0]))


def _numbered(table: Table, row: int, head: list[str], numbers: Sequence[str]) -> list[int]:
    if not all(1 <= int(number) <= len(head) for number in numbers):
        raise InputError(
            f"{table.place(row)}: there are {len(head)} columns, but {' and '.join(numbers)} are "
            "asked for. Count from 1."
        )
    return [int(number) - 1 for number in numbers]
