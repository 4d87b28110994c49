"""Which runs a report is of: those of a workdir's sweeps, or plain run folders."""

import os
from collections.abc import Sequence

from etils import epath

from relpos_jax.config import fields, flatten, of_record
from relpos_jax.errors import InputError, checks
from relpos_jax.runs import finished
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import paths, remote
from relpos_jax.sweeps import seeds, tuning
from relpos_jax.sweeps.plan import Sweep, Variant

# Plain runs are compared only if these are alike.
_OF_THE_TEST = ("task", "data.corpus", "data.problem", "data.test", "data.source", "data.target")


def find(workdirs: Sequence[epath.PathLike], name: str | None) -> list[Sweep]:
    """Returns the sweeps of a workdir, or the named one. Plain runs make up a sweep of their own.

    Each of `workdirs` is then a run's folder, or holds such folders.
    """
    folders = [Folder(workdir).path for workdir in workdirs]
    for folder in folders:
        remote.connect(folder)
    if len(folders) == 1 and (stored := Sweep.stored(folders[0])):
        if name is not None:
            checks.choice("--sweep", name, [sweep.name for sweep in stored])
        chosen = (sweep for sweep in stored if name in (None, sweep.name))
        earlier = seeds.Earlier(folders[0])
        return [earlier.added_to(sweep.settled(folders[0])) for sweep in chosen]
    runs = list(dict.fromkeys(run for folder in folders for run in _runs_in(folder)))
    if name is not None:
        raise InputError(f"--sweep is {name!r}, but no sweep has been started in {workdirs[0]}.")
    return [Sweep("runs", "", _as_variants(runs), {}, is_planned=False)]


def is_run(folder: epath.Path) -> bool:
    return paths.exists(folder / finished.RECORD)


def _runs_in(folder: epath.Path) -> list[epath.Path]:
    if is_run(folder):
        return [folder]
    inner = sorted(x for x in folder.iterdir() if x.is_dir()) if folder.is_dir() else []
    if runs := [run for run in inner if is_run(run) and not _is_trial(run)]:
        return runs
    raise InputError(
        f"No sweep has been started in {folder}, and it holds no run. Give one sweep's --workdir, "
        "or the folders of runs."
    )


def _is_trial(run: epath.Path) -> bool:
    return finished.record(run)["seed"] in tuning.SEEDS


def _as_variants(runs: Sequence[epath.Path]) -> list[Variant]:
    """Runs that differ in their seed alone are one variant, named after the first."""
    variants: list[tuple[str, Variant]] = []
    is_unique = len({run.name for run in runs}) == len(runs)
    for run in runs:
        config = of_record(finished.record(served := finished.serving(run)))
        seed, experiment = str(config.seed), fields.hashed(fields.experiment(config) | {"seed": 0})
        variant = next((x for key, x in variants if key == experiment and seed not in x.runs), None)
        if variant is None:
            tested = flatten(config.to_dict())
            tested["data.test"] = tested.get("data.test") or tested.get("data.train")
            group = ", ".join(str(tested[name]) for name in _OF_THE_TEST if tested.get(name))
            variant = Variant(run.name if is_unique else os.fspath(run), group, None, {}, {})
            variants.append((experiment, variant))
        variant.runs[seed] = os.fspath(served)
    return [variant for _, variant in variants]
