"""How a model reads a segment of a stream of documents, alike in training and in scoring."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax import models
from relpos_jax.data.ragged import Ragged
from relpos_jax.tasks.base import Params


class Boundaries(NamedTuple):
    """What separates the documents of a stream."""

    end: int | None
    opening: list[int]
    """The model's own start token, if it has one. That is never a target."""
    ends_lines: bool
    """Whether `end` also follows each line."""
    attend_across: bool

    def is_scored(self, ids: np.ndarray) -> np.ndarray:
        return ~np.isin(ids, self.opening)

    def tokens(self, ids: Any, memory: models.Memory | None) -> models.Tokens:
        """A document begins from its start token or, if it has none, from the last one's end."""
        if self.attend_across:
            return models.Tokens(ids)
        before = 1 if memory is None else jnp.maximum(memory.segment_ids[:, -1:], 1)
        begins = jnp.isin(ids, np.array([self.end, *self.opening]))
        return models.Tokens(ids, before + jnp.cumsum(begins, 1, jnp.int32))

    def targets(self, documents: Ragged) -> Ragged:
        """Returns those of each single document. A row of ids may have held many."""
        if self.ends_lines:
            return documents
        ends = np.flatnonzero(documents.values == self.end) + 1
        lengths = np.diff(ends, prepend=0)
        lengths -= ~self.is_scored(documents.values[ends - lengths])
        return Ragged(documents.values, ends - lengths, lengths)


def empty_memory(model: models.Decoder, rows: int, length: int) -> models.Memory | None:
    return models.Memory.empty(model.arch, rows, length) if length else None


def read(
    model: models.Decoder,
    params: Params,
    tokens: models.Tokens,
    memory: models.Memory | None,
    keys: jax.Array | None = None,
) -> Any:
    """Returns one segment's logits, and the memory for the next."""
    if memory is None:
        return model.apply({"params": params}, tokens, keys), None
    return model.apply({"params": params}, tokens, memory, keys, method="with_memory")
