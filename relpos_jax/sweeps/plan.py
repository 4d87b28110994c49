"""From a sweep file to its runs, and the record of them that the report reads."""

import contextlib
import dataclasses
import logging
import runpy
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax import tasks, training
from relpos_jax.config import fields
from relpos_jax.errors import InputError, checks
from relpos_jax.runs import finished, provenance
from relpos_jax.storage import paths, remote, versioned
from relpos_jax.sweeps import tuning
from relpos_jax.sweeps.tuning import Point, Tuning
from relpos_jax.tasks.base import Task
from relpos_jax.training import lineage, warm_start


@dataclasses.dataclass(frozen=True)
class Variant:
    """One call of `add`. The first of each group is its baseline."""

    name: str
    group: str
    published: float | None
    overrides: dict[str, Any]
    runs: dict[str, str]
    """The name of each seed's folder under `runs/`. If tuned, it has none until it is `settled`."""
    tuning: Tuning | None = None

    @property
    def title(self) -> str:
        return f"{self.group}: {self.name}" if self.group else self.name

    @property
    def seeds(self) -> list[str]:
        return list(self.runs or (self.tuning.points[0].runs if self.tuning else ()))

    @property
    def folders(self) -> list[str]:
        """The names of all runs that it may need."""
        points = self.tuning.points if self.tuning else []
        return [*self.runs.values(), *(x for p in points for x in (p.trial, *p.runs.values()))]

    def settled(self, workdir: epath.PathLike) -> "Variant":
        """Returns the variant with the settings and runs that its trials have chosen, if any."""
        try:
            chosen = self.tuning.choice(workdir).chosen if self.tuning else None
        except InputError as error:
            raise InputError(f"In the variant '{self.title}': {error}") from None
        if not chosen:
            return self
        overrides = self.overrides | chosen.settings
        return dataclasses.replace(self, overrides=overrides, runs=chosen.runs)


@dataclasses.dataclass(frozen=True)
class Sweep:
    name: str
    description: str
    variants: list[Variant]
    overrides: dict[str, Any]
    """What the command line set in all runs."""
    made_from: dict[str, provenance.MadeFrom] = dataclasses.field(default_factory=dict)
    """For each run, the data and code that `expand` found."""
    identities: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each run, the hash of its config. A new run's folder is named after it."""
    is_planned: bool = True
    """False for plain runs that a report has gathered."""

    file: str = ""
    """The config file that `expand` read."""

    def settled(self, workdir: epath.PathLike) -> "Sweep":
        return dataclasses.replace(self, variants=[x.settled(workdir) for x in self.variants])

    def save(self, workdir: epath.PathLike) -> None:
        path = epath.Path(workdir) / "sweeps" / f"{self.name}.json"
        values = dataclasses.asdict(self)
        del values["made_from"], values["identities"], values["is_planned"], values["file"]
        versioned.write(path, values)

    @classmethod
    def stored(cls, workdir: epath.PathLike) -> list["Sweep"]:
        """Every sweep that has been started in `workdir`."""

        def variant(tuning: Any = None, **others: Any) -> Variant:
            return Variant(**others, tuning=tuning and Tuning.of_record(tuning))

        def parse(record: dict[str, Any]) -> Sweep:
            variants = [variant(**values) for values in record["variants"]]
            return cls(record["name"], record["description"], variants, record["overrides"])

        files = sorted((epath.Path(workdir) / "sweeps").glob("*.json"))
        return [versioned.read(file, parse) for file in files]


def run_folder(workdir: epath.PathLike, run: str) -> epath.Path:
    """Returns the folder of one of `Variant.runs`, which for a plain run is a whole path."""
    return epath.Path(run) if paths.is_remote(run) else paths.locate(workdir) / "runs" / run


def expand(
    source: str,
    overrides: Mapping[str, Any],
    seeds: Sequence[int] | None,
    *,
    name: str | None = None,
    define: Callable[[Callable[..., None]], object] | None = None,
    sketch: bool = False,
    workdir: epath.Path | None = None,
) -> Sweep:
    """Lists and checks the runs of a sweep file. `overrides` apply to all of them.

    `name` and `define` take the place of the file's name and its `sweep(add)`. With `sketch`, the
    data is read only for a task that cannot be traced without it. A run that `workdir` holds
    already is found by its whole config, whatever its folder's name.
    """
    base = configs.load(source, overrides)
    file = configs.find(source)
    definitions = runpy.run_path(str(file))
    if not callable(define := define or definitions.get("sweep")):
        raise InputError(f"{file} must define sweep(add), which calls add once for each variant.")
    seeds = list(definitions.get("SEEDS", [base.seed]) if seeds is None else seeds)
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"The seeds are {seeds}; give at least one, and none twice.")
    if "seed" in overrides:
        raise InputError("A sweep sets each run's seed; use --seeds in place of --config.seed.")
    description = definitions["__doc__"] or ""
    sweep = Sweep(name or file.stem, description, [], dict(overrides), file=str(file))
    planner = _Planner(sweep, seeds, stored_experiments(workdir) if workdir else {}, sketch)
    define(planner.add)
    if not sweep.variants:
        raise InputError(f"sweep(add) in {file} never calls add.")
    idle = {name: x for name, x in planner.unread.items() if name not in planner.read}
    fields.refuse(idle, f"the sweep {file}")
    return sweep


def stored_experiments(workdir: epath.Path) -> dict[str, dict[str, Any]]:
    """Returns `fields.experiment` of each run in a sweep's folder, unless continued by hand."""
    remote.connect(workdir)
    found, parent = {}, workdir / "runs"
    for run in sorted(x for x in parent.iterdir() if x.is_dir()) if parent.is_dir() else ():
        with contextlib.suppress(InputError):  # not a run, or one of a task that is unknown here
            fields.refuse_changed_by_hand(record := finished.record(run), run)
            found[run.name] = fields.experiment(tasks.completed(configs.of_record(record)))
    return found


