"""Lets a config, or a scheme's file, import the files that lie beside it."""

import sys
from pathlib import Path

_folders: list[str] = []


def offer(folder: Path) -> None:
    """Makes the modules in `folder` importable. They come after all installed ones."""
    for other in set(_folders) - {str(folder)}:
        # Another config's neighbours must not stand in for those of this one.
        for file in Path(other).glob("*.py"):
            loaded = getattr(sys.modules.get(file.stem), "__file__", None)
            if loaded == str(file) and (folder / file.name).exists():
                del sys.modules[file.stem]
    if str(folder) in _folders or str(folder) not in sys.path:
        _folders[:] = dict.fromkeys([str(folder), *_folders])
        sys.path[:] = [x for x in sys.path if x not in _folders] + _folders
