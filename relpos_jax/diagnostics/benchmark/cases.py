"""The cases of each suite, each measured in a process of its own.

That gives each its own memory. And this process starts no JAX backend, which would
hold on to the accelerator.
"""

import dataclasses
import importlib.metadata
import multiprocessing
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from typing import Any

import jax

from relpos_jax.cli import allocator
from relpos_jax.diagnostics.benchmark import attention, language_model, structure, training
from relpos_jax.diagnostics.benchmark.race import Contenders, Row, Rules, race
from relpos_jax.errors import RunError

CAUSAL = ((16, 128, 4, 24), (4, 512, 8, 64), (1, 8192, 4, 64))
_LONG = (1, 4096, 8, 64)
STRUCTURED = (
    ("Causal attention", structure.causal, _LONG),
    ("Clipped RoPE, causal", structure.clipped, (1, 8192, 8, 64)),
    ("Disentangled attention", structure.disentangled, (1, 2048, 8, 64)),
    ("A grid of 32 x 32", structure.grid, (4, 1024, 8, 64)),
    *(
        ("Given positions", structure.given_positions, shape)
        for shape in ((128, 32, 4, 32), (32, 128, 8, 64), (4, 512, 8, 64), (1, 2048, 8, 64))
    ),
)


@dataclasses.dataclass(frozen=True)
class Case:
    suite: str
    title: str
    measure: Callable[[], list[Row]]
    shape: attention.Shape | None = None

    def run(self) -> dict[str, Any]:
        """Returns the case's entry in results.json."""
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, allocator.keep_freed_memory) as process:
            try:
                return process.submit(self._run_here).result()
            except BrokenExecutor:
                raise RunError(
                    f"The process for '{self.title}' died, perhaps for lack of memory. "
                    "Lower --memory_limit, or use smaller --shapes."
                ) from None

    def _run_here(self) -> dict[str, Any]:
        entry = {"suite": self.suite, "title": self.title, "shape": self.shape}
        return {**entry, "rows": self.measure(), "machine": _machine()}


def cases(
    shapes: Sequence[attention.Shape],
    schemes: Sequence[str],
    implementations: Sequence[str],
    dtype: str,
    overrides: dict[str, Any],
    rules: Rules,
    model: str,
) -> Iterator[Case]:
    """Those of every suite."""

    def raced(contenders: Callable[..., Contenders], *args: Any) -> Callable[[], list[Row]]:
        return partial(_race, partial(contenders, *args), rules)

    changes = "".join(f", {name}={value}" for name, value in overrides.items())
    overrides = {**overrides, "model.dtype": dtype}
    for shape in shapes:
        compare = partial(attention.compare, shape, schemes, implementations, dtype, rules)
        yield Case("attention", f"Attention: {attention.describe(shape)}, {dtype}", compare, shape)
    for shape in CAUSAL:
        title = f"Causal, beside PyTorch: {attention.describe(shape)}, {dtype}"
        yield Case("causal", title, raced(attention.causal, shape, dtype))
    longest = max(shapes, key=lambda shape: shape[1])
    title = f"Memory, compiled only: {attention.describe(longest)}, {dtype}"
    yield Case("memory", title, partial(attention.memory, longest, schemes, dtype))
    for title, contenders, shape in STRUCTURED:
        title = f"{title}: {attention.describe(shape)}, {dtype}"
        yield Case("structure", title, raced(contenders, shape, dtype))
    title = f"Sinks and scans, causal: {attention.describe(_LONG)}, {dtype}"
    yield Case("scans", title, raced(structure.beyond_softmax, _LONG, dtype))
    for name, size in training.SIZES.items():
        title = f"A training step: {name} size{changes}, {dtype}"
        yield Case(f"step_{name}", title, raced(training.step, size | overrides))
    title = f"A language model's step: pretrain size, {dtype}"
    yield Case("step_pretrain", title, raced(training.language_model_step, dtype))
    setting = f"multi30k size{changes}, {dtype}"
    yield Case("trainer", f"Trainer: {setting}", partial(training.trainer, overrides, rules))
    yield Case("decoding", f"Decoding: {setting}", raced(training.decoding, overrides))
    for scored in language_model.SCORED:
        title = f"Scoring {scored[0]} x {scored[1]:,} tokens: {model}, {dtype}"
        yield Case("pretrained", title, raced(language_model.scoring, scored, model, dtype))
    title = f"Generating {language_model.GENERATED} tokens after {language_model.PROMPT}"
    generation = raced(language_model.generation, model, dtype)
    yield Case("pretrained", f"{title}: {model}, {dtype}", generation)


def _race(contenders: Callable[[], Contenders], rules: Rules) -> list[Row]:
    return race(contenders(), rules)


def _machine() -> dict[str, Any]:
    names = {d.name for d in importlib.metadata.distributions()} & {"torch", "transformers"}
    has_affinity = hasattr(os, "sched_getaffinity")
    return {
        "device": jax.devices()[0].device_kind,
        "architecture": platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count(),
        **{name: importlib.metadata.version(name) for name in ("jax", "flax", *sorted(names))},
    }