class _Planner:
    """Fills a sweep, by one call of `add` for each variant."""

    def __init__(
        self, sweep: Sweep, seeds: list[int], stored: Mapping[str, dict[str, Any]], sketch: bool
    ) -> None:
        self.sweep, self.seeds, self.sketch = sweep, seeds, sketch
        self.folders = {fields.hashed(experiment): name for name, experiment in stored.items()}
        self.unread: dict[str, Any] = {}
        self.read: set[str] = set()
        self.rehearsed: dict[str, provenance.MadeFrom] = {}

    def add(
        self,
        changes: Mapping[str, Any],
        *,
        name: str | None = None,
        group: str = "",
        published: float | None = None,
        tune: Mapping[str, Sequence[Any]] | None = None,
        choose_by: str | Sequence[str] = (),
        best: str | None = None,
    ) -> None:
        name, overrides = name or tuning.label(changes) or "base", self.sweep.overrides
        variant = Variant(name, group, published, {**overrides, **changes}, {})
        try:
            if fixed := sorted({*changes, *(tune or ())} & {"seed", *overrides}):
                raise InputError(f"It sets {fixed[0]}, which the seeds or a flag also set.")
            if both := sorted(changes.keys() & (tune or {}).keys()):
                raise InputError(f"It both sets and tunes {both[0]}. Leave one of them out.")
            if tune:
                names = tuning.checked_names(choose_by, best)
                seed = next(x for x in tuning.SEEDS if x not in self.seeds)
                points = self._points(variant.overrides, tune, seed)
                variant = dataclasses.replace(variant, tuning=Tuning(seed, points, names, best))
            elif choose_by or best:
                raise InputError("It has choose_by or best, but nothing to choose. Give it tune.")
            else:
                variant.runs.update(self._runs(variant.overrides, self.seeds))
            _check_distinct(variant, self.sweep.variants)
        except InputError as error:
            where = f"In the variant '{variant.title}' of {self.sweep.file}"
            raise InputError(f"{where}: {error}") from None
        self.sweep.variants.append(variant)

    def _points(self, changes: dict[str, Any], tune: Mapping[str, Any], seed: int) -> list[Point]:
        points: dict[str, Point] = {}
        for settings in tuning.grid(tune):
            runs = self._runs(changes | settings, [seed, *self.seeds])
            if (trial := runs.pop(str(seed))) in points:
                raise InputError(
                    f"Its trials of {tuning.label(points[trial].settings)} and of "
                    f"{tuning.label(settings)} are the same experiment. Does tune repeat a value, "
                    "or have an option of a scheme that position.scheme does not name?"
                )
            points[trial] = Point(settings, trial, runs)
        first, *others = (self.sweep.made_from[trial] for trial in points)
        if any({"valid", "test"} & {*provenance.differing(first, other)} for other in others):
            raise InputError(
                "Its trials differ in their validation or test data, so their scores would not "
                "compare. Make a variant of each."
            )
        return list(points.values())

    def _runs(self, changes: dict[str, Any], seeds: list[int]) -> dict[str, str]:
        """Checks one config, and returns the name of its folder for each seed."""
        config, runs = configs.load(self.sweep.file, changes), {}
        self.unread.update(fields.unread(config))
        self.read.update(fields.read_by(config))
        fields.accept(config, self.unread)
        for seed in seeds:
            checks.integer("seed", seed, 0)
            config.seed = seed
            identity = fields.identity(config)
            runs[str(seed)] = run = self.folders.get(identity, identity)
            self.sweep.identities[run] = identity
        config.seed = max(seeds)
        training.check_config(config)
        # The optimiser has no say in the data or the model.
        shape = {k: x for k, x in fields.read_by(config).items() if not k.startswith("optimizer.")}
        if (key := fields.hashed(shape)) not in self.rehearsed:
            is_sketched = self.sketch and _traces_without_data(config)
            self.rehearsed[key] = {} if is_sketched else _rehearse(config)
        self.sweep.made_from.update(dict.fromkeys(runs.values(), self.rehearsed[key]))
        return runs


def _check_distinct(variant: Variant, others: Sequence[Variant]) -> None:
    for other in others:
        if other.title == variant.title:
            raise InputError("Another variant has the same name; give each its own.")
        if other.group == variant.group and {*other.folders} == {*variant.folders}:
            raise InputError(
                f"It is the same experiment as '{other.name}'. Does it change options of a "
                "scheme that position.scheme does not name?"
            )


def _rehearse(config: ConfigDict) -> provenance.MadeFrom:
    """Reads the data and traces the model, as a run does before its first step."""
    with quiet_task(config) as task:
        warm_start.borrow_vocabulary(task)
        task.prepare()
        shapes = jax.eval_shape(task.init, jax.random.key(0))
        if config.train.init_from:
            warm_start.carried_over(task, shapes)
        lineage.trained_on(task)
        return lineage.made_from(task) | lineage.starting_weights(config)


def _traces_without_data(config: ConfigDict) -> bool:
    with quiet_task(config) as task:
        if task.sketch() is None:
            return False
        jax.eval_shape(task.init, jax.random.key(0))
        return True


@contextlib.contextmanager
def quiet_task(config: ConfigDict) -> Iterator[Task]:
    log = logging.getLogger("relpos_jax")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield tasks.find(config.task)(config, epath.Path(folder))
    finally:
        log.setLevel(level)
