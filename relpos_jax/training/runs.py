"""A run from config to results, and a finished run opened again."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import tasks
from relpos_jax.config import flatten, of_record
from relpos_jax.config.fields import differing
from relpos_jax.errors import DivergenceError, InputError, RunError
from relpos_jax.runs import code, finished, provenance
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import outputs, paths, remote, trees, versioned
from relpos_jax.tasks.base import Parallel, Params, Task
from relpos_jax.training import caveats, hosts, lineage, resuming, warm_start, workspace
from relpos_jax.training.config_checks import check_config
from relpos_jax.training.devices import RowParallel
from relpos_jax.training.loop import Loop
from relpos_jax.training.optimizer import rescheduled

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run. `params` are those that `results` were scored with."""

    config: ConfigDict
    task: Task
    params: Params
    parallel: Parallel
    results: dict[str, Any]

    @property
    def model(self) -> Any:
        """The Linen module, whose variables are `{"params": params}`."""
        return self.task.model  # type: ignore[attr-defined]

    @property
    def tokenizer(self) -> Any:
        """The `relpos_jax.pretrained.Tokenizer` between text and the model's ids."""
        return self.task.tokenizer  # type: ignore[attr-defined]

    def summary(self) -> str:
        """Returns the task's summary, and what its reader must know about the run."""
        return "\n".join([self.task.summary(self.results), *caveats.sentences(self.results)])


def train(
    config: ConfigDict,
    workdir: epath.PathLike,
    *,
    devices: Sequence[jax.Device] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
) -> Run:
    """Trains in `workdir`, resuming if it can, then scores the test data and returns the run.

    A run that has already finished is only opened. `devices` defaults to all of them. After
    `jax.distributed.initialize`, every process must make the same call. The first one passes each
    new row of metrics.jsonl to `callback`, which may be any tracker's, such as `wandb.log`.
    """
    _check_hosts(config)
    check_config(config)
    config = tasks.completed(config)
    folder, parallel = Folder(workdir), parallel_over(devices)
    task = workspace.create_task(config, folder)
    with contextlib.ExitStack() as stack:
        try:
            if not hosts.on_first(_enter, folder, config, stack):
                logger.info("This run has finished. Raise train.steps to continue it.")
                run = open_run(workdir, devices=devices)
                hosts.on_first(_warn_if_stale, run, folder)
                return run
            workspace.prepare(task, folder, warm_start.borrow_vocabulary)
            loop = Loop(task, folder, parallel)
            hosts.on_first(resuming.reopen, folder, task, loop.progress.step)
            used, size = parallel.placement.devices, f"{loop.parameter_count:,}"
            logger.info("Training %s parameters on %d x %s.", size, len(used), used[0].device_kind)
            loop.run(callback)
            return _finish(loop)
        except DivergenceError as error:
            hosts.on_first(folder.note_divergence, str(error))
            raise
        except OSError as error:
            if not paths.is_full(error):
                raise
            raise trees.write_failure(folder.path, error) from error


def open_run(
    workdir: epath.PathLike,
    *,
    devices: Sequence[jax.Device] | None = None,
    trust_code: bool = False,
) -> Run:
    """Opens a finished run. This needs its folder alone, and writes nothing there.

    A scheme or task of the run's own must be imported already, or be allowed by `trust_code`.
    """
    folder, parallel = Folder(workdir), parallel_over(devices)
    path, record, results = hosts.on_first(read_finished, folder)
    folder = Folder(path)
    with code.trusting(trust_code):
        code.load(record)
        config = tasks.completed(of_record(record))
    task = workspace.create_task(config, folder)
    hosts.on_first(folder.download, task.folder)
    workspace.share(task)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    params, _ = hosts.load(functools.partial(trees.read_params, folder.path, shapes), shapes)
    return Run(config, task, parallel.placement.replicate(params), parallel, results)


def _check_hosts(config: ConfigDict) -> None:
    """Hosts that ran different programs would hang, or add up gradients that do not belong."""
    if jax.process_count() == 1:
        return
    fields = {**flatten(config.to_dict()), "the source's hash": provenance.package()["sha256"]}
    first, *others = hosts.on_each(lambda: {name: repr(value) for name, value in fields.items()})
    for index, other in enumerate(others, 1):
        for name in differing(first, other):
            raise InputError(
                f"{name} is {first.get(name)} on host 0, but {other.get(name)} on host {index}. "
                "Run the same command and code on every host."
            )
    if config.train.parallel == "pmap":
        raise InputError("train.parallel=pmap is for one host. Set it to jit or fsdp.")


