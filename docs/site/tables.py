"""The rows and phrases that the pages of docs/results/ ask for. Names are relative to results/."""

import collections
import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from relpos_jax.metrics import intervals
from relpos_jax.studies.arena import page
from relpos_jax.studies.arena.standings import Standings

RESULTS = Path(__file__).parents[2] / "results"
Rows = Iterable[Sequence[str]]


def _read(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def _lines(name: str) -> list[str]:
    return (RESULTS / f"{name}.csv").read_text(encoding="utf-8").splitlines()


def _seeds(name: str, metric: str, **where: str) -> list[float]:
    """The scores of those finished runs of a sweep that have the given columns."""
    where["state"] = "finished"
    runs = [x for x in csv.DictReader(_lines(name)) if where.items() <= x.items()]
    if not runs:
        raise ValueError(f"results/{name}.csv has no run with {where}.")
    return [float(run[metric]) for run in runs]


def _variants(name: str) -> list[str]:
    return list(dict.fromkeys(run["variant"] for run in csv.DictReader(_lines(name))))


def _show(estimate: intervals.Estimate, style: str = ".2f") -> str:
    return f"{estimate.mean:{style}} ± {estimate.margin:{style.lstrip('+')}}"


def _against(name: str, metric: str, baseline: str, **where: str) -> str:
    ours, theirs = (_seeds(name, metric, **where | x) for x in ({}, {"variant": baseline}))
    return "" if where["variant"] == baseline else _show(intervals.difference(ours, theirs), "+.2f")


def recorded(name: str) -> Rows:
    """A CSV file as it stands."""
    return csv.reader(_lines(name)[1:])


def value(name: str, path: str, style: str) -> str:
    """One number of a JSON file, at a path such as rows.0.loss."""
    found = _read(name)
    for key in path.split("."):
        found = found[int(key) if isinstance(found, list) else key]
    return format(found, style)


def runs(pattern: str, names: str, *columns: str) -> Rows:
    """A row for each name's JSON file, and a cell for each column, given as PATH:STYLE."""
    for name in names.split():
        yield f"`{name}`", *(value(pattern.format(name), *x.split(":")) for x in columns)


# Translation

_SHAW_ET_AL: dict[str, dict[str, Any]] = {
    "absolute_relative/en-de": {"sinusoidal": "26.5", "shaw": "26.8", "sinusoidal+shaw": ""},
    "absolute_relative/en-fr": {"sinusoidal": "38.2", "shaw": "38.7"},
    "clipping/": {
        f"k = {clip}": score
        for clip, score in {0: 12.5, 1: 25.5, 2: 25.8, 4: 25.9, 16: 25.8, 64: 25.9}.items()
    },
    "key_value/": {"both": "25.8", "keys": "25.8", "values": "25.3", "neither": "12.5"},
}


def _bleu(sweep: str, baseline: str, **where: str) -> list[str]:
    name = f"{sweep}/results"
    return [
        _show(intervals.mean(_seeds(name, "bleu", **where))),
        *(_against(name, metric, baseline, **where) for metric in ("bleu", "valid_bleu")),
        f"{np.mean(_seeds(name, 'selected.valid_losses.last', **where)):.3f}",
    ]


def bleu(sweep: str, baseline: str) -> Rows:
    """The best variant comes first."""
    name = f"{sweep}/results"
    scores = {x: _seeds(name, "bleu", variant=x) for x in _variants(name)}
    for variant in sorted(scores, key=lambda x: -np.mean(scores[x])):
        each = ", ".join(f"{x:.2f}" for x in scores[variant])
        yield f"`{variant}`", each, *_bleu(sweep, baseline, variant=variant)


def beside_the_paper(sweep: str, baseline: str, *groups: str) -> Rows:
    for group in groups or [""]:
        for variant, published in _SHAW_ET_AL[f"{sweep}/{group}"].items():
            cells = _bleu(sweep, baseline, variant=variant, group=group)
            yield *filter(None, [group]), variant, *cells, str(published)


# Language models


def losses(name: str) -> Rows:
    results = _read(name)
    half = results["settings"]["lengths"][-2]
    for method in ("sliding", *results["settings"]["methods"]):
        rows = [row for row in results["losses"] if row["method"] == method]
        last = [x["loss"] for x in rows[-1]["by_position"] if x["start"] >= half]
        yield f"`{method}`", *(f"{row['loss']:.2f}" for row in rows), f"{np.mean(last):.2f}"


def passkeys(name: str) -> Rows:
    cells = collections.defaultdict(list)
    for row in _read(name)["passkeys"]:
        found = f"{row['found']} of {row['trials']} ({row['key_loss']:.2f})"
        cells[f"`{row['method']}`", f"{row['length']:,}"].append(found)
    return [(*labels, *found) for labels, found in cells.items()]


# Length generalisation


def _unseen(variants: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """The accuracy at unseen lengths, and its rank, by variant, problem and seed."""
    problems = ("copy", "reverse", "copy_same", "scan")
    scores = np.array(
        [
            [_seeds("length/results", "unseen_accuracy", variant=x, group=y) for y in problems]
            for x in variants
        ]
    )
    return scores, stats.rankdata(-scores, axis=0)


def ranks() -> Rows:
    variants = _variants("length/results")
    rows = zip(variants, *_unseen(variants), strict=True)
    for variant, scores, rank in sorted(rows, key=lambda row: row[2].mean()):
        cells = (f"{100 * x:.1f}" for x in scores.mean(1))
        yield variant, *cells, _show(intervals.mean(list(rank.mean(0))), ".1f")


def reciprocal_ranks() -> Rows:
    published = {"none": 0.69, "t5": 0.55, "alibi": 0.50, "sinusoidal": 0.22, "rope": 0.33}
    for (name, theirs), rank in zip(published.items(), _unseen(published)[1], strict=True):
        yield f"`{name}`", _show(intervals.mean(list((1 / rank).mean(0)))), f"{theirs:.2f}"


def extreme(which: str, name: str, metric: str, *where: str) -> str:
    """The min or the max over the runs that have each COLUMN=VALUE."""
    scores = _seeds(name, metric, **dict(x.split("=") for x in where))
    return format({"min": min, "max": max}[which](scores), ".1%")


# The arena


def standings() -> Rows:
    return [list(row.values()) for row in page.overall(Standings.stored())]


# Addition


def _percents(scores: Iterable[float]) -> str:
    """Equal scores are counted, from the best down."""
    counts = collections.Counter(f"{100 * x:.0f}" for x in sorted(scores, reverse=True))
    return ", ".join(x if count == 1 else f"{x} ({count} seeds)" for x, count in counts.items())


def sums(name: str) -> Rows:
    """A row for each variant of a sweep, with the score of each seed."""
    metrics = ("seen_accuracy", "accuracy_by_length.100", "accuracy_by_length.1000")
    for variant in _variants(name):
        yield variant, *(_percents(_seeds(name, x, variant=variant)) for x in metrics)


def searched_sums() -> Rows:
    """For each seed and length, the sums with no error found, and the least margin."""
    for path in sorted(RESULTS.glob("addition/searched/*.json")):
        found = _read(f"addition/searched/{path.stem}")
        margins = [[x["margin"] for x in each] for each in found["worst_by_length"].values()]
        cells = [f"{sum(x >= 0 for x in each)} ({min(each):.1f})" for each in margins]
        yield str(found["seed"]), *cells, *[""] * (3 - len(cells))


# Phase shift


def _with_interval(row: Any, name: str) -> str:
    style = "+.1f" if name == "change" else ".1f"
    mean, low, high = (f"{100 * x:{style}}" for x in (row[name], *row[f"{name}_interval"]))
    return f"{mean} ({low} to {high})"


def accuracy(name: str) -> str:
    return _with_interval(_read(f"phase_shift/{name}")["rows"][0], "accuracy")


def _by_shift(name: str) -> list[str]:
    shifted = _read(f"phase_shift/{name}")["rows"][1:]
    return [accuracy(name), *(_with_interval(row, "change") for row in shifted)]


def blimp(*models: str) -> Rows:
    for name in models:
        yield f"`{_read(f'phase_shift/blimp/{name}')['model']}`", *_by_shift(f"blimp/{name}")


def prompting(*tasks: str) -> Rows:
    return [(f"`{x}`", n, *_by_shift(f"prompting/{x}_{n}_shot")) for x in tasks for n in "05"]


def retrofit(*shifts: str) -> Rows:
    for label, suffix in {"All tokens": "", "All but the first": "_first_token_kept"}.items():
        for model in ("original", "retrofitted"):
            results = _read(f"phase_shift/retrofit/{model}{suffix}")
            scores = {str(x["shift"]): f"{100 * x['accuracy']:.1f}" for x in results["rows"]}
            yield label, str(results["examples"]), model, *(scores.get(x, "") for x in shifts)


def contexts(name: str, *factors: str) -> Rows:
    for label, kind in {"In one segment": "no_memory", "In a memory": "memory"}.items():
        yield label, *(value(name, f"perplexity_{kind}_{x}x", ".1f") for x in factors)


# Time and memory


def _cases(title: str) -> list[dict[str, Any]]:
    """The rows, by name, of each case of the benchmark whose title starts so."""
    cases = (x for x in _read("benchmark/results")["cases"] if x["title"].startswith(title))
    return [{row["name"]: row for row in case["rows"]} for case in cases]


def _mib(row: Any) -> str:
    return "" if row["temporary_bytes"] is None else f"{row['temporary_bytes'] / 2**20:,.0f}"


def ratios(title: str, *names: str) -> Rows:
    """A column of times for each such case, and the memory of the last."""
    cases = _cases(title)
    for name in names:
        yield name, *(f"{case[name]['ratio']:.2f}" for case in cases), _mib(cases[-1][name])


def ratio(title: str, name: str) -> str:
    *others, last = (f"{case[name]['ratio']:.2f}" for case in _cases(title))
    return " and ".join(filter(None, [", ".join(others), last]))


def memory(name: str) -> str:
    return _mib(_cases("Memory")[0][name])


def rate(title: str, name: str) -> str:
    return f"{_cases(title)[0][name]['tokens_per_second']:,.0f}"


def structure() -> Rows:
    inputs = {
        "Causal attention": "4,096 tokens, causal",
        "Sinks": "",
        "Disentangled": "2,048 tokens",
        "A grid": "4 grids of 32 × 32",  # noqa: RUF001
    }
    for title, label in inputs.items():
        for i, (name, row) in enumerate(list(_cases(title)[0].items())[1:]):
            yield "" if i else label, name, f"{row['ratio']:.2f}"
