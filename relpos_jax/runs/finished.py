"""What makes a run's folder a finished model: its results, and the vocabulary of its weights."""

import hashlib
import logging
from collections.abc import Iterable
from typing import Any

from etils import epath

from relpos_jax.errors import InputError
from relpos_jax.storage import remote, versioned

logger = logging.getLogger(__name__)

RECORD, RESULTS = "config.json", "results.json"

PREVIOUS = "previous_model"
"""While a finished run is trained further, this folder in it is a copy of the run as it was."""

DIVERGED = "diverged"
"""An entry of config.json: the error, if the run's last start ended in a `DivergenceError`."""

_REBUILD = "Delete it and train again, which rebuilds it from the checkpoints."


def serving(folder: epath.Path) -> epath.Path:
    """Returns the folder that holds the run's latest finished model, or else `folder`."""
    if (folder / RESULTS).exists() or not (folder / PREVIOUS / RESULTS).exists():
        return folder
    logger.warning(
        "warning: the run in %s is being continued, so this is the model that it had before.",
        folder,
    )
    return folder / PREVIOUS


def record(folder: epath.Path) -> dict[str, Any]:
    """Returns the contents of config.json."""
    if not (folder / RECORD).exists():
        raise InputError(f"{folder} is not a run's folder: it has no {RECORD}.")
    return versioned.read(folder / RECORD)


def results(folder: epath.Path) -> dict[str, Any]:
    """Returns the contents of results.json, if the run has finished and they are whole."""
    if not (folder / RESULTS).exists():
        raise InputError(f"The run in {folder} has not finished. Train again to resume it.")
    stored = record(folder)
    needed = ["steps", "selected", *stored.get("scores", [])] if "prepared" in stored else []
    values = versioned.read(folder / RESULTS, remedy=_REBUILD)
    if missing := [name for name in needed if name not in values]:
        raise InputError(f"{folder / RESULTS} is damaged: it lacks {missing[0]}. {_REBUILD}")
    return values


def state(folder: epath.Path) -> str:
    """Returns "new", "started", "diverged", "finished" or "damaged"."""
    try:
        if (folder / RESULTS).exists():
            results(folder)
            return "finished"
        if (folder / RECORD).exists() and DIVERGED in record(folder):
            return "diverged"
    except InputError:
        return "damaged"
    return "started" if folder.exists() else "new"


def digests(folder: epath.Path, names: Iterable[str]) -> dict[str, str]:
    """Hashes those of the named files that exist, and all files in the named folders."""
    files = (file for name in names for file in remote.files(folder / name))
    return {
        "/".join(file.parts[len(folder.parts) :]): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
    }


def check_vocabulary(folder: epath.Path, stored: dict[str, Any]) -> None:
    """Refuses a vocabulary other than the one that the weights were trained with."""
    recorded = stored.get("vocabulary_sha256", {})
    found = digests(folder, recorded)
    for name, digest in recorded.items():
        if found.get(name) != digest:
            raise InputError(
                f"{folder / name} is missing or damaged: it is not the file that the run's weights "
                "were trained with. Restore it from a copy."
            )
