"""What a report says about the data and the code that a group's runs were made from."""

import collections
import logging

from relpos_jax.errors import InputError
from relpos_jax.runs import provenance
from relpos_jax.studies.outcomes import Arm

logger = logging.getLogger(__name__)


def check_one_test_set(arms: list[Arm]) -> None:
    if len(versions := _versions(arms).get("test", {})) > 1:
        raise InputError(
            f"These runs were scored on different test data, so they cannot be compared: "
            f"{_listed(versions)}. Score them all on one with `relpos evaluate`, and give its "
            "output to --scores. Or give each test set its own `group` in the sweep file, and run "
            "the sweep again to record that."
        )


def differences(arms: list[Arm]) -> list[str]:
    """Returns a sentence for each thing that the runs do not have in common."""
    found = [
        f"These runs differ in the {provenance.title(part)}: {_listed(versions)}."
        for part, versions in _versions(arms).items()
        if len(versions) > 1
    ]
    for arm in arms:
        for run in arm.finished:
            if parts := provenance.mixed(run.made_from):
                what = provenance.describe(parts, run.made_from)
                title = f"{arm.variant.name}, seed {run.seed}"
                found.append(f"{title} was made with several versions of {what}.")
    return found


def unrecorded(arms: list[Arm]) -> str:
    runs = [run for arm in arms for run in arm.finished]
    count = sum(provenance.KEY not in run.results for run in runs)
    if not count:
        return ""
    return (
        f"{count} of these {len(runs)} runs are from a release that kept no hash of the validation "
        "data, the test data or your own code, so a change in those may not show."
    )


def trained_with(arms: list[Arm], sweep: str) -> str:
    """Names the runs' code, and warns if it varies: a run is reused by its config alone."""
    code = sorted({label for arm in arms for run in arm.finished for label in run.code})
    if len(code) < 2:
        return "".join(f"Trained with {label}." for label in code)
    logger.warning(
        "warning: %s compares runs of different code. results.csv lists it by run.", sweep
    )
    return f"**These runs were trained with different code:** {'; '.join(code)}."


Versions = dict[str, tuple[str, list[str]]]
"""By hash, a file's name and the runs that had this version of it."""


def _versions(arms: list[Arm]) -> dict[str, Versions]:
    found: dict[str, Versions] = collections.defaultdict(dict)
    for arm in arms:
        for run in arm.finished:
            for part, known in run.made_from.items():
                _, runs = found[part].setdefault(known["sha256"], (known["file"], []))
                runs.append(f"{arm.variant.name}, seed {run.seed}")
    return found


def _listed(versions: Versions) -> str:
    return " against ".join(
        f"{file} with hash {digest[:8]} ({'; '.join(runs)})"
        for digest, (file, runs) in versions.items()
    )
