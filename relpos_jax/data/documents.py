"""The documents in a file, a folder or a glob, here or on a hub, read a little at a time."""

import contextlib
import io
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import fsspec
import numpy as np
from etils import epath
from xopen import xopen

from relpos_jax.data import jsonl, text
from relpos_jax.errors import InputError
from relpos_jax.storage import paths

logger = logging.getLogger(__name__)

LINES, ROW, IDS = range(3)
"""What a document is made of: the lines of a text file, the text of a row, or token ids."""

_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")
_FORMATS = {".txt": "text", ".parquet": "Parquet", ".npy": "NumPy"}
_FORMATS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON Lines")
_OTHER_TABLES = (".csv", ".tsv", ".arrow", ".bin")
_NO_DATA = re.compile(r"(^|/)([._]|(readme|licen[cs]e|dataset_infos?)(\.\w+)?$)", re.I)
_SPLIT = re.compile(r"(?:^|[/._-])(train|valid|validation|val|dev|test)(?=[/.]|-\d|$)")
_STAMP = ("name", "size", "mtime", "created", "generation", "blob_id", "ETag")
_AS_TEXT = "To read the file as plain text, set --config.data.text_column=''."


class Fragment(NamedTuple):
    """Whole lines of a document in UTF-8. Token ids are written as numbers between spaces."""

    content: bytes
    kind: int
    is_last: bool = True
    largest_id: int = -1


class File(NamedTuple):
    stamp: Any
    """Changes whenever the documents may have."""
    read: Callable[[], Iterator[Fragment]]


def find(name: str, encoding: str = "utf-8", column: str = "text") -> list[File]:
    """Returns the files that `name` stands for, in the order of their paths.

    A text file is one document. In JSON Lines and Parquet each row is one, whose `column` holds
    text or token ids. With no `column`, every file is text.
    """
    with paths.reading(epath.Path(name)):
        system, path = fsspec.url_to_fs(name if paths.is_remote(name) else os.path.abspath(name))
        if system.isdir(path):
            found = _of_folder(name, path, system.find(path, detail=True))
        elif system.exists(path):
            found = {path: system.info(path)}
        else:
            matches = system.glob(path, detail=True).items()
            found = {x: info for x, info in matches if info["type"] != "directory"}
        if not found:
            raise FileNotFoundError

    def file(path: str) -> File:
        shown = system.unstrip_protocol(path) if paths.is_remote(name) else path
        # A link has a size and a time of its own, and its target may change.
        info = system.info(os.path.realpath(path)) if found[path].get("islink") else found[path]

        def read() -> Iterator[Fragment]:
            with paths.reading(epath.Path(shown)), system.open(path) as stream:
                fragments = _read(stream, shown, encoding, column)
                if first := next(fragments, None):
                    yield from itertools.chain([first], fragments)
                elif len(found) > 1:
                    logger.warning("warning: %s holds no document.", shown)

        return File([*(str(info.get(key)) for key in _STAMP), encoding, column], read)

    return list(map(file, sorted(found)))


def of_row(value: Any, place: str) -> Iterator[Fragment]:
    """Yields the document in a field, as it would be read from a text file, unless it is blank."""
    if isinstance(value, str):
        try:
            content = _filled(text.normalise(f"{value}\n".replace("\r\n", "\n")))[0].encode()
        except UnicodeEncodeError:
            raise InputError(f"{place} holds half of a surrogate pair. Delete it.") from None
        yield from [Fragment(content, ROW)] if content else []
    elif isinstance(value, list) and all(type(x) is int and 0 <= x < 2**31 for x in value):
        content = f"{' '.join(map(str, value))}\n".encode()
        yield from [Fragment(content, IDS, True, max(value))] if value else []
    else:
        raise InputError(f"{place} is {value!r:.60}. Give text, or a list of token ids.")


def _suffix(path: str) -> str:
    return os.path.splitext(_COMPRESSED.sub("", path.lower()))[1]


def _of_folder(name: str, folder: str, found: dict[str, Any]) -> dict[str, Any]:
    inside = {x: x[len(folder) :].lstrip("/") for x in found}
    inside = {x: rest for x, rest in inside.items() if not _NO_DATA.search(rest)}
    known = {x: rest for x, rest in inside.items() if _suffix(x) in _FORMATS}
    remedy = f"Choose its files with a glob, such as '{name.rstrip('/')}/**/*.parquet'."
    if len(formats := sorted({_FORMATS[_suffix(x)] for x in known})) != 1:
        held = " and ".join(formats) or f"no file that ends in {', '.join(_FORMATS)}"
        raise InputError(f"The folder {name} holds {held}. {remedy}")
    splits = {split: x for x in known.values() for split in _SPLIT.findall(x)}
    if splits.pop("train", None) and splits:
        raise InputError(
            f"The folder {name} holds both training files and {min(splits.values())}. Give each "
            "of data.train, data.valid and data.test its own file, folder or glob."
        )
    if others := sorted(inside[x] for x in inside.keys() - known):
        logger.warning(
            "warning: %d files of %s, such as %s, are not %s and are left out. A glob takes any.",
            *(len(others), name, others[0], formats[0]),
        )
    return {x: found[x] for x in known}


