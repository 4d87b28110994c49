"""Named data sets: found under `$RELPOS_DATA_DIR`, else downloaded into the user's cache."""

import gzip
import hashlib
import logging
import os
import zipfile
import zlib
from collections.abc import Sequence

import pooch
from etils import epath

from relpos_jax.data.sources import DATA_SETS, Archive, DataSet
from relpos_jax.errors import InputError
from relpos_jax.storage import atomic, paths

logger = logging.getLogger(__name__)


def locate(name: str, files: Sequence[str]) -> list[epath.Path]:
    """Returns where the given files of `DATA_SETS[name]` are, downloading those not yet here.

    A copy under `$RELPOS_DATA_DIR/name` may be gzipped or not. That folder is never written to.
    """
    data_set = DATA_SETS[name]
    root = os.environ.get("RELPOS_DATA_DIR")
    folder = epath.Path(root).expanduser() / name if root else None
    local = {file: _local_copy(folder, file, data_set) for file in files}
    try:
        return [local[file] or _download(name, file) for file in files]
    except (OSError, ValueError, KeyError) as error:  # Network or disk, checksum, archive.
        where = folder or f"$RELPOS_DATA_DIR/{name}"
        wanted = [f"  {where}/{x}  from {data_set.address(x)}" for x in files if not local[x]]
        cause = str(error) if isinstance(error, ValueError) else _root_cause(error)
        raise InputError(
            f"The data set {name} is not on this machine, and downloading it failed: {cause}\n"
            + ("Put" if root else "Set RELPOS_DATA_DIR to a folder, and put")
            + " these files there, gzipped or not:\n"
            + "\n".join(wanted)
        ) from None


def _local_copy(
    folder: epath.Path | None, file: str, data_set: DataSet | Archive
) -> epath.Path | None:
    if folder is None:
        return None
    plain = file.removesuffix(".gz")
    for path in (folder / file, folder / plain, folder / f"{plain}.gz"):
        if paths.exists(path):
            if isinstance(data_set, DataSet) and not _matches(path, data_set.sha256[file]):
                logger.warning(
                    "%s is not byte for byte the published file. If its text differs, scores "
                    "cannot be compared with published ones.",
                    path,
                )
            return path
    return None


def _matches(path: epath.Path, sha256: str) -> bool:
    try:
        content = path.read_bytes()
        if _digest(content) != sha256 and path.suffix == ".gz":
            content = gzip.decompress(content)
        return _digest(content) == sha256
    except (OSError, EOFError, zlib.error):
        return False  # The reader will say what is wrong with it.


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _download(name: str, file: str) -> epath.Path:
    data_set, cache = DATA_SETS[name], paths.cache() / name
    if isinstance(data_set, DataSet):
        return _retrieve(data_set.address(file), data_set.sha256[file], cache / file)
    # `pooch.Unzip` would go on serving a file whose unpacking was cut short.
    with zipfile.ZipFile(_retrieve(data_set.url, data_set.sha256, cache / "all.zip")) as archive:
        content = archive.read(f"{data_set.folder}/{file}")
    if not _matches(cache / file, _digest(content)):
        atomic.write(cache / file, content)
    return cache / file


def _retrieve(url: str, sha256: str, target: epath.Path) -> epath.Path:
    # pooch checks a temporary file and then renames it, and replaces a damaged cached copy.
    return epath.Path(pooch.retrieve(url, f"sha256:{sha256}", target.name, target.parent))


def _root_cause(error: BaseException) -> str:
    """Skips the layers of wrapping that requests and urllib3 put around a socket's error."""
    while error.__context__ is not None:
        error = error.__context__
    return str(error)
