"""Tuning and training entrants in the events, as one sweep for each event."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tqdm
from etils import epath
from tqdm.contrib.logging import logging_redirect_tqdm

from relpos_jax import config as configs
from relpos_jax import schemes, testing
from relpos_jax.config import fields
from relpos_jax.errors import InputError, RunError
from relpos_jax.runs import finished, software
from relpos_jax.schemes import table
from relpos_jax.storage import atomic
from relpos_jax.studies.arena import costs
from relpos_jax.studies.arena.entrants import COLUMNS, CONTROL, ENTRANTS, RATE, SEEDS, Entrant
from relpos_jax.studies.arena.events import Event
from relpos_jax.studies.arena.standings import SCORES, Row, Standings
from relpos_jax.sweeps import plan, schedule
from relpos_jax.sweeps.slots import Slot

logger = logging.getLogger(__name__)

_CONFIG = '''\
"""{event.description}"""

from pathlib import Path

from relpos_jax.config import load, of_script


def get_config():
    for file in {files!r}:
        of_script(Path(file))
    return load({event.source!r}, {event.changes!r})
'''


def run_file(file: str | None) -> dict[str, Any]:
    """Runs the file that registers a user's scheme. Returns `config.position`, if it has one."""
    if file is None:
        return {}
    if not file.endswith(".py") or not Path(file).is_file():
        raise InputError(f"--config is {file}. Give the Python file that registers your scheme.")
    config = configs.of_script(Path(file))
    for name in table.names_in({"scheme": ",".join(ENTRANTS)}):
        if table.SCHEMES.get(name) in table.SOURCES:
            raise InputError(
                f"{file} registers a scheme named {name!r}, as one of our entrants is, and the two "
                f"would be mixed up. Give yours another `name`, such as 'my_{name}'."
            )
    return {} if config is None else config.position.to_dict()


