"""The one line reader behind every text format: files as people save them, as clean lines."""

import codecs
import io
import unicodedata
from collections.abc import Iterator
from typing import Any

import webencodings
from etils import epath
from xopen import xopen

from relpos_jax.errors import InputError
from relpos_jax.storage import paths

_CHUNK_BYTES = 2**20
# No text has a NUL. Writing one for undecodable bytes lets one check find the line of either.
_AS_NUL = "relpos_jax.as_nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def read_lines(
    path: epath.PathLike,
    encoding: str = "utf-8",
    *,
    option: str = "--config.data.encoding",
    keep_blank_end: bool = False,
    nfc: bool = True,
) -> list[str]:
    """Returns a file's lines in NFC, without their ends; item `i` is line `i + 1`.

    Lines end at LF or CRLF, or at CR in a file with no LF. Nothing else splits a line. The file may
    be compressed, and a byte-order mark overrides `encoding`, which the user sets with `option`.
    Blank lines at the end are dropped, unless `keep_blank_end`. A file that is missing, empty,
    damaged or not text raises `InputError`.
    """
    path = epath.Path(path).expanduser()
    with paths.reading(path):
        stream = io.BytesIO(path.read_bytes())
    groups = arriving_lines(stream, str(path), encoding, option=option, nfc=nfc)
    lines = [line for group in groups for line in group]
    filled = count_filled(lines)
    if not filled:
        raise InputError(f"{path} is empty. Give a file with at least one line of text.")
    return lines if keep_blank_end else lines[:filled]


def arriving_lines(
    stream: Any, name: str, encoding: str = "utf-8", *, option: str = "--encoding", nfc: bool = True
) -> Iterator[list[str]]:
    """Yields all lines of a binary stream called `name`, in groups, as soon as they have ended."""
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(
            f"{option} is {encoding!r}, which is not an encoding. Try utf-8, cp1252 or utf-16-le."
        ) from None
    unmarked = webencodings.Encoding(encoding, codecs.lookup(encoding))
    done = 0
    try:
        pieces, used = webencodings.iter_decode(_chunks(stream, name), unmarked, _AS_NUL)
        for lines in _split(pieces, name):
            for number, line in enumerate(lines, done + 1):
                if column := line.find("\0") + 1:
                    raise InputError(
                        f"{name}, line {number}: the bytes at column {column} are not "
                        f"{used.name.upper()}, or are a NUL. Save the file as UTF-8, or name its "
                        f"encoding, as in {option}=cp1252 or utf-16-le. If it is an archive or an "
                        "Office file, unpack it or save it as text."
                    )
            done += len(lines)
            yield [normalise(clean(line)) if nfc else clean(line) for line in lines]
    except UnicodeError as error:  # Python's utf-16 wants a mark.
        raise InputError(f"{name}: {error}. Give the byte order: {option}=utf-16-le.") from None


def clean(line: str) -> str:
    """Returns a line without the CR of its end or a byte-order mark."""
    # Joining files with `cat` leaves their marks at the start of inner lines.
    return line.rstrip("\r").lstrip("\ufeff")


def normalise(line: str) -> str:
    """Gives each letter one spelling in Unicode, however an editor composed it."""
    return unicodedata.normalize("NFC", line)


def count_filled(lines: list[str]) -> int:
    """Returns the number of lines up to the last one that is not blank."""
    count = len(lines)
    while count and not lines[count - 1].strip():
        count -= 1
    return count


def _chunks(stream: Any, name: str) -> Iterator[bytes]:
    try:
        unpacked: Any = xopen(stream, "rb", threads=0)
        yield from iter(lambda: unpacked.read1(_CHUNK_BYTES), b"")
    except MemoryError:
        raise
    except Exception as error:  # Each decompressor raises its own kinds.
        raise InputError(f"{name} is damaged ({error}). Copy it again.") from None


def _split(pieces: Iterator[str], name: str) -> Iterator[list[str]]:
    """Python's own rule would split at a stray CR too, and so misalign a corpus's sides."""
    rest, has_lf = "", False
    filled: list[str] = []
    for piece in pieces:
        *lines, rest = (rest + piece).split("\n")
        if lines:
            has_lf = True
            filled = [*filled, *filter(str.strip, lines)][:2]
            yield lines
    if len(filled) == 1 and "\r" in filled[0].strip() and not rest:
        raise InputError(f"{name} has CRs inside its only line. Save it with one kind of line end.")
    *lines, rest = [rest] if has_lf else rest.split("\r")
    yield [*lines, rest] if rest.lstrip("\ufeff") else lines
