"""The training loop: steps, and what happens between them."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import signal
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from relpos_jax.config.fields import differing
from relpos_jax.core.backends.report import platform_of
from relpos_jax.errors import DivergenceError
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import trees
from relpos_jax.tasks.base import Task
from relpos_jax.training import attention_checks, hosts, signals, warm_start
from relpos_jax.training.checkpoints import Checkpoints
from relpos_jax.training.devices import PLACEMENTS, RowParallel, count_rows, to_host
from relpos_jax.training.logs import Logs
from relpos_jax.training.optimizer import peak_rate
from relpos_jax.training.step import Metrics, State, initial_state, train_step

logger = logging.getLogger(__name__)

# The host reads a step's metrics only once this many later steps are queued, so that the devices
# never wait for it. As many batches are kept ready.
_AHEAD = 2


@dataclasses.dataclass
class Progress:
    """Sums over the whole run, and since the last log row. Checkpoints store them."""

    step: int = 0
    seconds: float = 0.0
    tokens: float = 0.0
    row_loss: float = 0.0
    row_seconds: float = 0.0
    row_tokens: float = 0.0

    def add(self, metrics: Metrics, seconds: float) -> None:
        """Counts one step."""
        self.step += 1
        self.seconds += seconds
        self.tokens += metrics.weight
        self.row_loss += metrics.loss
        self.row_seconds += seconds
        self.row_tokens += metrics.weight

    def means(self) -> dict[str, float]:
        """Returns the loss and the speed since the last row."""
        return {
            "loss": self.row_loss / self.row_tokens,
            "tokens_per_second": self.row_tokens / self.row_seconds,
        }

    def end_row(self) -> dict[str, Any]:
        """Returns a log row, and starts the next."""
        row = {"step": self.step, **self.means(), "seconds": self.seconds}
        self.row_loss = self.row_seconds = self.row_tokens = 0.0
        return row


class Loop:
    """A prepared task's training, positioned at its newest checkpoint or at the start.

    Every host has one, and they keep in step. Only the first uses `checkpoints` and the logs.
    """

    def __init__(self, task: Task, folder: Folder, parallel: RowParallel) -> None:
        self.task, self.folder, self.parallel = task, folder, parallel
        self.scoring = parallel.for_task(task)
        config = task.config
        self.train = config.train
        self.placement = PLACEMENTS[self.train.parallel](
            parallel.placement.devices, self.train.sequence_shards
        )
        init = jax.jit(functools.partial(initial_state, task, config))
        key, carry = jax.random.key(config.seed), to_host(task.initial_carry())
        template = {"state": init.eval_shape(key), "carry": carry}
        self.checkpoints = Checkpoints(folder.checkpoints, template, self.train)
        if found := hosts.load(self.checkpoints.resume, template):
            tree, self.progress = found[0], Progress(**found[1]["progress"])
            logger.info("Resuming from step %d.", self.progress.step)
        else:
            state = self._start_from(self.placement.create(init, key))
            tree, self.progress = {"state": state, "carry": carry}, Progress()
        self.parameter_count = sum(x.size for x in jax.tree.leaves(tree["state"].params))
        self.state = self.placement.place(tree["state"])
        self.carry = self.placement.split(tree["carry"], self.train.accumulate)
        self.valid_losses: dict[int, float] = {}
        """By step, those that this process has measured."""

    def run(self, callback: Callable[[dict[str, Any]], object] | None = None) -> None:
        """Trains up to `train.steps`. On SIGINT or SIGTERM, saves and then raises to exit."""
        start, self._callback = self.progress.step, callback
        with signals.deferred() as received, contextlib.ExitStack() as stack:
            hosts.on_first(self._open_logs, stack)
            batches = _prefetch(self._batches(start).__next__)
            stack.callback(batches.close)
            stack.callback(self.checkpoints.writer.wait)
            self._take_steps(batches, signals.agreed(received, self.parallel.placement, _AHEAD))
            hosts.on_first(self._settle)
        if number := max(hosts.on_each(lambda: received[0] if received else 0)):
            logger.warning("Saved step %d. Run the same command to resume.", self.progress.step)
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _start_from(self, fresh: State) -> State:
        params = warm_start.starting_params(self.task, fresh.params)
        if params is fresh.params:
            return fresh
        params = to_host(params)  # A step would otherwise donate arrays that the task still holds.
        given, wanted = (
            {name: f"{x.dtype}{x.shape}" for name, x in trees.by_name(tree).items()}
            for tree in (params, fresh.params)
        )
        for name in differing(given, wanted):
            raise ValueError(
                f"{type(self.task).__name__}.start_from gave {given.get(name)} for {name}, where "
                f"init has {wanted.get(name)}."
            )
        return fresh._replace(params=params)

    def _batches(self, start: int) -> Iterator[Any]:
        for batch in self.task.batches(start):
            rows = np.arange(count_rows(batch), dtype=np.int32)
            yield self.placement.split((batch, rows), self.train.accumulate)
        raise ValueError(f"{type(self.task).__name__}.batches ended, but must go on for ever.")

    def _take_steps(self, batches: Iterator[Any], stops: Iterator[bool]) -> None:
        train = self.train
        compiled = self.placement.compile(
            functools.partial(train_step, self.task, self.task.config)
        )
        compiled = attention_checks.watched(compiled, platform_of(self.placement.devices[0]))
        peak = self.placement.replicate(np.float32(peak_rate(self.task.config)))
        queued: collections.deque[Metrics] = collections.deque()
        clock = time.perf_counter()
        for step in range(self.progress.step + 1, train.steps + 1):
            self.state, self.carry, latest = compiled(self.state, self.carry, *next(batches), peak)
            queued.append(latest)
            stopping = next(stops)
            validating = step % train.eval_every == 0 or step == train.steps
            logging_row = validating or step % train.log_every == 0
            saving = stopping or step % train.checkpoint_every == 0 or step == train.steps
            while len(queued) > (0 if logging_row or saving else _AHEAD):
                metrics = self._read(queued.popleft())
                before, clock = clock, time.perf_counter()
                self.progress.add(metrics, clock - before)
                if hosts.is_first():
                    self._logs.advance(**self.progress.means())
            scores = self._validate() if validating else {}
            if logging_row:
                rates = {
                    name: getattr(metrics, name) for name in ("learning_rate", "gradient_norm")
                }
                hosts.on_first(self._log, self.progress.end_row() | rates | scores)
            valid_loss = scores.get("valid_loss")
            if saving or (validating and hosts.on_first(self.checkpoints.improves, valid_loss)):
                self._save(valid_loss)
            if stopping:
                return
            if saving or validating:
                clock = time.perf_counter()

    def _read(self, queued: Metrics) -> Metrics:
        metrics = Metrics(*map(float, jax.device_get(self.placement.unreplicate(queued))))
        if not all(map(math.isfinite, metrics)) or metrics.weight <= 0:
            raise self._diverged(
                f"Step {self.progress.step + 1} has a non-finite loss or gradient (summed loss "
                f"{metrics.loss:g}, weight {metrics.weight:g}, norm {metrics.gradient_norm:g})"
            )
        return metrics

    def _validate(self) -> dict[str, float]:
        params = self.parallel.placement.replicate(self.placement.unreplicate(self.state.params))
        scores = self.task.validate(params, self.scoring)
        if not math.isfinite(scores["loss"]):
            raise self._diverged(f"Step {self.progress.step} has a non-finite validation loss")
        self.valid_losses[self.progress.step] = float(scores["loss"])
        return {f"valid_{name}": float(score) for name, score in scores.items()}

    def _save(self, valid_loss: float | None) -> None:
        state = to_host(self.placement.unreplicate(self.state))
        # A step's loss is measured before its update, so it cannot vouch for these.
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(state.params)):
            raise self._diverged(f"Step {self.progress.step} left non-finite parameters")
        carry = self.placement.join(self.carry, count_rows(self.checkpoints.template["carry"]))
        hosts.on_first(self._store, {"state": state, "carry": carry}, valid_loss)

    def _open_logs(self, stack: contextlib.ExitStack) -> None:
        self._logs = Logs(self.folder, self.progress.step, self.train.steps)
        stack.callback(self._logs.close)

    def _log(self, row: dict[str, Any]) -> None:
        self.checkpoints.writer.check()
        self._logs.write(row)
        if self._callback:
            self._callback(row)

    def _store(self, tree: Any, valid_loss: float | None) -> None:
        self._logs.upload()  # No checkpoint may be ahead of the logs.
        notes = {"progress": dataclasses.asdict(self.progress)}
        self.checkpoints.save(self.progress.step, tree, notes, valid_loss)

    def _settle(self) -> list[int]:
        """Returns the saved steps, once all that has been started is stored."""
        self._logs.upload()
        self.checkpoints.settle()
        return trees.saved_steps(self.folder.checkpoints)

    def _diverged(self, what: str) -> DivergenceError:
        steps = hosts.on_first(self._settle)
        safe = f"The checkpoint of step {steps[-1]} is whole." if steps else "Nothing was saved."
        return DivergenceError(
            f"{what}, so training has stopped. {safe} Try a new run with a lower "
            "optimizer.learning_rate, more optimizer.warmup_steps, or optimizer.clip_norm."
        )


def _prefetch(produce: Callable[[], Any]) -> Generator[Any, None, None]:
    """Yields what `produce` returns, calling it ahead of time in another thread."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        ready = collections.deque(thread.submit(produce) for _ in range(_AHEAD))
        while True:
            ready.append(thread.submit(produce))
            yield ready.popleft().result()
