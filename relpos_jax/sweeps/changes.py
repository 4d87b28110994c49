"""Which of a sweep's stored runs were made from other data or code than it has now."""

import collections
import contextlib

from etils import epath

from relpos_jax.errors import InputError
from relpos_jax.runs import finished, provenance
from relpos_jax.runs.folder import Folder
from relpos_jax.sweeps import seeds
from relpos_jax.sweeps.plan import Sweep, run_folder

Changes = dict[tuple[str, str], list[str]]
"""For a part and its description, the runs that had another version of it."""


def refuse_other_training(sweep: Sweep, workdir: epath.Path) -> None:
    """Further runs could not be compared with those that were trained on other data."""
    found = {key: runs for key, runs in _find(sweep, workdir).items() if key[0] in provenance.FIXED}
    if found:
        raise InputError(
            f"{_listed(found)}Restore what has changed, or use another --workdir, or move these "
            "runs away to train them again."
        )


def warnings(sweep: Sweep, workdir: epath.Path) -> str:
    """Says which scores are stale, and what to do about it."""
    found = _find(sweep, workdir)
    of_test = {key: runs for key, runs in found.items() if key[0] == "test"}
    others = {key: runs for key, runs in found.items() if key[0] != "test"}
    text = ""
    if of_test:
        text += (
            f"{_listed(of_test)}Their scores are stale. To score them again and report that, run\n"
            f"  relpos evaluate --workdir {workdir} --output scores.json\n"
            f"  relpos report --workdir {workdir} --scores scores.json\n"
        )
    if others:
        text += f"{_listed(others)}Their scores are stale. To train them again, move them away.\n"
    return text.strip()


def _find(sweep: Sweep, workdir: epath.Path) -> Changes:
    found: Changes = collections.defaultdict(list)
    whole = seeds.with_earlier(sweep, workdir)
    for planned, variant in zip(sweep.variants, whole.variants, strict=True):
        now = sweep.made_from[next(iter(planned.runs.values()))]
        for seed, name in variant.runs.items():
            for part in _changed(path := run_folder(workdir, name), now):
                key = part, provenance.describe([part], now)
                found[key].append(f"{variant.title}, seed {seed} ({path})")
    return found


def _changed(path: epath.Path, now: provenance.MadeFrom) -> list[str]:
    # A damaged run says so itself, and one with nothing saved starts afresh.
    with contextlib.suppress(InputError):
        if (folder := Folder(path)).has_weights():
            parts = provenance.differing(finished.record(path).get(provenance.KEY, {}), now)
            return [part for part in parts if part != "test" or folder.results.exists()]
    return []


def _listed(found: Changes) -> str:
    return "".join(
        f"Since these runs were made, {what} has changed:\n" + "".join(f"  {x}\n" for x in runs)
        for (_, what), runs in found.items()
    )
