"""What the studies' figures share."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DPI = 90

_COLOURS = (*(f"C{index}" for index in range(10)), "black", "gold", "navy", "lime")


def plain_text() -> AbstractContextManager[None]:
    """Draw and save under this, since a dollar sign in a name is not mathematics."""
    return matplotlib.rc_context({"text.parse_math": False})


def colour(row: int) -> str:
    return _COLOURS[row % len(_COLOURS)]


def panels(count: int, size: tuple[float, float], columns: int = 3) -> tuple[Figure, list[Axes]]:
    """Returns a figure with `count` panels of `size` inches, and room for labels and a legend."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((2 + size[0] * columns, 0.7 + size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def legend(figure: Figure, handles: Iterable[Any], labels: Iterable[str]) -> None:
    figure.legend(handles, labels, loc="outside right center", frameon=False)
