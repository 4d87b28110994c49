"""JSON Lines: one object a line, whose fields are checked as they are asked for."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from relpos_jax.data import text
from relpos_jax.errors import InputError

NO_TEXT = "\0"
"""In a table, a field that is missing or holds a list. No text file has this character."""


@dataclasses.dataclass(frozen=True)
class Row:
    """An object, and the file and line that it came from.

    >>> Row({"question": {"stem": "Why?"}}, "a.jsonl, line 1").text("question.stem")
    'Why?'
    """

    fields: Any
    place: str

    def text(self, name: str) -> str:
        """Returns a field that holds text, in NFC: an escape can hide a decomposed accent."""
        value = self._get(name)
        if not isinstance(value, str) or not value.strip():
            raise self._wrong(name, "text")
        return text.normalise(_checked(value, self.place, name))

    def index(self, name: str, choices: Sequence[Any]) -> int:
        """Returns which of the choices a field holds. 1 and "1" are the same."""
        value, spelt = str(self._get(name)), list(map(str, choices))
        if value not in spelt:
            raise self._wrong(name, f"one of {', '.join(spelt)}")
        return spelt.index(value)

    def rows(self, name: str) -> list["Row"]:
        """Returns a field that holds a list of objects."""
        value = self._get(name)
        if not isinstance(value, list) or not value:
            raise self._wrong(name, "a list of objects")
        return [Row(item, self.place) for item in value]

    def _get(self, name: str) -> Any:
        value = self.fields
        for key in name.split("."):
            if not isinstance(value, dict) or key not in value:
                raise InputError(f"{self.place}: the field {name} is missing. Add it.")
            value = value[key]
        return value

    def _wrong(self, name: str, wanted: str) -> InputError:
        return InputError(f"{self.place}: {name} is {self._get(name)!r:.60}. Give {wanted}.")


def read(path: epath.PathLike, encoding: str = "utf-8") -> list[Row]:
    """Returns the object on each line that is not blank."""
    found = _objects(path, encoding, option="--encoding", nfc=True)
    return [Row(fields, f"{path}, line {number}") for number, fields in found]


def as_table(
    path: epath.PathLike, encoding: str, *, option: str
) -> tuple[list[list[str]], list[int]]:
    """Returns a header of all fields, nested ones too, a row for each object, and their lines."""
    found = _objects(path, encoding, option=option, nfc=False)
    objects = {line: dict(_cells(fields, f"{path}, line {line}")) for line, fields in found}
    head = list(dict.fromkeys(name for cells in objects.values() for name in cells))
    rows = [[cells.get(name, NO_TEXT) for name in head] for cells in objects.values()]
    return [head, *rows], [min(objects), *objects]


def _cells(fields: dict[str, Any], place: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _cells(value, place, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield prefix + key, re.sub(r"\r?\n", " ", _checked(value, place, prefix + key))
        elif value is None or value != value:  # NaN is a gap too.
            yield prefix + key, ""
        else:
            yield prefix + key, NO_TEXT if isinstance(value, list) else json.dumps(value)


def _checked(value: str, place: str, name: str) -> str:
    if re.search("[\0\ud800-\udfff]", value):
        raise InputError(f"{place}: {name} holds a NUL or half of a surrogate pair. Delete it.")
    return value


def _objects(
    path: epath.PathLike, encoding: str, *, option: str, nfc: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(text.read_lines(path, encoding, option=option, nfc=nfc), 1):
        if line.strip():
            yield number, parse(line, f"{path}, line {number}")


def parse(line: str, place: str) -> dict[str, Any]:
    """Returns the object on one line."""
    remedy = "Put one JSON object on each line."
    try:
        # Not strict, so that a stray control character stays in its string.
        fields = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = str(error).replace(": line 1 column", " at column").partition(" (char")[0]
        raise InputError(f"{place}: this is not JSON ({cause}). {remedy}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{place}: this is a {type(fields).__name__}. {remedy}")
    return fields
