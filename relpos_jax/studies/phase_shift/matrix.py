"""The matrix of training shift by test shift, from the results of classification runs."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relpos_jax.errors import InputError
from relpos_jax.metrics import measures
from relpos_jax.runs.folder import Folder
from relpos_jax.studies import collection, origins, outcomes
from relpos_jax.studies.outcomes import Outcome
from relpos_jax.sweeps.plan import Sweep, Variant

logger = logging.getLogger(__name__)

_DESCRIBED = ("pretrained.model", "data.corpus", "train.steps", "shift.all_tokens")


def gather(workdir: str, shifts: Sequence[int] | None) -> dict[str, Any]:
    """Returns a row for each variant of a sweep, or for one run, and each test shift."""
    variants = _variants(Path(workdir))
    finished = {name: [run.results for run in runs if run.results] for name, runs in variants}
    for name, runs in variants:
        if len(finished[name]) < len(runs):
            logger.warning("%s: %d of %d runs have finished.", name, len(finished[name]), len(runs))
    everything = [results for runs in finished.values() for results in runs]
    if not everything:
        raise InputError(
            f"{workdir} holds no finished classification run. Give the --workdir of one, or of a "
            "sweep such as sweeps/phase_shift."
        )
    if len({results["test_sha256"] for results in everything}) > 1:
        raise InputError(f"The runs in {workdir} have different test sets. Give each a workdir.")
    arms = [outcomes.Arm(Variant(name, "", None, {}, {}), runs) for name, runs in variants]
    for sentence in origins.differences(arms):
        logger.warning("warning: %s", sentence)
    shared = {name: everything[0][name] for name in ("metric", "examples", "baseline_accuracy")}
    rows = [
        {"variant": name, "train_shift": runs[0]["train_shift"], **_cell(runs, shift)}
        for name, runs in finished.items()
        if runs
        for shift in shifts or [row["shift"] for row in runs[0]["rows"]]
    ]
    first, *others = (run.settings for _, runs in variants for run in runs if run.results)
    alike = (name for name in _DESCRIBED if all(other[name] == first[name] for other in others))
    return {"settings": {name: first[name] for name in alike}, **shared, "rows": rows}


def _variants(workdir: Path) -> list[tuple[str, list[Outcome]]]:
    sweeps = collection.find([workdir], None) if Sweep.stored(workdir) else []
    found = [
        ((f"{sweep.name}: " if len(sweeps) > 1 else "") + arm.variant.title, arm.runs)
        for sweep in sweeps
        for arms in outcomes.groups(sweep, workdir).values()
        for arm in arms
    ] or [(workdir.resolve().name, [Outcome("", Folder(workdir))])]
    # A sweep of another task may share the folder.
    ours = {None, "classification"}
    return [(name, runs) for name, runs in found if {r.settings.get("task") for r in runs} <= ours]


def _cell(runs: list[dict[str, Any]], shift: int) -> dict[str, Any]:
    """Several seeds give an interval over seeds. One has only its own, over test examples."""
    rows = [row for results in runs for row in results["rows"] if row["shift"] == shift]
    if len(rows) < len(runs):
        scored = ",".join(str(row["shift"]) for row in runs[0]["rows"])
        raise InputError(f"The runs were not scored at shift {shift}. Choose from {scored}.")
    cell = {"shift": shift, "seeds": len(rows)}
    for name in ("accuracy", "matthews", "f1"):
        if name in rows[0] and len(rows) > 1:
            cell |= measures.mean(name, [row[name] for row in rows])
        elif name in rows[0]:
            cell |= {key: rows[0][key] for key in (name, f"{name}_interval")}
    return cell
