"""The runs that sweeps need in one workdir. Final runs join them as their trials end."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

from etils import epath

from relpos_jax.errors import InputError, RunError
from relpos_jax.runs import code
from relpos_jax.storage import outputs, paths, remote
from relpos_jax.sweeps import changes, launch, tuning
from relpos_jax.sweeps.launch import Job
from relpos_jax.sweeps.plan import Sweep, Variant
from relpos_jax.sweeps.slots import Slot

logger = logging.getLogger(__name__)


class Schedule:
    """The runs of planned sweeps, or a `shard` of them. A run that several need is trained once."""

    def __init__(
        self, sweeps: Sequence[Sweep], workdir: epath.PathLike, shard: slice = slice(None)
    ) -> None:
        if len({sweep.name for sweep in sweeps}) < len(sweeps):
            raise InputError(f"The sweeps are {[x.name for x in sweeps]}. Give each its own name.")
        self.sweeps, self.workdir = sweeps, paths.locate(workdir)
        variants = [(sweep, variant) for sweep in sweeps for variant in sweep.variants]
        tuned = [(sweep, variant) for sweep, variant in variants if variant.tuning]
        # All variants come before the second seed, so that an unfinished sweep already compares.
        plain = _in_turn(self._finals(sweep, variant) for sweep, variant in variants)
        units = [*(set(x.folders) for _, x in tuned), *({job.folder.name} for job in plain)]
        own = set[str]().union(*_joined(units)[shard])
        self.undecided = [(sweep, x) for sweep, x in tuned if own.issuperset(x.folders)]
        """The tuned variants whose settings are not chosen yet."""
        self.jobs: list[Job] = []
        """Those that are known so far, done or not."""
        # Trials that run side by side are thus of different programs, and none compiles twice.
        self._add(_in_turn(self._trials(sweep, variant) for sweep, variant in self.undecided))
        self._add(job for job in plain if job.folder.name in own)
        self._choose(self.undecided)

    @property
    def total(self) -> int:
        """The number of runs, with the final ones that await a choice."""
        return len(self.jobs) + sum(len(x.seeds) for _, x in self.undecided)

    def warnings(self) -> str:
        """Says which stored scores are stale. Raises if further runs would not compare to them."""
        return changes.check(self.sweeps, self.workdir)

    def save(self) -> None:
        """Stores the records that a report reads."""
        remote.connect(self.workdir)
        outputs.check_outside_runs(self.workdir)
        try:
            for sweep in self.sweeps:
                sweep.save(self.workdir)
        except OSError as error:
            raise InputError(
                f"Cannot use {self.workdir} as a workdir: {error.strerror}. Give a folder that you "
                "may write to."
            ) from None

    def run(self, slots: Sequence[Slot], callback: Callable[[Job], object] = id) -> None:
        """Trains what is left, and then raises `RunError` if any of it has failed.

        `callback` gets each job once, when it ends or is found to be done.
        """

        def left(jobs: Iterable[Job]) -> Iterator[Job]:
            for job in jobs:
                if job.is_done:
                    callback(job)
                else:
                    yield job

        def then(job: Job) -> list[Job]:
            callback(job)
            waiting = [(sweep, x) for sweep, x in self.undecided if job.folder.name in x.folders]
            return list(left(self._choose(waiting)))

        changes.check(self.sweeps, self.workdir)
        self.save()
        failed = launch.run(list(left(self.jobs)), slots, then=then)
        lines = [f"  {job.title} ({job.log}): {job.failure}" for job in failed]
        lines = [f"{len(failed)} of {self.total} runs failed:", *lines] if failed else []
        for sweep, variant in self.undecided:
            assert variant.tuning
            why = "some of its trials have not finished."
            if variant.tuning.choice(self.workdir).all_diverged:
                why = "all its trials diverged. Add lower rates to its grid."
            lines.append(f"No settings were chosen for '{self._title(sweep, variant)}': {why}")
        if lines:
            raise RunError("\n".join(lines))

    def _choose(self, variants: Sequence[tuple[Sweep, Variant]]) -> list[Job]:
        """Adds, and returns, the final runs of those variants whose trials have all ended."""
        found = []
        for sweep, variant in list(variants):
            if (settled := variant.settled(self.workdir)).runs:
                chosen = {k: x for k, x in settled.overrides.items() if k not in variant.overrides}
                logger.info("Chose %s for %s", tuning.label(chosen), self._title(sweep, variant))
                self.undecided.remove((sweep, variant))
                found.append(self._finals(sweep, settled))
        return self._add(_in_turn(found))

    def _add(self, jobs: Iterable[Job]) -> list[Job]:
        count, known = len(self.jobs), {job.folder.name for job in self.jobs}
        for job in jobs:
            if job.folder.name not in known:
                known.add(job.folder.name)
                self.jobs.append(job)
        return self.jobs[count:]

    def _trials(self, sweep: Sweep, variant: Variant) -> Iterator[Job]:
        assert variant.tuning
        for point in variant.tuning.points:
            title = f"{self._title(sweep, variant)}, trial of {tuning.label(point.settings)}"
            fields = {**variant.overrides, **point.settings, "seed": variant.tuning.seed}
            yield self._job(title, sweep, point.trial, fields, is_trial=True)

    def _finals(self, sweep: Sweep, variant: Variant) -> Iterator[Job]:
        for seed, run in variant.runs.items():
            title = f"{self._title(sweep, variant)}, seed {seed}"
            yield self._job(title, sweep, run, {**variant.overrides, "seed": seed}, is_trial=False)

    def _job(
        self, title: str, sweep: Sweep, run: str, fields: dict[str, object], *, is_trial: bool
    ) -> Job:
        folder = self.workdir / "runs" / run
        # The run reads the file again, perhaps hours from now and after an edit.
        flags = [f"--config={sweep.file}", f"--workdir={folder}", f"--hash={sweep.identities[run]}"]
        flags += ["--trust_code"] * code.trusted.get()
        flags += [f"--config.{name}={value}" for name, value in fields.items()]
        return Job(title, folder, tuple(flags), is_trial)

    def _title(self, sweep: Sweep, variant: Variant) -> str:
        return f"{sweep.name}: {variant.title}" if len(self.sweeps) > 1 else variant.title


def _in_turn(lists: Iterable[Iterable[Job]]) -> list[Job]:
    """Returns the first of each, then the second of each, and so on."""
    return [job for row in itertools.zip_longest(*lists) for job in row if job]


def _joined(units: Iterable[set[str]]) -> list[set[str]]:
    """Merges the sets that overlap. Each then goes to one shard, which needs no other's runs."""
    found: list[set[str]] = []
    for unit in units:
        first, *others = [x for x in found if x & unit] or [unit]
        first.update(unit, *others)
        found = [x for x in found if x is first or not x & first] + [unit] * (first is unit)
    return found
