"""WMT14 as tensorflow-datasets (TFDS) stores it: prepared once, then read in ranges of pairs."""

import hashlib
import logging
import os
from typing import Any

from etils import epath

from relpos_jax.data import text
from relpos_jax.data.parallel import Pairs
from relpos_jax.errors import InputError, checks
from relpos_jax.storage import atomic, paths

logger = logging.getLogger(__name__)

_LANGUAGES = ("de", "fr")
_VERSION = "1.0.0"
_FILE_FORMAT = "array_record"  # TFDS's default format can be read only by TensorFlow, and in order.


class Split:
    """The pairs of "train", "validation" (newstest2013) or "test" (newstest2014).

    TFDS stores pairs in the order of a hash, so any range of them is a random sample.
    """

    def __init__(self, source: str, target: str, name: str) -> None:
        if not any({source, target} == {"en", language} for language in _LANGUAGES):
            raise InputError(
                f"data.source and data.target are {source!r} and {target!r}. "
                f"WMT14 needs en and one of {', '.join(_LANGUAGES)}."
            )
        self._sides, self._name = (source, target), name
        checks.installed("WMT14", "wmt", "tensorflow_datasets", "importlib_resources")
        self._folder = _locate(target if source == "en" else source)
        self._builder = _open(self._folder)

    def __len__(self) -> int:
        return self._builder.info.splits[self._name].num_examples

    def read(self, start: int, stop: int) -> Pairs:
        """Returns the pairs from `start` up to `stop`, or up to the last if there are fewer."""
        from tensorflow_datasets.proto import tf_example_pb2

        sides: dict[str, list[str]] = {side: [] for side in self._sides}
        for record in self._records(start, min(stop, len(self))):
            # TFDS's own decoding goes through NumPy, and would hold up an accelerator.
            features = tf_example_pb2.Example.FromString(record).features.feature
            for side, lines in sides.items():
                lines.append(text.clean(features[side].bytes_list.value[0].decode()))
        sources, targets = sides.values()
        source_name, target_name = (f"{self._folder} ({self._name}, {side})" for side in sides)
        numbers = range(start + 1, start + 1 + len(sources))
        return Pairs.normalised(sources, targets, source_name, target_name, numbers)

    def _records(self, start: int, stop: int) -> list[bytes]:
        import tensorflow_datasets as tfds

        # An open file keeps an index of all its records, so open only those of this range.
        source = self._builder.as_data_source(
            f"{self._name}[{start}:{stop}]",
            deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES,
        )
        try:
            return source.__getitems__(range(stop - start))
        except (RuntimeError, IndexError) as error:
            raise _damaged(self._folder, str(error)) from None


def prepare(language: str, root: epath.PathLike | None = None) -> epath.Path:
    """Downloads and stores a language's pairs with English, unless they are in `root` already.

    Returns their folder. `root` is by default the user's cache.
    """
    checks.installed("WMT14", "prepare", "tensorflow_datasets", "importlib_resources")
    root = epath.Path(root).expanduser() if root else paths.cache()
    if paths.is_remote(root):
        raise InputError(
            f"--data_dir is the URL {root}. Prepare the data in a local folder, and copy its "
            "wmt14_translate there."
        )
    folder = _folder(root, language)
    if not folder.exists():
        # TFDS unpacks archives and sorts large splits with it.
        checks.installed("WMT14", "prepare", "tensorflow")
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError
        from tensorflow_datasets.translate.wmt14 import Wmt14Translate

        try:
            builder = Wmt14Translate(
                config=f"{language}-en", version=_VERSION, data_dir=root, file_format=_FILE_FORMAT
            )
            options = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=options)
        except (OSError, tfds.download.DownloadError, NonMatchingChecksumError) as error:
            raise InputError(
                f"Preparing WMT14 failed: {error}\nRun the command again, which keeps finished "
                f"downloads, or fetch the archive yourself into {root}/downloads/manual."
            ) from None
    _open(folder)
    return folder


def _folder(root: epath.Path, language: str) -> epath.Path:
    return root / "wmt14_translate" / f"{language}-en" / _VERSION


def _locate(language: str) -> epath.Path:
    given = os.environ.get("RELPOS_DATA_DIR")
    roots = [epath.Path(given).expanduser(), paths.cache()] if given else [paths.cache()]
    for root in roots:
        if paths.exists(folder := _folder(root, language)):
            return _local_copy(folder) if paths.is_remote(folder) else folder
    raise InputError(
        f"WMT14 {language}-en is not in {' or '.join(map(str, roots))}. Run `relpos prepare_wmt "
        f"--language {language}` once, or set RELPOS_DATA_DIR to the folder that holds "
        "wmt14_translate."
    )


def _local_copy(folder: epath.Path) -> epath.Path:
    """Copies remote files into the cache once, where training would fetch them every epoch."""
    with paths.reading(info := folder / "dataset_info.json"):
        identity, files = os.fspath(folder).encode() + info.read_bytes(), list(folder.iterdir())
    with paths.in_cache("wmt14_copies", hashlib.sha256(identity).hexdigest()[:16]) as copy:
        # A placeholder for the folder is listed as the folder itself.
        if wanted := [f for f in files if f != folder and not (copy / f.name).exists()]:
            logger.info("Copying %d files from %s to %s.", len(wanted), folder, copy)
        for file in wanted:
            with paths.reading(file):
                content = file.read_bytes()
            atomic.write(copy / file.name, content)
    return copy


def _open(folder: epath.Path) -> Any:
    """Returns TFDS's reader for a folder that has all its files, in the format that we read."""
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder_from_directory(folder)
    except Exception as error:  # JSON, protobuf and TFDS each raise their own.
        raise _damaged(folder, str(error)) from None
    if builder.info.file_format != tfds.core.FileFormat(_FILE_FORMAT):
        raise InputError(
            f"{folder} is not in the {_FILE_FORMAT} format. Run `relpos prepare_wmt` with another "
            "--data_dir, and set RELPOS_DATA_DIR to that."
        )
    expected = {name for split in builder.info.splits.values() for name in split.filenames}
    if missing := expected - {path.name for path in folder.iterdir()}:
        raise _damaged(folder, f"{min(missing)} is missing")
    return builder


def _damaged(folder: epath.Path, cause: str) -> InputError:
    first_line = cause.strip().partition("\n")[0]
    return InputError(
        f"Cannot read {folder}: {first_line}\n"
        "Copy it again, or delete it and run `relpos prepare_wmt`."
    )
