"""The commands, configs and standings that come with the package."""

from pathlib import Path


def folder(name: str) -> Path:
    """The wheel has these folders inside the package, and a checkout has them beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def files(kind: str) -> dict[str, Path]:
    """Returns the Python files of `"experiments"` or `"configs"` by name, as in `sweeps/length`."""
    return {
        file.relative_to(folder(kind)).with_suffix("").as_posix(): file
        for file in sorted(folder(kind).rglob("[!_]*.py"))
    }
