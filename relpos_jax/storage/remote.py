"""Run folders in Google Cloud Storage, where an object appears whole but a folder does not.

Nothing there can be appended to, locked or renamed in one move. So tasks, logs and orbax work on
local files, and this module copies those.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils import epath
from etils.epath.backend import fsspec_backend

from relpos_jax.errors import InputError, RunError
from relpos_jax.storage import paths

# orbax's mark of a whole checkpoint. It arrives last and leaves first.
MARK = "commit_success.txt"
_ADVICE = (
    "Check that the place exists, and that this machine may use it "
    "(gcloud auth application-default login), then run the same command again."
)


def connect(path: epath.Path) -> None:
    """Readies `path`, if it is remote. Raises `InputError` if it cannot be read."""
    if paths.is_remote(path):
        with failing_as(InputError, "read", path):
            # gcsfs would keep each listing for ever, and so miss what other machines write.
            listings = fsspec_backend.fs(path).dircache
            listings.use_listings_cache = False
            listings.clear()
            path.exists()


def files(path: epath.Path) -> Iterator[epath.Path]:
    """Yields `path` if it is a file, or else all the files below it."""
    if path.is_dir():
        for inner in sorted(path.iterdir()):
            if inner != path:  # a folder's placeholder lists itself
                yield from files(inner)
    elif path.exists():
        yield path


def copy(source: epath.Path, target: epath.Path) -> None:
    """Copies a file or folder, if it exists, and a checkpoint's mark last. Either may be remote."""
    with contextlib.ExitStack() as stack:
        if is_upload := paths.is_remote(target):
            stack.enter_context(failing_as(RunError, "write to", target))
        elif paths.is_remote(source):  # A `RunError` would pass for damage.
            stack.enter_context(failing_as(InputError, "read", source))
        for file in sorted(files(source), key=lambda file: file.name == MARK):
            twin = target.joinpath(*file.parts[len(source.parts) :])
            if is_upload:
                to_the_end(file.copy, twin, overwrite=True)
            else:
                twin.parent.mkdir(parents=True, exist_ok=True)
                file.copy(twin, overwrite=True)


@contextlib.contextmanager
def local(path: epath.Path) -> Iterator[epath.Path]:
    """Gives `path` as an absolute one, or a temporary copy of it if it is remote."""
    if not paths.is_remote(path):
        yield path.resolve()
        return
    with tempfile.TemporaryDirectory() as folder:
        copy(path, twin := epath.Path(folder) / path.name)
        yield twin


def to_the_end(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Calls in a thread, which no signal unwinds: closing an upload stores the part it has."""
    with ThreadPoolExecutor(1, "upload") as thread:
        thread.submit(function, *args, **kwargs).result()


@contextlib.contextmanager
def failing_as(kind: type[Exception], verb: str, path: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # gcsfs, aiohttp and google-auth raise many kinds
        raise kind(f"Cannot {verb} {path}: {type(error).__name__}: {error}\n{_ADVICE}") from error