@dataclasses.dataclass
class Contest:
    """What one command trains: a `newcomer`, and those of our entrants that `stored` lacks."""

    events: Sequence[Event]
    stored: Standings
    workdir: epath.Path
    newcomer: Entrant | None = None
    file: str | None = None
    """Registers the newcomer's scheme."""

    def __post_init__(self) -> None:
        self._position = run_file(self.file)
        self.file = self.file and str(Path(self.file).resolve())
        if self.newcomer and self.newcomer.name in ENTRANTS:
            self.newcomer = dataclasses.replace(self.newcomer, name=f"{self.newcomer.name} (new)")

    def check(self) -> None:
        """Raises unless the newcomer's scheme is sound, with each value of its option."""
        if self.newcomer is None:
            return
        for spelled in self.newcomer.candidates(self._position, self.events[0].length):
            logger.info("Checking %s.", spelled)
            try:
                testing.check_scheme(schemes.from_config({"scheme": spelled}))
            except AssertionError as error:
                raise InputError(f"{spelled} cannot enter until this is mended: {error}") from None

    @functools.cached_property
    def work(self) -> schedule.Schedule:
        """The runs, whose configs, data and models have been checked."""
        work = schedule.Schedule(list(filter(None, map(self._plan, self.events))), self.workdir)
        _refuse_stale(work)
        return work

    def train(self, slots: Sequence[Slot]) -> tuple[Standings, Standings]:
        """Returns the standings with the new scores, and the control's scores apart."""
        work, events = self.work, {event.name: event for event in self.events}
        bar = tqdm.tqdm(desc="arena", total=work.total, unit="run", disable=None)
        try:
            with bar, logging_redirect_tqdm([logging.getLogger("relpos_jax")]):
                work.run(slots, lambda job: bar.update())
        except RunError:
            if not all(job.state in ("finished", "diverged") for job in work.jobs):
                raise  # To diverge is to lose, but any other failure leaves no score.
        _refuse_stale(work)  # Each run reads the code anew, and it may have been edited meanwhile.
        found, control = self.stored, Standings()
        for sweep in work.sweeps:
            for variant in sweep.settled(self.workdir).variants:
                if variant.tuning:
                    found += self._scores(events[sweep.name], variant)
                else:
                    control += self._scores(events[sweep.name], variant)
        return found, control

    def costs(self, standings: Standings) -> Standings:
        """Returns the costs that the standings lack."""
        found = Standings()
        for event in self.events:
            of_each = (standings.of(scheme, event.name) for scheme in standings.schemes)
            if rows := [x.results[0] for x in of_each if not x.costs]:
                logger.info("Measuring time and memory in %s.", event.name)
                measured = costs.measure(self._source(event), [x["spelled"] for x in rows])
                for row, cost in zip(rows, measured, strict=True):
                    found.costs.append({"scheme": row["scheme"], "event": event.name, **cost})
        return found

    def _source(self, event: Event) -> str:
        """Writes the event's config file, which each run's process reads for itself.

        It is named after its text, so no other command can change it. No import can find it.
        """
        text = _CONFIG.format(event=event, files=[self.file] if self.file else [])
        path = self.workdir / "events" / f"{event.name}-{fields.hashed({'text': text})}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write(path, text.encode())
        return str(path)

    def _plan(self, event: Event) -> plan.Sweep | None:
        stored = self.stored.only([event.name])
        if any(row["fingerprint"] != event.fingerprint for row in stored.results):
            raise InputError(
                f"The stored standings of {event.name} are of other data or settings than it has "
                "here. Restore those, or give --afresh to train every entrant."
            )
        entered = [x for x in ENTRANTS.values() if x.name not in stored.schemes]
        entered += [self.newcomer] if self.newcomer else []

        def define(add: Callable[..., None]) -> None:
            for entrant in entered:
                position = self._position if entrant is self.newcomer else {}
                candidates = entrant.candidates(position, event.length)
                _check_reach(event, candidates)
                tune = entrant.grid(candidates, event.config[RATE])
                add({}, name=entrant.name, tune=tune, choose_by=event.measure.validation)
            for row in stored.of(CONTROL, event.name).results[:1] if self.newcomer else ():
                add({field: row[column] for column, field in COLUMNS.items()}, name=CONTROL)

        if not entered:
            return None
        logger.info("Planning %s.", event.name)
        source, name = self._source(event), event.name
        return plan.expand(source, {}, SEEDS, name=name, define=define, workdir=self.workdir)

    def _scores(self, event: Event, variant: plan.Variant) -> Standings:
        found, measure, edge = Standings(), event.measure, ""
        settings = variant.overrides

        def row(settings: Mapping[str, Any]) -> Row:
            chosen = {column: settings[field] for column, field in COLUMNS.items()}
            return {"scheme": variant.name, "event": event.name, **chosen}

        if variant.tuning:
            choice = variant.tuning.choice(self.workdir)
            edge = choice.edges.get(RATE, "")
            settings = (choice.chosen or variant.tuning.points[0]).settings
            names = dict(zip([f"valid_{x}" for x in SCORES], measure.validation, strict=True))
            for point in variant.tuning.points:
                found.trials.append(row(point.settings) | self._read(point.trial, names))
        names = {column: getattr(measure, column) for column in (*SCORES, "baseline")}
        for seed in SEEDS:
            run = variant.runs.get(str(seed))
            made_from = {"fingerprint": event.fingerprint, "code": self._code(run)}
            scores = {"seed": seed, **self._read(run, names)}
            found.results.append(row(settings) | scores | {"edge": edge} | made_from)
        return found

    def _read(self, run: str | None, names: Mapping[str, str]) -> dict[str, float]:
        if (
            run is None
            or finished.state(folder := plan.run_folder(self.workdir, run)) == "diverged"
        ):
            return dict.fromkeys(names, math.nan)
        return {column: finished.results(folder)[name] for column, name in names.items()}

    def _code(self, run: str | None) -> str:
        return software.label(finished.record(plan.run_folder(self.workdir, run))) if run else ""


def _refuse_stale(work: schedule.Schedule) -> None:
    if stale := work.warnings():
        raise InputError(f"{stale} Or use another --workdir.")


def _check_reach(event: Event, candidates: Sequence[str]) -> None:
    """A language model would train all the same, and then have no score on the long input."""
    if longest := event.config.evaluation.get("stretch_length"):
        for spelled in candidates:
            schemes.from_config({"scheme": spelled}).check_length(longest)
