"""The modules that define a user's schemes: a run names them, and opening it imports them."""

import importlib
import logging
import re
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from relpos_jax.errors import InputError
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.table import LATER, SCHEMES, SOURCES
from relpos_jax.storage import neighbours

logger = logging.getLogger(__name__)

KEY = "scheme_modules"
"""The entry of config.json."""

_imported: dict[type[Scheme], dict[str, Any]] = {}
"""What `load` has registered, with the source that the run named."""


def of(parts: Iterable[Scheme]) -> dict[str, dict[str, Any]]:
    """Returns where each of the user's schemes was registered, by its name."""
    return {part.name: SOURCES[type(part)] for part in parts if type(part) in SOURCES}


def load(record: Mapping[str, Any]) -> None:
    """Registers the schemes that a stored record names, unless the user has done so."""
    _check_shared_names(record)
    for name, source in record.get(KEY, {}).items():
        if SCHEMES.get(name) in SOURCES:
            if (other := _imported.get(SCHEMES[name], source)) != source:
                raise InputError(
                    f"The run's scheme {name!r} is from {source['file']}, but another run has "
                    f"brought that name from {other['file']}. Open it in a process of its own, "
                    "or if the two are the same, register the scheme first."
                )
            continue
        module, file = source["module"], source["file"]
        if module == "__main__":
            # Running it again could start whatever else it does, such as training.
            raise InputError(
                f"The run's scheme {name!r} was defined in a main script or notebook "
                f"({file or 'with no file'}). Register it before you open the run. To open it "
                "in any command, move it to a module, and train with that once more."
            )
        logger.info("Importing %s for the run's scheme %r.", module or file, name)
        try:
            _import(module, Path(file))
        except ImportError as error:
            raise InputError(
                f"The run's scheme {name!r} came from {file}, which cannot be imported: {error}. "
                "Restore that file, or put its folder on PYTHONPATH."
            ) from error
        if SCHEMES.get(name) not in SOURCES:
            raise InputError(
                f"Importing {module or file} does not register the run's scheme {name!r}. "
                "Register it at the top level of that file."
            )
        _imported[SCHEMES[name]] = source


def _check_shared_names(record: Mapping[str, Any]) -> None:
    """Some names stand for the package's scheme in one run, and for a user's in another."""
    position = record.get("position", {})
    used = re.findall(r"\w+", f"{position.get('scheme')} {position.get('decoder_scheme')}")
    is_of_release_1 = "decoder_scheme" not in position
    for name in LATER.keys() & used:
        is_ours = SCHEMES[name] is LATER[name]
        if is_of_release_1 and is_ours:
            raise InputError(
                f"The run's scheme {name!r} is your own, and older than the package's of that "
                "name. Register it before you open the run."
            )
        if not is_ours and KEY in record and name not in record[KEY]:
            raise InputError(
                f"The run has the package's scheme {name!r}, but your own has taken that name. "
                "Rename yours, or open the run in a process of its own."
            )


def _import(module: str | None, file: Path) -> None:
    """A config file has no module name, and is run as a config is."""
    if file.exists():
        neighbours.offer(file.parents[(module or "").count(".") + (file.stem == "__init__")])
    if module is None and file.exists():
        runpy.run_path(str(file))
    else:
        importlib.import_module(module or file.stem)
