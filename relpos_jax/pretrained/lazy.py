"""A checkpoint's arrays, read one at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np


class Lazy(Mapping[str, np.ndarray]):
    """Reads an array whenever it is asked for, and keeps none."""

    def __init__(self, readers: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self.readers = dict(readers)

    @classmethod
    def renaming(cls, arrays: Mapping[str, np.ndarray], old: Mapping[str, str]) -> "Lazy":
        """`old` gives, for each new name, the name in `arrays`."""
        return cls({new: functools.partial(arrays.__getitem__, name) for new, name in old.items()})

    def __getitem__(self, name: str) -> np.ndarray:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)
