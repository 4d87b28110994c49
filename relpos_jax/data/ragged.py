"""Integer sequences of different lengths, stored at four bytes a token."""

import array
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

_LINES_PER_CALL = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """Sequence `i` is `values[starts[i]:][:lengths[i]]`.

    >>> Ragged.of([[4, 5], [], [6]]).select(np.array([2, 0]))[1].tolist()
    [4, 5]
    """

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, sequences: Iterable[Iterable[int]]) -> "Ragged":
        """Stores the sequences, holding only one of them as Python objects at a time."""
        values, bounds = array.array("i"), array.array("q", [0])
        for sequence in sequences:
            values.extend(iter(sequence))
            bounds.append(len(values))
        return cls(np.asarray(values), np.asarray(bounds)[:-1], np.diff(bounds))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        start = self.starts[index]
        return self.values[start : start + self.lengths[index]]

    def select(self, which: np.ndarray) -> "Ragged":
        """Returns the sequences picked by indices or a mask, without copying their tokens."""
        return Ragged(self.values, self.starts[which], self.lengths[which])


def chunks(lines: Sequence[str]) -> Iterator[Sequence[str]]:
    """Splits lines for an encoder, whose lists of ids for all of them would fill the memory."""
    return (lines[i : i + _LINES_PER_CALL] for i in range(0, len(lines), _LINES_PER_CALL))
