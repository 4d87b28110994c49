"""The plots. A `Lines` maps each curve's name to its rows, one for each shift."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from relpos_jax.metrics.by_shift import Row
from relpos_jax.studies import drawing
from relpos_jax.studies.drawing import colour

Lines = Mapping[str, Sequence[Row]]


def curves(lines: Lines, phenomena: Lines, baseline: float | None) -> Figure:
    """Each measure against the shift, the histogram of best shifts, and accuracy by phenomenon."""
    first = next(iter(lines.values()))[0]
    names = [name for name in ("accuracy", "perplexity", "best_shift_share") if name in first]
    heights = [3.4, 0.9 + 0.25 * len(phenomena)] if phenomena else [3.4]
    figure = Figure((3.9 * len(names), sum(heights)), layout="constrained")
    # Apart, so that the phenomena's long names do not narrow the panels above them.
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    panels = parts[0].subplot_mosaic([names])
    for name in names:
        (_histogram if name == "best_shift_share" else _curve)(panels[name], lines, name)
    if baseline is not None:
        panels["accuracy"].axhline(baseline, color="grey", linestyle=":", label="baseline")
    if len(lines) > 1 or baseline is not None:
        panels[names[0]].legend(fontsize=8)
    if phenomena:
        below = parts[1].subplots()
        _grid(below, phenomena, "accuracy", vmin=0, vmax=1, cmap="RdBu")
        below.set(xlabel="shift", title=f"accuracy of {next(iter(lines))}")
    return figure


def matrix(lines: Lines, name: str) -> Figure:
    columns = max(map(len, lines.values()))
    figure = Figure((3.5 + 0.8 * columns, 1.4 + 0.5 * len(lines)), layout="constrained")
    axes = figure.subplots()
    _grid(axes, lines, name, cmap="Blues")
    axes.set(xlabel="test shift", title=name)
    return figure


def globality(rows: Sequence[Row]) -> Figure:
    """A panel for each layer, with its heads in order of globality and a curve for each shift."""
    figure, panels = drawing.panels(len(rows[0]["layers"]), (2, 1.7), columns=6)
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(rows)))
    for row, shade in zip(rows, shades, strict=True):
        for axes, layer in zip(panels, row["layers"], strict=True):
            axes.plot(sorted(layer["heads"]), ".-", color=shade, label=f"shift {row['shift']}")
            axes.set_title(f"{layer['stack']} layer {layer['layer']}", fontsize=9)
            axes.set_xticks([])
    for axes in panels[1:]:
        axes.sharey(panels[0])
        axes.label_outer()
    panels[0].autoscale(axis="y")
    figure.supxlabel("heads, from local to global", fontsize=10)
    figure.supylabel("globality", fontsize=10)
    drawing.legend(figure, *panels[0].get_legend_handles_labels())
    return figure


def _curve(axes: Axes, lines: Lines, name: str) -> None:
    for index, (title, rows) in enumerate(lines.items()):
        rows = sorted(rows, key=lambda row: row["shift"])
        shifts, values = ([row[key] for row in rows] for key in ("shift", name))
        axes.plot(shifts, values, "o-", color=colour(index), markersize=4, label=title)
        low, high = np.array([row[f"{name}_interval"] or [row[name]] * 2 for row in rows]).T
        axes.vlines(shifts, low, high, color=colour(index), alpha=0.5)
    axes.set(xlabel="shift", ylabel=f"{name}, with its 95% interval")
    if name == "perplexity" and axes.dataLim.ymax > 10 * axes.dataLim.ymin:
        axes.set_yscale("log")
        # The usual labels are mathematics, which `drawing.style` turns off.
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(2, 0.5)))


def _histogram(axes: Axes, lines: Lines, name: str) -> None:
    shifts, width = _shifts(lines), 0.8 / len(lines)
    for index, rows in enumerate(lines.values()):
        places = [shifts.index(row["shift"]) - 0.4 + (index + 0.5) * width for row in rows]
        axes.bar(places, [row[name] for row in rows], width, color=colour(index))
    axes.set_xticks(range(len(shifts)), map(str, shifts), rotation=90 * (len(shifts) > 6))
    axes.set(xlabel="shift with the lowest perplexity", ylabel="share of sentences")


def _grid(axes: Axes, lines: Lines, name: str, **colours: Any) -> None:
    shifts = _shifts(lines)
    values = np.full((len(lines), len(shifts)), np.nan)
    for line, rows in zip(values, lines.values(), strict=True):
        line[[shifts.index(row["shift"]) for row in rows]] = [row[name] for row in rows]
    axes.grid(False)
    image = axes.imshow(values, aspect="auto", **colours)
    for y, x in np.argwhere(np.isfinite(values)):
        ink = "white" if image.to_rgba(values)[y, x, :3].mean() < 0.5 else "black"
        axes.text(x, y, f"{values[y, x]:.2f}", ha="center", va="center", color=ink, fontsize=9)
    axes.set_xticks(range(len(shifts)), map(str, shifts))
    axes.set_yticks(range(len(lines)), list(lines))


def _shifts(lines: Lines) -> list[int]:
    return sorted({row["shift"] for rows in lines.values() for row in rows})