def parallel_over(devices: Sequence[jax.Device] | None) -> RowParallel:
    devices = devices or jax.devices()
    if len({device.process_index for device in devices}) < jax.process_count():
        raise InputError(f"devices is {devices}. Give some of every host's, or leave it out.")
    hosts.share_compilation_cache()
    return RowParallel(devices)


def _enter(folder: Folder, config: ConfigDict, stack: contextlib.ExitStack) -> bool:
    """Holds the folder until `stack` closes. Says whether the run has anything left to do."""
    outputs.check_outside_runs(folder.path.parent)
    stack.enter_context(folder.lock())
    resuming.admit(folder, config)
    if folder.results.exists() and finished.results(folder.path)["steps"] == config.train.steps:
        return False
    folder.claim()
    return True


def read_finished(folder: Folder) -> list[Any]:
    """Returns where the run's finished model is, as text, and its config.json and results.json."""
    remote.connect(folder.path)
    path = finished.serving(folder.path)
    record = finished.record(path)
    results = finished.results(path)
    finished.check_vocabulary(path, record)
    return [str(path), record, results]


def _warn_if_stale(run: Run, folder: Folder) -> None:
    stored, task = run.results[provenance.KEY], workspace.private_copy(run.config, folder)
    try:
        if stored.keys() & {"train", "valid", "test"}:
            task.prepare()
    except InputError as error:
        logger.warning("warning: these are the stored scores, and may be stale. %s", error)
        return
    if changed := provenance.differing(stored, now := lineage.made_from(task)):
        remedy = "To train with it, use another --workdir."
        if changed == ["test"]:
            remedy = f"To renew them: relpos evaluate --workdir {folder.path} --output FILE.json"
        what = provenance.describe(changed, now)
        logger.warning("warning: these scores are stale: %s has changed since. %s", what, remedy)


def _finish(loop: Loop) -> Run:
    """Chooses the final parameters on validation data, stores them, and scores the test data."""
    task, folder, parallel, progress = loop.task, loop.folder, loop.parallel, loop.progress
    loop.state = loop.carry = None  # Decoding can use their memory.
    params, selected = _select(loop)

    def store_params(params: Params) -> None:
        folder.check_claim()
        loop.checkpoints.writer.start(folder.params, params, {})
        loop.checkpoints.writer.wait()

    hosts.on_first(store_params, params)
    logger.info("Scoring the test data with the %s parameters.", selected["name"])
    params = parallel.placement.replicate(params)
    results = {
        **task.test(params, loop.scoring),
        "selected": selected,
        "steps": progress.step,
        "parameters": loop.parameter_count,
        "training_seconds": progress.seconds,
        "tokens_per_second": progress.tokens / progress.seconds,
    }

    def store_results() -> dict[str, Any]:
        folder.check_claim()
        record = versioned.read(folder.record)
        if steps := rescheduled(task.config, record["history"]):
            results["rescheduled_at"] = steps
        folder.upload(task.folder)
        results.update(caveats.of(task, folder.path, results))
        folder.finish({**results, provenance.KEY: record[provenance.KEY]})
        return versioned.read(folder.results)

    return Run(task.config, task, params, parallel, hosts.on_first(store_results))


def _select(loop: Loop) -> tuple[Params, dict[str, Any]]:
    stored = loop.checkpoints
    best, regular = hosts.on_first(lambda: [stored.best(), stored.regular()])
    candidates = {"last": [loop.progress.step], "best": best, "average": regular}
    if loop.train.select != "auto":
        candidates = {loop.train.select: candidates[loop.train.select]}
    shapes = stored.template["state"].params
    losses: dict[str, float] = {}
    tried: list[list[int]] = [[]]
    for name, wanted in candidates.items():
        if wanted in tried:
            continue
        params, steps = hosts.load(functools.partial(stored.average, wanted), shapes)
        if steps in tried:
            continue
        tried.append(steps)
        loss = loop.valid_losses.get(steps[0]) if len(steps) == 1 else None
        if loss is None:
            placed = loop.parallel.placement.replicate(params)
            loss = float(loop.task.validate(placed, loop.scoring)["loss"])
        if loss < min(losses.values(), default=math.inf):
            chosen = params, {"name": name, "steps": steps, "valid_losses": losses}
        losses[name] = loss
    if not losses:
        raise RunError(f"No checkpoint in {stored.directory} can be read back. Check the disk.")
    return chosen