def _read(stream: Any, name: str, encoding: str, column: str) -> Iterator[Fragment]:
    start, suffix = stream.read(4), _suffix(name) if column else ""
    stream.seek(0)
    if start == b"PAR1" or suffix == ".parquet":
        with _as_damaged(name, "Parquet"):
            whole = stream if start == b"PAR1" else io.BytesIO(xopen(stream, "rb").read())
            yield from _parquet(whole, name, column)
    elif suffix == ".npy":
        with _as_damaged(name, "NumPy"):
            yield from _array(xopen(stream, "rb", threads=0), name)
    elif suffix in _OTHER_TABLES:
        raise InputError(f"{name} cannot be read. Save it as Parquet or JSON Lines. {_AS_TEXT}")
    else:
        has_rows, option = _FORMATS.get(suffix) == "JSON Lines", "--config.data.encoding"
        # Rows are normalised once parsed, or an accent could join the letter of an escape.
        groups = text.arriving_lines(stream, name, encoding, option=option, nfc=not has_rows)
        yield from (_json_lines if has_rows else _plain)(groups, name, column)


@contextlib.contextmanager
def _as_damaged(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, EOFError) as error:
        raise InputError(f"{name} is not a whole {kind} file ({error}). Copy it again.") from None


def _plain(groups: Iterator[list[str]], name: str, column: str) -> Iterator[Fragment]:
    blank, has_begun = "", False
    for lines in groups:
        filled, blank = _filled(blank + "".join(f"{line}\n" for line in lines))
        if filled and not has_begun and column and re.match(r'\s*\{\s*"[^"\n]*"\s*:', filled):
            raise InputError(f"{name} looks like JSON Lines. End its name in .jsonl. {_AS_TEXT}")
        if filled:
            has_begun = True
            yield Fragment(filled.encode(), LINES, False)
    if has_begun:
        yield Fragment(b"", LINES)


def _filled(lines: str) -> tuple[str, str]:
    """Parts the blank lines at the end from the rest."""
    end = lines.index("\n", last) + 1 if (last := len(lines.rstrip())) else 0
    return lines[:end], lines[end:]


def _json_lines(groups: Iterator[list[str]], name: str, column: str) -> Iterator[Fragment]:
    for number, line in enumerate(itertools.chain.from_iterable(groups), 1):
        if line.strip():
            place = f"{name}, line {number}"
            yield from _of_fields(jsonl.parse(line, place), place, column)


def _parquet(stream: Any, name: str, column: str) -> Iterator[Fragment]:
    import pyarrow.parquet  # It takes 40 MB, which text files have no use for.

    # With these, memory does not grow with the size of a row group.
    file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
    wanted = [x for x in file.schema_arrow.names if x in (column, column.partition(".")[0])]
    batches = file.iter_batches(64, columns=wanted or None, use_threads=False)
    for number, fields in enumerate((x for batch in batches for x in batch.to_pylist()), 1):
        yield from _of_fields(fields, f"{name}, row {number}", column)


def _of_fields(value: Any, place: str, column: str) -> Iterator[Fragment]:
    for key in [column] if column in value else column.split("."):
        if not isinstance(value, dict) or key not in value:
            there = ", ".join(value) if isinstance(value, dict) else ""
            raise InputError(
                f"{place} has no field {column!r}. Add it, or set --config.data.text_column to "
                f"the field with the text. It has: {there or 'none'}."
            )
        value = value[key]
    return of_row(value, f"{place}: {column}")


def _array(stream: Any, name: str) -> Iterator[Fragment]:
    """One axis is one document, and with two, each row is one."""
    np.lib.format.read_magic(stream)
    shape, is_by_column, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_by_column:
        raise InputError(f"{name} holds {dtype}{list(shape)}. Save token ids, row by row.")
    for row, start in itertools.product(range((1, *shape)[-2]), range(0, shape[-1], 2**16)):
        count = min(2**16, shape[-1] - start)
        ids = np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)
        (found,) = of_row(ids.tolist(), f"{name}, row {row + 1}")
        yield found._replace(is_last=start + count == shape[-1])
