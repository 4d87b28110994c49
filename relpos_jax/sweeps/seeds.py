"""The runs of a sweep's variants with other seeds than those that it was last started with."""

import contextlib
import dataclasses

from etils import epath
from ml_collections import ConfigDict

from relpos_jax.errors import InputError
from relpos_jax.runs.folder import config_of
from relpos_jax.storage import finished
from relpos_jax.sweeps.plan import Sweep, identity


def with_earlier(sweep: Sweep, workdir: epath.Path) -> Sweep:
    """A sweep's record has the seeds of its last start. The runs of other starts count too."""
    parent = workdir / "runs"
    listed = {name for variant in sweep.variants for name in variant.runs.values()}
    others = (
        [x for x in sorted(parent.iterdir()) if x.name not in listed] if parent.is_dir() else []
    )
    configs = {run.name: config for run in others if (config := _config(run))}
    if not configs:
        return sweep
    variants = []
    for variant in sweep.variants:
        runs = dict(variant.runs)
        for seed, name in variant.runs.items():
            # A scheme that only the sweep file registers changes the hash, but alike for both.
            stored_config = _config(parent / name)
            known_as = {name, identity(stored_config) if stored_config else name}
            for other, config in configs.items():
                if identity_at(config, int(seed)) in known_as:
                    runs.setdefault(str(config.seed), other)
        ordered = dict(sorted(runs.items(), key=lambda item: int(item[0])))
        variants.append(
            dataclasses.replace(variant, runs=ordered if runs != variant.runs else runs)
        )
    return dataclasses.replace(sweep, variants=variants)


def _config(run: epath.Path) -> ConfigDict | None:
    with contextlib.suppress(InputError):  # not a run, or one of a task that is unknown here
        if run.is_dir():
            return config_of(finished.record(run))
    return None


def identity_at(config: ConfigDict, seed: int) -> str:
    """Returns the hash that the config would have with this seed."""
    return identity(ConfigDict({**config.to_dict(), "seed": seed}))
