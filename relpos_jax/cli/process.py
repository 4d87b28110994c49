"""A command's process: its settings, and how it ends."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import platformdirs

from relpos_jax.cli import allocator
from relpos_jax.errors import InputError, RunError


def run(main: Callable[[], None], *, tune_allocator: bool = True) -> None:
    """Sets up the process, calls `main`, and turns expected failures into short messages."""
    if tune_allocator:
        allocator.keep_freed_memory()
    cache = platformdirs.user_cache_path("relpos_jax") / "xla"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    # Where TensorFlow is installed, it would otherwise take gs:// paths over from gcsfs.
    os.environ.setdefault("EPATH_USE_TF", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A summary quotes the user's sentences, which the locale may have no characters for.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("relpos_jax")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [logging.StreamHandler()], False
    _hide_abandoned_coroutines()
    for name in ("gcsfs", "fsspec"):  # They log the tracebacks that they raise.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # Unwind as for Ctrl-C, so that clean-up code runs.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        main()
        sys.stdout.flush()
    except (InputError, RunError) as error:
        _fail(f"error: {error}")
    except MemoryError:
        _fail("error: this machine's memory is full. Use less data, or a larger machine.")
    except KeyboardInterrupt:
        _fail(128 + signal.SIGINT)
    except BrokenPipeError:  # The reader has gone, as with `| head`.
        _fail(128 + signal.SIGPIPE)
    except Exception as error:
        if not (remedy := _storage_remedy(error)):
            raise
        _fail(f"error: {type(error).__name__}: {error}\n{remedy}, then run the command again.")


def leave_gpu_memory_free() -> None:
    """Has JAX take a GPU's memory only as it needs it, so that PyTorch can be timed beside it."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _fail(status: int | str) -> NoReturn:
    try:
        sys.stdout.flush()
    except OSError:  # Python would complain of it again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def _storage_remedy(error: Exception) -> str | None:
    """Recognises a failing disk or cloud storage, which any use of a path may meet."""
    from relpos_jax.storage import paths  # which `--help` need not wait for

    if paths.is_full(error):
        return "Make room on the disk"
    # A missing file that no reader has reported is a fault of the code, and keeps its traceback.
    is_refusal = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
    if is_refusal or type(error).__module__.startswith(("gcsfs", "aiohttp", "google.auth")):
        return "Check the disk or the network, and this machine's access"
    return None


def _hide_abandoned_coroutines() -> None:
    """When orbax fails on one array, asyncio would print a traceback for each of the others."""

    def report(ignored: Any) -> None:
        if str(ignored.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(ignored)

    sys.unraisablehook = report
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
