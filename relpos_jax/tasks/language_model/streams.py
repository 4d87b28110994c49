"""Documents as one long sequence of tokens, cut into rows and segments.

Each document closes with an end token. That token is also the input from which the first one of the
next is predicted, unless the model has a start token of its own.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from relpos_jax.data.ragged import Ragged
from relpos_jax.tasks.base import Batch


def training_batches(
    documents: Ragged, start: int, rows: int, length: int, seed: int
) -> Iterator[Batch]:
    """Yields [rows, length] tokens, in which each row goes on where it stopped a step before.

    The documents form a ring, in another order in each epoch, and the rows start evenly spaced from
    a place that the seed picks. So no token is dropped, and no row is padded.
    """
    size = len(documents.values)
    first = int(np.random.SeedSequence(seed).generate_state(1)[0])
    places = (np.arange(rows) * size // rows)[:, None] + np.arange(-1, length)
    steps = -(-size // (rows * length))
    for epoch in itertools.count(start // steps):
        ring = documents.select(np.random.default_rng([seed, epoch]).permutation(len(documents)))
        ends = np.cumsum(ring.lengths)
        shifts = ring.starts + ring.lengths - ends
        for step in range(max(start, epoch * steps), (epoch + 1) * steps):
            at = ((first + step * length) % size + places) % size
            tokens = ring.values[at + shifts[np.searchsorted(ends, at, "right")]].astype(np.int32)
            if epoch and step == epoch * steps and len(ring) > 1:
                tokens[:, 0] = ring.values[-1]  # Each row has jumped to another document.
            weights = np.ones((rows, length), np.float32)
            yield {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": weights}


def evaluation_batch(stream: np.ndarray, rows: int, length: int, room: int) -> Batch:
    """Returns the stream, in order, in the first `used` segments of [rows, segments, length].

    The shape is that for `room` tokens, so that streams of different sizes share a compilation.
    """
    used, segments = (-(-size // (rows * length)) for size in (len(stream), room))

    def lay_out(ids: np.ndarray) -> np.ndarray:
        filled = np.pad(ids, (0, rows * used * length - len(ids))).reshape(rows, used, length)
        return np.pad(filled, [(0, 0), (0, segments - used), (0, 0)]).astype(np.int32)

    return {
        "inputs": lay_out(np.roll(stream, 1)),
        "targets": lay_out(stream),
        "used": np.full(rows, used, np.int32),
    }
