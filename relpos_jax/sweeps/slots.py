"""Sharing a machine's cores and chips out among jobs."""

import dataclasses
import os
import subprocess
import sys
from collections.abc import Sequence

import numpy as np

from relpos_jax.errors import InputError, RunError

# A chip of TPU v2, v3 or 7x is two devices, which have the same coordinates.
_COUNT_CHIPS = """
import jax
platform = jax.default_backend()
print(platform, len({str(x.coords if platform == "tpu" else x.id) for x in jax.local_devices()}))
"""


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one job may use. With no cores listed, it may use all."""

    cores: tuple[int, ...] = ()
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


def of_this_machine(jobs: int | None) -> list[Slot]:
    """With None, there is a job for each core, or on an accelerator for each chip."""
    if jobs == 1:
        return [Slot()]
    # Asked in another process, since this one would keep the chips.
    answer = subprocess.run([sys.executable, "-c", _COUNT_CHIPS], capture_output=True, text=True)
    if answer.returncode:
        raise RunError(f"JAX cannot list this machine's devices:\n{answer.stderr}")
    platform, chips = answer.stdout.split()[-2:]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    jobs = jobs or (len(cores) or 1 if platform == "cpu" else int(chips))
    return share_out(jobs, cores, platform, int(chips))


def share_out(jobs: int, cores: Sequence[int], platform: str, chips: int) -> list[Slot]:
    """Gives each job its own cores, and on an accelerator one chip."""
    most, what = (len(cores) or jobs, "cores") if platform == "cpu" else (chips, "chips")
    if jobs > most:
        raise InputError(
            f"--jobs is {jobs}, but this machine has {most} {what}; give at most that."
        )
    shares = np.array_split(np.array(cores, int), jobs)
    return [Slot(tuple(x.tolist()), _only_chip(platform, i)) for i, x in enumerate(shares)]


def _only_chip(platform: str, index: int) -> dict[str, str]:
    if platform == "cpu":
        return {}
    name = "TPU_VISIBLE_CHIPS" if platform == "tpu" else "CUDA_VISIBLE_DEVICES"
    # The user may already have kept some chips for others.
    chip = os.environ[name].split(",")[index] if os.environ.get(name) else str(index)
    alone = {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1"}
    return {name: chip, **(alone if platform == "tpu" else {})}
