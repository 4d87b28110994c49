"""What a report says about the data and the code that a group's runs were made from."""

import collections
import logging

from relpos_jax.errors import InputError
from relpos_jax.runs import provenance
from relpos_jax.studies.outcomes import Arm, Outcome
from relpos_jax.training import caveats

logger = logging.getLogger(__name__)

_UNASKED = "The task was not asked whether the scores compare. For that, give --trust_code."


def check_one_test_set(arms: list[Arm]) -> None:
    if len(versions := _versions(arms).get("test", {})) > 1:
        raise InputError(
            f"These runs were scored on different test data, so they cannot be compared: "
            f"{_listed(versions)}. Score them all on one with `relpos evaluate`, and give its "
            "output to --scores. Or give each test set its own `group` in the sweep file, and run "
            "the sweep again to record that."
        )


def differences(arms: list[Arm]) -> list[str]:
    """Returns a sentence for each thing that the runs do not have in common, and each caveat."""
    found = [
        f"These runs differ in the {provenance.title(part)}: {_listed(versions)}."
        for part, versions in _versions(arms).items()
        if len(versions) > 1
    ]
    said = collections.defaultdict(list)
    runs = _titled(arms)
    for title, run in runs.items():
        # The bundled tasks keep in `notes` what their summaries say about the scores.
        notes = [] if ":" in run.settings["task"] else run.results.get("notes", [])
        for sentence in [*notes, *caveats.sentences(run.results)]:
            said[sentence].append(title)
        if run.compared_by and not run.compared_by["sha256"]:
            said[_UNASKED].append(title)
    for sentence, titles in said.items():
        found.append(f"{'All runs' if len(titles) == len(runs) else '; '.join(titles)}: {sentence}")
    return found


def unrecorded(arms: list[Arm]) -> str:
    runs = _titled(arms).values()
    counts = collections.Counter(x for run in runs for x in provenance.unknown(run.made_from))
    parts = [f"the {provenance.title(part)} ({n} of {len(runs)})" for part, n in counts.items()]
    return f"A change may not show in what runs have no hash of: {', '.join(parts)}." * bool(parts)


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
    for title, run in _titled(arms).items():
        for part, known in run.made_from.items():
            if part not in provenance.unknown(run.made_from):
                found[part].setdefault(known["sha256"], (known["file"], []))[1].append(title)
    return found


def _titled(arms: list[Arm]) -> dict[str, Outcome]:
    return {f"{arm.variant.name}, seed {run.seed}": run for arm in arms for run in arm.finished}


def _listed(versions: Versions) -> str:
    return " against ".join(
        f"{file} with hash {digest[:8]} ({'; '.join(runs)})"
        for digest, (file, runs) in versions.items()
    )
