"""A command's output, which spares runs and inputs, and replaces an earlier one only once whole."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
from etils import epath

from relpos_jax.errors import InputError, RunError
from relpos_jax.storage import paths, remote

logger = logging.getLogger(__name__)

Inputs = Iterable[epath.PathLike | None]

_ELSEWHERE = "Give another place for the output."


@contextlib.contextmanager
def replacing(folder: epath.PathLike, names: Sequence[str], inputs: Inputs = ()) -> Iterator[Path]:
    """Gives a local folder for drafts, which move into `folder` if the block ends normally.

    `names` are those of the drafts, as far as they are known, with the main one first. They are
    checked at once, so that a mistake costs no work.
    """
    targets = [paths.locate(folder) / name for name in names]
    main = targets[0]
    remote.connect(main)
    _check(targets, [paths.resolved(path) for path in inputs if path])
    with _holding(main) as drafts:
        try:
            yield drafts
        except BaseException as error:
            if (drafts / main.name).is_file() and not paths.is_full(error):
                logger.warning("What has been measured so far is in %s.", drafts / main.name)
                raise
            shutil.rmtree(drafts)
            if paths.is_full(error):
                raise RunError(
                    f"Cannot write {main}: {error}. Nothing was replaced. Make room on the disk, "
                    "then run the command again."
                ) from None
            raise
        with _writing(main):
            remote.to_the_end(_publish, drafts, main)
            shutil.rmtree(workplace(main))


@contextlib.contextmanager
def replacing_json(
    output: epath.PathLike, beside: Sequence[str] = (), inputs: Inputs = ()
) -> Iterator[Path]:
    """`replacing` for one JSON file, and those with the suffixes `beside`. Gives its draft."""
    path = paths.locate(output)
    if path.suffix != ".json":
        raise InputError(f"--output is {path}. Give the name of a file that ends in .json.")
    names = [path.with_suffix(suffix).name for suffix in (".json", *beside)]
    with replacing(path.parent, names, inputs) as drafts:
        yield drafts / path.name


def workplace(output: epath.PathLike) -> Path:
    """Returns the local folder for an output's working files, which lasts until it is replaced."""
    if paths.is_remote(path := paths.locate(output)):
        return Path(paths.cache(), "outputs", hashlib.sha256(os.fsencode(path)).hexdigest()[:16])
    return Path(path.with_name(f".{path.name}.work"))  # On its disk, a move is only a renaming.


def check_outside_runs(path: epath.PathLike) -> None:
    """Refuses a path in a run's folder, or among a sweep's records."""
    for folder in (place := paths.resolved(path), *place.parents):
        if os.fspath(folder).rstrip("/") == "gs:":
            return
        # A config.json alone may be the user's copy, to train from.
        signs = (folder / name for name in ("results.json", "checkpoints", "params", ".lock"))
        if "task" in _ours(folder / "config.json") and any(sign.exists() for sign in signs):
            raise InputError(f"{folder} is a run's folder, which is left as it is. {_ELSEWHERE}")
        if folder.name == "sweeps" and any("variants" in _ours(x) for x in folder.glob("*.json")):
            raise InputError(f"{folder} holds the records of sweeps. {_ELSEWHERE}")


def _check(targets: Sequence[epath.Path], inputs: Sequence[epath.Path]) -> None:
    for target in targets:
        with _writing(target):
            check_outside_runs(target)
            for given in inputs:
                if paths.resolved(target) in (given, *given.parents):
                    raise InputError(f"{target} would overwrite the input {given}. {_ELSEWHERE}")
            if target.suffix == ".json" and not _is_replaceable(target):
                raise InputError(
                    f"{target} exists, and is not an earlier output of relpos. Delete it, or give "
                    "another place for the output."
                )


def _is_replaceable(path: epath.Path) -> bool:
    """Other JSON may be an input: a table behind a prefix, a model's file, or a copied config."""
    if not path.exists() or not path.stat().length:
        return True
    values = _ours(path)
    return bool(values) and "position" not in values


def _ours(path: epath.Path) -> dict[str, Any]:
    """Returns the contents of a JSON file that this package has written, and else nothing."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(values := json.loads(path.read_bytes()), dict) and "format_version" in values:
            return values
    return {}


@contextlib.contextmanager
def _holding(main: epath.Path) -> Iterator[Path]:
    """Keeps other commands from an output, and gives an empty folder for its drafts."""
    work = workplace(main)
    lock = filelock.FileLock(work / "lock", blocking=False)
    with _writing(main):
        work.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another command is writing {main}. Wait for it, or write to another place."
            ) from None
    try:
        with _writing(main):
            shutil.rmtree(drafts := work / "drafts", ignore_errors=True)
            drafts.mkdir()
        yield drafts
    finally:
        with contextlib.suppress(OSError):
            if os.listdir(work) == ["lock"]:
                shutil.rmtree(work)
        lock.release()


def _publish(drafts: Path, main: epath.Path) -> None:
    """The main file goes last, so that whoever finds it new finds the others new too."""
    files = list(remote.files(epath.Path(drafts)))
    targets = {file: main.parent / file.relative_to(drafts) for file in files}
    files.sort(key=lambda file: targets[file] == main)
    if paths.is_remote(main):
        for file in files:
            remote.copy(file, targets[file])
        return
    for file in files:  # Whatever can fail comes before the first replacement.
        targets[file].parent.mkdir(parents=True, exist_ok=True)
        if targets[file].is_dir():
            raise InputError(f"{targets[file]} is a folder. {_ELSEWHERE}")
        with open(file, "ab") as written:
            os.fsync(written.fileno())
    for file in files:
        shutil.move(file, targets[file])


@contextlib.contextmanager
def _writing(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. {_ELSEWHERE}"
        ) from None
