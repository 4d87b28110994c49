"""The study's tables and its plot."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from relpos_jax.metrics import tables
from relpos_jax.studies import drawing
from relpos_jax.studies.context import methods
from relpos_jax.studies.context.study import SLIDING, Row

Results = dict[str, Any]


def write(results: Results, output: Path) -> str:
    """Writes `output` and, beside it, its .md and .png. Returns the tables."""
    return drawing.write(results, lambda: (_markdown(results), _plot(results)), output)


def _markdown(results: Results) -> str:
    settings = results["settings"]
    trained, longest = settings["train_length"], max(settings["lengths"])
    parts = [f"# Context: {tables.plain(results['model'])}, trained on {trained:,} tokens"]
    parts.append(
        f"In {settings['dtype']}. {methods.describe(settings['methods'], trained)}".strip()
    )
    if rows := results["losses"]:
        text = results["text"]
        unknown = (
            f" {count:,} tokens are unknown to it." if (count := text["unknown_tokens"]) else ""
        )
        by_length: dict[str, dict[str, str]] = {}
        for row in rows:
            cells = by_length.setdefault(row["method"], {"method": row["method"]})
            cells[f"{row['length']:,} tokens"] = f"{row['loss']:.3f}"
        parts += [
            f"Mean loss in nats by the length of the input. Samples from the start of "
            f"{tables.plain(text['name'])}: {settings['samples']}. `{SLIDING}` is the unchanged "
            f"model on the same tokens, reading {trained:,} at a time and moving on by "
            f"{settings['stride']:,}.{unknown}",
            tables.markdown(list(by_length.values())),
            f"The same by position, in inputs of {longest:,} tokens.",
            tables.markdown([_by_position(x, trained) for x in rows if x["length"] == longest]),
        ]
    if rows := results["passkeys"]:
        by_depth: dict[tuple[str, int], dict[str, str]] = {}
        for row in rows:
            labels = {"method": row["method"], "tokens": f"{row['length']:,}"}
            cells = by_depth.setdefault((row["method"], row["length"]), labels)
            found = f"{row['found']} of {row['trials']} ({row['key_loss']:.2f})"
            cells[f"depth {row['depth']:g}"] = found
        parts += [
            "Passkeys found, and in brackets the mean loss of a whole key; a guess has 11.41. "
            "Depth 0 is the start of the input, furthest from the question.",
            tables.markdown(list(by_depth.values())),
        ]
    return "\n\n".join(parts)


def _by_position(row: Row, trained: int) -> dict[str, str]:
    """Joins the ranges into at most 8 columns, each a whole number of training lengths."""
    size, cells = trained * -(-row["length"] // (8 * trained)), {"method": row["method"]}
    for start in range(0, row["length"], size):
        ranges = [x for x in row["by_position"] if start <= x["start"] < start + size]
        counts = [x["stop"] - x["start"] for x in ranges]
        loss = np.average([x["loss"] for x in ranges], weights=counts)
        cells[f"from {start:,}"] = f"{loss:.3f}"
    return cells


def _plot(results: Results) -> Figure:
    panels = [draw for name, draw in (("losses", _curves), ("passkeys", _grid)) if results[name]]
    figure = Figure((6.5 * len(panels), 4), layout="constrained")
    for axes, draw in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes, results)
    figure.suptitle(f"{results['model']}, in {results['settings']['dtype']}")
    return figure


def _curves(axes: Axes, results: Results) -> None:
    settings = results["settings"]
    rows = [row for row in results["losses"] if row["length"] == max(settings["lengths"])]
    for i, row in enumerate(rows):
        middles = [(x["start"] + x["stop"]) / 2 for x in row["by_position"]]
        style = {"c": "black", "ls": "--", "zorder": 3} if i == 0 else {"c": drawing.colour(i - 1)}
        axes.plot(middles, [x["loss"] for x in row["by_position"]], label=row["method"], **style)
    axes.axvline(settings["train_length"], color="grey", ls=":", label="training length")
    axes.set(xlabel="position", ylabel="loss in nats")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _grid(axes: Axes, results: Results) -> None:
    rows, depths = results["passkeys"], results["settings"]["depths"]
    shares = np.reshape([row["found"] / row["trials"] for row in rows], (-1, len(depths)))
    axes.grid(False)
    axes.imshow(shares, "Blues", vmin=0, vmax=1.6, aspect="auto")
    for i, row in enumerate(rows):
        y, x = divmod(i, len(depths))
        axes.text(x, y, f"{row['found']} of {row['trials']}", ha="center", va="center")
    names = [f"{row['method']}, {row['length']:,}" for row in rows[:: len(depths)]]
    axes.set_yticks(range(len(names)), names)
    axes.set_xticks(range(len(depths)), [f"{depth:g}" for depth in depths])
    axes.set(xlabel="depth of the key", title="passkeys found")
