"""From a sweep file to its runs, and the record of them that the report reads."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import re
import runpy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax import tasks, training
from relpos_jax.errors import InputError
from relpos_jax.runs import provenance
from relpos_jax.runs.folder import INCIDENTAL, Folder, departures
from relpos_jax.storage import paths, remote, versioned
from relpos_jax.tasks.base import Task
from relpos_jax.training import former_retrofit, warm_start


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
    is_planned: bool = True
    """False for plain runs that a report has gathered."""

    def save(self, workdir: epath.PathLike) -> None:
        path = epath.Path(workdir) / "sweeps" / f"{self.name}.json"
        values = dataclasses.asdict(self)
        del values["made_from"], values["is_planned"]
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

    With `sketch`, the data is read only for a task that cannot be traced without it. With
    `workdir`, a sweep that an earlier release began there keeps that release's settings.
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
    former = former_retrofit.kept(base, _begun(file.stem, workdir)) if workdir else {}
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
        variant = Variant(name, group, published, {**former, **overrides, **changes}, {})
        try:
            if fixed := sorted(changes.keys() & {"seed", *overrides}):
                raise InputError(f"It sets {fixed[0]}, which the seeds or a flag also set.")
            for seed in seeds:
                config = configs.load(source, {**variant.overrides, "seed": seed})
                training.check_config(config)
                variant.runs[str(seed)] = identity(config)
            _check_distinct(variant, variants)
            if not (sketch and _traces_without_data(config)):
                made_from.update(dict.fromkeys(variant.runs.values(), _rehearse(config)))
        except InputError as error:
            raise InputError(f"In the variant '{variant.title}' of {file}: {error}") from None
        variants.append(variant)

    definitions["sweep"](add)
    if not variants:
        raise InputError(f"sweep(add) in {file} never calls add.")
    return Sweep(file.stem, definitions["__doc__"] or "", variants, dict(overrides), made_from)


def identity(config: ConfigDict) -> str:
    """A name that two configs share if, and only if, they describe the same experiment."""
    used = {"scheme", "decoder_scheme"}
    used |= {name for field in used for name in re.findall(r"\w+", config.position.get(field, ""))}
    fields = {
        name: value
        for name, value in departures(config).items()
        if name not in INCIDENTAL
        and not (name.startswith("position.") and name.split(".")[1] not in used)
    }
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def _begun(name: str, workdir: epath.Path) -> Iterator[Folder]:
    """Yields the folders of the runs that the sweep of this name last planned in `workdir`."""
    remote.connect(workdir)
    for sweep in Sweep.stored(workdir):
        for variant in sweep.variants if sweep.name == name else ():
            yield from (Folder(run_folder(workdir, run)) for run in variant.runs.values())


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
        return provenance.of(task) | warm_start.fingerprint(config)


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
