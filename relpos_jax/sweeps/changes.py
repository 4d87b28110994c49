"""Which of a sweep's stored runs were made from other data or code than it has now."""

import collections
import contextlib
from collections.abc import Callable

from etils import epath

from relpos_jax.errors import InputError
from relpos_jax.runs import finished, provenance
from relpos_jax.runs.folder import Folder
from relpos_jax.sweeps import seeds
from relpos_jax.sweeps.plan import Sweep, run_folder


def refuse_other_training(sweep: Sweep, workdir: epath.Path) -> None:
    """Further runs could not be compared with those that were trained on other data."""
    if found := _listed(sweep, workdir, lambda part: part in provenance.FIXED):
        raise InputError(
            f"{found}Restore what has changed, or use another --workdir, or move these runs away "
            "to train them again."
        )


def warnings(sweep: Sweep, workdir: epath.Path) -> str:
    """Says which scores are stale, and what to do about it."""
    if text := _listed(sweep, workdir, lambda part: part == "test"):
        text += (
            "Their scores are stale. To score them again and report that, run\n"
            f"  relpos evaluate --workdir {workdir} --output scores.json\n"
            f"  relpos report --workdir {workdir} --scores scores.json\n"
        )
    if others := _listed(sweep, workdir, lambda part: part != "test"):
        text += f"{others}Their scores are stale. To train them again, move them away.\n"
    return text.strip()


def _listed(sweep: Sweep, workdir: epath.Path, matters: Callable[[str], bool]) -> str:
    """Lists, for each part that matters, the runs that had another version of it."""
    found: dict[str, str] = collections.defaultdict(str)
    whole = seeds.with_earlier(sweep, workdir)
    for planned, variant in zip(sweep.variants, whole.variants, strict=True):
        now = sweep.made_from[next(iter(planned.runs.values()))]
        for seed, name in variant.runs.items():
            for part in filter(matters, _changed(path := run_folder(workdir, name), now)):
                found[provenance.describe([part], now)] += (
                    f"  {variant.title}, seed {seed} ({path})\n"
                )
    return "".join(f"Since these runs were made, {x} has changed:\n{found[x]}" for x in found)


def _changed(path: epath.Path, now: provenance.MadeFrom) -> list[str]:
    # A damaged run says so itself, and one with nothing saved starts afresh.
    with contextlib.suppress(InputError):
        if (folder := Folder(path)).has_weights():
            parts = provenance.differing(finished.record(path).get(provenance.KEY, {}), now)
            return [part for part in parts if part != "test" or folder.results.exists()]
    return []
