"""The cases of each suite, each measured in a process of its own.

That gives each its own allocator and memory. And this process starts no JAX backend, which would
hold on to the accelerator.
"""

import dataclasses
import functools
import importlib.metadata
import multiprocessing
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

import jax

from relpos_jax.cli import allocator
from relpos_jax.diagnostics.benchmark import attention, language_model, structure, training
from relpos_jax.diagnostics.benchmark.race import Row, Rules
from relpos_jax.errors import RunError

STRUCTURED = (
    ("Causal attention", structure.causal, (1, 4096, 8, 64)),
    ("Clipped RoPE, causal", structure.clipped, (1, 8192, 8, 64)),
    ("Disentangled attention", structure.disentangled, (1, 2048, 8, 64)),
    ("A grid of 32 x 32", structure.grid, (4, 1024, 8, 64)),
    *(
        ("Given positions", structure.given_positions, shape)
        for shape in ((128, 32, 4, 32), (32, 128, 8, 64), (4, 512, 8, 64), (1, 2048, 8, 64))
    ),
)
USES: tuple[tuple[str, Callable[..., list[Row]]], ...] = (
    *(
        (
            "Scoring {} x {:,} tokens".format(*shape),
            functools.partial(language_model.scoring, shape),
        )
        for shape in language_model.SCORED
    ),
    (
        f"Generating {language_model.GENERATED} tokens after {language_model.PROMPT}",
        language_model.generation,
    ),
)


@dataclasses.dataclass(frozen=True)
class Case:
    suite: str
    title: str
    measure: Callable[[], list[Row]]
    shape: attention.Shape | None = None
    tuned_allocator: bool = False

    def run(self) -> dict[str, Any]:
        """Returns the case's entry in results.json."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                return process.submit(self._run_here).result()
            except BrokenExecutor:
                raise RunError(
                    f"The process for '{self.title}' died, perhaps for lack of memory. "
                    "Lower --memory_limit, or use smaller --shapes."
                ) from None

    def _run_here(self) -> dict[str, Any]:
        if self.tuned_allocator:
            allocator.keep_freed_memory()
        entry = {"suite": self.suite, "title": self.title, "shape": self.shape}
        return {**entry, "rows": self.measure(), "machine": _machine()}


def cases(
    suites: Sequence[str],
    shapes: Sequence[attention.Shape],
    schemes: Sequence[str],
    implementations: Sequence[str],
    dtype: str,
    overrides: dict[str, Any],
    rules: Rules,
    model: str = "",
) -> Iterator[Case]:
    changes = "".join(f", {name}={value}" for name, value in overrides.items())
    overrides = {**overrides, "model.dtype": dtype}
    if "attention" in suites:
        for shape in shapes:
            measure = functools.partial(
                attention.compare, shape, schemes, implementations, dtype, rules
            )
            yield Case(
                "attention", f"Attention: {attention.describe(shape)}, {dtype}", measure, shape
            )
    if "memory" in suites:
        longest = max(shapes, key=lambda shape: shape[1])
        measure = functools.partial(attention.memory, longest, schemes, dtype)
        yield Case(
            "memory", f"Memory, compiled only: {attention.describe(longest)}, {dtype}", measure
        )
    for title, compare, shape in STRUCTURED if "structure" in suites else ():
        measure = functools.partial(compare, shape, dtype, rules)
        yield Case("structure", f"{title}: {attention.describe(shape)}, {dtype}", measure)
    for name, size in training.SIZES.items():
        if f"step_{name}" in suites:
            measure = functools.partial(training.step, {**size, **overrides}, rules)
            yield Case(f"step_{name}", f"A training step: {name} size{changes}, {dtype}", measure)
    for name, function in (("trainer", training.trainer), ("decoding", training.decoding)):
        if name in suites:
            title = f"{name.capitalize()}: multi30k size{changes}, {dtype}, the commands' allocator"
            measure = functools.partial(function, overrides, rules)
            yield Case(name, title, measure, tuned_allocator=True)
    for title, use in USES if "pretrained" in suites else ():
        measure = functools.partial(use, model, dtype, rules)
        yield Case("pretrained", f"{title}: {model}, {dtype}", measure, tuned_allocator=True)


def _machine() -> dict[str, Any]:
    names = {d.name for d in importlib.metadata.distributions()} & {"torch", "transformers"}
    has_affinity = hasattr(os, "sched_getaffinity")
    return {
        "device": jax.devices()[0].device_kind,
        "architecture": platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count(),
        **{name: importlib.metadata.version(name) for name in ("jax", "flax", *sorted(names))},
    }
