"""Labelled sentences, or pairs of them, in tables such as GLUE's."""

import collections
import dataclasses
import logging
import re
from collections.abc import Sequence

from etils import epath

from relpos_jax.data import header, table, text
from relpos_jax.errors import InputError

logger = logging.getLogger(__name__)

FILES = ("train.tsv", "dev.tsv")
"""GLUE publishes no labels for its test sets."""

COLUMNS = {
    "cola": ("4", "2"),
    "mrpc": ("#1 String", "#2 String", "Quality"),
    "rte": ("sentence1", "sentence2", "label"),
}

_NO_LABEL = re.compile(r"-\d+(\.0*)?|\W+|none|null|n/a|na|nan", re.IGNORECASE)
_RARE = 4
"""A label is rare if the others have this many times its rows, on average."""


@dataclasses.dataclass(frozen=True)
class Example:
    texts: tuple[str, ...]
    label: str
    place: str


def read(
    path: epath.PathLike,
    columns: Sequence[str],
    encoding: str = "utf-8",
    *,
    option: str = "--config.data.encoding",
) -> list[Example]:
    """Returns an example for each row that is not blank.

    `columns` are those of the texts and then of the label. They are names in the header, in any
    case, or for a file without a header, numbers from 1.
    """
    found = table.read(path, encoding, option=option)
    if not (chosen := header.find(found, columns)):
        raise InputError(
            f"{found.show(header.first_row(found))} does not have the columns "
            f"{' and '.join(map(repr, columns))}. Name the columns as the header does or, if there "
            "is no header, number them all from 1."
        )
    examples = []
    for index, cells in header.below(found, chosen):
        if not cells:
            continue
        for column, cell in zip(columns, cells, strict=True):
            if not cell.strip() or table.is_gap(cell):
                raise InputError(
                    f"{found.place(index)}: column {column} is {cell.strip() or 'empty'}, so its "
                    "value is missing. Fill it, or delete the row. An NA that is text needs quotes."
                )
        *texts, label = (text.normalise(cell).strip() for cell in cells)
        examples.append(Example(tuple(texts), label, found.place(index)))
    return examples


def labels(examples: Sequence[Example]) -> list[str]:
    """Returns the distinct labels, in order. Refuses those that would be classes by accident."""
    counts = collections.Counter(example.label for example in examples)
    lone = [example for example in examples if counts[example.label] == 1]
    is_at_an_end = lone[:1] == [examples[0]] or lone == [examples[-1]]
    if is_at_an_end and len(examples) > 2 * len(counts):
        raise InputError(
            f"{lone[0].place}: no other row has the label {lone[0].label!r:.60}. If this is a "
            "header, give the columns by name, and if it is a total, delete it. If it is an "
            "example, move it among the others."
        )
    spellings: dict[str | float, str] = {}
    for example in examples:
        if (other := spellings.setdefault(_meaning(example.label), example.label)) != example.label:
            raise InputError(
                f"{example.place}: the label is {example.label!r:.60}, but {other!r:.60} in an "
                "earlier row. Spell them alike, or give the two classes clearly different names."
            )
    gaps = {label for label in counts if _marks_a_gap(label, counts)}
    if gap := next((example for example in examples if example.label in gaps), None):
        raise InputError(
            f"{gap.place}: the label {gap.label!r} seems to mark a missing one. Such rows: "
            f"{counts[gap.label]}. Delete them or, if this is a class, give it another name."
        )
    if lone:
        logger.warning(
            "%s: no other row has the label %.60r, yet it becomes a class. Such labels: %d.",
            *(lone[0].place, lone[0].label, len(lone)),
        )
    return sorted(counts)


def classes(examples: Sequence[Example], labels: Sequence[str]) -> list[int]:
    """Returns the index of each example's label."""
    index = {label: i for i, label in enumerate(labels)}
    for example in examples:
        if example.label not in index:
            raise InputError(
                f"{example.place}: the label is {example.label!r:.60}. Give one of "
                f"{', '.join(labels):.200}."
            )
    return [index[example.label] for example in examples]


def _meaning(label: str) -> str | float:
    return float(label) if re.fullmatch(r"[+-]?\d+(\.0*)?", label) else label.casefold()


def _marks_a_gap(label: str, counts: collections.Counter[str]) -> bool:
    """A label such as -1 or `?` does, if it is rare or the only one that is off a scale from 0."""
    if len(counts) < 3 or not _NO_LABEL.fullmatch(label):
        return False
    meanings = {_meaning(other) for other in counts}
    numbers = {x for x in meanings if isinstance(x, float)}
    is_rare = _RARE * counts[label] * (len(counts) - 1) < counts.total() - counts[label]
    if meanings == {-x for x in numbers}:  # a scale such as -1, 0, 1
        return is_rare and len(counts) == 3
    return is_rare or all(x in numbers and float(x) >= 0 for x in meanings - {_meaning(label)})
