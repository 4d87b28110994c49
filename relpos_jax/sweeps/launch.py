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
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import IO, Any

import jax
from etils import epath

from relpos_jax.errors import InputError
from relpos_jax.runs import finished
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import atomic, bundled, paths
from relpos_jax.sweeps import tethered
from relpos_jax.sweeps.slots import Slot

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Job:
    title: str
    folder: epath.Path
    flags: tuple[str, ...]
    is_trial: bool = False
    failure: str = ""
    """Why `run` has returned it."""

    @property
    def log(self) -> epath.Path:
        return self.folder.with_suffix(".log")

    @property
    def state(self) -> str:
        return finished.state(self.folder)

    @property
    def is_done(self) -> bool:
        """A trial that has diverged is done too: it has lost."""
        return self.state in (("finished", "diverged") if self.is_trial else ("finished",))


def run(
    todo: Sequence[Job],
    slots: Sequence[Slot],
    patience: float = 60,
    then: Callable[[Job], Sequence[Job]] = lambda job: (),
) -> list[Job]:
    """Returns the jobs that failed. If interrupted, lets the running ones save first.

    `then` gets each job that ends, and returns any further ones. The trainer of a sweep that has
    died gets `patience` seconds to save and leave its folder.
    """
    free: queue.Queue[Slot] = queue.Queue()
    for slot in slots:
        free.put(slot)
    started: list[subprocess.Popen[bytes]] = []
    starting, stopping, count = threading.Lock(), threading.Event(), itertools.count(1)

    def fails(job: Job) -> bool:
        slot = free.get()
        with contextlib.ExitStack() as stack:
            stack.callback(free.put, slot)
            try:
                if job.state == "damaged":
                    finished.record(job.folder)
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
        has_lost = job.is_trial and job.state == "diverged"
        if has_failed := bool(status) and not has_lost:
            job.failure = _last_words(job.log, start)
        if not stopping.is_set():
            word = "FAILED:" if has_failed else "Diverged:" if has_lost else "Finished"
            logger.info("%s %s (%d so far)", word, job.title, next(count))
        return has_failed

    with futures.ThreadPoolExecutor(len(slots)) as threads:
        try:
            jobs = {threads.submit(fails, job): job for job in todo}
            pending = set(jobs)
            while pending:
                ended, pending = futures.wait(pending, return_when=futures.FIRST_COMPLETED)
                for future in ended:
                    future.result()
                    further = {threads.submit(fails, job): job for job in then(jobs[future])}
                    jobs |= further
                    pending |= further.keys()
            return [job for future, job in jobs.items() if future.result()]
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


def _caching() -> dict[str, str]:
    """Has the runs keep every compiled program: where this process does, or in the user's cache.

    The workdir is no place for them: it may be remote, or a stranger's.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    place = {"JAX_COMPILATION_CACHE_DIR": os.fspath(folder)} if folder else {}
    return place | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


def _start(job: Job, slot: Slot, output: IO[Any]) -> subprocess.Popen[bytes]:
    if slot.cores:
        os.sched_setaffinity(0, slot.cores)  # Of this thread alone, whose child inherits it.
    # The child imports what this process can, such as a user's task in the current folder.
    environment = _caching() | os.environ | slot.environment
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path)}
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
