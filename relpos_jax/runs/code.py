"""The user's code that a run names. It is imported only with the consent of whoever opens it."""

import contextlib
import contextvars
import importlib
import logging
import pkgutil
import runpy
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from relpos_jax.errors import InputError
from relpos_jax.runs import neighbours
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.table import SCHEMES, SOURCES, names_in

logger = logging.getLogger(__name__)

KEY = "scheme_modules"
"""The entry of config.json."""

trusted = contextvars.ContextVar("trust_code", default=False)
"""A command sets it from `--trust_code`."""

allowed = contextvars.ContextVar[Collection[str]]("allowed", default=())
"""The task and the problems that the file of a command's `--config` names."""

_CONSENT = "If you have read it and trust it, give --trust_code, or trust_code=True in Python"

_imported: dict[type[Scheme], dict[str, Any]] = {}
"""What `load` has registered, with the source that the run named."""


@contextlib.contextmanager
def trusting(trust_code: bool) -> Iterator[None]:
    """Adds a function's `trust_code` to any consent that its caller has."""
    token = trusted.set(trust_code or trusted.get())
    try:
        yield
    finally:
        trusted.reset(token)


def of(parts: Iterable[Scheme]) -> dict[str, dict[str, Any]]:
    """Returns where each of the user's schemes was registered, by its name."""
    return {part.name: SOURCES[type(part)] for part in parts if type(part) in SOURCES}


def named_by(config: Mapping[str, Any]) -> list[str]:
    """Returns the names in a config that may have the form `package.module:attribute`."""
    # A task that is named by its class may be the algorithmic one too, or a subclass of it.
    data = config.get("data", {})
    given = (data.get(name) for name in ("problem", "extra_train", "extra_tests"))
    problems = ",".join(text for text in given if isinstance(text, str))
    return [config["task"], *map(str.strip, problems.split(","))]


def may_import(name: str) -> bool:
    """Says whether a run's name for a task or problem is ours, imported already, or trusted."""
    module, is_own, _ = name.partition(":")
    return not is_own or module in sys.modules or name in allowed.get() or trusted.get()


def check(name: str) -> None:
    if not may_import(name):
        raise InputError(
            f"The run names the code {name}, and importing that would execute it. {_CONSENT}. "
            "Or import its module first, or name it in the file of --config."
        )


def resolve(name: str, what: str) -> Any:
    """Imports a task or a problem, given as `package.module:attribute`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import the {what} {name!r}: {error}. Is its module on PYTHONPATH?"
        ) from error


def load(record: Mapping[str, Any], *, with_data: bool = False) -> None:
    """Readies the schemes and the task of a stored config.json, and what generates its data."""
    for name in named_by(record) if with_data else [record["task"]]:
        check(name)
    load_schemes(record["position"], record.get(KEY, {}))


def load_schemes(position: Mapping[str, Any], sources: Mapping[str, Any]) -> None:
    """Sees to it that each name in `position` stands for the scheme that it stood for."""
    for name in names_in(position):
        is_registered = SCHEMES.get(name) in SOURCES
        if name not in sources:
            if is_registered:
                raise InputError(
                    f"The run has the package's scheme {name!r}, but your own has taken that name. "
                    "Rename yours, or open the run in a process of its own."
                )
        elif not is_registered:
            _register(name, sources[name])
        elif (other := _imported.get(SCHEMES[name], sources[name])) != sources[name]:
            raise InputError(
                f"The run's scheme {name!r} is from {sources[name]['file']}, but another run has "
                f"brought that name from {other['file']}. Open it in a process of its own, or if "
                "the two are the same, register the scheme first."
            )


def _register(name: str, source: dict[str, Any]) -> None:
    module, file = source["module"], source["file"]
    if module == "__main__" or not file:
        # Running a main script again could start whatever else it does, such as training.
        raise InputError(
            f"The run's scheme {name!r} is not the package's, and is from a main script, a "
            "notebook or an unknown place. Register it before you open the run: to a command, "
            "give a config file that does as --config FILE."
        )
    if not trusted.get():
        raise InputError(
            f"The run's scheme {name!r} is from {file}, and importing that would execute it. "
            f"{_CONSENT}. Or register the scheme first, as the file of --config may."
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


def _import(module: str | None, file: Path) -> None:
    """A config file has no module name, and is run as a config is."""
    if file.exists():
        neighbours.offer(file.parents[(module or "").count(".") + (file.stem == "__init__")])
    if module is None and file.exists():
        runpy.run_path(str(file))
    else:
        importlib.import_module(module or file.stem)
