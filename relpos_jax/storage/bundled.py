"""The commands and configs that come with the package."""

from pathlib import Path


def files(kind: str) -> dict[str, Path]:
    """Returns the Python files of `"experiments"` or `"configs"` by name, as in `sweeps/length`."""
    package = Path(__file__).parents[1]
    # The wheel has these folders inside the package, and a checkout has them beside it.
    folder = package / kind if (package / kind).is_dir() else package.parent / kind
    return {
        file.relative_to(folder).with_suffix("").as_posix(): file
        for file in sorted(folder.rglob("[!_]*.py"))
    }
