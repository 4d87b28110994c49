"""Lets a config, or a scheme's file, import the files that lie beside it."""

import sys
from pathlib import Path

from relpos_jax.errors import InputError

_folders: list[str] = []


def offer(folder: Path) -> None:
    """Makes the modules in `folder` importable. They come after all installed ones."""
    for file in folder.glob("*.py"):
        loaded = Path(getattr(sys.modules.get(file.stem), "__file__", None) or file)
        if loaded != file and str(loaded.parent) in _folders:
            raise InputError(
                f"This process has imported {loaded}, which would stand in for {file}. Rename one, "
                "or use a process for each."
            )
    if str(folder) in _folders or str(folder) not in sys.path:
        _folders[:] = dict.fromkeys([str(folder), *_folders])
        sys.path[:] = [x for x in sys.path if x not in _folders] + _folders
