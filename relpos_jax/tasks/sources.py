"""What a task has read for one split: the part of preparing that all tasks share."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from relpos_jax.runs import examples, provenance


@dataclasses.dataclass(frozen=True)
class Source:
    """From these, the trainer tells whether data has changed, and whether a test is fair."""

    fingerprint: provenance.Fingerprint
    examples: np.ndarray | None
    """A hash of each example's input; None if they were not all read."""
    is_held_out: bool = False
    """Whether the task took it out of the training file."""
    recurring: float = 0.0
    """The share of the examples that unrelated data may have too, as books share headings."""

    longest: int | None = None
    """The most tokens that the model reads at once, if their positions just count them."""

    @classmethod
    def of(
        cls,
        name: str,
        content: Iterable[str],
        inputs: Iterable[str] | None,
        is_held_out: bool = False,
        recurring: float = 0.0,
    ) -> "Source":
        """`content` is all that was read from the file `name`, with the labels."""
        hashed = None if inputs is None else examples.hashes(inputs)
        return cls(provenance.fingerprint(content, name), hashed, is_held_out, recurring)

    def reading(self, longest: int) -> "Source":
        return dataclasses.replace(self, longest=int(longest))
