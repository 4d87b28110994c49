"""Runs a script, and sends it SIGTERM once its standard input closes.

That input is a pipe from the sweep, which the system closes however the sweep ends.
"""

import atexit
import gc
import os
import runpy
import signal
import sys
import threading

from relpos_jax.cli import allocator


def _await_the_end() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    allocator.keep_freed_memory()  # The script would do so too late: after this thread's start.
    threading.Thread(target=_await_the_end, daemon=True).start()
    # Imports and traces make many objects that stay, and a short run would spend a tenth of its
    # time searching them for cycles, on its way out too.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
