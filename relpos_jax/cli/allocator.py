"""A setting for a whole process, which only commands may make."""

import ctypes
import os
import platform


def keep_freed_memory() -> None:
    """Stops glibc from returning XLA's buffers to the kernel, to fault them in again each step.

    Call it before any thread starts. A thread gets an arena of its own, which later threads share,
    and which maps large buffers afresh whatever is set here.
    """
    chosen_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if chosen_by_user or platform.libc_ver()[0] != "glibc":
        return
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, -1)
    mallopt(mmap_max, 0)
    mallopt(arena_max, 1)
