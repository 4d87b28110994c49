"""Trees of arrays as checksummed orbax checkpoints, each of which appears whole or not at all."""

import json
import tempfile
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from etils import epath

from relpos_jax.errors import InputError, RunError
from relpos_jax.storage import paths, remote


def name(path: jax.tree_util.KeyPath) -> str:
    """Returns a leaf's name, such as `"output/kernel"`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: Any) -> dict[str, Any]:
    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def saved_steps(directory: epath.Path) -> list[int]:
    """Returns the steps whose checkpoints were completely written, in order."""
    if paths.is_remote(directory):
        with remote.failing_as(InputError, "read", directory):
            whole = [mark.parent for mark in directory.glob(f"*/{remote.MARK}")]
    else:
        whole = _entries(directory)  # A local checkpoint gets its name only once it is whole.
    return sorted(int(path.name) for path in whole if path.name.isdecimal())


def read(path: epath.Path, template: Any) -> tuple[Any, dict[str, Any]]:
    """Returns a stored tree, as NumPy arrays shaped like `template`, and its notes."""
    import orbax.checkpoint as ocp  # Slow to import, and only runs need it.

    target = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), template)
    # In the stored types, which the checksum is of. JAX's 64-bit mode may have chosen others.
    as_stored = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), target)
    with remote.local(path) as local:
        try:
            handler = ocp.PyTreeCheckpointHandler(**_alone())
            with ocp.Checkpointer(handler, **_alone()) as reader:
                notes = read_notes(local)
                tree = reader.restore(local, ocp.args.PyTreeRestore(target, as_stored))
        except Exception as error:  # orbax and tensorstore raise many kinds
            raise RunError(f"Cannot read {path}: {brief(error)}") from error
    if jax.tree.map(np.shape, tree) != jax.tree.map(np.shape, target):
        raise RunError(f"Cannot read {path}: its arrays are not shaped like this model's.")
    if notes.pop("checksum", None) != _checksum(tree, notes):
        raise RunError(f"Cannot read {path}: its contents do not match their checksum.")
    return jax.tree.map(lambda x, like: np.asarray(x, like.dtype), tree, target), notes


def read_params(folder: epath.Path, template: Any) -> tuple[Any, dict[str, Any]]:
    """`read` for the final parameters of the run in `folder`."""
    try:
        return read(folder / "params", template)
    except RunError as error:
        remedy = f"Delete {folder / 'results.json'} and train again to rebuild it."
        raise InputError(f"{error}\n{remedy}") from error


def read_params_notes(folder: epath.Path) -> dict[str, Any]:
    """Returns the notes of `read_params`, with their checksum, without reading the arrays."""
    try:
        return read_notes(folder / "params")
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{folder / 'params'} is damaged. Restore it from a copy.") from error


def discard(path: epath.Path) -> None:
    """Deletes a checkpoint, so that a kill cannot leave half of it under its name."""
    if not paths.is_remote(path):
        return path.rename(path.with_suffix(".deleted")).rmtree()
    with remote.failing_as(RunError, "write to", path):
        (path / remote.MARK).unlink(missing_ok=True)
        path.rmtree(missing_ok=True)


def tidy(directory: epath.Path) -> list[int]:
    """Deletes what a kill has left of checkpoints, and returns the steps of the whole ones."""
    if not paths.is_remote(directory):
        directory.mkdir(exist_ok=True)
    steps = saved_steps(directory)
    for path in _entries(directory):
        left_over = path.suffix.startswith((".orbax-checkpoint-tmp", ".deleted"))
        if left_over or (path.name.isdecimal() and int(path.name) not in steps):
            path.rmtree(missing_ok=True)
    return steps


class Writer:
    """Writes trees in the background. A remote one goes by way of a temporary folder."""

    def __init__(self) -> None:
        import orbax.checkpoint as ocp

        self._checkpointer = ocp.StandardCheckpointer(**_alone())
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._latest: Future[None] | None = None

    def start(self, path: epath.Path, tree: Any, notes: dict[str, Any]) -> None:
        """Starts writing a tree of NumPy arrays, with `notes` that must be plain JSON."""
        self.wait()
        self._latest = self._thread.submit(self._write, path, tree, notes)

    def _write(self, path: epath.Path, tree: Any, notes: dict[str, Any]) -> None:
        if paths.is_remote(path):
            with tempfile.TemporaryDirectory(prefix="relpos-") as folder:
                self._write(local := epath.Path(folder) / path.name, tree, notes)
                discard(path)
                return remote.copy(local, path)
        notes = {**notes, "checksum": _checksum(tree, notes)}
        try:
            self._checkpointer.save(path, tree, force=True, custom_metadata=notes)
            self._checkpointer.wait_until_finished()
        except Exception as error:
            raise write_failure(path, error) from error

    def check(self) -> None:
        """Raises if a write has failed, without waiting for one."""
        if self._latest and self._latest.done():
            self.wait()

    def wait(self) -> None:
        """Returns once all that was started is stored."""
        if self._latest:
            self._latest.result()


def write_failure(path: Any, error: Exception) -> RunError:
    """Returns the error to raise when the run's folder takes no more data."""
    return RunError(
        f"Cannot write to {path}: {brief(error)}\nIs the disk full? Earlier checkpoints are "
        "whole: make room, and run the same command to resume."
    )


def _alone() -> dict[str, Any]:
    """Keeps orbax from waiting for other hosts."""
    from orbax.checkpoint.options import MultiprocessingOptions

    me = jax.process_index()
    options = MultiprocessingOptions(primary_host=me, active_processes={me})
    return {"multiprocessing_options": options}


def read_notes(path: epath.Path) -> dict[str, Any]:
    # orbax's own reader would need the whole checkpoint to be local.
    return json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]


def _entries(directory: epath.Path) -> list[epath.Path]:
    return list(directory.iterdir()) if directory.exists() else []


def _checksum(tree: Any, notes: dict[str, Any]) -> int:
    # orbax notices a missing file, but not a changed byte.
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    for note in sorted(notes.items()):
        checksum = zlib.crc32(json.dumps(note, sort_keys=True).encode(), checksum)
    return checksum


def brief(error: Exception) -> str:
    """Drops the source locations and the whole spec that tensorstore appends to its messages."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line.partition(" [source locations")[0].partition(" [tensorstore_spec")[0]
