"""From a sweep file to its runs, and the record of them that the report reads."""

import contextlib
import dataclasses
import logging
import runpy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax import tasks, training
from relpos_jax.config import fields
from relpos_jax.config.fields import identity
from relpos_jax.errors import InputError
from relpos_jax.runs import finished, provenance
from relpos_jax.storage import paths, remote, versioned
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
    """The name of each seed's folder under `runs/`."""

    @property
    def title(self) -> str:
        return f"{self.group}: {self.name}" if self.group else self.name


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

    def save(self, workdir: epath.PathLike) -> None:
        path = epath.Path(workdir) / "sweeps" / f"{self.name}.json"
        values = dataclasses.asdict(self)
        del values["made_from"], values["identities"], values["is_planned"]
        versioned.write(path, values)

    @classmethod
    def stored(cls, workdir: epath.PathLike) -> list["Sweep"]:
        """Every sweep that has been started in `workdir`."""
        records = map(versioned.read, sorted((epath.Path(workdir) / "sweeps").glob("*.json")))
        return [
            cls(r["name"], r["description"], [Variant(**v) for v in r["variants"]], r["overrides"])
            for r in records
        ]


def run_folder(workdir: epath.PathLike, run: str) -> epath.Path:
    """Returns the folder of one of `Variant.runs`, which for a plain run is a whole path."""
    return epath.Path(run) if paths.is_remote(run) else paths.locate(workdir) / "runs" / run


def expand(
    source: str,
    overrides: Mapping[str, Any],
    seeds: Sequence[int] | None,
    *,
    sketch: bool = False,
    workdir: epath.Path | None = None,
) -> Sweep:
    """Lists and checks the runs of a sweep file. `overrides` apply to all of them.

    With `sketch`, the data is read only for a task that cannot be traced without it. A run that
    `workdir` holds already is found by its whole config, whatever its folder's name.
    """
    base = configs.load(source, overrides)
    file = configs.find(source)
    definitions = runpy.run_path(str(file))
    if not callable(definitions.get("sweep")):
        raise InputError(f"{file} must define sweep(add), which calls add once for each variant.")
    seeds = list(definitions.get("SEEDS", [base.seed]) if seeds is None else seeds)
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"The seeds are {seeds}; give at least one, and none twice.")
    if "seed" in overrides:
        raise InputError("A sweep sets each run's seed; use --seeds in place of --config.seed.")
    stored = stored_configs(workdir) if workdir else {}
    folders = {identity(config): name for name, config in stored.items()}
    identities: dict[str, str] = {}
    unread: dict[str, Any] = {}
    read: set[str] = set()
    variants: list[Variant] = []
    made_from: dict[str, provenance.MadeFrom] = {}

    def add(
        changes: Mapping[str, Any],
        *,
        name: str | None = None,
        group: str = "",
        published: float | None = None,
    ) -> None:
        name = name or ", ".join(f"{field}={value}" for field, value in changes.items()) or "base"
        variant = Variant(name, group, published, {**overrides, **changes}, {})
        try:
            if fixed := sorted(changes.keys() & {"seed", *overrides}):
                raise InputError(f"It sets {fixed[0]}, which the seeds or a flag also set.")
            for seed in seeds:
                config = configs.load(source, {**variant.overrides, "seed": seed})
                unread.update(fields.unread(config))
                read.update(fields.read_by(config))
                fields.accept(config, unread)
                training.check_config(config)
                hashed = identity(config)
                variant.runs[str(seed)] = folders.get(hashed, hashed)
                identities[variant.runs[str(seed)]] = hashed
            _check_distinct(variant, variants)
            if not (sketch and _traces_without_data(config)):
                made_from.update(dict.fromkeys(variant.runs.values(), _rehearse(config)))
        except InputError as error:
            raise InputError(f"In the variant '{variant.title}' of {file}: {error}") from None
        variants.append(variant)

    definitions["sweep"](add)
    if not variants:
        raise InputError(f"sweep(add) in {file} never calls add.")
    fields.refuse({name: x for name, x in unread.items() if name not in read}, f"the sweep {file}")
    description = definitions["__doc__"] or ""
    return Sweep(file.stem, description, variants, dict(overrides), made_from, identities)


def stored_configs(workdir: epath.Path) -> dict[str, ConfigDict]:
    """Returns the config of each run in a sweep's folder, but those that were continued by hand."""
    remote.connect(workdir)
    found, parent = {}, workdir / "runs"
    for run in sorted(x for x in parent.iterdir() if x.is_dir()) if parent.is_dir() else ():
        with contextlib.suppress(InputError):  # not a run, or one of a task that is unknown here
            if not changed_by_hand(record := finished.record(run)):
                found[run.name] = tasks.completed(configs.of_record(record))
    return found


def changed_by_hand(record: Mapping[str, Any]) -> list[str]:
    """Describes the changes that have made a run another than the one that it began as."""
    changes = (item for resume in record.get("history", []) for item in resume["changes"].items())
    return [f"{name} {change}" for name, change in changes if name not in fields.INCIDENTAL]


def _check_distinct(variant: Variant, others: Sequence[Variant]) -> None:
    for other in others:
        if other.title == variant.title:
            raise InputError("Another variant has the same name; give each its own.")
        if other.group == variant.group and other.runs == variant.runs:
            raise InputError(
                f"It is the same experiment as '{other.name}'. Does it change options of a "
                "scheme that position.scheme does not name?"
            )


def _rehearse(config: ConfigDict) -> provenance.MadeFrom:
    """Reads the data and traces the model, as a run does before its first step."""
    with _quiet_task(config) as task:
        warm_start.borrow_vocabulary(task)
        task.prepare()
        shapes = jax.eval_shape(task.init, jax.random.key(0))
        if config.train.init_from:
            warm_start.carried_over(task, shapes)
        lineage.trained_on(task)
        return lineage.made_from(task) | lineage.starting_weights(config)


def _traces_without_data(config: ConfigDict) -> bool:
    with _quiet_task(config) as task:
        if task.sketch() is None:
            return False
        jax.eval_shape(task.init, jax.random.key(0))
        return True


@contextlib.contextmanager
def _quiet_task(config: ConfigDict) -> Iterator[Task]:
    log = logging.getLogger("relpos_jax")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield tasks.find(config.task)(config, epath.Path(folder))
    finally:
        log.setLevel(level)
