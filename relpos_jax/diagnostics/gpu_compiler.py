"""Compiles for NVIDIA GPUs on a machine that has none, to learn whether and how a program fits.

This needs JAX's CUDA plugin and some of NVIDIA's packages, either installed, as by `jax[cuda13]`,
or in the folder that `RELPOS_GPU_COMPILER` names (`pip install --no-deps --target FOLDER ...`;
`python -m relpos_jax.gpu_compiler` prints the packages). Nothing is run, so nothing is timed.
"""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import jax
import jaxlib
import numpy as np
from jax._src import lib as jax_lib
from jax._src import xla_bridge
from jax.experimental import topologies
from jax.sharding import Mesh

from relpos_jax.errors import InputError

_CUDA = 13
_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"
_GPUS_PER_HOST = 8
_KIB, _MIB = 2**10, 2**20


@dataclasses.dataclass(frozen=True)
class Card:
    """The figures in which one kind of GPU differs from another. Sizes are in bytes."""

    name: str
    capability: tuple[int, int]
    memory: int
    bytes_per_second: int
    l2_cache: int
    gigahertz: float
    multiprocessors: int
    # Of each multiprocessor:
    float32_units: int
    shared_memory: int


CARDS = {
    "a100": Card(
        name="NVIDIA A100-SXM4-80GB",
        capability=(8, 0),
        memory=81_050 * _MIB,
        bytes_per_second=2039 * 10**9,
        l2_cache=40 * _MIB,
        gigahertz=1.41,
        multiprocessors=108,
        float32_units=64,
        shared_memory=164 * _KIB,
    ),
    "h100": Card(
        name="NVIDIA H100 80GB HBM3",
        capability=(9, 0),
        memory=81_110 * _MIB,
        bytes_per_second=3352 * 10**9,
        l2_cache=50 * _MIB,
        gigahertz=1.98,
        multiprocessors=132,
        float32_units=128,
        shared_memory=228 * _KIB,
    ),
}


def requirements() -> list[str]:
    """The packages that compile for the installed JAX, as arguments for `pip --no-deps`."""
    plugin = [f"jax-cuda{_CUDA}-{part}=={jaxlib.__version__}" for part in ("plugin", "pjrt")]
    # The first two hold ptxas and the maths library. cuDNN's attention needs the others.
    toolkit = ["cuda-nvcc", "nvvm", "cuda-runtime", "cuda-nvrtc", "cublas"]
    return [*plugin, *(f"nvidia-{x}=={_CUDA}.*" for x in toolkit), f"nvidia-cudnn-cu{_CUDA}==9.*"]


def parse(topology: str) -> tuple[Card, int]:
    """Returns the card and the number of GPUs that a name such as "h100:8" stands for."""
    found = re.fullmatch(r"(\w+)(?::([1-9]\d*))?", topology)
    if not found or found[1] not in CARDS:
        raise InputError(
            f"{topology!r} names no GPUs. Give one of {', '.join(CARDS)}, and after a colon their "
            "number, as in 'h100:8'. A TPU slice has a name such as 'v5e:2x2'."
        )
    count = int(found[2] or 1)
    if count > _GPUS_PER_HOST and count % _GPUS_PER_HOST:
        raise InputError(
            f"{topology!r} does not fill hosts of {_GPUS_PER_HOST} GPUs. Give a number up to "
            f"{_GPUS_PER_HOST}, or a multiple of it."
        )
    return CARDS[found[1]], count


