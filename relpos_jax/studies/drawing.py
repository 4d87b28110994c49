"""What the studies' figures share, and the three files of a measurement."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from relpos_jax.storage import versioned

_COLOURS = (*(f"C{index}" for index in range(10)), "black", "gold", "navy", "lime")
_STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a name is not mathematics.
    "axes.grid": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "savefig.dpi": 90,
}


def style() -> Any:
    """Draw and save under this context, or in a function that it decorates."""
    return matplotlib.rc_context(_STYLE)


def write(results: dict[str, Any], show: Callable[[], tuple[str, Figure]], output: Path) -> str:
    """Writes `output` and, beside it, the tables and the plot of `show`. Returns the tables."""
    versioned.write(output, results)  # First, so that no fault of `show` can lose the numbers.
    with style():
        text, figure = show()
        figure.savefig(output.with_suffix(".png"))
    output.with_suffix(".md").write_text(f"{text}\n", encoding="utf-8")
    return text


def colour(row: int) -> str:
    return _COLOURS[row % len(_COLOURS)]


def panels(count: int, size: tuple[float, float], columns: int = 3) -> tuple[Figure, list[Axes]]:
    """Returns a figure with `count` panels of `size` inches, and room for labels and a legend."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((2 + size[0] * columns, 0.7 + size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def legend(figure: Figure, handles: Iterable[Any], labels: Iterable[str]) -> None:
    figure.legend(handles, labels, loc="outside right center")
