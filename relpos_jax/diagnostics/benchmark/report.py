"""The benchmark's files: results.json, a table and a plot."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from relpos_jax.metrics import tables
from relpos_jax.storage import versioned

MIB = 2**20

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seconds": ("ms", lambda x: f"{1000 * x:,.1f}"),
    "ratio": ("over the first row", "{:.2f}".format),
    "ratio_quartiles": ("quartiles", lambda x: f"{x[0]:.2f} to {x[1]:.2f}"),
    "temporary_bytes": ("temporary MiB", lambda x: f"{x / MIB:,.1f}"),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "flops_per_second": ("GFLOP/s", lambda x: f"{x / 1e9:,.1f}"),
    "share_of_peak": ("share of peak", "{:.0%}".format),
    "rounds": ("rounds", str),
}


def write(cases: Sequence[dict[str, Any]], folder: Path) -> None:
    versioned.write(folder / "results.json", {"cases": cases})
    machine = ", ".join(f"{name} {value}" for name, value in cases[0]["machine"].items())
    parts = ["# Benchmark", f"Measured on: {machine}.", *map(table, cases)]
    if plotted := [case for case in cases if case["suite"] == "attention"]:
        _plot(plotted).savefig(folder / "attention.png", dpi=100)
        parts.insert(2, "![Time and memory by length](attention.png)")
    (folder / "report.md").write_text("\n\n".join(parts) + "\n")


def table(case: dict[str, Any]) -> str:
    """One case as Markdown."""
    rows = [
        {"": row["name"] + (f" (not run: {row['not_run']})" if "not_run" in row else "")}
        | {
            title: "" if row.get(x) is None else show(row[x])
            for x, (title, show) in _COLUMNS.items()
        }
        for row in case["rows"]
    ]
    return f"## {case['title']}\n\n{tables.markdown(rows)}"


def _plot(cases: Sequence[dict[str, Any]]) -> Figure:
    cases = sorted(cases, key=lambda case: case["shape"][1])
    figure = Figure((11, 4.2), layout="constrained")
    baseline = cases[0]["rows"][0]["name"].partition(",")[0]
    panels = {"ratio": (f"time over {baseline}'s", 1), "temporary_bytes": ("temporary MiB", MIB)}
    names = dict.fromkeys(row["name"] for case in cases for row in case["rows"])
    for axes, (key, (label, unit)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for index, name in enumerate(names):
            points = [
                (case["shape"][1], row[key] / unit)
                for case in cases
                for row in case["rows"]
                if row["name"] == name and row.get(key)
            ]
            axes.plot(
                [x for x, _ in points],
                [y for _, y in points],
                f"C{index % 10}{'os'[index // 10 % 2]}{':' if 'no positions' in name else '-'}",
                linewidth=3 if name == "shaw" else 1,
                label=name if key == "ratio" else None,
            )
        axes.set_xscale("log")
        axes.set_yscale("log", base=2)
        axes.set_xticks(
            [case["shape"][1] for case in cases],
            ["{1}\nbatch {0}\n{2} of {3}".format(*case["shape"]) for case in cases],
        )
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.set(xlabel="length, batch and heads", ylabel=f"{label}, forward and backward")
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure
