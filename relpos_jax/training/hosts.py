"""Several hosts as one trainer. Only the first touches the run's folder, and it tells the others.

All hosts must make the same calls here, in the same order. With one host they are plain calls.
"""

import itertools
import logging
import os
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import serialization
from jax._src.distributed import global_state
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from relpos_jax.errors import InputError, RunError

logger = logging.getLogger(__name__)

# Short answers go through the coordinator, and longer ones over the devices, in pieces of one size.
_SHORT_BYTES, _PIECE_BYTES = 2**16, 2**22
_calls = itertools.count()
_VISIBLE_GPUS = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")


def join(coordinator: str | None, process: tuple[int, int] | None) -> None:
    """Connects this process, number `process[0]` of `process[1]`. Without arguments, JAX asks the
    TPU VM, Slurm or Open MPI. Afterwards only the first host reports progress."""
    # That service would take SIGTERM, which the loop handles.
    jax.config.update("jax_enable_preemption_service", False)
    local_rank = None
    if not coordinator and "PRTE_LAUNCHED" in os.environ:
        coordinator, process, local_rank = _from_open_mpi_5()
    index, count = process or (None, None)
    visible = {name: jax.config.values[name] for name in _VISIBLE_GPUS}
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else local_rank,
            cluster_detection_method="deactivate" if coordinator else None,
            # How long a host that has failed alone waits, before its exit ends the others.
            shutdown_timeout_seconds=60,
        )
    except ValueError as error:
        raise InputError(
            f"JAX cannot tell which hosts to join: {error} Outside a TPU VM, Slurm and Open MPI, "
            "give --distributed HOST:PORT and --process I/N."
        ) from error
    if _owns_its_gpus() and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        # JAX has just kept the process to one GPU, that of its rank on the host.
        for name, value in visible.items():
            jax.config.update(name, value)
    if not is_first():
        logging.getLogger("relpos_jax").setLevel(logging.WARNING)


def _from_open_mpi_5() -> tuple[str, tuple[int, int], int]:
    """The coordinator, the process and its rank on its host. JAX would need mpi4py for them.

    As under Open MPI 4, process 0 is taken to be on the host of mpirun, which names the job.
    """
    get = os.environ.get
    job = re.fullmatch(r"[^-]+-(.+)-(\d+)@\d+", get("PMIX_NAMESPACE", ""))
    ranks = [get(f"OMPI_COMM_WORLD_{x}", "") for x in ("RANK", "SIZE", "LOCAL_RANK")]
    if not job or not all(map(str.isdigit, ranks)):
        raise InputError(
            "This launcher does not say which hosts to join. Give --distributed HOST:PORT and "
            "--process I/N."
        )
    port = get("JAX_COORDINATOR_PORT") or 2**16 - 1 - int(job[2]) % 2**12
    index, count, local_rank = map(int, ranks)
    return get("JAX_COORDINATOR_ADDRESS") or f"{job[1]}:{port}", (index, count), local_rank


def _owns_its_gpus() -> bool:
    """Says whether Open MPI or Slurm has started no other process on the GPUs that this sees."""
    get = os.environ.get
    if on_this_host := get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return on_this_host == "1"
    if not (processes := get("SLURM_NTASKS")):
        return False
    seen = [gpu for gpu in get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    # Such as "cpu=4,gres/gpu:a100=2", or before Slurm 23.11 "a100:2". The type is optional.
    asked = re.findall(r"gres[/:]gpu(?::[^:=,]+)?[:=](\d+)(?:,|$)", get("SLURM_TRES_PER_TASK", ""))
    asked = asked or re.findall(r"(\d+)(?:,|$)", get("SLURM_GPUS_PER_TASK", ""))
    return processes == get("SLURM_STEP_NUM_NODES") or 0 < len(seen) == sum(map(int, asked))


def share_compilation_cache() -> None:
    """Switches JAX's cache of compiled programs off, unless all hosts have the same folder.

    Only process 0 writes to the cache. With a folder on each host, it would later skip a
    compilation in which the others wait for it: on GPUs, for a day.
    """
    if jax.process_count() == 1:
        return
    settings = jax.config.values
    folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if not any(on_each(lambda: bool(folder))):
        return

    def leave_mark() -> str | None:
        if not folder:
            return None
        mark = epath.Path(folder) / f"shared-{uuid.uuid4().hex}"
        try:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.write_bytes(b"")
        except OSError:
            return None
        return mark.name

    name = on_first(leave_mark)
    mark = epath.Path(folder) / name if folder and name else None
    is_shared = all(on_each(lambda: mark is not None and mark.exists()))
    if mark and is_first():
        mark.unlink()
    if not is_shared:
        logger.info(
            "Compiled programs are not kept, since the hosts do not share a folder for them. To "
            "keep them, set JAX_COMPILATION_CACHE_DIR to one on a shared disk or in a bucket."
        )
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def is_first() -> bool:
    """Says whether this host is the one that reads and writes the run's folder."""
    return jax.process_index() == 0


def on_first(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` on the first host. Every host returns its result, or raises its error.

    The result may hold lists, dicts, numbers, text, bytes and NumPy arrays, but no tuples.
    """
    return _exchange([0], lambda: function(*args))[0]


def on_each(function: Callable[[], Any]) -> list[Any]:
    """Calls `function` on every host. Each returns all the results, or raises if any host did."""
    return _exchange(range(jax.process_count()), function)


def load(function: Callable[[], tuple[Any, Any] | None], template: Any) -> Any:
    """`on_first` for a function that may return a tree shaped like `template`, and notes."""

    def flat() -> list[Any] | None:
        found = function()
        return [jax.tree.leaves(found[0]), found[1]] if found else None

    found = on_first(flat)
    return (jax.tree.unflatten(jax.tree.structure(template), found[0]), found[1]) if found else None


def _exchange(callers: Sequence[int], function: Callable[[], Any]) -> list[Any]:
    if jax.process_count() == 1:
        return [function()]
    call, me, content = next(_calls), jax.process_index(), b""
    if me in callers:
        try:
            content = _pack(function())
        except BaseException as error:
            message = f"Host {me} stopped: {error if isinstance(error, Exception) else 'a signal.'}"
            _post(call, {"error": message, "bad_input": isinstance(error, InputError)})
            raise
        short = len(content) <= _SHORT_BYTES
        _post(call, {"content": content} if short else {"size": len(content)})
    notes = [_await(call, host) for host in callers]
    for note in notes:
        if "error" in note:
            raise (InputError if note["bad_input"] else RunError)(note["error"])
    contents = (
        _broadcast(content, note["size"], me == host) if "size" in note else note["content"]
        for host, note in zip(callers, notes, strict=True)
    )
    return list(map(serialization.msgpack_restore, contents))


def _pack(value: Any) -> bytes:
    # The copy that flax would otherwise make sorts every dict.
    return serialization.msgpack_serialize(value, in_place=True)


def _post(call: int, note: dict[str, Any]) -> None:
    client: Any = global_state.client
    client.key_value_set_bytes(f"relpos_jax/{call}/{jax.process_index()}", _pack(note))


def _await(call: int, host: int) -> Any:
    """Waits as long as the host lives: a collective would time out while it prepares a corpus."""
    client: Any = global_state.client
    while True:
        try:
            # In short turns, between which Python can handle signals.
            note = client.blocking_key_value_get_bytes(f"relpos_jax/{call}/{host}", 5000)
            return serialization.msgpack_restore(note)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise


def _broadcast(content: bytes, size: int, is_source: bool) -> bytes:
    pieces = []
    for start in range(0, size, _PIECE_BYTES):
        piece = content[start : start + _PIECE_BYTES].ljust(_PIECE_BYTES, b"\0")
        # A broadcast is a sum with zeros, which only integers survive bit for bit.
        words = multihost_utils.broadcast_one_to_all(np.frombuffer(piece, np.uint32), is_source)
        pieces.append(words.tobytes()[: size - start])
    return b"".join(pieces)
