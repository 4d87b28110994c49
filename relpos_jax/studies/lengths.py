"""What the report adds for length generalisation: seen lengths, and accuracy by length."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from relpos_jax.metrics.tables import plain
from relpos_jax.studies import drawing
from relpos_jax.studies.outcomes import Arm, Outcome
from relpos_jax.tasks.algorithmic.task import LEARNT

Groups = Mapping[str, list[Arm]]

METHOD = f"""\
In a study of length, a run under {LEARNT:.0%} at seen lengths is flagged, and still counts in its
row's means."""

_SEEN_RANGE = "0.9"


def studied(groups: Groups) -> Groups:
    """The groups that have a finished run of an algorithmic task."""
    return {name: arms for name, arms in groups.items() if any(map(_scored, arms))}


def falls_short(run: Outcome) -> bool:
    return bool(run.results.get("seen_accuracy", 1) < LEARNT)


def tables(arms: list[Arm]) -> dict[str, list[dict[str, str]]]:
    """By title, each seed's exact match by unseen length, given chosen lengths or extra tests."""
    arms = list(filter(_scored, arms))
    runs = [run for arm in arms for run in arm.finished]
    if not any(run.settings["data.test_lengths"] or "extra_tests" in run.results for run in runs):
        return {}
    found: dict[str, list[dict[str, str]]] = {}
    for arm in arms:
        by_seed = [_unseen_by_problem(run) for run in arm.finished]
        for problem, lengths in by_seed[0].items():
            row = {"variant": plain(arm.variant.name)}
            row["seeds"] = ", ".join(run.seed for run in arm.finished)
            for length in lengths:
                percents = [100 * seed[problem][length] for seed in by_seed]
                each = ", ".join(f"{x:.4g}" for x in percents)
                row[f"length {length}"] = f"{np.median(percents):.4g} ({each})"
            title = f"Exact match on {problem} in percent: the median (and each seed)"
            found.setdefault(title, []).append(row)
    return found


def _unseen_by_problem(run: Outcome) -> dict[str, dict[str, float]]:
    by_length, longest = run.results["accuracy_by_length"], run.settings["data.train_length"]
    unseen = {length: x for length, x in by_length.items() if int(length) > longest}
    return {run.settings["data.problem"]: unseen, **run.results.get("extra_tests", {})}


def figure(groups: Groups) -> Figure:
    """Accuracy against length, with a panel for each group."""
    whole, panels = drawing.panels(len(groups), (3.6, 2.7))
    names = dict.fromkeys(arm.variant.name for arms in groups.values() for arm in arms)
    colours = {name: drawing.colour(row) for row, name in enumerate(names)}
    for axes, (group, arms) in zip(panels, groups.items(), strict=True):
        axes.set_title(group)
        _panel(axes, list(filter(_scored, arms)), colours)
    legend = {name: Line2D([], [], color=shade) for name, shade in colours.items()}
    legend[f"a seed is under {LEARNT:.0%}\nat seen lengths"] = Line2D([], [], color="k", ls="--")
    handles = [*legend.values(), Patch(color=_SEEN_RANGE)]
    drawing.legend(whole, handles, [*legend, "training lengths"])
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
    if settings["data.test_lengths"]:
        axes.set(xscale="log", xlim=(first - 0.5, 1.2 * max(settings["data.test_lengths"])))
    else:
        axes.locator_params(axis="x", integer=True)


def _scored(arm: Arm) -> bool:
    return bool(arm.values("unseen_accuracy"))
