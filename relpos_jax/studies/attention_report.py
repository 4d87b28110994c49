"""What `experiments.attention` does: both analyses of some runs, as a table, files and figures."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tqdm
from etils import epath
from matplotlib.figure import Figure

from relpos_jax import models, training
from relpos_jax.errors import InputError, RunError, checks
from relpos_jax.metrics import tables
from relpos_jax.storage import versioned
from relpos_jax.studies import attention, drawing, outcomes
from relpos_jax.sweeps.plan import Sweep
from relpos_jax.tasks.base import Probe

Named = tuple[str, epath.PathLike]
"""A run's name in the figures, which seeds share, and its folder."""

_STYLES = ("-", "--", ":", "-.")


@dataclasses.dataclass(frozen=True)
class Measured:
    name: str
    seed: int
    distance_by_layer: list[float]
    attended_distance: list[float]


def of_group(sweeps: Sequence[Sweep], workdir: epath.PathLike, group: str) -> list[Named]:
    """Returns the finished runs of a sweep's group, starting with its baseline's first seed."""
    if len(sweeps) > 1:
        raise InputError(f"Set --sweep to one of {', '.join(sweep.name for sweep in sweeps)}.")
    groups = outcomes.groups(sweeps[0], workdir)
    checks.choice("--group", group, groups)
    if not (baseline := groups[group][0]).finished:
        raise InputError(f"No run of the baseline, {baseline.variant.title}, has finished yet.")
    return [(arm.variant.name, run.folder.path) for arm in groups[group] for run in arm.finished]


def measure(named: Sequence[Named], count: int, unseen: bool) -> list[Measured]:
    """Analyses the runs on `count` test sequences. Distances are from the first run."""
    checks.integer("--examples", count, 1)
    runs = [training.open_run(folder) for _, folder in named]
    probes, layers = runs[0].task.probes(unseen), runs[0].model.arch.num_layers
    for (_, folder), run in zip(named[1:], runs[1:], strict=True):
        if run.task.probes(unseen) != probes or run.model.arch.num_layers != layers:
            raise InputError(
                f"{folder} and {named[0][1]} differ in their test data, "
                "vocabulary, scratchpad or number of layers. Analyse each on its own."
            )
    spread = np.linspace(0, len(probes) - 1, min(count, len(probes)), dtype=int)
    chosen = [probes[i] for i in spread]
    widths = np.max([list(map(len, probe.inputs)) for probe in chosen], axis=0).tolist()
    distances, counts = np.zeros((len(runs), layers)), np.zeros((len(runs), attention.BINS))
    for probe in tqdm.tqdm(chosen, "attending", leave=False, disable=None):
        for index, run in enumerate(runs):
            weights = weights_on(run, probe, widths)
            if not np.isfinite(weights).all():
                raise RunError(f"The attention of {named[index][1]} is NaN on a test sequence.")
            if index == 0:
                reference = weights
            distances[index] += attention.distance_by_layer(reference, weights) / len(chosen)
            counts[index] += attention.attended_distances(weights, probe.answer_from)
    return [
        Measured(name, run.config.seed, distance.tolist(), (bins / bins.sum()).tolist())
        for (name, _), run, distance, bins in zip(named, runs, distances, counts, strict=True)
    ]


def weights_on(run: training.Run, probe: Probe, widths: Sequence[int]) -> np.ndarray:
    """The decoder's [layers, heads, q, k]. Padding each input to its width spares compilations."""
    arguments = []
    for ids, width in zip(probe.inputs, widths, strict=True):
        padded = np.pad(np.array([ids], np.int32), [(0, 0), (0, width - len(ids))])
        segments = (np.arange(width) < len(ids)).astype(np.int32)[None]
        arguments.append(models.Tokens(padded, segments))  # type: ignore[arg-type]
    layers, length = _decoder_weights(run.model, run.params, arguments), len(probe.inputs[-1])
    return np.stack([np.asarray(layer)[0, :, :length, :length] for layer in layers], dtype=float)


@functools.partial(jax.jit, static_argnums=0)
def _decoder_weights(model: Any, params: Any, arguments: list[models.Tokens]) -> list[jax.Array]:
    _, sown = model.apply({"params": params}, *arguments, mutable="intermediates")
    layers = (sown["intermediates"]["decoder"][f"layer_{i}"] for i in range(model.arch.num_layers))
    return [layer["self_attention"]["attention_weights"][0] for layer in layers]


@drawing.style()
def write(named: Sequence[Named], output: Path, count: int, unseen: bool) -> str:
    """Writes attention.json and the figures into `output`, and returns a table."""
    measured = measure(named, count, unseen)
    rows = list(map(dataclasses.asdict, measured))
    versioned.write(output / "attention.json", {"examples": count, "unseen": unseen, "runs": rows})
    _histograms(measured).savefig(output / "attended_distance.png")
    if len(measured) > 1:
        _distances(measured).savefig(output / "attention_distance.png")
    return tables.markdown(list(map(_row, measured)))


def _row(run: Measured) -> dict[str, str]:
    layers = {f"layer {i}": f"{x:.3f}" for i, x in enumerate(run.distance_by_layer, 1)}
    return {"variant": tables.plain(run.name), "seed": str(run.seed), **layers}


def _looks(measured: Sequence[Measured]) -> list[dict[str, Any]]:
    """A colour for each name, and a line style for each seed."""
    names = list(dict.fromkeys(run.name for run in measured))
    seeds = list(dict.fromkeys(run.seed for run in measured))
    return [
        {"color": drawing.colour(names.index(run.name)), "ls": _STYLES[seeds.index(run.seed) % 4]}
        for run in measured
    ]


def _distances(measured: Sequence[Measured]) -> Figure:
    figure = Figure((7.5, max(3.6, 0.24 * len(measured))), layout="constrained")
    axes, (reference, *others) = figure.subplots(), measured
    layers = range(1, len(reference.distance_by_layer) + 1)
    lines = [
        axes.plot(layers, run.distance_by_layer, marker=".", **look)[0]
        for run, look in zip(others, _looks(measured)[1:], strict=True)
    ]
    axes.set(title=f"Distance from {reference.name}, seed {reference.seed}", xticks=layers)
    axes.set(xlabel="layer", ylabel="Jensen-Shannon divergence of nearest heads", ylim=(0, None))
    labels = [f"{run.name}, seed {run.seed}" for run in others]
    drawing.legend(figure, lines, labels)
    return figure


def _histograms(measured: Sequence[Measured]) -> Figure:
    names = list(dict.fromkeys(run.name for run in measured))
    figure, each = drawing.panels(len(names), (3.2, 2.2))
    panels = dict(zip(names, each, strict=True))
    top = 1.05 * max(max(run.attended_distance) for run in measured)
    edges = np.linspace(0, 1, attention.BINS + 1)
    for run, look in zip(measured, _looks(measured), strict=True):
        panels[run.name].stairs(run.attended_distance, edges, label=f"seed {run.seed}", **look)
        panels[run.name].set(title=run.name, xlim=(0, 1), ylim=(0, top))
        panels[run.name].legend(fontsize="small")
    figure.supxlabel("attended distance: 0 is the query, 1 the start", fontsize="medium")
    figure.supylabel("share of queries", fontsize="medium")
    return figure
