"""A measurement's three files: JSON and, beside it, tables and a plot."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from relpos_jax.storage import versioned
from relpos_jax.studies import drawing


def write(results: dict[str, Any], show: Callable[[], tuple[str, Figure]], output: Path) -> str:
    """Writes the numbers first, so that no fault of `show` can lose them. Returns the tables."""
    versioned.write(output, results)
    with drawing.plain_text():
        text, figure = show()
        figure.savefig(output.with_suffix(".png"), dpi=drawing.DPI)
    output.with_suffix(".md").write_text(f"{text}\n", encoding="utf-8")
    return text
