"""What the report adds for length generalisation: seen lengths, and accuracy by length."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from relpos_jax.studies.figures import colour
from relpos_jax.studies.outcomes import Arm, Outcome
from relpos_jax.tasks.algorithmic.task import LEARNT

Groups = Mapping[str, list[Arm]]

METHOD = f"""\
In a study of length, a run under {LEARNT:.0%} at seen lengths is flagged, and still counts in its
row's means."""

_COLUMNS = 3
_SEEN_RANGE = "0.9"


def studied(groups: Groups) -> Groups:
    """The groups that have a finished run of an algorithmic task."""
    return {name: arms for name, arms in groups.items() if any(map(_scored, arms))}


def falls_short(run: Outcome) -> bool:
    return bool(run.results.get("seen_accuracy", 1) < LEARNT)


def figure(groups: Groups) -> Figure:
    """Accuracy against length, with a panel for each group."""
    columns = min(len(groups), _COLUMNS)
    rows = math.ceil(len(groups) / columns)
    whole = Figure((2.2 + 3.6 * columns, 0.4 + 2.8 * rows), layout="constrained")
    names = dict.fromkeys(arm.variant.name for arms in groups.values() for arm in arms)
    colours = {name: colour(row) for row, name in enumerate(names)}
    for index, (group, arms) in enumerate(groups.items(), 1):
        axes = whole.add_subplot(rows, columns, index, title=group)
        _panel(axes, list(filter(_scored, arms)), colours)
    legend = {name: Line2D([], [], color=shade) for name, shade in colours.items()}
    legend[f"a seed is under {LEARNT:.0%}\nat seen lengths"] = Line2D([], [], color="k", ls="--")
    handles = [*legend.values(), Patch(color=_SEEN_RANGE)]
    whole.legend(handles, [*legend, "training lengths"], loc="outside right center", frameon=False)
    whole.supylabel("exact match: each seed and the mean", fontsize="medium")
    return whole


def _panel(axes: Axes, arms: list[Arm], colours: Mapping[str, str]) -> None:
    for arm in arms:
        by_seed = [run.results["accuracy_by_length"] for run in arm.finished]
        lengths = sorted(map(int, by_seed[0]))
        accuracies = np.array([[seed[str(length)] for seed in by_seed] for length in lengths])
        style = "--" if any(map(falls_short, arm.finished)) else "-"
        shade = colours[arm.variant.name]
        axes.plot(lengths, accuracies.mean(1), style, color=shade, label=arm.variant.name)
        axes.plot(lengths, accuracies, ".", color=shade, ms=4, alpha=0.5)
    settings = arms[0].finished[0].settings
    first, last = settings["data.min_length"], settings["data.train_length"]
    axes.axvspan(first - 0.5, last + 0.5, color=_SEEN_RANGE, zorder=0)
    axes.set(xlabel="length", xlim=(first - 0.5, None), ylim=(-0.03, 1.03))
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)


def _scored(arm: Arm) -> bool:
    return bool(arm.values("unseen_accuracy"))
