"""Which of a sweep's stored runs were made from other data or code than it has now."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from etils import epath

from relpos_jax.errors import InputError
from relpos_jax.runs import code, finished, provenance
from relpos_jax.runs.folder import Folder
from relpos_jax.sweeps import seeds, tuning
from relpos_jax.sweeps.plan import Sweep, Variant, run_folder


class _Change(NamedTuple):
    part: str
    what: str
    run: str


def check(sweeps: Sequence[Sweep], workdir: epath.Path) -> str:
    """Says which scores are stale, and what to do about it.

    Raises for runs that were trained on other data: further ones could not be compared with them.
    """
    earlier = seeds.Earlier(workdir)
    found = [
        change
        for sweep in sweeps
        for variant in sweep.variants
        for change in _changes(sweep, variant, earlier, workdir)
    ]
    if text := _listed(found, lambda part: part in provenance.FIXED):
        raise InputError(
            f"{text}Restore what has changed, or use another --workdir, or move these runs away "
            "to train them again."
        )
    if text := _listed(found, lambda part: part == "test"):
        text += (
            "Their scores are stale. To score them again and report that, run\n"
            f"  relpos evaluate --workdir {workdir} --output scores.json\n"
            f"  relpos report --workdir {workdir} --scores scores.json\n"
            "That needs their weights. Move away any that have none, to train them again.\n"
        )
    if others := _listed(found, lambda part: part != "test"):
        text += f"{others}Their scores are stale. To train them again, move them away.\n"
    return text.strip()


def _listed(changes: Sequence[_Change], matters: Callable[[str], bool]) -> str:
    """Lists, for each part that matters, the runs that had another version of it."""
    found: dict[str, str] = collections.defaultdict(str)
    for change in changes:
        if matters(change.part):
            found[change.what] += f"  {change.run}\n"
    return "".join(f"Since these runs were made, {x} has changed:\n{found[x]}" for x in found)


def _changes(
    sweep: Sweep, variant: Variant, earlier: seeds.Earlier, workdir: epath.Path
) -> Iterator[_Change]:
    for point in variant.tuning.points if variant.tuning else [tuning.Point({}, "", variant.runs)]:
        now = sweep.made_from[next(iter(point.runs.values()))]
        titles = {name: f"seed {seed}" for seed, name in earlier.beside(point.runs).items()}
        if point.trial:
            titles[point.trial] = f"trial of {tuning.label(point.settings)}"
        for name, title in titles.items():
            for part in _changed(path := run_folder(workdir, name), now, name == point.trial):
                what = provenance.describe([part], {part: provenance.package()} | now)
                yield _Change(part, what, f"{variant.title}, {title} ({path})")


def _changed(path: epath.Path, now: provenance.MadeFrom, is_trial: bool) -> list[str]:
    # A damaged run says so itself, and one with nothing saved starts afresh.
    with contextlib.suppress(InputError):
        record, folder = finished.record(path), Folder(path)
        is_scored = folder.results.exists()
        if is_scored or folder.has_weights() or (is_trial and finished.DIVERGED in record):
            parts = provenance.differing(record.get(provenance.KEY, {}), now)
            # One name may have been the package's scheme then and the user's now, or the reverse.
            own = {f"scheme {name}" for name in record.get(code.KEY, ())}
            parts += sorted(own ^ {part for part in now if part.startswith("scheme ")})
            return [part for part in parts if part != "test" or (is_scored and not is_trial)]
    return []
