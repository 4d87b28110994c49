"""What a sweep's runs have stored so far."""

import dataclasses
import functools
import json
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from relpos_jax import tasks
from relpos_jax.config import fields, flatten, of_record, override
from relpos_jax.errors import InputError
from relpos_jax.runs import code, finished, provenance, software
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import versioned
from relpos_jax.studies import downstream
from relpos_jax.studies.rescoring import Scores
from relpos_jax.sweeps.plan import Sweep, Variant, run_folder
from relpos_jax.sweeps.tuning import Choice
from relpos_jax.tasks.base import Task
from relpos_jax.tasks.translation import outputs


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One run, finished or not."""

    seed: str
    folder: Folder
    scores: Scores | None = None
    """If given, they take the place of the run's own."""
    is_planned: bool = True

    @functools.cached_property
    def results(self) -> dict[str, Any]:
        """Empty until the run has finished."""
        if not self.folder.results.exists():
            return {}
        if self.is_planned:
            fields.refuse_changed_by_hand(self._record, self.folder.path)
        stored = finished.results(self.folder.path)
        return self.scores.of(self.folder.path, stored) if self.scores else stored

    @functools.cached_property
    def made_from(self) -> provenance.MadeFrom:
        return self.results.get(provenance.KEY, {})

    @property
    def _outputs(self) -> epath.Path:
        return self.scores.outputs(self.folder.path) if self.scores else self.folder.path

    @functools.cached_property
    def _config(self) -> ConfigDict:
        config = tasks.completed(of_record(self._record))
        override(config, self.scores.overrides if self.scores and self.results else {})
        return config

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return flatten(self._config.to_dict()) if self._record else {}

    @functools.cached_property
    def _record(self) -> dict[str, Any]:
        return versioned.read(self.folder.record) if self.folder.record.exists() else {}

    @property
    def code(self) -> list[str]:
        """What the run was started and resumed with, without repeats."""
        sittings = [self._record, *self._record.get("history", [])]
        return list(dict.fromkeys(software.label(x) for x in sittings if "versions" in x))

    @property
    def state(self) -> str:
        if self.scores and not self.results and self.folder.results.exists():
            return "not scored"
        if self.results:
            return "finished"
        if finished.DIVERGED in self._record:
            return "diverged"
        return "started" if self._record else "new"

    def curve(self, name: str) -> list[tuple[int, float]]:
        """The logged steps and values of one metric."""
        text = self.folder.metrics.read_text() if self.folder.metrics.exists() else ""
        # What follows the last line end is still being written.
        rows = map(json.loads, text.split("\n")[:-1])
        return [(row["step"], row[name]) for row in rows if name in row]

    @property
    def has_lines(self) -> bool:
        return outputs.are_kept(self._outputs, "test")

    def lines(self, kind: str) -> list[str]:
        return outputs.read(self._outputs, "test", kind)

    @functools.cached_property
    def task(self) -> Task:
        code.check(self._config.task)
        return tasks.find(self._config.task)(self._config, self._outputs)

    @property
    def compared_by(self) -> dict[str, Any] | None:
        """What the harness said, or the user's task, if asking that again would import it."""
        can_ask = code.may_import(self._config.task) and downstream.KEY not in self.results
        return None if can_ask else self.results.get("compared_by")


@dataclasses.dataclass(frozen=True)
class Arm:
    """A variant and its runs."""

    variant: Variant
    runs: list[Outcome]
    choice: Choice | None = None
    """If it is tuned."""

    @property
    def trials(self) -> int:
        """How many settings it had to choose from."""
        return len(self.choice.trials) if self.choice else 1

    @property
    def finished(self) -> list[Outcome]:
        return [run for run in self.runs if run.results]

    def paired(self, other: "Arm") -> list[tuple[Outcome, Outcome]]:
        """The finished runs of both that have the same seed."""
        return [(a, b) for a in self.finished for b in other.finished if a.seed == b.seed]

    def values(self, name: str) -> list[float]:
        values = (run.results.get(name) for run in self.finished)
        return [value for value in values if isinstance(value, int | float)]


def groups(
    sweep: Sweep, workdir: epath.PathLike, scores: Scores | None = None
) -> dict[str, list[Arm]]:
    """Takes a sweep that is `settled`."""
    found: dict[str, list[Arm]] = {}
    for variant in sweep.variants:
        runs = [
            Outcome(seed, Folder(run_folder(workdir, name)), scores, sweep.is_planned)
            for seed, name in variant.runs.items()
        ]
        choice = variant.tuning.choice(workdir) if variant.tuning else None
        found.setdefault(variant.group, []).append(Arm(variant, runs, choice))
    return found


def metric(arms: list[Arm], wanted: str | None) -> str:
    """The entry of results.json to compare: `wanted`, or else the task's main score."""
    names = {
        name for arm in arms for run in arm.finished for name in run.results if arm.values(name)
    }
    if not names:
        return wanted or "score"
    first = next(run for arm in arms for run in arm.finished)
    stored = first.compared_by
    name = wanted or (stored["metric"] if stored else first.task.main_metric(names))
    sizes = ({*arm.values("tokens"), *arm.values("vocab_size")} for arm in arms if arm.finished)
    if not wanted and "bits_per_byte" in names and len(set(map(frozenset, sizes))) > 1:
        return "bits_per_byte"  # Perplexities compare only under one vocabulary.
    if name in names:
        return name
    raise InputError(f"Set --metric to one of the runs' numbers: {', '.join(sorted(names))}.")


def translates(arms: list[Arm]) -> bool:
    runs = [run for arm in arms for run in arm.finished]
    return bool(runs) and all("signature" in run.results for run in runs)


def check_comparable(arms: list[Arm], metric: str) -> None:
    """Refuses a group whose runs show that they were not scored alike on one test set."""
    runs = [run for arm in arms for run in arm.finished]
    if all(run.compared_by for run in runs):
        known = filter(None, (run.results["compared_by"]["sha256"] for run in runs))
        facts = [{"`scored_on`": digest} for digest in known]
    else:
        facts = [run.task.scored_on(run.results, metric) for run in runs]
    for name in dict.fromkeys(name for of_run in facts for name in of_run):
        first, *others = (of_run[name] for of_run in facts if name in of_run)
        if any(other != first for other in others):
            raise InputError(
                f"The variants {', '.join(arm.variant.title for arm in arms)} differ in their "
                f"{name}, so their {metric} cannot be compared. Give each test set its own "
                "`group` in the sweep file, and run the sweep again to record that."
            )
