"""The time and the memory of a training step's gradient, which compare across machines."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

from relpos_jax import config as configs
from relpos_jax.cli import allocator
from relpos_jax.studies.arena.entrants import SCHEME
from relpos_jax.sweeps import plan

_ROUNDS = 30


def measure(source: str, spelled: Sequence[str]) -> list[dict[str, float]]:
    """Returns each scheme's `time`, over that of `none` beside it, and its `mib` of temporaries.

    It is measured in a process of its own, since the caller leaves the chips to others.
    """
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, allocator.keep_freed_memory) as process:
        return process.submit(_measure, source, spelled).result()


def _measure(source: str, spelled: Sequence[str]) -> list[dict[str, float]]:
    if hasattr(os, "sched_setaffinity"):  # The ratios would otherwise depend on the core count.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    steps = {scheme: _compiled(source, scheme) for scheme in dict.fromkeys(["none", *spelled])}
    least = dict.fromkeys(steps, float("inf"))
    for _ in range(_ROUNDS):
        for scheme, (step, _) in steps.items():
            start = time.perf_counter()
            jax.block_until_ready(step())
            least[scheme] = min(least[scheme], time.perf_counter() - start)
    return [{"time": least[x] / least["none"], "mib": steps[x][1] / 2**20} for x in spelled]


def _compiled(source: str, scheme: str) -> tuple[Callable[[], Any], int]:
    with plan.quiet_task(configs.load(source, {SCHEME: scheme})) as task:
        task.prepare()
        key, batch = jax.random.key(0), jax.device_put(next(task.batches(0)))
        inputs = jax.jit(task.init)(key), batch, None, jax.random.split(key, task.config.data.rows)
        step: Any = jax.jit(jax.grad(lambda *x: task.loss(*x)[0])).lower(*inputs).compile()
    return lambda: step(*inputs), step.memory_analysis().temp_size_in_bytes
