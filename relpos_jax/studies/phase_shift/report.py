"""The tables and the plot of each task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from relpos_jax.metrics import by_shift
from relpos_jax.metrics.tables import plain
from relpos_jax.studies import drawing
from relpos_jax.studies.phase_shift import figures

Results = dict[str, Any]


def write(results: Results, others: Mapping[str, Results], output: Path) -> str:
    """Writes `output` and, beside it, its .md and .png. Returns the tables."""

    def show() -> tuple[str, Figure]:
        special = {"matrix": _matrix, "globality": _globality}.get(results["task"])
        parts, figure = special(results) if special else _scores({output.stem: results, **others})
        return "\n\n".join([_heading(results), *parts]), figure

    return drawing.write(results, show, output)


def _heading(results: Results) -> str:
    facts = {name: value for name, value in results.get("settings", {}).items() if value}
    for name in ("examples", "unknown_tokens", "baseline_accuracy"):
        if results.get(name):
            facts[name] = round(results[name], 4)
    listed = ", ".join(f"{name}={value}" for name, value in facts.items())
    title = f"{results['task']}: {results['model']}"
    return f"# {plain(title)}\n\n{plain(listed)}. Brackets hold 95% intervals."


def _scores(named: Mapping[str, Results]) -> tuple[list[str], Figure]:
    first = next(iter(named.values()))
    lines = {_title(name, results, first): results["rows"] for name, results in named.items()}
    parts, rows = [by_shift.table(first["rows"])], first["rows"]
    if ties := max(row.get("ties", 0) for row in rows):
        parts.append(f"Pairs whose sentences score the same count as wrong: up to {ties} a shift.")
    phenomena = {
        name: [{"shift": row["shift"], **row["phenomena"][name]} for row in rows]
        for name in rows[0].get("phenomena", ())
    }
    if phenomena:
        parts.append(by_shift.across("accuracy", phenomena, "accuracy"))
    if len(named) > 1:
        name = "accuracy" if "accuracy" in rows[0] else "perplexity"
        parts.append(by_shift.across(name, lines, name))
    return parts, figures.curves(lines, phenomena, first.get("baseline_accuracy"))


def _title(name: str, results: Results, first: Results) -> str:
    """Adds to a name the settings in which it departs from the heading, which lists our own."""
    settings = results["settings"].items()
    departures = [
        f"{key}={value}" for key, value in settings if value != first["settings"].get(key)
    ]
    return f"{name} ({', '.join(departures)})" if departures else name


def _globality(results: Results) -> tuple[list[str], Figure]:
    lines: dict[str, list[by_shift.Row]] = {}
    for row in results["rows"]:
        for layer in row["layers"]:
            title = f"{layer['stack']} layer {layer['layer']}"
            lines.setdefault(title, []).append({"shift": row["shift"], **layer})
    table = by_shift.across("globality", {"all layers": results["rows"], **lines}, "globality")
    return [table], figures.globality(results["rows"])


def _matrix(results: Results) -> tuple[list[str], Figure]:
    lines: dict[str, list[by_shift.Row]] = {}
    for row in results["rows"]:
        lines.setdefault(row["variant"], []).append(row)
    metric = results["metric"]
    counted = {f"{name} (seeds: {rows[0]['seeds']})": rows for name, rows in lines.items()}
    note = "An interval is over seeds or, with one seed, over test examples."
    return [by_shift.across(metric, counted, metric), note], figures.matrix(lines, metric)
