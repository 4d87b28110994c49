"""The runs of a sweep's variants with other seeds than those that it was last started with."""

import dataclasses

from etils import epath
from ml_collections import ConfigDict

from relpos_jax.config.fields import identity
from relpos_jax.sweeps.plan import Sweep, stored_configs


def with_earlier(sweep: Sweep, workdir: epath.Path) -> Sweep:
    """A sweep's record has the seeds of its last start. The runs of other starts count too."""
    configs, variants = stored_configs(workdir), []
    listed = {name for variant in sweep.variants for name in variant.runs.values()}
    for variant in sweep.variants:
        runs = dict(variant.runs)
        for seed, name in variant.runs.items():
            planned = identity(configs[name]) if name in configs else name
            for other in sorted(configs.keys() - listed):
                if identity_at(configs[other], int(seed)) == planned:
                    runs.setdefault(str(configs[other].seed), other)
        if runs != variant.runs:
            runs = dict(sorted(runs.items(), key=lambda item: int(item[0])))
        variants.append(dataclasses.replace(variant, runs=runs))
    return dataclasses.replace(sweep, variants=variants)


def identity_at(config: ConfigDict, seed: int) -> str:
    """Returns the hash that the config would have with this seed."""
    return identity(ConfigDict({**config.to_dict(), "seed": seed}))
