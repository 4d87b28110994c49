"""The file of `relpos evaluate`: one run's new scores, or those of every run of a sweep."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from relpos_jax import training
from relpos_jax.config import flatten
from relpos_jax.errors import InputError
from relpos_jax.runs import finished
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import paths, remote, versioned
from relpos_jax.storage.outputs import replacing_json
from relpos_jax.studies import collection, downstream
from relpos_jax.sweeps.plan import run_folder

logger = logging.getLogger(__name__)

_OUTPUTS = ".outputs"


@dataclasses.dataclass(frozen=True)
class Scores:
    """A file's contents. A run is known by the name of its folder."""

    path: epath.Path
    overrides: dict[str, Any]
    results: dict[str, dict[str, Any]]
    is_of_one_run: bool

    @classmethod
    def read(cls, file: epath.PathLike) -> "Scores":
        path = paths.locate(file)

        def parse(values: dict[str, Any]) -> "Scores":
            asked = values.pop("evaluated")
            results = {asked["run"]: values} if "run" in asked else values["runs"]
            return cls(path, asked["overrides"], results, "run" in asked)

        return versioned.read(path, parse, "Give the --output of `relpos evaluate`.")

    def outputs(self, run: epath.Path) -> epath.Path:
        """Returns the folder of the files behind a run's scores."""
        folder = self.path.with_suffix(_OUTPUTS)
        return folder if self.is_of_one_run else folder / _name(run)

    def of(self, run: epath.Path, stored: dict[str, Any]) -> dict[str, Any]:
        """Returns the scores of the run that has stored these results; none if it has none here."""
        found = self.results.get(_name(run), {})
        if found and any(found.get(x) != stored.get(x) for x in ("steps", "training_seconds")):
            raise InputError(
                f"{self.path} has the scores of another model than the one now in {run}. Run "
                "`relpos evaluate` again."
            )
        return found


def write(
    workdir: epath.PathLike,
    sweep: str | None,
    overrides: Mapping[str, Any],
    output: epath.PathLike,
    tasks: downstream.Tasks | None = None,
) -> Iterator[tuple[str, str]]:
    """Scores a run, or each finished one of a sweep, and yields its title and summary."""
    folder = Folder(workdir).path
    remote.connect(folder)
    is_of_one_run = collection.is_run(folder)
    titles = {folder: ""} if is_of_one_run else _finished_runs(folder, sweep)
    # Any text in a config may name a file.
    configs = [overrides, *(flatten(finished.record(run)) for run in titles)]
    inputs = [*titles, *(x for config in configs for x in config.values() if isinstance(x, str))]
    with replacing_json(output, [_OUTPUTS], inputs) as draft:
        scores = Scores(epath.Path(draft), dict(overrides), {}, is_of_one_run)
        for path, title in titles.items():
            if tasks:
                results, summary = tasks.score(path, scores.outputs(path))
            else:
                run = training.evaluate(path, overrides, outputs=scores.outputs(path))
                results, summary = run.results, run.summary()
            scores.results[_name(path)] = results
            yield title, summary
        if is_of_one_run:
            content = {**results, "evaluated": {"run": _name(folder), "overrides": overrides}}
        else:
            content = {"evaluated": {"overrides": overrides}, "runs": scores.results}
        versioned.write(draft, content)


def _finished_runs(workdir: epath.Path, name: str | None) -> dict[epath.Path, str]:
    variants = [x for sweep in collection.find([workdir], name) for x in sweep.variants]
    titles = {
        run_folder(workdir, run): f"{variant.title}, seed {seed}"
        for variant in variants
        for seed, run in variant.runs.items()
    }
    done = {run: title for run, title in titles.items() if (run / finished.RESULTS).exists()}
    total = len(titles) + sum(len(x.seeds) for x in variants if not x.runs)
    if not done:
        raise InputError(f"No run in {workdir} has finished, trials aside. Run its sweep first.")
    if len(done) < total:
        logger.warning("warning: only %d of %d runs have finished.", len(done), total)
    return done


def _name(run: epath.Path) -> str:
    return run.parent.name if run.name == finished.PREVIOUS else run.name
