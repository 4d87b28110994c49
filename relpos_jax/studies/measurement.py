"""A measurement's three files: JSON and, beside it, tables and a plot."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from etils import epath
from matplotlib.figure import Figure

from relpos_jax.storage import atomic, versioned


def write(results: dict[str, Any], show: Callable[[], tuple[str, Figure]], output: Path) -> str:
    """Writes the numbers first, so that no fault of `show` can lose them. Returns the tables."""
    versioned.write(output, results)
    # A dollar sign in a name is not mathematics.
    with matplotlib.rc_context({"text.parse_math": False}):
        text, figure = show()
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=90)
    atomic.write(epath.Path(output.with_suffix(".png")), image.getvalue())
    atomic.write(epath.Path(output.with_suffix(".md")), f"{text}\n".encode())
    return text
