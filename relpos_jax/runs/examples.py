"""Hashes of the examples that a model has trained on, to tell whether a test example is new."""

import hashlib
import io
from collections.abc import Iterable

import numpy as np
from etils import epath

from relpos_jax.errors import InputError
from relpos_jax.storage import atomic

FILE = "trained_on.npy"
"""Covers a run and all its ancestors. Where some of their examples are unknown, there is none."""


def hashes(texts: Iterable[str]) -> np.ndarray:
    """Returns 64 bits for each text that is not blank, whatever its case and spacing."""
    plain = filter(None, (" ".join(text.casefold().split()) for text in texts))
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in plain)
    return np.frombuffer(b"".join(digests), "<u8")


def write(folder: epath.Path, trained_on: np.ndarray | None) -> None:
    if trained_on is None:
        return (folder / FILE).unlink(missing_ok=True)
    np.save(file := io.BytesIO(), np.unique(trained_on))
    atomic.write(folder / FILE, file.getvalue())


def read(folder: epath.Path) -> np.ndarray | None:
    if not (folder / FILE).exists():
        return None
    try:
        return np.load(io.BytesIO((folder / FILE).read_bytes()))
    except (ValueError, EOFError) as error:
        raise InputError(f"{folder / FILE} is damaged. Restore it, or delete it.") from error
