"""Compiles for a TPU on a machine that has none, to learn whether and how a program fits.

This needs the `libtpu` release that `jax[tpu]` pins, either installed or in the folder that
`RELPOS_LIBTPU` names (`pip install --no-deps --target FOLDER libtpu==...`;
`python -m relpos_jax.tpu_compiler` prints the version). Nothing is run, so nothing is timed.
"""

import fnmatch
import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from relpos_jax.errors import InputError

# With these, libtpu neither asks a cloud metadata server what it runs on, nor locks the chips.
_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def libtpu_requirement() -> str:
    """The release of libtpu that the installed JAX asks for, as an argument for pip."""
    for line in importlib.metadata.requires("jax") or []:
        if found := re.fullmatch(r"(libtpu\b[^;]*); *extra == .tpu.", line):
            return found[1].replace(" ", "")
    raise InputError(
        f"The metadata of JAX {jax.__version__} names no release of libtpu. Install 'jax[tpu]'."
    )


def tpu_mesh(topology: str = "v5e:2x2", chips: int | None = None) -> Mesh:
    """A mesh with one axis, "batch", over a topology's first `chips` devices (default: all).

    It sets libtpu's environment variables, so do not call it in a process that uses a real TPU.
    """
    if folder := os.environ.get("RELPOS_LIBTPU"):
        os.environ["TPU_LIBRARY_PATH"] = str(_library_in(folder))
    elif importlib.util.find_spec("libtpu") is None:
        raise InputError(
            "Compiling for a TPU needs libtpu. Run `pip install --no-deps --target FOLDER "
            f"'{libtpu_requirement()}'` and set RELPOS_LIBTPU=FOLDER."
        )
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        devices = topologies.get_topology_desc(topology, "tpu").devices
    except jax.errors.JaxRuntimeError as error:
        raise InputError(
            f"libtpu cannot describe the topology {topology!r}. Use a name such as 'v5e:2x2' or "
            f"'v4:2x2x1'. It said: {error}"
        ) from error
    if chips is not None and not 1 <= chips <= len(devices):
        raise InputError(f"chips is {chips}; for {topology} choose from 1 to {len(devices)}.")
    return Mesh(np.array(devices[:chips]), ("batch",))


def _library_in(folder: str) -> Path:
    library = Path(folder) / "libtpu" / "libtpu.so"
    wanted = libtpu_requirement()
    install = f"pip install --no-deps --target {folder} '{wanted}'"
    if not library.is_file():
        raise InputError(f"RELPOS_LIBTPU is {folder}, but {library} does not exist. Run: {install}")
    for found in importlib.metadata.distributions(name="libtpu", path=[folder]):
        if not any(fnmatch.fnmatch(f"libtpu=={found.version}{x}", wanted) for x in ("", ".0")):
            raise InputError(
                f"RELPOS_LIBTPU is {folder}, which has libtpu {found.version}, but JAX "
                f"{jax.__version__} needs {wanted}. Delete the folder, and run: {install}"
            )
    return library
