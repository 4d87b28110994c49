"""The runs of a sweep's variants with other seeds than those that it was last started with."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Mapping

from etils import epath

from relpos_jax.config.fields import hashed
from relpos_jax.sweeps import tuning
from relpos_jax.sweeps.plan import Sweep, stored_experiments


class Earlier:
    """A sweep's record has the seeds of its last start. The runs of other starts count too."""

    def __init__(self, workdir: epath.Path) -> None:
        self._stored = stored_experiments(workdir)
        self._by_hash = functools.cache(self._index)

    def added_to(self, sweep: Sweep) -> Sweep:
        listed = {name for variant in sweep.variants for name in variant.folders}
        variants = [
            dataclasses.replace(x, runs=self.beside(x.runs, listed)) for x in sweep.variants
        ]
        return dataclasses.replace(sweep, variants=variants)

    def beside(self, runs: Mapping[str, str], listed: Collection[str] = ()) -> dict[str, str]:
        """Returns `runs` and those, if not `listed`, that differ from them in their seed alone."""
        found = dict(runs)
        for seed, name in runs.items():
            planned = hashed(self._stored[name]) if name in self._stored else name
            for other in self._by_hash(int(seed))[planned]:
                if other not in listed:
                    found.setdefault(str(self._stored[other]["seed"]), other)
        return found if found == runs else dict(sorted(found.items(), key=lambda x: int(x[0])))

    def _index(self, seed: int) -> dict[str, list[str]]:
        """Lists the runs, but no trial, under the hash that they would have with this seed."""
        found = collections.defaultdict(list)
        for name, experiment in self._stored.items():
            if experiment["seed"] not in tuning.SEEDS:
                found[hashed(experiment | {"seed": seed})].append(name)
        return found
