"""Timing several programs in turn, so that the machine's noise falls on all alike."""

import dataclasses
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from relpos_jax.errors import InputError, first_line

Row = dict[str, Any]
PYTORCH = "relpos_jax.diagnostics.benchmark.pytorch"
"""The module of the peers that import PyTorch, which is optional."""


@dataclasses.dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    temporary_bytes: int | None = None
    """As the compiler reports it."""
    estimated_bytes: int = 0
    """For a program that no compiler has measured."""
    refusal: str | None = None
    """Why it could not be compiled."""
    tokens: int = 0
    """How many a run deals with, if its row is to have a rate."""

    @classmethod
    def compile(cls, function: Callable[..., Any], *args: Any) -> "Contender":
        try:
            program = jax.jit(function).lower(*args).compile()
        except InputError as error:
            return cls(lambda: None, refusal=str(error).splitlines()[0])
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return cls(lambda: None, refusal="over the device's memory")
        return cls(lambda: program(*args), temporary_bytes(program))

    @classmethod
    def of_peer(cls, make: Callable[[], "Contender"]) -> "Contender":
        """Tries another library's program once. If that fails, its row says how."""
        try:
            peer = make()
            jax.block_until_ready(peer.run())
        except Exception as error:
            return cls(lambda: None, refusal=first_line(error))
        return peer

    def of_tokens(self, tokens: int) -> "Contender":
        return dataclasses.replace(self, tokens=tokens)

    def why_not(self, memory_limit: int) -> str | None:
        too_large = (self.temporary_bytes or self.estimated_bytes) > memory_limit
        return self.refusal or ("over the memory limit" if too_large else None)


Contenders = dict[str, Contender]
"""By name. The first is the baseline."""


def pytorch_peers(*packages: str) -> Any:
    """The module of those peers, or None unless PyTorch and the packages are installed."""
    if all(map(importlib.util.find_spec, ["torch", *packages])):
        return importlib.import_module(PYTORCH)
    return None


def temporary_bytes(program: jax.stages.Compiled) -> int:
    analysis: Any = program.memory_analysis()
    return analysis.temp_size_in_bytes


@dataclasses.dataclass(frozen=True)
class Rules:
    rounds: int
    seconds: float
    """More rounds follow until this much time has passed."""
    memory_limit: int
    """A contender that needs more bytes is not run."""


def race(contenders: Contenders, rules: Rules) -> list[Row]:
    """Returns a row for each contender. `ratio` compares it with the first, round by round."""
    reasons = {name: c.why_not(rules.memory_limit) for name, c in contenders.items()}
    fit = [name for name, reason in reasons.items() if reason is None]
    for name in fit:
        jax.block_until_ready(contenders[name].run())
    times: dict[str, list[float]] = {name: [] for name in fit}
    # In a fixed order, a contender would always inherit the same one's caches and freed memory.
    order = np.random.default_rng(0)
    rounds, end = 0, time.perf_counter() + rules.seconds
    while fit and (rounds < rules.rounds or time.perf_counter() < end):
        rounds += 1
        for name in order.permutation(fit):
            start = time.perf_counter()
            jax.block_until_ready(contenders[name].run())
            times[name].append(time.perf_counter() - start)
    baseline = times.get(next(iter(contenders)))
    return [
        {"name": name, "temporary_bytes": c.temporary_bytes}
        | (_timing(times[name], baseline, c.tokens) if name in fit else {"not_run": reasons[name]})
        for name, c in contenders.items()
    ]


def _timing(times: list[float], baseline: list[float] | None, tokens: int) -> Row:
    row: Row = {"rounds": len(times), "seconds": float(np.median(times))}
    if baseline:
        low, middle, high = np.quantile(np.divide(times, baseline), [0.25, 0.5, 0.75]).tolist()
        row.update(ratio=middle, ratio_quartiles=[low, high])
    if tokens:
        row["tokens_per_second"] = tokens / row["seconds"]
    return row
