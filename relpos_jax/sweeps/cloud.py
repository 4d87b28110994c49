"""Taking a sweep's runs to a Cloud TPU slice, one after another, through `gcloud`."""

import dataclasses
import json
import logging
import re
import shlex
import shutil
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from relpos_jax.errors import InputError, RunError
from relpos_jax.sweeps.launch import Job

logger = logging.getLogger(__name__)

_BUNDLE = "relpos.bundle"
# uv brings its own Python, since the VM's may be too old. It goes into a folder of its own, since
# Ubuntu 24.04 refuses `pip install --user`. A second attempt starts afresh.
_INSTALL = (
    f"rm -rf relpos relpos-uv && git clone --quiet {_BUNDLE} relpos"
    " && python3 -m pip install --quiet --target relpos-uv uv && cd relpos"
    " && ../relpos-uv/bin/uv venv --python 3.11 .venv"
    " && ../relpos-uv/bin/uv pip install --python .venv"
    " --constraint requirements.txt -r pyproject.toml --extra tpu --extra wmt"
)
# If a connection drops, gcloud repeats the command on that host alone, where a trainer would wait
# for hosts that never come. So the work outlives the connection, and is started once: a repetition
# waits for the lock, follows the log, and exits with the stored status.
_ONCE = (
    ": >>{name}.log; nohup flock relpos.lock sh -c {work} >>{name}.log 2>&1 </dev/null &"
    " tail -n +1 -f -s 0.1 --pid=$! {name}.log; exit $(cat {name}.status || echo 1)"
)
_MAINTENANCE = "UNHEALTHY_MAINTENANCE"
_PAUSE_SECONDS = 60
_ATTEMPTS_AFTER_PREEMPTION = 120
_LONGEST_MAINTENANCE_SECONDS = 2 * 3600


@dataclasses.dataclass(frozen=True)
class Checkout:
    """The committed code that goes to the VMs, and the sweep file's path within it."""

    root: Path
    sweep_file: str

    @classmethod
    def of(cls, file: Path) -> "Checkout":
        """Returns the checkout that holds `file`, if its last commit is all that is in it."""
        file = file.resolve()
        root = _git(file.parent, "rev-parse", "--show-toplevel")
        if not root or not (Path(root) / "experiments" / "train.py").exists():
            raise InputError(
                f"{file} is not in a git clone of relpos_jax, which is what goes to the TPU. "
                "Clone it, commit your sweep file there, and give that file's path."
            )
        path = file.relative_to(root).as_posix()
        changes = _git(Path(root), "status", "--porcelain")
        if changes or not _git(Path(root), "ls-files", "--", path):
            raise InputError(
                f"Only commits go to the TPU. In {root}, commit or remove:\n{changes or path}"
            )
        if _git(Path(root), "rev-parse", "--is-shallow-repository") == "true":
            raise InputError(
                f"{root} is a shallow clone, which the VMs could not clone in turn. There, run: "
                "git fetch --unshallow"
            )
        return cls(Path(root), path)

    def bundle(self, folder: Path) -> list[str]:
        """Returns the command that packs the last commit into `folder`."""
        return ["git", "-C", str(self.root), "bundle", "create", str(folder / _BUNDLE), "HEAD"]


