"""JSON files that say which format they are in. `read` is the one way to open them."""

import json
from collections.abc import Callable
from typing import Any

from etils import epath

from relpos_jax.errors import InputError
from relpos_jax.storage import atomic, migrations

VERSION = len(migrations.STEPS) + 1


def write(path: epath.PathLike, values: dict[str, Any]) -> None:
    """Writes `values`, which may hold NumPy numbers."""
    content = {"format_version": VERSION, **values}
    text = json.dumps(content, indent=2, default=lambda numbers: numbers.tolist())
    atomic.write(epath.Path(path), f"{text}\n".encode())


def read(
    path: epath.PathLike,
    parse: Callable[[dict[str, Any]], Any] = dict,
    remedy: str = "Check the path, or restore it from a copy.",
) -> Any:
    """Returns what `parse` makes of the file's values, in today's format."""

    def beside(name: str) -> dict[str, Any]:
        other = epath.Path(path).parent / name
        return json.loads(other.read_bytes()) if other.exists() else {}

    try:
        values = json.loads(epath.Path(path).read_bytes())
        if (version := migrations.version(values)) in range(1, VERSION + 1):
            return parse(migrations.migrated(values, beside))
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is missing or damaged. {remedy}") from error
    if version is None:
        raise InputError(f"{path} was not written by relpos_jax. {remedy}")
    raise InputError(
        f"{path} has format version {version}, but this release reads versions up to {VERSION}. "
        "Upgrade relpos-jax."
    )
