"""The loss by position in long stretches of single documents: read whole, and through a window."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from relpos_jax.data.ragged import Ragged
from relpos_jax.metrics import tables
from relpos_jax.tasks.base import Batch
from relpos_jax.tasks.language_model.contexts import Context

_BINS = 8

Scorer = Callable[[int], Callable[[Batch], np.ndarray]]
"""Given a memory's length, returns what gives the loss of each target."""


def by_position(
    documents: Ragged,
    length: int,
    options: ConfigDict,
    trained: Context,
    can_read_whole: bool,
    scorer: Scorer,
) -> dict[str, Any] | None:
    """Returns the mean loss in each bin of positions, or None if no document is long enough."""
    firsts = zip(documents.starts, documents.lengths // length, strict=True)
    starts = np.concatenate([start + length * np.arange(count) for start, count in firsts])
    if not (count := min(options.stretches, len(starts))):
        return None
    starts = starts[np.arange(count) * len(starts) // count]
    ids = documents.values[starts[:, None] + np.arange(-1, length)].astype(np.int32)
    bins = np.array_split(np.arange(length), min(_BINS, length))

    def means(context: Context, stride: int) -> list[float]:
        losses = _losses(ids, context.segment, stride, options.rows, scorer(context.memory))
        return [float(losses[:, positions].mean(dtype=float)) for positions in bins]

    # A memory slides by itself.
    stride = trained.segment if trained.memory else max(trained.segment // 2, 1)
    return {
        "stretches": count,
        "ends": [int(positions[-1]) + 1 for positions in bins],
        "whole": means(Context(length, 0), length) if can_read_whole else None,
        "sliding": means(trained, stride),
    }


def perplexity(found: dict[str, Any] | None, way: str) -> float | None:
    """Returns that of all the stretches' tokens, when read "whole" or "sliding"."""
    if not (found and found[way]):
        return None
    return float(np.exp(np.average(found[way], weights=np.diff(found["ends"], prepend=0))))


def summary(found: dict[str, Any] | None) -> str:
    if found is None:
        return (
            "There is no loss by position: no test document has evaluation.stretch_length tokens."
        )
    rows = [
        {"test loss up to position": way}
        | {str(end): f"{loss:.3f}" for end, loss in zip(found["ends"], found[way], strict=True)}
        for way in ("whole", "sliding")
        if found[way]
    ]
    return tables.markdown(rows)


def _losses(
    ids: np.ndarray, size: int, stride: int, rows: int, score: Callable[[Batch], np.ndarray]
) -> np.ndarray:
    """Scores each token in the first of the windows that holds it."""
    count, length = ids[:, 1:].shape
    starts = np.arange(0, max(length - size, 0) + stride, stride)
    filled = np.pad(ids, [(0, -count % rows), (0, starts[-1] + size - length)])
    windows = filled[:, starts[:, None] + np.arange(size + 1)]
    used = np.full(rows, len(starts), np.int32)
    batches = np.split(windows, len(windows) // rows)
    losses = np.concatenate(
        [score({"inputs": x[..., :-1], "targets": x[..., 1:], "used": used}) for x in batches]
    )
    later = losses[:, 1:, -stride:].reshape(len(losses), -1)
    return np.hstack([losses[:, 0], later])[:count, :length]