@dataclasses.dataclass(frozen=True)
class Launch:
    """The commands that rent a slice, set it up and train on it. No local shell sees them."""

    name: str
    zone: str
    accelerator: str
    runtime: str
    spot: bool
    data_dir: str | None
    checkout: Checkout

    def __post_init__(self) -> None:
        # gcloud would read other text as a flag, or as a user or a path.
        if not re.fullmatch(r"[a-z][a-z0-9-]*", self.name):
            raise InputError(
                f"--name is {self.name!r}. Use a-z, digits and hyphens, starting with a letter."
            )

    def script(self, jobs: Sequence[Job]) -> str:
        """Returns what `run` does if nothing fails, as a shell script."""
        folder = Path(tempfile.gettempdir())
        commands = [self.checkout.bundle(folder), self._create(), *self._install(folder)]
        commands += [*map(self._train, jobs), self._delete()]
        return "\n".join(map(shlex.join, commands))

    def run(self, jobs: Sequence[Job]) -> list[Job]:
        """Returns the jobs that failed. Replaces a preempted slice, and deletes it at the end."""
        if not shutil.which("gcloud"):
            raise InputError("There is no gcloud on PATH. Install the Google Cloud CLI.")
        if self._state():
            raise InputError(
                f"A TPU named {self.name} exists in {self.zone}, and this command would delete "
                f"it. Give another --name, or first run: {shlex.join(self._delete())}"
            )
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if not _succeeds(self.checkout.bundle(folder)):
                raise RunError(f"git cannot bundle {self.checkout.root}: see its message above.")
            try:
                self._rent(folder, attempts=1)
                return [job for job in jobs if not self._finishes(job, folder)]
            finally:
                self._release()

    def _finishes(self, job: Job, folder: Path) -> bool:
        logger.info("Training %s in %s", job.title, job.folder)
        while (outcome := self._attempt(lambda: [self._train(job)])) == "lost":
            self._rent(folder, _ATTEMPTS_AFTER_PREEMPTION)
        return outcome == "done"

    def _rent(self, folder: Path, attempts: int) -> None:
        while True:
            self._release()  # A preempted slice cannot be started again.
            if _succeeds(self._create()):
                if (outcome := self._attempt(lambda: self._install(folder))) == "done":
                    return
                if outcome == "failed":
                    raise RunError(f"Installing on {self.name} failed: see the messages above.")
            elif attempts := attempts - 1:
                time.sleep(_PAUSE_SECONDS)
            else:
                raise RunError(
                    f"gcloud cannot create {self.name}: see its message above. If the zone has no "
                    "capacity, run the same command later; it resumes."
                )

    def _release(self) -> None:
        if self._state() and not _succeeds(self._delete()):
            raise RunError(f"gcloud cannot delete {self.name}. {self._warning}")

    def _attempt(
        self, commands: Callable[[], list[list[str]]]
    ) -> Literal["done", "failed", "lost"]:
        """Runs commands, again after a maintenance. Tells a lost slice from a fault of theirs."""
        while not all(map(_succeeds, commands())):
            time.sleep(_PAUSE_SECONDS)  # The state may change later than the connection breaks.
            if (state := self._state()) == "READY":
                return "failed"
            if state == _MAINTENANCE and (state := self._await_maintenance()) == "READY":
                continue
            lost = f"{self.name} is {state or 'gone'}."
            if not self.spot:
                raise RunError(f"{lost} Run the same command to resume on a new slice.")
            logger.warning("%s Replacing it.", lost)
            return "lost"
        return "done"

    def _await_maintenance(self) -> str | None:
        logger.warning("%s is under maintenance. Waiting for it.", self.name)
        deadline = time.monotonic() + _LONGEST_MAINTENANCE_SECONDS
        while (state := self._state()) == _MAINTENANCE and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
        return state

    def _state(self) -> str | None:
        """Returns a word such as READY or PREEMPTED, or None if there is no such TPU."""
        answer = subprocess.run(self._gcloud("list", "--format=json"), stdout=subprocess.PIPE)
        if answer.returncode:
            raise RunError(f"gcloud cannot list the TPUs: see its message above. {self._warning}")
        nodes = {node["name"].rpartition("/")[2]: node for node in json.loads(answer.stdout)}
        if self.name not in nodes:
            return None
        state, health = nodes[self.name].get("state", "UNKNOWN"), nodes[self.name].get("health")
        # Under maintenance a TPU is still READY, but cannot be reached.
        return _MAINTENANCE if (state, health) == ("READY", _MAINTENANCE) else state

    @property
    def _warning(self) -> str:
        return (
            f"While {self.name} exists it costs money. To delete it: {shlex.join(self._delete())}"
        )

    def _create(self) -> list[str]:
        kind = [f"--accelerator-type={self.accelerator}", f"--version={self.runtime}"]
        return self._gcloud("create", self.name, *kind, *["--spot"] * self.spot)

    def _install(self, folder: Path) -> list[list[str]]:
        copy = self._gcloud("scp", str(folder / _BUNDLE), f"{self.name}:", "--worker=all")
        return [copy, self._on_every_host(_INSTALL)]

    def _train(self, job: Job) -> list[str]:
        words = ["env", f"RELPOS_DATA_DIR={self.data_dir}"] if self.data_dir else []
        words += [".venv/bin/python", "-m", "experiments.train", "--distributed"]
        words += [f"--config={self.checkout.sweep_file}", *job.flags[1:]]
        return self._on_every_host(f"cd relpos && {shlex.join(words)}")

    def _delete(self) -> list[str]:
        return self._gcloud("delete", self.name, "--quiet")

    def _on_every_host(self, command: str) -> list[str]:
        name = f"relpos-{uuid.uuid4().hex[:8]}"
        work = f"mkdir {name} 2>/dev/null && {{ ({command}); echo $? >{name}.status; }}"
        command = _ONCE.format(name=name, work=shlex.quote(work))
        # Without the probes, ssh would wait for ever on a host that has vanished.
        flags = ["--worker=all", "--ssh-flag=-oServerAliveInterval=30", f"--command={command}"]
        return self._gcloud("ssh", self.name, *flags)

    def _gcloud(self, verb: str, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, *words, f"--zone={self.zone}"]


def _succeeds(command: Sequence[str]) -> bool:
    logger.info("$ %s", shlex.join(command))
    return subprocess.run(command).returncode == 0


def _git(folder: Path, *words: str) -> str:
    """Returns what git prints, which is nothing if it fails."""
    if not shutil.which("git"):
        raise InputError(
            "There is no git on PATH, and the code goes to the TPU by git. Install it."
        )
    command = ["git", "-C", str(folder), *words]
    return subprocess.run(command, capture_output=True, text=True).stdout.rstrip()
