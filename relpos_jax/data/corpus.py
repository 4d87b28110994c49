"""Documents as one file in the cache, whatever they were read from, and the parts held out."""

import dataclasses
import functools
import hashlib
import logging
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from relpos_jax.data import cache, documents
from relpos_jax.errors import InputError

logger = logging.getLogger(__name__)

_HELD_OUT = 0.05
_PASSAGE, _BLOCK = 2**15, 2**20
_INDEX = np.dtype([("size", "<i8"), ("hash", "<u8"), ("kind", "<i4"), ("largest_id", "<i4")])
PASSAGES = np.dtype([("start", "<i8"), ("stop", "<i8"), ("is_first", "?"), ("is_last", "?")])


@dataclasses.dataclass(frozen=True, eq=False)
class Corpus:
    """Document `i` is the bytes of `path` from `spans[i, 0]` up to `spans[i, 1]`."""

    name: str
    path: Path
    spans: np.ndarray
    hashes: np.ndarray
    kind: int
    largest_id: int
    is_held_out: bool = False
    uncut: np.ndarray | None = None
    """For each span, where the line or row that it is cut from begins, and its document ends."""

    @classmethod
    def read(cls, name: str, files: Sequence[documents.File], squeeze: bool = False) -> "Corpus":
        """`squeeze` leaves one space between the words of a line, and none around them."""

        def copy(index: int) -> cache.Output:
            digest, size, largest = hashlib.blake2b(digest_size=8), 0, -1
            for content, kind, is_last, largest_id in files[index].read():
                if squeeze:
                    lines = content.decode().split("\n")
                    content = "\n".join(" ".join(line.split()) for line in lines).encode()
                digest.update(content)
                size, largest = size + len(content), max(largest, largest_id)
                yield len(content), {"text": content}
                if is_last:
                    row = size, int.from_bytes(digest.digest()), kind, largest
                    yield 0, {"index": np.array(row, _INDEX).tobytes()}
                    digest, size = hashlib.blake2b(digest_size=8), 0

        key = ["text", [file.stamp for file in files], squeeze]
        folder = cache.built(f"Reading {name}", key, copy, len(files))
        if not len(index := cache.mapped(folder / "index", _INDEX)):
            raise InputError(f"{name} is empty. Give a file with at least one line of text.")
        if len(set(np.unique(index["kind"]) == documents.IDS)) > 1:
            raise InputError(f"{name} has both text and token ids. Give one or the other.")
        ends = np.cumsum(index["size"])
        spans = np.stack([ends - index["size"], ends - 1], 1)
        facts = int(index["kind"].max()), int(index["largest_id"].max())
        return cls(name, folder / "text", spans, index["hash"], *facts)

    @property
    def size(self) -> int:
        """In bytes, with one for the end of each document."""
        return int(np.diff(self.spans).sum()) + len(self.spans)

    @functools.cached_property
    def key(self) -> list[Any]:
        spans = hashlib.sha256(np.ascontiguousarray(self.spans).data).hexdigest()
        return [self.path.parent.name, spans, self.kind, self.is_held_out]

    def joined(self) -> "Corpus":
        """Returns all that was read as one document of lines."""
        spans, kind = np.array([[0, self.spans[-1, 1]]]), self.kind
        kind = documents.LINES if kind == documents.ROW else kind
        return dataclasses.replace(self, spans=spans, hashes=self.hashes[:1], kind=kind)

    @functools.cached_property
    def passages(self) -> np.ndarray:
        """The documents in stretches that a tokenizer can take, cut before white space."""

        def cut(_: int) -> cache.Output:
            with self.path.open("rb") as file:
                for first, last in self.spans:
                    cuts = [first]
                    while last - cuts[-1] > 2 * _PASSAGE:
                        at, window = file.seek(cuts[-1] + _PASSAGE), file.read(_PASSAGE)
                        gap = re.search(rb"(?<=\S)[ \n]", window)
                        cuts.append(at + (gap or re.search(rb"[^\x80-\xbf]", window)).start())  # type: ignore[union-attr]
                    pairs = zip(cuts, [*cuts[1:], last], strict=True)
                    rows = [(a, b, a == first, b == last) for a, b in pairs]
                    yield int(last - first), {"passages": np.array(rows, PASSAGES).tobytes()}

        folder = cache.built(f"Indexing {self.name}", ["cut", self.key], cut, total=self.size)
        return cache.mapped(folder / "passages", PASSAGES)

    def texts(self, passages: np.ndarray) -> Iterator[str]:
        with self.path.open("rb") as file:
            for start, stop in zip(passages["start"], passages["stop"], strict=True):
                file.seek(start)
                yield file.read(stop - start).decode()

    def examples(self, which: slice) -> Iterator[str]:
        """Yields what another corpus may share with these documents: rows, or a file's lines."""
        uncut = self.spans if self.uncut is None else self.uncut
        with self.path.open("rb") as file:
            read = file.readline if self.kind == documents.LINES else file.read
            for (start, stop), (at, end) in zip(self.spans[which], uncut[which], strict=True):
                at = file.seek(at)
                while at < stop:
                    at += len(example := read(min(_BLOCK, end - at)))
                    if at > start:
                        yield example.decode(errors="ignore")

    def split(self, most: int) -> dict[str, "Corpus"]:
        """Holds out two parts of 5%, or of `most` bytes if that is less and not 0.

        They are the documents with the lowest hashes, so neither a seed nor the order of the files
        has a say, and no copy of them is trained on. A part of one document may exceed the 5%.
        If too few fit, they are the corpus's end.
        """
        sizes = np.diff(self.spans)[:, 0] + 1
        _, distinct = np.unique(self.hashes, return_index=True)
        fitting = distinct[sizes[distinct] <= min(most or self.size, self.size / 3)]
        room, chosen = min(_HELD_OUT * self.size, most or self.size), {}
        for split, order in {"valid": fitting[0::2], "test": fitting[1::2]}.items():
            count = np.sum(np.cumsum(sizes[order]) <= room)
            # A note among books is too little to score on. The next document is then a long one.
            is_enough = sizes[order[:count]].sum() >= room / 10
            chosen[split] = order[:count] if is_enough else order[count : count + 1]
        if len(distinct) < 3 or not all(map(len, chosen.values())):
            return self._split_at_end(most)
        rest: Any = ~np.isin(self.hashes, self.hashes[np.concatenate([*chosen.values()])])
        counts = map(len, chosen.values())
        logger.info("%d and %d documents of %s are held out.", *counts, self.name)
        return {
            split: dataclasses.replace(
                self, spans=self.spans[x], hashes=self.hashes[x], is_held_out=split != "train"
            )
            for split, x in {"train": rest, **chosen}.items()
        }

    def _split_at_end(self, most: int) -> dict[str, "Corpus"]:
        """Cuts at white space rather than at a line's end, since lines may be of any length."""
        with (
            self.path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as m,
        ):
            start, end = re.search(rb"(?m)^.*?\S", m).start(), self.spans[-1, 1]  # type: ignore[union-attr]
            count, spans = self._characters()[-1] - start - 1, []
            for share, later in (1 - 2 * _HELD_OUT, 2), (_HELD_OUT, 1):
                at = self._skip(start, int(share * count))
                if most:
                    at = max(at, end - 2 * most) if later == 2 else min(at, start + most)
                if (gap := re.compile(rb"\s+").search(m, at, end)) is None or gap.end() == end:
                    raise InputError(
                        f"{self.name} has too few words to hold out its end. Give more text, or "
                        "set --config.data.valid and --config.data.test."
                    )
                spans.append((start, gap.start(), m.rfind(b"\n", 0, start) + 1))
                start = gap.end()
            spans.append((start, end, m.rfind(b"\n", 0, start) + 1))
        logger.info("The end of %s is held out.", self.name)
        parts = {}
        for split, (start, stop, line) in zip(("train", "valid", "test"), spans, strict=True):
            inside = (self.spans[:, 1] > start) & (self.spans[:, 0] < stop)
            # An earlier run would know an example that is cut here as a whole.
            uncut = np.maximum(self.spans[inside], line * (self.kind == documents.LINES))
            held: Any = {"is_held_out": True, "uncut": uncut} if split != "train" else {}
            cut = self.spans[inside].clip(start, stop)
            parts[split] = dataclasses.replace(self, spans=cut, hashes=self.hashes[inside], **held)
        return parts

    def _characters(self) -> np.ndarray:
        """Returns how many characters of the file lie before each block, and in all."""

        def count(_: int) -> cache.Output:
            with self.path.open("rb") as file:
                while block := file.read(_BLOCK):
                    yield len(block), {"counts": np.int64(len(_starts(block))).tobytes()}

        folder = cache.built(f"Measuring {self.name}", ["count", self.path.parent.name], count)
        return np.cumsum([0, *cache.mapped(folder / "counts", np.int64)])

    def _skip(self, at: int, characters: int) -> int:
        """Returns the byte that lies so many characters after the byte `at`, or else the end."""
        before = self._characters()
        with self.path.open("rb") as file:
            file.seek(at - at % _BLOCK)
            wanted = before[at // _BLOCK] + len(_starts(file.read(at % _BLOCK))) + characters
            wanted = min(wanted, before[-1] - 1)
            block = np.searchsorted(before, wanted, "right") - 1
            return file.seek(block * _BLOCK) + _starts(file.read(_BLOCK))[wanted - before[block]]


def _starts(utf8: bytes) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(utf8, np.uint8) >> 6 != 0b10)
