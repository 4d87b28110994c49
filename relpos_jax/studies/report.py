"""report.md and results.csv."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from matplotlib.figure import Figure

from relpos_jax.config import flatten
from relpos_jax.errors import checks
from relpos_jax.metrics import intervals
from relpos_jax.metrics import translation as scores
from relpos_jax.metrics.intervals import Estimate
from relpos_jax.metrics.tables import markdown, plain
from relpos_jax.studies import (
    drawing,
    figures,
    lengths,
    origins,
    outcomes,
    positions,
    ranks,
    trials,
)
from relpos_jax.studies.outcomes import Arm, Outcome
from relpos_jax.studies.rescoring import Scores
from relpos_jax.sweeps.plan import Sweep

_METHOD = """\
Each table's first row is its baseline. A ± gives a 95% interval over seeds: Student's for a score,
and Welch's for a difference. A variant is called higher or lower only if the p-value of Welch's
test is under 0.05 after Holm's correction for the number of comparisons in its table, unfinished
ones included. The intervals are not corrected. "No difference shown" does not mean equal: the
interval says how large a difference the runs allow. A bootstrap p-value is sacreBLEU's,
uncorrected, one for each seed against the baseline's same seed; it covers the choice of test
sentences, and not of seeds. A speed is the median over the logged steps, of the tokens that the
loss counts. Speeds compare only if the runs had like machines and loads."""

_NO_LINES = "Some runs' translations are gone, so there is no bootstrap and no BLEU by length."

_CAPTIONS = {
    "learned_tables": "In a table of `shaw`, row r is offset r - `clip`; in one of `t5` it is a "
    "bucket. Rows that training never reached show their random start: distances beyond the "
    "longest example, and a decoder's offsets to the right."
}


@drawing.style()
def write(
    sweeps: Sequence[Sweep],
    workdir: epath.PathLike,
    output: Path,
    metric: str | None,
    rescored: Scores | None = None,
) -> str:
    """Writes the report's files into `output`, and returns its tables."""
    parts, printed, rows, method = [], [], [], [_METHOD]
    for sweep in sweeps:
        parts += [f"# {plain(sweep.name)}", sweep.description.strip()]
        if sweep.overrides:
            parts.append(f"**Changed from that in all runs:** {_flags(sweep.overrides)}")
        if rescored:
            settings = _flags(rescored.overrides) or "their own settings"
            parts.append(f"**Scored again,** in {plain(rescored.path.name)}, with {settings}.")
        groups = outcomes.groups(sweep, workdir, rescored)
        for arms in groups.values():
            origins.check_one_test_set(arms)
            outcomes.check_comparable(arms, outcomes.metric(arms, metric))
        if studied := lengths.studied(groups):
            for title, ranked in ranks.tables(studied).items():
                printed += [f"{sweep.name}: {title}", markdown(ranked)]
                parts += [f"**{plain(title)}**", markdown(ranked)]
            parts += _save({"accuracy_by_length": lengths.figure(studied)}, output, sweep.name)
            method += [lengths.METHOD, ranks.METHOD]
        method += [trials.METHOD for variant in sweep.variants if variant.tuning]
        for number, (group, arms) in enumerate(groups.items(), 1):
            name, translates = outcomes.metric(arms, metric), outcomes.translates(arms)
            has_lines = translates and all(run.has_lines for arm in arms for run in arm.finished)
            bootstrap = has_lines and name in ("bleu", "compound_split_bleu")
            table = _table(arms, name, bootstrap)
            warned = [*trials.warnings(arms), *origins.differences(arms)]
            printed += [f"{sweep.name} {group}".strip(), table, *warned]
            parts += [f"## {plain(group)}" if group else "", table]
            parts += [f"**{plain(sentence)}**" for sentence in warned]
            further = trials.tables(arms) | lengths.tables(arms) | positions.tables(arms)
            for title, cells in further.items():
                printed += [title, markdown(cells)]
                parts += [f"**{plain(title)}**", markdown(cells)]
            if translates:
                parts.append(_scored_by(next(r for a in arms for r in a.finished).results, name))
                parts += [] if has_lines else [_NO_LINES]
            parts += [origins.trained_with(arms, sweep.name), origins.unrecorded(arms)]
            parts += _save(_figures(arms, name, has_lines), output, f"{sweep.name}_{number}")
            rows += _csv_rows(sweep, arms)
    text = "\n\n".join(filter(None, [*parts, "# Method", *dict.fromkeys(method)]))
    (output / "report.md").write_text(f"{text}\n", encoding="utf-8")
    with (output / "results.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return "\n\n".join(printed)


def _flags(overrides: dict[str, Any]) -> str:
    return plain(", ".join(f"{name}={value}" for name, value in overrides.items()))


def _table(arms: list[Arm], metric: str, bootstrap: bool) -> str:
    """Each variant's scores, and its difference from the first."""
    baseline = arms[0].values(metric)
    gaps = [
        intervals.difference(values, baseline) if values and baseline else None
        for values in (arm.values(metric) for arm in arms[1:])
    ]
    corrected = intervals.holm([gap.p if gap and gap.p is not None else 1 for gap in gaps])

    def show(estimate: Estimate, name: str, sign: str = "") -> str:
        # One precision to a column.
        is_small = all(abs(x) <= 1 for arm in arms for x in arm.values(name))
        digits = 4 if is_small or name.endswith("bits_per_byte") else 2
        margin = "" if estimate.margin is None else f" ± {estimate.margin:.{digits}f}"
        return f"{estimate.mean:{sign}.{digits}f}{margin}"

    def mean(arm: Arm, name: str) -> str:
        return show(intervals.mean(arm.values(name)), name) if arm.values(name) else ""

    def count(numbers: list[float]) -> str:
        return f"{np.median(numbers):,.0f}" if numbers else ""

    def row(arm: Arm, gap: Estimate | None, p: float) -> dict[str, str]:
        is_one_of_several = gap and gap.p is not None and len(gaps) > 1
        unfair = "" if arm.trials == arms[0].trials else ", but not tuned alike"
        short = filter(lengths.falls_short, arm.finished)
        flagged = (f"**seed {run.seed}: {run.results['seen_accuracy']:.1%}**" for run in short)
        return {
            "variant": plain(arm.variant.name),
            "seeds": f"{len(arm.values(metric))} of {len(arm.runs or arm.variant.seeds)}",
            "trials": str(arm.trials) if arm.choice else "",
            "seen_accuracy": mean(arm, "seen_accuracy"),
            "flagged": ", ".join(flagged),
            "bits_per_byte": mean(arm, "bits_per_byte"),
            metric: mean(arm, metric),
            "difference": show(gap, metric, "+") if gap else "",
            "corrected p": f"{p:.2g}" if is_one_of_several else "",
            "verdict": _verdict(gap, p) + unfair if gap else "",
            "bootstrap p": _p_values(arm, arms[0], metric) if gap and bootstrap else "",
            "validation": mean(arm, f"valid_{metric}"),
            "published": "" if arm.variant.published is None else str(arm.variant.published),
            "parameter count": count(arm.values("parameters")),
            # The median of the log rows, unlike the run's own mean, leaves out compilation.
            "tokens/s": count([x for run in arm.runs for _, x in run.curve("tokens_per_second")]),
        }

    return markdown(list(map(row, arms, [None, *gaps], [1, *corrected])))


def _scored_by(results: dict[str, Any], metric: str) -> str:
    """What to quote with a table of `metric`."""
    metric = metric.removeprefix("valid_")
    if metric == "compound_split_bleu":
        return "This is compound-split BLEU, as in tensor2tensor and not comparable with sacreBLEU."
    field = {"bleu": "signature", "chrf": "chrf_signature"}.get(metric)
    return f"sacreBLEU signature: `{results[field]}`" if field else ""


def _verdict(gap: Estimate, p: float) -> str:
    if gap.margin is None:
        return "too few seeds"
    return "no difference shown" if p >= 0.05 else "higher" if gap.mean > 0 else "lower"


def _p_values(arm: Arm, baseline: Arm, metric: str) -> str:
    values = (_p_value(run, other, metric) for run, other in arm.paired(baseline))
    return ", ".join(f"{p:.3f}" for p in values)


def _p_value(run: Outcome, baseline: Outcome, metric: str) -> float:
    texts = run.lines("hypotheses"), baseline.lines("hypotheses"), run.lines("references")
    if metric == "bleu":
        return scores.paired_bootstrap(*texts, scores.bleu_of(run.results["signature"]))
    checks.installed("WMT14", "wmt", "sacremoses")
    ours, theirs, references = (
        scores.split_compounds(lines, run.settings["data.target"]) for lines in texts
    )
    return scores.paired_bootstrap(ours, theirs, references, scores.multi_bleu())


def _figures(arms: list[Arm], metric: str, has_lines: bool) -> dict[str, Figure | None]:
    return {
        "scores": figures.scores(arms, metric),
        "trials": trials.figure(arms),
        "bleu_by_length": figures.bleu_by_length(arms) if has_lines else None,
        "loss_by_position": positions.figure(arms),
        "learning_curves": figures.curves(arms),
        "learned_tables": figures.tables(arms),
    }


def _save(drawn: dict[str, Figure | None], output: Path, prefix: str) -> list[str]:
    """Returns the figures' links and captions."""
    links, prefix = [], re.sub(r"\W", "_", prefix)
    for name, figure in drawn.items():
        if figure is not None:
            figure.savefig(output / f"{prefix}_{name}.png")
            links.append(f"![{name.replace('_', ' ')}]({prefix}_{name}.png)")
            links.append(_CAPTIONS.get(name, ""))
    return links


def _csv_rows(sweep: Sweep, arms: list[Arm]) -> list[dict[str, Any]]:
    rows = [
        {
            "sweep": sweep.name,
            "group": arm.variant.group,
            "variant": arm.variant.name,
            "seed": int(run.seed),
            "run": run.folder.path.name,
            "state": run.state,
            "code": "; ".join(run.code),
            **({"trials": arm.trials} if arm.choice else {}),
            **flatten(run.results),
            **(arm.choice.chosen.settings if arm.choice and arm.choice.chosen else {}),
            **run.settings,
        }
        for arm in arms
        for run in arm.runs
    ]
    return [{name: _inert(value) for name, value in row.items()} for row in rows]


def _inert(value: Any) -> Any:
    """Keeps a spreadsheet from taking text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
