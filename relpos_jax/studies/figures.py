"""The report's figures. Each function draws one group of variants, or returns None."""

import logging

import numpy as np
from matplotlib.figure import Figure

from relpos_jax import training
from relpos_jax.errors import InputError
from relpos_jax.metrics import intervals, translation
from relpos_jax.storage import trees
from relpos_jax.studies.drawing import colour, legend
from relpos_jax.studies.outcomes import Arm

logger = logging.getLogger(__name__)

_TABLES = ("keys", "values", "bias")


def scores(arms: list[Arm], metric: str) -> Figure | None:
    if not any(arm.values(metric) for arm in arms):
        return None
    figure = Figure((6.5, 1 + 0.4 * len(arms)), layout="constrained")
    axes = figure.subplots()
    for row, arm in enumerate(arms):
        if values := arm.values(metric):
            mean = intervals.mean(values)
            axes.errorbar(mean.mean, row, xerr=mean.margin, fmt="|", ms=14, color=colour(row))
            axes.plot(values, [row] * len(values), ".", color=colour(row))
    axes.set_yticks(range(len(arms)), [arm.variant.name for arm in arms])
    axes.set(xlabel=f"{metric}: each seed, the mean and its 95% interval")
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.grid(False, axis="y")
    return figure


def curves(arms: list[Arm]) -> Figure | None:
    if not any(run.curve("loss") for arm in arms for run in arm.runs):
        return None
    figure = Figure((10, 3.6), layout="constrained")
    panels = {"loss": "training loss", "valid_loss": "validation loss"}
    lines = {}
    for axes, (name, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for row, arm in enumerate(arms):
            for points in filter(None, (run.curve(name) for run in arm.runs)):
                style = "-" if name == "loss" else ".-"
                (line,) = axes.plot(*zip(*points, strict=True), style, color=colour(row), lw=0.8)
                lines[arm.variant.name] = line
        axes.set(xlabel="step", ylabel=label)
    legend(figure, lines.values(), lines)
    return figure


def bleu_by_length(arms: list[Arm]) -> Figure:
    figure = Figure((7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    lines = {}
    for row, arm in enumerate(arms):
        by_seed = [
            translation.bleu_by_length(
                run.lines("sources"),
                run.lines("hypotheses"),
                run.lines("references"),
                translation.bleu_of(run.results["signature"]),
            )
            for run in arm.finished
        ]
        if by_seed:
            means = np.mean([list(scores.values()) for scores in by_seed], axis=0)
            (lines[arm.variant.name],) = axes.plot(list(by_seed[0]), means, "o-", c=colour(row))
    axes.set(xlabel="words in the source", ylabel="test sacreBLEU, mean over seeds")
    legend(figure, lines.values(), lines)
    return figure


def tables(arms: list[Arm]) -> Figure | None:
    """The tables in the first layer of each stack, of the first seed that has its weights."""
    found = {arm.variant.name: _learned_tables(arm) for arm in arms if arm.finished}
    found = {name: learned for name, learned in found.items() if learned}
    if not found:
        return None
    columns = max(map(len, found.values()))
    figure = Figure((3.1 * columns, 1.9 * len(found)), layout="constrained")
    for row, (name, learned) in enumerate(found.items()):
        for column, (title, table) in enumerate(learned.items()):
            axes = figure.add_subplot(len(found), columns, row * columns + column + 1)
            shown, across = (table, "head") if table.ndim == 2 else (table[:, 0], "channel")
            limit = np.abs(shown).max() or 1
            image = axes.imshow(shown.T, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
            image.set_interpolation("nearest")
            figure.colorbar(image)
            axes.grid(False)
            axes.set_title(f"{name}\n{title}", fontsize=9)
            axes.set(xlabel="row", ylabel=across)
            axes.locator_params(integer=True, min_n_ticks=1)
    return figure


def _learned_tables(arm: Arm) -> dict[str, np.ndarray]:
    kept = [run.folder.path for run in arm.finished if run.folder.params.exists()]
    try:
        params = training.open_run(kept[0]).params if kept else {}
    except InputError as error:  # as for a scheme whose file has moved
        logger.warning("warning: the tables of '%s' are not drawn. %s", arm.variant.title, error)
        return {}
    found: dict[str, np.ndarray] = {}
    for name, table in trees.by_name(params).items():
        names = name.split("/")
        if "position" in names and names[-1] in _TABLES and table.ndim in (2, 3):
            found.setdefault(f"{names[0]}, {names[-2]} {names[-1]}", np.asarray(table))
    return found
