"""Writing a file so that it is never seen half written."""

import io
import os
import uuid
from typing import Any

import numpy as np
from etils import epath

from relpos_jax.errors import RunError
from relpos_jax.storage import paths, remote


def write(path: epath.Path, content: bytes) -> None:
    """Leaves either the old file or the whole new one, whenever the process dies."""
    if paths.is_remote(path):
        with remote.failing_as(RunError, "write to", path):
            return remote.to_the_end(path.write_bytes, content)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Its own name, since the shards of a sweep all write one record at about the same time.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_arrays(path: epath.Path, **arrays: Any) -> None:
    np.savez(file := io.BytesIO(), **arrays)
    write(path, file.getvalue())