def gpu_mesh(topology: str = "h100:8") -> Mesh:
    """A mesh with one axis, "batch", over GPUs that need not exist, such as "h100:8" or "a100".

    It loads the CUDA plugin into this process. Without a GPU, set `JAX_PLATFORMS=cpu`, which is
    done for you if the compiler is in a folder of its own and JAX has been given no platform.
    """
    card, count = parse(topology)
    _load_compiler()
    _tell_cudnn(card)
    hosts, each = -(-count // _GPUS_PER_HOST), min(count, _GPUS_PER_HOST)
    devices = topologies.get_topology_desc(
        topology, "cuda", target_config=_target_config(card), topology=f"{hosts}x1x{each}"
    ).devices
    return Mesh(np.array(devices), ("batch",))


def ptxas() -> Path:
    """NVIDIA's assembler, which XLA runs. With `-v` it prints a kernel's registers and spills."""
    folder = _folder()
    root = folder / "nvidia" / f"cu{_CUDA}" if folder else jax_lib.cuda_path
    found = (root and shutil.which("ptxas", path=Path(root, "bin"))) or shutil.which("ptxas")
    if not found:
        raise InputError(f"Compiling for a GPU needs NVIDIA's ptxas. {_remedy()}")
    return Path(found)


def _remedy() -> str:
    return (
        "Run `pip install --no-deps --upgrade --target FOLDER $(python -m "
        "relpos_jax.gpu_compiler)` and set RELPOS_GPU_COMPILER=FOLDER."
    )


def _folder() -> Path | None:
    folder = os.environ.get("RELPOS_GPU_COMPILER")
    return Path(folder).resolve() if folder else None


def _load_compiler() -> None:
    installed = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, _CUDA))
    if not installed:
        if not (folder := _folder()):
            raise InputError(f"Compiling for a GPU needs JAX's CUDA plugin. {_remedy()}")
        _load_from(folder)
    ptxas()


def _tell_cudnn(card: Card) -> None:
    """JAX would ask a local GPU how wide a head cuDNN takes."""

    def version(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    jax.clear_caches()  # What was traced for another card may not hold for this one.
    vars(importlib.import_module(_CUDNN)).update(
        check_compute_capability=lambda least: card.capability >= version(least),
        is_cuda_compute_capability_equal=lambda other: card.capability == version(other),
    )


def _load_from(folder: Path) -> None:
    """Does what JAX would have done at its import, had the folder's packages been installed."""
    name = f"jax-cuda{_CUDA}-plugin"
    versions = [x.version for x in importlib.metadata.distributions(name=name, path=[str(folder)])]
    if versions != [jaxlib.__version__]:
        raise InputError(
            f"RELPOS_GPU_COMPILER is {folder}, which has {name} in {versions or 'no version'}, "
            f"but jaxlib is {jaxlib.__version__}. Delete the folder. {_remedy()}"
        )
    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")
    jax.devices()  # JAX looks for plugins once, and must not find this one a second time.
    sys.path.append(str(folder))
    importlib.invalidate_caches()
    importlib.import_module(f"jax_plugins.xla_cuda{_CUDA}").initialize()
    for register in xla_bridge._plugin_callbacks:
        register(c_api=xla_bridge._backend_factories["cuda"].c_api)
    jax_lib.cuda_path = str(folder / "nvidia" / f"cu{_CUDA}")
    cuda_versions = importlib.import_module(f"jax_cuda{_CUDA}_plugin._versions")
    for module in ("jax._src.lib", _CUDNN):
        vars(importlib.import_module(module))["cuda_versions"] = cuda_versions


def _target_config(card: Card) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    major, minor = card.capability
    device = {
        "cuda_compute_capability": f"{{major: {major} minor: {minor}}}",
        "device_memory_size": card.memory,
        "memory_bandwidth": card.bytes_per_second,
        "l2_cache_size": card.l2_cache,
        "clock_rate_ghz": card.gigahertz,
        "core_count": card.multiprocessors,
        "fpus_per_core": card.float32_units,
        "shared_memory_per_core": card.shared_memory,
        "shared_memory_per_block_optin": card.shared_memory - _KIB,  # CUDA keeps the rest.
        # CUDA's limits, the same for every card since Ampere.
        "shared_memory_per_block": 48 * _KIB,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{card.name}" gpu_device_info {{{fields}}} '
        f"runtime_version {{major: {_CUDA}}} dnn_version_info {{major: 9 minor: 12}}"
    )
