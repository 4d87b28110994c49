"""Paths on this machine or in cloud storage, whose failures become short messages."""

import contextlib
import errno
import os
from collections.abc import Iterator

import filelock
import platformdirs
from etils import epath

from relpos_jax.errors import InputError


def cache() -> epath.Path:
    """Returns our folder in the user's cache."""
    return epath.Path(platformdirs.user_cache_dir("relpos_jax"))


@contextlib.contextmanager
def in_cache(folder: str, name: str) -> Iterator[epath.Path]:
    """Gives a path in the cache to one process at a time, which may then fill it."""
    path = cache() / folder / name
    try:
        with filelock.FileLock(f"{path}.lock"):
            yield path
    except OSError as error:
        raise InputError(
            f"Cannot write to {path.parent}: {error.strerror}. "
            "Make room there, or set XDG_CACHE_HOME to another folder."
        ) from None


def is_remote(path: epath.PathLike) -> bool:
    """Says whether `path` is a URL, such as a `gs://` one."""
    return "://" in os.fspath(path)


def resolved(path: epath.PathLike) -> epath.Path:
    """Returns a local path as an absolute one without links, and a remote one as it is."""
    return epath.Path(path if is_remote(path) else os.path.realpath(os.path.expanduser(path)))


def is_full(error: BaseException) -> bool:
    """Says whether a write has failed for a full disk, a quota or a limit on a file's size."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def exists(path: epath.Path) -> bool:
    """Raises `InputError` if the place cannot be asked."""
    with reading(path):
        return path.exists()


@contextlib.contextmanager
def reading(path: epath.Path) -> Iterator[None]:
    """Turns a failure to reach `path` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except Exception as error:
        if is_remote(path):  # gcsfs, aiohttp and google-auth each raise their own kinds.
            raise InputError(
                f"{path} cannot be read: {error}\nCheck the network, and this machine's access."
            ) from None
        if isinstance(error, OSError):
            raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
        raise


def locate(workdir: epath.PathLike) -> epath.Path:
    """Returns the path of a local folder, or of one in Google Cloud Storage."""
    text = os.fspath(workdir)
    if not text.startswith("gs://") and (is_remote(text) or text.startswith("gs:")):
        raise InputError(
            f"The workdir {text} is a URL that cannot be used. Give a local folder, or "
            "gs://BUCKET/FOLDER."
        )
    return epath.Path(text).expanduser()
