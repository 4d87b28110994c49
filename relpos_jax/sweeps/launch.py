"""Training a sweep's runs, each in a process of its own, so that one failure stops no other."""

import contextlib
import dataclasses
import itertools
import logging
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from etils import epath

from relpos_jax import config as configs
from relpos_jax.errors import InputError
from relpos_jax.runs import code, finished
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import atomic, bundled, paths
from relpos_jax.sweeps import tethered
from relpos_jax.sweeps.plan import Sweep
from relpos_jax.sweeps.slots import Slot

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Job:
    title: str
    folder: epath.Path
    flags: tuple[str, ...]
    failure: str = ""
    """Why `run` has returned it."""

    @property
    def log(self) -> epath.Path:
        return self.folder.with_suffix(".log")

    @property
    def state(self) -> str:
        if not (self.folder / finished.RESULTS).exists():
            return "started" if self.folder.exists() else "new"
        try:
            finished.results(self.folder)
        except InputError:
            return "damaged"
        return "finished"


def jobs(sweep: Sweep, source: str, workdir: epath.PathLike) -> list[Job]:
    """All variants come before the second seed, so that an unfinished sweep already compares."""
    found: dict[str, Job] = {}
    for seed in sweep.variants[0].runs:
        for variant in sweep.variants:
            fields = {**variant.overrides, "seed": seed}
            flags = (f"--config.{name}={value}" for name, value in fields.items())
            folder = epath.Path(workdir) / "runs" / variant.runs[seed]
            # The run reads the file again, perhaps hours from now and after an edit.
            place = [f"--workdir={folder}", f"--hash={sweep.identities[folder.name]}"]
            place += ["--trust_code"] * code.trusted.get()
            words = (f"--config={configs.find(source)}", *place, *flags)
            found.setdefault(folder.name, Job(f"{variant.title}, seed {seed}", folder, words))
    return list(found.values())


def run(todo: Sequence[Job], slots: Sequence[Slot], patience: float = 60) -> list[Job]:
    """Returns the jobs that failed. If interrupted, lets the running ones save first.

    The trainer of a sweep that has died gets `patience` seconds to save and leave its folder.
    """
    free: queue.Queue[Slot] = queue.Queue()
    for slot in slots:
        free.put(slot)
    started: list[subprocess.Popen[bytes]] = []
    starting, stopping = threading.Lock(), threading.Event()

    def fails(job: Job) -> bool:
        slot = free.get()
        with contextlib.ExitStack() as stack:
            stack.callback(free.put, slot)
            try:
                if job.state == "damaged":
                    finished.results(job.folder)
                Folder(job.folder).await_turn(patience)
            except InputError as error:
                job.failure = str(error)
                return True
            with starting:
                if stopping.is_set():
                    return True
                logger.info("Training %s in %s", job.title, job.folder)
                output = stack.enter_context(_appending(job.log))
                start = len(job.log.read_bytes()) if job.log.exists() else 0
                started.append(process := _start(job, slot, output))
                stack.enter_context(process)
            if (status := process.wait()) < 0 and not stopping.is_set():
                # It could not say so itself, as when the kernel has run out of memory.
                output.write(f"\nKilled by signal {-status}. Did memory run out?\n".encode())
        if status:
            job.failure = _last_words(job.log, start)
        if not stopping.is_set():
            logger.info("%s %s", "FAILED:" if status else "Finished", job.title)
        return status != 0

    with ThreadPoolExecutor(len(slots)) as threads:
        try:
            return list(itertools.compress(todo, threads.map(fails, todo)))
        finally:
            with starting:
                stopping.set()
            threads.shutdown(wait=False, cancel_futures=True)
            for process in started:
                process.terminate()


def _last_words(log: epath.Path, start: int) -> str:
    """Returns the error that was logged after byte `start`, or else the last line."""
    text = log.read_bytes()[start:].decode(errors="replace").strip()
    _, found, message = f"\n{text}".rpartition("\nerror: ")
    return message if found else text.rpartition("\n")[2]


@contextlib.contextmanager
def _appending(path: epath.Path) -> Iterator[IO[Any]]:
    """Opens a log. Cloud storage, which cannot append, gets the new lines at the end."""
    if not paths.is_remote(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            yield file
        return
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        atomic.write(path, (path.read_bytes() if path.exists() else b"") + file.read())


def _start(job: Job, slot: Slot, output: IO[Any]) -> subprocess.Popen[bytes]:
    if slot.cores:
        os.sched_setaffinity(0, slot.cores)  # Of this thread alone, whose child inherits it.
    # The child imports what this process can, such as a user's task in the current folder.
    environment = os.environ | slot.environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    script = bundled.files("experiments")["train"]
    return subprocess.Popen(
        [sys.executable, "-P", tethered.__file__, script, *job.flags],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=environment,
        # Ctrl-C then reaches it just once, through `run`.
        start_new_session=True,
    )
