"""What the report adds for tuned variants. Of a trial it knows the validation score alone."""

import collections

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from relpos_jax.metrics.tables import plain
from relpos_jax.studies import drawing
from relpos_jax.studies.outcomes import Arm
from relpos_jax.sweeps.tuning import Choice, Trial, is_number, label

METHOD = """\
A tuned variant's trials have one seed, which is none of the final ones. The best validation score
chooses the settings, and of equal scores the one with the lower validation loss. The final seeds
then train afresh. The intervals cover those seeds, and not the luck of the choice."""

_RATE = "optimizer.learning_rate"


def tables(arms: list[Arm]) -> dict[str, list[dict[str, str]]]:
    """By title, each trial's settings and score."""
    found = collections.defaultdict(list)
    for name, choice in _choices(arms).items():
        rule = f", chosen by the {choice.best} {_measure(choice)}" if choice.best else ""
        for trial in choice.trials:
            score = trial.state if trial.score is None else f"{trial.score:.5g}"
            row = {"variant": plain(name), "settings": plain(label(trial.settings))}
            row |= {"validation": score, "chosen": "yes" * _is_chosen(trial, choice)}
            found[f"Trials{rule}"].append(row)
    return found


def warnings(arms: list[Arm]) -> list[str]:
    """Returns a sentence for each thing that makes the comparison less than fair."""
    found, by_count = [], collections.defaultdict(list)
    for arm in arms:
        by_count[f"{arm.trials} trials" if arm.trials > 1 else "untuned"].append(arm.variant.name)
    if len(by_count) > 1:
        listed = "; ".join(f"{count}: {', '.join(names)}" for count, names in by_count.items())
        found.append(
            f"These variants were not tuned alike ({listed}), so a difference between them may "
            "come from the tuning alone."
        )
    for arm in arms:
        if lost := [run.seed for run in arm.runs if run.state == "diverged"]:
            found.append(
                f"{arm.variant.name}: {len(lost)} of {len(arm.runs)} seeds diverged "
                f"({', '.join(lost)}). Its mean leaves them out, and so flatters it."
            )
    for name, choice in _choices(arms).items():
        if choice.all_diverged:
            found.append(f"{name}: all its trials diverged, so it has no final runs.")
        elif not choice.chosen:
            found.append(f"{name}: some trials have not finished, so no settings are chosen yet.")
        elif edges := [
            f"{field}={choice.chosen.settings[field]} is the {end} value tried"
            for field, end in choice.edges.items()
        ]:
            found.append(
                f"{name}: the best trial lies at the edge of the grid, and a better one may lie "
                f"beyond: {'; '.join(edges)}."
            )
    return found


def figure(arms: list[Arm]) -> Figure | None:
    """The validation score against the rate, or the first tuned field, in a panel per variant."""
    choices = {name: choice for name, choice in _choices(arms).items() if choice.best}
    if not choices:
        return None
    whole, panels = drawing.panels(len(choices), (3.6, 2.7))
    first: dict[str, Axes] = {}
    for axes, (name, choice) in zip(panels, choices.items(), strict=True):
        if (other := first.setdefault(_measure(choice), axes)) is not axes:
            axes.sharey(other)
        axes.set(title=name, ylabel=_measure(choice))
        _panel(axes, choice)
    marks = [Line2D([], [], color="k", ls="", marker=marker) for marker in "*x"]
    drawing.legend(whole, marks, ["chosen", "diverged"])
    return whole


def _panel(axes: Axes, choice: Choice) -> None:
    fields = choice.trials[0].settings
    across = _RATE if _RATE in fields else next(iter(fields))
    values = list(dict.fromkeys(trial.settings[across] for trial in choice.trials))
    is_scale = all(is_number(value) and value > 0 for value in values)
    if all(map(is_number, values)):
        values.sort()
    places = {value: value if is_scale else index for index, value in enumerate(values)}
    lines = collections.defaultdict(list)
    for trial in sorted(choice.trials, key=lambda trial: places[trial.settings[across]]):
        lines[label({k: x for k, x in trial.settings.items() if k != across})].append(trial)
    for row, (others, line) in enumerate(lines.items()):
        xs, shade = [places[trial.settings[across]] for trial in line], drawing.colour(row)
        ys = np.array([trial.score for trial in line], float)  # None is a gap.
        axes.plot(xs, ys, "o-", ms=4, color=shade, label=others)
        for x, y, trial in zip(xs, ys, line, strict=True):
            if _is_chosen(trial, choice):
                axes.plot(x, y, "k*", ms=11)
            elif trial.state == "diverged":  # At the worse end of the axis.
                height = 0.96 - 0.05 * row if choice.best == "lowest" else 0.04 + 0.05 * row
                axes.plot(x, height, "x", color=shade, transform=axes.get_xaxis_transform())
    axes.set(xlabel=across, xscale="log" if is_scale else "linear")
    axes.set_xticks([*places.values()], [f"{x:.3g}" if is_scale else str(x) for x in places])
    axes.minorticks_off()
    if len(lines) > 1:
        axes.legend(fontsize="x-small")


def _choices(arms: list[Arm]) -> dict[str, Choice]:
    return {arm.variant.name: arm.choice for arm in arms if arm.choice}


def _measure(choice: Choice) -> str:
    return "mean of " * (len(choice.by) > 1) + ", ".join(choice.by)


def _is_chosen(trial: Trial, choice: Choice) -> bool:
    return choice.chosen is not None and trial.settings == choice.chosen.settings
